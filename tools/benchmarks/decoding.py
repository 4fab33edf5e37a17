"""The time of a token in decoding, beside llama.cpp and the least that memory and arithmetic allow."""

import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.measure import measure_call
from paddle_post.common import machine
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampling import Sampling

_REPLIES, _PROMPT_TOKENS, _NEW_TOKENS = (1, 8, 64), 128, 48
_STREAMED_BYTES = 1 << 30  # far more than any cache holds


def compare(model: Path, precision: str, runs: int, llama_cpp: Path | None, work: Path) -> None:
    """`llama_cpp` is a folder of its programs. Its runs take turns with ours."""
    bandwidth = measure_call("decoding", "torch_bandwidth").result
    flops = 1e9 * measure_call("matmul", "torch_rate", precision=precision).result
    print(f"  torch reads memory at {bandwidth / 1e9:.1f} GB/s, and multiplies at {flops / 1e9:.0f} GFLOP/s")
    peer = llama_cpp and LlamaCpp(llama_cpp, model, work, _REPLIES, _PROMPT_TOKENS, _NEW_TOKENS)
    ours, theirs = [], []
    for _ in range(max(runs, 1)):
        count, size, seconds = measure_call("decoding", "time_tokens", folder=model, precision=precision).result
        ours.append(seconds)
        theirs.append(peer.seconds() if peer else [])
    for place, replies in enumerate(_REPLIES):
        taken, reading, multiplying = [run[place] for run in ours], size / bandwidth, 2 * count * replies / flops
        print(
            f"  {replies} replies: {_spread(taken)} a step, {replies / median(taken):.0f} tokens/s. Reading the "
            f"weights takes {1e3 * reading:.1f} ms, and multiplying by them {1e3 * multiplying:.1f}"
        )
        if peer:
            peers = [run[place] for run in theirs]
            print(
                f"    llama.cpp: {_spread(peers)}, with {' '.join(peer.variants[replies])}. "
                f"We are {median(peers) / median(taken):.2f} times as fast"
            )


def _spread(seconds: list[float]) -> str:
    return f"{1e3 * median(seconds):.1f} ms ({1e3 * min(seconds):.1f} to {1e3 * max(seconds):.1f})"


def torch_bandwidth() -> float:
    """In bytes a second."""
    import torch

    torch.set_num_threads(machine.thread_count())
    values, ends = torch.ones(_STREAMED_BYTES // 4), [time.perf_counter()]
    for _ in range(9):
        values.sum()
        ends.append(time.perf_counter())
    return _STREAMED_BYTES / median(later - earlier for earlier, later in pairwise(ends))


def time_tokens(folder: str, precision: str) -> tuple[int, int, list[float]]:
    """The number of weights, their bytes, and the mean seconds of a step for each number of replies to one prompt."""
    model = LanguageModel(folder, InferenceOptions(device="cpu", dtype=precision))
    from paddle_post.inference.generation import complete  # imports Paddle, which had to be started first

    ids, seconds = np.arange(100, 100 + _PROMPT_TOKENS, dtype=np.int32), []
    for replies in _REPLIES:
        prompts = [
            Prompt(ids=ids, max_new_tokens=1 + _NEW_TOKENS, stop_ids=frozenset(), sampling=Sampling(), seed=(seed,))
            for seed in range(replies)
        ]
        ends = [time.perf_counter() for _ in complete(model.prefiller, prompts, replies)]  # the first is the prompt's
        seconds.append((ends[-1] - ends[0]) / _NEW_TOKENS)
    weights = [(int(weight.size), weight.element_size()) for weight in model.prefiller.decoder.parameters()]
    return sum(count for count, _ in weights), sum(count * size for count, size in weights), seconds
