"""Each form of the head against a float64 formula, and how many matmuls each way of training takes."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import paddle
import pytest

from paddle_post import ops
from paddle_post.kernels import head as kernel
from paddle_post.kernels.cases.head import HeadCase
from paddle_post.kernels.checking import TOLERANCE, relative_error
from paddle_post.ops import cpu, gpu
from paddle_post.ops.gpu import triton_device
from tests.gpu.stand_ins import Gpu
from tests.tiny import read_lines
from tools.kernels.torch_device import interpreter

TOKENS, VOCABULARY, WIDTH = 600, 523, 16  # three blocks of tokens, and three of the vocabulary


@contextmanager
def counting(form):
    """With blocks and budgets as small as they can be. Gives a list of each matmul's multiplications."""
    products = []

    def counted(owner, name, size):
        function = getattr(owner, name)
        return patch.object(
            owner, name, lambda *x, **named: products.append(size(*x, **named)) or function(*x, **named)
        )

    def of_matmul(left, right, *options, transpose_y=False, **_):
        return int(left.size) * right.shape[0 if transpose_y or options[:1] == ("NT",) else 1]

    if form == "cpu":
        with (
            patch.multiple(cpu.head, CPU_BLOCK_LOGITS=1, CPU_KEPT_LOGITS=0),
            counted(cpu.head, "matmul", of_matmul),
            counted(cpu.head, "add_weight_gradient", lambda _total, *sides: of_matmul(*sides)),
        ):
            yield products
        return
    with (
        Gpu().installed() as device,
        patch.object(kernel, "BLOCK_BYTES", 1),
        patch.multiple(gpu.head, _PLAIN_BLOCK_LOGITS=1, _PLAIN_KEPT_LOGITS=0),
        counted(paddle, "matmul", of_matmul),
        counted(device, "fused_linear_param_grad_add", lambda left, right, *_: of_matmul(left, right)),
    ):
        triton_device.failed.update(["head"] * (form == "reference"))
        yield products
    assert bool(device.calls["_head_softmax"]) == (form == "kernels") and not device.waits


@pytest.mark.parametrize("form", ["cpu", "kernels", "reference"])
@pytest.mark.parametrize(
    ("way", "passes", "dtype"),
    [("one pass", 3, "bfloat16"), ("frozen", 2, "float16"), ("frozen", 2, "float32"), ("two passes", 4, "float32")],
)
def test_logits_are_computed_once_where_the_gradient_allows_it(form, way, passes, dtype):
    case = HeadCase(vocabulary=VOCABULARY, width=WIDTH, tokens=TOKENS, padding=2, form=way, dtype=dtype)
    values = {name: interpreter().download(x) for name, x in case.on(interpreter()).items()}
    hidden, weight, dlogps = (paddle.to_tensor(values[name], "float32") for name in ("hidden", "weight", "dlogps"))
    hidden.stop_gradient, weight.stop_gradient = False, way == "frozen"
    weight.main_grad, targets = paddle.zeros(weight.shape), paddle.to_tensor(values["targets"])
    with counting(form) as products:
        known = dlogps if way == "one pass" else None
        logps = ops.token_logps(hidden, weight, targets, range(VOCABULARY - 2), None, ops.Precision(dtype), known)
        logps.backward(dlogps)

    actual = {"logps": logps, "dhidden": hidden.grad, "dweight": weight.main_grad}
    for name, expected in case.expected(values).items():
        assert name == "entropies" or relative_error(actual[name].numpy(), expected) < TOLERANCE[dtype], name
    kept = 256 / TOKENS * (form == "kernels" and way == "two passes")  # the last block's logits
    assert sum(products) / (TOKENS * VOCABULARY * WIDTH) == pytest.approx(passes - kept, rel=0.005)


def test_a_frozen_head_keeps_small_probabilities_in_fp16():
    """Each wrong token has a probability of 2e-8, which float16 would round to zero."""
    weight = np.zeros((4096, 8), np.float32)
    weight[0, 0], weight[1:, 1] = 17.75, 1
    hidden = paddle.to_tensor(np.eye(1, 8, dtype=np.float32), stop_gradient=False)
    with Gpu().installed():
        ops.token_logps(
            hidden, ops.to_device(weight), paddle.zeros([1], "int32"), precision=ops.Precision("float16")
        ).backward()
    assert hidden.grad.numpy()[0, 1] == pytest.approx(-4095 * np.exp(-17.75), rel=0.02)


@pytest.mark.parametrize(
    ("task", "keys", "passes"),
    [("sft", {}, 3), ("dpo", {"dpo_loss_type": "simpo", "lora": True}, 2), ("dpo", {"dpo_loss_type": "simpo"}, 4)],
)
def test_a_training_step_takes_no_more_passes_than_its_loss_needs(tiny, tmp_path, task, keys, passes):
    rows, logps = [], ops.token_logps

    def noted(hidden, *others):
        rows.append(hidden.shape[0] * (passes if paddle.is_grad_enabled() else 1))
        return logps(hidden, *others)

    data = {"train_dataset_path": tiny.chats_path} if task == "sft" else {}
    with counting("cpu") as products, patch.object(ops, "token_logps", noted):
        tiny.train(tmp_path / "run", task, max_steps=1, **data, **keys)
    assert read_lines(tmp_path / "run" / "metrics.jsonl") and sum(products) == sum(rows) * 259 * 32


@pytest.mark.parametrize("way", ["one pass", "two passes"])
def test_the_kernels_on_a_vocabulary_that_ranks_share(way):
    """Each of three ranks has 21 rows. The second has padding, and the third nothing else."""
    case, device = HeadCase(vocabulary=63, padding=23, width=16, tokens=9, dtype="float32"), interpreter()
    x, summaries = case.on(device), []
    expected = case.expected({name: device.download(array) for name, array in x.items()})
    heads = [kernel.Head(x["weight"][a:b], range(min(a, 40), min(b, 40))) for a, b in pairwise([0, 21, 42, 63])]
    for head in heads:  # a first round only collects what each rank would send
        kernel.forward(
            device, head._replace(gather=lambda own: summaries.append(own) or own), x["hidden"], x["targets"]
        )
    gathered = device.upload(np.concatenate([own.numpy() for own in summaries]))

    dweight, dhidden = device.zeros([63, 16], "float32"), 0
    for head, total in zip(heads, dweight.chunk(3), strict=True):
        inputs = (device, head._replace(gather=lambda _: gathered), x["hidden"], x["targets"])
        gradients = kernel.Gradients(x["dlogps"], device.empty([9, 16], "float32"), total)
        scores, kept = kernel.forward(*inputs, gradients if way == "one pass" else None)
        if way == "two passes":
            kernel.backward(*inputs, scores.log_totals, kept, gradients)
        dhidden += gradients.hidden
    actual = scores._asdict() | {"dhidden": dhidden, "dweight": dweight}
    assert max(relative_error(device.download(actual[name]), own) for name, own in expected.items()) < 1e-5
