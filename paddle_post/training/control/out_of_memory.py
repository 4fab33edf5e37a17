"""Turns a failed allocation into an error that says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from paddle_post.arguments import Settings
from paddle_post.common.errors import RunError, is_out_of_memory
from paddle_post.common.ranks import launched_rank
from paddle_post.parallel.layout import Layout

_ON_GPU = re.compile(r"\b(GPU|CUDA|CUBLAS|CUDNN)")
_REQUEST = re.compile(r"(?:Cannot allocate|Unable to allocate|Fail to alloc memory of) ([\d.]+ ?(?:[KMGTPE]i?B)?)")


@contextmanager
def explaining_out_of_memory(settings: Settings, layout: Layout) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError, ValueError, SystemError) as error:
        if not is_out_of_memory(error):
            raise
        text = str(error)
        on_gpu = bool(_ON_GPU.search(text))
        who = f"Rank {launched_rank()}" if layout.ranks > 1 else "The run"
        lines = [
            f"{who} ran out of {'GPU' if on_gpu else 'host'} memory{_request(text)}. Any of these needs less:",
            *(f"  - {remedy}" for remedy in _remedies(settings, layout, on_gpu)),
            "`paddle-post plan CONFIG --gpus N --memory GIB` lists the layouts that fit.",
        ]
        raise RunError("\n".join(lines)) from None


def _request(text: str) -> str:
    if not (found := _REQUEST.search(text)):
        return ""
    size = found[1].strip()
    return f" on a request for {f'{int(size) / 2**20:,.0f} MiB' if size.isdigit() else size}"


def _remedies(settings: Settings, layout: Layout, on_gpu: bool) -> list[str]:
    """Lists the remedies that the run does not use yet, roughly from the least disruptive to the most."""
    model, data, training = settings.model, settings.data, settings.training
    next_stage = layout.sharding_stage + 1
    can_shard = layout.replicas > 1 and next_stage <= (3 if layout.pipeline == 1 else 1)
    remedies = {
        "bf16: true, which halves the activations": on_gpu and not (training.bf16 or training.fp16),
        "use_flash_attention: true, and use_attn_mask_start_row_indices: true": not (
            model.use_flash_attention and model.use_attn_mask_start_row_indices
        ),
        "recompute: true": not training.recompute,
        f"recompute_granularity: full (now {model.recompute_granularity})": model.recompute_granularity != "full",
        "sequence_parallel: true": layout.tensor > 1 and not layout.sequence_parallel,
        f"sharding: stage{next_stage}": can_shard,
        "optim: adamw_8bit": training.optim == "adamw" and not model.lora,
        "offload_optim: true": on_gpu and not training.offload_optim,
        "offload_optim: false": not on_gpu and training.offload_optim,
        "unified_checkpoint_config without async_save": not on_gpu
        and "async_save" in training.unified_checkpoint_config,
        "more ranks, with a higher tensor_parallel_degree or pipeline_parallel_degree "
        f"(now {layout.tensor} and {layout.pipeline})" + ("" if on_gpu else ", on more machines"): True,
        f"a lower max_seq_len (now {data.max_seq_len}), which bounds a pack. Longer examples follow long_samples": True,
        "lora: true": not model.lora,
        "weight_quantize_algo: nf4": model.lora and model.weight_quantize_algo != "nf4",
        "teacher_quantize_algo: nf4": getattr(model, "teacher_quantize_algo", "nf4") != "nf4",
        "distill_on: data with teacher_top_k, which frees the teacher before training": settings.teacher_name
        and not settings.teacher_top_k,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
