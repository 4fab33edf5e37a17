"""Data sets on the Hugging Face hub, fetched a few files at a time."""

import re
from collections.abc import Sequence
from pathlib import Path

from paddle_post.common.errors import InputError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch(name: str, revision: str | None, key: str, patterns: Sequence[str]) -> Path:
    """The data set's local folder, once it holds the files that match `patterns`."""
    from huggingface_hub import snapshot_download  # slow to import, and local files don't need it

    allowed = [pattern.replace("**/", "*") for pattern in patterns]  # the client's * crosses folders
    try:
        return Path(snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=allowed))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{key}: there is no file or folder {name} in {Path.cwd()}, and Hugging Face did not give a data set of "
            f"that name{f' at the revision {revision}' if revision else ''} ({cause}). Check the spelling and the "
            "network; a gated or private data set needs `hf auth login`."
        ) from None
