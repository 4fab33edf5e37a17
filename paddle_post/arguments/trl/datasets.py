"""Translates `dataset_name`, and the three ways in which TRL, open-r1 and the handbook write a mixture."""

import os
from dataclasses import replace
from typing import Any

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.trl.recognition import DATA_KEYS
from paddle_post.arguments.values import CONVERTERS, shown

_Source = dict[str, Any]
_OUR_DATA_KEYS = ("train_dataset_path", "train_datasets", "dataset_name_or_path")
_OUR_DEV_KEYS = ("dev_dataset_path", "dev_datasets", "dev_fraction")
_FILE_LOADERS = ("json", "csv", "parquet", "arrow")


def translate_datasets(config: ForeignConfig) -> None:
    ours = [config.entries[key] for key in _OUR_DATA_KEYS if key in config.entries]
    theirs = [entry for key in DATA_KEYS if (entry := config.take(key)) and entry.value]
    # The latest layer wins. Within a layer a mixture wins over a name, as it does there.
    chosen = max(reversed([*theirs, *ours]), key=lambda entry: entry.layer, default=None)
    for entry in theirs:
        if chosen and entry is not chosen:
            _drop_overridden(config, entry, chosen)
    if chosen and chosen not in ours:
        for key in _OUR_DATA_KEYS:
            config.drop(key, f"{chosen.key} names the data")
        readers = {"dataset_name": _name, "datasets": _datasets, "dataset_mixture": _mixture, "dataset_mixer": _mixer}
        try:
            readers[chosen.key](config, chosen)
        except ValueError as error:
            config.faults.append(f"{chosen.source}: {chosen.key} {error}")
    for key in ("test_split_size", "dataset_splits", "dataset_configs"):
        config.drop(key, f"{chosen.key if chosen else 'train_dataset_path'} names the data, and does not read it")
    _splits_and_fields(config)


def _drop_overridden(config: ForeignConfig, entry: Entry, chosen: Entry) -> None:
    config.idle[entry.key] = reason = f"{chosen.key} names the data"
    for key in ("dataset_subset", "dataset_split", "dev_dataset_split"):
        if key in config.entries and config.entries[key].layer <= entry.layer < chosen.layer:
            config.drop(key, reason)


def _splits_and_fields(config: ForeignConfig) -> None:
    for key, default in (("dataset_subset", "default"), ("dataset_split", "train")):
        if config.value(key) == default:  # a lone file has neither
            del config.entries[key]
    for key in ("dataset_split", "dev_dataset_split"):
        if "[" in (config.value(key) or ""):
            config.refuse(config.entries[key], "Name a whole split, and take a part with max_rows or dev_fraction.")
    if config.task == "sft" and (field := config.take("dataset_text_field")) and field.value != "text":
        config.decide(field, "field_text", field.value)


def _wants_dev_set(config: ForeignConfig) -> bool:
    evaluates = config.value("do_eval") or config.value("eval_on_start")
    evaluates = evaluates or config.value("evaluation_strategy") in ("steps", "epoch")
    return bool(evaluates) and config.entries.keys().isdisjoint(_OUR_DEV_KEYS)


def _name(config: ForeignConfig, entry: Entry) -> None:
    config.entries["train_dataset_path"] = entry
    if _wants_dev_set(config):
        config.default("dev_dataset_split", "test")


def _datasets(config: ForeignConfig, entry: Entry) -> None:
    """TRL's mixture. A `fraction` is a share of the mix, and an epoch ends when the first source is used up."""
    sources = []
    for item in entry.value:
        _check_keys(item, "path", "name", "data_dir", "data_files", "split", "columns", "fraction")
        share, paths = _number(item, "fraction"), _paths(item)
        if share is not None and len(paths) > 1:
            raise ValueError("gives one fraction to several data_files. Name them with one glob.")
        weight = {} if share is None else {"weight": share}
        sources += [_source(path, item, item.get("name")) | weight for path in paths if share != 0]
    is_weighted = any("weight" in source for source in sources)
    _mix(config, entry, sources, "interleave_under" if is_weighted else "concat", config.take("test_split_size"))


