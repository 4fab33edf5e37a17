"""How long an example is, and how it is cut to fit."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from paddle_post.data.conversation import Preference
from paddle_post.data.encoding import Encoded, Encoder
from paddle_post.data.example import Reply, TokenPath


def prompt_length(replies: Sequence[Reply]) -> int:
    """The tokens that all paths share before any is scored."""
    paths = [path for reply in replies for path in reply]
    length = min(int(path.scored.argmax()) for path in paths)
    for path in paths[1:]:
        differences = np.flatnonzero(path.input_ids[:length] != paths[0].input_ids[:length])
        length = int(differences[0]) if len(differences) else length
    return length


def example_length(replies: Sequence[Reply]) -> int:
    """The prompt once, plus each reply."""
    prompt = prompt_length(replies)
    return prompt + sum(len(path.input_ids) - prompt for reply in replies for path in reply)


def truncate(encoded: Encoded, encoder: Encoder, max_seq_len: int, max_prompt_len: int) -> tuple[Reply, ...]:
    """Drop the oldest turns, then cut the prompt's text, then the replies. A reply may be left with no path."""
    if max_prompt_len >= max_seq_len:  # max_seq_len was lowered alone; keep the proportion of the defaults
        max_prompt_len = max_seq_len // 2
    encoded = _drop_oldest_turns(encoded, encoder, max_prompt_len)
    return _cut_replies(_cut_prompt_text(encoded, max_prompt_len), max_seq_len)


def _largest_share(sizes: Sequence[int], budget: int) -> int:
    """The highest cap on each size that keeps their sum within the budget: the longest are cut first."""
    over = bisect_left(range(max(sizes) + 1), True, key=lambda cap: sum(min(size, cap) for size in sizes) > budget)
    return max(over - 1, 0)


def _drop_oldest_turns(encoded: Encoded, encoder: Encoder, limit: int) -> Encoded:
    if prompt_length(encoded.replies) <= limit:
        return encoded
    preference = encoded.draft.preference
    prompt = preference.prompt
    questions = [i for i, turn in enumerate(prompt) if turn.role == "user"]

    def starting_at(index: int) -> Encoded:
        kept = tuple(turn for i, turn in enumerate(prompt) if i >= index or turn.role == "system")
        return encoder.encode([encoder.render(Preference(kept, preference.replies))])[0]

    first = bisect_left(questions[:-1], True, key=lambda index: prompt_length(starting_at(index).replies) <= limit)
    return starting_at(questions[first])


def _cut_prompt_text(encoded: Encoded, limit: int) -> tuple[Reply, ...]:
    """Only the messages' own tokens go, so BOS and the role headers stay."""
    length = prompt_length(encoded.replies)
    if length <= limit:
        return encoded.replies
    prompt, spans = encoded.draft.preference.prompt, encoded.draft.replies[0][0].messages
    starts, ends = encoded.first_path.starts[:length], encoded.first_path.ends[:length]
    contents = [np.flatnonzero((starts >= start) & (ends <= end)) for start, end in spans[: len(prompt)]]
    sizes = [len(content) for content in contents]
    keep = _largest_share(sizes, limit - (length - sum(sizes)))
    if keep == 0:  # the template's own text fills max_prompt_len
        return tuple(() for _ in encoded.replies)
    # Instructions lead a system message; elsewhere the newest text matters most.
    cut = np.concatenate(
        [
            content[keep:] if turn.role == "system" else content[:-keep]
            for turn, content in zip(prompt, contents, strict=True)
        ]
    )
    return tuple(
        tuple(TokenPath(np.delete(path.input_ids, cut), np.delete(path.scored, cut)) for path in reply)
        for reply in encoded.replies
    )


def _cut_replies(replies: tuple[Reply, ...], limit: int) -> tuple[Reply, ...]:
    if not all(replies):
        return replies
    prompt = prompt_length(replies)
    end = prompt + _largest_share([len(path.input_ids) - prompt for reply in replies for path in reply], limit - prompt)
    return tuple(
        tuple(TokenPath(path.input_ids[:end], path.scored[:end]) for path in reply if path.scored[:end].any())
        for reply in replies
    )
