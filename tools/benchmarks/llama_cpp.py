"""llama.cpp as the peer in decoding. Its benchmark computes every reply's logits, but draws no tokens from them."""

import json
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from benchmarks.measure import measure
from paddle_post.common import machine

PROGRAMS = _BENCH, _CONVERTER = "llama-batched-bench", "convert_hf_to_gguf.py"
_VARIANTS = [("--flash-attn", *each) for each in product(("on", "off"), ("--kv-unified", "--no-kv-unified"))]


class LlamaCpp:
    def __init__(
        self, programs: Path, model: Path, work: Path, replies: Sequence[int], prompt_tokens: int, new_tokens: int
    ) -> None:
        """Converts the model, and tries each variant once to find the fastest for each number of replies."""
        file, threads = work / "model.gguf", machine.thread_count()
        measure([sys.executable, programs / _CONVERTER, model, "--outfile", file, "--outtype", "auto"])
        self._command: list[object] = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]  # huge pages, as we have
        self._command += [programs / _BENCH, "-m", file, "-t", threads, "-tb", threads, "--output-format", "jsonl"]
        self._command += ["--no-mmap", "-pps", "-npp", prompt_tokens, "-ntg", new_tokens]
        self._tokens, self._new_tokens = prompt_tokens + new_tokens, new_tokens
        self.variants = {count: min(_VARIANTS, key=lambda each: self._seconds(count, each)) for count in replies}

    def seconds(self) -> list[float]:
        """Of a step, for each number of replies."""
        return [self._seconds(count, variant) for count, variant in self.variants.items()]

    def _seconds(self, replies: int, variant: Sequence[str]) -> float:
        output = measure([*self._command, *variant, "-npl", replies, "-c", replies * self._tokens]).output
        line = next(line for line in output.splitlines() if '"t_tg"' in line)
        return float(json.loads(line[line.index("{") :])["t_tg"]) / self._new_tokens
