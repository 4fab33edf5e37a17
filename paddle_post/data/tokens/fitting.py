"""From a tokenised sample to the examples that are stored: distinct replies, in lists that fit `max_seq_len`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paddle_post.arguments import DataArgument
from paddle_post.data.conversation import Candidate, Sample, UselessRow
from paddle_post.data.example import Example, Reply, untied_pairs
from paddle_post.data.tokens.encoding import SampleEncoder
from paddle_post.data.tokens.length import example_length, truncate

_Entry = tuple[Candidate, Reply]
_RAW = Candidate(())  # for plain text and ready tokens


class Fitted(NamedTuple):
    example: Example
    candidates: Sequence[Candidate]
    length: int
    is_cut: bool


class LengthFitter:
    def __init__(self, encoder: SampleEncoder, options: DataArgument) -> None:
        self._encoder, self._options = encoder, options
        self.lengths: list[int] = []  # before any cut, of the examples that were too long as well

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
        """Lists that fit, each with the best reply. A reply that is too long even so stays alone with it."""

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
        self.lengths.append(length + sample.uncounted_tokens * (length > options.max_seq_len))
        if is_cut := length > options.max_seq_len:
            if options.long_samples != "truncate":
                raise UselessRow("too_long", f"the example has {length} tokens")
            own = replace(sample, candidates=list(candidates) if sample.candidates else [])
            replies = truncate(own, replies, self._encoder, options.max_seq_len, options.max_prompt_len)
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
    """The best, the worst, and others evenly spaced between them."""
    if most is None or len(entries) <= most:
        return entries
    kept = {place * (len(entries) - 1) // (most - 1) for place in range(most)}
    sample.left_out += [(entry[0], "over_max_replies") for index, entry in enumerate(entries) if index not in kept]
    return [entries[index] for index in sorted(kept)]


def _distinct(entries: list[_Entry], sample: Sample) -> list[_Entry]:
    """Compared as tokens, since trimming can make different texts equal. A repeated reply keeps its best rank."""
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
