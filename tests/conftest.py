import gc
import os
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have workers of their own
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # an idle thread that spins takes a core from another test
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL's trainers would report each run
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # the oracles run their own code

from paddle_post.common import machine
from paddle_post.common.runtime import start_paddle

start_paddle("cpu")  # before a test module imports Paddle untuned
sys.modules.setdefault("kernels", None)  # or bitsandbytes, which peft imports, asks the hub for code to run

from tests.shortcuts import skip_waits_for_the_disk  # noqa: E402

skip_waits_for_the_disk()

pytest_plugins = ["tests.tiers"]

# Workers take a file at a time. These go first, so that none is left running alone at the end.
SLOW_FILES = [
    "tests/parallel/test_layouts.py",
    "tests/parallel/test_real_proportions.py",
    "tests/gpu/test_blocks.py",
    "tests/run/test_failures.py",
    "tests/parallel/test_tasks.py",
    "tests/parallel/test_experts_and_context.py",
    "tests/weights/test_real_paddlenlp.py",
    "tests/models/test_families.py",
    "tests/gpu/test_trainer.py",
    "tests/gpu/test_families.py",
    "tests/gpu/test_every_task.py",
    "tests/parallel/test_hybrids.py",
    "tests/online/test_ranks.py",
    "tests/planning/test_on_ranks.py",
]


def pytest_collection_modifyitems(items):
    place = {name: index for index, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: place.get(item.nodeid.partition("::")[0], len(place)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection goes through all of torch and transformers, which takes half a second


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton lists all of its objects as leaked


def pytest_runtest_setup():
    if torch := sys.modules.get("torch"):  # loaded after Paddle, it takes every core whatever OMP_NUM_THREADS says
        torch.set_num_threads(machine.thread_count())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def _gradients_stay_on():
    """A run that left them off would break its caller's own training."""
    yield
    if (paddle := sys.modules.get("paddle")) and not paddle.is_grad_enabled():
        paddle.set_grad_enabled(True)
        pytest.fail("This test left Paddle's gradients off.")
