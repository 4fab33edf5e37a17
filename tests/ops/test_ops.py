"""Each fast form against its reference in float64, forward and backward, at every vector width."""

import ctypes
import math
from functools import partial

import numpy as np
import paddle
import pytest
import torch
from platformdirs import user_cache_path
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.common.quantization import NF4_LEVELS
from paddle_post.doctor import op_cases, recurrence_cases
from paddle_post.kernels.activation_spec import GELU, SQUARED_RELU, clamped_glu
from paddle_post.ops import cpu, parity, reference
from paddle_post.ops.cpu import build, head, linear, native
from paddle_post.ops.cpu.matmul import matmul, operand, rounded
from paddle_post.ops.gradients import flattened, recipe_of
from paddle_post.ops.parity import worst_error

HAS_BFLOAT16, BFLOAT16 = machine.has_bfloat16(), ops.Precision("bfloat16")


@pytest.fixture(
    scope="module", params=["this CPU", "4 lanes", "another width, own threads", "no compiler"], autouse=True
)
def kernels(request):
    if request.param == "this CPU":
        library = native.library()
        assert library is not None
    elif request.param == "no compiler":
        library = None
    else:
        other = {"avx512": build.INSTRUCTION_SETS["avx2"]}.get(machine.instruction_set(), "-DLANES=16")
        # Without an instruction set's flags, the compiler builds wide vectors from narrow ones.
        flags = ("-DLANES=4" if request.param == "4 lanes" else other) + " -O1"
        folder = user_cache_path("paddle-post") / "kernels"
        path = folder / build.library_name(flags)
        library = native.load(path if path.exists() else build.compile_library(flags, folder))
        pool = None if "own threads" in request.param else native.bundled("libiomp5.so", "GOMP_parallel")
        library.use_threads(pool, ctypes.c_int64(2 if pool else 5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "library", lambda: library)
        patch.setattr(machine, "has_bfloat16", lambda: request.param == "this CPU" and HAS_BFLOAT16)
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def plain_linear(x, weight):
    return x @ weight.T


def assert_matches(fast, plain, *arrays):
    results = []
    for function, dtype in ((fast, "float32"), (plain, "float64")):
        inputs = [paddle.to_tensor(array, dtype, stop_gradient=False) for array in arrays]
        output = function(*inputs)
        output.backward(paddle.to_tensor(normal(*output.shape, seed=9), dtype))
        results.append([output.numpy(), *(tensor.grad.numpy() for tensor in inputs)])
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * max(np.abs(expected).max(), 1), equal_nan=False)


def random_start_rows(tokens, seed, climb):
    """A random forest in preorder; `climb` is the chance that a token is no child of the one before."""
    rng, ends, open_path = np.random.default_rng(seed), np.full(tokens, tokens, np.int32), []
    for token in range(tokens):
        if open_path and rng.random() < climb:
            depth = rng.integers(0, len(open_path))
            ends[open_path[depth:]], open_path = token, open_path[:depth]
        open_path.append(token)
    return ends


@pytest.mark.parametrize("climb", [0, 0.02, 0.5])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 2), (33, 4, 2, 8), (64, 2, 2, 64), (331, 9, 3, 22), (200, 4, 1, 128)])
def test_attention(sizes, climb):
    tokens, heads, kv_heads, dim = sizes
    mask = ops.ForestMask(random_start_rows(tokens, tokens, climb))
    q, k, v = (
        3 * normal(tokens, heads, dim),
        normal(tokens, kv_heads, dim, seed=1),
        normal(tokens, kv_heads, dim, seed=2),
    )
    assert_matches(lambda *x: ops.attention(*x, mask, True), lambda *x: reference.attention(*x, mask), q, k, v)
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in (q / 3, k, v)]
    if tokens > 1:  # a lone token has no gradient for its query or key
        low = partial(ops.attention, mask=mask, tiled=True, precision=BFLOAT16)
        assert worst_error(low, partial(reference.attention, mask=mask), inputs) < 1e-2


