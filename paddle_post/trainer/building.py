"""From a job's settings to a model on this rank."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from paddle_post import ops
from paddle_post.checkpoint.loading import load_weights
from paddle_post.common import machine
from paddle_post.common.limits import SQUARE_TOKENS
from paddle_post.common.log import logger
from paddle_post.models.blueprint import Blueprint
from paddle_post.models.config import ModelConfig
from paddle_post.models.cut import Cut
from paddle_post.models.dropout import Dropout
from paddle_post.ops import devices, gpu
from paddle_post.parallel.model import ParallelModel
from paddle_post.trainer.job import Job
from paddle_post.trainer.precision import choose_precision
from paddle_post.trainer.source import Source


class Builder:
    def __init__(self, job: Job, device: str) -> None:
        self._job, self._device = job, device
        self.precision = choose_precision(job.settings, job.ranks)
        self._head_precision = ops.FLOAT32 if job.settings.model.fp32_embeddings_and_head else self.precision

    @property
    def arithmetic(self) -> str:
        """All that decides how scores round, beyond float32's last digits."""
        if not self.precision.is_mixed:
            return self.precision.name
        return f"{self.precision.name} on {self._device}, head {self._head_precision.name}"

    def model(self, source: Source) -> ParallelModel:
        """Without its weights."""
        job = self._job
        where = f"{machine.thread_count()} CPU threads a rank" if self._device == "cpu" else "GPU"
        name = job.settings.model.model_name_or_path
        logger.info("Loading %s in %s: %s, %s.", name, self.precision.name, job.layout, where)
        self._check_attention(source.config)
        if source.raw_config.get("attention_dropout"):
            logger.info("The model's attention_dropout is turned off, so that shared tokens give exact results.")
        offloads = job.settings.training.offload_optim
        if offloads and not devices.uses_gpu_forms() and job.settings.training.device != "cpu":  # else a hint said it
            logger.warning("offload_optim has no effect: on a CPU the optimizer is in host memory already.")
        return ParallelModel(self._blueprint(source), job.layout, job.ranks, self._device, offloads)

    @contextmanager
    def reference_model(self, source: Source) -> Iterator[ParallelModel]:
        """With its weights, whose memory is given back afterwards."""
        logger.info("Loading the reference model.")
        model = ParallelModel(self._blueprint(source), self._job.layout, self._job.ranks, self._device)
        self._job.ranks.each(lambda: load_weights(model, source.tensors))
        yield model
        model.release()
        gc.collect()

    def peak_flops(self) -> float | None:
        """Of all ranks together: a CPU's measured matmul rate, or a GPU's rated one where we know it."""
        own = gpu.peak_flops(self.precision) if devices.uses_gpu_forms() else ops.matmul_rate(self.precision.name)
        rates = self._job.ranks.gather(own)
        return sum(filter(None, rates)) if all(rates) else None

    def _blueprint(self, source: Source) -> Blueprint:
        settings, config, dropout = self._job.settings, source.config, None
        if source.lora and source.lora.dropout:
            widest = max(config.width, config.ffn_width, config.heads * config.head_dim)
            dropout = Dropout(source.lora.dropout, settings.training.seed, widest)
        return Blueprint(
            config=config,
            cut=Cut(),
            max_positions=settings.data.max_seq_len,
            tiled_attention=settings.model.use_flash_attention,
            compact_mask=settings.model.use_attn_mask_start_row_indices or settings.model.use_flash_attention,
            recompute=settings.model.recompute_granularity if settings.training.recompute else None,
            precision=self.precision,
            head_precision=self._head_precision,
            lora=source.lora,
            dropout=dropout,
        )

    def _check_attention(self, config: ModelConfig) -> None:
        options, degree = self._job.settings.model, self._job.layout.tensor
        if devices.uses_gpu_forms():
            sizes = (config.heads // degree, config.kv_heads // degree, config.head_dim)
            self._job.ranks.each(lambda: gpu.check_attention(*sizes, self.precision, options.use_flash_attention))
        elif not options.use_flash_attention:
            logger.warning(
                "Attention builds a square matrix for each pack of up to %d tokens. Set use_flash_attention and "
                "use_attn_mask_start_row_indices for the same numbers in less time and memory.",
                SQUARE_TOKENS,
            )
        if options.use_flash_attention and not options.use_attn_mask_start_row_indices:
            logger.warning(
                "use_attn_mask_start_row_indices false has no effect: the tiled kernel always reads start rows."
            )
