"""Resolves a path or a Hugging Face name to a local model folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle_post.common import commits, paddlenlp_hub
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.snapshots import HubError, Snapshot, downloading, open_snapshot, shards_in

PEFT_CONFIG, PADDLENLP_LORA_CONFIG = "adapter_config.json", "lora_config.json"
CONFIGS = ("config.json", PEFT_CONFIG, PADDLENLP_LORA_CONFIG)
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model")
NAMED_TEMPLATES = "additional_chat_templates"
# These are needed to serve a model that also takes images, video or audio.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

# Everything but the weights: the config, the tokenizer and the chat template.
SMALL_FILES = (
    *CONFIGS,
    *TOKENIZERS,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    f"{NAMED_TEMPLATES}/tool_use.jinja",
)

_ON_PADDLENLP = "paddlenlp"  # recorded in place of a commit, so that all of a model's files come from one place

_snapshots: dict[tuple[str, str], Snapshot] = {}  # by repository and commit, once the small files are fetched


def start_from(recorded: Mapping[str, str]) -> None:
    """Start a new launch, in which every revision except the `recorded` ones is resolved again."""
    commits.start_from(recorded)
    _snapshots.clear()


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form `repository` or `repository@revision`, and is not a local path."""
    is_path = name.startswith((".", "/", "~")) or repository_of(name).count("/") > 1 or os.path.exists(name)
    return not is_path and not name.startswith(paddlenlp_hub.PREFIX)


def repository_of(name: str) -> str:
    return name.partition("@")[0]


def commit_of(name: str, key: str) -> str | None:
    snapshot = _snapshot(name, key)
    return snapshot.commit if snapshot else None


def model_folder(name: str, key: str, one_of: Sequence[str] = (), also: Sequence[str] = ()) -> Path:
    """Return the local folder for the model `name`, downloading it if needed. `key` names the setting in errors.

    For a hub model, this fetches the small files, any files in `also`, and the first file in `one_of` that exists.
    If that file is an index, its shards are fetched too.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{key}: {name} is a file. Give the folder that holds it.")
    if not is_hub_name(name) and not name.startswith(paddlenlp_hub.PREFIX):
        raise InputError(f"{key}: there is no folder {name}. Paths are relative to {Path.cwd()}.")
    snapshot = _snapshot(name, key)
    if snapshot is None:
        return paddlenlp_hub.download(name, key, (*SMALL_FILES, *also), one_of)
    with downloading(name, key):
        snapshot.fetch(also)
        _fetch_first(snapshot, one_of)
    return snapshot.folder


def _snapshot(name: str, key: str) -> Snapshot | None:
    """Return the model's snapshot, or None for a local folder or a model that only PaddleNLP has."""
    if not is_hub_name(name):
        return None
    repository, revision = repository_of(name), name.partition("@")[2] or "main"
    pinned = commits.pinned(repository, revision)
    snapshot = _snapshots.get((repository, pinned or revision))
    if snapshot is None and pinned != _ON_PADDLENLP:
        try:
            found = open_snapshot(repository, pinned or revision, (*CONFIGS, *TOKENIZERS))
        except HubError as error:
            if pinned or name != repository or not paddlenlp_hub.has_model(name, key):
                raise _unavailable(name, key, pinned, error) from None
        else:
            with downloading(name, key):
                _fetch_small_files(found)
            snapshot = _snapshots[repository, found.commit] = found
    commits.pin(repository, revision, snapshot.commit if snapshot else _ON_PADDLENLP)
    return snapshot


def _unavailable(name: str, key: str, pinned: str | None, error: HubError) -> InputError:
    if pinned:
        return InputError(
            f"{key}: the run uses commit {pinned} of {name}, which neither Hugging Face nor the cache gave ({error}). "
            + error.advice("Check the network. For another commit, start a new run in another output_dir.")
        )
    what = "that name at that revision" if "@" in name else "that name"
    return InputError(
        f"{key}: {name!r} is not a folder, and Hugging Face did not give a model of {what} ({error}). "
        + error.advice("Check the spelling and the network; a private model needs `hf auth login`.")
    )


def _fetch_small_files(snapshot: Snapshot) -> None:
    snapshot.fetch(SMALL_FILES)
    # We do not use the other templates, but saved models keep them.
    if (snapshot.folder / "chat_template.jinja").exists():
        snapshot.fetch([file for file in snapshot.listing(NAMED_TEMPLATES) if file.endswith(".jinja")])
    if snapshot.unreachable:
        where = (snapshot.repository, snapshot.commit, snapshot.unreachable)
        logger.info("%s comes from the cache, at commit %s, as Hugging Face did not provide it (%s).", *where)
    if snapshot.unknown:
        logger.warning(
            "%s is used without these files, which it may have but the cache does not: %s.",
            snapshot.repository,
            ", ".join(sorted(snapshot.unknown)),
        )


def _fetch_first(snapshot: Snapshot, files: Sequence[str]) -> None:
    for file in files:
        snapshot.fetch([file], shows_progress=True)
        if (snapshot.folder / file).exists():
            shards = shards_in(snapshot.folder / file)
            snapshot.fetch(shards, shows_progress=True)
            if missing := [shard for shard in shards if not (snapshot.folder / shard).exists()]:
                raise _missing_file(snapshot, missing[0])
            return
    if unknown := [file for file in files if file in snapshot.unknown]:
        raise _missing_file(snapshot, unknown[0])


def _missing_file(snapshot: Snapshot, file: str) -> HubError:
    if snapshot.unreachable:
        return HubError.of(snapshot.unreachable, f"{file}: it is not in the cache, and the hub cannot be asked: ")
    return HubError(f"{file}: the index names it, and the hub does not have it")


def adapter_config_path(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / PADDLENLP_LORA_CONFIG, folder / PEFT_CONFIG)), None)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZERS)
