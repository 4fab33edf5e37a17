"""Finds where a tokenizer's text can be cut into words without changing any token."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

CUT = "\0"
ANCHOR = "\1"  # opens a word that must be tokenised as if text came before it

Cutter = Callable[[str], str]  # writes `CUT` between the words

_SPACE = "\u2581"
_CUT_WITHIN_SPACES = re.compile(f"{CUT}(?<=\\s{CUT})")
# A character of each kind that pre-tokenizers tell apart.
_KINDS = "sA7'.é中\n "
_SENTENCEPIECE_NORMALIZERS = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
)


def steps_of(component: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer."""
    state = json.loads(component.__getstate__()) if component is not None else None
    return [] if state is None else state.get("normalizers", state.get("pretokenizers", [state]))


def cutter_for(backend: Tokenizer) -> Cutter | None:
    model = backend.model
    if type(model).__name__ != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    return _byte_level_cutter(backend) or _sentencepiece_cutter(backend)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


def _byte_level_cutter(backend: Tokenizer) -> Cutter | None:
    """Such a tokenizer never merges across an added token, or across the start of a space that follows a word."""
    splitters, added = steps_of(backend.pre_tokenizer), backend.get_added_tokens_decoder().values()
    kinds = [step["type"] for step in splitters]
    is_byte_level = (
        kinds.count("ByteLevel") == 1
        and set(kinds) <= {"ByteLevel", "Split", "Digits"}
        and not any(
            step.get("add_prefix_space") or (step.get("behavior") == "Removed" and not step.get("invert"))
            for step in splitters
        )
        and all(step["type"] == "NFC" for step in steps_of(backend.normalizer))
    )
    has_loose_tokens = any(
        token.lstrip or token.rstrip or token.single_word or re.search(r"\s", token.content) for token in added
    )
    if not is_byte_level or has_loose_tokens or not _splits_at_spaces(backend):
        return None
    added_text = _any_of([token.content for token in added])
    return lambda text: CUT.join(added_text.split(_cut_at_spaces(text)))


def _cut_at_spaces(text: str) -> str:
    return _CUT_WITHIN_SPACES.sub("", text.replace(" ", CUT + " "))


def _splits_at_spaces(backend: Tokenizer) -> bool:
    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    text = " ".join(map("".join, itertools.product(_KINDS, repeat=3))) + "".join(
        f" {left} {right}" for left, right in itertools.product(_KINDS, repeat=2)
    )
    return pieces(text) == [piece for word in _cut_at_spaces(text).split(CUT) for piece in pieces(word)]


def _sentencepiece_cutter(backend: Tokenizer) -> Cutter | None:
    """Such a tokenizer merges over a whole text, but only into its pieces, and few of those reach past a word's end.

    It may put a space at the start of a text and after an added token, so every other word gets an anchor.
    """
    normalizers, splitters = steps_of(backend.normalizer), steps_of(backend.pre_tokenizer)
    added = backend.get_added_tokens_decoder().values()
    replaces_spaces = _SENTENCEPIECE_NORMALIZERS[1] in normalizers
    if (
        not (replaces_spaces or splitters)
        or not all(step in _SENTENCEPIECE_NORMALIZERS for step in normalizers)
        or not all(
            step.get("replacement") == _SPACE or (replaces_spaces and _is_split_at_spaces(step)) for step in splitters
        )
        or backend.model.ignore_merges  # which would take a word as one piece where merges never reach that piece
        or backend.token_to_id(_SPACE) is None
        or not (backend.model.byte_fallback and backend.token_to_id("<0x01>") is not None)
        or any(token.single_word for token in added)
    ):
        return None
    markers = [token.content for token in added if token.special and not token.normalized]
    joining = _characters_before(" " + _SPACE, list(backend.get_vocab())) | {token.content[-1] for token in added}
    joining |= _characters_before("".join({text[0] for text in markers}), [token.content for token in added])
    if ANCHOR in joining or any(ANCHOR in token.content for token in added):
        return None
    cut, marker = CUT + ANCHOR, _any_of(markers)
    wrong_cut = re.compile(f"{cut}(?<=[\\s{CUT}{ANCHOR}{_SPACE}{re.escape(''.join(joining))}]{cut})")

    def cutter(text: str) -> str:
        parts = marker.split(CUT + text)
        parts[1::2] = [cut + part for part in parts[1::2]]
        return wrong_cut.sub("", "".join(parts).replace(" ", cut + " "))

    return cutter


def _is_split_at_spaces(step: dict[str, Any]) -> bool:
    """Gemma's, which finds nothing once the spaces have been replaced."""
    return step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]


def _characters_before(characters: str, pieces: list[str]) -> set[str]:
    """Those that come just before any of `characters` within a piece."""
    if not characters:
        return set()
    return set(re.findall(f"[{re.escape(characters)}](?<=([^{CUT}]).)", CUT.join(pieces), re.DOTALL))
