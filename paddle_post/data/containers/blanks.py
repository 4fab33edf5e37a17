"""The limit on what a file holds besides rows. A few compressed megabytes can unpack to gigabytes of nothing."""

from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.data import limits

_LINES_A_ROW = 10


class Blanks:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines_left, self._characters_left = limits.BLANK_LINES, limits.BLANK_CHARACTERS

    def saw_row(self, characters: int) -> None:
        self._lines_left += _LINES_A_ROW
        self._characters_left += characters

    def saw_blank(self, line: int, lines: int, characters: int) -> None:
        self._lines_left -= lines
        self._characters_left -= characters
        if self._lines_left < 0 or self._characters_left < 0:
            excess = (
                f"{limits.BLANK_LINES:,} blank lines"
                if self._lines_left < 0
                else f"{limits.BLANK_CHARACTERS:,} characters of white space or empty cells"
            )
            raise InputError(f"{self._path}, line {line}: the file has over {excess}. Remove them, or export it again.")
