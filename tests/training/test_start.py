"""What a job does to its process while it starts. Each test has a new one."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's heap")

TOUCHED = """
import os, time, numpy as np, psutil
os.environ["OMP_NUM_THREADS"] = "2"
from paddle_post.common import machine
size, resident = 1 << 27, lambda: psutil.Process().memory_info().rss
before = resident()
with machine.touching_pages(size):
    while resident() < before + 0.95 * size:
        time.sleep(0.01)
kept = np.ones(size // 2, np.int8)
print((resident() - before) / size)
"""

COLLECTED = """
import gc
from paddle_post.common import runtime
usual = gc.get_threshold()
runtime.own_process()
runtime.start_paddle("cpu")
print(gc.isenabled() and gc.get_threshold() == usual and gc.get_freeze_count() > 0)
"""


DEFERRED = """
import sys
from paddle_post.common import runtime
runtime.start_paddle("cpu")
was_imported, theirs = "httpx" in sys.modules, sys.modules["paddle.utils.download"].httpx.Client
import httpx
print(not was_imported and theirs is httpx.Client)
"""

REWARD = """
log = open({log!r}, "w")
def reward():
    log.write("scored")
"""

USED = """
from paddle_post.common import runtime
from paddle_post.rewards.user_code import find_function
runtime.own_process()
def run():
    found = find_function({entry!r}, "reward_funcs")
    runtime._collect_as_usual()
    found.function()
run()
"""


def output_of(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120).stdout


def test_later_arrays_lie_in_the_pages_that_were_touched():
    assert 0.9 < float(output_of(TOUCHED)) < 1.2


def test_garbage_is_collected_as_usual_once_paddle_has_started():
    assert output_of(COLLECTED).strip() == "True"


def test_paddles_http_client_is_imported_only_when_it_is_used():
    assert output_of(DEFERRED).strip() == "True"


def test_a_file_that_a_users_function_leaves_open_is_flushed_at_the_exit(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD.format(log=str(tmp_path / "log")))
    output_of(USED.format(entry=f"{tmp_path}/mine.py:reward"))
    assert (tmp_path / "log").read_text() == "scored"
