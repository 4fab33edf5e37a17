"""`merge_lora`. It never imports Paddle."""

import os
from pathlib import Path
from typing import Any

from paddle_post.api.keywords import as_flags
from paddle_post.cli import merge_lora_command
from paddle_post.common.log import show_messages
from paddle_post.common.memory import giving_memory_back


@giving_memory_back
def merge_lora(adapter: str | os.PathLike[str], destination: str | os.PathLike[str], **keywords: Any) -> Path:
    """Writes an adapter and its base as one plain model, and returns its folder. The keywords are the command's."""
    show_messages()
    given = keywords | {"adapter": adapter, "destination": destination}
    merge_lora_command.run(args := as_flags(merge_lora_command.add_arguments, "merge_lora", given))
    return args.destination