@pytest.mark.parametrize("way", ["PAIRS", "ROUNDED_SINGLE"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_in_bfloat16_gives_a_linear_its_result_again(way, dtype, monkeypatch):
    if not machine.has_bfloat16():
        pytest.skip("needs the CPU's bfloat16")
    monkeypatch.setattr(cpu.attention, "arithmetic", lambda _precision: cpu.matmul.Arithmetic[way])
    mask, shapes = ops.ForestMask(random_start_rows(150, 0, 0.01)), [(150, 4, 41), (150, 2, 41), (150, 2, 72), (9, 288)]

    def fast(q, k, v, weight):
        rows = flattened(ops.attention(*(x.astype(dtype) for x in (q, k, v)), mask, True, BFLOAT16))
        assert [kept.dtype for kept in recipe_of(rows).inputs] == [paddle.bfloat16]
        return ops.linear(rows, weight, BFLOAT16)

    def plain(q, k, v, weight):
        return plain_linear(reference.attention(q, k, v, mask).flatten(1), weight)

    assert worst_error(fast, plain, [paddle.to_tensor(normal(*shape), stop_gradient=False) for shape in shapes]) < 1e-2


def test_columns_go_to_their_parts():
    sections, columns = [(1, 3), (0, 37), (1, 16), (2, 1)], [*range(3, 40), 0, 1, 2, *range(40, 57)]
    assert [part.shape[1] for part in ops.split_columns(paddle.ones([2, 57]), sections)] == [37, 19, 1]
    assert_matches(
        lambda x: paddle.concat(list(ops.split_columns(x, sections)), axis=1),
        lambda x: paddle.gather(x, paddle.to_tensor(columns), axis=1),
        normal(70, 57),
    )


def test_plain_attention_is_torchs():
    ends = random_start_rows(50, 0, 0.2)
    sees = torch.tensor([[j <= i < ends[j] for j in range(50)] for i in range(50)])
    arrays = [normal(50, 6, 8), normal(50, 2, 8, seed=1), normal(50, 2, 8, seed=2)]
    by_head = [torch.tensor(array).transpose(0, 1) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, sees, enable_gqa=True).transpose(0, 1)
    ours = reference.attention(*map(paddle.to_tensor, arrays), ops.ForestMask(ends))
    np.testing.assert_allclose(ours.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (70, 37), (33, 576)])
def test_norm_rope_and_swiglu(rows, width):
    x = normal(rows, width)
    assert_matches(lambda *t: ops.rms_norm(*t, 1e-2), lambda *t: reference.rms_norm(*t, 1e-2), x, normal(width))
    assert_matches(ops.activate, reference.activate, 40 * normal(rows, 2 * width))
    angles, positions = normal(9, width), paddle.to_tensor(np.arange(rows, dtype=np.int32) * 5 % 9)

    for activation in (GELU, SQUARED_RELU, clamped_glu(1.702, 3)):
        forms = (partial(form, activation=activation) for form in (ops.activate, reference.activate))
        assert_matches(*forms, 4 * normal(rows, 2 * width))
    tables = [paddle.to_tensor(f(angles)) for f in (np.cos, np.sin)]
    for interleaved, still in [(False, 0), (False, 6), (True, 0), (True, 6)]:
        rotation = ops.Rotation(*tables, positions, interleaved)
        fast, plain = (partial(function, rotation=rotation) for function in (ops.rope, reference.rope))
        assert_matches(fast, plain, normal(rows, 3, 2 * width + still))


@pytest.mark.parametrize(
    "name",
    [
        "experts",
        "attention over a cache",
        "attention over a cache, in a window",
        *recurrence_cases.CASES,
        "divergence from a teacher",
        "divergence from a teacher's top tokens",
    ],
)
@pytest.mark.parametrize("precision", [ops.FLOAT32, BFLOAT16])
def test_the_doctors_case(name, precision):
    assert op_cases.CASES[name](np.random.default_rng(0), precision) < parity.tolerance(precision)


@pytest.mark.parametrize("rotates", [False, True])
def test_split_qkv(rotates):
    angles, positions = normal(9, 11), paddle.to_tensor(np.arange(70, dtype=np.int32) * 5 % 9)

    def rotation(x):
        return ops.Rotation(*(paddle.to_tensor(f(angles), x.dtype) for f in (np.cos, np.sin)), positions)

    def by_hand(x):
        heads = x.reshape([70, 10, 22])
        return paddle.concat([reference.rope(heads[:, :8], rotation(x)), heads[:, 8:]], axis=1) if rotates else heads

    def fused(x):
        parts = ops.split_qkv(x, 6, 2, rotation(x) if rotates else None)
        assert [part.shape for part in parts] == [[70, 6, 22], [70, 2, 22], [70, 2, 22]]
        return paddle.concat(parts, axis=1)

    assert_matches(fused, by_hand, normal(70, 220))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 37, 301), (12, 301, 37), (13, 8, 130), (70, 130, 8)])
