"""The objectives through the trainer, where no peer does the same."""

import json
import math
from itertools import combinations

import numpy as np
import pytest

from paddle_post.arguments.loss_types import LOSS_TYPES
from paddle_post.cli import main
from paddle_post.objectives import register_loss
from paddle_post.objectives.pairs import REGISTERED
from tests.shared_data import ROOT
from tests.tiny import WORDS, assert_close_weights, metrics, read_lines, weights, write_rows

LISTS = [
    {
        "prompt": f"Pick {i}.",
        "responses": [" ".join(WORDS[j : j + 1 + (i + j) % 3]) for j in range(4)],
        "scores": scores,
    }
    for i, scores in enumerate([[3, 2, 1, 0], [1, 1, 0, 2], [0, 5, 5, 0]] * 2)
]


def same_steps(first, second, start):
    for key in ("loss", "grad_norm"):
        assert metrics(first, key) == pytest.approx(metrics(second, key), rel=1e-4)
    assert_close_weights(weights(first), weights(second), weights(start))


@pytest.mark.parametrize(
    "options",
    [
        {"list_loss": "plackett_luce", "sft_loss_ratio": 0.5},
        {"loss_type": "aot_unpaired,kto_pair,orpo", "ld_alpha": 0.5},
    ],
    ids=str,
)
def test_lists_train_alike_in_one_pack_and_in_many(tiny, tmp_path, options):
    data = {"train_dataset_path": write_rows(tmp_path / "lists.jsonl", LISTS), "global_batch_size": 4}
    one, many = (tiny.train(tmp_path / f"{size}", max_seq_len=size, **data, **options) for size in (1000, 90))
    assert list(metrics(many, "examples").values()) == [4, 2] * 2
    same_steps(many, one, tiny.model())


def test_a_registered_loss_trains_like_its_built_in_twin(tiny, tmp_path, request):
    register_loss("twin", lambda pairs: (1 - pairs.margins).clip(min=0), couples=True)
    request.addfinalizer(lambda: (REGISTERED.pop("twin"), LOSS_TYPES.pop("twin")))
    twin, hinge = (tiny.train(tmp_path / name, loss_type=name, max_steps=2) for name in ("twin", "hinge"))
    same_steps(twin, hinge, tiny.model())


@pytest.mark.parametrize(
    ("options", "scored"), [({}, True), ({"loss_type": "simpo"}, False), ({"reference_free": True}, False)], ids=str
)
def test_a_reference_is_scored_only_where_the_loss_needs_one(tiny, tmp_path, options, scored):
    output = tiny.train(tmp_path / "out", max_steps=2, cache_dir=tmp_path / "cache", **options)
    assert (tmp_path / "cache" / "reference").exists() == scored
    assert (metrics(output)[1] == pytest.approx(math.log(2))) == scored


def test_kto_shuffles_a_file_that_is_sorted_by_label(tiny, tmp_path):
    rows = [{"prompt": f"{i}?", "completion": WORDS[i % 10], "label": i < 8} for i in range(16)]
    data = {"train_dataset_path": write_rows(tmp_path / "sorted.jsonl", rows), "num_train_epochs": 1}
    shuffled, in_order = (
        tiny.train(tmp_path / "a", "kto", **data),
        tiny.train(tmp_path / "b", "kto", shuffle=False, **data),
    )
    assert [list(metrics(shuffled, f"rewards/{side}")) for side in ("chosen", "rejected")] == [[1, 2], [1, 2]]
    assert [list(metrics(in_order, f"rewards/{side}")) for side in ("chosen", "rejected")] == [[1], [2]]
    assert metrics(shuffled)[1] == pytest.approx(0.5)


@pytest.fixture(scope="module")
def reward_model(tiny, tmp_path_factory):
    """Trained on two sources, in each of which `yes` beats `no`."""
    folder = tmp_path_factory.mktemp("rm")
    pairs = [{"prompt": word, "chosen": "yes", "rejected": "no"} for word in WORDS]
    lists = [{"prompt": f"{word}?", "responses": ["no", "yes", "tea"], "scores": [0, 2, 1]} for word in WORDS]
    sources = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in (("pairs", pairs), ("lists", lists))}
    data = {"train_dataset_path": None, "train_datasets": sources, "dev_fraction": 0.4, "do_eval": True}
    return tiny.train(folder / "out", "rm", max_steps=12, global_batch_size=4, learning_rate=5e-3, **data)


@pytest.mark.parametrize("task", ["rm", "kto"])
def test_the_debug_sections_run(tiny, tmp_path, monkeypatch, task):
    monkeypatch.chdir(ROOT)
    places = {"model_name_or_path": tiny.model(), "output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache"}
    flags = [f"--{key}={value}" for key, value in places.items()]
    assert main([task, "--configs", f"defaults_{task}", f"debug_{task}", *flags]) == 0
    assert list(metrics(tmp_path / "out")) == [1, 2]
    assert ("score.weight" in weights(tmp_path / "out")) == (task == "rm")


def test_a_mixture_has_metrics_for_each_source(reward_model):
    last = read_lines(reward_model / "metrics.jsonl")[-1]
    examples = json.loads((reward_model / "dev_scores.json").read_text())["sets"][""]["examples"]
    for suffix, sources in {"": (0, 1), "/pairs": (0,), "/lists": (1,)}.items():
        lists = [example["rewards"] for example in examples if example["source"] in sources]
        wins = [[better > worse for better, worse in combinations(rewards, 2)] for rewards in lists]
        assert last[f"eval_accuracy{suffix}"] == pytest.approx(np.concatenate(wins).mean())
        assert last[f"eval_kendall_tau{suffix}"] == pytest.approx(np.mean([2 * np.mean(one) - 1 for one in wins]))
        assert last[f"eval_accuracy{suffix}"] > 0.8
    assert len(metrics(reward_model, "accuracy/lists")) == 12


def test_best_of_n_scores_every_distinct_candidate_whatever_the_training_cap(tiny, reward_model, tmp_path):
    path = write_rows(tmp_path / "candidates.jsonl", [{"prompt": "sun?", "responses": ["tea", "no", "tea", "yes"]}])
    data = {"train_dataset_path": path, "dataset_format": "ranked", "max_replies": 2, "list_loss": "best_worst"}
    config = tiny.config(tmp_path / "unused", model_name_or_path=reward_model, **data)
    assert main(["score", "rm", str(config), "--output", str(tmp_path / "rewards.jsonl")]) == 0
    (line,) = read_lines(tmp_path / "rewards.jsonl")
    assert line["replies"] == ["tea", "no", "yes"]
    assert np.argsort(line["rewards"]).tolist() == [1, 0, 2]
