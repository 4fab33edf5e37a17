"""From a file to numbered records. A container is one reader."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import jsonlines

from paddle_post.common.errors import InputError
from paddle_post.data.conversation import InvalidRow

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"\S")
_GZIP = b"\x1f\x8b"
_OTHER_CONTAINERS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"version https://git-lfs": "a Git LFS pointer to data that was never fetched",
}


class Record(NamedTuple):
    row: int
    line: int
    value: Any  # an InvalidRow where the record could not be parsed


class WrittenFloat(float):
    """Keeps its spelling, so that the reply 1.10 does not become 1.1."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"the key {next(a for a, b in itertools.pairwise(keys) if a == b)!r} appears twice")
    return value


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object_without_repeats, parse_float=WrittenFloat, parse_constant=lambda _: None
)


def _syntax_problem(error: BaseException | None) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def read_records(file: io.BufferedReader, path: Path) -> Iterator[Record]:
    """The records of JSON Lines or a JSON array, gzipped or not. Content decides, never the name."""
    try:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        head = stream.read(32)
        stream.seek(0)
        for magic, kind in _OTHER_CONTAINERS.items():
            if head.startswith(magic):
                raise InputError(f"{path} is {kind}. Give JSON Lines or a JSON array, plain or gzipped.")
        # Undecodable bytes become surrogates, so that only the rows holding them are refused.
        text = io.TextIOWrapper(stream, encoding=json.detect_encoding(head), errors="surrogateescape")
        try:
            is_array = _Scanner(text).next_character() == "["
            text.seek(0)
            values = _read_array(text, path) if is_array else _read_lines(text)
            for row, (line, value) in enumerate(values, 1):
                yield Record(row, line, value)
        finally:
            if not file.closed:
                text.detach()  # the caller closes the file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from None


def _read_lines(text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        if not line.strip():
            continue
        try:
            # A reader a line: jsonlines gives the line number only of the rows that it refuses.
            yield number, jsonlines.Reader([line.rstrip()], loads=_DECODER.decode).read(allow_none=True)  # type: ignore[arg-type]
        except (jsonlines.InvalidLineError, RecursionError) as error:
            cause = error.__cause__ or error
            column = f" at column {cause.colno}" if isinstance(cause, json.JSONDecodeError) else ""
            problem = f"not valid JSON ({_syntax_problem(cause)}{column}). Write one whole JSON object a line"
            yield number, InvalidRow(problem, "invalid_json")


class _Scanner:
    """Reads JSON values one at a time from text that need not fit in memory."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._position = text, "", 0
        self.line = 1

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._text.read(max(_CHUNK, len(rest)))  # doubling keeps a very long row linear
        if more:
            self._buffer, self._position = rest + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def next_character(self) -> str:
        """Skip white space and show what follows it: "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self._position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._move_to(error.pos)
                raise
            if end < len(self._buffer) or not self._read_more():  # a number may go on in the next chunk
                self._move_to(end)
                return value


def _read_array(text: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    scanner = _Scanner(text)
    scanner.take("[")
    try:
        while not scanner.take("]"):
            line = scanner.line
            yield line, scanner.value()
            if not scanner.take(",") and scanner.next_character() != "]":
                raise ValueError("a comma or the closing bracket is missing")
        if scanner.next_character():
            raise ValueError("more follows its closing bracket")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {scanner.line}: the JSON array is broken ({_syntax_problem(error)}). Repair it there; "
            "skip_invalid cannot tell where the next row starts."
        ) from None
