"""Checks mathematical answers in a separate process, since a reply such as 9^{9^{9^9}} would hang the run."""

import json
import logging
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.data.store.workers import WorkerPool
from paddle_post.rewards.math_equality import is_right
from paddle_post.rewards.stated_answer import AnswerFinder

# This is CPU time, so that a busy machine gives the same rewards.
SECONDS_A_REPLY = 5.0


class Attempt(NamedTuple):
    reply: str
    answer: str
    question: str = ""
    is_whole: bool = True  # the reply ended, and was not cut off


@lru_cache(maxsize=1024)
def _expected(answer: str) -> tuple[list[str], bool]:
    """The values of a row's answer, which may be a worked solution, and whether it is the letter of a choice."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(answer, parse_float=str), list) and len(listed) == 1:
            answer = str(listed[0])
    values = AnswerFinder().find(answer)
    if choice := re.fullmatch(r"(?:\\[a-z]+\{)?\(?([A-J])\)?\}?", ", ".join(values)):
        return [choice[1]], True
    return values, False


def verdict(attempt: Attempt) -> float | None:
    expected, is_choice = _expected(attempt.answer)
    if not expected:
        return None
    stated = AnswerFinder(attempt.question, is_choice).find(attempt.reply, attempt.is_whole)
    return float(set(stated) == set(expected) if is_choice else is_right(stated, expected))


class _Verifier:
    """Runs in the checker's process."""

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # otherwise it warns that its timeouts are off
        verdict(Attempt(r"\boxed{\frac{x}{2}}", "0.5x"))  # a warm-up, so that imports don't count against a reply

    def verify(self, job: tuple[Callable[[Attempt], float | None], Attempt, float]) -> float | None:
        judge, attempt, seconds = job
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
        try:
            return judge(attempt)
        except Exception:  # SymPy raises errors of many kinds on nonsense, and so does int() on thousands of digits
            return 0.0
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


class MathChecker:
    def __init__(self, reward: str = "math", judge: Callable[[Attempt], float | None] = verdict) -> None:
        self._reward, self._judge = reward, judge
        self._pool: WorkerPool | None = None
        self._has_warned = False

    def check(self, attempt: Attempt) -> float | None:
        """Returns 1 or 0, or None if the row's answer has no number or formula."""
        from loky import BrokenProcessPool

        if self._pool is None:
            self._pool = WorkerPool(1, _Verifier, "verify")
            try:
                self._pool.submit((self._judge, Attempt("1", "1"), 0)).result()
            except BrokenProcessPool:
                self.close()
                raise RunError(
                    f"The reward {self._reward} could not start its checker. Run `pip install math-verify`."
                ) from None
        try:
            reward: float | None = self._pool.submit((self._judge, attempt, SECONDS_A_REPLY)).result()
        except BrokenProcessPool:
            self.close()
            logger.warning(
                "%s gives 0 to a reply that it could not check in %g seconds.", self._reward, SECONDS_A_REPLY
            )
            return 0.0
        if reward is None and not self._has_warned:
            self._has_warned = True
            example = attempt.answer[:80]
            logger.warning("%s finds no number or formula in some rows' answers, such as %r.", self._reward, example)
        return reward

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