def test_linear(sizes):
    rows, inputs, outputs = sizes
    x, weight = normal(rows, inputs), normal(outputs, inputs, seed=1)
    assert_matches(ops.linear, plain_linear, x, weight)
    frozen = paddle.to_tensor(weight)
    assert_matches(
        lambda x, a, b: ops.adapted_linear(x, frozen, a, b),
        lambda x, a, b: plain_linear(x, frozen.astype("float64") + b @ a),
        *(x, normal(5, inputs), normal(outputs, 5)),
    )
    diagonal = np.float32(2 * (np.arange(outputs)[:, None] % 3 == [0, 1]))[..., None]
    assert_matches(
        lambda x, a, b: ops.adapted_linear(x, frozen, a, b, diagonal=paddle.to_tensor(diagonal)),
        lambda x, a, b: plain_linear(
            x,
            frozen.astype("float64")
            + sum(paddle.to_tensor(diagonal[:, at], "float64") * b @ a[5 * at : 5 * at + 5] for at in (0, 1)),
        ),
        *(x, normal(10, inputs), normal(outputs, 5)),
    )


@pytest.mark.parametrize("has_branch", [False, True])
def test_residual_sums_and_their_norms(has_branch):
    def fused(x, branch, weight):
        total, normed = ops.add_rms_norm(x, branch if has_branch else None, weight, 1e-2, 1.0)
        return ops.add_branch(total, normed * branch)

    def plain(x, branch, weight):
        total = x + branch if has_branch else x
        return total + reference.rms_norm(total, weight + 1, 1e-2) * branch

    assert_matches(fused, plain, normal(470, 37), normal(470, 37, seed=1), normal(37))


@pytest.mark.parametrize("rows", [3, 203])
@pytest.mark.parametrize("adapted", [False, True, "in one call"])
def test_narrow_activations_change_no_number(rows, adapted):
    """Every product rounds its operands and its result anyway."""
    angles, positions = normal(9, 11), paddle.to_tensor(np.arange(rows, dtype=np.int32) % 9)
    rotation = ops.Rotation(*(paddle.to_tensor(f(angles)) for f in (np.cos, np.sin)), positions)

    def results(narrow):
        def trained(*shape):
            inputs.append(paddle.to_tensor(normal(*shape, seed=len(inputs)) / 4, stop_gradient=False))
            return inputs[-1]

        def product(x, outputs):
            if not adapted:
                return ops.linear(x, trained(outputs, x.shape[1]), BFLOAT16, narrow=narrow)
            weight, factors = normal(outputs, x.shape[1]) / 4, (trained(6, x.shape[1]), trained(outputs, 6))
            diagonal = paddle.ones([outputs, 1, 1]) if adapted == "in one call" else None
            return ops.adapted_linear(x, paddle.to_tensor(weight), *factors, BFLOAT16, narrow=narrow, diagonal=diagonal)

        inputs, dtype = [], ops.narrow_dtype(BFLOAT16) if narrow else "float32"
        hidden, normed = ops.add_rms_norm(trained(rows, 70), None, trained(70), 1e-2, dtype=dtype)
        mixed = paddle.concat(ops.split_qkv(product(normed, 220), 6, 2, rotation), axis=1).flatten(1)
        hidden, normed = ops.add_rms_norm(hidden, product(mixed, 70), trained(70), 1e-2, dtype=dtype)
        fed = product(ops.activate(product(normed, 2 * 75), BFLOAT16), 70)
        assert (fed.dtype == paddle.bfloat16) == (narrow and machine.has_bfloat16())
        (output := ops.add_branch(hidden, fed)).backward(paddle.to_tensor(normal(rows, 70, seed=99)))
        return [output.numpy(), *(tensor.grad.numpy() for tensor in inputs)]

    for narrow, wide in zip(results(True), results(False), strict=True):
        np.testing.assert_array_equal(narrow, wide)


