"""How long an example is, and how it is cut to fit."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from paddle_post.data.conversation import Sample
from paddle_post.data.example import Reply, TokenPath
from paddle_post.data.tokens.encoding import Draft, SampleEncoder


def _shared_length(first: TokenPath, second: TokenPath) -> int:
    length = min(len(first.input_ids), len(second.input_ids))
    differs = first.input_ids[:length] != second.input_ids[:length]
    return int(differs.argmax()) if differs.any() else length


def prompt_length(replies: Sequence[Reply]) -> int:
    """The tokens that all paths share before any is scored."""
    first, *others = paths = [path for reply in replies for path in reply]
    return min([int(path.scored.argmax()) for path in paths] + [_shared_length(first, path) for path in others])


def _reply_length(reply: Reply) -> int:
    """With its prompt. What a path shares with the one before it is computed once, so it counts once."""
    return sum(len(path.input_ids) for path in reply) - sum(_shared_length(*pair) for pair in pairwise(reply))


def example_length(replies: Sequence[Reply]) -> int:
    """The prompt once, plus each reply."""
    if len(replies) == 1 and len(replies[0]) == 1:
        return len(replies[0][0].input_ids)
    return sum(map(_reply_length, replies)) - (len(replies) - 1) * prompt_length(replies)


def truncate(
    sample: Sample, replies: tuple[Reply, ...], encoder: SampleEncoder, max_seq_len: int, max_prompt_len: int
) -> tuple[Reply, ...]:
    """Drop the oldest turns, then cut the prompt's text, then the replies. A reply may be left with no path."""
    if max_prompt_len >= max_seq_len:  # max_seq_len was lowered alone; keep the proportion of the defaults
        max_prompt_len = max_seq_len // 2
    if sample.candidates and prompt_length(replies) > max_prompt_len:
        draft = _without_oldest_turns(sample, encoder, max_prompt_len)
        replies = _cut_prompt_text(draft, encoder, max_prompt_len)
    return _cut_replies(replies, max_seq_len)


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

    return starting_at(questions[bisect_left(questions[:-1], True, key=fits)] if questions else 0)


def _cut_prompt_text(draft: Draft, encoder: SampleEncoder, limit: int) -> tuple[Reply, ...]:
    """Only the messages' own tokens go, so BOS and the role headers stay."""
    (replies,) = encoder.encode([draft])
    length, first = prompt_length(replies), draft.replies[0][0]
    if length <= limit or first.rendered is None:
        return replies
    spans = encoder.renderer.layout_for(draft.sample.context).message_spans(first.rendered, set())
    (tokens,) = encoder.with_offsets([first])
    starts, ends = tokens.starts[:length], tokens.ends[:length]
    contents = [np.flatnonzero((starts >= start) & (ends <= end)) for start, end in spans]
    sizes = [len(content) for content in contents]
    # The highest cap on each message that keeps the prompt within the limit: the longest are cut first.
    keep = (
        bisect_left(range(max(sizes) + 1), True, key=lambda cap: length - sum(max(n - cap, 0) for n in sizes) > limit)
        - 1
    )
    if keep <= 0:  # the template's own text fills max_prompt_len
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


def _cut_replies(replies: tuple[Reply, ...], limit: int) -> tuple[Reply, ...]:
    """All paths end by the same position, so the longest are cut first."""

    def cut_at(end: int) -> tuple[Reply, ...]:
        return tuple(
            tuple(TokenPath(path.input_ids[:end], path.scored[:end]) for path in reply if path.scored[:end].any())
            for reply in replies
        )

    def is_too_long(end: int) -> bool:
        return all(cut := cut_at(end)) and example_length(cut) > limit

    return cut_at(bisect_left(range(limit + 1), True, key=is_too_long) - 1)
