"""Tokenises BPE with a cache of words, which gives the same ids several times as fast."""

import threading
import unicodedata
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paddle_post.data.tokens.word_cuts import ANCHOR, CUT, Cutter, cutter_for, steps_of

_MOST_WORDS = 300_000
_LONGEST_WORD = 64
_TOKEN_BYTES = 12


class WordCache:
    @classmethod
    def of(cls, backend: Tokenizer) -> "WordCache | None":
        """Return a cache for the tokenizer, or None if its text cannot be cut into words."""
        cutter = cutter_for(backend)
        return cls(backend, cutter) if cutter else None

    def __init__(self, backend: Tokenizer, cutter: Cutter) -> None:
        self._backend, self._cut, self._lock = backend, cutter, threading.Lock()
        self._composes = {"type": "NFC"} in steps_of(backend.normalizer)
        # Three int32 for each token: its id, its length, and how far its end is from the previous token's.
        # The bytes are held as Latin-1, since Python joins strings fastest.
        self._tokens: dict[str, str] = {}

    def accepts(self, text: str) -> bool:
        if CUT in text or ANCHOR in text:
            return False
        return not self._composes or unicodedata.is_normalized("NFC", text)

    def encode(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int64]]:
        """Return the concatenated ids of all the texts, and each token's length and end in characters."""
        words = self._cut(CUT.join(texts)).split(CUT)
        with self._lock:
            if len(self._tokens) > _MOST_WORDS:
                self._tokens.clear()
            if new := list(set(words).difference(self._tokens)):
                self._learn(new)
            joined = "".join(map(self._tokens.__getitem__, words))
            for word in new:
                if len(word) > _LONGEST_WORD:
                    del self._tokens[word]
        tokens = np.frombuffer(joined.encode("latin-1"), np.int32).reshape(-1, 3)
        return tokens[:, 0].copy(), tokens[:, 1], tokens[:, 2].cumsum()

    def _learn(self, words: list[str]) -> None:
        encodings = self._backend.encode_batch(words, add_special_tokens=False)
        owners = np.repeat(np.arange(len(words)), list(map(len, encodings)))
        ids = np.fromiter(chain.from_iterable([one.ids for one in encodings]), np.int32)
        offsets = chain.from_iterable(chain.from_iterable([one.offsets for one in encodings]))
        anchors = np.array([word.startswith(ANCHOR) for word in words], np.int32)
        starts, ends = np.fromiter(offsets, np.int32).reshape(-1, 2).T - anchors[owners]
        ids, starts, ends, owners = (column[starts >= 0] for column in (ids, starts, ends, owners))
        steps = np.where(np.diff(owners, prepend=-1), ends, np.diff(ends, prepend=0))
        data = np.stack([ids, ends - starts, steps], axis=1, dtype=np.int32).tobytes().decode("latin-1")
        bounds = (_TOKEN_BYTES * owners.searchsorted(np.arange(len(words) + 1))).tolist()
        self._tokens.update(zip(words, [data[first:last] for first, last in pairwise(bounds)], strict=True))