def held_matrix(form, rows, columns, rng):
    """As an op takes it, and in float64."""
    if form in ("float32", "bfloat16"):
        weight = paddle.to_tensor(rng.standard_normal((rows, columns)), "float32").astype(form)
        return weight, weight.astype("float64").numpy()
    if form == "int8":
        codes = levels = rng.integers(-127, 128, (rows, columns), np.int8)
    else:
        nibbles = rng.integers(0, 16, (rows, columns), np.uint8)
        codes, levels = nibbles[:, ::2] * 16 + nibbles[:, 1::2], NF4_LEVELS[nibbles]
    block = columns if form == "int8" else math.gcd(64, columns)
    scales = rng.uniform(0.5, 2, (rows, columns // block)).astype(np.float32)
    wide = levels * np.repeat(scales, block, axis=1)
    return ops.QuantizedMatrix(paddle.to_tensor(codes), paddle.to_tensor(scales)), wide.astype(np.float64)


@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8", "nf4"])
def test_products_of_seeded_shapes_in_each_form_and_precision(form, monkeypatch):
    rng, uses_amx = np.random.default_rng(0), machine.has_bfloat16() and cpu.matmul.uses_amx()
    for index in range(120 if uses_amx else 60):
        monkeypatch.setattr(cpu.matmul, "uses_amx", lambda index=index: uses_amx and index >= 40)
        monkeypatch.setattr(cpu.matmul, "uses_pairs", lambda index=index: index % 3 > 0)
        rows, depth, width = (int(rng.choice([rng.integers(1, 10), rng.integers(1, 200), 128])) for _ in range(3))
        layout, adds, precision = (
            rng.choice(["NN", "NT", "TN"]),
            rng.random() < 0.5,
            rng.choice([ops.FLOAT32, BFLOAT16]),
        )
        depth = 2112 if rng.random() < 0.1 else depth  # several blocks
        width = 544 if rng.random() < 0.1 else width  # several panels
        rows = 1501 if layout == "TN" and rng.random() < 0.3 else rows  # each thread packs its own
        depth, width = (size + size % 2 * (form == "nf4") for size in (depth, width))
        a, start = normal(*[rows, depth][:: -1 if layout[0] == "T" else 1]), normal(rows, width, seed=1)
        b, wide = held_matrix(form, *[depth, width][:: -1 if layout[1] == "T" else 1], rng)
        x, weight = (operand(each, precision) for each in (paddle.to_tensor(a), b))
        thin = [
            normal(*[rows, 9][:: -1 if layout[0] == "T" else 1]),
            normal(*[9, width][:: -1 if layout[1] == "T" else 1]),
        ]
        plus = tuple(operand(paddle.to_tensor(each), precision) for each in thin) if index % 2 else None
        x = x.astype(ops.narrow_dtype(precision)) if rng.random() < 0.5 else x
        ours = matmul(x, weight, layout, paddle.to_tensor(start), adds, precision, plus=plus).numpy()
        expected = start * adds
        for factors in [(a, wide), thin][: 1 + index % 2]:
            left, right = (torch.tensor(x).float().to(getattr(torch, precision.name)).double().numpy() for x in factors)
            expected = expected + (left.T if layout[0] == "T" else left) @ (right.T if layout[1] == "T" else right)
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * max(np.abs(expected).max(), np.abs(wide).max()))
        if not adds and ops.narrow_dtype(precision) == "bfloat16":
            narrow = matmul(x, weight, layout, paddle.empty([rows, width], "bfloat16"), False, precision, plus=plus)
            np.testing.assert_array_equal(
                narrow.astype("float32").numpy(), torch.tensor(ours).bfloat16().float().numpy()
            )


def test_bfloat16_ops_round_their_inputs_and_results(monkeypatch):
    monkeypatch.setattr(head, "CPU_BLOCK_LOGITS", 1)
    targets = paddle.arange(0, 600, 20, dtype="int32")

    def low(x):
        return x.astype("bfloat16").astype("float32")

    def results(function, *shapes):
        inputs = [paddle.to_tensor(normal(*shape), stop_gradient=False) for shape in shapes]
        (output := function(*inputs)).backward(paddle.to_tensor(normal(*output.shape, seed=9)))
        return [output.numpy(), *(tensor.grad.numpy() for tensor in inputs)]

    def block(linear, swiglu):
        return lambda x, weight: linear(swiglu(linear(x, weight)), weight[:7])

    fast_block = block(partial(ops.linear, precision=BFLOAT16), partial(ops.activate, precision=BFLOAT16))
    for fast, emulated, rows in (
        (fast_block, block(lambda *t: low(plain_linear(*map(low, t))), reference.activate), 80),
        (
            lambda *t: ops.token_logps(*t, targets, precision=BFLOAT16),
            lambda *t: reference.token_logps(*map(low, t), targets),
            600,
        ),
    ):
        pairs = zip(results(fast, (30, 40), (rows, 40)), results(emulated, (30, 40), (rows, 40)), strict=True)
        output, *gradients = (np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs)
        assert output < 3e-4  # float32's own result is ten times as far
        assert max(gradients) < 4e-3  # they are rounded at other points


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tied_weights_gradient_adds_up_over_uses_and_packs(in_place):
    def gradients(dtype, embed, linear, score):
        table, matrix = (paddle.to_tensor(normal(*s) / 4, dtype, stop_gradient=False) for s in ((300, 260), (260, 260)))
        kept = [paddle.zeros(weight.shape) if in_place and dtype == "float32" else None for weight in (table, matrix)]
        table.main_grad, matrix.main_grad = kept
        for pack in range(3):
            tokens = paddle.to_tensor(np.random.default_rng(pack).integers(280, 300, 30, np.int32))
            score(linear(embed(tokens, table), matrix), table, tokens.flip(0)).sum().backward()
        return [gradient.numpy() for gradient in ((table.grad, matrix.grad) if kept[0] is None else kept)]

    fast = (ops.embedding, ops.linear, ops.token_logps)
    plain = (paddle.nn.functional.embedding, plain_linear, reference.token_logps)
    for ours, expected in zip(gradients("float32", *fast), gradients("float64", *plain), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def test_a_linear_makes_norms_and_activations_again(monkeypatch):
    def block(norm, linear, swiglu):
        return lambda x, scale, up, down: linear(swiglu(linear(norm(x, scale, 1e-2), up)), down)

    called, call = [], native.call
    monkeypatch.setattr(native, "call", lambda kernel, *given: called.append(kernel) or call(kernel, *given))
    fast, plain = (
        block(ops.rms_norm, ops.linear, ops.activate),
        block(reference.rms_norm, plain_linear, reference.activate),
    )
    assert_matches(fast, plain, normal(20, 24), normal(24), normal(60, 24), normal(24, 30))
    assert called.count("rms_norm_forward") == called.count("activation_forward") == (2 if native.library() else 0)


def test_frozen_weights_get_no_gradient_and_no_product_for_one(monkeypatch):
    layouts = []
    for module in (head, linear, cpu.matmul):
        monkeypatch.setattr(
            module, "matmul", lambda *given, **named: layouts.extend(given[2:3]) or matmul(*given, **named)
        )
    arrays, targets = (normal(24), normal(24, 24), normal(50, 24)), paddle.arange(20, dtype="int32")

    def scores(norm, linear, score):
        def of(x):
            weights[:] = (paddle.to_tensor(array, x.dtype) for array in arrays)
            return score(linear(norm(x, weights[0], 1e-2), weights[1]), weights[2], targets)

        weights = held.setdefault(norm, [])
        return of

    held = {}
    fast = scores(ops.rms_norm, ops.linear, ops.token_logps)
    assert_matches(fast, scores(reference.rms_norm, plain_linear, reference.token_logps), normal(20, 24))
    assert [weight.grad for weight in held[ops.rms_norm]] == [None] * 3
    assert "NT" in layouts and "TN" not in layouts


def test_hits_are_the_likeliest_targets(monkeypatch):
    monkeypatch.setattr(head, "CPU_BLOCK_LOGITS", 1)
    hidden, weight = normal(40, 24), normal(1003, 24)
    logits = hidden.astype(np.float64) @ weight.T
    targets = np.where(np.arange(40) % 3 == 0, logits.argmax(1), logits.argsort(1)[:, -2]).astype(np.int32)
    inputs = [paddle.to_tensor(array) for array in (hidden, weight, targets)]
    logps, hits = ops.token_logps_and_hits(*inputs)
    np.testing.assert_array_equal(hits.numpy(), np.arange(40) % 3 == 0)
    np.testing.assert_allclose(logps.numpy(), reference.token_logps(*inputs).numpy(), atol=2e-5)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_rounding_is_torchs(name):
    ties = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF], np.uint32)
    values = np.concatenate([normal(70_000), ties.view(np.float32), np.float32([0, np.inf, -np.inf])])
    expected = torch.tensor(values).to(getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(rounded(paddle.to_tensor(values), ops.Precision(name)).numpy(), expected)


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 5), (40, 1003)])
def test_head(rows, vocabulary, monkeypatch):
    monkeypatch.setattr(head, "CPU_BLOCK_LOGITS", 1)  # several blocks, the last one short
    monkeypatch.setattr(head, "CPU_KEPT_LOGITS", 600 * 40)  # two of them are kept, and two computed again
    targets = paddle.to_tensor(np.linspace(vocabulary - 1, 0, rows).astype(np.int32))
    assert_matches(
        lambda hidden, weight: ops.token_logps(hidden, weight, targets, range(vocabulary)),
        lambda hidden, weight: reference.token_logps(hidden, weight[:vocabulary], targets),
        8 * normal(rows, 24),
        normal(vocabulary + 2, 24),  # two rows of padding
    )


