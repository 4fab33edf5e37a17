"""Finds and loads lm-eval tasks: those of the harness, the suites that we ship, and the user's files."""

import difflib
import fnmatch
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from paddle_post.common.config_limits import LimitedLoader, read_limited
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.runtime import expect_users_code
from paddle_post.evaluation.harness_index import HarnessIndex, Index

_SUITES = Path(__file__).parent / "suites"


def load_tasks(specs: Sequence[str], folders: Sequence[Path], allows_code: bool) -> dict[str, Any]:
    """Returns the tasks as `TaskManager.load` does. A spec is a name, a pattern of names, or a YAML file."""
    if folders or any(map(_is_file_name, specs)):
        expect_users_code()
    manager, names = find_tasks(specs, folders)
    # Check before loading, because such a task can run code as soon as its module is imported.
    configs = [config for name in names for config in _configs(name, manager.task_index)]
    _refuse_code(
        [config.get("task", config.get("group")) for config in configs if config.get("unsafe_code")], allows_code
    )
    if allows_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the code_eval metric has a separate switch

    built: list[Any] = []
    for name in names:
        try:
            loaded = manager.load([name])
        except Exception as error:  # a task is a program that downloads its data, and can raise anything
            raise InputError(
                f"--tasks: {name} does not load: {describe(error)}. Check its file, and that its data can be reached. "
                "Ask for access to a gated data set on its page, and use that account in `hf auth login`."
            ) from None
        built += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
    try:
        loaded = manager.load(built)
    except ValueError as error:
        raise InputError(f"--tasks: {error}. Name it once.") from None
    _refuse_code([name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)], allows_code)
    if media := [name for name, task in loaded["tasks"].items() if getattr(task, "MULTIMODAL", False)]:
        raise InputError(
            f"--tasks: {', '.join(media)} needs images or audio, and these models read text. Leave it out."
        )
    return loaded


def find_tasks(specs: Sequence[str], folders: Sequence[Path]) -> tuple[TaskManager, list[str]]:
    """Returns a manager that knows every task in `specs`, and their names. It reads no data."""
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"--include_path: there is no folder {folder}. Paths are relative to {Path.cwd()}.")
    manager = TaskManager(include_path=[_SUITES, *folders], include_defaults=False)
    index = manager.task_index
    patterns = [_add_file(Path(spec).expanduser(), index) if _is_file_name(spec) else spec for spec in specs]
    if any(_missing(pattern, index) for pattern in patterns):
        _add_from_harness(patterns, index)
    if any(_missing(name, index) for pattern in patterns for name in _matches(pattern, index)):
        logger.info("Reading the harness's list of tasks.")  # for the names that are near
        index.update(TaskManager().task_index | index)

    names = []
    for pattern in patterns:
        matches = _matches(pattern, index)
        for unknown in (name for match in matches for name in _missing(match, index)):
            near = difflib.get_close_matches(unknown, index, 3)
            hint = f"Did you mean {' or '.join(near)}?" if near else "`lm-eval ls tasks` lists the harness's."
            raise InputError(f"--tasks: there is no task {unknown!r}. {hint} For a custom task, give its YAML file.")
        names += matches
    return manager, list(dict.fromkeys(names))


def _matches(pattern: str, index: Index) -> list[str]:
    return [pattern] if pattern in index else sorted(fnmatch.filter(index, pattern)) or [pattern]


def _add_from_harness(patterns: Sequence[str], index: Index) -> None:
    """Adds the harness's tasks that the patterns match, and their members, unless `index` has those names."""
    harness, wanted, asked = HarnessIndex(), set(patterns), set[str]()
    while wanted:
        index.update(harness.entries(wanted) | index)
        asked |= wanted
        names = (name for pattern in patterns for name in _matches(pattern, index))
        configs = (config for name in names for config in _configs(name, index))
        wanted = {str(one.get("missing") or one.get("group") or one.get("task")) for one in configs} - asked


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"


def _is_file_name(spec: str) -> bool:
    return spec.endswith((".yaml", ".yml"))


def _add_file(path: Path, index: Index) -> str:
    """Adds a task file to `index` and returns its task's or group's name. A group may use the files beside it."""
    in_folder: Index = {}
    try:
        yaml.compose(read_limited(path), LimitedLoader)  # the harness sets no limits
        config = load_yaml(path, resolve_func=False)
        if "group" in config:
            for other in sorted(set(path.parent.glob("*.yaml")) - {path}):
                with suppress(Exception):  # most YAML files are no task
                    TaskIndex.process_cfg(load_yaml(other, resolve_func=False), other, in_folder)
        name = config.get("group") or config.get("task")
        in_folder.pop(name, None)
        TaskIndex.process_cfg(config, path, in_folder)
    except Exception as error:  # of the file system, YAML or the harness
        raise InputError(
            f"--tasks: {path} is no task file: {describe(error)}. It needs a `task` or a `group`."
        ) from None
    if name in index and index[name].yaml_path and index[name].yaml_path.resolve() != path.resolve():
        raise InputError(f"--tasks: {path} and {index[name].yaml_path} are both named {name}. Rename one.")
    index.update(in_folder)
    return name


def _configs(spec: str | dict[str, Any], index: Index, within: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """The configs of a task, or of a group and all its members. An unknown name yields `{"missing": name}`."""
    given = spec if isinstance(spec, dict) else {}
    name = str(given.get("group") or given.get("task") if given else spec)
    if name in within:
        raise InputError(f"--tasks: the group {name} contains itself. Remove it from its list of tasks.")
    entry = index.get(name)
    is_inline = given.keys() & {"include", "dataset_path", "custom_dataset"} or isinstance(given.get("task"), list)
    if entry is None and not is_inline:
        yield {"missing": name}
        return
    yield (config := ((entry.cfg or {}) if entry else {}) | given)
    members = entry.tags if entry and entry.kind is Kind.TAG else config.get("task")
    for member in members if isinstance(members, list | set) else ():
        yield from _configs(member, index, (*within, name))


def _missing(name: str, index: Index) -> list[str]:
    return [config["missing"] for config in _configs(name, index) if "missing" in config]


def _refuse_code(names: Sequence[Any], allows_code: bool) -> None:
    if names and not allows_code:
        raise InputError(
            f"{', '.join(map(str, names))} runs the code that the model writes, with your rights and no sandbox. "
            "Add --confirm_run_unsafe_code, best in a container; or leave it out, as post_training_no_code does."
        )
