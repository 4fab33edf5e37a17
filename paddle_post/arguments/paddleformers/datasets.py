"""Translates the data set lists of PaddleFormers and ERNIEKit, and how they are mixed."""

from dataclasses import replace
from typing import Any

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.paddleformers.config import ERNIEKIT
from paddle_post.arguments.values import CONVERTERS

# Each of these covers several of our formats, which are told apart row by row.
_TYPES = ("erniekit", "messages", "chatml", "alpaca")
_ENDLESS = 6_000_000  # their default num_samples_each_epoch, which stands for "as many as max_steps takes"


def translate_datasets(config: ForeignConfig) -> None:
    train = _listed(config, "train", "train_dataset_path")
    _choose_strategy(config, len(train))
    weighs = config.value("mix_strategy") != "concat"
    if not weighs and len(train) > 1 and any(weight for _, weight in train):
        config.idle["train_dataset_prob"] = "mix_strategy concat takes every example once"
    _set_sources(config, "train", train, weighs)

    dev = _listed(config, "eval", "dev_dataset_path")
    if len(dev) > 1 and any(weight for _, weight in dev):
        config.idle["eval_dataset_prob"] = "each dev set is evaluated whole"
    _set_sources(config, "dev", dev, weighs=False)


def _listed(config: ForeignConfig, prefix: str, path_key: str) -> list[tuple[str, float | None]]:
    """Each path with its weight. As in their programs, a weight of 0 leaves a data set out."""
    types, weights = config.take(f"{prefix}_dataset_type"), config.take(f"{prefix}_dataset_prob")
    if types and not {name.lower() for name in types.value or ()} <= set(_TYPES):
        config.refuse(types, f"Use {', '.join(_TYPES)}, or remove it and the layout is found from the rows.")
    given = config.entries.get(path_key)
    paths = _paths(given) if given else []
    if not given or not paths:
        return []
    if any(path.rpartition("#")[2].isdecimal() and "#" in path for path in paths):
        config.refuse(given, "Remove the # and its count; max_rows takes a random sample of each data set.")
    for listing in (types, weights):
        if listing and len(listing.value or ()) != len(paths):
            config.faults.append(
                f"{listing.source}: {listing.key} lists {len(listing.value or ())} and {given.key} {len(paths)}. "
                "Give each an entry for every data set."
            )
            return []
    if weights is None:
        return [(path, None) for path in paths]
    if min(weights.value) < 0 or not any(weights.value):
        config.faults.append(f"{weights.source}: {weights.key} must be numbers of at least 0, not all 0.")
        return []
    return [(path, weight) for path, weight in zip(paths, weights.value, strict=True) if weight]


def _paths(entry: Entry) -> list[str]:
    text = entry.value.strip(", ") if isinstance(entry.value, str) else entry.value
    try:
        return list(CONVERTERS[list[str]](text))
    except (ValueError, RecursionError):  # it is validated later, as a single path
        return []


def _set_sources(config: ForeignConfig, split: str, listed: list[tuple[str, float | None]], weighs: bool) -> None:
    key = f"{split}_dataset_path"
    if len(listed) == 1:
        config.entries[key] = replace(config.entries[key], value=listed[0][0])
    elif listed and not config.value(f"{split}_datasets"):  # if both keys name the data, validation refuses them
        sources: list[dict[str, Any]] = [
            {"path": path, "weight": weight} if weight and weighs else {"path": path} for path, weight in listed
        ]
        config.entries[f"{split}_datasets"] = replace(config.entries.pop(key), value=sources)


def _choose_strategy(config: ForeignConfig, count: int) -> None:
    counts_epochs = config.value("max_steps") < 0 and config.value("do_train")
    is_endless = config.value("num_samples_each_epoch") in (None, _ENDLESS)
    # ERNIEKit always draws at random, but takes an epoch of one data set to be one pass over it.
    draws = config.program is ERNIEKIT and not (counts_epochs and count <= 1)
    if not config.value("train_datasets"):
        config.default("mix_strategy", "random" if draws else "concat")
    if config.value("mix_strategy") == "random" and is_endless:
        config.default("num_samples_each_epoch", _ENDLESS)
        if counts_epochs:
            config.faults.append(
                f"{config.entries['mix_strategy'].source}: mix_strategy random would make an epoch of {_ENDLESS:,} "
                "examples. Set max_steps, or a smaller num_samples_each_epoch."
            )
