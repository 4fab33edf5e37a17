"""Compares each op with its reference, called as a run calls it. A case returns its largest relative error."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.quantization import INT8, NF4, NF4_LEVELS, Quantization
from paddle_post.doctor import recurrence_cases
from paddle_post.kernels.activation_spec import GELU, SILU, SQUARED_RELU, Activation, clamped_glu
from paddle_post.ops import cpu, devices, gpu, reference
from paddle_post.ops.gpu import hardware
from paddle_post.ops.paged import PAGE, Segments
from paddle_post.ops.parity import random_start_rows, random_tensor, relative_error, worst_error
from paddle_post.ops.tensors import without_gradients

Case = Callable[[np.random.Generator, ops.Precision], float]

_TOKENS, _WIDTH = 256, 192


def _attention(
    rng: np.random.Generator, precision: ops.Precision, tokens: int, heads: int, kv_heads: int, dim: int, tiled: bool
) -> float:
    mask = ops.ForestMask(random_start_rows(rng, tokens), None, ops.to_device)
    inputs = [random_tensor(rng, tokens, count, dim, dtype=precision.dtype) for count in (heads, kv_heads, kv_heads)]
    return worst_error(
        lambda q, k, v: ops.attention(q, k, v, mask, tiled, precision), partial(reference.attention, mask=mask), inputs
    )


def _capped_attention(rng: np.random.Generator, precision: ops.Precision) -> float:
    queries = np.r_[3, 70:110, 290:300].astype(np.int32)
    mask = ops.ForestMask(random_start_rows(rng, 300), 24, ops.to_device, queries)
    inputs = [
        random_tensor(rng, *shape, 32, dtype=precision.dtype) for shape in ((len(queries), 2), (300, 1), (300, 1))
    ]
    return worst_error(
        lambda q, k, v, sinks: ops.attention(q, k, v, mask, True, precision, sinks, 2.0),
        lambda q, k, v, sinks: reference.attention(q, k, v, mask, sinks, 2.0),
        [*inputs, random_tensor(rng, 2)],
    )


def _windowed_attention(rng: np.random.Generator, precision: ops.Precision) -> float:
    """The values are narrower than the keys, as in latent attention."""
    mask = ops.ForestMask(random_start_rows(rng, 300), 24, ops.to_device)
    inputs = [random_tensor(rng, 300, 1, dim, dtype=precision.dtype) for dim in (48, 48, 32)]
    return worst_error(
        partial(ops.attention, mask=mask, tiled=True, precision=precision),
        partial(reference.attention, mask=mask),
        inputs,
    )


def _norm(rng: np.random.Generator, precision: ops.Precision, of_heads: bool = False, frozen: int = -1) -> float:
    shape, dtype = ((_TOKENS, 3, 64), precision.dtype) if of_heads else ((_TOKENS, _WIDTH), "float32")
    inputs = [random_tensor(rng, *shape, dtype=dtype, scale=0.1), random_tensor(rng, shape[-1])]
    for index, tensor in enumerate(inputs):
        tensor.stop_gradient = index == frozen
    return worst_error(
        lambda x, weight: ops.rms_norm(x, weight, 0.01), partial(reference.rms_norm, epsilon=0.01), inputs
    )


def _add_and_norm(rng: np.random.Generator, precision: ops.Precision) -> float:
    """As a layer does it: the branches are in the matmuls' type, and the residual stream is float32."""

    def fused(residual: Tensor, branch: Tensor, weight: Tensor) -> Tensor:
        return ops.add_branch(*ops.add_rms_norm(residual, branch, weight, 0.01, 1.0, precision.dtype))

    def plain(residual: Tensor, branch: Tensor, weight: Tensor) -> Tensor:
        return residual + branch + reference.rms_norm(residual + branch, weight + 1, 0.01)

    rows = [random_tensor(rng, _TOKENS, _WIDTH, dtype=dtype) for dtype in ("float32", precision.dtype)]
    return worst_error(fused, plain, [*rows, random_tensor(rng, _WIDTH)])


