"""Weights that no file holds: rows for added tokens, a new adapter or reward head, and random ones for timing."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from paddle_post.models.block_specs import EMBEDDING, SCORE, VOCABULARY_TABLES
from paddle_post.models.lora import LORA_A, LORA_B, Lora
from paddle_post.models.placement import Readable, Region, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.paddlenlp.views import Constant

_ROWS_AT_ONCE = 4096
_RANDOM_ROWS = 256


@dataclass(frozen=True)
class _Grown:
    """New rows are the mean of the old, so that they start as unremarkable tokens and barely move the softmax."""

    old: Readable
    shape: tuple[int, ...]

    def read(self, region: Region = ()) -> np.ndarray:
        rows, columns = (*region, slice(None), slice(None))[:2]
        start, stop, _ = rows.indices(self.shape[0])
        count = self.old.shape[0]
        kept = self.old.read((slice(min(start, count), min(stop, count)), columns))
        if stop <= count:
            return kept
        parts = (self.old.read((slice(at, at + _ROWS_AT_ONCE), columns)) for at in range(0, count, _ROWS_AT_ONCE))
        mean = sum(part.sum(axis=0, dtype=np.float64) for part in parts) / count
        return np.concatenate([kept, np.tile(mean, (stop - max(start, count), 1))], dtype=np.float32)


def with_vocabulary(tensors: Tensors, size: int) -> Tensors:
    added = size - tensors[EMBEDDING].shape[0]
    return {
        name: _Grown(tensor, (tensor.shape[0] + added, tensor.shape[1]))
        if name in VOCABULARY_TABLES and added > 0
        else tensor
        for name, tensor in tensors.items()
    }


@dataclass(frozen=True)
class _Random:
    """Random weights that depend on the seed and the tensor's name. Fixed runs of rows make every layout agree."""

    seed: int
    name: str
    shape: tuple[int, ...]

    def read(self, region: Region = ()) -> np.ndarray:
        if self.name.endswith(".A_log"):  # so that states last, for from a few tokens to a hundred
            return np.linspace(-5, -1, self.shape[0], dtype=np.float32)[region]
        if len(self.shape) == 3:  # a convolution's taps
            return self._generator(0).uniform(-0.5, 0.5, self.shape).astype(np.float32)[region]
        if len(self.shape) == 1:
            return np.ones(self.shape, np.float32)[region]
        if self.name.endswith(LORA_A):  # as peft draws it
            return (self._generator(0).uniform(-1, 1, self.shape) / math.sqrt(self.shape[1])).astype(np.float32)[region]
        rows, columns = (*region, slice(None), slice(None))[:2]
        (start, stop, _), each = rows.indices(self.shape[0]), min(_RANDOM_ROWS, self.shape[0])
        runs = range(start // each, -(-stop // each))
        values = np.concatenate(
            [self._generator(run).standard_normal((each, self.shape[1]), np.float32) for run in runs]
        )
        return values[start % each :][: stop - start, columns] * np.float32(0.02)

    def _generator(self, run: int) -> np.random.Generator:
        return np.random.default_rng((self.seed, zlib.crc32(self.name.encode()), *[run] * (run > 0)))


def random_weights(spec: ModelSpec, seed: int) -> Tensors:
    return {name: _Random(seed, name, shape) for name, shape in spec.tensor_shapes().items()}


def fresh_reward_head(spec: ModelSpec, seed: int) -> dict[str, Readable]:
    return {SCORE: _Random(seed, SCORE, (1, spec.width))}


def fresh_adapter(lora: Lora, spec: ModelSpec, seed: int) -> Tensors:
    """B is zero, so the model starts as its base."""
    return {
        name: Constant(0.0, shape) if name.endswith(LORA_B) else _Random(seed, name, shape)
        for name, shape in lora.tensor_shapes(spec).items()
        if name not in lora.trained
    }
