"""Every layout, on real ranks, against one process."""

import numpy as np
import pytest

from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.models.families import parse_spec
from paddle_post.parallel.layout import choose_layout
from tests.launching import isolated, launch_cases, launcher, rank_logs, started
from tests.tiers import in_tier
from tests.tiny import assert_same_run, read_lines, script, weights

TP2, PP2, SP = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}, {"sequence_parallel": True}
LAYOUTS = {
    "dp3": (3, {}),
    "tp2": (2, TP2),
    "pp2": (2, PP2),
    "stage1": (2, {"sharding": "stage1"}),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (3, {"sharding": "stage3", "recompute": True}),
    "dp2-stage1": (4, {"sharding": "stage1", "sharding_parallel_degree": 2}),
    "dp2-pp2": (4, PP2),
    "tp2-stage2": (4, TP2 | {"sharding": "stage2"}),
    "tp2-pp2-sp-recompute": (4, TP2 | PP2 | SP | {"recompute": True}),
    "pp4-virtual2": (4, {"pipeline_parallel_degree": 4, "virtual_pp_degree": 2}),
    "tp2-pp2-sharding2-sp": (8, TP2 | PP2 | SP | {"sharding": "stage1"}),
}
LAYOUTS = in_tier(LAYOUTS, thorough=["dp2-stage1", "dp2-pp2", "tp2-stage2", "tp2-pp2-sharding2-sp"])
UNTIED_SFT = {
    "sft-tp2-sp-stage3": TP2 | SP | {"sharding": "stage3", "unified_checkpoint": False},
    "sft-dp2-pp2": PP2 | {"use_flash_attention": False, "use_attn_mask_start_row_indices": False},
    "sft-dp2-stage2": {
        "sharding": "stage2",
        "sharding_parallel_degree": 2,
        "unified_checkpoint_config": "enable_all_options",
    },
}
BY_PACKS = {"global_batch_size": None, "num_train_epochs": None, "max_steps": 5, "buffer_size": 8}
OTHERS = ["alone", "stage3"]


def model_of(tiny, name="", **changes):
    return tiny.model(num_hidden_layers=9 if name == "pp4-virtual2" else 3, **changes)  # odd, for the pipelines


def settings(tiny, **changes):
    """Packs are small enough for several a step. 9 examples a step leave 1 for an epoch's last, and ranks idle."""
    run = {"model_name_or_path": model_of(tiny), "max_seq_len": 400, "global_batch_size": 9, "save_steps": 2}
    return run | {"dev_dataset_path": tiny.dev_path, "evaluation_strategy": "epoch"} | changes


def untied_sft(tiny):
    chats = {"train_dataset_path": tiny.chats_path, "dev_dataset_path": tiny.chats_path}
    return settings(tiny, model_name_or_path=model_of(tiny, tie_word_embeddings=False), **chats)


