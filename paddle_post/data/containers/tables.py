"""CSV and TSV. The header is the first line that names fields we know, and it shows the separator."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from paddle_post.common.errors import InputError
from paddle_post.data import limits
from paddle_post.data.containers.records import Cell, Item, NoRow, too_large
from paddle_post.data.conversation import InvalidRow

_SEPARATORS = ",\t;|"
_LINES_SEARCHED = 20
_HEADER_CHARACTERS = 1 << 16


class Header(NamedTuple):
    lines_above: int
    separator: str
    padded: bool  # a space follows each separator


def find_header(text: TextIO, fields: frozenset[str]) -> Header | None:
    """A title may be a field's name too, so two known names come before one."""
    lines = [text.readline(_HEADER_CHARACTERS).replace("\0", "") for _ in range(_LINES_SEARCHED)]
    found = []
    for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if line.lstrip().startswith("{"):  # JSON Lines below a title
            break
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if known := len({cell.strip().lower() for cell in cells} & fields):
            padded = len(cells) > 1 and line.count(f"{separator} ") >= len(cells) - 1
            found.append((-min(known, 2), number, -len(cells), Header(number, separator, padded)))
    return min(found, key=lambda entry: entry[:3])[3] if found else None


def read_table(text: TextIO, path: Path, header: Header) -> Iterator[Item]:
    for number in range(1, header.lines_above + 1):
        if text.readline(_HEADER_CHARACTERS).strip(f'{_SEPARATORS}" \n'):
            yield number, NoRow("above_header"), False, 0
    rows = _rows(text, path, header)
    line, titles = next(rows)
    names = [title.strip().lower() for title in titles]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {line}: the header has two columns named {repeated[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in rows:
        size = sum(map(len, cells))
        if not any(map(str.strip, cells)):
            continue
        if cells == titles:  # files joined end to end
            yield line, NoRow("repeated_header"), False, 0
        elif size > limits.ROW_CHARACTERS:
            yield line, too_large(), False, 0
        elif len(cells) < width or len(cells) > len(names) or any(cells[width:]):
            cause = (
                f"the row has {len(cells)} cells, and the header has {width}. Give every column a cell, and put "
                f"double quotes around a cell that holds {header.separator!r} or a line break"
            )
            yield line, InvalidRow(cause), False, 0
        else:
            row = {names[index] or f"column {index + 1}": Cell(cells[index]) for index in range(width)}
            yield line, row, False, size


def _rows(text: TextIO, path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    lines = iter(lambda: text.readline(2 * limits.ROW_CHARACTERS), "")
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    line = header.lines_above + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: the table is broken ({error}). A cell that opens with a double quote must close "
            "with one, and double those inside it; skip_invalid cannot tell where the next row starts."
        ) from None
