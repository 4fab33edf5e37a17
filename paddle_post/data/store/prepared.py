"""Prepared examples on disk, memory-mapped."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jsonlines
import numpy as np

from paddle_post.common.digests import DigestMemory, checksum
from paddle_post.common.files import value_digest
from paddle_post.data.example import Example, PromptRow, TokenPath, permutation
from paddle_post.data.report import report_of
from paddle_post.data.store.columns import (
    ALL_COLUMNS,
    COLUMNS,
    LATER_COLUMNS,
    MANIFEST,
    SKIPPED,
    STORE_KIND,
    STORE_VERSION,
    stored_prompt,
)
from paddle_post.data.tally import Tally


class PreparedData:
    """The examples of one source, in its order."""

    def __init__(self, folder: Path, manifest: dict[str, Any], files: Sequence[str]) -> None:
        self.folder, self.files = folder, files
        self.made_with: dict[str, Any] = manifest["made_with"]
        self.fingerprint: str = manifest["fingerprint"]
        self.max_token_id: int = manifest["max_token_id"]
        self.tally = Tally.from_json(manifest["tally"])
        # As plain arrays: slicing a memmap is several times slower.
        self._arrays = {
            name: np.asarray(np.memmap(folder / name, ALL_COLUMNS[name], "r")) for name in _column_names(manifest)
        }
        self.has_groups = "groups" in self._arrays

    @cached_property
    def report(self) -> dict[str, Any]:
        return report_of(self.tally, self.files)

    def __len__(self) -> int:
        return len(self._arrays["rows"])

    def __getitem__(self, index: int) -> Example:
        index, arrays = range(len(self))[index], self._arrays
        items = self._items("example_ends", index)
        replies = tuple(tuple(map(self._path, self._items("reply_ends", reply))) for reply in items)
        ranks, label = arrays["ranks"][items.start : items.stop].tolist(), arrays["labels"].item(index)
        return Example(
            arrays["rows"].item(index),
            replies,
            ranks=tuple(ranks) if ranks[0] >= 0 else (),
            weight=arrays["weights"].item(index),
            label=None if label < 0 else bool(label),
            margin=arrays["margins"].item(index) if "margins" in arrays else 0.0,
            prompt=self._prompt(index) if "details" in arrays else None,
        )

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def epoch_order(self, epoch: int, seed: int | None) -> np.ndarray:
        """The examples of an epoch, by index. Without a seed they keep file order."""
        return permutation(len(self), seed, epoch)

    def column(self, name: str) -> np.ndarray:
        """Return an array with one value per example. Without dev_group_by, examples are grouped by first question."""
        return self._arrays["prompts" if name == "groups" and not self.has_groups else name]

    def skipped_rows(self) -> Iterator[dict[str, Any]]:
        with jsonlines.open(self.folder / SKIPPED) as entries:
            for entry in entries:
                yield entry | {"file": self.files[entry["file"]]}

    def _items(self, name: str, index: int) -> range:
        ends = self._arrays[name]
        return range(ends.item(index - 1) if index else 0, ends.item(index))

    def _prompt(self, index: int) -> PromptRow:
        span = self._items("detail_ends", index)
        row = stored_prompt(self._arrays["details"][span.start : span.stop].tobytes())
        return row._replace(answer_field=self.made_with["options"].get("field_answer"))

    def _path(self, index: int) -> TokenPath:
        tokens = self._items("path_ends", index)
        span = slice(tokens.start, tokens.stop)
        return TokenPath(self._arrays["ids"][span], self._arrays["scored"][span])


def _column_names(manifest: dict[str, Any]) -> list[str]:
    required = COLUMNS.keys() - LATER_COLUMNS
    return [name for name in ALL_COLUMNS if name in manifest["checksums"] or name in required]


def is_store(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["kind"] == STORE_KIND)
    except (OSError, ValueError, KeyError, TypeError):
        return (folder / "path_ends").is_file()  # a store whose manifest is damaged


def open_store(folder: Path, digests: DigestMemory, files: Sequence[str] | None = None) -> PreparedData | None:
    """Open a store, or return None if it is missing, damaged or of another version. `files` is used in messages."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest.pop("digest") != value_digest(manifest) or manifest["version"] != STORE_VERSION:
            return None
        names = (*_column_names(manifest), SKIPPED)
        if any(digests.digest(folder / name, checksum) != manifest["checksums"][name] for name in names):
            return None
        return PreparedData(folder, manifest, files or manifest["files"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
