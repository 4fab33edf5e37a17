"""Every name, default, key and flag of the release still stands. There may be more.

The keys of files are checked by the tests that write those files.
"""

import json
import re
from pathlib import Path

import pytest

import paddle_post
from paddle_post.cli import main
from tests.released import surface
from tests.released.jobs import JOBS, TASKS, evaluate

RELEASED = surface.released()


def test_python_names_signatures_fields_and_defaults():
    assert surface.lost(surface.python_facts(), RELEASED["python"]) == []


def test_commands_and_their_flags():
    assert surface.lost(surface.command_facts(), RELEASED["commands"]) == []


def inspect(task, values):
    Path("more.json").write_text(json.dumps(values))
    return main(["inspect", task, str(JOBS[task].config), "more.json"])


@pytest.mark.parametrize("task", TASKS)
def test_a_config_may_hold_every_key_and_every_alias(stored, restore, task):
    values = surface.read_json(stored / JOBS[task].finished / "args.json")
    assert inspect(task, values | RELEASED["idle keys"][task]) == 0
    assert inspect(task, {alias: values[key] for alias, key in RELEASED["aliases"][task].items()}) == 0


@pytest.mark.parametrize("task", TASKS)
def test_an_alias_still_means_its_key(restore, capsys, task):
    """The refusal of its value names both."""
    aliases = RELEASED["aliases"][task]
    assert inspect(task, {alias: [[[]]] for alias in aliases}) == 2
    lines = [set(re.findall(r"\w+", line)) for line in capsys.readouterr().err.splitlines()]
    assert [alias for alias, key in aliases.items() if not any({alias, key} <= words for words in lines)] == []


def test_the_names_of_losses():
    for name in RELEASED["losses"]:
        smoothing = 0.1 if name == "exo_pair" else 0.0  # which is infinite without any
        JOBS["dpo"].trainer({"dpo_loss_type": name, "dpo_label_smoothing": smoothing})
    with pytest.raises(paddle_post.InputError, match="dpo_loss_type"):
        JOBS["dpo"].trainer({"dpo_loss_type": "no_such_loss"})


def test_the_names_of_formats():
    for name in RELEASED["formats"]:
        with pytest.raises(paddle_post.InputError, match="built-in"):
            paddle_post.register_format(name, dict)


def test_the_back_ends_options(stored, restore):
    restore("cache/evaluation")
    answers = evaluate("qwen3", cache_dir="cache", **RELEASED["PaddlePostLM options"])
    assert answers == surface.read_json(stored / "outputs/answers.json")["qwen3"]
