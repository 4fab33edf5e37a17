"""`compare`."""

import json
import os
from collections.abc import Sequence
from typing import Any

from paddle_post.api.generation import LoadedModel, ModelName
from paddle_post.api.keywords import as_flags
from paddle_post.api.prompts import Prompts, prompts_file
from paddle_post.cli import compare_command
from paddle_post.common.errors import InputError
from paddle_post.common.log import show_messages
from paddle_post.common.memory import giving_memory_back
from paddle_post.report.comparison import comparison_text


class _Results(dict[str, Any]):
    """Prints as the command's table, and not as all the replies that it holds."""

    def __repr__(self) -> str:
        return comparison_text(self)


@giving_memory_back
def compare(*models: ModelName | Sequence[ModelName], prompts: Prompts, **keywords: Any) -> dict[str, Any]:
    """Returns the content of the command's JSON file, which is written only if `output` is given.

    `prompts` is a file, a run's folder, or texts, conversations or rows. The keywords are the command's flags.
    """
    show_messages()
    if not models and "models" in keywords:
        models = (keywords.pop("models"),)
    names = [name for one in models for name in (one if isinstance(one, list | tuple) else [one])]
    if any(isinstance(name, LoadedModel) for name in names):
        # Cached replies are keyed by a model's files, which may have changed since it was loaded.
        raise InputError("compare loads each model from its files, one at a time. Give a loaded model's name instead.")
    with prompts_file(prompts) as path:
        given = keywords | {"models": names, "prompts": os.fspath(path)}
        results = compare_command.comparison(as_flags(compare_command.add_arguments, "compare", given))
    return _Results(json.loads(json.dumps(results)))  # without NumPy's types
