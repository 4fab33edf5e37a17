"""The files of a teacher's stored scores. Each is written once and never changed, so jobs can share a folder.

A file is in the safetensors format, and is named after its SHA-256. Its replies lie end to end:

    keys    uint8 [replies, 16]      a digest of each reply's tokens
    ends    int64 [replies]          where each reply's tokens end
    ids     int32 [tokens, k]        the teacher's likeliest tokens
    logps   float32 [tokens, k + 1]  their log-probs, and then that of all other tokens together
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from paddle_post.common.errors import RunError
from paddle_post.common.files import atomic_file, file_digest, make_folder
from paddle_post.common.log import logger
from paddle_post.ops import TopK

# It is part of the folder's name too. Raise it when the layout changes, or when a reply would get other scores.
FORMAT_VERSION = 1
_METADATA = {"format_version": str(FORMAT_VERSION)}


class _Place(NamedTuple):
    path: Path
    start: int
    stop: int


class ScoreFiles:
    """Only the places of the replies are held in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._places = folder, dict[bytes, _Place]()

    def find(self, wanted: set[bytes]) -> set[bytes]:
        """Returns the `wanted` keys that no sound file holds."""
        for path in sorted(self.folder.glob("*.safetensors")):
            with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
                places = _places(path, map(bytes, file.get_tensor("keys")), file.get_tensor("ends"))
                if file.metadata() != _METADATA or wanted.isdisjoint(places):
                    continue
                if file_digest(path) == path.stem:
                    self._places |= {key: places[key] for key in places if key in wanted and key not in self._places}
                else:
                    logger.warning("%s is damaged, so the teacher's scores in it are not used.", path)
        if missing := wanted - self._places.keys():
            make_folder(self.folder, "cache_dir")
        return missing

    def add(self, scores: Mapping[bytes, TopK]) -> None:
        ids, logps = map(np.concatenate, zip(*scores.values(), strict=True))
        keys = np.frombuffer(b"".join(scores), np.uint8).reshape(len(scores), -1)
        ends = np.cumsum([len(top.ids) for top in scores.values()], dtype=np.int64)
        content = safetensors.numpy.save({"keys": keys, "ends": ends, "ids": ids, "logps": logps}, _METADATA)
        path = self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors"
        try:
            with atomic_file(path) as file:
                file.write(content)
        except OSError as error:
            raise RunError(
                f"Cannot write the teacher's scores in {self.folder}: {error.strerror}. Free some space, set "
                "cache_dir, or lower teacher_top_k."
            ) from None
        self._places |= _places(path, scores, ends)

    def read(self, keys: Iterable[bytes]) -> list[TopK]:
        return [_read(self._places[key]) for key in keys]


def _places(path: Path, keys: Iterable[bytes], ends: np.ndarray) -> dict[bytes, _Place]:
    stops = ends.tolist()
    return {key: _Place(path, start, stop) for key, start, stop in zip(keys, [0, *stops], stops, strict=False)}


def _read(place: _Place) -> TopK:
    try:
        with safe_open(place.path, "numpy") as file:
            return TopK(*(file.get_slice(name)[place.start : place.stop] for name in TopK._fields))
    except (OSError, SafetensorError):
        raise RunError(
            f"The teacher's scores in {place.path} have gone, or can no longer be read. Run the same command again, "
            "and they will be scored anew."
        ) from None
