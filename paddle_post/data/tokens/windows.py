"""Tokenising a very long text a window at a time. At once, a tokenizer takes about 100 bytes for each character."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

WINDOW = 100_000
_OVERLAP = 4_000
_WINDOWS_KEPT = 200  # a row's replies share their prompt, and cutting a row reads it several times

Piece = NDArray[np.int32]  # a row each of ids, starts and ends


def piece_of(encoding: Encoding) -> Piece:
    return np.vstack([np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2).T])


class Windows:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._cached = lru_cache(_WINDOWS_KEPT)(self._encoded)

    def _encoded(self, text: str) -> Piece:
        return piece_of(self._backend.encode(text, add_special_tokens=False))

    def encode(self, text: str) -> Piece:
        return self._encoded(text) if len(text) <= WINDOW else np.hstack(list(self.pieces(text)))

    def pieces(self, text: str) -> Iterator[Piece]:
        """Windows overlap, and are joined at a token that both have, away from the edges where they may be wrong."""
        end, piece = WINDOW, self._cached(text[:WINDOW])
        while end < len(text):
            late = piece[1, piece[1] >= end - _OVERLAP]
            start = int(late[0]) if len(late) and late[0] < end - _OVERLAP // 2 else end - _OVERLAP
            following = self._cached(text[start : start + WINDOW]) + np.array([[0], [start], [start]], np.int32)
            middle = end - _OVERLAP // 2
            shared = np.intersect1d(late[late >= middle], following[1])
            joint = int(shared[0]) if len(shared) else middle
            yield piece[:, : piece[1].searchsorted(joint)]
            end, piece = start + WINDOW, following[:, following[1].searchsorted(joint) :]
        yield piece
