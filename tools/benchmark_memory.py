"""The memory that `paddle-post plan` predicts, beside the peak resident memory of real CPU ranks.

The launcher's stores listen on every interface. On a shared network, run this in a network namespace.
"""

import json
import shutil
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from benchmark_layouts import job_parser, job_settings, run_job

from paddle_post.arguments import load_settings
from paddle_post.common import machine
from paddle_post.planning import GIB, Cluster, Planner

CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "one process": (1, {}),
    "recompute": (1, {"recompute": True}),
    "LoRA": (1, {"lora": True}),
    "QLoRA": (1, {"lora": True, "weight_quantize_algo": "nf4", "recompute": True, "dpo_loss_type": "sigmoid"}),
    "data 2": (2, {}),
    **{
        f"stage {stage} on {ranks}{' in bf16' * bf16}": (ranks, {"sharding": f"stage{stage}", "bf16": bf16})
        for bf16, ranks, stage in product((False, True), (2, 4), (1, 2, 3))
    },
    "tensor 3": (3, {"tensor_parallel_degree": 3, "sequence_parallel": True}),
    "pipeline 2": (2, {"pipeline_parallel_degree": 2}),
}


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, default=8, help="Four a step. Adam's moments arrive after the first step.")
    args = parser.parse_args()
    print(machine.describe(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        settings = job_settings(args, work, args.rows) | {
            "global_batch_size": 4,
            "dpo_loss_type": "simpo",  # a reference pass would take time, and no more memory
            "save_strategy": "no",
        }
        for number, name in enumerate(args.only):
            ranks, changes = CASES[name]
            _, cost = run_job(work / str(number), ranks, settings | changes)
            shutil.rmtree(work / str(number))  # with its model
            measured = max(cost.rank_peaks_gib or [cost.peak_gib])
            config = work / f"{number}.json"
            estimate = Planner(load_settings([str(config)]), Cluster(ranks, GIB)).estimate({})
            parts = json.dumps({part: round(size / GIB, 2) for part, size in estimate.memory._asdict().items()})
            planned = estimate.memory.total / GIB
            print(
                f"{name}: measured {measured:.2f} GiB, planned {planned:.2f} ({planned / measured - 1:+.0%}) "
                f"for packs of up to {estimate.largest_pack} tokens: {parts}",
                flush=True,
            )


if __name__ == "__main__":
    main()
