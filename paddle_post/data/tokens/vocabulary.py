"""From rendered text to ids, keeping special-token text inside messages as text."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from paddle_post.data.tokens.layout import Span
from paddle_post.data.tokens.word_cache import WordCache

# Put before a piece of text to tokenise it as if it followed a special token.
_ANCHOR = "\U0010fffd\U0010fffc\U0010fffd"


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    starts: NDArray[np.int64]  # in characters
    ends: NDArray[np.int64]
    held_special_text: bool = False


def _tokens(ids: Sequence[int], offsets: Sequence[Span], held_special_text: bool = False) -> Tokens:
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    return Tokens(np.array(ids, np.int32), starts, ends, held_special_text)


class Vocabulary:
    def __init__(self, backend: Tokenizer, control_tokens: Collection[str], unknown_token: str | None) -> None:
        """`control_tokens` are the added tokens that only the template may write."""
        self._backend = backend
        self._control = {backend.token_to_id(token): token for token in control_tokens}
        self._unknown_token = unknown_token
        self.control_text = re.compile(
            "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
        )

    @cached_property
    def is_control(self) -> NDArray[np.bool_]:
        """By token id."""
        flags = np.zeros(max(self._backend.get_vocab().values()) + 1, bool)
        flags[list(self._control)] = True
        return flags

    @cached_property
    def word_cache(self) -> WordCache | None:
        return WordCache.of(self._backend)

    def ids_of(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def encode(self, texts: Sequence[str], message_spans: Sequence[Sequence[Span]]) -> list[Tokens]:
        # The template writes BOS where the model has one.
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [
            self._keep_messages_as_text(text, spans, _tokens(encoding.ids, encoding.offsets))
            for text, spans, encoding in zip(texts, message_spans, encodings, strict=True)
        ]

    def _keep_messages_as_text(self, text: str, spans: Sequence[Span], tokens: Tokens) -> Tokens:
        written: list[int] = []  # by the template
        quoted: set[int] = set()  # how many of those come before each control token that a message holds
        for index in np.flatnonzero(self.is_control[tokens.ids]).tolist():
            start, end = int(tokens.starts[index]), int(tokens.ends[index])
            if not self._spells_control(int(tokens.ids[index]), text[start:end]):
                continue
            # Some tokens swallow the white space beside them, which may be a message's.
            if any(a < end and start < b and text[max(a, start) : min(b, end)].strip() for a, b in spans):
                quoted.add(len(written))
            else:
                written.append(index)
        if not quoted:
            return tokens

        ids, offsets = tokens.ids.tolist(), list(zip(tokens.starts.tolist(), tokens.ends.tolist(), strict=True))
        for count in sorted(quoted, reverse=True):
            first, start = (written[count - 1] + 1, int(tokens.ends[written[count - 1]])) if count else (0, 0)
            last = written[count] if count < len(written) else len(tokens.ids)
            end = int(tokens.starts[last]) if count < len(written) else len(text)
            ids[first:last], offsets[first:last] = self._encode_as_text(text, start, end)
        return _tokens(ids, offsets, held_special_text=True)

    def _spells_control(self, token_id: int, text: str) -> bool:
        """False for the unknown token where it stands for a character that the vocabulary lacks."""
        token = self._control.get(token_id)
        return token is not None and (token != self._unknown_token or token in text)

    def _encode_as_text(self, text: str, start: int, end: int) -> tuple[list[int], list[Span]]:
        anchor = _ANCHOR if start else ""
        encoding = self._text_backend.encode(anchor + text[start:end], add_special_tokens=False)
        shift = start - len(anchor)
        ids: list[int] = []
        offsets: list[Span] = []
        for token_id, (a, b) in list(zip(encoding.ids, encoding.offsets, strict=True))[bool(anchor) :]:
            piece, spelled = text[a + shift : b + shift], [token_id]
            # A Unigram model finds control tokens among its own pieces.
            if piece == _ANCHOR or self._spells_control(token_id, piece):
                spelled = [token.id for character in piece for token in self._backend.model.tokenize(character)]
            ids += spelled
            offsets += [(a + shift, b + shift)] * len(spelled)
        return ids, offsets

    @cached_property
    def _text_backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(list(self._control.values()))
        backend.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        backend.encode_special_tokens = True
        return backend