def _rope(
    rng: np.random.Generator, precision: ops.Precision, splits: bool = False, pairs: int = 32, interleaved: bool = False
) -> float:
    angles = rng.uniform(-np.pi, np.pi, (100, pairs))  # fewer positions than tokens, as in any forest
    cos, sin = (ops.to_device(table.astype(np.float32)) for table in (np.cos(angles), np.sin(angles)))
    rotation = ops.Rotation(cos, sin, ops.to_device(rng.integers(100, size=_TOKENS, dtype=np.int32)), interleaved)
    turned = partial(reference.rope, rotation=rotation)
    x = random_tensor(rng, _TOKENS, 4, 64, dtype=precision.dtype)
    if not splits:
        return worst_error(partial(ops.rope, rotation=rotation), turned, [x])

    def split(x: Tensor) -> Tensor:
        parts = ops.split_qkv(x.flatten(1), 2, 1, rotation)
        return paddle.concat([part.astype("float32") for part in parts], axis=1)

    return worst_error(split, lambda x: paddle.concat([turned(x[:, :3]), x[:, 3:]], axis=1), [x])


def _with_main_grad(weight: Tensor, in_place: bool) -> Tensor:
    weight.main_grad = paddle.zeros(weight.shape, "float32") if in_place else None
    return weight


def _embedding(rng: np.random.Generator, precision: ops.Precision) -> float:
    tokens = ops.to_device(rng.integers(100, size=_TOKENS, dtype=np.int32))
    inputs = [_with_main_grad(_matrix(rng, precision, 100, True), True)]
    return worst_error(partial(ops.embedding, tokens), lambda table: table[tokens], inputs, passes=2)


def _deterministic_embedding(rng: np.random.Generator, precision: ops.Precision) -> float:
    with gpu.determinism.switched_on():
        return _embedding(rng, precision)


def _repeated_rows(rng: np.random.Generator, _precision: ops.Precision) -> float:
    """Takes repeated rows of hidden states, and of float64 scores."""
    index = ops.to_device(rng.integers(20, size=_TOKENS, dtype=np.int32))
    tables = random_tensor(rng, 20, _WIDTH), random_tensor(rng, 20, dtype="float64")
    return max(worst_error(partial(ops.take_rows, index=index), lambda x: x[index], [table]) for table in tables)


def _activation(rng: np.random.Generator, precision: ops.Precision, activation: Activation = SILU) -> float:
    x = random_tensor(rng, _TOKENS, 2 * _WIDTH, dtype=precision.name).astype(precision.dtype).detach()
    x.stop_gradient = False
    op, formula = partial(ops.activate, precision=precision, activation=activation), reference.activate
    return worst_error(op, partial(formula, activation=activation), [x])


def _experts(rng: np.random.Generator, precision: ops.Precision, adapted: bool = False) -> float:
    """Routes each token to two of four experts, and compares that with a dense formula. Expert 1 gets no token."""
    chosen, units = rng.permuted(np.tile([0, 2, 3], (_TOKENS, 1)), axis=1)[:, :2], 24
    dispatch, picks = ops.dispatch(ops.to_device(chosen, "int32"), 4), paddle.to_tensor(np.eye(4)[chosen])
    shapes = [(2 * units, _WIDTH), (_WIDTH, units)]
    weights = [random_tensor(rng, 4 * rows, columns, dtype=precision.name, scale=0.1) for rows, columns in shapes]
    for weight in weights:
        _with_main_grad(weight, True).stop_gradient = adapted
    adapter_shapes = [shape for rows, columns in shapes for shape in ((4 * 8, columns), (4 * rows, 8))]
    adapters = [random_tensor(rng, *shape, scale=0.2) for shape in adapter_shapes if adapted]

    def routed(x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor, *factors: Tensor) -> Tensor:
        matrices = ops.ExpertMatrices(gate_up, *factors[:2]), ops.ExpertMatrices(down, *factors[2:])
        return dispatch.through(ops.ExpertMLPs(4, *matrices, SILU, precision), x, gates)

    def dense(x: Tensor, gates: Tensor, *matrices: Tensor) -> Tensor:
        gate_up, down, *factors = (each.reshape([4, -1, each.shape[1]]) for each in matrices)
        if factors:
            gate_up, down = gate_up + factors[1] @ factors[0], down + factors[3] @ factors[2]
        outputs = reference.linear(reference.activate(reference.linear(x, gate_up)), down)
        return (outputs * (picks * gates.unsqueeze(2)).sum(axis=1).T.unsqueeze(2)).sum(axis=0)

    inputs = [random_tensor(rng, _TOKENS, _WIDTH, dtype=precision.dtype), random_tensor(rng, _TOKENS, 2)]
    return worst_error(routed, dense, [*inputs, *weights, *adapters], passes=2)