@pytest.mark.parametrize("cap", [None, 30.0])
def test_a_frozen_head_rescales_its_sum_as_larger_logits_come(cap, monkeypatch):
    monkeypatch.setattr(head, "CPU_BLOCK_LOGITS", 1)
    targets = paddle.to_tensor(np.linspace(1002, 0, 40).astype(np.int32))
    weight = normal(1003, 24) * np.linspace(0.1, 2, 1003, dtype=np.float32)[:, None]
    assert_matches(
        lambda hidden: ops.token_logps(hidden, paddle.to_tensor(weight), targets, soft_cap=cap),
        lambda hidden: reference.token_logps(hidden, paddle.to_tensor(weight, "float64"), targets, soft_cap=cap),
        2 * normal(40, 24),
    )


def test_adamw_is_torchs():
    start = normal(301, 257)
    weight, moments = paddle.to_tensor(start), [paddle.zeros([start.size]) for _ in range(2)]
    theirs = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    for number in (1, 2, 3):
        grad = normal(301, 257, seed=number)
        settings = {"learning_rate": 0.1, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-3, "weight_decay": 0.2}
        ops.adamw_update(
            weight, None, paddle.to_tensor(grad), moments, ops.AdamWStep(number=number, grad_scale=0.5, **settings)
        )
        theirs.grad = torch.tensor(0.5 * grad, dtype=torch.float64)
        optimizer.step()
    np.testing.assert_allclose(weight.numpy(), theirs.detach().numpy(), atol=2e-6)
    assert float(ops.sum_squares(weight)) == pytest.approx(float(theirs.detach().square().sum()), rel=1e-6)


