"""The rewards of TRL and open-r1, under their names and with their results. `reward_kwargs` sets their fields."""

import math
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.data.example import PromptRow
from paddle_post.rewards.built_in import NeedsAnswer
from paddle_post.rewards.math_checker import Attempt, MathChecker
from paddle_post.rewards.scorer import Answered, Purpose, RewardLog, Scorer, StepState

_THINK_THEN_ANSWER = r"<think>\n.*?\n</think>\n<answer>\n{}\n</answer>(?:\n|\Z)"
_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_STEP = re.compile(r"Step \d+:|\A\d+\.|\n[-*]|(?:First|Second|Next|Finally),")


def _verified(attempt: Attempt, solution_mode: str, **normalization: Any) -> float | None:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    if not (expected := parse(attempt.answer, extraction_mode=solution_mode, parsing_timeout=None)):
        return None
    marked_only = LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=LatexNormalizationConfig(units=True, **normalization),
    )
    stated = parse(attempt.reply, [marked_only], extraction_mode="first_match", parsing_timeout=None)
    return float(verify(expected, stated, timeout_seconds=None))


def _trl_verdict(attempt: Attempt) -> float | None:
    return _verified(attempt, "any_match")


def _open_r1_verdict(attempt: Attempt) -> float | None:
    return _verified(attempt, "first_match", nits=False, malformed_operators=False, basic_latex=True, boxed="all")


# Rewards that check alike share a process, which starts when it is first needed.
_TRL_CHECKER = MathChecker("accuracy_reward", _trl_verdict)
_R1_CHECKER = MathChecker("accuracy", _open_r1_verdict)


def _require(holds: bool, reward: str, requirement: str) -> None:
    if not holds:
        raise InputError(f"reward_kwargs: {reward} needs {requirement}.")


@dataclass(kw_only=True, eq=False)
class _OfOneReply(Scorer):
    purpose = Purpose.STYLE

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        return list(map(self.of, replies))

    @abstractmethod
    def of(self, reply: Answered) -> float | None: ...


@dataclass(kw_only=True, eq=False)
class _Accuracy(NeedsAnswer, _OfOneReply):
    name, purpose = "accuracy_reward", Purpose.MATH
    _checker = _TRL_CHECKER

    def __post_init__(self) -> None:
        NeedsAnswer.__init__(self)

    def answer_of(self, prompt: PromptRow) -> str:
        solution = None if prompt.answer_field else prompt.columns.get("solution")
        return super().answer_of(prompt) if solution is None else str(solution).strip()

    def of(self, reply: Answered) -> float | None:
        answer = self.answer_of(reply.prompt)
        return self._checker.check(Attempt(reply.text, answer)) if answer else None

    def close(self) -> None:
        self._checker.close()


@dataclass(kw_only=True, eq=False)
class _ReasoningAccuracy(_Accuracy):
    name = "reasoning_accuracy_reward"
    reasoning_delimiters: list[str] = field(default_factory=lambda: ["</think>"])

    def of(self, reply: Answered) -> float | None:
        end = next((delimiter for delimiter in self.reasoning_delimiters if delimiter in reply.text), None)
        return super().of(reply._replace(text=reply.text.rpartition(end)[2])) if end else 0.0


@dataclass(kw_only=True, eq=False)
class _CosineScaled(_Accuracy):
    """A short right reply earns the most, and a short wrong one the least."""

    name, purpose = "cosine_scaled_reward", Purpose.GRADE
    max_len: int
    min_value_wrong: float = -1.0
    max_value_wrong: float = -0.5
    min_value_correct: float = 0.5
    max_value_correct: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.max_len > 0, self.name, "a max_len above 0")

    def of(self, reply: Answered) -> float | None:
        correct = super().of(reply)
        return None if correct is None else self._scaled(bool(correct), min(len(reply.ids) / self.max_len, 1))

    def _scaled(self, is_correct: bool, progress: float) -> float:
        short, long = self.max_value_correct, self.min_value_correct
        if not is_correct:
            short, long = self.min_value_wrong, self.max_value_wrong
        return long + (short - long) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(kw_only=True, eq=False)
class _ThinkFormat(_OfOneReply):
    name = "think_format_reward"

    def of(self, reply: Answered) -> float:
        return float(reply.text.startswith("<think>") and reply.text.count("<think>") == 1 and "</think>" in reply.text)


