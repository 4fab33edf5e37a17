"""Every layout, through the real launcher, against one process."""

import shutil
from functools import cache

import numpy as np
import pytest

from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.models.config import ModelConfig
from paddle_post.parallel.layout import choose_layout
from tests.launching import isolated, launch, launcher, rank_logs, started
from tests.shared_data import ROOT
from tests.tiny import assert_same_run, read_lines, script, weights

TP2, PP2, SP = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}, {"sequence_parallel": True}
LAYOUTS = {
    "dp3": (3, {}),
    "tp2": (2, TP2),
    "pp2": (2, PP2),
    "stage1": (2, {"sharding": "stage1"}),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (3, {"sharding": "stage3", "recompute": True}),
    "tp2-stage2": (4, TP2 | {"sharding": "stage2"}),
    "tp2-pp2-sp-recompute": (4, TP2 | PP2 | SP | {"recompute": True}),
    "pp4-virtual2": (4, {"pipeline_parallel_degree": 4, "virtual_pp_degree": 2}),
    "tp2-pp2-sharding2-sp": (8, TP2 | PP2 | SP | {"sharding": "stage1"}),
}


def model_of(tiny, **changes):
    return tiny.model(num_hidden_layers=9, **changes)  # odd, for the pipelines


def settings(tiny, **changes):
    """Packs are small enough for several a step. 9 examples a step leave 1 for an epoch's last, and ranks idle."""
    run = {"model_name_or_path": model_of(tiny), "max_seq_len": 400, "global_batch_size": 9, "save_steps": 2}
    return run | {"dev_dataset_path": tiny.dev_path, "evaluation_strategy": "epoch"} | changes


@cache
def alone(tiny):
    return tiny.train(tiny.folder / "alone", **settings(tiny))


@cache
def on_layout(tiny, name):
    ranks, layout = LAYOUTS[name]
    return launch(ranks, tiny.config(tiny.folder / name, **settings(tiny, **layout)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_one_process(tiny, name):
    assert_same_run(on_layout(tiny, name), alone(tiny), model_of(tiny))


@pytest.mark.parametrize("other", [None, "dp3", "stage3"])
@pytest.mark.parametrize("direction", ["from tp2 x pp2", "to tp2 x pp2"])
def test_a_checkpoint_resumes_on_another_layout(tiny, tmp_path, other, direction):
    first, second = ("tp2-pp2-sp-recompute", other)[:: 1 if direction.startswith("from") else -1]
    checkpoint = (on_layout(tiny, first) if first else alone(tiny)) / "checkpoint-2"
    resuming = settings(tiny, resume_from_checkpoint=checkpoint, **(LAYOUTS[second][1] if second else {}))
    output = tmp_path / "out"
    resumed = launch(LAYOUTS[second][0], tiny.config(output, **resuming)) if second else tiny.train(output, **resuming)
    assert_same_run(resumed, alone(tiny), model_of(tiny), steps=range(3, 7))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, TP2 | SP | {"sharding": "stage3", "unified_checkpoint": False}),
        (4, PP2 | {"use_flash_attention": False, "use_attn_mask_start_row_indices": False}),
        (4, {"sharding": "stage2", "sharding_parallel_degree": 2, "unified_checkpoint_config": "enable_all_options"}),
    ],
    ids=["tp2-sp-stage3", "dp2-pp2", "dp2-stage2"],
)
def test_sft_with_an_untied_head_matches_and_its_checkpoints_merge(tiny, tmp_path, ranks, layout):
    model = model_of(tiny, tie_word_embeddings=False)
    run = settings(tiny, model_name_or_path=model, train_dataset_path=tiny.chats_path, dev_dataset_path=tiny.chats_path)
    expected = tiny.train(tmp_path / "alone", "sft", **run)
    output = launch(ranks, tiny.config(tmp_path / "out", **run, **layout), "sft")
    assert_same_run(output, expected, model)

    merged = tmp_path / "merged"
    assert main(["convert", str(output / "checkpoint-6"), str(merged), "--to", "hf"]) == 0
    assert all((weights(merged)[name] == value).all() for name, value in weights(output).items())
    resumed = tiny.train(tmp_path / "resumed", "sft", resume_from_checkpoint=output / "checkpoint-2", **run)
    assert_same_run(resumed, expected, model, steps=range(3, 7))


def test_a_resume_keeps_the_first_launchs_packs_a_step(tiny, tmp_path):
    run = settings(tiny, global_batch_size=None, num_train_epochs=None, max_steps=5, buffer_size=8)
    first = launch(2, tiny.config(tmp_path / "first", **run))
    resumed = tiny.train(tmp_path / "resumed", resume_from_checkpoint=first / "checkpoint-2", **run)
    assert_same_run(resumed, first, model_of(tiny), steps=range(3, 6))


