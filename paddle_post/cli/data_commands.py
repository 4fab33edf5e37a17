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
from paddle_post.data import Datasets, Examples, example_record, load_datasets, render_example, render_lengths
from paddle_post.data.sources import train_sources
from paddle_post.episodes.toolbox import offered_tools


def preprocess(settings: Settings, date: datetime.date) -> Datasets:
    tools = offered_tools(settings)
    datasets = load_datasets(settings, date, train=settings.training.do_train, dev=settings.evaluates, tools=tools)
    for path, folder in datasets.stores:
        logger.info("%s is prepared in %s, which can stand for it as a data path.", path, folder)
    return datasets


def inspect(settings: Settings, date: datetime.date, json_path: Path | None, rows: int) -> None:
    """Print the first `rows` training examples and the lengths. `json_path` gets every example."""
    datasets = load_datasets(settings, date, train=True, dev=False, tools=offered_tools(settings))
    examples = datasets.train
    assert examples is not None
    names = list(examples.report.get("sources", [""]))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for index in range(min(rows, len(examples))):
        example = examples[index]
        _show(render_example(example, datasets.tokenizer, colour, names[example.source]) + "\n")
    key = train_sources(settings.data, settings.task)[0].length_key
    print(render_lengths(examples.report, key, getattr(settings.data, key)))
    if json_path is not None:
        _write_examples(examples, names, json_path)


def _show(text: str) -> None:
    """Prints the text, escaping any character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _write_examples(examples: Examples, source_names: list[str], path: Path) -> None:
    try:
        with atomic_file(path) as file:
            for index in range(len(examples)):
                example = examples[index]
                record = example_record(example, source_names[example.source])
                file.write(json.dumps(record, default=repr).encode() + b"\n")  # a column may hold bytes
    except OSError as error:
        raise InputError(f"--json: cannot write {path}: {error.strerror}. Give a file in a writable folder.") from None
