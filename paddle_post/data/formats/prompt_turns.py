"""Decides which assistant turns of a conversation a model is asked for, and what the row expects at each."""

from typing import Any, NamedTuple

from paddle_post.data.conversation import Turns


class DueTurn(NamedTuple):
    """The assistant turn at `place`, whose prompt is all that precedes it."""

    place: int
    answer_place: int | None  # of the turn whose text answers that prompt, or None where a call does


def is_asked(setting: str | None, makes_calls: bool) -> bool:
    """Whether `prompt_turns` asks for an assistant turn other than the last."""
    return setting == "all" or (setting != "last" and makes_calls)


def earlier_turns(turns: Turns, last: int, setting: str | None, runs_tools: bool) -> list[DueTurn]:
    """The turns before `last` that are asked for too. A masked turn may be a mistake, so it never is."""
    return [
        DueTurn(place, _answer_place(turns, place, runs_tools))
        for place, turn in enumerate(turns[:last])
        if turn.role == "assistant"
        and turn.trained
        and is_asked(setting, bool(turn.tool_calls))
        and turns[place - 1].role != "assistant"
        and any(before.role == "user" and before.content.strip() for before in turns[:place])
    ]


def _answer_place(turns: Turns, place: int, runs_tools: bool) -> int | None:
    """Where tools are run, a reply goes on until the user speaks again."""
    if runs_tools:
        place = next((end for end in range(place, len(turns)) if turns[end].role == "user"), len(turns)) - 1
    return place if turns[place].role == "assistant" and not turns[place].tool_calls else None


def expected_calls(turns: Turns, place: int, offers_tools: bool) -> list[dict[str, Any]] | None:
    """The calls of the turn at `place`. None if the row lacks that turn, or has nothing to do with tools."""
    if place >= len(turns) or not turns[place].trained:
        return None
    if not offers_tools and not any(turn.tool_calls for turn in turns):
        return None
    return [{"name": call.name, "arguments": call.arguments} for call in turns[place].tool_calls]
