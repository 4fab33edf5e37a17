"""From a source's path to its files."""

import glob
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_post.common.errors import InputError
from paddle_post.data.containers import hub
from paddle_post.data.containers.folders import data_files, folder_files, in_order
from paddle_post.data.sources import Source


class SourceFiles(NamedTuple):
    files: list[Path]
    split_by_column: bool  # the files are given as they are, so a split can only mean their `split` column


def locate(source: Source) -> SourceFiles:
    try:
        return _locate(source)
    except OSError as error:
        raise InputError(f"{source.key}: cannot read {source.path}: {error.strerror}.") from None


def _locate(source: Source) -> SourceFiles:
    path, options = Path(source.path).expanduser(), source.options
    is_glob = not path.exists() and glob.escape(source.path) != source.path
    if not path.exists() and not is_glob:
        if not hub.is_hub_name(source.path):
            raise InputError(f"{source.key}: there is no file {path}. Paths are relative to {Path.cwd()}.")
        named = (source.path, options.dataset_revision, source.key)
        return SourceFiles(
            folder_files(hub.fetch_card(*named), source, partial(hub.fetch, *named)), split_by_column=False
        )

    if options.dataset_revision:
        raise InputError(f"{source.key}: {path} is local, and dataset_revision is for hub data sets. Remove it.")
    if path.is_dir():
        return SourceFiles(folder_files(path, source), split_by_column=False)
    if options.dataset_subset:
        raise InputError(f"{source.key}: {path} is no folder or hub data set, so it has no dataset_subset. Remove it.")
    if source.key == "dataset_name_or_path" and source.is_dev and not options.dataset_split:
        raise InputError(f"{source.key}: {path} is no folder, so it has no dev part. Set dev_fraction.")
    if is_glob:
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]
        files = in_order(match for match in matches if match.is_file())
        if path.name in ("*", "**"):  # says nothing of the kind of file, so a README must not count
            files = data_files(files)
        if not files:
            raise InputError(f"{source.key}: no data file matches {path}. Paths are relative to {Path.cwd()}.")
        return SourceFiles(files, split_by_column=True)
    if not path.is_file():
        raise InputError(f"{source.key}: {path} is a pipe or a device, and data is read twice. Save it as a file.")
    return SourceFiles([path], split_by_column=True)
