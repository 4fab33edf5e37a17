"""A file with a line for each trial and run, added as soon as it ends, and the summary of those lines."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

Line = dict[str, Any]


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, kind: str, line: Line) -> None:
        with self._path.open("a") as file:
            print(json.dumps({"kind": kind} | line), file=file)

    def find(self, kind: str, **wanted: Any) -> list[Line]:
        lines = map(json.loads, self._path.read_text().splitlines() if self._path.exists() else [])
        return [
            line for line in lines if all(line.get(key) == value for key, value in (wanted | {"kind": kind}).items())
        ]

    def summary(self, **wanted: Any) -> str:
        """Only runs that took turns are compared."""
        comparisons = _grouped(self.find("run", **wanted), "case", "began")
        return "\n\n".join("\n".join(_describe(runs)) for runs in comparisons)


def _grouped(lines: list[Line], *keys: str) -> list[list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        groups[tuple(line[key] for key in keys)].append(line)
    return list(groups.values())


def _describe(runs: list[Line]) -> list[str]:
    """The first trainer is this checkout's."""
    ours, *peers = _grouped(runs, "trainer")
    text = ["{case}: {model}, {rows} rows, {precision}, {machine}, {began}".format(**runs[0]), _costs(ours)]
    if "gflops" in ours[0]:
        reached = _median(ours, "gflops")
        shares = (f"{reached / rate:.0%} of {rate:.0f} ({name})" for name, rate in runs[0]["matmul_gflops"].items())
        text.append(f"    its steps: {_spread(ours, 'gflops', 0)} GFLOP/s; of the matmul rates, {' and '.join(shares)}")
    for peer in peers:
        speeds = [theirs["seconds"] / run["seconds"] for run, theirs in zip(ours, peer, strict=False)]
        speed, memory = (_median(peer, key) / _median(ours, key) for key in ("seconds", "peak_gib"))
        text.append(_costs(peer))
        text.append(
            f"    {ours[0]['trainer']} is {speed:.2f} times as fast ({min(speeds):.2f} to {max(speeds):.2f} by turn), "
            f"in {1 / memory:.2f} of the memory"
        )
    return text


def _costs(runs: list[Line]) -> str:
    first = runs[0]
    costs = f"{_spread(runs, 'seconds', 1)} s, {_spread(runs, 'peak_gib', 2)} GiB, n = {len(runs)}"
    replies = f", replies of {_median(runs, 'reply_tokens'):.0f} tokens" if "reply_tokens" in first else ""
    replies += f" and {_median(runs, 'calls'):.2f} calls" if "calls" in first else ""
    variant = f", with {json.dumps(first['variant'])}" if "variant" in first else ""
    return f"  {first['trainer']} {first['version']}: {costs}{replies}{variant}"


def _median(runs: list[Line], key: str) -> float:
    return median(run[key] for run in runs)


def _spread(runs: list[Line], key: str, digits: int) -> str:
    values = [run[key] for run in runs]
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
