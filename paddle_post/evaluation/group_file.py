"""The file that `sample` writes, with one line per prompt. It gets its final name only when it is complete."""

import datetime
import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import atomic_file, make_folder
from paddle_post.common.log import logger
from paddle_post.common.ownership import lines_of, refuse_foreign_output

VERSION = 3  # since 3, a response may be the list of an episode's messages
COMPLETIONS = "sampled_ids"  # only the unfinished file has this field, so that its replies can be scored again
_STAMP = "sampled"
_LINE_START = b'{"sampled": '


class Stamp(NamedTuple):
    """Says where a line came from. Every line has a stamp, so that part of a file can be identified too."""

    version: int
    date: str  # the date that the template saw
    digest: str  # covers everything that decides the replies, and which rewards score them
    prompts: int
    scoring: str = ""  # a digest of the rewards' code, and of what counts as correct. Version 1 lacks it

    def has_replies_of(self, other: "Stamp") -> bool:
        return (self.date, self.digest, self.prompts) == (other.date, other.digest, other.prompts)


class GroupFile:
    """The output file and its unfinished versions. Only the first rank uses it.

    All lines of a file have the same stamp. When a reward has changed, the unfinished file is therefore set aside as
    the earlier one, and its replies are scored again into a new file.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._partial, self._earlier = (path.with_name(path.name + end) for end in (".partial", ".earlier.partial"))
        self._file: BinaryIO | None = None
        self._earlier_lines: Iterator[dict[str, Any]] = iter(())

    def first_date(self) -> datetime.date:
        """The day on which the sample was begun. A template that shows the date would otherwise change the prompts."""
        final, begun = self._stamps(self.path), self._begun()
        dates = [stamp.date for stamp in begun or (() if self._overwrite else final)]
        return datetime.date.fromisoformat(min(dates)) if dates else datetime.date.today()

    def is_finished(self, stamp: Stamp) -> bool:
        """Whether the file already holds this sample. If it holds another, this raises unless overwriting is on."""
        final, begun = self._stamps(self.path), self._begun()
        if self._overwrite or not (begun or final) or (begun and all(map(stamp.has_replies_of, begun))):
            return False
        if begun or not all(map(stamp.has_replies_of, final)):
            held = "a sample of another model, other prompts or other settings"
        elif list(final.values()) != [stamp.prompts]:
            held = "this sample with lines added or removed"
        elif (found := next(iter(final))).scoring in ("", stamp.scoring):
            if not found.scoring:
                logger.warning("%s has the scores of an earlier release, which did not record their code.", self.path)
            return True
        else:
            held = "this sample as it was scored before the rewards' code, pass_reward or pass_threshold changed"
        raise InputError(
            f"--output: {self._partial if begun else self.path} holds {held}. Give another file, or add --overwrite "
            "to replace it."
        )

    def open(self, stamp: Stamp, block: int) -> int:
        """Opens the file to resume after its last complete block of `block` lines. Returns how many lines it keeps."""
        make_folder(self.path.parent, "--output")
        with self._writing():
            file = self._lock()
            current, earlier = (len(self._of_replies(path, stamp)) for path in (self._partial, self._earlier))
            if current > earlier and stamp not in self._stamps(self._partial):
                with file:
                    self._partial.replace(self._earlier)
                    file, earlier = self._lock(), current
            ends = [0, *(end for _, end in takewhile(lambda line: line[0] == stamp, self._whole_lines(self._partial)))]
            kept = (len(ends) - 1) // block * block
            file.truncate(ends[kept])
            if earlier > kept:
                logger.info("The rewards have changed, so the replies to %d prompts are scored again.", earlier - kept)
                self._earlier_lines = islice(self._lines(self._earlier), kept, earlier)
            elif not earlier:
                self._earlier.unlink(missing_ok=True)
        return kept

    def earlier_lines(self, count: int) -> list[dict[str, Any]]:
        """The next lines that were written under the earlier rewards, if there are that many."""
        lines = list(islice(self._earlier_lines, count))
        return lines if len(lines) == count else []

    def append(self, lines: Sequence[dict[str, Any]], stamp: Stamp) -> None:
        assert self._file
        with self._writing():
            self._file.writelines(_encoded({_STAMP: stamp._asdict()} | line) for line in lines)
            self._file.flush()
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        with self._writing():
            with atomic_file(self.path) as file:
                for line in self._lines(self._partial):
                    line.pop(COMPLETIONS, None)
                    file.write(_encoded(line))
            self._earlier.unlink(missing_ok=True)
            self._partial.unlink()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `append` has already reported it
                self._file.close()

    def lines(self) -> Iterator[dict[str, Any]]:
        return self._lines(self.path)

    def _lock(self) -> BinaryIO:
        self._file = self._partial.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--output: another job is writing {self._partial}. Give another file.") from None
        return self._file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write {self._partial}: {error.strerror}. The same command resumes.") from None

    def _lines(self, path: Path) -> Iterator[dict[str, Any]]:
        with path.open("rb") as file:
            yield from map(json.loads, file)

    def _begun(self) -> Counter[Stamp]:
        return self._stamps(self._partial) + self._stamps(self._earlier)

    def _stamps(self, path: Path) -> Counter[Stamp]:
        return Counter(stamp for stamp, _ in self._whole_lines(path))

    def _of_replies(self, path: Path, stamp: Stamp) -> list[Stamp]:
        return list(takewhile(stamp.has_replies_of, (found for found, _ in self._whole_lines(path))))

    def _whole_lines(self, path: Path) -> list[tuple[Stamp, int]]:
        """Each line's stamp, and the offset at which it ends. Refuses a file that `sample` did not write."""
        found = []

        def has_stamps(file: BinaryIO) -> bool:
            for line in lines_of(file):
                if path != self.path and not line.endswith(b"\n") and (file.tell() > len(line) or _opens(line)):
                    break  # the job was killed while it wrote this line
                found.append((_stamp_of(line), file.tell()))
            return True

        refuse_foreign_output(path, has_stamps)
        return found


def _encoded(line: dict[str, Any]) -> bytes:
    """A column of bytes, which JSON cannot hold, becomes null."""
    return json.dumps(line, ensure_ascii=False, default=lambda _: None).encode(errors="backslashreplace") + b"\n"


def _opens(line: bytes) -> bool:
    return _LINE_START.startswith(line[: len(_LINE_START)])


def _stamp_of(line: bytes) -> Stamp:
    version, date, digest, prompts, scoring = Stamp(**json.loads(line)[_STAMP])
    return Stamp(int(version), datetime.date.fromisoformat(date).isoformat(), str(digest), int(prompts), str(scoring))
