"""math-verify, in a process of its own: a reply such as 9^{9^{9^9}} would hold this one for ever."""

import logging
import re
import signal
from functools import lru_cache
from typing import Any

from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.data.store.workers import WorkerPool

# Of processor time, so that a busy machine gives the same rewards.
SECONDS_A_REPLY = 5.0
# Marks of a text with maths in it, as against a bare expression: a delimiter, a box, or a word that is no command.
_PROSE = re.compile(r"\$|\\[(\[]|\\boxed|(?<![\\{a-zA-Z])[a-zA-Z]{4,}|[a-zA-Z]{2,} [a-zA-Z]{2,}")


@lru_cache(maxsize=1024)
def _parsed_answer(answer: str) -> list[Any]:
    from math_verify import parse

    if re.fullmatch(r"[a-zA-Z]{2,}\.?", answer):  # a word, which would be read as a product of its letters
        return []
    return parse(answer if _PROSE.search(answer) else f"${answer}$", parsing_timeout=None)


class _Verifier:
    """Lives in the other process."""

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # or it warns that its own timeouts are off
        self.verify((r"\boxed{\frac{1}{2}}", "0.5", 0))  # the imports and the grammar are no reply's time

    def verify(self, job: tuple[str, str, float]) -> float | None:
        from math_verify import parse, verify

        reply, answer, seconds = job
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
        try:
            if not (expected := _parsed_answer(answer)):
                return None
            return float(verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


class MathChecker:
    def __init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._has_warned = False

    def check(self, reply: str, answer: str) -> float | None:
        """1 or 0, or None where the answer holds no maths."""
        from loky import BrokenProcessPool

        if self._pool is None:
            self._pool = WorkerPool(1, _Verifier, "verify")
            try:
                self._pool.submit(("1", "1", 0)).result()
            except BrokenProcessPool:
                self.close()
                raise RunError("The reward math could not start its checker. Run `pip install math-verify`.") from None
        try:
            verdict: float | None = self._pool.submit((reply, answer, SECONDS_A_REPLY)).result()
        except BrokenProcessPool:
            self.close()
            logger.warning("math gives 0 to a reply that it could not check in %g seconds.", SECONDS_A_REPLY)
            return 0.0
        if verdict is None and not self._has_warned:
            self._has_warned = True
            logger.warning("math skips rows whose answer has no number or formula in it, such as %r.", answer[:80])
        return verdict

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
