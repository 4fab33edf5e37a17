"""Measures an example, and splits or truncates it to fit `max_seq_len`."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from paddle_post.arguments import DataArgument
from paddle_post.data.conversation import Candidate, Sample, UselessRow
from paddle_post.data.example import Example, Reply, TokenPath, common_length, untied_pairs
from paddle_post.data.tokens.encoding import Draft, SampleEncoder

_Entry = tuple[Candidate, Reply]
_RAW = Candidate(())  # for plain text and pretokenized ids
_QUESTIONS_TRIED = 16


class Fitted(NamedTuple):
    example: Example
    candidates: Sequence[Candidate]
    length: int
    is_cut: bool


class LengthFitter:
    def __init__(self, encoder: SampleEncoder, options: DataArgument) -> None:
        self._encoder, self._options = encoder, options
        self.lengths: list[int] = []  # before truncation, including the examples that were too long

    def fit(self, sample: Sample, replies: tuple[Reply, ...]) -> list[Fitted]:
        """Replies that are left out are added to `sample.left_out`. Raises `UselessRow` where nothing is left."""
        if len(replies) == 1:
            if not all(path.scored.any() for path in replies[0]):
                raise UselessRow("empty_reply" if sample.tokens is None else "nothing_scored")
            return [self._within_limit(sample, [(sample.candidates[0] if sample.candidates else _RAW, replies[0])])]
        entries = _distinct(list(zip(sample.candidates, replies, strict=True)), sample)
        lists = self._split(_capped(entries, getattr(self._options, "max_replies", None), sample))
        fitted, failure = [], None
        for part in lists:
            try:
                fitted.append(self._within_limit(sample, part))
            except UselessRow as error:
                failure = failure if failure and error.reason == "tie" else error
                sample.left_out += [(candidate, error.reason) for candidate, _ in part[1:]]
        if failure and not fitted:
            raise failure
        if len(lists) > 1:
            sample.notes.add("lists_split")
            pairs = [len(untied_pairs(one.example)) for one in fitted]
            weights = (count / sum(pairs) for count in pairs)
            fitted = [one._replace(example=replace(one.example, weight=next(weights))) for one in fitted]
        return fitted

    def _split(self, entries: list[_Entry]) -> list[list[_Entry]]:
        """Split replies into lists that fit, each with the best reply. One that never fits is left alone with it."""

        def fits(part: list[_Entry]) -> bool:
            return example_length([reply for _, reply in part]) <= self._options.max_seq_len

        if len(entries) == 2 or fits(entries):
            return [entries]
        best, *others = entries
        lists: list[list[_Entry]] = []
        # Replies that tie with the best come last, so that they join a list in which they beat something.
        for entry in sorted(others, key=lambda entry: entry[0].score == best[0].score):
            if (room := next((part for part in lists if fits([*part, entry])), None)) is None:
                lists.append(room := [best])
            room.append(entry)
        return [sorted(part, key=lambda entry: -entry[0].score) for part in lists]

    def _within_limit(self, sample: Sample, entries: list[_Entry]) -> Fitted:
        candidates, replies = zip(*entries, strict=True)
        if len(entries) > 1 and candidates[0].score == candidates[-1].score:
            raise UselessRow("tie")
        options, length = self._options, example_length(replies)
        limit = options.max_conversation_len
        measured = max(len(path.input_ids) for reply in replies for path in reply) if limit else length
        is_cut = length > options.max_seq_len or measured > (limit or length)
        self.lengths.append(measured + sample.uncounted_tokens * is_cut)
        if is_cut:
            if options.long_samples != "truncate":
                raise UselessRow("too_long", f"the example has {measured} tokens")
            part = replace(sample, candidates=list(candidates) if sample.candidates else [])
            replies = _truncate(part, replies, self._encoder, options)
            if not all(replies):
                raise UselessRow("empty_reply_after_cut")
            if len(set(map(_ids, replies))) < len(replies):
                raise UselessRow("identical_replies_after_cut")
            length = example_length(replies)
            sample.notes.add("truncated")
        ranks: tuple[int, ...] = ()
        if len(entries) > 2 and len(levels := sorted({-one.score for one in candidates})) < len(entries):
            ranks = tuple(levels.index(-one.score) for one in candidates)
        example = Example(sample.row, replies, ranks, label=sample.label, margin=sample.margin)
        return Fitted(example, candidates, length, is_cut)


def _ids(reply: Reply) -> tuple[bytes, ...]:
    return tuple(path.input_ids.tobytes() for path in reply)


def _capped(entries: list[_Entry], most: int | None, sample: Sample) -> list[_Entry]:
    """Keep at most `most` replies: the best, the worst, and others evenly spaced between them."""
    if most is None or len(entries) <= most:
        return entries
    kept = {place * (len(entries) - 1) // (most - 1) for place in range(most)}
    sample.left_out += [(entry[0], "over_max_replies") for index, entry in enumerate(entries) if index not in kept]
    return [entries[index] for index in sorted(kept)]


def _distinct(entries: list[_Entry], sample: Sample) -> list[_Entry]:
    """Remove empty and repeated replies, comparing tokens since trimming can make texts equal. The best copy stays."""
    kept: dict[tuple[bytes, ...], _Entry] = {}
    reason = ""
    for candidate, reply in entries:
        is_empty = not all(path.scored.any() for path in reply)
        if is_empty or kept.setdefault(_ids(reply), (candidate, reply))[1] is not reply:
            reason = "empty_reply" if is_empty else "identical_replies"
            sample.left_out.append((candidate, reason))
    if len(kept) < 2:
        raise UselessRow(reason)
    return list(kept.values())


def prompt_length(replies: Sequence[Reply]) -> int:
    """Count the tokens that all paths share before any token is scored."""
    first, *others = paths = [path for reply in replies for path in reply]
    unscored = [int(path.scored.argmax()) or len(path.scored) for path in paths]  # a first token is never scored
    return min(unscored + [common_length(first.input_ids, path.input_ids) for path in others])


def _reply_length(reply: Reply) -> int:
    """Count a reply's tokens with its prompt. Tokens that a path shares with the one before it count once."""
    shared = sum(common_length(earlier.input_ids, later.input_ids) for earlier, later in pairwise(reply))
    return sum(len(path.input_ids) for path in reply) - shared


