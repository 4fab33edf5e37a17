"""From a folder or a Hugging Face name to a local folder."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from paddle_post.common.errors import InputError

# Everything but the weights: the config, the tokenizer and the chat template.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


def model_folder(name: str, key: str, files: Sequence[str] = SMALL_FILES) -> Path:
    """The folder that the setting `key` names. For a hub name, `files` are downloaded first."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{key}: {name} is a file. Give the folder that holds it.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: there is no folder {name}. Paths are relative to {Path.cwd()}.")

    try:
        return _download(name, tuple(files))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{key}: {name!r} is not a folder, and Hugging Face did not give a model of that name ({cause}). "
            "Check the spelling and the network; a gated or private model needs `hf auth login`."
        ) from None


@cache
def _download(name: str, files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders don't need it
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    silence = not are_progress_bars_disabled() and (files == SMALL_FILES or not sys.stderr.isatty())
    if silence:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    finally:
        if silence:
            enable_progress_bars()
