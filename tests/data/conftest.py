import datetime
import functools
import itertools
import json
import logging
from pathlib import Path

import pytest

from paddle_post.arguments import TASKS, load_settings
from paddle_post.common.hub import model_folder
from paddle_post.common.log import logger
from paddle_post.data import ChatTokenizer, load_datasets
from paddle_post.data.sources import Source
from paddle_post.data.store.preparation import prepare
from tests.data.helpers import jsonl, real_template, write_tokenizer
from tests.shared_data import smollm2


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(smollm2(), "model_name_or_path")


@pytest.fixture(scope="session")
def smol(smol_folder):
    return ChatTokenizer.load(smol_folder)


@pytest.fixture(scope="session")
def chatml_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("chatml"))


@pytest.fixture(scope="session")
def chatml(chatml_folder):
    return ChatTokenizer.load(chatml_folder)


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """A tokenizer with one of TRL's templates, and its folder."""

    @functools.cache
    def shipped(name):
        template = real_template(name)
        folder = write_tokenizer(tmp_path_factory.mktemp(name), template, plain_tokens=["<think>", "</think>"])
        return ChatTokenizer.load(folder), folder

    return shipped


@pytest.fixture
def make_tokenizer(tmp_path):
    numbers = itertools.count()
    return lambda *args, **options: ChatTokenizer.load(
        write_tokenizer(tmp_path / f"tokenizer{next(numbers)}", *args, **options)
    )


@pytest.fixture
def run(tmp_path, chatml):
    """Prepare a list of rows, a file's text or bytes, or a path."""

    def run(source, tokenizer=chatml, date=datetime.date(2024, 3, 9), task="dpo", **settings):
        path = source if isinstance(source, Path) else tmp_path / "rows.jsonl"
        if path is not source:
            content = jsonl(source) if isinstance(source, list) else source
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = TASKS[task].data(**settings)
        return prepare(Source(str(path), "train_dataset_path", task, data), tokenizer, tmp_path / "cache", date=date)

    return run


@pytest.fixture
def sft(run):
    return lambda *args, **settings: run(*args, task="sft", **settings)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write rows, text or bytes in an empty working directory, and give the name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        content = jsonl(content) if isinstance(content, list) else content
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def configure(write, chatml_folder):
    """Settings as a config file with these keys gives them."""

    def configure(task="sft", **keys):
        keys = {"model_name_or_path": str(chatml_folder), "cache_dir": "cache", **keys}
        return load_settings([write("config.json", json.dumps(keys))], task)

    return configure


@pytest.fixture
def load(configure):
    def load(task="sft", **keys):
        settings = configure(task, **keys)
        return load_datasets(settings, datetime.date(2024, 3, 9), train=True, dev=settings.evaluates)

    return load


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
