"""From a data file to its prepared examples, through the cache."""

import datetime
import io
from collections.abc import Iterator
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from paddle_post.arguments.groups import DPODataArgument
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import file_digest, make_folder, value_digest
from paddle_post.common.log import Progress, logger
from paddle_post.data.build import Builder
from paddle_post.data.encoding import Encoder
from paddle_post.data.formats import check_format_name
from paddle_post.data.readers import Record, read_records
from paddle_post.data.report import log_report
from paddle_post.data.store import STORE_VERSION, PreparedData, new_store, open_store
from paddle_post.data.tokenizer import ChatTokenizer


def prepare(
    path: str,
    key: str,
    tokenizer: ChatTokenizer,
    data: DPODataArgument,
    cache_dir: Path,
    *,
    date: datetime.date,
    plain_progress: bool = False,
) -> PreparedData:
    """The examples of the file that the setting `key` names. `date` is the day that templates see."""
    check_format_name(data.dataset_format)
    source = Path(path).expanduser()
    content = _content_digest(source, key)
    folder = cache_dir / "data" / _cache_key(content, tokenizer, data, date)
    prepared = open_store(folder, source)
    if prepared is None:
        make_folder(folder.parent, "cache_dir")
        try:
            with _acquire(folder, source):
                prepared = open_store(folder, source)  # another job may have built it meanwhile
                if prepared is None:
                    with new_store(folder) as writer, source.open("rb") as file:
                        builder = Builder(source, Encoder(tokenizer, date), data, writer)
                        builder.build(_records_with_progress(file, source, plain_progress))
                        if _content_digest(source, key) != content:
                            raise InputError(f"{key}: {source} changed while it was read. Run again once it is whole.")
                    prepared = open_store(folder, source)
        except OSError as error:
            raise RunError(f"Cannot write {folder}: {error.strerror}. Free some space, or set cache_dir.") from None
    if prepared is None:
        raise RunError(f"{folder} does not hold what was just written to it. Set cache_dir to another disk.")

    log_report(source, prepared.report)
    if not tokenizer.has_end_token:
        logger.warning(
            "The chat template ends a reply with %r, which is several ordinary tokens. They are scored, but "
            "generation needs that text as a stop string.",
            tokenizer.turn_end.text,
        )
    return prepared


def _content_digest(source: Path, key: str) -> str:
    try:
        if source.is_file():
            return file_digest(source)
        if source.exists():
            raise InputError(f"{key}: {source} is {'a folder' if source.is_dir() else 'not a file'}. Give a file.")
    except OSError as error:
        raise InputError(f"{key}: cannot read {source}: {error.strerror}.") from None
    raise InputError(f"{key}: there is no file {source}. Paths are relative to {Path.cwd()}.")


def _cache_key(content: str, tokenizer: ChatTokenizer, data: DPODataArgument, date: datetime.date) -> str:
    return value_digest(
        {
            "version": STORE_VERSION,
            "content": content,
            "tokenizer": tokenizer.digest,
            "date": date.isoformat() if tokenizer.template.uses_date else None,
            "dataset_format": data.dataset_format,
            "max_seq_len": data.max_seq_len,
            "max_prompt_len": data.max_prompt_len if data.long_samples == "truncate" else None,
            "long_samples": data.long_samples,
            "skip_invalid": data.skip_invalid,
        }
    )


def _acquire(folder: Path, source: Path) -> AcquireReturnProxy:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another job that is preparing %s", source)
        return lock.acquire()


def _records_with_progress(file: io.BufferedReader, source: Path, plain: bool) -> Iterator[Record]:
    """Progress is in kB of the file, as the number of rows is known only at its end."""
    done = 0
    with Progress(f"Preparing {source.name}", source.stat().st_size // 1000, "kB", plain=plain) as progress:
        for record in read_records(file, source):
            yield record
            if (position := file.tell() // 1000) > done:
                progress.advance(position - done)
                done = position
