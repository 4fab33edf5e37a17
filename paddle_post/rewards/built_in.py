"""The built-in rewards, which `reward_funcs` selects by name."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence

from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.example import PromptRow
from paddle_post.inference.thinking import Thinking
from paddle_post.rewards.math_checker import Attempt, MathChecker
from paddle_post.rewards.scorer import Answered, Purpose, RewardLog, Scorer, StepState
from paddle_post.rewards.tool_calls import ToolCallMatch

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def _after_thinking(text: str, begun: bool = False) -> str:
    return Thinking().answer(text, begun)[0]


def _final_answer(text: str) -> str:
    """GSM8K and similar data sets give the final answer after the worked solution and a `####`."""
    return text.rpartition("####")[2].strip()


class NeedsAnswer(Scorer):
    """Counts the rows that have no answer, which it skips, and refuses data in which none has one."""

    def __init__(self, options: RewardOptions | None = None) -> None:
        self._rows, self._lacking, self._first_lacking = 0, 0, 0
        self._columns: list[str] = []

    def answer_of(self, prompt: PromptRow) -> str:
        return (prompt.answer or "").strip()

    def notice(self, row: int, prompt: PromptRow) -> None:
        self._rows, self._columns = self._rows + 1, list(prompt.columns)
        if not self.answer_of(prompt):
            self._lacking, self._first_lacking = self._lacking + 1, self._first_lacking or row

    def check(self) -> None:
        rows, lacking, first = self._rows, self._lacking, self._first_lacking
        self._rows = self._lacking = self._first_lacking = 0
        if lacking and lacking == rows:
            others = f" Their other columns are: {', '.join(self._columns[:12])}." if self._columns else ""
            raise InputError(
                f"reward_funcs: {self.name} compares a reply with its row's answer, and no row has one.{others} "
                "Set field_answer to the column that holds the answer, or choose another reward."
            )
        if lacking:
            logger.warning("%s skips %d of %d prompts, from row %d: no answer.", self.name, lacking, rows, first)


class _AgainstAnswer(NeedsAnswer):
    """Compares what a reply says after its thinking with the row's answer."""

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        answers = (self.answer_of(reply.prompt) for reply in replies)
        return [
            self.compare(_after_thinking(reply.text, reply.opens_in_thought), _after_thinking(answer), reply)
            if answer
            else None
            for reply, answer in zip(replies, answers, strict=True)
        ]

    @abstractmethod
    def compare(self, reply: str, answer: str, source: Answered) -> float | None: ...


class _Math(_AgainstAnswer):
    name, purpose = "math", Purpose.MATH

    def __init__(self, options: RewardOptions) -> None:
        super().__init__(options)
        self._checker = MathChecker()

    def compare(self, reply: str, answer: str, source: Answered) -> float | None:
        prompt = source.prompt.prompt
        questions = [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt if one["role"] == "user"]
        return self._checker.check(Attempt(reply, _final_answer(answer), "".join(questions[-1:]), source.stopped))

    def close(self) -> None:
        self._checker.close()


class _ExactMatch(_AgainstAnswer):
    name, purpose = "exact_match", Purpose.EXACT

    def compare(self, reply: str, answer: str, source: Answered) -> float:
        return float(_final_answer(reply) == _final_answer(answer))


class _Agreement(_AgainstAnswer):
    """The F1 of the two texts' words."""

    name = "agreement"

    def compare(self, reply: str, answer: str, source: Answered) -> float:
        ours, theirs = (Counter(_WORD.findall(text.casefold())) for text in (reply, answer))
        words = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / words if words else float(reply.strip() == answer.strip())


class _Pattern(Scorer):
    name, purpose = "pattern", Purpose.PATTERN

    def __init__(self, options: RewardOptions) -> None:
        if not options.reward_pattern:
            raise InputError("reward_funcs has pattern. Set reward_pattern to the regular expression to look for.")
        try:
            self._pattern = re.compile(options.reward_pattern, re.DOTALL)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"reward_pattern is not a regular expression: {error}. Fix it.") from None

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float]:
        return [float(bool(self._pattern.search(reply.text))) for reply in replies]


class _Length(Scorer):
    name, purpose = "length", Purpose.STYLE

    def __init__(self, options: RewardOptions) -> None:
        self._target = options.reward_length
        if self._target is not None and self._target < 1:
            raise InputError(f"reward_length is {self._target}. Give a number of tokens, 1 or more.")

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float]:
        target = self._target
        return [-abs(len(reply.ids) - target) / target if target else len(reply.ids) for reply in replies]


BUILT_IN: dict[str, Callable[[RewardOptions], Scorer]] = {
    kind.name: kind for kind in (_Math, _ExactMatch, _Agreement, _Pattern, _Length, ToolCallMatch)
}
