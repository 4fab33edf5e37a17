"""The built-in reward that compares a reply's tool calls with those of its row."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.conversation import InvalidRow
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.tools import as_call, holds_calls, written_calls
from paddle_post.rewards.scorer import Answered, Purpose, RewardLog, Scorer, StepState

Call = Mapping[str, Any]  # its name and its arguments


class ToolCallMatch(Scorer):
    name, purpose = "tool_call_match", Purpose.EXACT

    def __init__(self, options: RewardOptions) -> None:
        self._prompts = Counter[bool | None]()  # by whether a call is due

    def notice(self, row: int, prompt: PromptRow) -> None:
        due = due_calls(prompt)
        self._prompts[None if due is None else bool(due)] += 1

    def check(self) -> None:
        prompts, self._prompts = self._prompts, Counter()
        if prompts and prompts[None] == prompts.total():
            raise InputError(
                f"reward_funcs: {self.name} compares a reply's calls with its row's, and no row has any. Give "
                "conversations with tool calls, or set field_answer to the column that holds the calls."
            )
        if prompts[None]:
            message = "%s skips %d of %d prompts, whose rows have no tools or no reply."
            logger.warning(message, self.name, prompts[None], prompts.total())
        if prompts and not prompts[True]:
            message = "No call is due at any of these %d prompts, so %s rewards never calling. See prompt_turns."
            logger.warning(message, prompts.total(), self.name)

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        return [None if (due := due_calls(reply.prompt)) is None else float(_matches(reply, due)) for reply in replies]


def due_calls(prompt: PromptRow) -> list[dict[str, Any]] | None:
    """The calls of the row's reply, or else those that its answer lists. None where the row does not say."""
    if not prompt.calls and prompt.answer:
        with suppress(InvalidRow):
            if holds_calls(prompt.answer):
                calls = (as_call(call, "the answer") for call in written_calls(prompt.answer)[1])
                return [{"name": call.name, "arguments": call.arguments} for call in calls]
        if prompt.tools and prompt.answer.strip() == "[]":
            return []
    return prompt.calls


def _matches(reply: Answered, due: Sequence[Call]) -> bool:
    """An episode is judged by its first turn, as the row's later turns follow from the row's own results."""
    calls = reply.messages[0].get("tool_calls", ()) if reply.messages else reply.tool_calls
    if not reply.stopped and len(reply.messages) < 2:  # it may have been about to call
        return False
    if not due:
        return not calls and bool(reply.text.strip())
    defaults = {tool["function"]["name"]: _defaults(tool["function"]) for tool in reply.prompt.tools or ()}
    made, wanted = (
        Counter((call["name"], _by_value(defaults.get(call["name"], {}) | call["arguments"])) for call in side)
        for side in ([call["function"] for call in calls], due)
    )
    return made == wanted


def _defaults(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schemas = properties.items() if isinstance(properties, dict) else ()
    return {name: schema["default"] for name, schema in schemas if isinstance(schema, dict) and "default" in schema}


def _by_value(value: Any) -> Hashable:
    """A form that is equal for equal JSON values. Python takes 2.0 for 2, as is wanted, but also true for 1."""
    if isinstance(value, dict):
        return frozenset((key, _by_value(item)) for key, item in value.items())
    if isinstance(value, list):
        return list, *map(_by_value, value)
    return isinstance(value, bool), value
