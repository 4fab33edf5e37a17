"""The content of data_report.json, and the messages made from it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_post.common.log import logger
from paddle_post.data.sources import Source
from paddle_post.data.tally import ASKED_FOR, Tally

INVALID_REASONS = {
    "invalid_json": "not valid JSON",
    "malformed": "malformed",
    "unknown_format": "in no known format",
    "unsupported_field": "a field is not supported",
    "wrong_task": "the layout does not suit the task",
    "too_large": "beyond the limits on size or nesting",
    "refused_by_template": "the chat template refuses or alters the text",
}
REASONS = INVALID_REASONS | {
    "too_long": "longer than max_seq_len or max_conversation_len",
    "tie": "the replies are ranked equal",
    "no_verdict": "the column that says which reply won is empty",
    "empty_reply": "a reply is empty",
    "identical_replies": "the replies are identical",
    "empty_reply_after_cut": "cutting to max_prompt_len and max_seq_len leaves no room for the question or a reply",
    "identical_replies_after_cut": "the replies are identical once cut",
    "nothing_scored": "the masks leave nothing to score",
    "unclosed_thinking": "a reply stops inside a thinking block",
    "undesirable": "labelled as undesirable, and SFT only imitates",
    "cut_off": "the reply was cut off when it was generated, and training would add an end token to it",
    "no_correct_reply": "none of the sampled replies is correct; dataset_format ranked takes the best all the same",
    "no_wrong_reply": "all the sampled replies are correct, so none is undesirable",
    "not_best": "SFT takes only the best reply",
    "neither_best_nor_worst": "neither the best reply nor the worst",
    "over_max_replies": "beyond max_replies (which is 2 under list_loss: best_worst)",
    "no_comparison": "not part of a prompt with two ranked replies",
    "no_reply": "a prompt that has no reply",
    "opened_reply": "a prompt's last assistant turn was left out when this store was prepared; prepare it again",
    "hidden_row": "the workbook hides the row, or its filter does; unhide it to use it",
    "unranked": "a reply without a rank",
    "deleted": "deleted, or below a deleted message",
    "other_language": "not in `languages`, or below such a message",
    "parent_missing": "the message that it answers is absent",
    "repeated_message": "its message_id stands on an earlier row",
    "other_split": "its `split` column names another split; dataset_split or dev_dataset_split chooses",
    "filtered": "left out by row_filter or by the `split` column",
    "left_out_by_format": "left out by the registered format's function",
    "not_sampled": "outside the sample of max_rows",
    "held_out": "held out by dev_fraction",
    "ignored_role": "a message whose role is in ignored_roles",
    "above_header": "a line above the table's header",
    "repeated_header": "a line that repeats the table's header",
    "not_checked": "after an invalid row",
}
# Counted over the rows that are used.
_NOTES = {
    "truncated": "cut to fit",
    "lists_split": "a ranked list is too long as a whole, and is split into lists that fit",
    "best_reply_only": "SFT trains on the best reply alone",
    "unclosed_thinking": "a reply stops inside a thinking block; drop_unclosed_thinking leaves such rows out",
    "special_token_text": "a message holds the text of a special token, which is kept as plain text",
    "end_token_removed": "a reply already ended with the end token, which is written once",
    "implicit_prompt": "there is no prompt, so the words that both texts start with are taken for it",
    "replies_repeat_prompt": "both replies start with the prompt's text, and that is scored as part of them",
    "spacing_changed": "the chat template changes white space inside a message",
    "earlier_turn_shortened": "the chat template shortens an earlier assistant turn, as it would at inference",
    "tools_as_text": (
        "the chat template has no place for tools, so they are written into the messages as text. A saved model's "
        "template does the same"
    ),
    "reasoning_as_text": (
        "the chat template has no place for reasoning, so it is written in a <think> block. A saved model's template "
        "does the same"
    ),
    "variables_not_read": "the row sets a variable that the chat template never reads",
    "rendered": "the text is a conversation that the chat template has written, and is read as that conversation",
    "looks_rendered": (
        "the text has the chat template's role markers, but is not a conversation as the template renders it, so it "
        "is used as it stands"
    ),
    "rendered_otherwise": (
        "the prompt is rendered, but not as the chat template would render it. It is sampled from as it stands, so it "
        "gets no system_prompt and cannot be truncated"
    ),
    "replaced": "",  # as asked, so no warning
}
# Notes on how a file was read. These count files, not rows.
FILE_NOTES = {
    "quotes_removed": (
        "double quotes around a cell are taken for quoting, and removed. The file also reads without quoting; to keep "
        "them as text, set dataset_quoting to false"
    ),
    "quotes_kept": (
        "double quotes around a cell are kept as text. The file also reads with quoting; to remove them, set "
        "dataset_quoting to true"
    ),
    "other_sheets": "only the visible sheet with known columns is read, and dataset_sheet would name another",
    "sheet_not_used": "dataset_sheet has no effect on a file that is not a workbook",
    "encoding_not_used": "dataset_encoding has no effect on Parquet, Arrow and workbooks",
    "quoting_not_used": "dataset_quoting has no effect on a file that is not CSV or TSV",
}
_TOTALS = ("examples", "tokens", "scored_tokens", "duplicates", "pairs", "longer_wins", "desirable", "undesirable")
_TURN_SETTINGS = ("train_on_inputs", "last_turn_only", "role_names", "field_role", "field_content")
_LONGER_WINS_WARNING = (20, 0.7)  # warn from this many pairs on, if the longer reply wins more than this share


def rows_text(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def report_of(tally: Tally, files: Sequence[str] = ()) -> dict[str, Any]:
    """Build the report. Without `files`, as for a mixture, it gives no line numbers."""
    places = tally.places if files else {}
    return {
        "rows_read": tally.rows_read,
        "rows_used": tally.totals["rows_used"],
        "truncated": tally.notes["truncated"],
        "dropped": dict(+tally.dropped),
        "parts_dropped": dict(+tally.parts_dropped),
        **{name: tally.totals[name] for name in _TOTALS},
        **{note: tally.notes[note] for note in _NOTES | FILE_NOTES},
        "first_lines": {
            name: [line if len(files) == 1 else f"{files[file]}:{line}" for file, line in kept]
            for name, kept in places.items()
        },
        "formats": dict(tally.formats),
        "unused_fields": tally.unused_fields,
        **_length_summary(tally.lengths),
    }


def _length_summary(counts: Counter[int]) -> dict[str, Any]:
    if not counts:
        return {"lengths": {}, "kept_by_max_seq_len": {}}
    lengths = np.array(sorted(counts))
    up_to = np.cumsum([counts[length] for length in lengths.tolist()])
    shares = {"min": 0, "median": 50, "p95": 95, "max": 100}
    powers = range(math.ceil(math.log2(lengths[0])), math.ceil(math.log2(lengths[-1])) + 1)
    return {
        "lengths": {
            name: int(lengths[(100 * up_to).searchsorted(share * up_to[-1])]) for name, share in shares.items()
        },
        "kept_by_max_seq_len": {str(2**n): int(up_to[lengths.searchsorted(2**n, "right") - 1]) for n in powers},
    }


def _where(report: dict[str, Any], name: str, count: int, noun: str = "row") -> str:
    if not (lines := report["first_lines"].get(name)):
        return rows_text(count, noun)
    more = ", ..." if count > len(lines) >= 5 else ""
    return f"{rows_text(count, noun)} (line{'s' if len(lines) > 1 else ''} {', '.join(map(str, lines))}{more})"


def length_advice(report: dict[str, Any], key: str) -> str:
    lengths = report["lengths"]
    return (
        f"Examples have {lengths['min']} to {lengths['max']} tokens (median {lengths['median']}); "
        f"{key} {lengths['p95']} would keep 95% whole"
    )


def prompt_advice(source: Source) -> str:
    """Return a sentence to follow `length_advice` for a source of prompts, and "" for other sources."""
    if not source.has_prompts:
        return ""
    return (
        f" That counts {source.reply_room} tokens for the reply. A prompt may have {source.prompt_limit}, the lesser "
        "of what is left and max_prompt_len."
    )


def _drop_message(source: Source, report: dict[str, Any], reason: str, where: str) -> str:
    if reason != "too_long":
        return f"{where}: {REASONS[reason]}."
    cause = "too long" if source.has_prompts else f"longer than {source.length_key}"
    advice = length_advice(report, source.length_key)
    return f"{where}: {cause}. {advice}, and long_samples: truncate cuts the rest.{prompt_advice(source)}"


def drop_messages(source: Source, report: dict[str, Any]) -> list[str]:
    """Return one message for each entry of the report's `dropped`."""
    return [
        _drop_message(source, report, why, f"Dropped {_where(report, why, n)}") for why, n in report["dropped"].items()
    ]


