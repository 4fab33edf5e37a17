"""Seeded draws of a family, a task, a layout and a batch shape, each held to one process.

    python tools/sweep_layouts.py --draws 200     # seeds 0 to 199
    python tools/sweep_layouts.py --seeds 17 42   # only these

Draws on equally many ranks share a launch. One that crashes or hangs is reported, and the rest go on. Paddle's ranks
listen on every interface, so they get a network of their own, for which this needs Linux with `unshare` and `ip`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from paddle_post.models.families import parse_spec
from paddle_post.models.spec import ModelSpec

_SECONDS_A_DRAW = 400
_IN_OWN_NETWORK = ["unshare", "-rn", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
# Data, sharding, tensor, pipeline and virtual degrees.
_DEGREES = [
    *[(2, 1, 1, 1, 1), (1, 2, 1, 1, 1), (1, 1, 2, 1, 1), (1, 1, 1, 2, 1)] * 2,
    *[(3, 1, 1, 1, 1), (1, 3, 1, 1, 1), (1, 1, 3, 1, 1), (1, 1, 1, 3, 1), (1, 1, 1, 3, 2), (1, 1, 1, 3, 3)],
    *[(2, 2, 1, 1, 1), (2, 1, 2, 1, 1), (1, 2, 2, 1, 1), (2, 1, 1, 2, 1), (1, 2, 1, 2, 1), (1, 1, 2, 2, 1)],
    *[(1, 4, 1, 1, 1), (1, 1, 1, 4, 1), (1, 1, 1, 4, 2)],
    *[(2, 1, 1, 3, 2), (1, 2, 1, 3, 2), (1, 1, 2, 3, 2)],
]
_LOSSES = ["sigmoid", "sigmoid", "ipo", "orpo", "cpo", "simpo", "aot", "kto_pair", ["sigmoid", "sft"]]
# These suit every degree above. `small_config` then shrinks the model for the layout that is drawn.
_SIZES = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"), 96),
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "head_dim": 8,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DELTA_NET = {
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_ROUTED_DELTA_NET = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 24}
_GRANITE: dict[str, Any] = _EXPERTS | {"num_local_experts": 12, "shared_intermediate_size": 24}
_GRANITE |= {"mamba_n_heads": 12, "mamba_d_state": 12, "layer_types": ["mamba", "attention"] * 48}
_NEMOTRON = _EXPERTS | {"moe_shared_expert_intermediate_size": 24, "hybrid_override_pattern": "ME*-" * 24}
_NEMOTRON |= {"mamba_num_heads": 12, "mamba_head_dim": 16, "n_groups": 6, "ssm_state_size": 12}
_GEMMA4: dict[str, Any] = {"global_head_dim": 16, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 96}
_GEMMA4 |= {"num_kv_shared_layers": 48, "final_logit_softcapping": 2.0}
_LATENTS = {"kv_lora_rank": 12, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
# By model_type, what its config needs besides. Seeds take the families in turn.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _ROUTED_DELTA_NET,
    "qwen3_next": _ROUTED_DELTA_NET,
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": _GRANITE,
    "nemotron_h": _NEMOTRON | {"tie_word_embeddings": False},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma4_text": _GEMMA4,
    "gpt_oss": {"num_local_experts": 12, "num_experts_per_tok": 2},
    "ministral3": {},
    "glm4_moe_lite": _EXPERTS | _LATENTS | {"n_routed_experts": 12, "num_key_value_heads": 12},
    "minimax_m2": {"num_local_experts": 12, "num_experts_per_tok": 2, "rotary_dim": 4},
}


class Draw(NamedTuple):
    ranks: int
    task: str
    keys: dict[str, Any]
    model: dict[str, Any]
    long_shares: list[float]  # of each step's rows, which decides its packs
    resume: Any


def draw(seed: int) -> Draw:
    rng = random.Random(seed)
    data, sharding, tensor, pipeline, virtual = rng.choice(_DEGREES)
    task = rng.choice(["dpo", "dpo", "dpo", "sft", "sft", "kto", "rm", "grpo", "online_dpo", "distill", "distill"])
    ranks, family = data * sharding * tensor * pipeline, list(_FAMILIES)[seed % len(_FAMILIES)]
    model = {"model_type": family, "tie_word_embeddings": rng.random() < 0.5} | _SIZES | _FAMILIES[family]
    spec = parse_spec(model, family)
    context = 2 if ranks == 2 and rng.random() < 0.3 else 1
    keys: dict[str, Any] = {
        "seed": seed,
        "tensor_parallel_degree": tensor,
        "sequence_parallel": tensor > 1 and rng.random() < 0.5,
        "pipeline_parallel_degree": pipeline,
        "virtual_pp_degree": virtual,
        "sharding_parallel_degree": sharding,
        "sharding": f"stage{1 if pipeline > 1 else rng.randint(1, 3)}" if sharding > 1 else "",
        "recompute": rng.random() < 0.5,
        "recompute_granularity": rng.choice(["full", "full", "full_attn", "core_attn"]),
        "use_flash_attention": rng.random() < 0.8,
        "greedy_intokens": rng.random() < 0.8,
        "unified_checkpoint_config": rng.choice(["", "", "async_save", "ignore_merge_optimizer"]),
        "weight_decay": 0.1,
        "context_parallel_degree": context,
        "eval_replies": 0 if task == "rm" else rng.choice([0, 3]),
    }
    if spec.routed:
        keys |= {
            "expert_parallel_degree": rng.choice([1, data * sharding]),
            "router_aux_loss_coef": rng.choice([0, 0.1]),
        }
    keys |= _batch_keys(rng, data * sharding, task) | _lora_keys(rng, spec) | _task_keys(rng, task)
    shares = [rng.choice([0, 1, 1, rng.random()]) for _ in range(3)]
    resume = rng.choice(["on the layout", "in one process", "from one process"])
    return Draw(ranks * context, task, keys, model, shares, resume)


def _batch_keys(rng: random.Random, replicas: int, task: str) -> dict[str, Any]:
    """From 1 to 64 packs a step."""
    size = rng.choice([rng.randint(1, 8), rng.randint(9, 32), rng.randint(33, 64)])
    if rng.random() < 0.7 or task in ("grpo", "online_dpo"):
        return {"global_batch_size": size}
    return {"gradient_accumulation_steps": max(size // replicas, 1), "buffer_size": rng.choice([7, 500])}


def _lora_keys(rng: random.Random, spec: ModelSpec) -> dict[str, Any]:
    if rng.random() < 0.5:
        return {}
    of_experts = {
        module.rpartition(".")[2] for linear in spec.linears() if linear.experts for module, _ in linear.modules
    }
    names = sorted(
        {module.rpartition(".")[2] for module, linear in spec.adaptable().items() if not linear.experts} - of_experts
    )
    return {
        "lora": True,
        "lora_dropout": rng.choice([0, 0, 0.2]),
        "lora_target_modules": rng.choice([None, rng.sample(names, 2), rng.sample(names, 1)]),
        "lora_modules_to_save": rng.choice([None, None, ["embed_tokens"], [spec.final_norm.name.split(".")[1]]]),
        "weight_quantize_algo": rng.choice([None, None, "nf4", "weight_only_int8"]),
    }


def _task_keys(rng: random.Random, task: str) -> dict[str, Any]:
    references: list[dict[str, Any]] = [{}, {}, {"ref_model_update_steps": 2}, {"ref_model_name_or_path": "another"}]
    if task == "dpo":
        return {"dpo_loss_type": rng.choice(_LOSSES)} | rng.choice(references)
    if task == "kto":
        return {"kto_loss_type": rng.choice(["kto", "kto", "apo_zero_unpaired"])} | rng.choice(references)
    if task == "distill":
        on_data: list[dict[str, Any]] = [{"distill_on": "data"}, {"distill_on": "data", "teacher_top_k": 5}]
        teacher = {"teacher_model_name_or_path": "another", "teacher_quantize_algo": rng.choice([None, None, "nf4"])}
        source = rng.choice([{"num_generations": 1}, {"num_generations": 3}, *on_data])
        return teacher | source | {"distill_beta": rng.choice([0, 0.5, 1])}
    if task in ("grpo", "online_dpo"):
        keys = {"grpo_beta": rng.choice([0, 0.1]), "num_iterations": rng.choice([1, 2])} if task == "grpo" else {}
        return keys | {"reward_funcs": ["length"], "num_generations": rng.choice([2, 5])}
    return {"zero_padding": rng.random() < 0.7} if task == "sft" else {}


def run_on_ranks(folder: Path, seeds: list[int]) -> None:
    """What each launched rank does. The first appends each draw's finding to a file."""
    from paddle_post.arguments import load_settings
    from paddle_post.parallel.fleet_ranks import join_ranks

    ranks = join_ranks("cpu")

    from paddle_post.doctor.findings import Severity
    from paddle_post.doctor.rehearsal import Rehearsal

    for seed in seeds:
        job, place = draw(seed), folder / str(seed)
        if ranks.leads:
            place.mkdir()
            (place / "config.json").write_text(json.dumps(job.model))
            paths = {"model_name_or_path": str(place), "output_dir": str(place)}
            (place / "args.json").write_text(json.dumps(job.keys | paths))
        ranks.each(lambda: None)
        finding = Rehearsal(load_settings([str(place / "args.json")], job.task), ranks).run(job.long_shares, job.resume)
        if ranks.leads:
            with (folder / "findings.jsonl").open("a") as file:
                print(json.dumps([seed, finding.verdict == Severity.ok, finding.text]), file=file)


