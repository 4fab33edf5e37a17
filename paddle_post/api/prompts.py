"""The prompts that a program holds in memory, which are read in the same way as a file's rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.data.rows import store_rows

Prompts = str | os.PathLike[str] | Iterable[Any]


@contextmanager
def prompts_file(prompts: Prompts) -> Iterator[Path]:
    """Yields the file that `prompts` names, or a temporary one with a row for each text, conversation or row."""
    if isinstance(prompts, str | os.PathLike):
        yield Path(prompts)
        return
    with TemporaryDirectory() as folder:
        path = store_rows(_rows(prompts), "prompts", Path(folder))
        try:
            yield path
        except InputError as error:
            if str(path) not in (message := str(error)):
                raise
            raise InputError(message.replace(f"{path}, line", "Prompt").replace(str(path), "the list")) from None


def _rows(prompts: Any) -> list[Any]:
    if hasattr(prompts, "iterrows"):  # iterating over a DataFrame gives the names of its columns
        return prompts.to_dict("records")
    items = [prompts] if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable) else list(prompts)
    if items and all(isinstance(item, Mapping) and "role" in item and "content" in item for item in items):
        items = [items]  # the messages of one conversation
    return [item if isinstance(item, Mapping) else {"prompt": item} for item in items]
