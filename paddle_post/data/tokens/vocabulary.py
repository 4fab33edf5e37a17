"""Converts rendered text to ids, keeping special-token text inside messages as text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, Tokenizer

from paddle_post.data.tokens.layout import Span
from paddle_post.data.tokens.word_cache import WordCache

WINDOW = 100_000
_OVERLAP = 4_000
_CACHED_FROM = 1_000  # characters. Long prompts mostly repeat few-shot examples or an episode's earlier turns
_WINDOWS_KEPT = 200  # a row's replies share their prompt, and cutting a row reads it several times
# Put before a piece of text to tokenise it as if it followed a special token.
_ANCHOR = "\U0010fffd\U0010fffc\U0010fffd"

Piece = NDArray[np.int32]  # a row each of ids, starts and ends


def _piece_of(encoding: Encoding) -> Piece:
    return np.vstack([np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2).T])


class _Windows:
    """Tokenises a very long text one window at a time, because a tokenizer needs about 100 bytes per character."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._cached = lru_cache(_WINDOWS_KEPT)(self._encoded)

    def _encoded(self, text: str) -> Piece:
        return _piece_of(self._backend.encode(text, add_special_tokens=False))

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


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    starts: NDArray[np.int32]  # in characters
    ends: NDArray[np.int32]
    held_special_text: bool = False


class Vocabulary:
    def __init__(self, backend: Tokenizer, control_tokens: Collection[str], unknown_token: str | None) -> None:
        """`control_tokens` are the added tokens that only the template may write."""
        self._backend, self._windows = backend, _Windows(backend)
        self._control = {backend.token_to_id(token): token for token in control_tokens}
        self._unknown_token = unknown_token
        self.control_text = re.compile(
            "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
        )

    @cached_property
    def is_control(self) -> NDArray[np.bool_]:
        """A flag for each token id that says whether it is a control token."""
        flags = np.zeros(max(self._backend.get_vocab().values()) + 1, bool)
        flags[list(self._control)] = True
        return flags

    @cached_property
    def word_cache(self) -> WordCache | None:
        return WordCache.of(self._backend)

    def ids_by_token(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def ids_of(self, text: str) -> list[int]:
        if len(text) > WINDOW:
            return list(self._windows.encode(text)[0].tolist())
        if len(text) > _CACHED_FROM and (cache := self.word_cache) and cache.accepts(text):
            return list(cache.encode([text])[0].tolist())
        return self._backend.encode(text, add_special_tokens=False).ids

    def head(self, text: str, count: int) -> tuple[NDArray[np.int32], int]:
        """Return at least the first `count` ids, if there are that many, and how many characters they cover."""
        pieces = []
        for piece in self._windows.pieces(text):
            pieces.append(piece)
            if (count := count - piece.shape[1]) <= 0:
                break
        ids, _, ends = np.hstack(pieces)
        return ids, int(ends.max(initial=1))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def encode(self, texts: Sequence[str], message_spans: Sequence[Sequence[Span]]) -> list[Tokens]:
        """Tokenise the texts. Each text's message spans must be in order."""
        # The template writes BOS where the model has one.
        short = [text for text in texts if len(text) <= WINDOW]
        ready = map(_piece_of, self._backend.encode_batch(short, add_special_tokens=False))
        pieces = (next(ready) if len(text) <= WINDOW else self._windows.encode(text) for text in texts)
        return list(map(self._keep_messages_as_text, texts, message_spans, pieces))

    def _keep_messages_as_text(self, text: str, spans: Sequence[Span], piece: Piece) -> Tokens:
        tokens = Tokens(*piece)
        written: list[int] = []  # by the template
        quoted: set[int] = set()  # how many of those come before each control token that a message holds
        for index in np.flatnonzero(self.is_control[tokens.ids]).tolist():
            start, end = int(tokens.starts[index]), int(tokens.ends[index])
            if not self._spells_control(int(tokens.ids[index]), text[start:end]):
                continue
            touched = spans[bisect_right(spans, start, key=itemgetter(1)) : bisect_left(spans, end, key=itemgetter(0))]
            # Some tokens swallow the white space beside them, which may be a message's.
            if any(text[max(a, start) : min(b, end)].strip() for a, b in touched):
                quoted.add(len(written))
            else:
                written.append(index)
        if not quoted:
            return tokens

        pieces, done = [], 0
        for count in sorted(quoted):
            first, start = (written[count - 1] + 1, int(tokens.ends[written[count - 1]])) if count else (0, 0)
            last = written[count] if count < len(written) else len(tokens.ids)
            end = int(tokens.starts[last]) if count < len(written) else len(text)
            pieces += [piece[:, done:first], self._encode_as_text(text, start, end)]
            done = last
        ids, starts, ends = np.hstack([*pieces, piece[:, done:]])
        return Tokens(ids, starts, ends, held_special_text=True)

    def _spells_control(self, token_id: int, text: str) -> bool:
        """Return False for the unknown token where it stands for a character that the vocabulary lacks."""
        token = self._control.get(token_id)
        return token is not None and (token != self._unknown_token or token in text)

    def _encode_as_text(self, text: str, start: int, end: int) -> Piece:
        anchor = _ANCHOR if start else ""
        piece = self._text_windows.encode(anchor + text[start:end])[:, bool(anchor) :]
        piece[1:] += start - len(anchor)
        pieces, done = [], 0
        # A Unigram model also has the control tokens among its ordinary pieces.
        for index in np.flatnonzero(np.isin(piece[0], [*self._control, self._anchor_id])).tolist():
            token_id, a, b = piece[:, index].tolist()
            if text[a:b] == _ANCHOR or self._spells_control(token_id, text[a:b]):
                spelled = [token.id for character in text[a:b] for token in self._backend.model.tokenize(character)]
                pieces += [piece[:, done:index], np.array([spelled, [a] * len(spelled), [b] * len(spelled)], np.int32)]
                done = index + 1
        return np.hstack([*pieces, piece[:, done:]])

    @cached_property
    def _anchor_id(self) -> int:
        return int(self._text_windows.encode(_ANCHOR)[0, 0])

    @cached_property
    def _text_windows(self) -> _Windows:
        backend = Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(list(self._control.values()))
        backend.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        backend.encode_special_tokens = True
        return _Windows(backend)
