"""The fused kernels of Paddle's that a model will use on a GPU, as checks at the model's shapes."""

from collections.abc import Iterator
from functools import partial

from paddle_post.kernels.activation_spec import SILU
from paddle_post.models.block_specs import MLPSpec
from paddle_post.models.config import DecoderConfig
from paddle_post.ops.gpu import flashmask, fused_checks
from paddle_post.ops.gpu.attention import flashmask_obstacle
from paddle_post.ops.gpu.first_contact import KernelCheck


def flashmask_obstacles(config: DecoderConfig) -> set[str]:
    """Why some layers that ask for a tiled kernel cannot use FlashMask."""
    blocks = config.spec.attentions if config.tiled_attention else ()
    return set(filter(None, (flashmask_obstacle(config.precision.name, b.head_dim, b.value_dim) for b in blocks)))


def paddle_checks(config: DecoderConfig, tensor_ranks: int) -> Iterator[KernelCheck]:
    precision, spec = config.precision, config.spec
    for block in spec.attentions:
        sizes = (block.heads // tensor_ranks, block.kv_heads // tensor_ranks, block.head_dim)
        if config.tiled_attention and not flashmask_obstacle(precision.name, block.head_dim, block.value_dim):
            check = partial(flashmask.check_attention, *sizes, precision, config.max_positions)
            shape = f"{sizes[0]} heads of {sizes[2]} on {config.max_positions} tokens in {precision.name}"
            yield KernelCheck("flashmask", shape, check)
        if block.rope:
            yield fused_checks.rope(block.head_dim, block.rope.dim, block.rope.interleaved, precision)
    for feed_forward in (layer.feed_forward for layer in spec.layers):
        if isinstance(mlp := getattr(feed_forward, "shared", feed_forward), MLPSpec) and mlp.activation == SILU:
            yield fused_checks.swiglu(mlp.down.local_inputs(tensor_ranks), precision)
    if not config.frozen:
        yield fused_checks.weight_gradient(spec.width, precision)
