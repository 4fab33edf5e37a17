"""The interface that every kind of reward implements, and its inputs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from paddle_post.data.example import PromptRow

ENVIRONMENTS = "environments"  # a function gets each episode's environment as it would a column of this name


class Answered(NamedTuple):
    row: int
    prompt: PromptRow
    text: str
    ids: list[int]  # with the stop token, where the reply has one
    opens_in_thought: bool = False  # the template wrote the opening marker
    stopped: bool = True  # false if the length limit cut it off
    rendered: tuple[str, str] = ("", "")  # the prompt, and the prompt with the reply, with their special tokens
    messages: Sequence[dict[str, Any]] = ()  # of an episode, whose last turn is `text`
    tool_calls: Sequence[dict[str, Any]] = ()  # that are written in `text`, where no tool is run


class StepState(NamedTuple):
    """A function's `trainer_state`, under transformers' names."""

    global_step: int
    max_steps: int


class RewardLog:
    """The metrics and extra columns that one reward logs."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras[str(column)].extend(values)


class Purpose(IntEnum):
    """What a reward measures, ordered from the most reliable sign of correctness to the least."""

    MATH = 0
    EXACT = 1
    NAMED_CHECK = 2  # a function whose name says that it checks correctness
    READS_ANSWER = 3  # a function that takes the row's answer
    UNKNOWN = 4
    PATTERN = 5
    GRADE = 6  # it says how good a reply is, on a scale with no pass mark
    STYLE = 7


class Scorer(ABC):
    name: str
    purpose = Purpose.GRADE
    is_async = False  # it mostly waits, so others can run meanwhile

    def identity(self) -> str:
        """Identifies the reward. The value stays the same when a function's code is fixed."""
        return self.name

    def code(self) -> str:
        """A digest of everything besides the settings that decides its rewards."""
        return ""

    def notice(self, row: int, prompt: PromptRow) -> None:  # noqa: B027
        """Is called with each prompt, before `check`."""

    def check(self) -> None:  # noqa: B027
        """Raises an error if it cannot score replies to the prompts that it has seen since the last check."""

    @abstractmethod
    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> Sequence[float | None]:
        """Returns a reward for each reply, or None for a reply to which this reward does not apply."""

    def close(self) -> None:  # noqa: B027
        """Frees its resources. The scorer may still be used afterwards."""
