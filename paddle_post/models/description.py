"""What a model computes, as plain data. The digests of runs and caches are taken from this description.

Its keys are a stored format, and are independent of the spec's field names. So a field may be renamed or moved freely.
Where a new field changes what a model computes, add it here as an optional key, which leaves old digests as they are.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from paddle_post.kernels.activation_spec import GELU, SILU
from paddle_post.models.block_specs import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
    TensorSpec,
)
from paddle_post.models.families import biased_modules
from paddle_post.models.rope import RopeSpec
from paddle_post.models.spec import ModelSpec

# The first release described these families by a summary, which stored runs still depend on.
_UNIFORM_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def stored_description(spec: ModelSpec, with_defaults: bool = False) -> Any:
    """For a given model this must never change. `with_defaults` keeps the optional keys of a summary."""
    if spec.model_type in _UNIFORM_FAMILIES and not spec.long_from:
        return _summary(spec, with_defaults)
    return _entry(
        {"model_type": spec.model_type, "vocab_size": spec.vocab_size, "width": spec.width, "tied": spec.tied}
        | {"layers": spec.layers, "final_norm": spec.final_norm},
        reward_head=(spec.reward_head, False),
        embedding_scale=(spec.embedding_scale, 1.0),
        layer_embeddings=(spec.layer_embeddings, None),
        logit_scale=(spec.logit_scale, 1.0),
        logit_soft_cap=(spec.logit_soft_cap, None),
        prefix=(spec.prefix, ""),
        unused=(spec.unused, ""),
    )


def _entry(required: dict[str, Any], **optional: tuple[Any, Any]) -> dict[str, Any]:
    """Each optional key comes as (value, default), and is left out where it has its default."""
    given = {key: value for key, (value, default) in optional.items() if value != default}
    return {key: _describe(value) for key, value in (required | given).items()}


def _describe(part: Any) -> Any:
    match part:
        case LayerSpec():
            return _entry(
                {"attention_norm": part.mixer_norm, "attention": part.mixer}
                | {"feed_forward_norm": part.feed_forward_norm, "feed_forward": part.feed_forward},
                attention_output_norm=(part.mixer_output_norm, None),
                feed_forward_output_norm=(part.feed_forward_output_norm, None),
                branch_scale=(part.branch_scale, 1.0),
            )
        case AttentionSpec():
            latents = {"q": part.q, "kv": part.kv} if isinstance(part, LatentAttentionSpec) else {}
            heads = {"heads": part.heads, "kv_heads": part.kv_heads, "head_dim": part.head_dim}
            return _entry(
                {"qkv": part.qkv, "out": part.out, "rope": part.rope, **heads, **latents},
                q_norm=(part.q_norm, None),
                k_norm=(part.k_norm, None),
                window=(part.window, None),
                scale=(part.scale, None),
                position_scale=(part.position_scale, None),
                soft_cap=(part.soft_cap, None),
                sinks=(part.sinks, None),
                reuses=(part.reuses, None),
            )
        case RopeSpec():
            return _entry(
                {"dim": part.dim, "theta": part.theta},
                linear=(part.linear, None),
                llama3=(part.llama3, None),
                yarn=(part.yarn, None),
                longrope=(part.longrope, None),
                turning=(part.turning, None),
                scale=(part.scale, 1.0),
                interleaved=(part.interleaved, False),
            )
        case MLPSpec():
            activation = {SILU: "silu", GELU: "gelu"}.get(part.activation, part.activation)
            return _entry({"gate_up": part.gate_up, "down": part.down}, activation=(activation, "silu"))
        case ExpertsSpec():
            return _entry(
                {"router": part.router, "experts": part.experts, "chosen": part.chosen},
                router_bias=(part.router_bias, None),
                correction_bias=(part.correction_bias, None),
                shared=(part.shared, None),
                shared_gate=(part.shared_gate, None),
                scoring=(part.scoring, "softmax"),
                least_total=(part.least_total, 1e-20),
                scale=(part.scale, 1.0),
                groups=(part.groups, 1),
                chosen_groups=(part.chosen_groups, 1),
            )
        case LinearSpec():
            return _entry(
                {"split": part.split, "inputs": part.inputs, "modules": part.modules},
                bias=(part.bias, False),
                experts=(part.experts, 0),
                fused_name=(part.fused_name, ""),
            )
        case NormSpec():
            return _entry(
                {"name": part.name, "size": part.size, "epsilon": part.epsilon},
                heads=(part.heads, 0),
                across_heads=(part.across_heads, False),
                offset=(part.offset, 0.0),
            )
        case TensorSpec():
            return _entry({"name": part.name, "shape": part.shape}, alias=(part.alias, ""), split=(part.split, ()))
        case tuple():
            return [_describe(item) for item in part]
        case _ if is_dataclass(part):
            # Any other kind of block is described by the positions of its fields, so add new fields to it last.
            values = [(getattr(part, field.name), field.default) for field in fields(part)]
            return _entry({}, **{str(position): pair for position, pair in enumerate(values)})
    return part


def _summary(spec: ModelSpec, with_defaults: bool) -> dict[str, Any]:
    layer = spec.layers[0]
    attention, rope = spec.attention, spec.attention.rope
    assert rope is not None
    required = {
        "vocab_size": spec.vocab_size,
        "width": spec.width,
        "layers": len(spec.layers),
        "tied": spec.tied,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "ffn_width": layer.feed_forward.linears()[-1].inputs,
        "norm_epsilon": spec.final_norm.epsilon,
        "rope_theta": rope.theta,
        "llama3_rope": rope.llama3,
    }
    optional: dict[str, tuple[Any, Any]] = {
        "linear_rope": (rope.linear, None),
        "yarn_rope": (rope.yarn, None),
        "rope_scale": (rope.scale, 1.0),
        "model_type": (spec.model_type, "llama"),
        "biased": (biased_modules(spec), []),
        "qk_norm": (attention.q_norm is not None, False),
        "sliding_window": (spec.sliding_window, None),
        "reward_head": (spec.reward_head, False),
    }
    return required | {key: value for key, (value, default) in optional.items() if with_defaults or value != default}
