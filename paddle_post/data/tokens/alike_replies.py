"""Finds the replies of a long conversation without rendering it again up to each of them.

Replies are alike if they and their neighbours have the same form. The first and the last of each kind are rendered as
the conversation's last turn. If both stand unchanged in the whole text, and between the same markers, so do the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

from paddle_post.data.conversation import Message
from paddle_post.data.tokens.layout import NO_SPAN, Rendered, Span, missing_part

FEWEST_ALIKE = 4  # with fewer, nothing is saved


def spans_of_alike(
    whole: Rendered, spans: Sequence[Span], span_in_whole: Callable[[int], Span | None]
) -> dict[int, Span]:
    """Return the scored span of some of the trained replies, or of none if the template rewrites earlier turns.

    `spans` are the messages'. `span_in_whole` renders a reply, and gives None unless the whole text has it unchanged.
    """
    turns, text = whole.turns, whole.text
    if len(turns) <= 2 * FEWEST_ALIKE:
        return {}
    kinds: dict[Any, list[int]] = {}
    forms = list(map(_form, turns))
    for index in range(1, len(turns) - 1):
        if (
            turns[index].role == "assistant"
            and turns[index].trained
            and NO_SPAN not in spans[index - 1 : index + 2 : 2]
        ):
            kinds.setdefault(tuple(forms[index - 1 : index + 2]), []).append(index)

    found: dict[int, Span] = {}
    for first, *between, last in (indices for indices in kinds.values() if len(indices) >= FEWEST_ALIKE):
        markers = set()
        for index in (first, last):
            if (span := span_in_whole(index)) is None:
                return {}
            found[index] = span
            markers.add((text[spans[index - 1][1] : span[0]], text[span[1] : spans[index + 1][0]]))
        before, after = markers.pop()
        for index in between if before and not markers else ():
            start, end = spans[index - 1][1], spans[index + 1][0]
            span = start + len(before), end - len(after)
            if missing_part(turns[index], text[start:end]):
                return {}
            if text.startswith(before, start) and text.endswith(after, span[0], end):
                found[index] = span
    return found


def _form(turn: Message) -> tuple[Any, ...]:
    """What a template's markers may depend on."""
    parts = bool(turn.content), turn.content[:1].isspace(), turn.content[-1:].isspace(), bool(turn.reasoning)
    return turn.role, turn.is_data, min(len(turn.tool_calls), 2), *parts
