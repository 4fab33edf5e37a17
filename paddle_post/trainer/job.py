"""Everything that can be read and checked before the model is built."""

import datetime
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_post.arguments import Settings
from paddle_post.common import machine
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger, show_messages
from paddle_post.common.runtime import require_paddle, start_paddle
from paddle_post.data import Datasets, load_datasets
from paddle_post.packing import Batching
from paddle_post.parallel.layout import Layout, choose_layout, launched_rank, launched_ranks
from paddle_post.parallel.ranks import Ranks, connect
from paddle_post.trainer.source import Source, locate_model, open_source

if TYPE_CHECKING:
    from paddle_post.parallel.model import ParallelModel

# Matmuls are at full speed by this size, and activations are a quarter of what 4,096 tokens take.
_CPU_PACK_TOKENS = 768


@dataclass(frozen=True)
class Site:
    """The ranks, and how the model will lie on them."""

    ranks: Ranks
    layout: Layout
    model_folder: Path

    @classmethod
    def of(cls, settings: Settings) -> "Site":
        require_paddle()
        show_messages(logging.INFO if launched_rank() == 0 else logging.ERROR)
        ranks = connect(start_paddle(settings.training.device)) if launched_ranks() > 1 else Ranks()
        folder, config = ranks.each(lambda: locate_model(settings))
        return cls(ranks, choose_layout(settings, config, ranks.count), folder)


@dataclass(frozen=True)
class Job:
    settings: Settings
    ranks: Ranks
    layout: Layout
    datasets: Datasets
    source: Source

    @classmethod
    def prepare(cls, settings: Settings, site: Site, date: datetime.date, *, train: bool, dev: bool) -> "Job":
        ranks = site.ranks
        datasets = ranks.each(lambda: load_datasets(settings, date, train=train, dev=dev))
        seen = ranks.gather([data.fingerprint for data in filter(None, (datasets.train, *datasets.dev.values()))])
        if others := [rank for rank, prints in enumerate(seen) if prints != seen[0]]:
            raise InputError(f"Rank {others[0]} read other examples than rank 0. Give every node the same files.")
        return cls(settings, ranks, site.layout, datasets, open_source(settings, site.model_folder, datasets, ranks))

    def batching(self, device: str, batch_per_step: int | None = None) -> Batching:
        data, training = self.settings.data, self.settings.training
        counts_packs = getattr(data, "zero_padding", True)
        return Batching(
            max_seq_len=data.max_seq_len,
            examples_per_step=training.global_batch_size or (None if counts_packs else batch_per_step),
            packs_per_step=batch_per_step or 1,
            buffer_size=data.buffer_size,
            greedy=data.greedy_intokens,
            seed=training.seed if data.shuffle else None,
            preferred_pack_tokens=_CPU_PACK_TOKENS if device == "cpu" else None,
            pack_multiple=self.layout.replicas * self.layout.pipeline,
        )

    def build_model(self, device: str) -> "ParallelModel":
        """Without its weights."""
        from paddle_post.models.cut import Cut
        from paddle_post.models.decoder import Blueprint
        from paddle_post.parallel.model import ParallelModel

        options = self.settings.model
        where = f"{machine.thread_count()} CPU threads a rank" if device == "cpu" else "GPU"
        logger.info("Loading %s in float32: %s, %s.", options.model_name_or_path, self.layout, where)
        _report_attention(self.settings, device)
        if self.source.raw_config.get("attention_dropout"):
            logger.info("The model's attention_dropout is turned off, so that shared tokens give exact results.")
        plan = Blueprint(
            config=self.source.config,
            cut=Cut(),
            max_positions=self.settings.data.max_seq_len,
            tiled_attention=options.use_flash_attention,
            compact_mask=options.use_attn_mask_start_row_indices or options.use_flash_attention,
            recompute=options.recompute_granularity if self.settings.training.recompute else None,
        )
        return ParallelModel(plan, self.layout, self.ranks, device)


def _report_attention(settings: Settings, device: str) -> None:
    if device != "cpu":
        logger.warning("On a GPU, attention is the plain form with a square mask, whatever use_flash_attention says.")
    elif not settings.model.use_flash_attention:
        logger.warning(
            "Attention builds a square matrix for each pack. Set use_flash_attention and "
            "use_attn_mask_start_row_indices for the same numbers in less time and memory."
        )
    elif not settings.model.use_attn_mask_start_row_indices:
        logger.warning("use_attn_mask_start_row_indices false has no effect: the tiled kernel always reads start rows.")
