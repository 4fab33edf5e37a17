"""Finding a few of the harness's tasks, against its own index of them all."""

import fnmatch

import pytest
from lm_eval.tasks import TaskManager

from paddle_post.evaluation import harness_index, tasks


def test_a_group_is_found_with_its_members_by_parsing_few_files(monkeypatch):
    parsed, load = [], harness_index.load_yaml
    monkeypatch.setattr(harness_index, "load_yaml", lambda path, **keys: parsed.append(path) or load(path, **keys))
    manager, names = tasks.find_tasks(["mmlu", "arc_e*", "post_training"], [])
    index = manager.task_index
    assert {"mmlu", "arc_easy", "post_training"} <= set(names)
    assert len({name for name in index if name.startswith("mmlu_") and "dataset_name" in (index[name].cfg or {})}) == 57
    assert index["leaderboard_gpqa_diamond"].cfg["dataset_name"] == "gpqa_diamond"
    assert 57 < len(parsed) < 500


@pytest.mark.thorough
def test_every_name_is_found_in_all_the_files_that_define_it():
    whole, ours = TaskManager().task_index, harness_index.HarnessIndex()
    for name, entry in whole.items():
        members = [entry] if entry.yaml_path else [whole[member] for member in entry.tags]
        assert {str(member.yaml_path) for member in members if member.yaml_path} <= ours._files[name], name
    for pattern in ("xnli", "belebele", "gsm8k*", "hellaswag"):  # the first two have members in other folders
        assert ours.entries([pattern]) == {name: whole[name] for name in fnmatch.filter(whole, pattern)}
