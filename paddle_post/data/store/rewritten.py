"""The part of a cache key that stands for a custom format."""

import hashlib

from paddle_post.data.containers.locate import SourceFiles
from paddle_post.data.containers.reader import RecordReader
from paddle_post.data.conversation import RowError
from paddle_post.data.formats.samples import SampleReader
from paddle_post.data.sources import Source


def rewritten_digest(source: Source, located: SourceFiles) -> str:
    """Of the rows that the function gives. Its code would not do, as it may call other code or read other files."""
    reader, digest = SampleReader(source, located.split_by_column), hashlib.sha256()
    for record, _ in RecordReader(located.files, reader.expected()):
        try:
            outcome = ascii(reader.row_of(record)) if record.row else ""
        except RowError as error:
            outcome = error.reason
        digest.update(f"{outcome}\n".encode())
    return digest.hexdigest()
