"""Looks names up among the harness's task files. Parsing all of them takes seconds, so their text is searched first."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import lm_eval.tasks
from lm_eval.tasks._index import Entry, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

Index = dict[str, Entry]

_KEY = re.compile(r"""\n["']?(task|group|tag|include)["']? *:(.*(?:\n+[ #-].*)*)""")
_BETWEEN_VALUES = re.compile(r"""[\n,"'#\[\]]| - |(?<=\n)- """)


class HarnessIndex:
    def __init__(self) -> None:
        self._files: dict[str, set[str]] = defaultdict(set)  # those that may define each name
        for folder, _, files in os.walk(os.path.dirname(lm_eval.tasks.__file__)):
            for path in (os.path.join(folder, file) for file in files if file.endswith(".yaml")):
                for name in _names_in(path):
                    self._files[name].add(path)

    def entries(self, patterns: Iterable[str]) -> Index:
        """Returns the tasks, groups and tags that match, as the harness's own index has them."""
        names = {
            name
            for pattern in patterns
            for name in ([pattern] if pattern in self._files else fnmatch.filter(self._files, pattern))
        }
        index: Index = {}
        for path in map(Path, sorted({path for name in names for path in self._files[name]})):
            with suppress(Exception):  # as the harness skips a file that is no task
                TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)
        return {name: entry for name, entry in index.items() if name in names}


@cache
def _names_in(path: str) -> list[str]:
    """Every text that may be a name or a tag of the file, or of a file that it includes."""
    names = []
    with suppress(OSError), open(path, "rb") as file:
        for key, text in _KEY.findall("\n" + file.read().decode("utf-8-sig", "replace")):
            for value in filter(None, map(str.strip, _BETWEEN_VALUES.split(text))):
                names += _names_in(os.path.normpath(f"{path}/../{value}")) if key == "include" else [value]
    return names
