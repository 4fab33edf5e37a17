"""The user's tools and environments, found and checked before any model loads."""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from paddle_post.arguments import Settings
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.tool_options import ToolOptions
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.tools import Schema
from paddle_post.data.offered_tools import ENVIRONMENT, OfferedTools
from paddle_post.episodes.calling import Caller, CallResult, OutOfTime, main_thread_reason, with_arguments
from paddle_post.episodes.schemas import NoSchema, function_schema
from paddle_post.rewards import Rewards
from paddle_post.rewards.user_code import UserFunction, find_function, name_of, what_was_raised

_NOT_TOOLS = ("reset", "get_reward")


class Toolbox:
    """Environments are made as they are needed, and then reset for later episodes, as in TRL."""

    def __init__(self, options: ToolOptions) -> None:
        self.caller = Caller(options.tool_timeout, options.tool_concurrency)
        self.max_iterations = options.max_tool_calling_iterations
        given = options.environment_factory
        entries: dict[Any, str] = given if isinstance(given, dict) else {None: given} if given else {}
        self._factories = {name: find_function(entry, "environment_factory") for name, entry in entries.items()}
        functions = [find_function(entry, "tools") for entry in options.tools or ()]
        self._code = [*functions, *self._factories.values()]
        # Of the code and the settings that decide what the tools answer.
        self.digest = value_digest([[one.digest for one in self._code], list(entries), self.max_iterations])

        names = [getattr(one.function, "__name__", name_of(one.function)) for one in functions]
        schemas = [_schema(one.function, name, "tools") for one, name in zip(functions, names, strict=True)]
        self._tools = dict(zip(names, functions, strict=True))
        self.in_main_thread: set[str] = set()  # the tools that run in no other
        for name, one in self._tools.items():
            self._choose_thread([name], name, one.function, one)
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        self._busy: list[tuple[str | None, Any]] = []
        self._rewarding: dict[type, None] = {}
        by_environment = {name: [*schemas, *self._probe(name)] for name in self._factories}
        reset_fields = {name: _mentioned(self._idle[name][0].reset) for name in self._factories}
        self.offered = OfferedTools(by_environment or {None: schemas}, reset_fields)
        for offered in self.offered.schemas.values():
            names = [schema["function"]["name"] for schema in offered]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"Two tools are named {twice[0]}, so a call could mean either. Rename one.")

    @classmethod
    def of(cls, options: object) -> "Toolbox | None":
        return cls(options) if isinstance(options, ToolOptions) and options.has_tools else None

    @property
    def rewards(self) -> list[UserFunction]:
        """A reward function for each class of environment that has `get_reward`, named after that class."""
        return [UserFunction(partial(self._get_rewards, kind), kind.__name__, "get_reward") for kind in self._rewarding]

    def tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        return {**self._tools, **(_methods(environment) if self._factories else {})}

    def move_to_main_thread(self, tools: Collection[str], cause: str) -> None:
        if not self.in_main_thread.issuperset(tools):
            self.in_main_thread.update(tools)
            logger.info("%s, so its calls run in the main thread, one at a time.", cause)

    def start(self, row: PromptRow, seed: Sequence[int]) -> tuple[Any, str]:
        """Returns an environment that has been reset for this row, and the text that joins the prompt."""
        name = self.offered.environment_of(row.columns)
        environment = self._idle[name].pop() if self._idle[name] else self._make(name, RunError)
        self._busy.append((name, environment))
        fields = {"prompt": row.prompt} | {
            key: value for key, value in row.columns.items() if name is None or key != ENVIRONMENT
        }
        parameters = inspect.signature(environment.reset).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            fields = {key: value for key, value in fields.items() if key in parameters}
        with _seeded(seed):
            outcome = self.caller.call_now(with_arguments(environment.reset, fields))
        what = f"{type(environment).__name__}.reset"
        observation = self._value(outcome, what, RunError)
        if (text := "" if observation is None else text_of(observation)) is None:
            raise RunError(f"{what} returned a {type(observation).__name__}. Return text for the prompt, or None.")
        return environment, text

    def discard(self, environment: Any) -> None:
        """An environment whose call ran out of time may still be running it, so it serves no other episode."""
        self._busy = [pair for pair in self._busy if pair[1] is not environment]

    def free_environments(self) -> None:
        """Call it once the earlier episodes have their rewards."""
        while self._busy:
            name, environment = self._busy.pop()
            self._idle[name].append(environment)

    def close(self) -> None:
        for function in self._code:
            function.close()

    def _choose_thread(self, tools: Collection[str], owner: str, code: Any, found: UserFunction) -> None:
        if reason := "chdir" if found.directory else main_thread_reason(code):
            self.move_to_main_thread(tools, f"{owner} uses {reason}")

    def _probe(self, name: str | None) -> list[Schema]:
        environment = self._make(name, InputError)
        kind = type(environment)
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"environment_factory: {kind.__name__} has no method `reset`. Add `reset(self, **row)`.")
        self._idle[name].append(environment)
        self._choose_thread(_methods(environment), kind.__name__, environment, self._factories[name])
        if callable(getattr(environment, "get_reward", None)):
            self._rewarding[kind] = None
        setting = f"environment_factory: {kind.__name__}'s public methods are its tools"
        return [_schema(method, key, setting) for key, method in _methods(environment).items()]

    def _make(self, name: str | None, failure: type[Exception]) -> Any:
        factory = self._factories[name]
        return self._value(self.caller.call_now(factory), f"environment_factory: {factory.name}", failure)

    def _get_rewards(self, kind: type[Any], environments: Sequence[Any]) -> list[Any]:
        outcomes = [self.caller.call_now(one.get_reward) if type(one) is kind else CallResult() for one in environments]
        for outcome in outcomes:
            if isinstance(outcome.error, OutOfTime):
                raise TimeoutError(f"get_reward took over {self.caller.seconds:g} seconds. See tool_timeout")
            if outcome.error:
                raise outcome.error
        return [outcome.value for outcome in outcomes]

    def _value(self, outcome: CallResult, what: str, failure: type[Exception]) -> Any:
        if isinstance(outcome.error, OutOfTime):
            raise failure(f"{what} took over {self.caller.seconds:g} seconds. Fix it, or raise tool_timeout.")
        if outcome.error:
            raise failure(f"{what} {what_was_raised(outcome.error)}.")
        return outcome.value


