"""Users' reward functions with the signatures of verl and OpenRLHF. Their parameters' names tell them apart."""

import asyncio
import inspect
import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.data.example import PromptRow
from paddle_post.rewards.correctness import purpose_of_function
from paddle_post.rewards.functions import Fault, RewardFunction
from paddle_post.rewards.scorer import Answered, RewardLog, StepState
from paddle_post.rewards.user_code import UserFunction


def scorer_for(found: UserFunction, keywords: Mapping[str, Any]) -> RewardFunction:
    names: set[str] = set()
    with suppress(ValueError):  # `RewardFunction` reports a function that has no signature
        names = set(inspect.signature(found.function).parameters)
    if names.isdisjoint(("completions", "completion_ids")):
        for mark, kind in (("solution_str", _Verl), ("solution_strs", _VerlBatch), ("queries", _OpenRLHF)):
            if mark in names:
                return kind(found, keywords)
    return RewardFunction(found, keywords)


class _Borrowed(RewardFunction):
    answer_parameter: ClassVar[str]
    answer_column: ClassVar[str]
    reward_key: ClassVar[str]  # of a result that is a dict

    def __init__(self, found: UserFunction, keywords: Mapping[str, Any]) -> None:
        super().__init__(found, keywords)
        if self._required:
            raise InputError(
                f"reward_funcs: {self.name} requires `{self._required[0]}`, but is called with "
                f"{', '.join(self.always_given)}. Give it a default, or a value in reward_kwargs."
            )
        self._has_answer = False
        self.purpose = purpose_of_function(self.name, self.answer_parameter in self._accepted)

    def notice(self, row: int, prompt: PromptRow) -> None:
        super().notice(row, prompt)
        self._has_answer |= self._answer(prompt) is not None

    def check(self) -> None:
        if self._noticed is not None and self.answer_parameter in self._needed and not self._has_answer:
            raise InputError(
                f"reward_funcs: {self.name} requires `{self.answer_parameter}`, but no row has {self.answer_column}. "
                "Set field_answer to the column that holds it."
            )
        super().check()

    def _answer(self, prompt: PromptRow) -> Any:
        """The answer as the file stores it, which may be a number, a list or a table."""
        value: Any = prompt.columns
        for name in (prompt.answer_field or self.answer_column).split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return prompt.answer if value is None else value

    def _values(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[Any]:
        results = self._results(replies)
        details = [self._details(result) if isinstance(result, Mapping) else {} for result in results]
        for key in dict.fromkeys(key for each in details for key in each):
            column = [_plain(each.get(key)) for each in details]
            log.log_extra(key, column)
            for value in column:
                if isinstance(value, int | float) and np.isfinite(value):
                    log.log_metric(f"rewards/{self.name}/{key}", value)
        if lacking := [result for result in results if isinstance(result, Mapping) and self.reward_key not in result]:
            raise Fault(f"returned {reprlib.repr(lacking[0])}. Put the reward under {self.reward_key!r}")
        return [_plain(result[self.reward_key] if isinstance(result, Mapping) else result) for result in results]

    def _results(self, replies: Sequence[Answered]) -> list[Any]:
        """Calls the function for each reply. The calls of an async function run at the same time."""
        calls = [self._wanted(self._arguments_for(reply)) for reply in replies]

        async def together() -> list[Any]:
            return await asyncio.gather(*(self._function(**arguments) for arguments in calls))

        if self.is_async:
            return list(self._finished(together()))
        return [self._finished(self._function(**arguments)) for arguments in calls]

    def _details(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        return {key: value for key, value in result.items() if key != self.reward_key}

    @abstractmethod
    def _arguments_for(self, reply: Answered) -> dict[str, Any]: ...


class _Verl(_Borrowed):
    always_given = ("data_source", "solution_str", "ground_truth", "extra_info")
    answer_parameter, answer_column, reward_key = "ground_truth", "reward_model.ground_truth", "score"

    def _arguments_for(self, reply: Answered) -> dict[str, Any]:
        columns = reply.prompt.columns
        values = (columns.get("data_source"), reply.text, self._answer(reply.prompt), columns.get("extra_info") or {})
        return dict(zip(self.always_given, values, strict=True))


class _VerlBatch(_Verl):
    """As verl's batch reward manager calls it."""

    always_given = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    answer_parameter = "ground_truths"

    def _results(self, replies: Sequence[Answered]) -> list[Any]:
        each = list(map(self._arguments_for, replies))
        return self._listed({name: [arguments[name] for arguments in each] for name in self.always_given})


class _OpenRLHF(_Borrowed):
    """It gets lists of one reply, as OpenRLHF gives them, since some functions read only the first."""

    always_given = ("queries", "prompts", "labels")
    answer_parameter, answer_column, reward_key = "labels", "label", "rewards"

    def _arguments_for(self, reply: Answered) -> dict[str, Any]:
        prompt, whole = reply.rendered
        return {"queries": [whole], "prompts": [prompt], "labels": [self._answer(reply.prompt)]}

    def _details(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        scores = {"scores": result["scores"]} if "scores" in result else {}
        return {key: _only(value) for key, value in (scores | dict(result.get("extra_logs") or {})).items()}

    def _values(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[Any]:
        return list(map(_only, super()._values(replies, state, log)))


def _plain(value: Any) -> Any:
    """Turns a tensor or a NumPy value into Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _only(value: Any) -> Any:
    value = _plain(value)
    return _only(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value
