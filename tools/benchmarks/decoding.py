"""The time of a token in decoding, beside the least that this machine's memory and arithmetic allow."""

import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import measure_call
from paddle_post.common import machine
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampling import Sampling

_REPLIES, _PROMPT_TOKENS, _NEW_TOKENS = (1, 8, 16, 64), 128, 48
_STREAMED_BYTES = 1 << 30  # far more than any cache holds


def compare(model: Path, precision: str) -> None:
    bandwidth = measure_call("decoding", "torch_bandwidth").result
    flops = 1e9 * measure_call("matmul", "torch_rate", precision=precision).result
    print(f"  torch reads memory at {bandwidth / 1e9:.1f} GB/s, and multiplies at {flops / 1e9:.0f} GFLOP/s")
    count, size, seconds = measure_call("decoding", "time_tokens", folder=model, precision=precision).result
    for replies, taken in zip(_REPLIES, seconds, strict=True):
        reading, multiplying = size / bandwidth, 2 * count * replies / flops
        print(
            f"  {replies} replies: {1e3 * taken:.1f} ms a step, {replies / taken:.0f} tokens/s. Reading the weights "
            f"takes {1e3 * reading:.1f} ms, and multiplying by them {1e3 * multiplying:.1f}"
        )


def torch_bandwidth() -> float:
    """In bytes a second."""
    import torch

    torch.set_num_threads(machine.thread_count())
    values, ends = torch.ones(_STREAMED_BYTES // 4), [time.perf_counter()]
    for _ in range(9):
        values.sum()
        ends.append(time.perf_counter())
    return _STREAMED_BYTES / _median_gap(ends)


def time_tokens(folder: str, precision: str) -> tuple[int, int, list[float]]:
    """The number of weights, their bytes, and the seconds of a step for each number of replies to one prompt."""
    model = LanguageModel(folder, InferenceOptions(device="cpu", dtype=precision))
    from paddle_post.inference.generation import complete  # imports Paddle, which had to be started first

    ids, seconds = np.arange(100, 100 + _PROMPT_TOKENS, dtype=np.int32), []
    for replies in _REPLIES:
        prompts = [
            Prompt(ids=ids, max_new_tokens=_NEW_TOKENS, stop_ids=frozenset(), sampling=Sampling(), seed=(seed,))
            for seed in range(replies)
        ]
        seconds.append(_median_gap([time.perf_counter() for _ in complete(model.prefiller, prompts, replies)]))
    weights = [(int(weight.size), weight.element_size()) for weight in model.prefiller.decoder.parameters()]
    return sum(count for count, _ in weights), sum(count * size for count, size in weights), seconds


def _median_gap(times: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(times))
