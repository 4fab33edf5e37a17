"""Tables as text. The first row is the header."""

from collections.abc import Iterable, Sequence


def text_table(rows: Sequence[Sequence[str]], left_columns: int | None = None, gap: str = "  ") -> str:
    """The first `left_columns` are aligned left and the others right. By default all are aligned left."""
    return "\n".join(gap.join(cells).rstrip() for cells in _padded(rows, left_columns))


def markdown_table(rows: Iterable[Sequence[str]], lined_up: bool = False) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    header, *body = _padded(cells, None) if lined_up else cells
    rule = ["-" * (len(title) if lined_up else 3) for title in header]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _padded(rows: Sequence[Sequence[str]], left_columns: int | None) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = len(widths) if left_columns is None else left_columns
    return [[*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows]


def listed(items: Sequence[str]) -> str:
    """Joins items as a sentence does: a, b and c."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))
