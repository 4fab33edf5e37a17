"""From a run's settings to its tokenizer and its prepared splits."""

import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.common.files import write_json
from paddle_post.common.hub import model_folder
from paddle_post.data.example import Examples
from paddle_post.data.preparation import prepare
from paddle_post.data.tokenizer import ChatTokenizer

REPORT_FILES = ("data_report.json", "skipped_rows.jsonl")


@dataclass(frozen=True)
class Datasets:
    tokenizer: ChatTokenizer
    train: Examples | None
    dev: dict[str, Examples]  # by name; a lone dev set is named ""

    def report(self) -> dict[str, Any]:
        """The content of data_report.json."""
        splits = {"train": self.train} | {f"dev_{name}" if name else "dev": data for name, data in self.dev.items()}
        return {name: data.report for name, data in splits.items() if data is not None}

    def write_reports(self, folder: Path) -> None:
        write_json(folder / REPORT_FILES[0], self.report())


def load_datasets(settings: Settings, date: datetime.date, *, train: bool, dev: bool) -> Datasets:
    """Reads only the splits asked for. `date` is the day that templates see."""
    model, data = settings.model, settings.data
    if model.tokenizer_name_or_path:
        folder = model_folder(model.tokenizer_name_or_path, "tokenizer_name_or_path")
    else:
        folder = model_folder(model.model_name_or_path, "model_name_or_path")
    tokenizer = ChatTokenizer.load(folder)

    def prepared(key: str) -> Examples:
        plain = settings.training.disable_tqdm
        return prepare(getattr(data, key), key, tokenizer, data, settings.cache_dir, date=date, plain_progress=plain)

    return Datasets(
        tokenizer,
        train=prepared("train_dataset_path") if train else None,
        dev={"": prepared("dev_dataset_path")} if dev else {},
    )
