"""The account of a file's rows, and the messages made from it."""

from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.common.log import logger

_ROWS_LISTED = 5
_FIELDS_LISTED = 50

_REASONS = {
    "too_long": "longer than max_seq_len",
    "tie": "the replies are ranked equal",
    "empty_reply": "a reply is empty",
    "identical_replies": "the replies are identical",
    "empty_reply_after_cut": "cutting to max_prompt_len and max_seq_len leaves no room for the question or a reply",
    "identical_replies_after_cut": "the replies are identical once cut",
    "invalid_json": "not valid JSON",
    "malformed": "malformed",
    "unknown_format": "in no known format",
    "unsupported_field": "a field is not supported",
    "refused_by_template": "the chat template refuses or alters the text",
}
# Counted over the rows that are used.
_NOTES = {
    "truncated": "cut to fit max_seq_len",
    "special_token_text": "a message holds the text of a special token, which is kept as plain text",
    "end_token_removed": "a reply already ended with the end token, which is written once",
    "replies_repeat_prompt": "both replies start with the prompt's text, and that is scored as part of them",
    "spacing_changed": "the chat template changes white space inside a message",
    "earlier_turn_shortened": "the chat template shortens an earlier assistant turn, as it would at inference",
}


def rows_text(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


class Tally:
    def __init__(self) -> None:
        self.rows_read = 0
        self.rows_used = 0
        self.dropped: Counter[str] = Counter()
        self.formats: Counter[str] = Counter()
        self.lengths = array("q")  # before any cut, of the examples that were too long as well
        self._notes: Counter[str] = Counter()
        self._unused_fields: set[str] = set()
        self._first_lines: dict[str, list[int]] = {}
        self._tokens = self._scored_tokens = 0

    def _remember(self, name: str, line: int) -> None:
        # Sorted, as rows that wait for their batch are counted late.
        self._first_lines[name] = sorted({*self._first_lines.get(name, ()), line})[:_ROWS_LISTED]

    def drop(self, reason: str, line: int) -> None:
        self.dropped[reason] += 1
        self._remember(reason, line)

    def use(self, line: int, notes: set[str], tokens: int, scored_tokens: int) -> None:
        self.rows_used += 1
        self._tokens += tokens
        self._scored_tokens += scored_tokens
        for note in sorted(notes):
            self._notes[note] += 1
            self._remember(note, line)

    def saw_unused(self, fields: list[str]) -> None:
        if len(self._unused_fields) < _FIELDS_LISTED:
            self._unused_fields.update(repr(field[:40])[1:-1] for field in fields[:_FIELDS_LISTED])

    def report(self, duplicates: int) -> dict[str, Any]:
        lengths = {}
        if self.lengths:
            quantiles = np.quantile(self.lengths, [0, 0.5, 0.95, 1], method="inverted_cdf")
            lengths = dict(zip(("min", "median", "p95", "max"), map(int, quantiles), strict=True))
        return {
            "rows_read": self.rows_read,
            "rows_used": self.rows_used,
            "truncated": self._notes["truncated"],
            "dropped": dict(self.dropped),
            "duplicates": duplicates,
            **{note: self._notes[note] for note in _NOTES},
            "first_lines": self._first_lines,
            "formats": dict(self.formats),
            "unused_fields": sorted(self._unused_fields),
            "tokens": self._tokens,
            "scored_tokens": self._scored_tokens,
            "lengths": lengths,
        }


def _where(report: dict[str, Any], name: str, count: int) -> str:
    lines = report["first_lines"][name]
    more = ", ..." if count > _ROWS_LISTED else ""
    return f"{rows_text(count)} (line{'s' if len(lines) > 1 else ''} {', '.join(map(str, lines))}{more})"


def length_advice(report: dict[str, Any]) -> str:
    lengths = report["lengths"]
    return (
        f"Examples have {lengths['min']} to {lengths['max']} tokens (median {lengths['median']}); "
        f"max_seq_len {lengths['p95']} would keep 95% whole"
    )


def drop_messages(report: dict[str, Any]) -> list[str]:
    messages = []
    for reason, count in report["dropped"].items():
        advice = f" {length_advice(report)}, and long_samples: truncate cuts the rest." if reason == "too_long" else ""
        messages.append(f"Dropped {_where(report, reason, count)}: {_REASONS[reason]}.{advice}")
    return messages


def log_report(path: Path, report: dict[str, Any]) -> None:
    unused = f"; fields not used: {', '.join(report['unused_fields'])}" if report["unused_fields"] else ""
    logger.info(
        "%s",
        f"{path}: using {report['rows_used']:,} of {rows_text(report['rows_read'])} ({', '.join(report['formats'])}), "
        f"{report['tokens']:,} tokens, {report['scored_tokens']:,} scored{unused}",
    )
    warnings = drop_messages(report)
    for note, meaning in _NOTES.items():
        if report[note]:
            advice = f" {length_advice(report)}." if note == "truncated" else ""
            warnings.append(f"{_where(report, note, report[note])}: {meaning}.{advice}")
    if report["duplicates"]:
        warnings.append(f"Kept {rows_text(report['duplicates'])} that duplicate an earlier row.")
    for warning in warnings:
        logger.warning("%s: %s", path, warning)
