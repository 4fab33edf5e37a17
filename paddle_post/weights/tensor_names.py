"""A tensor has up to three names: the spec's, the one in transformers' modules, which peft uses, and the files'."""

from collections.abc import Iterable

from paddle_post.models.block_specs import SCORE
from paddle_post.models.families.multimodal import BEFORE_MODEL, INSIDE_MODEL
from paddle_post.models.spec import ModelSpec

_ROOT = "model."
# By model_type, the starts of our names that transformers spells differently, and then those that the files do.
_IN_MODULES = {"nemotron_h": {"model.embed_tokens.": "model.embeddings."}}
_IN_FILES = {"nemotron_h": {_ROOT: "backbone."}}


def module_name(name: str, spec: ModelSpec) -> str:
    return _renamed(_in_text_model(name, spec), [(_ROOT, INSIDE_MODEL)] if spec.prefix else [])


def file_name(name: str, spec: ModelSpec) -> str:
    if spec.prefix == BEFORE_MODEL:
        return name if name == SCORE else BEFORE_MODEL + _in_text_model(name, spec)
    return _renamed(module_name(name, spec), _IN_FILES.get(spec.model_type, {}).items())


def spec_name(stored: str, spec: ModelSpec) -> str:
    """Takes a name of either other kind. transformers keeps a tower's prefix when it saves that tower alone."""
    name = _renamed(stored, [(INSIDE_MODEL, _ROOT), (BEFORE_MODEL, "")])
    for table in (_IN_FILES, _IN_MODULES):
        name = _renamed(name, [(theirs, ours) for ours, theirs in table.get(spec.model_type, {}).items()])
    return name


def _in_text_model(name: str, spec: ModelSpec) -> str:
    return _renamed(name, _IN_MODULES.get(spec.model_type, {}).items())


def _renamed(name: str, starts: Iterable[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in starts if name.startswith(old)), name)
