"""The ops of mixers with state against their token-by-token formulas, which torch differentiates in float64."""

import ctypes

import numpy as np
import paddle
import pytest
import torch
from torch.nn.functional import silu

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.ops import recurrence
from paddle_post.ops.cpu import native

FORMS = pytest.mark.parametrize("form", [ops, recurrence], ids=["fast", "plain"])
DELTA, MAMBA = ops.ScanHeads(2, 4, 32, 16, True), ops.ScanHeads(1, 3, 16, 32, False)
ODD_DELTA, ODD_MAMBA = ops.ScanHeads(2, 2, 5, 19, True), ops.ScanHeads(2, 4, 21, 3, False)


def forest(*runs):
    """Each run is its first token's parent, and its length."""
    parents = []
    for parent, length in runs:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return np.array(parents, np.int32)


def random_forest(seed):
    """Any earlier token may be a parent, so the order need not be depth first."""
    rng, runs, tokens = np.random.default_rng(seed), [], 0
    while tokens < 120:
        runs.append((int(rng.integers(-3, tokens)), int(rng.choice([1, 1, 2, 3, 17, 32, 40]))))
        tokens += runs[-1][1]
    return forest(*runs)


FORESTS = {
    "one token": forest((-1, 1)),
    "inside a chunk": forest((-1, 75), (20, 9), (20, 1), (-2, 5)),
    "at a chunk's edge": forest((-2, 70), (64, 2), (63, 3), (62, 2), (31, 33)),
    "within reach": forest((-3, 6), (3, 2), (6, 1), (2, 1), (1, 4), (0, 2), (-1, 1), (-1, 2)),
    "three levels": forest((-1, 50), (39, 45), (69, 20), (104, 5), (9, 3)),
    **{f"random {seed}": random_forest(seed) for seed in range(2)},
}


