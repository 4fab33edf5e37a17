"""Everything that can be read and checked before the model is built."""

import datetime
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paddle_post.arguments import DPOTrainingArguments, Settings
from paddle_post.arguments.loss_types import needs_reference
from paddle_post.common.errors import InputError
from paddle_post.common.log import show_messages
from paddle_post.common.runtime import require_paddle, start_paddle
from paddle_post.data import Datasets, load_datasets
from paddle_post.objectives import Objective, objective_for
from paddle_post.packing import Batching
from paddle_post.parallel.layout import Layout, choose_layout, launched_rank, launched_ranks
from paddle_post.parallel.ranks import Ranks, connect
from paddle_post.scoring.prepared import Prepared
from paddle_post.trainer.batching import batching_for
from paddle_post.trainer.pinning import agree_on_commits, at_commits
from paddle_post.trainer.source import Source, locate_model, open_reference, open_source


@dataclass(frozen=True)
class Site:
    """The ranks, and how the model will lie on them."""

    ranks: Ranks
    layout: Layout
    model_folder: Path
    commits: dict[str, str]  # of the hub's models and data sets

    @classmethod
    def of(
        cls, settings: Settings, recorded_commits: dict[str, str] | None = None, ranks: Ranks | None = None
    ) -> "Site":
        require_paddle()
        show_messages(logging.INFO if launched_rank() == 0 else logging.ERROR)
        ranks = ranks or (connect(start_paddle(settings.training.device)) if launched_ranks() > 1 else Ranks())
        commits = agree_on_commits(settings, recorded_commits or {}, ranks)
        folder, config = ranks.each(lambda: locate_model(settings))
        return cls(ranks, choose_layout(settings, config, ranks.count), folder, commits)


@dataclass(frozen=True)
class Job:
    settings: Settings
    ranks: Ranks
    layout: Layout
    datasets: Datasets
    source: Source
    reference: Source | None  # a separate one

    @classmethod
    def prepare(cls, settings: Settings, site: Site, date: datetime.date, *, train: bool, dev: bool) -> "Job":
        ranks = site.ranks
        settings = ranks.each(lambda: at_commits(settings))
        datasets = ranks.each(lambda: load_datasets(settings, date, train=train, dev=dev))
        seen = ranks.gather([data.fingerprint for data in filter(None, (datasets.train, *datasets.dev.values()))])
        if others := [rank for rank, prints in enumerate(seen) if prints != seen[0]]:
            raise InputError(f"Rank {others[0]} read other examples than rank 0. Give every node the same files.")
        source, reference = open_source(settings, site.model_folder, datasets, ranks), None
        is_read = not isinstance(settings.training, DPOTrainingArguments) or needs_reference(settings.training)
        if getattr(settings.model, "ref_model_name_or_path", None) and is_read:
            reference = open_reference(settings, datasets, ranks)
            try:
                choose_layout(settings, reference.config, ranks.count)
            except InputError as error:
                raise InputError(f"ref_model_name_or_path is cut like the policy, and cannot be: {error}") from None
        return cls(settings, ranks, site.layout, datasets, source, reference)

    @cached_property
    def objective(self) -> Objective:
        """This and the two below need Paddle to be started."""
        return objective_for(self.settings, self.datasets)

    @cached_property
    def train(self) -> Prepared | None:
        return None if self.datasets.train is None else Prepared(self.datasets.train, self.objective)

    @cached_property
    def dev(self) -> dict[str, Prepared]:
        return {name: Prepared(data, self.objective) for name, data in self.datasets.dev.items()}

    def batching(self, device: str, batch_per_step: int | None = None) -> Batching:
        return batching_for(self.settings, self.source.config, self.layout, device, batch_per_step)
