"""The file that `sample` writes: a line a prompt, in the `ranked` format. It takes its name only when it is whole."""

import datetime
import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import make_folder

VERSION = 1
_STAMP = "sampled"
_LINE_START = b'{"sampled": '
_LONGEST_LINE = 1 << 28


class Stamp(NamedTuple):
    """Every line has it, so that a file or a part of one says where it came from."""

    version: int
    date: str  # that the template saw
    digest: str  # of all that decides the replies and their scores
    prompts: int


class GroupFile:
    """Only the first rank uses it."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._partial, self._overwrite = path, path.with_name(f"{path.name}.partial"), overwrite
        self._file: BinaryIO | None = None

    def first_date(self) -> datetime.date:
        """A sample keeps its first day's, or a template that writes the date would change its prompts."""
        final, begun = self._stamps(self.path), self._stamps(self._partial)
        dates = [stamp.date for stamp in begun or (() if self._overwrite else final)]
        return datetime.date.fromisoformat(min(dates)) if dates else datetime.date.today()

    def is_finished(self, stamp: Stamp) -> bool:
        """Refuses to replace any other sample, unless that was asked for."""
        final, begun = self._stamps(self.path), self._stamps(self._partial)
        if self._overwrite or begun.keys() == {stamp} or not (begun or final):
            return False
        if not begun and final == {stamp: stamp.prompts}:
            return True
        held = "this sample with lines added or removed"
        if begun or final.keys() != {stamp}:
            held = "a sample of another model, other prompts or other settings"
        raise InputError(
            f"--output: {self._partial if begun else self.path} holds {held}. Give another file, or add --overwrite "
            "to replace it."
        )

    def open(self, stamp: Stamp, block: int) -> int:
        """Keeps this sample's whole blocks of so many lines, and returns the count of those lines."""
        make_folder(self.path.parent, "--output")
        with self._writing():
            self._file = self._partial.open("ab")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"--output: another job is writing {self._partial}. Give another file.") from None
            ends = [0, *(end for _, end in takewhile(lambda line: line[0] == stamp, self._whole_lines(self._partial)))]
            kept = (len(ends) - 1) // block * block
            self._file.truncate(ends[kept])
        return kept

    def append(self, lines: Sequence[dict[str, Any]], stamp: Stamp) -> None:
        assert self._file
        with self._writing():
            for line in lines:
                text = json.dumps({_STAMP: stamp._asdict()} | line, ensure_ascii=False)
                self._file.write(text.encode(errors="backslashreplace") + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        with self._writing():
            self._partial.replace(self.path)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # which `append` has reported
                self._file.close()

    def lines(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write {self._partial}: {error.strerror}. The same command goes on.") from None

    def _stamps(self, path: Path) -> Counter[Stamp]:
        return Counter(stamp for stamp, _ in self._whole_lines(path))

    def _whole_lines(self, path: Path) -> Iterator[tuple[Stamp, int]]:
        """Each with the place where it ends. Refuses a file that `sample` did not write."""
        if not path.exists():
            return
        if not path.is_file():
            raise InputError(f"--output: {path} is a folder or a device. Give a file.")
        try:
            with path.open("rb") as file:
                for line in iter(lambda: file.readline(_LONGEST_LINE), b""):
                    if path == self._partial and not line.endswith(b"\n") and (file.tell() > len(line) or _opens(line)):
                        return  # the job was killed while it wrote this one
                    yield _stamp_of(line), file.tell()
        except (OSError, ValueError, RecursionError, LookupError, TypeError):
            raise InputError(f"--output: {path} exists, and `sample` did not write it. Give another file.") from None


def _opens(line: bytes) -> bool:
    return _LINE_START.startswith(line[: len(_LINE_START)])


def _stamp_of(line: bytes) -> Stamp:
    version, date, digest, prompts = Stamp(**json.loads(line)[_STAMP])
    return Stamp(int(version), datetime.date.fromisoformat(date).isoformat(), str(digest), int(prompts))