def test_nan_is_not_swallowed():
    x = normal(4, 2, 8)
    x[1, 0, 3] = np.nan
    bad, good, mask = paddle.to_tensor(x), paddle.to_tensor(normal(4, 2, 8)), ops.ForestMask(np.int32([4] * 4))
    assert np.isnan(ops.attention(good, bad, good, mask, True).numpy()[1:, 0]).all()
    assert np.isnan(ops.token_logps(good.flatten(1), bad.flatten(1), paddle.zeros([4], "int32")).numpy()).all()


def test_instruction_set_follows_the_cpus_flags(monkeypatch):
    avx512 = "avx2 fma avx512f avx512dq avx512vl avx512bw avx512cd"
    for flags, expected in {"sse2 avx": "baseline", "avx2 fma avx512f": "avx2", avx512: "avx512"}.items():
        monkeypatch.setattr(machine, "cpu_facts", lambda flags=flags: {"flags": flags})
        assert machine.instruction_set() == expected


@pytest.mark.parametrize("tiled", [False, True])
def test_a_long_pack_never_builds_its_square_matrix(monkeypatch, tiled):
    tokens, largest, softmax = 1300, [0], paddle.nn.functional.softmax
    mask = ops.ForestMask(random_start_rows(tokens, 0, 0.01))

    def watched(x, *arguments):
        largest[0] = max(largest[0], int(x.size) * (x.dtype == paddle.float32))
        return softmax(x, *arguments)

    monkeypatch.setattr(paddle.nn.functional, "softmax", watched)
    arrays = normal(tokens, 2, 4), normal(tokens, 1, 4, seed=1), normal(tokens, 1, 4, seed=2)
    assert_matches(partial(ops.attention, mask=mask, tiled=tiled), partial(reference.attention, mask=mask), *arrays)
    assert largest[0] <= 2 * 1024**2