def rewards_with(toolbox: Toolbox | None, options: RewardOptions, device: str, is_optional: bool = False) -> Rewards:
    """The rewards of `reward_funcs`, and those of any environments."""
    return Rewards(
        options, device, is_optional, toolbox.rewards if toolbox and toolbox.offered.has_environments else None
    )


def offered_tools(settings: Settings) -> OfferedTools | None:
    """For a command that only reads the data."""
    toolbox = Toolbox.of(settings.training) if settings.task_row.samples_replies else None
    return toolbox.offered if toolbox else None


def text_of(value: Any) -> str | None:
    """A text, or that of a list of text parts. A lone surrogate, which no tokenizer takes, becomes a question mark."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and one.get("type") == "text" for one in value):
        value = "".join(str(part.get("text", "")) for part in value)
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _methods(environment: Any) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {name: getattr(environment, name) for name in names if name[0] != "_" and name not in _NOT_TOOLS}


def _schema(function: Callable[..., Any], name: str, setting: str) -> Schema:
    try:
        return function_schema(function, name)
    except NoSchema as lack:
        raise InputError(f"{setting}: {name} {lack}.") from None


def _mentioned(reset: Callable[..., Any]) -> list[str]:
    """Its parameters, and the words that it quotes, as in `row["question"]`."""
    code = getattr(inspect.unwrap(reset), "__code__", None)
    quoted = (one for one in (code.co_consts if code else ()) if isinstance(one, str) and one.isidentifier())
    return sorted({*inspect.signature(reset).parameters, *quoted})


@contextmanager
def _seeded(seed: Sequence[int]) -> Iterator[None]:
    """A `reset` that draws its problem at random must draw the same one on any rank, and after a resume."""
    states = random.getstate(), np.random.get_state()
    random.seed(str(list(seed)))
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
