"""One answer to whether a step's model is better, for the closing lines, the report and the model card."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from paddle_post.run.records.history import History, dev_title
from paddle_post.run.records.replies import reply_metrics
from paddle_post.run.verdict.gains import gain, reply_gain, training_rewards
from paddle_post.run.verdict.symptoms import paired_replies, symptoms

Grade = Literal["broken", "doubtful", "worse", "better", "no gain shown", "not measured"]

_OVERFIT, _LEAST_OVERFIT = 0.1, 0.02  # the dev loss's rise, relative and absolute
_MEANINGS: dict[Grade, str] = {
    "broken": "Do not use these weights.",
    "doubtful": "Training may have harmed the model, so read its replies before you use it.",
    "worse": "It does worse on held-out data than the model that it started from.",
    "better": "It has gained on held-out data, and shows no sign of harm.",
    "no gain shown": "It shows no sign of harm, but the held-out data do not show that it is better.",
    "not measured": "It was not compared with the starting model on held-out data, as a run with do_eval is.",
}
_RESTRAINTS = {
    "dpo": "Raising dpo_beta or setting sft_loss_ratio also holds the model back.",
    "online_dpo": "Raising dpo_beta also holds the model back. Check that the rewards do not favour such replies.",
    "kto": "Raising kto_beta also holds the model back.",
    "grpo": "Raising grpo_beta also holds the model back. Check that the rewards do not favour such replies.",
}


@dataclass(frozen=True)
class Verdict:
    step: int
    grade: Grade
    evidence: tuple[str, ...]  # the worst news first
    remedy: str = ""

    @property
    def warns(self) -> bool:
        return self.grade in ("broken", "doubtful", "worse")

    @property
    def headline(self) -> str:
        return f"Verdict on step {self.step}: {self.grade}. {_MEANINGS[self.grade]}"

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {text}" for text in self.evidence), *filter(None, [self.remedy])])


def judge(history: History, step: int | None = None) -> Verdict | None:
    """Judges `step`, or by default the saved step. Returns None if nothing has been trained yet."""
    step = step or history.judged_step
    if not step:
        return None
    signs = sorted(symptoms(history, step), key=lambda sign: not sign.is_severe)
    gains = list(filter(None, (gain(history, name, step) for name in history.dev)))
    of_replies = list(filter(None, [reply_gain(history, step)]))
    # The first dev set counts, as it does for the best step.
    changes = [each.sign for each in (*gains[:1], *of_replies) if each.sign is not None]
    grade: Grade
    if signs:
        grade = "broken" if signs[0].is_severe or len(signs) > 2 else "doubtful"
    elif changes:
        grade = "worse" if -1 in changes else "better" if 1 in changes else "no gain shown"
    else:
        grade = "not measured"
    rises = list(_risen_losses(history, step))
    evidence = [f"{sign.title}. {sign.evidence}" for sign in signs]
    by_news = sorted([*gains, *of_replies], key=lambda each: each.sign != -1)
    evidence += [*(each.text for each in by_news), *rises, *(_replies(history, step) if gains else ())]
    evidence += training_rewards(history, step) if grade == "not measured" else ()
    if signs:
        remedy = _remedy_for_harm(history, step, grade)
    elif rises:
        remedy = "Train for fewer steps, or set load_best_model_at_end."
    else:
        remedy = "Lower learning_rate, and check the data with paddle-post inspect." * (grade == "worse")
    return Verdict(step, grade, tuple(evidence), remedy)


def _risen_losses(history: History, step: int) -> Iterator[str]:
    """Describes dev losses that have risen. A loss on sampled replies says nothing about the model, and is skipped."""
    for name, curves in () if history.reference_follows else history.dev.items():
        if "reward" in curves or (last := history.evaluation(name, step).get("loss")) is None:
            continue
        steps, losses = curves["loss"].until(step)
        best, best_step = losses.min(), steps[losses.argmin()]
        if best_step and last - best > max(_OVERFIT * abs(best), _LEAST_OVERFIT):
            yield f"The loss on {dev_title(name)} has risen to {last:.4g}, from {best:.4g} at step {best_step:.0f}."


def _replies(history: History, step: int) -> Iterator[str]:
    if history.task == "rm":
        return
    if not (pairs := paired_replies(history, step)):
        yield "No replies were compared with the starting model's. A run with eval_replies does that."
        return
    sides = list(zip(*pairs, strict=True))
    before, after = map(reply_metrics, sides)

    def change(key: str, form: str) -> str:
        return f"{before[key]:{form}} to {after[key]:{form}}"

    yield (
        f"Over {len(pairs)} dev prompts, the greedy replies that stop went from {change('replies/stopped', '.0%')}, "
        f"their repetition from {change('replies/repetition', '.0%')}, and their length from "
        f"{change('replies/mean_length', '.0f')} tokens."
    )


def _remedy_for_harm(history: History, step: int, grade: Grade) -> str:
    rate, divisor = history.settings.get("learning_rate"), 10 if grade == "broken" else 3
    lower = f" from {rate:g} to about {rate / divisor:.1g}" if isinstance(rate, float) else ""
    sentences = [f"Lower learning_rate{lower}, or train for fewer steps.", _RESTRAINTS.get(history.task)]
    evaluated = {int(at) for curves in history.dev.values() for curve in curves.values() for at in curve.steps}
    earlier = (at for at in sorted(evaluated, reverse=True) if 0 < at < step)
    if sound := next((at for at in earlier if not symptoms(history, at)), None):
        sentences.append(f"Step {sound} was the last to be evaluated without these signs.")
    return " ".join(filter(None, sentences))