def _paths(item: _Source) -> list[str]:
    path, folder, files = (item.get(key) or "" for key in ("path", "data_dir", "data_files"))
    if isinstance(files, dict):
        files = files.get(item.pop("split", None) or "train")
    if not isinstance(path, str) or not isinstance(folder, str) or not isinstance(files, str | list):
        raise ValueError("has a source whose path, data_dir or data_files is not a path. Give a text for each.")
    if (folder or files) and path not in _FILE_LOADERS and not os.path.isdir(path):
        raise ValueError(
            f"has data_dir or data_files within the hub's {path}. Download the files, and give their path."
        )
    within = os.path.join("" if path in _FILE_LOADERS else path, folder)
    if not files:
        return [within if folder else path]
    return [os.path.join(within, str(file)) for file in ([files] if isinstance(files, str) else files)]


def _mixture(config: ForeignConfig, entry: Entry) -> None:
    """open-r1's and the handbook's mixture. A `weight` is the share of its data set that is taken."""
    _check_keys(entry.value, "datasets", "seed", "test_split_size")
    if not isinstance(items := entry.value.get("datasets"), list) or not all(isinstance(one, dict) for one in items):
        raise ValueError("needs `datasets`, a list in which each has an `id`.")
    sources = []
    for item in items:
        _check_keys(item, "id", "config", "split", "columns", "weight")
        sources += _part(_source(item.get("id"), item, item.get("config")), _number(item, "weight"))
    if "seed" in entry.value:
        config.idle["dataset_mixture.seed"] = "every run takes the same rows, and seed sets their order"
    size = entry.value.get("test_split_size")
    _mix(config, entry, sources, "concat", None if size is None else replace(entry, value=size))


def _mixer(config: ForeignConfig, entry: Entry) -> None:
    """The handbook's earlier mixture: each name with the share that is taken of it, and splits that all have."""
    splits, subsets = config.take("dataset_splits"), config.take("dataset_configs")
    names = (splits and splits.value) or ["train", "test"]
    if subsets and subsets.value and len(subsets.value) != len(entry.value):
        raise ValueError(f"has {len(entry.value)} data sets, and dataset_configs {len(subsets.value)}. Give one each.")
    if others := [split for split in names if "train" not in split and "test" not in split]:
        raise ValueError(f"cannot tell whether the split {others[0]} is to train on. Its name needs train or test.")
    sources, dev_sources = [], []
    for place, path in enumerate(entry.value):
        for split in names:
            source = _source(path, {"split": split}, subsets.value[place] if subsets and subsets.value else None)
            if "train" in split:
                sources += _part(source, _number(entry.value, path))
            else:
                dev_sources.append(source)
    if dev_sources and _wants_dev_set(config):
        config.entries["dev_datasets"] = replace(entry, value=dev_sources)
    _mix(config, entry, sources, "concat", None)


def _mix(config: ForeignConfig, entry: Entry, sources: list[_Source], strategy: str, held_out: Entry | None) -> None:
    if not sources:
        raise ValueError("has no data set with a share above 0. Give one.")
    config.entries["train_datasets"] = replace(entry, value=sources)
    config.entries.setdefault("mix_strategy", replace(entry, value=strategy))
    if config.value("dev_dataset_split") == "test":  # there, the name of the part that test_split_size holds out
        del config.entries["dev_dataset_split"]
    if held_out and config.entries.keys().isdisjoint(_OUR_DEV_KEYS):
        config.entries["dev_fraction"] = held_out
    elif held_out:
        config.idle["test_split_size"] = "another setting gives the dev set"
    if _wants_dev_set(config):
        raise ValueError("has no part to evaluate on. Give it a test_split_size, or turn evaluation off.")


def _source(path: Any, item: _Source, subset: Any) -> _Source:
    split = item.get("split")
    if "[" in str(split):
        raise ValueError(f"has the slice {shown(split)}, which is not supported yet. Name a whole split.")
    options = {
        "subset": None if subset == "default" else subset,
        "split": None if split == "train" else split,
        "kept_fields": item.get("columns"),
    }
    return {"path": path or ""} | {key: value for key, value in options.items() if value}


def _part(source: _Source, share: float | None) -> list[_Source]:
    if share is None or share == 1:
        return [source]
    if not 0 <= share < 1:
        raise ValueError(f"takes {share:g} of {source['path']}. Give a share from 0 to 1.")
    return [source | {"max_rows": share}] if share else []


def _number(item: _Source, key: str) -> float | None:
    try:
        return None if item.get(key) is None else float(CONVERTERS[float](item[key]))
    except (ValueError, OverflowError):
        raise ValueError(f"has {shown(item[key])} for {key}. Give a number.") from None


def _check_keys(item: _Source, *known: str) -> None:
    if unknown := [key for key in item if key not in known]:
        raise ValueError(f"has the unknown key {unknown[0]!r}. It takes {', '.join(known)}.")