def launch(ranks: int, seeds: list[int]) -> dict[int, tuple[bool, str]]:
    """The findings up to and with the first draw that ends the ranks."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (findings := folder / "findings.jsonl").touch()
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--log_dir", name]
        command = [
            *_IN_OWN_NETWORK,
            *launcher,
            "--nproc_per_node",
            ranks,
            __file__,
            "--on_ranks",
            name,
            "--seeds",
            *seeds,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_WAIT_POLICY": "passive"}
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(list(map(str, command)), env=environment, **quiet) as process:
            while process.poll() is None:
                if time.time() - findings.stat().st_mtime > _SECONDS_A_DRAW:
                    process.terminate()
                    process.wait()
                time.sleep(0.2)
        found = {seed: (agrees, text) for seed, agrees, text in map(json.loads, findings.read_text().splitlines())}
        if len(found) < len(seeds):
            logs = "\n".join(path.read_text()[-2500:] for path in sorted(folder.glob("workerlog.*")))
            found[seeds[len(found)]] = (False, f"the ranks ended with status {process.returncode}:\n{logs}")
        return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--on_ranks", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    seeds = args.seeds or list(range(args.draws))
    if args.on_ranks:
        run_on_ranks(args.on_ranks, seeds)
        return 0

    by_ranks, failures = defaultdict(list), 0
    for seed in seeds:
        by_ranks[draw(seed).ranks].append(seed)
    for ranks, waiting in sorted(by_ranks.items()):
        while waiting:
            for seed, (agrees, text) in launch(ranks, waiting[:20]).items():
                waiting.remove(seed)
                failures += not agrees
                family = draw(seed).model["model_type"]
                print(
                    f"ok    {seed}, {family}: {text}" if agrees else f"FAULT {seed}: {draw(seed)}\n{text}", flush=True
                )
    print(f"{len(seeds) - failures} of {len(seeds)} draws agree with one process.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
