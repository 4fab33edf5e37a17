import logging
from pathlib import Path

import pytest

from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in an empty working directory, and give its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def load():
    """Load a command line, with the one required key added."""
    return lambda *argv: load_settings([*argv, "--model_name_or_path", "some/model"])


@pytest.fixture
def refused(load):
    """The message that a command line is refused with."""

    def refused(*argv):
        with pytest.raises(InputError) as error:
            load(*argv)
        return str(error.value)

    return refused


@pytest.fixture
def messages():
    """What is logged. `caplog` would miss it once a command has stopped the logger from propagating."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
