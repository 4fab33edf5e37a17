"""From a folder or a Hugging Face name to a local folder."""

from collections.abc import Sequence
from pathlib import Path

from paddle_post.common import paddlenlp_hub
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.common.log import logger
from paddle_post.common.snapshots import HubError, Snapshot, open_snapshot, shards_in

PEFT_CONFIG, PADDLENLP_LORA_CONFIG = "adapter_config.json", "lora_config.json"
CONFIGS = ("config.json", PEFT_CONFIG, PADDLENLP_LORA_CONFIG)
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model")
NAMED_TEMPLATES = "additional_chat_templates"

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

_snapshots: dict[str, Snapshot] = {}


def model_folder(name: str, key: str, one_of: Sequence[str] = (), also: Sequence[str] = ()) -> Path:
    """The folder that the setting `key` names.

    A hub model's holds its small files, those of `also` that it has, and the first of `one_of` that it has, with the
    shards if that is an index.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{key}: {name} is a file. Give the folder that holds it.")
    if paddlenlp_hub.is_asked_for(name):
        return paddlenlp_hub.download(name, key, (*SMALL_FILES, *also), one_of)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: there is no folder {name}. Paths are relative to {Path.cwd()}.")

    try:
        snapshot = _snapshots.get(name) or open_snapshot(name, "main", (*CONFIGS, *TOKENIZERS))
    except HubError as error:
        if folder := paddlenlp_hub.fallback(name, key, (*SMALL_FILES, *also), one_of):
            return folder
        raise InputError(
            f"{key}: {name!r} is not a folder, and Hugging Face did not give a model of that name ({error}). "
            "Check the spelling and the network; a gated or private model needs `hf auth login`."
        ) from None
    try:
        if name not in _snapshots:
            _fetch_small_files(snapshot)
            _snapshots[name] = snapshot
        snapshot.fetch(also)
        _fetch_first(snapshot, one_of)
    except HubError as error:
        raise InputError(
            f"{key}: the download of {name} failed ({error}). Check the network and the disk, and run the command "
            "again: what has arrived is kept."
        ) from None
    return snapshot.folder


def _fetch_small_files(snapshot: Snapshot) -> None:
    snapshot.fetch(SMALL_FILES)
    if (snapshot.folder / "chat_template.jinja").exists():  # we render with no other, but saved models keep them
        snapshot.fetch([file for file in snapshot.listing(NAMED_TEMPLATES) if file.endswith(".jinja")])
    if snapshot.unreachable:
        where = (snapshot.repository, snapshot.commit, snapshot.unreachable)
        logger.info("%s comes from the cache, at commit %s, as Hugging Face did not give it (%s).", *where)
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
            if lacking := [shard for shard in shards if not (snapshot.folder / shard).exists()]:
                raise HubError(f"{lacking[0]}: {_why_lacking(snapshot)}")
            return
    if unknown := [file for file in files if file in snapshot.unknown]:
        raise HubError(f"{unknown[0]}: {_why_lacking(snapshot)}")


def _why_lacking(snapshot: Snapshot) -> str:
    if snapshot.unreachable:
        return f"it is not in the cache, and the hub cannot be asked: {snapshot.unreachable}"
    return "the index names it, and the hub does not have it"


def adapter_config_path(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / PADDLENLP_LORA_CONFIG, folder / PEFT_CONFIG)), None)


def adapter_base(folder: Path) -> tuple[str, str]:
    """The name of an adapter's base model, and what to call it in a message."""
    path = adapter_config_path(folder) or folder / PEFT_CONFIG
    config = read_json_object(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision") or "main"
    remedy = "Set base_model_name_or_path there to the base's folder; to train, give the adapter as lora_path instead."
    if not isinstance(name, str) or not name:
        raise InputError(f"{path} does not name its base model. {remedy}")
    if revision != "main" and not Path(name).expanduser().is_dir():
        raise InputError(f"{path} needs revision {revision!r} of {name}. Download that. {remedy}")
    return name, f"base_model_name_or_path in {path}"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZERS)


def tokenizer_folder(name: str, key: str, lora_path: str | None = None) -> Path:
    """An adapter's own tokenizer where it has one, since it may have other tokens or a template; else the base's."""
    if lora_path and has_tokenizer(adapter := model_folder(lora_path, "lora_path")):
        return adapter
    folder = model_folder(name, key)
    if adapter_config_path(folder) and not has_tokenizer(folder):
        name, key = adapter_base(folder)
    return model_folder(name, key, TOKENIZERS)