@dataclass(kw_only=True, eq=False)
class _RepeatedTokens(_OfOneReply):
    name = "repetition_penalty_reward"
    ngram_size: int = 3
    max_penalty: float = -1.0

    def __post_init__(self) -> None:
        _require(self.ngram_size > 0 >= self.max_penalty, self.name, "an ngram_size above 0, and no positive penalty")

    def units(self, reply: Answered) -> Sequence[Any]:
        return reply.ids

    def of(self, reply: Answered) -> float:
        units = self.units(reply)
        ngrams = [tuple(units[start : start + self.ngram_size]) for start in range(len(units) - self.ngram_size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return self.max_penalty * repeats / len(ngrams) if repeats else 0.0


@dataclass(kw_only=True, eq=False)
class _Overlong(_OfOneReply):
    """DAPO's penalty, which falls from 0 to -1 over the last `soft_punish_cache` tokens."""

    name = "soft_overlong_punishment_reward"
    max_completion_len: int = 1280
    soft_punish_cache: int = 256

    def of(self, reply: Answered) -> float:
        room = self.max_completion_len - len(reply.ids)
        return -1.0 if room < 0 else 0.0 if room >= self.soft_punish_cache else room / self.soft_punish_cache - 1


# open-r1's rewards follow. They count characters and words where TRL's count tokens.


@dataclass(kw_only=True, eq=False)
class _R1Accuracy(_Accuracy):
    name = "accuracy"
    _checker = _R1_CHECKER


@dataclass(kw_only=True, eq=False)
class _R1Cosine(_CosineScaled):
    name = "cosine"
    _checker = _R1_CHECKER
    max_len: int = 1000
    min_value_wrong: float = 0.0

    def of(self, reply: Answered) -> float:
        correct = _Accuracy.of(self, reply)
        return 1.0 if correct is None else self._scaled(bool(correct), len(reply.text) / self.max_len)


@dataclass(kw_only=True, eq=False)
class _R1Length(_R1Accuracy):
    """Kimi k1.5's length reward. It compares the replies to one prompt, so that no layout changes it."""

    name, purpose = "len_reward", Purpose.STYLE

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        rewards: list[float | None] = []
        for _, members in groupby(replies, lambda reply: (reply.row, reply.prompt.prompt)):
            group = list(members)
            shortest, longest = (pick(len(reply.text) for reply in group) for pick in (min, max))
            for reply in group:
                brevity = 0.5 - (len(reply.text) - shortest) / (longest - shortest) if longest > shortest else 0.0
                rewards.append(min(brevity, 0) if self.of(reply) == 0 else brevity)
        return rewards


@dataclass(kw_only=True, eq=False)
class _R1Format(_OfOneReply):
    name = "format"

    def of(self, reply: Answered) -> float:
        return float(bool(re.match(_THINK_THEN_ANSWER.format(".*?"), reply.text, re.DOTALL)))


@dataclass(kw_only=True, eq=False)
class _R1CodeFormat(_OfOneReply):
    name = "code_format"
    language: str = "python"

    def of(self, reply: Answered) -> float:
        code = f".*?```{re.escape(self.language)}.*?```.*?"
        return float(bool(re.match(_THINK_THEN_ANSWER.format(code), reply.text, re.DOTALL)))


@dataclass(kw_only=True, eq=False)
class _R1TagCount(_OfOneReply):
    name = "tag_count"

    def of(self, reply: Answered) -> float:
        return sum(reply.text.count(tag) == 1 for tag in _TAGS) / len(_TAGS)


@dataclass(kw_only=True, eq=False)
class _R1Steps(_OfOneReply):
    name = "reasoning_steps"

    def of(self, reply: Answered) -> float:
        return min(len(_STEP.findall(reply.text)) / 3, 1.0)


@dataclass(kw_only=True, eq=False)
class _R1RepeatedWords(_RepeatedTokens):
    name = "repetition_penalty"

    def units(self, reply: Answered) -> Sequence[Any]:
        return reply.text.lower().split()


@dataclass(kw_only=True, eq=False)
class _R1Overlong(_Overlong):
    name = "soft_overlong_punishment"
    max_completion_len: int = 16384
    soft_punish_cache: int = 4096


BORROWED: dict[str, type[Scorer]] = {
    **{kind.name: kind for kind in (_Accuracy, _ReasoningAccuracy, _ThinkFormat)},
    "get_cosine_scaled_reward": _CosineScaled,
    "get_repetition_penalty_reward": _RepeatedTokens,
    "get_soft_overlong_punishment": _Overlong,
    **{kind.name: kind for kind in (_R1Accuracy, _R1Cosine, _R1Length, _R1Format, _R1CodeFormat, _R1TagCount)},
    **{kind.name: kind for kind in (_R1Steps, _R1RepeatedWords, _R1Overlong)},
}
