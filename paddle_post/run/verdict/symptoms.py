"""Signs that training has harmed the model's replies. docs/verdict.md explains the thresholds."""

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from paddle_post.run.records.history import History, dev_title
from paddle_post.run.records.replies import DevReply, repetition


class _Limits(NamedTuple):
    mild: float
    severe: float


_FALL = _Limits(0.5, 2.0)  # the fall in the chosen replies' log-prob per token
_REPETITION = _Limits(0.15, 0.35)  # the rise in repetition
_LOOPING = _Limits(0.125, math.inf)  # the rise in the share of replies that are cut off in a loop
_LOOP = 0.6  # the repetition of such a reply
_FOREIGN = 0.3  # the share of a reply's letters that are in a new script
_FEWEST_LETTERS = 5
_RUNNING_ON = _Limits(0.5, math.inf)  # the rise in the share of replies; alone, it may be mere wordiness
_EMPTY = _Limits(0.25, 0.5)  # the rise in the share of empty replies
_ALIKE = _Limits(0.4, 0.6)  # the rise in the share of identical replies
_SHORT = 0.25  # of the usual length
FEWEST_REPLIES = 4
_FEWEST_LINES = 3
_STANDARD_ERRORS = 3  # beyond which a change between training steps is not put down to chance
_MEDIAN_DEVIATION = 0.6745  # of a standard normal

Pairs = Sequence[tuple[DevReply, DevReply]]  # the starting model's reply to a prompt, and a later one


class Symptom(NamedTuple):
    title: str
    evidence: str
    is_severe: bool


def symptoms(history: History, step: int) -> list[Symptom]:
    found = list(_unlikely(history, step))
    if len(pairs := paired_replies(history, step)) >= FEWEST_REPLIES:
        found += list(_repeating(pairs)) or _looping(pairs)
        found += [each for check in (_running_on, _shrinking, _alike, _changing_script) for each in check(pairs)]
    elif pairs:  # so few replies may be an accident, so only a severe change counts, and only as a doubt
        signs = (*_repeating(pairs), *_shrinking(pairs))
        found += [sign._replace(is_severe=False) for sign in signs if sign.is_severe]
    return found


def paired_replies(history: History, step: int) -> Pairs:
    """Pairs replies with the starting model's, where the prompt and limit are equal. A resume can change those."""
    first = {(reply.row, reply.prompt, reply.limit): reply for reply in history.replies.get(0, ())}
    keyed = (((reply.row, reply.prompt, reply.limit), reply) for reply in history.replies.get(step, ()))
    return [(first[key], reply) for key, reply in keyed if key in first]


def _graded(change: float, limits: _Limits, title: str, evidence: str) -> Iterator[Symptom]:
    if change >= limits.mild:
        yield Symptom(title, evidence, change >= limits.severe)


def _unlikely(history: History, step: int) -> Iterator[Symptom]:
    """Looks for a fall in log-probs. Training steps have different examples, so they count only without a dev set."""
    changes = list(_dev_log_probs(history, step)) or list(_training_log_probs(history, step))
    if changes:
        where, before, after = max(changes, key=lambda change: change[1] - change[2])
        whose = "The data's" if history.task == "sft" else "The chosen"
        evidence = f"Their log-prob a token fell from {before:.2f} to {after:.2f} {where}."
        yield from _graded(before - after, _FALL, f"{whose} replies have become unlikely", evidence)


def _log_prob_metric(task: str, logged: Collection[str], reply_tokens: float | None) -> tuple[str, float | None]:
    """The metric that gives the log-prob of a chosen token, and its divisor. Some stored runs have only the sums."""
    if task == "sft":
        return "loss", -1.0
    return ("logps/chosen_per_token", 1.0) if "logps/chosen_per_token" in logged else ("logps/chosen", reply_tokens)


def _dev_log_probs(history: History, step: int) -> Iterator[tuple[str, float, float]]:
    for name in history.dev:
        before, after = history.evaluation(name, 0), history.evaluation(name, step)
        tokens = history.dev_facts[name].chosen_tokens if name in history.dev_facts else None
        key, scale = _log_prob_metric(history.task, before.keys() & after.keys(), tokens)
        if scale and key in before and key in after:
            yield f"on {dev_title(name)}", before[key] / scale, after[key] / scale


