import datetime
import itertools
import logging
from pathlib import Path

import pytest

from paddle_post.arguments.groups import DPODataArgument
from paddle_post.common.hub import model_folder
from paddle_post.common.log import logger
from paddle_post.data import ChatTokenizer, prepare
from tests.data.helpers import jsonl, write_tokenizer
from tests.shared_data import SMOLLM2


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(SMOLLM2, "model_name_or_path")


@pytest.fixture(scope="session")
def smol(smol_folder):
    return ChatTokenizer.load(smol_folder)


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return ChatTokenizer.load(write_tokenizer(tmp_path_factory.mktemp("chatml")))


@pytest.fixture
def make_tokenizer(tmp_path):
    numbers = itertools.count()
    return lambda *args, **options: ChatTokenizer.load(
        write_tokenizer(tmp_path / f"tokenizer{next(numbers)}", *args, **options)
    )


@pytest.fixture
def run(tmp_path, chatml):
    """Prepare a list of rows, a file's text or bytes, or a path."""

    def run(source, tokenizer=chatml, date=datetime.date(2024, 3, 9), **settings):
        path = source if isinstance(source, Path) else tmp_path / "rows.jsonl"
        if path is not source:
            content = jsonl(source) if isinstance(source, list) else source
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = DPODataArgument(**settings)
        return prepare(str(path), "train_dataset_path", tokenizer, data, tmp_path / "cache", date=date)

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