def log_report(source: Source, report: dict[str, Any]) -> None:
    unused = f"; fields not used: {', '.join(report['unused_fields'])}" if report["unused_fields"] else ""
    examples = f" as {rows_text(report['examples'], 'example')}" if report["examples"] != report["rows_used"] else ""
    scored = "" if source.has_prompts else f", {report['scored_tokens']:,} scored"
    logger.info(
        "%s",
        f"{source.title}: using {report['rows_used']:,} of {rows_text(report['rows_read'])} "
        f"({', '.join(report['formats'])}){examples}, {report['tokens']:,} tokens{scored}{unused}",
    )
    for reason, message in zip(report["dropped"], drop_messages(source, report), strict=True):
        (logger.info if reason in ASKED_FOR else logger.warning)("%s: %s", source.title, message)
    for warning in _warnings(source, report):
        logger.warning("%s: %s", source.title, warning)


def _warnings(source: Source, report: dict[str, Any]) -> list[str]:
    warnings = [
        _drop_message(source, report, reason, f"Left out {_where(report, f'parts/{reason}', count, 'part')}")
        for reason, count in report["parts_dropped"].items()
    ]
    for note, meaning in _NOTES.items():
        if report[note] and note == "truncated":
            advice = f"{length_advice(report, source.length_key)}.{prompt_advice(source)}"
            warnings.append(f"{_where(report, note, report[note])}: {meaning} {source.length_key}. {advice}")
        elif report[note] and meaning:
            warnings.append(f"{_where(report, note, report[note])}: {meaning}.")
    warnings += [
        f"{_where(report, n, report[n], 'file')}: {meaning}." for n, meaning in FILE_NOTES.items() if report[n]
    ]
    if report["duplicates"]:
        warnings.append(f"Kept {rows_text(report['duplicates'], 'example')} that duplicate an earlier one.")
    fewest, share = _LONGER_WINS_WARNING
    if report["pairs"] >= fewest and report["longer_wins"] > share * report["pairs"]:
        wins = report["longer_wins"] / report["pairs"]
        warnings.append(f"The longer reply wins {wins:.0%} of the pairs, so the model may learn length alone.")
    if source.options.replacements and not report["replaced"]:
        warnings.append("replacements has no effect: no row holds any of its texts.")
    if source.options.ignored_roles and "ignored_role" not in report["parts_dropped"]:
        warnings.append("ignored_roles has no effect: no list of messages in use has any of its roles.")
    if source.options.languages and not any(name.startswith("oasst") for name in report["formats"]):
        warnings.append("languages has no effect: this is not Open-Assistant data. row_filter can test a column.")
    if report["formats"].keys() <= {"text", "pretokenized"}:
        idle = [key for key in _TURN_SETTINGS if getattr(source.options, key, None) not in (None, False, "messages")]
        warnings += [f"{key} has no effect: these rows have no turns." for key in idle]
    return warnings
