"""Prepared examples on disk: flat arrays, memory-mapped, in a folder that exists whole or not at all."""

import hashlib
import json
import shutil
import uuid
import zlib
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paddle_post.common.files import value_digest, write_json
from paddle_post.data.example import Example, TokenPath
from paddle_post.data.shuffling import permutation

# Part of the cache key. Raise it when the layout changes, or when the same input would give other examples.
STORE_VERSION = 1

# Each `_ends` array starts with 0, and says where an item ends in the array of the level below.
_ARRAYS = {"ids": "<i4", "scored": "?", "path_ends": "<i8", "reply_ends": "<i8", "example_ends": "<i8", "rows": "<i8"}
_MANIFEST = "manifest.json"


class PreparedData:
    """The examples of one file, in its order."""

    def __init__(self, path: Path, arrays: dict[str, np.ndarray], manifest: dict[str, Any]) -> None:
        self._arrays = arrays
        self.path = path
        self.fingerprint: str = manifest["fingerprint"]
        self.max_token_id: int = manifest["max_token_id"]
        self.report: dict[str, Any] = manifest["report"]

    def __len__(self) -> int:
        return len(self._arrays["rows"])

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        replies = (tuple(map(self._path, self._items("reply_ends", i))) for i in self._items("example_ends", index))
        return Example(int(self._arrays["rows"][index]), tuple(replies))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def epoch_order(self, epoch: int, seed: int | None) -> np.ndarray:
        """The examples of an epoch, by index. Without a seed they keep file order."""
        return permutation(len(self), seed, epoch)

    def _items(self, name: str, index: int) -> range:
        return range(*self._arrays[name][index : index + 2].tolist())

    def _path(self, index: int) -> TokenPath:
        start, end = self._arrays["path_ends"][index : index + 2].tolist()
        return TokenPath(self._arrays["ids"][start:end], self._arrays["scored"][start:end])


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def open_store(folder: Path, source: Path) -> PreparedData | None:
    """None where the store is missing, damaged or of another version."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest.pop("digest") != value_digest(manifest) or manifest["version"] != STORE_VERSION:
            return None
        if any(_checksum(folder / name) != manifest["checksums"][name] for name in _ARRAYS):
            return None
        # As plain arrays: slicing a memmap is several times slower.
        arrays = {name: np.asarray(np.memmap(folder / name, dtype, "r")) for name, dtype in _ARRAYS.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return PreparedData(source, arrays, manifest)


class StoreWriter:
    def __init__(self, folder: Path, files: dict[str, BinaryIO]) -> None:
        self._folder, self._files = folder, files
        self._counts = dict.fromkeys(_ARRAYS, 0)
        self._checksums = dict.fromkeys(_ARRAYS, 0)
        self._fingerprint = hashlib.sha256()
        self._digests = array("Q")
        self._max_token_id = 0
        for name in ("path_ends", "reply_ends", "example_ends"):
            self._append(name, [0])

    def _append(self, name: str, values: Any) -> bytes:
        data = np.asarray(values, _ARRAYS[name]).tobytes()
        self._files[name].write(data)
        self._counts[name] += len(values)
        self._checksums[name] = zlib.crc32(data, self._checksums[name])
        return data

    def add(self, example: Example) -> None:
        digest = hashlib.sha256(str([[len(path.scored) for path in reply] for reply in example.replies]).encode())
        for reply in example.replies:
            for path in reply:
                digest.update(self._append("ids", path.input_ids) + self._append("scored", path.scored))
                self._append("path_ends", [self._counts["ids"]])
                self._max_token_id = max(self._max_token_id, int(path.input_ids.max()))
            self._append("reply_ends", [self._counts["path_ends"] - 1])
        self._append("example_ends", [self._counts["reply_ends"] - 1])
        self._append("rows", [example.row])
        self._fingerprint.update(digest.digest())
        self._digests.frombytes(digest.digest()[:8])

    def count_duplicates(self) -> int:
        """Examples that equal an earlier one."""
        return len(self._digests) - len(np.unique(self._digests))

    def finish(self, report: dict[str, Any]) -> None:
        manifest = {
            "version": STORE_VERSION,
            "checksums": self._checksums,
            "fingerprint": self._fingerprint.hexdigest()[:32],
            "max_token_id": self._max_token_id,
            "report": report,
        }
        write_json(self._folder / _MANIFEST, {**manifest, "digest": value_digest(manifest)})


@contextmanager
def new_store(folder: Path) -> Iterator[StoreWriter]:
    """Write the store beside `folder` and rename it into place. The caller holds the lock on `folder`."""
    for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        with ExitStack() as stack:
            yield StoreWriter(partial, {name: stack.enter_context((partial / name).open("wb")) for name in _ARRAYS})
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
