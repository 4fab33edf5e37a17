"""How a run's examples become packs, given its settings, its model and its layout. Never imports Paddle."""

from paddle_post.arguments import Settings
from paddle_post.models.config import ModelConfig
from paddle_post.models.flops import Work, training_flops
from paddle_post.packing import Batching, Costs
from paddle_post.parallel.layout import Layout

# Matmuls are at full speed by this size, and activations are a quarter of what 4,096 tokens take.
CPU_PACK_TOKENS = 768


def batching_for(
    settings: Settings, config: ModelConfig, layout: Layout, device: str, batch_per_step: int | None = None
) -> Batching:
    data, training = settings.data, settings.training
    return Batching(
        max_seq_len=data.max_seq_len,
        examples_per_step=training.global_batch_size or (None if data.zero_padding else batch_per_step),
        packs_per_step=batch_per_step or 1,
        buffer_size=data.buffer_size,
        greedy=data.greedy_intokens,
        seed=training.seed if data.shuffle else None,
        preferred_pack_tokens=CPU_PACK_TOKENS if device == "cpu" else None,
        pack_multiple=layout.replicas * layout.pipeline,
        costs=costs_of(config),
    )


def costs_of(config: ModelConfig) -> Costs:
    works = (Work(tokens=1), Work(attended=1), Work(predictors=1, edges=1))
    token, attended, scored = (training_flops(config, work, frozen=False) for work in works)
    return Costs(attended / token, scored / token)
