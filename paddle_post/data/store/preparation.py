"""Prepares a source's examples, or finds them in the cache."""

import datetime
import hashlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from paddle_post.common.digests import DigestMemory
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import file_digest, make_folder, value_digest
from paddle_post.common.log import logger
from paddle_post.data.containers.locate import SourceFiles, locate
from paddle_post.data.containers.reader import RecordReader
from paddle_post.data.conversation import RowError
from paddle_post.data.custom_formats import custom_format
from paddle_post.data.formats.prompts import reader_for
from paddle_post.data.formats.registry import named_format
from paddle_post.data.report import log_report
from paddle_post.data.sources import Source
from paddle_post.data.store.build import DatasetPreprocessor
from paddle_post.data.store.columns import READING_VERSION, STORE_VERSION, columns_of
from paddle_post.data.store.prepared import PreparedData, is_store, open_store
from paddle_post.data.store.writer import StoreWriter
from paddle_post.data.tokens.tokenizer import ChatTokenizer

# These options enter the cache key only when set, so that stores prepared before they existed are still found.
_LATER_OPTIONS = ("dataset_sheet", "dev_group_by", "ignored_roles", "kept_fields")


def prepare(
    source: Source, tokenizer: ChatTokenizer, cache_dir: Path, *, date: datetime.date, plain_progress: bool = False
) -> PreparedData:
    """Return the source's examples, building the store if needed. `date` is the day that templates see."""
    if source.is_dev or not source.options.dev_fraction:  # nothing is held out of it, so it needs no such column
        source = replace(source, options=replace(source.options, dev_group_by=None))
    digests, made_with = DigestMemory(cache_dir), _made_with(source, tokenizer)
    if custom := custom_format(source.options.dataset_format):
        source = replace(source, custom=custom, options=replace(source.options, dataset_format="auto"))
    named_format(source.options.dataset_format)
    if is_store(given := Path(source.path).expanduser()):
        prepared = _open_given_store(given, source, made_with, digests)
    else:
        located = locate(source)
        content = _content(located, source, digests)
        day = date.isoformat() if tokenizer.uses_date else None
        key = [STORE_VERSION, READING_VERSION, content, made_with, day, source.is_dev, located.split_by_column]
        key += [_rewritten_digest(source, located)] if custom else []
        folder, names = cache_dir / "data" / value_digest(key), list(map(str, located.files))

        def build() -> PreparedData:
            writer = StoreWriter(folder, columns_of(source))
            try:
                DatasetPreprocessor(source, located, plain_progress).build(writer, tokenizer, date)
                if _content(located, source, digests) != content:
                    raise InputError(
                        f"{source.key}: {source.path} changed while it was read. Run again once it is complete."
                    )
                writer.finish(names, made_with)
            # Keep partial work only after an interruption, since these errors would recur.
            except (InputError, OSError):
                writer.discard()
                raise
            if (built := open_store(folder, digests, names)) is None:
                raise RunError(f"{folder} does not hold what was just written to it. Set cache_dir to another disk.")
            return built

        if (found := open_store(folder, digests, names)) is None:
            make_folder(folder.parent, "cache_dir")
            try:
                with _acquire(folder, source):
                    found = open_store(folder, digests, names) or build()  # another job may have built it meanwhile
            except OSError as error:
                raise RunError(f"Cannot write {folder}: {error.strerror}. Free some space, or set cache_dir.") from None
        prepared = found
    log_report(source, prepared.report)
    return prepared


def _made_with(source: Source, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Return everything, apart from the data itself, that decides the examples."""
    options = source.options
    given = {key.name: getattr(options, key.name) for key in fields(options) if key.metadata.get("per_source")}
    turns = given.pop("prompt_turns") or "calls"
    limits: dict[str, Any] = {"prompt_limit": source.prompt_limit, "prompt_turns": turns} if source.has_prompts else {}
    if options.max_conversation_len and not source.has_prompts:
        limits["max_conversation_len"] = options.max_conversation_len
    return {
        "task": source.task,
        "tokenizer": tokenizer.digest,
        "options": {name: value for name, value in given.items() if value is not None or name not in _LATER_OPTIONS},
        "max_seq_len": options.max_seq_len,
        "max_prompt_len": options.max_prompt_len if options.long_samples == "truncate" else None,
        "long_samples": options.long_samples,
        **({"tools": value_digest([[*table.items()] for table in source.tools])} if source.tools else {}),
    } | limits


def _content(located: SourceFiles, source: Source, digests: DigestMemory) -> list[int | str]:
    try:
        return [digests.digest(file, file_digest) for file in located.files]
    except OSError as error:
        raise InputError(f"{source.key}: cannot read {error.filename}: {error.strerror}.") from None


def _open_given_store(folder: Path, source: Source, wanted: dict[str, Any], digests: DigestMemory) -> PreparedData:
    """Open a store that the user named. Its examples are final, so settings that would change them are refused."""
    again = "Give the original data instead, to prepare it again."
    if (prepared := open_store(folder, digests)) is None:
        raise InputError(f"{source.key}: the prepared store {folder} is damaged, or of another version. {again}")
    made, faults = prepared.made_with, []
    if made["task"] != wanted["task"]:
        faults.append(f"for {made['task']}")
    if made["tokenizer"] != wanted["tokenizer"]:
        faults.append("with another tokenizer, chat template or added tokens")
    if made.get("tools") != wanted.get("tools"):
        faults.append("with other tools")
    for name, value in wanted["options"].items():
        if name != "skip_invalid" and value not in (getattr(type(source.options), name), made["options"].get(name)):
            faults.append(f"with another {name}")
    if source.has_prompts and source.options.prompt_turns not in (None, made.get("prompt_turns", "last")):
        faults.append("with another prompt_turns")
    if wanted.get("max_conversation_len") not in (None, made.get("max_conversation_len")):
        faults.append("with another max_conversation_len")
    if (longest := prepared.tally.totals["longest"]) > wanted["max_seq_len"]:
        faults.append(f"with examples of up to {longest} tokens, which is over max_seq_len")
    elif source.has_prompts and longest > source.prompt_limit:
        faults.append(f"with prompts of up to {longest} tokens, where {source.prompt_limit} fit now")
    if faults:
        raise InputError(f"{source.key}: the store {folder} was prepared {' and '.join(faults)}. {again}")
    return prepared


def _acquire(folder: Path, source: Source) -> AcquireReturnProxy:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another job that is preparing %s", source.path)
        return lock.acquire()


def _rewritten_digest(source: Source, located: SourceFiles) -> str:
    """Digest the rows that a custom format returns. Its code is not enough, as it may call other code or read files."""
    reader, digest = reader_for(source, located.split_by_column), hashlib.sha256()
    for record, _ in RecordReader(located.files, reader.expected()):
        try:
            outcome = ascii(reader.row_of(record)) if record.row else ""
        except RowError as error:
            outcome = error.reason
        digest.update(f"{outcome}\n".encode())
    return digest.hexdigest()
