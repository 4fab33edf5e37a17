"""Files of JSON lines in the order of their steps: sampled replies, and results on the dev sets."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from paddle_post.common.errors import RunError
from paddle_post.common.ownership import is_ours, json_lines
from paddle_post.run.written_files import set_aside

ROLLOUTS, REPLIES, DEV_START = "rollouts.jsonl", "replies.jsonl", "dev_start.jsonl"
DEV_GROUPS = "dev_groups.jsonl"
_KEYS = {  # that every line has
    ROLLOUTS: {"step", "row", "completion"},
    REPLIES: {"step", "row", "completion"},
    DEV_START: {"step", "dev_set", "fingerprint", "metrics"},
    DEV_GROUPS: {"step", "dev_set", "measure", "basis"},
}


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_ours(self) -> bool:
        """The name is not enough, as users had files with these names before runs wrote any."""
        signature = json_lines(lambda keys: keys >= _KEYS[self.path.name], first=1)
        return is_ours(self.path, signature) and not self.path.is_symlink()

    def append(self, lines: Iterable[Mapping[str, Any]]) -> None:
        try:
            if os.path.lexists(self.path) and not self.is_ours:
                set_aside(self.path.parent, [self.path])
            if text := "".join(json.dumps(line, default=str) + "\n" for line in lines):
                with self.path.open("a") as file:
                    file.write(text)
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}. Make room, and run again.") from None

    def lines(self) -> Iterator[dict[str, Any]]:
        return (line for line, _ in self._lines_and_ends())

    def rewind(self, step: int) -> None:
        """Forget all that came after `step`."""
        if self.is_ours:
            kept = takewhile(lambda found: found[0]["step"] <= step, self._lines_and_ends())
            size = max((end for _, end in kept), default=0)
            os.truncate(self.path, size) if size else self.path.unlink()

    def _lines_and_ends(self) -> Iterator[tuple[dict[str, Any], int]]:
        if self.is_ours:
            with self.path.open("rb") as file, suppress(ValueError):  # a kill can tear the last line
                while (text := file.readline()).endswith(b"\n"):
                    yield json.loads(text), file.tell()


def step_logs(folder: Path) -> list[StepLog]:
    """The step logs that a run wrote in the folder."""
    return [log for name in _KEYS if (log := StepLog(folder / name)).is_ours]
