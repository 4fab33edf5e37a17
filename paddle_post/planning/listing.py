"""The plan as text."""

import math
from collections.abc import Sequence
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.planning.memory import GIB
from paddle_post.planning.search import RATES, LayoutEstimate, Planner

_CLOSEST = 3
_HEADINGS = (
    ("", "memory", "", "", "", "", "", "largest", "tokens", "pipeline", "GiB sent", "relative"),
    ("", "GiB", "weights", "gradients", "moments", "activations", "other", "pack", "saved", "bubble", "a step", "time"),
)


def describe(planner: Planner, estimates: Sequence[LayoutEstimate], most: int | None) -> str:
    """The `most` fastest that fit. If none does, the closest."""
    fitting = list(filter(planner.fits, estimates))
    room = f"in {planner.cluster.memory / GIB:g} GiB a rank"
    if fitting:
        shown = fitting[:most]
        hidden = f" These are the fastest {len(shown)}; --all lists the rest." * (len(shown) < len(fitting))
        verdict = f"Layouts that fit {room}: {len(fitting)} of {len(estimates)}.{hidden}"
    else:
        shown = sorted(estimates, key=lambda estimate: estimate.memory.total)[:_CLOSEST]
        verdict = f"No layout fits {room}. These come closest."
    blocks = [[_job(planner), _as_given(planner), verdict], _table(shown), _flags(shown), _notes(planner)]
    return "\n\n".join("\n".join(lines) for lines in blocks)


def flags(changes: dict[str, Any]) -> list[str]:
    return [word for key, value in changes.items() for word in (f"--{key}", str(value).lower() or "none")]


def _job(planner: Planner) -> str:
    def count(shapes: dict[str, tuple[int, ...]]) -> str:
        return f"{sum(map(math.prod, shapes.values())) / 1e6:,.1f} million"

    settings, spec, lora = planner.settings, planner.spec, planner.lora
    trained = f", {count(lora.tensor_shapes(spec))} trained by LoRA" if lora else ""
    precision = "bf16" if settings.training.bf16 else "fp16" if settings.training.fp16 else "fp32"
    return (
        f"Task {settings.task}: {settings.model.model_name_or_path} ({count(spec.tensor_shapes())} parameters"
        f"{trained}) in {precision}, on {planner.cluster.ranks} x {planner.device.upper()}."
    )


def _as_given(planner: Planner) -> str:
    try:
        estimate = planner.estimate({})
    except InputError as error:
        return f"The settings as given can't run there: {str(error).partition('. ')[0].splitlines()[0].rstrip('.')}."
    fits = "fits" if planner.fits(estimate) else "does not fit"
    return f"As given ({estimate.layout}) it takes {estimate.memory.total / GIB:.1f} GiB a rank, and {fits}."


def _table(estimates: Sequence[LayoutEstimate]) -> list[str]:
    fastest = min(estimate.cost for estimate in estimates)
    rows = [
        (
            f"{number}.",
            *(f"{size / GIB:.1f}" for size in (estimate.memory.total, *estimate.memory)),
            f"{estimate.largest_pack:,}",
            f"{estimate.shared:.0%}",
            f"{estimate.bubble:.0%}",
            f"{sum(estimate.traffic) / GIB:,.1f}",
            f"{estimate.cost / fastest:.2f}",
        )
        for number, estimate in enumerate(estimates, 1)
    ]
    widths = [max(map(len, column)) for column in zip(*_HEADINGS, *rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in (*_HEADINGS, *rows)]


def _flags(estimates: Sequence[LayoutEstimate]) -> list[str]:
    width = len(str(len(estimates)))
    return [
        f"{number:>{width}}. {estimate.layout}\n{'':{width + 2}}{' '.join(flags(estimate.changes)) or '(as given)'}"
        for number, estimate in enumerate(estimates, 1)
    ]


def _notes(planner: Planner) -> list[str]:
    model, training, rates = planner.settings.model, planner.settings.training, RATES[planner.device]
    on_gpu = planner.device == "gpu"
    notes = {
        "These are estimates. The memory model was checked on CPU ranks, and never on a GPU.": True,
        f"Time assumes {rates.flops / 1e12:g} TFLOP/s a rank, and {rates.within_node / 1e9:g} GB/s within a node of "
        f"{planner.cluster.ranks_per_node} or {rates.between_nodes / 1e9:g} GB/s between nodes.": True,
        "Without global_batch_size, a step grows with the data and sharding ranks. Time is for each token.": (
            not training.global_batch_size
        ),
        "--use_flash_attention true would make attention faster.": not model.use_flash_attention,
        "--bf16 true would save memory. In fp32 a GPU also has no fast attention.": (
            on_gpu and not (training.bf16 or training.fp16)
        ),
        "The reference model is not counted. It is scored and freed first, and matters only if it is the larger.": bool(
            getattr(model, "ref_model_name_or_path", None)
        ),
    }
    return [note for note, applies in notes.items() if applies]
