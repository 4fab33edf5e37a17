"""`prompt`, `chosen` and `rejected`, as text or messages. Whole conversations need no `prompt`."""

from paddle_post.data.conversation import InvalidRow, Turns
from paddle_post.data.fields import Row, as_turns, is_blank, required
from paddle_post.data.formats import hh_rlhf

FIELDS = ("prompt", "chosen", "rejected")


def matches(row: Row) -> bool:
    return (row.get("chosen") is not None or row.get("rejected") is not None) and not hh_rlhf.matches(row)


def conversations(row: Row) -> list[Turns]:
    prompt = () if is_blank(row.get("prompt")) else as_turns(row["prompt"], "'prompt'", "user")
    return [
        _whole(prompt, as_turns(required(row, name), repr(name), "assistant"), name) for name in ("chosen", "rejected")
    ]


def _whole(prompt: Turns, side: Turns, name: str) -> Turns:
    if not side:
        raise InvalidRow(f"{name!r} is an empty list. Give it the reply")
    if not prompt:
        if all(turn.role != "user" for turn in side):
            raise InvalidRow(
                f"'prompt' is missing or empty, and {name!r} has no user turn. Put the question under 'prompt'"
            )
        return side
    ours, theirs = _trimmed(prompt), _trimmed(side)
    if theirs[: len(ours)] == ours:
        return side
    if side[0].role == "assistant" or (side[0].role == "user" and prompt[-1].role != "user"):
        return prompt + side
    if ours[0][0] == "system" and theirs[: len(ours) - 1] == ours[1:]:
        return prompt[:1] + side
    # Beside whole conversations, `prompt` often repeats just the first or the last question.
    if not set(ours) <= set(theirs):
        raise InvalidRow(f"'prompt' differs from the conversation in {name!r}. Remove it, or make them agree")
    return side


def _trimmed(turns: Turns) -> list[tuple[str, str]]:
    return [(turn.role, turn.content.strip()) for turn in turns]
