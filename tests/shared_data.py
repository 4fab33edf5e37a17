"""Real data that tests read in place, from a folder beside the checkout."""

from pathlib import Path

import pytest

from tests.tiers import slow

ROOT = Path(__file__).resolve().parents[1]


def smollm2():
    slow("it needs a real model from the hub")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{path} is absent; it is not part of this repository")
    return path
