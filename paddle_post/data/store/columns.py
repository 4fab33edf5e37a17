"""The store's layout, which is a set of flat arrays with one file each."""

import hashlib
import json
from typing import Any

import numpy as np

from paddle_post.data.containers.records import with_nulls
from paddle_post.data.conversation import Sample
from paddle_post.data.example import PromptRow, untied_pairs
from paddle_post.data.sources import Source
from paddle_post.data.tokens.length import Fitted

STORE_VERSION = 2  # of the layout. A store of another version does not open
READING_VERSION = 5  # only part of the cache key. Raise it when the same input would give other examples
STORE_KIND = "paddle-post prepared data"
MANIFEST = "manifest.json"
SKIPPED = "skipped"  # JSON Lines
_BYTES = "\0bytes"  # the key of an object that stands for bytes

COLUMNS = {
    # By token.
    "ids": "<i4",
    "scored": "?",
    # Each `_ends` array says where an item ends in the level below: tokens, paths, replies.
    "path_ends": "<i8",
    "reply_ends": "<i8",
    "example_ends": "<i8",
    "ranks": "<i2",  # by reply; -1 if the example has no ties
    # By example.
    "rows": "<i8",
    "weights": "<f8",
    "labels": "i1",  # -1 for none
    "margins": "<f8",
    "records": "<i4",  # how many rows this example is the first to use
    "lengths": "<i4",
    "scored_counts": "<i4",
    "is_cut": "?",
    "pairs": "<i4",
    "longer_wins": "<i4",
    "digests": "<u8",
    "prompts": "<u8",  # a digest of the first question, which all the examples of a tree share
}
# These columns were added without a new version. A store that lacks them reads as zeros there.
LATER_COLUMNS = ("margins",)
# A store of prompts has these too: each example's `PromptRow` as JSON, and where it ends.
PROMPT_COLUMNS = COLUMNS | {"details": "u1", "detail_ends": "<i8"}
GROUP_COLUMN = {"groups": "<u8"}  # only with dev_group_by: a digest of each example's value
ALL_COLUMNS = PROMPT_COLUMNS | GROUP_COLUMN
LEVEL_BELOW = {"path_ends": "ids", "reply_ends": "path_ends", "example_ends": "reply_ends", "detail_ends": "details"}


def columns_of(source: Source) -> dict[str, str]:
    return (PROMPT_COLUMNS if source.has_prompts else COLUMNS) | (GROUP_COLUMN if source.options.dev_group_by else {})


class ColumnBuilder:
    """Collects the arrays of one batch. Its `_ends` columns count from the start of the batch."""

    def __init__(self, source: Source) -> None:
        self._columns = columns = columns_of(source)
        self._digests_calls = (
            source.options.prompt_turns != "last"
        )  # with which stored runs must keep their fingerprints
        self._values: dict[str, list[Any]] = {name: [] for name in columns}
        self._examples: list[tuple[Any, ...]] = []
        self._tokens = self._detail_bytes = 0

    def add(self, fitted: Fitted, sample: Sample, records: int) -> None:
        example, values = fitted.example, self._values
        digest = hashlib.sha256(repr((example.ranks, example.weight, example.label)).encode())
        if example.margin:
            digest.update(repr(example.margin).encode())
        values["margins"].append(example.margin)
        if example.prompt:
            digest.update(_as_json(example.prompt))
            if example.prompt.calls and self._digests_calls:
                digest.update(json.dumps(example.prompt.calls).encode())
            details = _stored_json(example.prompt)
            self._detail_bytes += len(details)
            values["details"].append(details)
            values["detail_ends"].append(self._detail_bytes)
        counts = []
        for reply in example.replies:
            counts.append(0)
            for path in reply:
                ids, scored = path.input_ids.tobytes(), path.scored.tobytes()
                digest.update(b"%d,%d:%b%b" % (len(reply), len(scored), ids, scored))
                values["ids"].append(ids)
                values["scored"].append(scored)
                self._tokens += len(scored)
                values["path_ends"].append(self._tokens)
                counts[-1] += scored.count(1)
            values["reply_ends"].append(len(values["path_ends"]))
        values["ranks"] += example.ranks or [-1] * len(counts)
        values["example_ends"].append(len(values["reply_ends"]))
        values["digests"].append(digest.digest()[:8])
        values["prompts"].append(hashlib.sha256(_first_question(sample)).digest()[:8])
        if "groups" in values:
            values["groups"].append(hashlib.sha256(ascii(sample.dev_group).encode()).digest()[:8])
        label = -1 if example.label is None else example.label
        wins = [counts[winner] > counts[loser] for winner, loser in untied_pairs(example)] if len(counts) > 1 else []
        sizes = (fitted.length, sum(counts), fitted.is_cut, len(wins), sum(wins))
        self._examples.append((example.row, example.weight, label, records, *sizes))

    def arrays(self) -> dict[str, np.ndarray]:
        names = ("rows", "weights", "labels", "records", "lengths", "scored_counts", "is_cut", "pairs", "longer_wins")
        values = self._values | dict(zip(names, zip(*self._examples, strict=True), strict=False))
        return {
            name: np.frombuffer(b"".join(values[name]), kind)
            if name in ("ids", "scored", "digests", "prompts", "groups", "details")
            else np.array(values[name], kind)
            for name, kind in self._columns.items()
        }


def _as_json(row: PromptRow) -> bytes:
    """Serialize a row for its fingerprint.

    Stored runs hold fingerprints, so this must keep omitting nulls, bytes and the calls.
    """
    parts = row.prompt, row.columns, row.answer, row.request
    return json.dumps(parts, default=lambda value: None if isinstance(value, bytes) else str(value)).encode()


def _stored_json(row: PromptRow) -> bytes:
    """Serialize a row for the store. Parquet's dates and decimals become text."""
    whole = row._replace(columns=with_nulls(row.columns))
    return json.dumps(whole, default=lambda one: {_BYTES: one.hex()} if isinstance(one, bytes) else str(one)).encode()


def stored_prompt(details: bytes) -> PromptRow:
    return PromptRow(*json.loads(details, object_hook=lambda one: bytes.fromhex(one[_BYTES]) if _BYTES in one else one))


def _first_question(sample: Sample) -> bytes:
    if sample.tokens is not None:
        start = int(sample.tokens.scored.argmax())
        return (sample.tokens.input_ids[:start] if start > 1 else sample.tokens.input_ids).tobytes()
    if sample.text is not None:
        return sample.text.strip().encode()
    turns = sample.candidates[0].turns
    return next((turn for turn in turns if turn.role == "user"), turns[0]).content.strip().encode()
