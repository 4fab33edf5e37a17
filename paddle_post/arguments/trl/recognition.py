"""Tells a config that was written for TRL from one of ours."""

from collections.abc import Collection, Sequence

from paddle_post.arguments.command_line import COMMAND_LINE
from paddle_post.arguments.config_files import Layer
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddlenlp_keys import ALIASES, known_keys
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.trl.keys import OLDER_NAMES, REPLACEMENTS, SHARED, SPELLINGS, TRL_KEYS, TRL_TASKS

DATA_KEYS = ("dataset_name", "datasets", "dataset_mixture", "dataset_mixer")
_NULL_IS_A_CHOICE = ("max_length", "max_seq_length", "max_completion_length", "max_grad_norm")


def is_trl_config(layers: Sequence[Layer], task: str) -> bool:
    """Whether the config names its data as TRL does, or has more keys that only TRL has than keys that TRL lacks.

    Only keys that a config of ours may not have count for TRL, so no valid config of ours is taken for TRL's. The
    files decide, so that a flag cannot bring in TRL's defaults. The flags decide where the files give no sign.
    """
    if task not in TRL_TASKS:
        return False
    known = set(known_keys(task))
    entries = [entry for layer in layers for entry in layer]
    for deciding in ([entry for entry in entries if entry.source != COMMAND_LINE], entries):
        keys = {entry.key for entry in deciding}
        theirs, ours = (keys & TRL_KEYS.keys()) - known, (keys & known) - SHARED
        if theirs or ours:
            return not theirs.isdisjoint(DATA_KEYS) or len(theirs) > len(ours)
    return False


def aliases(task: str) -> dict[str, str]:
    """Each other spelling of a key, with the name under which it is translated."""
    spellings = ALIASES[task] | OLDER_NAMES | {name: ours for name, ours in SPELLINGS.items() if ours in KEYS[task]}
    if not TASKS[task].samples_replies:
        del spellings["max_length"]  # there it limits a prompt with one reply, and not with all of them
    return spellings


def without_nulls(layers: Sequence[Layer]) -> list[Layer]:
    """In TRL's files, null leaves a key at its default."""
    unset: Collection[str] = (SHARED | TRL_KEYS.keys()).difference(_NULL_IS_A_CHOICE)
    return [
        [entry for entry in layer if entry.value is not None or entry.key not in unset]
        if any(entry.key in TRL_KEYS and entry.key not in SHARED for entry in layer)
        else layer
        for layer in layers
    ]


def advice(key: str, task: str) -> str:
    """Advice on a key of TRL's in a config that is not."""
    ours = REPLACEMENTS.get(OLDER_NAMES.get(key, key))
    if ours in KEYS[task]:
        return f"The nearest known key is {ours}."
    return "It is a key of TRL, and this config is not read as one of TRL's. Remove it."
