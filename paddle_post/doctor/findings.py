"""What a check finds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum


class Severity(IntEnum):
    ok = 0
    note = 1  # works, but could be better
    FAULT = 2


@dataclass(frozen=True)
class CheckResult:
    verdict: Severity
    text: str

    @classmethod
    def of(cls, passed: bool, text: str) -> "CheckResult":
        return cls(Severity.ok if passed else Severity.FAULT, text)

    @classmethod
    def of_error(cls, error: float, limit: float) -> "CheckResult":
        return cls.of(error <= limit, f"error {error:.1e}, limit {limit:.0e}")


Checks = dict[str, Callable[[], CheckResult]]
