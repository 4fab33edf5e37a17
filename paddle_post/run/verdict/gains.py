"""Compares a step with the starting model on a dev set, and finds a gain, a loss or neither."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paddle_post.common.statistics import paired_difference, student_quantile, wilson_interval
from paddle_post.run.records.history import History, dev_title
from paddle_post.run.verdict.symptoms import FEWEST_REPLIES, paired_replies

_LOSS_CHANGE = 0.02  # the relative change in SFT's loss that counts, since it has no interval
_FEWEST_LINES = 2
_ACCURACIES = {
    "accuracy": "accuracy",
    "rewards/accuracies": "reward accuracy",
    "logps/accuracies": "share of chosen replies that are the likelier",
}
_NO_START = "The starting model was not evaluated on it, so use paddle-post compare."


class Gain(NamedTuple):
    sign: int | None  # 0 where the change is within chance, and None where there is nothing to compare with
    text: str


def gain(history: History, name: str, step: int) -> Gain | None:
    """Returns the gain on a dev set, or None if the set was not evaluated at `step`."""
    before, after = history.evaluation(name, 0), history.evaluation(name, step)
    if "reward" in after:
        sign, text = _of_reward(before, after)
    elif history.reference_follows and "logps/accuracies" in after:
        sign, text = _of_accuracy(before, after, "logps/accuracies", None)
    elif history.task != "sft" and after.keys() & {"rewards/accuracies", "accuracy"} and after.get("examples"):
        facts = history.dev_facts.get(name)
        key = "rewards/accuracies" if "rewards/accuracies" in after else "accuracy"
        guessing = facts.guessing_accuracy if facts else 0.5
        began_at_nothing = history.task == "rm" or before.get("rewards/margins") == 0
        sign, text = _of_accuracy(before, after, key, guessing if began_at_nothing else None)
    elif "loss" in after:
        sign, text = _of_loss(before, after, decides=history.task in ("sft", "distill"))
    else:
        return None
    return Gain(sign, f"On {dev_title(name)}, {text}")


def reply_gain(history: History, step: int) -> Gain | None:
    """Returns the gain in the dev replies' reward, paired by prompt, or None if they have no reward."""
    rewards = [(first.reward, reply.reward, reply.row) for first, reply in paired_replies(history, step)]
    before, after, rows = np.array([each for each in rewards if None not in each], float).reshape(-1, 3).T
    if (paired := paired_difference(before, after, rows.astype(int))) is None:  # a row's prompts are not independent
        return None
    sign = {"higher": 1, "lower": -1}.get(paired.verdict, 0)
    change = f"from {before.mean():.3g} to {after.mean():.3g}"
    text = f"On {len(before)} dev prompts, with one greedy reply each, the mean reward went {change}"
    return Gain(sign, text + ("." if sign else ", which is within chance."))


def training_rewards(history: History, step: int) -> Iterator[str]:
    """Describes the training rewards. They decide no grade, as the prompts differ by step and are trained on."""
    rewards = history.train["reward"].until(step).values if "reward" in history.train else ()
    if len(rewards) >= _FEWEST_LINES:
        count = max(len(rewards) // 10, 1)
        first, last = np.mean(rewards[:count]), np.mean(rewards[-count:])
        steps = (
            f"the first {count} logged steps to the last {count}" if count > 1 else "the first logged step to the last"
        )
        yield f"In training, with sampled replies, the mean reward went from {first:.3g} to {last:.3g}, from {steps}."


def _of_reward(before: dict[str, float], after: dict[str, float]) -> Gain:
    if "reward" not in before:
        return Gain(None, f"with sampled replies, the mean reward is {after['reward']:.3g}. {_NO_START}")
    text = f"with sampled replies, the mean reward went from {before['reward']:.3g} to {after['reward']:.3g}"
    return _of_sampled_mean(before, after, "reward", text, better=1)


def _of_sampled_mean(before: dict[str, float], after: dict[str, float], key: str, text: str, better: int) -> Gain:
    """`better` is the sign of a change for the better."""
    change, stderr = after[key] - before[key], f"{key}_stderr"
    if not (stderr in before and stderr in after and "examples" in after):
        return Gain(None, f"{text}, on too few prompts to tell that from chance.")
    if after["examples"] < FEWEST_REPLIES:  # nor could harm be ruled out
        return Gain(0, f"{text}, on too few prompts to tell that from chance.")
    # The samples are treated as unpaired, which makes the margin conservative.
    margin = student_quantile(int(after["examples"]) - 1) * math.hypot(before[stderr], after[stderr])
    sign = better * ((change > margin) - (change < -margin))
    text += f", a change of {change:+.3g} ± {margin:.2g} over {after['examples']:,.0f} prompts"
    return Gain(sign, text + ("." if sign else ", which is within chance."))


def _of_accuracy(before: dict[str, float], after: dict[str, float], key: str, guessing: float | None) -> Gain:
    """Compares the accuracy with that of `guessing`, or if that is None with the starting model's."""
    low, high = wilson_interval(after[key], after["examples"])
    text = (
        f"the {_ACCURACIES[key]} is {after[key]:.1%} of "
        f"{after['examples']:,.0f} examples (95% interval {low:.1%} to {high:.1%})"
    )
    if guessing is not None:
        sign, text = (low > guessing) - (high < 0.5), f"{text}, against {guessing:.0%} by guessing"
    elif key in before:
        sign, text = (low > before[key]) - (high < before[key]), f"{text}, against {before[key]:.1%} before training"
    else:
        return Gain(None, f"{text}. {_NO_START}")
    return Gain(sign, text + ("." if sign else ", which is within chance."))


def _of_loss(before: dict[str, float], after: dict[str, float], decides: bool) -> Gain:
    """A loss `decides` the grade where it measures what the user wants: a likelihood, or a teacher's divergence."""
    if "loss" not in before:
        return Gain(None, f"the loss is {after['loss']:.4g}. {_NO_START}")
    fall, least = before["loss"] - after["loss"], _LOSS_CHANGE * abs(before["loss"])
    text = f"the loss went from {before['loss']:.4g} to {after['loss']:.4g}"
    if "completions/mean_length" in after:  # it is the loss on sampled replies, which differ by chance
        return _of_sampled_mean(before, after, "loss", text, better=-1)
    return Gain((fall > least) - (fall < -least) if decides else None, f"{text}.")