class Runs:
    """Each run is a folder, by name. Runs on equally many ranks share one job, started when one is first asked for."""

    def __init__(self, tiny, folder):
        self.tiny, self.folder, self._failures = tiny, folder, {}

    def __getitem__(self, name):
        tiny, output = self.tiny, self.folder / name
        if name == "alone":
            return tiny.train(output, **settings(tiny))  # a finished run is left as it is
        if name == "two-nodes":
            config = tiny.config(output, **settings(tiny, **TP2, **PP2))
            if not output.exists():
                assert launch_on_two_nodes(config, 2) == 0, rank_logs(config) + config.with_suffix(".out").read_text()
            return output
        ranks = next(ranks for ranks in (2, 3, 4, 8) if name in self._cases(ranks))
        if ranks not in self._failures:
            self._launch(ranks)
        assert not self._failures[ranks], self._failures[ranks]
        return output

    def _cases(self, ranks):
        """By name: the task, the settings, and the run whose checkpoint-2 it resumes."""
        tiny, cases = self.tiny, {}
        for name, (count, layout) in LAYOUTS.items():
            if count == ranks:
                cases[name] = ("dpo", settings(tiny, model_name_or_path=model_of(tiny, name), **layout), None)
        if ranks == 2:
            cases["by-packs"] = ("dpo", settings(tiny, **BY_PACKS), None)
        if ranks == 3:
            cases |= {f"to-{name}": ("dpo", cases[name][1], "two-nodes") for name in ("dp3", "stage3")}
        if ranks == 4:
            cut = cases["tp2-pp2-sp-recompute"][1]
            cases |= {f"from-{name}": ("dpo", cut, name) for name in OTHERS}
            cases |= {name: ("sft", untied_sft(tiny) | layout, None) for name, layout in UNTIED_SFT.items()}
            cases["scores.jsonl"] = (["score", "dpo", "--output", self.folder / "scores.jsonl"], cut, None)
        return cases

    def _launch(self, ranks):
        cases = []
        for name, (task, values, earlier) in self._cases(ranks).items():
            checkpoint = earlier and self[earlier] / "checkpoint-2"
            cases.append((task, self.tiny.config(self.folder / name, resume_from_checkpoint=checkpoint, **values)))
        try:
            launch_cases(ranks, cases)
            self._failures[ranks] = None
        except pytest.fail.Exception as failure:
            self._failures[ranks] = failure.msg


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    return Runs(tiny, tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_one_process(tiny, runs, tmp_path, name):
    model, expected = model_of(tiny, name), runs["alone"]
    if model != model_of(tiny):
        expected = tiny.train(tmp_path / "alone", **settings(tiny, model_name_or_path=model))
    assert_same_run(runs[name], expected, model)


@pytest.mark.parametrize("name", ["to-dp3", "to-stage3", *(f"from-{name}" for name in OTHERS)])
def test_a_checkpoint_resumes_between_tp2_pp2_and_another_layout(tiny, runs, name):
    assert_same_run(runs[name], runs["alone"], model_of(tiny), steps=range(3, 7))


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name.startswith("tp2-pp2")])
def test_a_cut_checkpoint_resumes_in_one_process(tiny, runs, tmp_path, name):
    resumed = tiny.train(tmp_path / "out", **settings(tiny, resume_from_checkpoint=runs[name] / "checkpoint-2"))
    assert_same_run(resumed, runs["alone"], model_of(tiny), steps=range(3, 7))


@pytest.mark.parametrize("name", UNTIED_SFT)
def test_sft_with_an_untied_head_matches_and_its_checkpoints_merge(tiny, runs, tmp_path, name):
    run = untied_sft(tiny)
    model, output, expected = run["model_name_or_path"], runs[name], tiny.train(runs.folder / "sft", "sft", **run)
    assert_same_run(output, expected, model, without=["logps/chosen"])

    merged = tmp_path / "merged"
    assert main(["convert", str(output / "checkpoint-6"), str(merged), "--to", "hf"]) == 0
    assert all((weights(merged)[name] == value).all() for name, value in weights(output).items())
    resumed = tiny.train(tmp_path / "resumed", "sft", resume_from_checkpoint=output / "checkpoint-2", **run)
    assert_same_run(resumed, expected, model, steps=range(3, 7), without=["logps/chosen"])


def test_a_resume_keeps_the_first_launchs_packs_a_step(tiny, runs, tmp_path):
    run = settings(tiny, resume_from_checkpoint=runs["by-packs"] / "checkpoint-2", **BY_PACKS)
    assert_same_run(tiny.train(tmp_path / "resumed", **run), runs["by-packs"], model_of(tiny), steps=range(3, 6))


def test_score_on_a_layout(tiny, runs, tmp_path):
    config = tiny.config(tmp_path / "alone", **settings(tiny))
    assert main(["score", "dpo", str(config), "--output", str(tmp_path / "alone.jsonl")]) == 0
    ours, expected = read_lines(runs["scores.jsonl"]), read_lines(tmp_path / "alone.jsonl")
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


def test_two_nodes_match_one_process(tiny, runs):
    assert_same_run(runs["two-nodes"], runs["alone"], model_of(tiny))


def test_nodes_that_do_not_share_output_dir_are_refused(tiny, tmp_path):
    (tmp_path / "out").mkdir()
    config = tiny.config(tmp_path / "out")
    assert launch_on_two_nodes(config, 1, f"mount -t tmpfs none {tmp_path / 'out'}") == 2
    assert "a file system that all nodes share" in rank_logs(config) and not list((tmp_path / "out").iterdir())


# Rank 1 fails while rank 0 waits for it at a barrier that has no time limit.
CRASH_ON_RANK_1 = """
import sys
from paddle_post.cli import main
from paddle_post.parallel import lifeline
from paddle_post.common.ranks import launched_rank
from paddle_post.training.start import job
lifeline._GRACE_SECONDS = 2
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
    config = parse_spec({"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3, **sizes}, "")
    with pytest.raises(InputError, match=named):
        choose_layout(load_settings(["--model_name_or_path", "any", *flags.split()]), config, ranks)