@pytest.mark.parametrize(
    "cutoffs", [(1, 0, 1, 0), (0.6, 40, 1, 0), (1.5, 0, 0.7, 0), (0.8, 30, 0.9, 0.1), (1, 9999, 1, 0)]
)
def test_evenly_spaced_draws_give_transformers_chances(cutoffs):
    (temperature, top_k, top_p, min_p), logits, count = cutoffs, 3 * normal(1, 1301), 1500
    warpers = [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 1301), TopPLogitsWarper(top_p)]
    chances = LogitsProcessorList([*warpers, MinPLogitsWarper(min_p)])(None, torch.tensor(logits)).softmax(1)[0].numpy()
    settings = np.array([(*cutoffs, draw) for draw in np.linspace(0, 1 - 1e-16, count)])
    tokens, entropies = ops.sample_tokens(paddle.to_tensor(logits.repeat(count, 0)), settings).numpy().T
    entropy = torch.distributions.Categorical(logits=torch.tensor(logits[0]).double() / temperature).entropy()
    assert np.allclose(entropies, entropy.item(), atol=1e-5)
    drawn = np.bincount(tokens.astype(int), minlength=1301)
    assert not drawn[chances == 0].any() and np.abs(drawn - count * chances).max() < 2


def test_greedy_rows_take_the_first_likeliest_token_and_broken_rows_none():
    logits = np.float32([[0, 5, 5, -np.inf], [0, np.nan, 1, 1], [np.inf, 0, 0, 0], [-np.inf] * 4, [0, 1, 3, 2]])
    settings = np.array([(temperature, 0, 1, 0, 0.99) for temperature in (0, 1, 0, 1, 1e-300)])
    assert ops.sample_tokens(paddle.to_tensor(logits), settings)[:, 0].tolist() == [1, -1, -1, -1, 2]
