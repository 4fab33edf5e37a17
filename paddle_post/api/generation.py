"""`generate`, and a model that stays loaded between calls."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from paddle_post.api.keywords import as_flags
from paddle_post.api.prompts import Prompts, prompts_file
from paddle_post.cli import generate_command
from paddle_post.cli.model_flags import add_model_flags, from_flags
from paddle_post.common.errors import InputError
from paddle_post.common.log import show_messages
from paddle_post.common.memory import giving_memory_back
from paddle_post.evaluation.reply_file import Reply, replies_to
from paddle_post.inference.model import InferenceOptions, LanguageModel

ModelName = str | os.PathLike[str]


class _Resident(LanguageModel):
    def unload(self) -> None:
        """Its weights stay for as long as a `LoadedModel` holds it."""


class LoadedModel:
    """A model whose weights stay in memory until `unload`, or until the end of a `with` block."""

    def __init__(self, model: LanguageModel) -> None:
        self.name = model.name
        self._model: LanguageModel | None = model

    def generate(
        self, prompt: Prompts | None = None, *, prompts: Prompts | None = None, **keywords: Any
    ) -> list[Reply]:
        """The same as `paddle_post.generate` with this model."""
        return generate(self, prompt, prompts=prompts, **keywords)

    @giving_memory_back
    def unload(self) -> None:
        self._model = None

    def __enter__(self) -> "LoadedModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name}{'' if self._model else ', unloaded'}>"


@giving_memory_back
def load_model(model: ModelName, **keywords: Any) -> LoadedModel:
    """Loads a model, checkpoint or adapter. The keywords are the flags under "the model" in `generate --help`."""
    show_messages()
    args = as_flags(add_model_flags, "load_model", keywords | {"models": [model]})
    resident = _Resident(args.models[0], from_flags(InferenceOptions, args))
    resident.load()
    return LoadedModel(resident)


def generate(
    model: ModelName | LoadedModel | Sequence[ModelName | LoadedModel],
    prompt: Prompts | None = None,
    *,
    prompts: Prompts | None = None,
    **keywords: Any,
) -> list[Reply]:
    """Returns the replies, in order of prompt, then sample, then model. The keywords are the command's flags.

    Both `prompt` and `prompts` take texts, conversations or rows. As on the command line, a lone string is a user's
    message as `prompt`, and a file's name as `prompts`.
    """
    show_messages()
    models = list(model) if isinstance(model, list | tuple) else [model]
    loaded = {place: _usable(one, keywords) for place, one in enumerate(models) if isinstance(one, LoadedModel)}
    keywords["models"] = [one.name if isinstance(one, LoadedModel) else one for one in models]
    asked = [prompt] if isinstance(prompt, str) else prompts if prompt is None else prompt
    if asked is None or (prompt is not None and prompts is not None):
        raise InputError("generate takes either prompt or prompts. Give one of them.")

    def answer(**source: Any) -> list[Reply]:
        args = as_flags(generate_command.add_arguments, "generate", keywords | source)
        return replies_to(*generate_command.prepare(args, loaded), args.output)

    if len(loaded) < len(models):
        answer = giving_memory_back(answer)
    if isinstance(asked, list | tuple) and all(isinstance(one, str) for one in asked):
        return answer(prompt=asked) if asked else []
    with prompts_file(asked) as path:
        return answer(prompts=path)


def _usable(loaded: LoadedModel, keywords: dict[str, Any]) -> LanguageModel:
    if loaded._model is None:
        raise InputError(f"{loaded.name} has been unloaded. Load it again with load_model.")
    if late := [field.name for field in fields(InferenceOptions) if keywords.get(field.name) is not None]:
        raise InputError(f"{late[0]} cannot change {loaded.name}, which is loaded already. Give it to load_model.")
    return loaded._model