@without_gradients
def _cache_attention(
    rng: np.random.Generator, precision: ops.Precision, window: int | None = None, soft_cap: float | None = None
) -> float:
    """Three rows share 70 tokens, the first two share 21 more, and each has a few that only it reads."""
    runs = [(0, 3, 0, 70, 2), (0, 2, 70, 21, 1), (0, 1, 91, 1, 0), (1, 2, 91, 18, 0), (2, 3, 70, 5, 0)]
    pages, q = rng.permutation(25).astype(np.int32), random_tensor(rng, 3, 6, 80, dtype=precision.dtype)
    table = np.array([(*run[:4], 5 * number, run[4]) for number, run in enumerate(runs)])
    pools, written = [paddle.zeros([25 * PAGE, 2, 80], ops.cache_dtype(precision)) for _ in range(2)], []
    # A large bias on the keys, as in Qwen2, is too much for 16-bit scores.
    bias = ops.to_device(np.resize([200, 0, 0, 0, 0, 0, 0, 0], 80), "float32")
    for _, _, _, length, first_page, _ in table.tolist():
        slots = pages[first_page + np.arange(length) // PAGE] * PAGE + np.arange(length, dtype=np.int32) % PAGE
        written.append([random_tensor(rng, length, 2, 80, dtype=precision.dtype) for _ in range(2)])
        written[-1][0] = (written[-1][0].astype("float32") + bias).astype(precision.name).astype(precision.dtype)
        ops.cache_write(pools[0], pools[1], ops.to_device(slots), *written[-1])
    reads = Segments(table, pages, np.array([91, 108, 74]), window)
    sinks = random_tensor(rng, 6, scale=4).detach() if soft_cap else None
    actual = ops.cache_attention(q, pools[0], pools[1], reads, 80**-0.5, sinks, soft_cap)
    expected = []
    for row in range(3):
        seen = [pair for pair, run in zip(written, runs, strict=True) if run[0] <= row < run[1]]
        k, v = (
            paddle.concat([x.astype("float64") for x in side])[-(window or 0) :] for side in zip(*seen, strict=True)
        )
        expected.append(
            reference.attention(
                q.astype("float64")[row : row + 1], k, v, paddle.zeros([1, k.shape[0]]), sinks, soft_cap
            )
        )
    return relative_error(actual, paddle.concat(expected))


def _linear(
    rng: np.random.Generator, precision: ops.Precision, outputs: int = 320, in_place: bool = False, frozen: bool = False
) -> float:
    weight = _matrix(rng, precision, outputs, is_held_low=in_place or frozen)
    weight.stop_gradient = frozen
    inputs = [random_tensor(rng, _TOKENS, _WIDTH), _with_main_grad(weight, in_place)]
    return worst_error(lambda x, weight: ops.linear(x, weight, precision), reference.linear, inputs, passes=2)


def _matrix(rng: np.random.Generator, precision: ops.Precision, rows: int, is_held_low: bool) -> Tensor:
    """A matrix that is held in 16 bits can only train through a `main_grad`."""
    return random_tensor(rng, rows, _WIDTH, dtype=precision.name if is_held_low else "float32", scale=0.1)


def _quantized_linear(
    rng: np.random.Generator, precision: ops.Precision, algorithm: str, tokens: int = _TOKENS
) -> float:
    """Compares a quantized layer and its adapter with NumPy's reading of the codes."""
    form = Quantization(algorithm)
    codes = rng.integers(256, size=(320, _WIDTH // form.numbers_a_code), dtype=np.uint8).view(form.code_dtype)
    scales = rng.uniform(0.5, 1, (320, _WIDTH // form.numbers_a_scale(_WIDTH), 1)).astype(np.float32)
    levels = NF4_LEVELS[np.stack([codes >> 4, codes & 15], 2)] if algorithm == NF4 else codes / 127
    wide = paddle.to_tensor((levels.reshape(*scales.shape[:2], -1) * scales).reshape(320, _WIDTH), "float64")
    stored_scales = scales[..., 0] / np.float32(1 if algorithm == NF4 else 127)
    weight = ops.QuantizedMatrix(paddle.to_tensor(codes), paddle.to_tensor(stored_scales))
    return worst_error(
        lambda x, a, b: ops.adapted_linear(x, weight, a, b, precision),
        lambda x, a, b: reference.linear(x, wide + b @ a),
        [random_tensor(rng, tokens, _WIDTH), random_tensor(rng, 8, _WIDTH, scale=0.1), random_tensor(rng, 320, 8)],
    )


def _head_inputs(rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """An odd vocabulary, with its first and last ids among the targets."""
    targets = np.r_[0, 1002, rng.integers(1003, size=_TOKENS - 2)].astype(np.int32)
    return random_tensor(rng, _TOKENS, _WIDTH), random_tensor(rng, 1003, _WIDTH, scale=0.1), ops.to_device(targets)


def _head(
    rng: np.random.Generator,
    precision: ops.Precision,
    in_place: bool = False,
    frozen: bool = False,
    soft_cap: float | None = None,
) -> float:
    hidden, _, targets = _head_inputs(rng)
    weight = _matrix(rng, precision, 1003, is_held_low=in_place or frozen)
    weight.stop_gradient = frozen
    return worst_error(
        lambda hidden, weight: ops.token_logps(hidden, weight, targets, None, None, precision, None, soft_cap),
        partial(reference.token_logps, targets=targets, soft_cap=soft_cap),
        [hidden, _with_main_grad(weight, in_place)],
        passes=2,
    )


def _divergence(rng: np.random.Generator, precision: ops.Precision, beta: float, top_k: int = 0) -> float:
    """The teacher is narrower than the student. With `top_k`, its other tokens count as one."""
    hidden, _, _ = _head_inputs(rng)
    weight = _matrix(rng, precision, 1003, is_held_low=True)
    theirs = random_tensor(rng, _TOKENS, 64).detach(), random_tensor(rng, 1003, 64, scale=0.2).detach()
    form, factors = ops.divergence_form(range(1003), None, precision), ops.to_device(rng.random(_TOKENS), "float32")
    teacher: ops.Logits | ops.TopK = form.top_k(ops.Logits(*theirs), top_k) if top_k else ops.Logits(*theirs)
    buckets = np.eye(1003)[teacher.ids] if isinstance(teacher, ops.TopK) else None

    def probabilities(hidden: Tensor, weight: Tensor) -> Tensor:
        whole = paddle.nn.functional.softmax(hidden.astype("float64") @ weight.astype("float64").T)
        if buckets is None:
            return whole
        top = (ops.to_device(buckets, "float64") * whole.unsqueeze(1)).sum(axis=2)
        return paddle.concat([top, 1 - top.sum(axis=1, keepdim=True)], axis=1)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        s, t = probabilities(hidden, weight), probabilities(*theirs)
        m = t if beta == 1 else s if beta == 0 else beta * t + (1 - beta) * s
        return ((beta or 1) * t * (t / m).log() + (1 - beta or 1) * s * (s / m).log()).sum(axis=1)

    return worst_error(
        lambda hidden, weight: form.divergences(ops.Logits(hidden, weight), teacher, beta, factors).loss,
        plain,
        [hidden, _with_main_grad(weight, True)],
        upstream=factors,
    )


@without_gradients
def _hits(rng: np.random.Generator, precision: ops.Precision) -> float:
    hidden, weight, targets = _head_inputs(rng)
    wanted = ops.to_device(rng.integers(2, size=_TOKENS).astype(np.float32))
    hidden = hidden + paddle.gather(weight, targets) * (wanted * 12 - 6).unsqueeze(1)  # clear hits and clear misses
    logps, hits = ops.token_logps_and_hits(hidden, weight, targets, None, None, precision)
    expected = reference.token_logps(hidden.astype("float64"), weight.astype("float64"), targets)
    return max(relative_error(logps, expected), relative_error(hits, wanted))


@without_gradients
def _adamw(rng: np.random.Generator, precision: ops.Precision, offloads: bool = False) -> float:
    """In 16 bits, steps that are each too small to move a weight must add up in its master."""
    size, rate, steps = (2145, 5e-4, 300) if precision.is_mixed else (2145, 0.1, 3)
    weight = paddle.to_tensor(rng.uniform(1, 2, size), "float32").astype(precision.name)
    expected, master = weight.astype("float64"), None
    if precision.is_mixed:
        is_whole = ops.master_dtype(weight.dtype) == "float32"
        master = weight.astype("float32") if is_whole else paddle.zeros([size], "int16")
    moments = gpu.hardware.pinned_zeros([size, size]) if offloads else [paddle.zeros([size]) for _ in range(2)]
    wide = [paddle.zeros([size], "float64") for _ in range(2)]
    step = ops.AdamWStep(number=1, learning_rate=rate, beta1=0.8, beta2=0.95, epsilon=0.1, weight_decay=0.5)
    for number in range(1, steps + 1):
        this_step = replace(step, number=number, grad_scale=(1, 0.3)[number % 2], weight_decay=0.5 * (number % 3 > 0))
        grad = random_tensor(rng, size).detach() + 2
        ops.adamw_update(weight, master, grad, moments, this_step)
        reference.adamw_update(expected, grad.astype("float64"), wide, this_step)
    return max(relative_error(*pair) for pair in zip([weight, *moments], [expected, *wide], strict=True))


def _adamw_8bit(rng: np.random.Generator, _precision: ops.Precision) -> float:
    """Both sides start each step from the same codes, since rounding may tip a moment to the next one."""
    weight, codes, errors = random_tensor(rng, 2145).detach(), paddle.zeros([2145], "int16"), []
    for number in (1, 2, 3):
        step = ops.AdamWStep(number=number, learning_rate=0.5, beta1=0.8, beta2=0.95, epsilon=0.1, weight_decay=0.5)
        grad, expected, expected_codes = random_tensor(rng, 2145).detach(), weight.clone(), codes.clone()
        ops.adamw_update(weight, None, grad, [codes], step)
        reference.adamw_update(expected, grad, [expected_codes], step)
        errors += [relative_error(weight, expected), float(np.mean(codes.numpy() != expected_codes.numpy()) > 0.01)]
    return max(errors)


def _sum_squares(rng: np.random.Generator, _precision: ops.Precision) -> float:
    x = random_tensor(rng, 333, 65).detach()
    return relative_error(ops.sum_squares(x), reference.sum_squares(x))


def _sampling(rng: np.random.Generator, _precision: ops.Precision) -> float:
    """The share of draws that differ from NumPy's, with top_k 50. Every other row has top_p 0.8."""
    logits, draws, top_p = rng.standard_normal((16, 1003), np.float32), rng.random(16), np.tile([0.8, 1], 8)
    weights = np.exp(logits.astype(np.float64) / 0.7)
    best = -np.sort(-weights)[:, :50]
    last = (best.cumsum(1) < top_p[:, None] * best.cumsum(1)[:, -1:]).sum(1, keepdims=True)
    totals = (weights * (weights >= np.take_along_axis(best, last, 1))).cumsum(1)
    settings = np.array([(0.7, 50, share, 0, draw) for share, draw in zip(top_p, draws, strict=True)])
    tokens = ops.sample_tokens(ops.to_device(logits), settings)[:, 0]
    return float(np.mean(tokens.numpy() != (totals <= draws[:, None] * totals[:, -1:]).sum(1)))


def _transfer(rng: np.random.Generator, _precision: ops.Precision) -> float:
    """Sends many arrays at once, to expose a buffer that is reused too soon."""
    arrays = [rng.integers(1, 1 << 30, size=(4096, 1)[index % 2], dtype=np.int32) for index in range(64)]
    sent = [ops.to_device(array) for array in arrays]
    return float(any(not np.array_equal(tensor.numpy(), array) for tensor, array in zip(sent, arrays, strict=True)))


CASES: dict[str, Case] = {
    "attention, grouped heads of 64": partial(_attention, tokens=256, heads=6, kv_heads=2, dim=64, tiled=True),
    "attention, a long pack, heads of 128": partial(_attention, tokens=1280, heads=1, kv_heads=1, dim=128, tiled=True),
    "attention, an odd length": partial(_attention, tokens=203, heads=2, kv_heads=1, dim=80, tiled=True),
    "attention, in a window": _windowed_attention,
    "attention with sinks and a soft cap, for some queries": _capped_attention,
    "attention, square": partial(_attention, tokens=256, heads=2, kv_heads=1, dim=32, tiled=False),
    "norm": _norm,
    "norm of heads": partial(_norm, of_heads=True),
    "norm after a residual add": _add_and_norm,
    "norm, frozen input": partial(_norm, frozen=0),
    "norm, frozen weight": partial(_norm, frozen=1),
    "rope": _rope,
    "rope, from fused projections": partial(_rope, splits=True),
    "rope, on half of each head": partial(_rope, pairs=16),
    "rope, on neighbours": partial(_rope, pairs=16, interleaved=True),
    "swiglu": _activation,
    "geglu": partial(_activation, activation=GELU),
    "clamped GLU": partial(_activation, activation=clamped_glu(1.702, 1.0)),
    "squared ReLU": partial(_activation, activation=SQUARED_RELU),
    "experts": _experts,
    "experts with adapters": partial(_experts, adapted=True),
    "attention over a cache": _cache_attention,
    "attention over a cache, in a window": partial(_cache_attention, window=24),
    "attention over a cache, with sinks and a soft cap": partial(_cache_attention, soft_cap=5.0),
    **recurrence_cases.CASES,
    "embedding": _embedding,
    "AdamW": _adamw,
    "AdamW in 8 bits": _adamw_8bit,
    "linear": _linear,
    "linear, gradient in place": partial(_linear, in_place=True),
    "linear, an odd width": partial(_linear, outputs=3, in_place=True),
    "linear, frozen": partial(_linear, frozen=True),
    "linear, nf4 with an adapter": partial(_quantized_linear, algorithm=NF4),
    "linear, nf4 on a few rows": partial(_quantized_linear, algorithm=NF4, tokens=3),
    "linear, int8 with an adapter": partial(_quantized_linear, algorithm=INT8),
    "head": _head,
    "head with a soft cap": partial(_head, soft_cap=2.0),
    "head, gradient in place": partial(_head, in_place=True),
    "head, frozen": partial(_head, frozen=True),
    "head, first choices": _hits,
    "divergence from a teacher": partial(_divergence, beta=1),
    "divergence from a teacher's top tokens": partial(_divergence, beta=0.5, top_k=3),
}
# These are in float32 whatever the run's precision.
FLOAT32_CASES: dict[str, Case] = {
    "sampling": _sampling,
    "repeated rows": _repeated_rows,
    "gradient norm": _sum_squares,
    "copies to the device": _transfer,
}
GPU_CASES: dict[str, Case] = {
    "AdamW, moments in host memory": partial(_adamw, offloads=True),
    "embedding, deterministic": _deterministic_embedding,
}


def cases(precision: ops.Precision, on_gpu: bool) -> dict[str, Case]:
    return CASES if precision.is_mixed else CASES | FLOAT32_CASES | (GPU_CASES if on_gpu else {})


def precisions() -> list[ops.Precision]:
    """Those that a run can use on this device, the fastest last."""
    usable = hardware.supports if devices.uses_gpu_forms() else cpu.matmul.has_fast
    return [ops.FLOAT32, *filter(usable, map(ops.Precision, ("float16", "bfloat16")))]
