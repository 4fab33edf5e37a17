"""One step's draws: each row's settings, its random number, and the tokens that a repetition penalty lowers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.data.rollout import TokenLogprob
from paddle_post.inference.sampling import Sampling
from paddle_post.models.heads import LanguageModelHead
from paddle_post.ops.gpu import sampling as gpu_sampling

_SHORTEST_SEEN = 1 << 16  # the list of seen tokens is padded to a few sizes, which the allocator can reuse


class Draw(NamedTuple):
    sampling: Sampling
    uniform: float
    seen: Sequence[int]  # distinct tokens; none without a repetition penalty
    logprobs: int | None = None  # as in `Prompt`


_PADDING = Draw(Sampling(temperature=0), 0, ())


class Draws:
    def __init__(self, draws: Sequence[Draw], rows: int) -> None:
        """The rows beyond `draws` are padding."""
        draws = [*draws, *[_PADDING] * (rows - len(draws))]
        self._settings = np.array([(s.temperature, s.top_k, s.top_p, s.min_p, u) for s, u, *_ in draws], np.float64)
        self._top = max((draw.logprobs for draw in draws if draw.logprobs is not None), default=None)
        self.columns = 2 if self._top is None else 3 + 2 * self._top  # of the result of `tokens`
        self._counts = np.array([len(draw.seen) for draw in draws])
        if self._counts.any():
            self._penalties = np.array([draw.sampling.repetition_penalty for draw in draws], np.float32)
            self._seen = np.concatenate([np.asarray(draw.seen, np.int32) for draw in draws])

    def to_upload(self) -> list[np.ndarray]:
        """What the GPU's kernels read, in int32. It travels with the step's one upload."""
        if not gpu_sampling.has_kernels():
            return []
        settings = self._settings.view(np.int32).ravel()
        if not self._counts.any():
            return [settings]
        ends = 3 * len(self._counts) + self._counts.cumsum()
        header = np.column_stack([ends - self._counts, ends, self._penalties.view(np.int32)])
        padding = np.zeros(max(1 << int(ends[-1]).bit_length(), _SHORTEST_SEEN) - ends[-1], np.int32)
        return [settings, np.concatenate([header.ravel(), self._seen, padding], dtype=np.int32)]

    def tokens(self, states: Tensor, uploaded: Sequence[Tensor], head: LanguageModelHead) -> Tensor:
        """Samples as `ops.sample_tokens` does. `uploaded` holds the arrays of `to_upload` on the device.

        If a row asks for log-probs, further columns have the token's, and then those and the ids of the likeliest.
        """
        logits = head.logits(states)
        if self._top is None:
            return self._drawn(logits, uploaded)
        logps = _log_softmax(logits)  # first, as a penalty may overwrite the logits
        drawn = self._drawn(logits, uploaded)
        tokens = drawn.split(2, axis=1)[0].clip(min=0).astype("int64")
        found = [paddle.take_along_axis(logps, tokens, axis=1), *(paddle.topk(logps, self._top) if self._top else ())]
        return paddle.concat([drawn, *(x.astype("float64") for x in found)], axis=1)

    def _drawn(self, logits: Tensor, uploaded: Sequence[Tensor]) -> Tensor:
        if self._counts.any():
            logits = gpu_sampling.penalize(logits, uploaded[1]) if uploaded else self._penalized(logits)
        if uploaded:
            return gpu_sampling.sample_tokens(logits, self._settings, uploaded[0])
        return ops.sample_tokens(logits, self._settings)

    def _penalized(self, logits: Tensor) -> Tensor:
        rows = np.repeat(np.arange(len(self._counts)), self._counts)
        places, factors = ops.to_device(rows * logits.shape[1] + self._seen), ops.to_device(self._penalties[rows])
        flat = logits.flatten()
        seen = paddle.gather(flat, places)
        lowered = paddle.where(seen < 0, seen * factors, seen / factors)
        return paddle.scatter(flat, places, lowered).reshape(logits.shape)


def _log_softmax(logits: Tensor) -> Tensor:
    if ops.devices.uses_gpu_forms():
        return paddle.nn.functional.log_softmax(logits, axis=1)
    # On a CPU, Paddle's own op takes about 0.2 s for each row of a vocabulary.
    shifted = logits - logits.max(axis=1, keepdim=True)
    return shifted - shifted.exp().sum(axis=1, keepdim=True).log()


def token_logprob(token: int, columns: Sequence[float], count: int) -> TokenLogprob:
    """Reads a row's further columns from `Draws.tokens`, and keeps `count` of the likeliest tokens."""
    logprob, *top = columns
    logps, ids = top[:count], top[len(top) // 2 :][:count]
    return TokenLogprob(token, logprob, list(zip(map(int, ids), logps, strict=True)))
