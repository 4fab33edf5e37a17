"""`preprocess` and `inspect`. Neither loads weights or imports Paddle."""

import datetime
import json
import os
import sys
from pathlib import Path

from paddle_post.arguments import Settings
from paddle_post.common.errors import InputError
from paddle_post.common.files import atomic_file
from paddle_post.common.log import logger
from paddle_post.data import Datasets, example_record, load_datasets, render_example
from paddle_post.data.example import Examples


def preprocess(settings: Settings, date: datetime.date) -> Datasets:
    datasets = load_datasets(settings, date, train=settings.training.do_train, dev=settings.evaluates)
    logger.info("The prepared data is in %s", settings.cache_dir / "data")
    return datasets


def write_reports(datasets: Datasets, folder: Path) -> None:
    datasets.write_reports(folder)


def inspect(settings: Settings, date: datetime.date, json_path: Path | None, rows: int) -> None:
    """Print the first `rows` training examples and the lengths. `json_path` gets every example."""
    datasets = load_datasets(settings, date, train=True, dev=False)
    examples = datasets.train
    assert examples is not None
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for index in range(min(rows, len(examples))):
        print(render_example(examples[index], datasets.tokenizer, colour), end="\n\n")
    if json_path is not None:
        _write_examples(examples, json_path)


def _write_examples(examples: Examples, path: Path) -> None:
    try:
        with atomic_file(path) as file:
            for index in range(len(examples)):
                file.write(json.dumps(example_record(examples[index])).encode() + b"\n")
    except OSError as error:
        raise InputError(f"--json: cannot write {path}: {error.strerror}. Give a file in a writable folder.") from None
