"""The one conversation type that every format is turned into, and the ways a row can fail."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paddle_post.data.example import PromptRow, TokenPath

Role = Literal["system", "user", "assistant", "tool"]


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Message(NamedTuple):
    role: Role
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    name: str = ""
    call_id: str = ""  # the call that a tool's result answers
    trained: bool = True  # false for a turn that is only context
    is_data: bool = False  # a tool's result that the row gave as an object, a list or a number; `content` is its JSON


Turns = tuple[Message, ...]


class TemplateInputs(NamedTuple):
    """What a row gives the template besides its messages."""

    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None


NO_CONTEXT = TemplateInputs()


class Candidate(NamedTuple):
    """A complete conversation that ends with one of the replies to a prompt."""

    turns: Turns
    score: float = 0.0  # the highest wins
    rows: tuple[int, ...] = ()  # the records that it is made of, where a format joins several


class RowColumns(NamedTuple):
    """The parts of a prompt's row that are passed to the reward functions."""

    others: dict[str, Any]
    answer: str | None
    prompt_is_text: bool
    calls: list[dict[str, Any]] | None = None  # as in `PromptRow`


@dataclass(slots=True)
class Sample:
    """What a format reads from a row: conversations, best first, or else plain text or pretokenized ids."""

    candidates: list[Candidate]
    context: TemplateInputs = NO_CONTEXT
    label: bool | None = None
    margin: float = 0.0
    text: str | None = None
    tokens: TokenPath | None = None
    from_text: bool = False  # the row gives a text, and not only messages
    from_messages: bool = False  # the row is one list of messages, and sets no prompt apart
    row: int = 0
    dev_group: str = ""  # its row's value of dev_group_by
    uncounted_tokens: int = 0  # an estimate of the tokens cut from the middle of huge texts before tokenising
    notes: set[str] = field(default_factory=set)  # for the report
    left_out: list[tuple[Candidate, str]] = field(default_factory=list)  # with the reason
    columns: RowColumns | None = None  # set only for a prompt that awaits a reply
    prompt: PromptRow | None = None  # `columns` together with the prompt's cleaned text
    prompt_ending: str | None = None  # what follows the assistant's header, in a prompt that came rendered


def single(turns: Turns) -> Sample:
    return Sample([Candidate(turns)])


def ranked(conversations: Sequence[Turns], scores: Sequence[float] | None = None) -> Sample:
    """Build a sample ordered by score. Without scores, the conversations must already be best first."""
    candidates = map(Candidate, conversations, range(0, -len(conversations), -1) if scores is None else scores)
    return Sample(sorted(candidates, key=lambda candidate: -candidate.score))


class RowError(Exception):
    def __init__(self, cause: str, reason: str) -> None:
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason

    def __str__(self) -> str:
        return self.cause


class InvalidRow(RowError):
    """A row that stops the run unless skip_invalid is set. The message gives the cause and the remedy."""

    row: int | None = None  # the record at fault, where a format joins several

    def __init__(self, cause: str, reason: str = "malformed") -> None:
        super().__init__(cause, reason)


class UselessRow(RowError):
    """A well-formed row that is counted and skipped, whatever the settings."""

    def __init__(self, reason: str, cause: str = "") -> None:
        super().__init__(cause, reason)
        self.args = (reason, cause)


def fork_of(conversations: Sequence[Turns]) -> int:
    """Return how many turns the conversations share before their replies."""
    if any(not turns or turns[-1].role != "assistant" for turns in conversations):
        raise InvalidRow("each side must end with an assistant turn. Add the reply, or remove the turns after it")
    first = conversations[0]
    most = min(map(len, conversations)) - 1  # every side keeps a turn to score
    fork = next((i for i in range(most) if any(turns[i] != first[i] for turns in conversations)), most)
    if not any(turn.role == "user" and turn.content.strip() for turn in first[:fork]):
        raise InvalidRow("the replies share no user turn with text in it. Give them the same, non-empty prompt")
    return fork


def as_context(turns: Turns) -> Turns:
    """Mark the assistant's turns as context, so that they are not trained on."""
    return tuple([turn._replace(trained=False) if turn.role == "assistant" else turn for turn in turns])


def with_reply(prompt: Turns, reply: str) -> Turns:
    """Append a reply to a prompt. If the prompt ends with the start of the reply, the two become one turn."""
    if prompt and prompt[-1].role == "assistant":
        return (*prompt[:-1], prompt[-1]._replace(content=prompt[-1].content + reply, trained=True))
    return (*prompt, Message("assistant", reply))


def with_turns(prompt: Turns, episode: Turns) -> Turns:
    """Append an episode to a prompt. Its first turn already holds any start of the reply that the prompt ends with."""
    return (*(prompt[:-1] if prompt[-1].role == "assistant" else prompt), *episode)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