def _training_log_probs(history: History, step: int) -> Iterator[tuple[str, float, float]]:
    if history.reply_tokens is None:  # sampled replies are new at every step
        return
    key, scale = _log_prob_metric(history.task, history.train, history.reply_tokens)
    values = history.train[key].until(step).values / scale if scale and key in history.train else np.zeros(0)
    if len(values) >= 2 * _FEWEST_LINES:
        count = max(len(values) // 10, _FEWEST_LINES)
        first, last = values[:count], values[-count:]
        # The variance comes from neighbouring steps, so that a trend does not count as noise.
        variance = sum(np.mean(np.diff(part) ** 2) / 2 for part in (first, last)) / count
        # So few steps may be calm by luck. The whole curve's median is not swayed by one sudden fall.
        variance = max(variance, (np.median(np.abs(np.diff(values))) / _MEDIAN_DEVIATION) ** 2 / count)
        if first.mean() - last.mean() > _STANDARD_ERRORS * math.sqrt(variance):
            yield f"in training, from the first {count} logged steps to the last {count}", first.mean(), last.mean()


def _repeating(pairs: Pairs) -> Iterator[Symptom]:
    before, after = (fmean(repetition(reply.completion_ids) for reply in side) for side in zip(*pairs, strict=True))
    in_data = fmean(repetition(reply.target_ids or ()) for _, reply in pairs)
    evidence = f"{after:.0%} of their phrases are repeats, against {before:.0%} before training."
    yield from _graded(after - max(before, in_data), _REPETITION, "Replies repeat themselves", evidence)


def _looping(pairs: Pairs) -> Iterator[Symptom]:
    """A few loops among fluent replies hardly move the mean repetition."""

    def loops(reply: DevReply) -> bool:
        return not reply.stopped and repetition(reply.completion_ids) >= _LOOP > repetition(reply.target_ids or ())

    before, after = (sum(map(loops, side)) for side in zip(*pairs, strict=True))
    evidence = f"{after} of {len(pairs)} were cut off in one, against {before} before training."
    yield from _graded((after - before) / len(pairs), _LOOPING, "Replies fall into loops", evidence)


def _changing_script(pairs: Pairs) -> Iterator[Symptom]:
    """DPO moves probability away from the rejected replies, and it may land on tokens that no example has."""

    def scripts(text: str) -> list[str]:
        return [unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha()]

    known = {script for first, _ in pairs for script in scripts(first.prompt + first.completion + (first.target or ""))}
    letters = (scripts(reply.completion) for _, reply in pairs)
    if count := sum(
        sum(script not in known for script in used) >= max(_FOREIGN * len(used), _FEWEST_LETTERS) for used in letters
    ):
        evidence = f"{count} of {len(pairs)} are in a writing system that no prompt, row or earlier reply has."
        yield Symptom("Replies change language", evidence, False)


def _running_on(pairs: Pairs) -> Iterator[Symptom]:
    """Counts only rows whose reply fits the limit with room to spare, since the data may teach long replies."""
    roomy = [(first, reply) for first, reply in pairs if 2 * len(reply.target_ids or ()) <= reply.limit]
    if len(roomy) >= FEWEST_REPLIES:
        before, after = (sum(not reply.stopped for reply in side) for side in zip(*roomy, strict=True))
        evidence = f"{after} of {len(roomy)} were cut off at the limit of tokens, against {before} before training."
        yield from _graded((after - before) / len(roomy), _RUNNING_ON, "Replies no longer stop", evidence)


def _shrinking(pairs: Pairs) -> Iterator[Symptom]:
    sides = list(zip(*pairs, strict=True))
    before, after = (sum(not reply.completion.strip() for reply in side) for side in sides)
    evidence = f"{after} of {len(pairs)} are, against {before} before training."
    if empty := list(_graded((after - before) / len(pairs), _EMPTY, "Replies are empty", evidence)):
        yield from empty
    elif targets := [len(reply.target_ids) for _, reply in pairs if reply.target_ids]:
        was, now = (fmean(len(reply.completion_ids) for reply in side) for side in sides)
        if now < _SHORT * min(was, fmean(targets)):
            evidence = f"They average {now:.0f} tokens, against {was:.0f} before and {fmean(targets):.0f} in the data."
            yield Symptom("Replies have shrunk", evidence, False)


def _alike(pairs: Pairs) -> Iterator[Symptom]:
    """A task may have few right answers, so this is severe only if the rows have replies to compare with."""

    def commonest(texts: Iterable[str | None]) -> int:
        return max(Counter(text.strip() for text in texts if text and text.strip()).values(), default=0)

    before, after = (commonest(reply.completion for reply in side) for side in zip(*pairs, strict=True))
    in_data = commonest(reply.target for _, reply in pairs)
    limits = _ALIKE if in_data else _ALIKE._replace(severe=math.inf)
    evidence = f"{after} of {len(pairs)} different prompts get one and the same."
    yield from _graded((after - max(before, in_data)) / len(pairs), limits, "Replies ignore the prompt", evidence)