def test_score_on_a_layout(tiny, tmp_path):
    config = tiny.config(tmp_path / "alone", **settings(tiny))
    assert main(["score", "dpo", str(config), "--output", str(tmp_path / "alone.jsonl")]) == 0
    entry = shutil.copy(ROOT / "paddle_post" / "__main__.py", tmp_path / "entry.py")
    config = tiny.config(tmp_path / "ranks", **settings(tiny, **TP2, **PP2, **SP))
    launch(4, config, entry=[entry, "score", "dpo", "--output", tmp_path / "ranks.jsonl"])
    ours, expected = (read_lines(tmp_path / f"{name}.jsonl") for name in ("ranks", "alone"))
    assert [line | {"logps": 0} for line in ours] == [line | {"logps": 0} for line in expected]
    np.testing.assert_allclose([line["logps"] for line in ours], [line["logps"] for line in expected], rtol=1e-5)


# Two hosts joined by a virtual cable, inside a private network. $1 is run on the second before its launcher.
TWO_NODES = """
mount -t tmpfs none /run; mkdir /run/netns; ip netns add second
ip link add wire type veth peer name wire netns second
ip addr add 192.0.2.1/24 dev wire; ip link set wire up
ip -n second addr add 192.0.2.2/24 dev wire; ip -n second link set wire up; ip -n second link set lo up
export GLOO_SOCKET_IFNAME=wire
before=$1 logs=$2 script=$3 config=$4; shift 4
ip netns exec second sh -ec "$before"'; exec "$@"' sh "$@" --host 192.0.2.2 --log_dir "$logs-2" "$script" "$config" &
"$@" --host 192.0.2.1 --log_dir "$logs-1" "$script" "$config"
wait $!
"""


def launch_on_two_nodes(config, ranks_each, on_second="true", entry=None):
    logs = config.with_suffix(".log")
    start = launcher(ranks_each, logs, "--nnodes", 2, "--master", "192.0.2.1:8090")
    with started(isolated(TWO_NODES, on_second, logs, entry or script()[1], config, *start), config) as process:
        return process.wait(100)


def test_two_nodes_match_one_process(tiny, tmp_path):
    config = tiny.config(tmp_path / "out", **settings(tiny, **TP2, **PP2))
    assert launch_on_two_nodes(config, 2) == 0, rank_logs(config) + config.with_suffix(".out").read_text()
    assert_same_run(tmp_path / "out", alone(tiny), model_of(tiny))


def test_nodes_that_do_not_share_output_dir_are_refused(tiny, tmp_path):
    (tmp_path / "out").mkdir()
    config = tiny.config(tmp_path / "out")
    assert launch_on_two_nodes(config, 1, f"mount -t tmpfs none {tmp_path / 'out'}") == 2
    assert "a file system that all nodes share" in rank_logs(config) and not list((tmp_path / "out").iterdir())


# Rank 1 fails while rank 0 waits for it at a barrier that has no time limit.
CRASH_ON_RANK_1 = """
import sys
from paddle_post.cli import main
from paddle_post.parallel.layout import launched_rank
from paddle_post.trainer import job
if launched_rank() == 1:
    job.load_datasets = None
sys.exit(main(["dpo", sys.argv[1]]))
"""


def test_a_crash_on_another_node_ends_the_job(tiny, tmp_path):
    config = tiny.config(tmp_path / "out")
    (entry := tmp_path / "entry.py").write_text(CRASH_ON_RANK_1)
    assert launch_on_two_nodes(config, 1, entry=entry) == 1
    assert "Rank 1 has died" in rank_logs(config) and "TypeError" in rank_logs(config)


@pytest.mark.parametrize(
    ("ranks", "flags", "named"),
    [
        (1, "--tensor_parallel_degree 3", "launch --nproc_per_node 3"),
        (2, "--tensor_parallel_degree 2", "9 heads.*\n.* = 1 x 1, 1 x 2\\."),
        (4, "--tensor_parallel_degree 3", "multiple of 3 ranks, but the job has 4"),
        (2, "--pipeline_parallel_degree 2 --virtual_pp_degree 2", "at least 3"),
        (8, "--pipeline_parallel_degree 8 --virtual_pp_degree 4", "30 layers"),
        (4, "--pipeline_parallel_degree 2 --sharding stage2", "Use stage1"),
        (2, "--sharding_parallel_degree 2", "needs sharding"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(ranks, flags, named):
    sizes = {"vocab_size": 99, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = ModelConfig.parse({"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3, **sizes}, "")
    with pytest.raises(InputError, match=named):
        choose_layout(load_settings(["--model_name_or_path", "any", *flags.split()]), config, ranks)
