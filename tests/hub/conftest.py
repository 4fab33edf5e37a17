import importlib
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from paddle_post.cli import main
from paddle_post.common import hub as our_hub
from tests.hub.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client with an empty cache, pointed at a mock as HF_ENDPOINT would have when it was imported."""
    server = MockHub()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    without_waits = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})  # between the client's retries
    monkeypatch.setattr(importlib.import_module("huggingface_hub.utils._http"), "time", without_waits)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()
    our_hub.start_from({})


@pytest.fixture
def command(capsys):
    """Runs one as a new process would, and gives what it printed."""

    def run(*words, status=0):
        our_hub.start_from({})
        capsys.readouterr()
        ended = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert ended == status, printed.err
        return printed

    return run
