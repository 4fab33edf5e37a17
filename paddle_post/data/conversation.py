"""The one conversation type that every format is turned into, and the ways a row can fail."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Role = Literal["system", "user", "assistant"]


class Message(NamedTuple):
    role: Role
    content: str


Turns = tuple[Message, ...]


class InvalidRow(Exception):
    """A row that stops the run unless skip_invalid is set. The message gives the cause and the remedy."""

    def __init__(self, cause: str, reason: str = "malformed") -> None:
        super().__init__(cause)
        self.reason = reason


class UselessRow(Exception):
    """A well-formed row that is counted and skipped, whatever the settings."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Preference:
    prompt: Turns
    replies: tuple[Turns, ...]  # best first; their assistant turns are scored


def split_at_fork(conversations: Sequence[Turns]) -> Preference:
    """Whole conversations, best first, as the turns they share and what follows in each."""
    for turns in conversations:
        if not turns or turns[-1].role != "assistant":
            raise InvalidRow("each side must end with an assistant turn. Add the reply, or remove the turns after it")
    first = conversations[0]
    most = min(map(len, conversations)) - 1  # every side keeps a turn to score
    fork = next((i for i in range(most) if any(turns[i] != first[i] for turns in conversations)), most)
    if not any(turn.role == "user" and turn.content.strip() for turn in first[:fork]):
        raise InvalidRow("the replies share no user turn with text in it. Give both the same, non-empty prompt")
    return Preference(first[:fork], tuple(turns[fork:] for turns in conversations))
