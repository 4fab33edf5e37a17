"""Data sets on the Hugging Face hub, fetched a few files at a time, and all from one commit."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from paddle_post.common import commits
from paddle_post.common.errors import InputError
from paddle_post.common.snapshots import HubError, cause_of
from paddle_post.data.containers.folders import CARD, DATA_NAME

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_name(name: str) -> bool:
    path = Path(name)
    if not _HUB_NAME.fullmatch(name) or DATA_NAME.fullmatch(path.name) or os.path.exists(path):
        return False
    return len(path.parts) == 1 or not os.path.isdir(path.parent)


def fetch_card(name: str, revision: str | None, key: str) -> Path:
    """The data set's local folder, with its card if it has one."""
    try:
        try:  # every repository has the second file, so that the folder exists
            return _download(name, revision, [CARD, ".gitattributes"])
        except HubError:  # a cache will do without it
            return _download(name, revision, [CARD])
    except HubError as error:
        revision = commits.pinned(f"datasets/{name}", revision or "main") or revision
        raise InputError(
            f"{key}: there is no file or folder {name} in {Path.cwd()}, and Hugging Face did not give a data set of "
            f"that name{f' at the revision {revision}' if revision else ''} ({error}). Check the spelling and the "
            "network; a gated or private data set needs `hf auth login`, and a mirror must list its files."
        ) from None


def fetch(name: str, revision: str | None, key: str, patterns: Sequence[str]) -> None:
    """Adds the files that match `patterns` to the folder of `fetch_card`."""
    try:
        _download(name, revision, [pattern.replace("**/", "*") for pattern in patterns])  # its * crosses folders
    except HubError as error:
        raise InputError(
            f"{key}: the download of {name} failed ({error}). Check the network and the disk, and run the command "
            "again: what has arrived is kept."
        ) from None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and local files don't need it

    asked = (f"datasets/{name}", revision or "main")
    revision = commits.pinned(*asked) or revision
    try:
        folder = Path(snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise HubError(cause_of(error)) from None
    if commits.COMMIT.fullmatch(folder.name):
        commits.pin(*asked, folder.name)
    return folder
