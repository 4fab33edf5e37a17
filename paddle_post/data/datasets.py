"""Loads the tokenizer and the prepared splits that a run's settings describe."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jsonlines
import numpy as np

from paddle_post.arguments import DataArgument, ModelArgument, Settings
from paddle_post.common.errors import InputError
from paddle_post.common.files import atomic_file, write_json
from paddle_post.common.log import logger
from paddle_post.common.named_model import NamedModel
from paddle_post.data.holdout import Subset, hold_out
from paddle_post.data.mixture import Mixture
from paddle_post.data.offered_tools import OfferedTools
from paddle_post.data.report import REASONS, rows_text
from paddle_post.data.rows import store_rows
from paddle_post.data.sources import Source, dev_sources, train_sources
from paddle_post.data.store.preparation import prepare
from paddle_post.data.store.prepared import PreparedData
from paddle_post.data.tokens.tokenizer import ChatTokenizer

REPORT_FILES = ("data_report.json", "skipped_rows.jsonl")
_EMPTY_PROMPTS = 3840  # most batch sizes divide it

Split = PreparedData | Subset | Mixture  # each is an `Examples`


@dataclass(frozen=True)
class Datasets:
    tokenizer: ChatTokenizer
    train: Split | None
    dev: dict[str, Split]  # by name; a lone dev set is named ""
    stores: list[tuple[str, Path]] = field(default_factory=list)  # each source's path and prepared folder
    overlaps: dict[str, dict[str, int]] = field(default_factory=dict)  # of each dev set with the training data
    date: datetime.date = field(default_factory=datetime.date.today)  # the day that templates saw

    def _splits(self) -> dict[str, Split]:
        train = {} if self.train is None else {"train": self.train}
        return train | {_title(name): data for name, data in self.dev.items()}

    @property
    def source_names(self) -> list[str]:
        """The names of the sources that are mixed in any split."""
        mixtures = [split for split in self._splits().values() if isinstance(split, Mixture)]
        return list(dict.fromkeys(name for mixture in mixtures for name in mixture.names if name))

    def report(self) -> dict[str, Any]:
        """The content of data_report.json."""
        overlaps = {_title(name): counts for name, counts in self.overlaps.items()}
        return {title: data.report | overlaps.get(title, {}) for title, data in self._splits().items()}

    def write_reports(self, folder: Path) -> None:
        """Write the data report, and the list of skipped rows if there are any."""
        report_path, skipped_path = (folder / name for name in REPORT_FILES)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(report_path, self.report())
        if all(next(data.skipped_rows(), None) is None for data in self._splits().values()):
            skipped_path.unlink(missing_ok=True)
            return
        with atomic_file(skipped_path) as file, jsonlines.Writer(file, dumps=json.dumps) as writer:
            for title, data in self._splits().items():
                for entry in data.skipped_rows():
                    entry.setdefault("cause", REASONS[entry["reason"]])
                    writer.write({"split": title} | entry)


def _title(dev_name: str) -> str:
    return f"dev_{dev_name}" if dev_name else "dev"


def named_policy(model: ModelArgument) -> NamedModel:
    adapter = (model.lora_path, "lora_path") if model.lora_path else None
    return NamedModel(model.model_name_or_path, "model_name_or_path", model.model_revision, adapter)


def load_tokenizer(settings: Settings) -> ChatTokenizer:
    model, other = settings.model, settings.model.tokenizer_name_or_path
    named = NamedModel(other, "tokenizer_name_or_path") if other else named_policy(model)
    tokenizer = ChatTokenizer.load(named.tokenizer_folder, model)
    if not tokenizer.has_end_token:
        logger.warning(
            "The chat template ends a reply with %r, which is several ordinary tokens. They are scored, but "
            "generation needs that text as a stop string; add_special_tokens would make it one token.",
            tokenizer.turn_end.text,
        )
    return tokenizer


def load_datasets(
    settings: Settings,
    date: datetime.date,
    *,
    train: bool,
    dev: bool,
    as_task: str = "",
    tools: OfferedTools | None = None,
) -> Datasets:
    """Load the requested splits. `date` is the day that templates see, and `as_task` overrides the run's task.

    Prompts that await replies offer `tools`.
    """
    data, tokenizer = settings.data, load_tokenizer(settings)
    stores: list[tuple[str, Path]] = []

    def prepared(source: Source) -> PreparedData:
        source = replace(source, task=as_task or settings.task_row.reads_as or source.task)
        if source.has_prompts:
            source = replace(source, reply_room=settings.reply_room, tools=tools)
        # Do not compute the replies that this loss ignores.
        elif getattr(settings.training, "list_loss", None) == "best_worst":
            source = replace(source, options=replace(source.options, max_replies=2))  # type: ignore[call-arg]
        store = prepare(source, tokenizer, settings.cache_dir, date=date, plain_progress=settings.training.disable_tqdm)
        stores.append((source.path, store.folder))
        return store

    training: Split | None = None
    dev_sets: dict[str, Split] = {}
    if train or (dev and data.dev_fraction):
        sources = train_sources(data, settings.task)
        if tools and tools.has_environments and settings.task_row.samples_replies:
            sources = [_or_empty_prompts(source, settings) for source in sources]
        whole = list(map(prepared, sources))
        parts: Sequence[PreparedData | Subset] = whole
        if data.dev_fraction:
            parts, held = hold_out(whole, data.dev_fraction)
            logger.info("dev_fraction holds out %s", rows_text(sum(map(len, held)), "example"))
            if dev:
                named = {source.name: part for source, part in zip(sources, held, strict=True) if len(part)}
                dev_sets[""] = Mixture(named) if data.train_datasets else held[0]
        if train:
            is_drawn = data.train_datasets or (data.mix_strategy == "random" and data.num_samples_each_epoch)
            training = _mixture(sources, parts, data) if is_drawn else parts[0]
            tokenizer.keep_fallbacks(training.report)
    if dev:
        dev_sets |= {source.name: prepared(source) for source in dev_sources(data, settings.task)}
    overlaps = {
        name: _overlap(training, examples, name, _questions_column(settings, training, name))
        for name, examples in dev_sets.items()
        if training is not None
    }
    return Datasets(tokenizer, training, dev_sets, stores, overlaps, date)


def _or_empty_prompts(source: Source, settings: Settings) -> Source:
    """Without any data, the environment supplies the whole of every prompt, as in TRL."""
    training = settings.training
    if source.path != DataArgument.train_dataset_path or Path(source.path).exists():
        return source
    if training.max_steps <= 0:
        raise InputError("The run has an environment and no data, so set max_steps. Or give train_dataset_path.")
    rows: list[dict[str, Any]] = [{"prompt": ""}] * (training.global_batch_size or _EMPTY_PROMPTS)
    return replace(source, path=str(store_rows(rows, "empty_prompts", settings.cache_dir)))


def _mixture(sources: Sequence[Source], parts: Sequence[PreparedData | Subset], data: DataArgument) -> Mixture:
    named = {source.name: part for source, part in zip(sources, parts, strict=True)}
    if empty := [name for name, part in named.items() if not len(part)]:
        raise InputError(f"dev_fraction holds out every example of the source {empty[0]}. Lower it, or add rows.")
    weights = [source.weight for source in sources if source.weight]
    mixture = Mixture(named, weights, data.mix_strategy, data.num_samples_each_epoch)
    for name, report in mixture.report.get("sources", {}).items():
        logger.info(
            "%s is %.1f%% of the mix: %.3g passes over it an epoch", name, 100 * report["share"], report["epochs"]
        )
    return mixture


def _questions_column(settings: Settings, train: Split, dev_name: str) -> str:
    """Choose the column that detects overlap. An opening that every prompt shares, such as a greeting, is not one."""
    if settings.data.dev_fraction and not dev_name:
        return "groups"
    has_one_opening = settings.task_row.samples_replies and len(np.unique(train.column("prompts"))) == 1
    return "digests" if has_one_opening else "prompts"


def _overlap(train: Split, dev: Split, name: str, questions: str) -> dict[str, int]:
    examples, prompts = (_count_among(dev.column(column), train.column(column)) for column in ("digests", questions))
    if prompts or examples:
        logger.warning(
            "%s: %s of its %s are in the training data, and %s open with a question that is. "
            "Scores on them will be too optimistic.",
            *(_title(name), f"{examples:,}", rows_text(len(dev), "example"), f"{prompts:,}"),
        )
    return {"examples_in_train": examples, "prompts_in_train": prompts}


def _count_among(few: np.ndarray, many: np.ndarray) -> int:
    """Count the digests of `few` that are in `many`. A table of low bits rules out most of `many` without a sort."""
    mask = np.uint64((1 << 22) - 1)
    table = np.zeros(1 << 22, bool)
    table[few & mask] = True
    return int(np.isin(few, many[table[many & mask]]).sum())
