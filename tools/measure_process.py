"""Wall time and peak memory of a whole process, for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gib: float


def measure(command: Sequence[object], log: Path) -> Cost:
    with log.open("w") as output:
        began = time.monotonic()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.monotonic() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{log.read_text()[-3000:]}\n{command} failed with status {process.returncode}")
    return Cost(seconds, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20))