def segments_of(parents, keeps=True):
    ends = np.unique([len(parents) // 3, len(parents) // 2, len(parents) - 1])[: None if keeps else 0]
    return ops.ForestSegments(parents, ends.astype(np.int32), ops.to_device)


def walk(segments, initial, step):
    """`step(token, state)` gives an output and the next state."""
    outputs, states = [], []
    for token, parent in enumerate(segments.parents):
        output, state = step(token, states[parent] if parent >= 0 else initial(-1 - parent))
        outputs.append(output)
        states.append(state)
    return torch.stack(outputs), torch.stack([states[end] for end in segments.ends]) if len(segments.ends) else None


def plain_conv(segments, has_silu, x, weight, bias, initial):
    def step(token, state):
        window = torch.cat([state, x[token, None]])
        y = (window * weight[:, 0].T).sum(0) + (0 if bias is None else bias)
        return silu(y) if has_silu else y, window[1:]

    zeros = x.new_zeros(weight.shape[2] - 1, x.shape[1])
    return walk(segments, lambda row: zeros if initial is None else initial[row], step)


def plain_scan(segments, heads, qkv, log_decay, rate, skip, initial):
    keys, values = heads.key_heads * heads.key_dim, heads.heads * heads.value_dim
    q, k, v = qkv.split([keys, keys, values], 1) if heads.is_delta else qkv.split([values, keys, keys], 1)[::-1]
    q, k = (x.reshape(len(x), -1, heads.key_dim).repeat_interleave(heads.heads // heads.key_heads, 1) for x in (q, k))
    if heads.is_delta:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / heads.key_dim**0.5
    q, k, v, decay, rate = (x.unbind() for x in (q, k, v.reshape(len(v), heads.heads, -1), log_decay.exp(), rate))

    def step(i, state):
        state = state * decay[i][:, None, None]
        written = v[i] - (k[i][:, :, None] * state).sum(1) if heads.is_delta else v[i]
        state = state + k[i][:, :, None] * (rate[i][:, None] * written)[:, None]
        return ((q[i][:, :, None] * state).sum(1) + (0 if skip is None else skip[:, None] * v[i])).flatten(), state

    zeros = qkv.new_zeros(heads.state_shape)
    return walk(segments, lambda row: zeros if initial is None else initial[row], step)


def assert_close(ours, expected, name="", tolerance=2e-5):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(
        ours.numpy(), expected, rtol=0, atol=tolerance * np.abs(expected).max() + 1e-9, err_msg=name
    )


def assert_matches(ours, plain, arrays, tolerance=2e-5):
    """Both functions give outputs and final states. All inputs' gradients are compared too."""
    mine = [x if x is None else paddle.to_tensor(x, "float32", stop_gradient=False) for x in arrays]
    theirs = [x if x is None else torch.tensor(x.astype(np.float32)).double().requires_grad_() for x in arrays]
    (y, final), (expected, expected_final) = ours(*mine), plain(*theirs)
    assert_close(y, expected, "outputs", tolerance)
    if expected_final is None:
        assert final is None
    else:
        assert_close(final, expected_final, "final states", tolerance)
    dy = np.random.default_rng(9).standard_normal(y.shape)
    y.backward(paddle.to_tensor(dy, "float32"))
    expected.backward(torch.tensor(dy))
    for number, (x, their_x) in enumerate(zip(mine, theirs, strict=True)):
        if x is not None:
            assert_close(x.grad, their_x.grad, f"gradient of input {number}", tolerance)


def conv_inputs(tokens, channels, taps, has_bias=True, has_initial=True):
    normal = np.random.default_rng(tokens).standard_normal
    bias, initial = normal(channels) if has_bias else None, normal((3, taps - 1, channels)) if has_initial else None
    return [normal((tokens, channels)), normal((channels, 1, taps)), bias, initial]


def scan_inputs(tokens, heads, has_initial=True):
    rng = np.random.default_rng(tokens)
    shape, normal = (tokens, heads.heads), rng.standard_normal
    log_decay = -rng.random(shape) * np.geomspace(0.01, 2, heads.heads)
    skip = None if heads.is_delta else normal(heads.heads)
    initial = normal((3, *heads.state_shape)) if has_initial else None
    return [normal((tokens, sum(heads.sections))), log_decay, rng.random(shape), skip, initial]


def check_scan(form, heads, segments, arrays):
    assert_matches(
        lambda *x: form.linear_attention(*x[:4], heads, segments, x[4]),
        lambda *x: plain_scan(segments, heads, *x),
        arrays,
    )


@FORMS
@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize(
    ("channels", "taps", "has_bias", "has_silu", "is_prefill"),
    [(37, 4, True, True, True), (300, 4, False, True, False), (16, 3, False, False, True), (5, 2, True, False, False)],
)
def test_a_convolution_reads_true_ancestors(form, name, channels, taps, has_bias, has_silu, is_prefill):
    segments = segments_of(FORESTS[name], is_prefill)
    assert_matches(
        lambda x, weight, bias, initial: form.causal_conv(
            x, ops.Convolution(weight, bias, has_silu), segments, initial
        ),
        lambda *x: plain_conv(segments, has_silu, *x),
        conv_inputs(segments.tokens, channels, taps, has_bias, is_prefill),
    )


@FORMS
@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize(
    ("heads", "is_prefill"), [(DELTA, True), (MAMBA, False), (ODD_DELTA, False), (ODD_MAMBA, True)]
)
def test_linear_attention_is_the_recurrence_on_each_path(form, name, heads, is_prefill):
    segments = segments_of(FORESTS[name], is_prefill)
    check_scan(form, heads, segments, scan_inputs(segments.tokens, heads, is_prefill))


@pytest.mark.parametrize("name", ["three levels", "random 0"])
@pytest.mark.parametrize("heads", [ops.ScanHeads(1, 2, 128, 64, True), MAMBA, ODD_DELTA, ODD_MAMBA])
def test_linear_attention_in_bfloat16_is_within_a_few_roundings(name, heads):
    segments = segments_of(FORESTS[name])
    arrays = scan_inputs(segments.tokens, heads)
    arrays[0] += 1  # keys that are alike, as a trained model's are
    assert_matches(
        lambda *x: ops.linear_attention(*x[:4], heads, segments, x[4], ops.Precision("bfloat16")),
        lambda *x: plain_scan(segments, heads, *x),
        arrays,
        tolerance=4 * 2.0**-8,
    )


@pytest.mark.parametrize("heads", [ops.ScanHeads(1, 48, 8, 4, False), ops.ScanHeads(16, 32, 8, 4, True)])
def test_many_heads_that_share_keys_give_the_same_bits_on_any_threads(heads):
    segments = segments_of(forest((-1, 40), (35, 3), (-1, 33), (-1, 2)), keeps=False)
    arrays, results = scan_inputs(segments.tokens, heads, has_initial=False), set()
    check_scan(ops, heads, segments, arrays)
    try:
        for threads in (1, 5):
            native.library().use_threads(None, ctypes.c_int64(threads))
            inputs = [x if x is None else paddle.to_tensor(x, "float32", stop_gradient=False) for x in arrays[:4]]
            y, _ = ops.linear_attention(*inputs, heads, segments)
            y.square().sum().backward()
            results.add(b"".join(x.numpy().tobytes() for x in [y, *(x.grad for x in inputs if x is not None)]))
    finally:
        pool = native.bundled("libiomp5.so", "GOMP_parallel")
        native.library().use_threads(pool, ctypes.c_int64(machine.thread_count()))
    assert len(results) == 1


@FORMS
@pytest.mark.parametrize("heads", [DELTA, MAMBA])
def test_weak_decay_keeps_its_precision_after_very_strong_decay(form, heads):
    arrays = scan_inputs(100, heads)
    arrays[1][[0, 1, 2, 40, 70]] = -3e4
    arrays[1][:, -1] = -40
    check_scan(form, heads, segments_of(forest((-1, 90), (50, 10))), arrays)


@FORMS
def test_the_delta_rule_is_stable_when_a_token_repeats_without_decay(form):
    qkv, log_decay, rate, skip, initial = scan_inputs(130, DELTA)
    arrays = [qkv[:1] + 0.05 * qkv, log_decay * 1e-4, 1 - rate * 1e-2, skip, initial]
    check_scan(form, DELTA, segments_of(forest((-1, 130))), arrays)


@FORMS
@pytest.mark.parametrize("heads", [DELTA, MAMBA, ODD_DELTA, ODD_MAMBA, None])
def test_a_decoding_step_advances_states_in_place(form, heads):
    """Two rows start from one prompt's state, which must stay as it is, and a third continues from its own."""
    reads, writes = np.array([0, 0, 2], np.int32), np.array([3, 1, 2], np.int32)
    segments = ops.ForestSegments(-1 - reads, np.arange(3), ops.to_device)
    arrays = scan_inputs(3, heads) if heads else conv_inputs(3, 37, 4)
    theirs = [x if x is None else torch.tensor(x) for x in arrays]
    expected, states = plain_scan(segments, heads, *theirs) if heads else plain_conv(segments, True, *theirs)
    *inputs, initial = (x if x is None else paddle.to_tensor(x, "float32") for x in arrays)
    slots = ops.StateSlots(paddle.concat([initial, initial[:1] * np.nan]), *map(ops.to_device, (reads, writes)))
    if heads:
        assert_close(form.linear_attention_step(*inputs, heads, slots), expected)
    else:
        assert_close(form.causal_conv_step(inputs[0], ops.Convolution(*inputs[1:], True), slots), expected)
    assert_close(slots.pool, torch.stack([theirs[-1][0], states[1], states[2], states[0]]))


@FORMS
@pytest.mark.parametrize(("group", "weights", "gate_first"), [(16, 16, False), (21, 21, False), (21, 336, True)])
def test_the_gated_norm(form, group, weights, gate_first):
    def plain(x, gate, weight):
        y = torch.nn.functional.rms_norm(
            (x * silu(gate) if gate_first else x).reshape(len(x), -1, group), [group], eps=0.1
        )
        y = (y * weight.reshape(-1, group)).flatten(1)
        return y if gate_first else y * silu(gate), None

    normal = np.random.default_rng(0).standard_normal
    arrays = [normal((70, 336)), normal((70, 336)) * np.geomspace(1, 60, 70)[:, None], normal(weights)]
    assert_matches(lambda *x: (form.gated_rms_norm(*x, group, 0.1, gate_first), None), plain, arrays)