def example_length(replies: Sequence[Reply]) -> int:
    """Count the prompt's tokens once, plus the tokens of each reply."""
    if len(replies) == 1 and len(replies[0]) == 1:
        return len(replies[0][0].input_ids)
    return sum(map(_reply_length, replies)) - (len(replies) - 1) * prompt_length(replies)


def _truncate(
    sample: Sample, replies: tuple[Reply, ...], encoder: SampleEncoder, options: DataArgument
) -> tuple[Reply, ...]:
    """Drop the oldest turns, then cut the prompt's text, then the replies. A reply may be left with no path."""
    max_seq_len, max_prompt_len, end = options.max_seq_len, options.max_prompt_len, options.max_conversation_len
    if max_prompt_len >= max_seq_len:  # max_seq_len was lowered alone; keep the proportion of the defaults
        max_prompt_len = max_seq_len // 2
    keeps_start = end is not None and options.max_prompt_len >= end
    if sample.candidates and prompt_length(replies) > max_prompt_len and not keeps_start:
        replies = cut_prompt(sample, encoder, max_prompt_len)
    return _cut_replies(replies, max_seq_len, min(end or max_seq_len, max_seq_len))


def cut_prompt(sample: Sample, encoder: SampleEncoder, limit: int) -> tuple[Reply, ...]:
    """Shorten the prompt to `limit` tokens. The replies have no path if the template's text alone fills the limit."""
    return _cut_prompt_text(_without_oldest_turns(sample, encoder, limit), encoder, limit)


def _without_oldest_turns(sample: Sample, encoder: SampleEncoder, limit: int) -> Draft:
    first, *others = (candidate.turns for candidate in sample.candidates)
    questions = []
    for index, turn in enumerate(first):
        if (turn.role == "assistant" and turn.trained) or any(turns[index] != turn for turns in others):
            break
        if turn.role == "user":
            questions.append(index)

    def starting_at(index: int) -> Draft:
        candidates = [
            one._replace(turns=tuple(turn for i, turn in enumerate(one.turns) if i >= index or turn.role == "system"))
            for one in sample.candidates
        ]
        return encoder.render(replace(sample, candidates=candidates))

    def fits(index: int) -> bool:
        return prompt_length(encoder.encode([starting_at(index)])[0]) <= limit

    newest = _QUESTIONS_TRIED  # search from the end, to avoid tokenising half of a huge conversation at a time
    while newest < len(questions) and fits(questions[-newest]):
        newest *= 2
    questions = questions[-newest:]
    return starting_at(questions[bisect_left(questions[:-1], True, key=fits)] if questions else 0)


def _cut_prompt_text(draft: Draft, encoder: SampleEncoder, limit: int) -> tuple[Reply, ...]:
    """Cut only the tokens of the messages' content, so that BOS and the role headers stay."""
    (replies,) = encoder.encode([draft])
    length, first = prompt_length(replies), draft.replies[0][0]
    if length <= limit or first.rendered is None:
        return replies
    spans = encoder.message_spans(first.rendered)
    (tokens,) = encoder.with_offsets([first])
    starts, ends = tokens.starts[:length], tokens.ends[:length]
    contents = [np.flatnonzero((starts >= start) & (ends <= end)) for start, end in spans]
    sizes = [len(content) for content in contents]
    # The highest cap on each message that keeps the prompt within the limit: the longest are cut first.
    keep = (
        bisect_left(range(max(sizes) + 1), True, key=lambda cap: length - sum(max(n - cap, 0) for n in sizes) > limit)
        - 1
    )
    if keep <= 0:  # the template's text alone fills max_prompt_len
        return tuple(() for _ in replies)
    # Instructions lead a system message; elsewhere the newest text matters most.
    cut = np.concatenate(
        [
            content[keep:] if turn.role == "system" else content[:-keep]
            for turn, content in zip(first.rendered.turns, contents, strict=True)
        ]
    )
    return tuple(
        tuple(TokenPath(np.delete(path.input_ids, cut), np.delete(path.scored, cut)) for path in reply)
        for reply in replies
    )


def _cut_replies(replies: tuple[Reply, ...], limit: int, latest: int) -> tuple[Reply, ...]:
    """Cut all paths at the same position, `latest` at most, so that the longest are shortened first."""

    def cut_at(end: int) -> tuple[Reply, ...]:
        return tuple(
            tuple(TokenPath(path.input_ids[:end], path.scored[:end]) for path in reply if path.scored[:end].any())
            for reply in replies
        )

    def is_too_long(end: int) -> bool:
        return all(cut := cut_at(end)) and example_length(cut) > limit

    return cut_at(bisect_left(range(latest + 1), True, key=is_too_long) - 1)
