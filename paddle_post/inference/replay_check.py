"""Compare replayed decoding steps with eager ones, on a few of a model's layers with random weights."""

from dataclasses import replace

import numpy as np
import paddle

from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.inference.demand import Demand
from paddle_post.inference.kv_cache import KeyValueCache
from paddle_post.inference.pages import page_pools
from paddle_post.inference.steps import Stepper
from paddle_post.kernels.checking import relative_error
from paddle_post.models.config import DecoderConfig
from paddle_post.ops.tensors import without_gradients
from paddle_post.parallel.decoding import Decoding
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.layout import Layout

_VOCABULARY, _ROWS = 256, 3


@without_gradients
def replay_error(config: DecoderConfig, steps: int = 20) -> float:
    """The relative error of the final states, which is 0 where graphs work. A capture that fails raises or crashes.

    `config` is that of a model on one rank. One layer of each kind is kept, with its adapters and its quantization.
    """
    layers = config.spec.layers[: config.spec.last_with_keys + 1]
    kinds = {(layer.mixer.cache(1), type(layer.feed_forward)): layer for layer in layers}
    spec = replace(config.spec, layers=tuple(kinds.values()), vocab_size=_VOCABULARY)
    engine = Engine(
        replace(config, spec=spec, max_positions=steps, frozen=True, _rope_tables={}), Layout(), ONE_PROCESS
    )
    for weight in engine.model.parameters():
        # A quantized matrix's codes and scales are small too, or its products would overflow float16.
        scale = spec.width**-0.5 if weight.ndim == 2 else 1.0
        values = (
            paddle.randn(weight.shape) * scale if weight.is_floating_point() else paddle.randint(3, shape=weight.shape)
        )
        weight.copy_(values.astype(weight.dtype), False)
    tokens = np.random.default_rng(0).integers(_VOCABULARY, size=(steps, _ROWS))
    with engine.decoding() as model:
        return relative_error(_states(model, tokens, replays=True), _states(model, tokens, replays=False))


def _states(model: Decoding, tokens: np.ndarray, replays: bool) -> np.ndarray:
    cache = KeyValueCache(page_pools(model, Demand(0, [1], [len(tokens)] * _ROWS, _ROWS), 0))
    prompt, stepper = cache.open(cache.open(None, 0), 0), Stepper(model, cache, replays)
    for pool, pages in prompt.pages.items():  # a state of zeros, other than the one that a step's padding writes
        pages.extend(pool.take(pool.spec.is_state))
    rows = [cache.open(prompt, len(tokens)) for _ in range(_ROWS)]
    states = [stepper.step(rows, each, [False] * _ROWS, ())[0].astype("float32").numpy() for each in tokens.tolist()]
    stepper.drop_graphs()
    return np.stack(states)
