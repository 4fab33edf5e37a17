"""An adapter's tensors and config as vLLM loads them. The tensors differ from peft's only for experts."""

from dataclasses import replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.common.named_model import BaseModel
from paddle_post.models.block_specs import LinearSpec
from paddle_post.models.lora import LORA_A, LORA_B
from paddle_post.models.placement import Readable, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.adapter import Adapter, rows_of_a
from paddle_post.weights.paddlenlp.views import Constant, Stacked
from paddle_post.weights.peft import peft_config, to_peft

_MERGE = "Merge it with `paddle-post merge-lora`, and serve the merged model."


def to_vllm(adapter: Adapter, base: BaseModel) -> tuple[dict[str, Any], dict[str, Readable]]:
    """Returns the adapter's config and its tensors."""
    lora, spec, tensors = adapter.lora, adapter.spec, dict(adapter.tensors)
    if lora.trained:
        raise InputError(f"The adapter trains all of {min(lora.trained)}, which vLLM's adapters cannot hold. {_MERGE}")
    if lora.rank_stabilized:  # SGLang and llama.cpp read this form too, but always scale by alpha over the rank
        lora = replace(lora, alpha=lora.scaling * lora.rank, rank_stabilized=False)
    blocks = (list(block.experts.linears()) for block in spec.routed.values())
    linears = [one for block in blocks if any(one.fused_name in lora.modules for one in block) for one in block]
    for linear in linears:  # vLLM needs matrices for all of an expert's projections, or for none
        for name, shape in lora.shapes_for(linear.fused_name, linear).items():
            tensors.setdefault(name, Constant(0.0, shape))
    lora = replace(lora, modules=lora.modules | {linear.fused_name for linear in linears})
    if not linears or _reads_stacked(spec):
        return peft_config(lora, spec, base), to_peft(tensors, lora, spec)
    if any(len(dict(linear.modules)) == 1 for linear in linears):
        raise InputError(f"--to vllm does not support adapters on the experts of {spec.model_type}. {_MERGE}")
    for linear in linears:
        a, b = (tensors.pop(f"{linear.fused_name}.{part}") for part in (LORA_A, LORA_B))
        tensors |= _by_expert(linear, a, b)
    lora = replace(lora, modules=frozenset(name.rpartition(".")[0] for name in tensors))
    targets = sorted({module.rpartition(".")[2] for module in lora.modules})
    return peft_config(lora, spec, base) | {"target_modules": targets}, to_peft(tensors, lora, spec)


def _reads_stacked(spec: ModelSpec) -> bool:
    """Whether vLLM's class reads peft's matrices, which cover all of a layer's experts (its `is_3d_moe_weight`)."""
    return spec.model_type == "gpt_oss" or (spec.model_type == "qwen3_5_moe_text" and bool(spec.prefix))


def _by_expert(linear: LinearSpec, a: Readable, b: Readable) -> Tensors:
    """A pair of matrices for each projection of each expert. Gate and up each get a copy of the A that they share."""
    tensors: dict[str, Readable] = {}
    for module, _, rows, _ in linear.projections():
        tensors[f"{module}.{LORA_A}"] = Stacked([(a, rows_of_a(linear, rows, rank=b.shape[1]))])
        tensors[f"{module}.{LORA_B}"] = Stacked([(b, rows)])
    return tensors
