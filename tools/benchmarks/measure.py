"""Wall time and peak memory of a whole process: the one way in which every benchmark measures.

A small process of its own starts the command, because the kernel counts a parent's memory into its child's peak.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parents[1]
_RESULT = "result: "


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # with the children that it waited for
    peak_gib: float  # of the largest process; with `family`, of all together if that is more, shared pages once
    rank_peaks_gib: list[float]  # with `family`, of each rank that Paddle's launcher started
    output: str

    @property
    def result(self) -> Any:
        """What the command gave to `hand_back`."""
        return json.loads(self.output.rpartition(_RESULT)[2].partition("\n")[0])


def hand_back(result: Any) -> None:
    print(f"\n{_RESULT}{json.dumps(result)}", flush=True)


def measure(command: Sequence[object], family: bool = False) -> Cost:
    """`family` samples the command's descendants too, which takes a little of their CPU time."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        watcher = [sys.executable, __file__, str(int(family)), *words]
        watched = subprocess.run(watcher, stdout=subprocess.PIPE, stderr=log)
        log.seek(0)
        output = log.read()
    if watched.returncode:
        sys.exit(f"{output[-3000:]}\n{' '.join(words)} failed with status {watched.returncode}")
    return Cost(**json.loads(watched.stdout), output=output)


def put_tools_last() -> None:
    """On the path, or tools/kernels would hide the package of that name, which transformers imports."""
    sys.path.sort(key=lambda folder: Path(folder).resolve() == TOOLS)


def measure_call(module: str, function: str, **arguments: Any) -> Cost:
    """Calls a function of this package in a new process. Its arguments and result travel as JSON."""
    # The tools go last on the path, as in `put_tools_last`.
    code = (
        f"import json, sys; sys.path.append({str(TOOLS)!r}); from benchmarks import measure, {module}; "
        f"measure.hand_back({module}.{function}(**json.loads(sys.argv[1])))"
    )
    return measure([sys.executable, "-c", code, json.dumps(arguments, default=str)])


def _sample_family(pid: int, peaks: dict[str, int]) -> None:
    import psutil  # type: ignore[import-untyped, unused-ignore]

    while True:
        with suppress(psutil.Error, OSError, IndexError):  # a member has just ended
            members = [head := psutil.Process(pid), *head.children(recursive=True)]
            peaks["all"] = max(peaks["all"], sum(member.memory_full_info().pss for member in members))
            for member in members:
                if rank := member.environ().get("PADDLE_TRAINER_ID"):
                    kib = Path(f"/proc/{member.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
                    peaks[rank] = max(peaks.get(rank, 0), int(kib) * 1024)
        time.sleep(0.25)


def _watch(family: bool, command: list[str]) -> int:
    began, peaks = time.monotonic(), {"all": 0}
    pid = os.posix_spawnp(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    if family:
        threading.Thread(target=_sample_family, args=(pid, peaks), daemon=True).start()
    _, status, usage = os.wait4(pid, 0)
    seconds, largest = time.monotonic() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    ranks = [peaks[rank] / 2**30 for rank in sorted(set(peaks) - {"all"}, key=int)]
    times = {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    print(json.dumps(times | {"peak_gib": max(largest, peaks["all"]) / 2**30, "rank_peaks_gib": ranks}))
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(_watch(sys.argv[1] == "1", sys.argv[2:]))
