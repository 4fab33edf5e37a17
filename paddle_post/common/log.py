"""Log messages and progress bars, written to standard error."""

import html
import io
import logging
import re
import sys
import time
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("paddle_post")

_our_level = logging.NOTSET  # the last that `show_messages` set
_SECONDS_BETWEEN_LINES = 10.0
_HTTP_LIBRARIES = ("httpx", "httpx2")  # they log every request at the level that Paddle sets on the root logger
_LOGGERS_OF_URLS = (
    *_HTTP_LIBRARIES,
    *("urllib3.connectionpool", "huggingface_hub.utils._http", "huggingface_hub.file_download", "huggingface_hub.lfs"),
)


def without_signatures(text: str) -> str:
    """Remove the query string from each URL, because in the hub's transfer links it is a credential."""
    return re.sub(r"(/[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def _hide_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_signatures(record.getMessage()), ()
    return True


def _in_notebook() -> bool:
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel") if "IPython" in sys.modules else False


class _NotebookBar(tqdm):
    """A bar that is redrawn in place in a cell's output. tqdm's own needs ipywidgets, and is lost when saved."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        fields: dict[str, Any] = {**self.format_dict, "ncols": 0}
        figures = self.format_meter(**fields)
        bar = f'<progress value="{self.n}" max="{self.total}"></progress> {html.escape(figures)}'
        content = {"text/html": bar, "text/plain": figures}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = sys.modules["IPython"].display.display(content, raw=True, display_id=True)


class _AboveBarHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        if not _in_notebook():
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        else:  # a notebook shows standard error in red
            print(prefix + record.getMessage(), file=sys.stderr if prefix else sys.stdout, flush=True)


def show_messages(level: int = logging.INFO) -> None:
    """Send our messages to standard error. A handler or a higher level that the calling program has set is kept."""
    global _our_level
    if not logger.handlers:
        logger.addHandler(_AboveBarHandler())
        logger.propagate = False  # Paddle puts a handler on the root logger, which would repeat each line
    if logger.level == _our_level or logger.level < level:
        logger.setLevel(_our_level := level)
    for name in _LOGGERS_OF_URLS:
        (library_logger := logging.getLogger(name)).addFilter(_hide_signatures)
        if name in _HTTP_LIBRARIES and library_logger.level == logging.NOTSET:
            library_logger.setLevel(logging.WARNING)


class Progress:
    """Shows a progress bar on a terminal or in a notebook. Elsewhere, or with `plain`, it logs a line at times."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0, plain: bool = False) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._bar: tqdm[Any] | None = None
        if plain or not logger.isEnabledFor(logging.INFO):
            return
        if _in_notebook() and total > 1:  # a cell keeps each bar, so a single reply gets none
            # On closing, tqdm writes a newline to its file.
            self._bar = _NotebookBar(desc=title, total=total, initial=done, unit=unit, file=io.StringIO())
        elif sys.stderr.isatty():
            self._bar = tqdm(desc=title, total=total, initial=done, unit=unit, dynamic_ncols=True, leave=False)

    def advance(self, count: int = 1, note: str = "") -> None:
        """Count finished work. A `note` is always shown."""
        self._done += count
        if self._bar is not None:
            if note:
                self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
            return
        now = time.monotonic()
        if note or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            seconds_each = (now - self._started) / max(self._done - self._done_at_start, 1)
            left = tqdm.format_interval(seconds_each * max(self._total - self._done, 0))
            line = f"{self._title}: {self._unit} {self._done}/{self._total}, {left} left"
            logger.info("%s", f"{line}, {note}" if note else line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
