"""A model's answers, kept by request as they come, so that an evaluation that was stopped goes on where it was."""

import datetime
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paddle_post.common.errors import RunError
from paddle_post.common.files import make_folder, read_json_object, write_json

_VERSION = 1


def _folder(cache_dir: Path) -> Path:
    return make_folder(cache_dir / "evaluation" / f"v{_VERSION}", "--cache_dir")


class AnswerCache:
    """A line for each, only ever appended to: two jobs can fill one file, and a kill spoils one line at most."""

    def __init__(self, cache_dir: Path | None, model_digest: str) -> None:
        self._path = _folder(cache_dir) / f"{model_digest}.jsonl" if cache_dir else None
        self.known: dict[str, Any] = {}
        if self._path and self._path.exists():
            with self._path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError):
                        self.known.update(json.loads(line))

    def add(self, answers: Mapping[str, Any]) -> None:
        self.known.update(answers)
        if self._path is None:
            return
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + json.dumps(answers).encode())  # the break comes first, to end a torn line
        except OSError as error:
            raise RunError(f"Cannot write to {self._path}: {error.strerror}. Run again to go on from here.") from None


def first_day(cache_dir: Path, evaluation_digest: str) -> datetime.date:
    """For a template that writes the date. Another day would make other requests, and none would be cached."""
    note = _folder(cache_dir) / f"{evaluation_digest}.json"
    if not note.exists():
        write_json(note, {"date": datetime.date.today().isoformat()})
    return datetime.date.fromisoformat(read_json_object(note)["date"])
