"""A GPU played by the CPU. Each kernel refuses what the real one refuses, and rounds where the real one does.

They sit under Paddle's Python functions, whose own checks still run. Rules and arithmetic follow Paddle's CUDA sources.
"""

import os
import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from paddle_post.kernels.device import Card
from paddle_post.ops import devices, gpu, tensors
from paddle_post.ops.gpu import first_contact, flashmask, triton_device
from tests.gpu import launches
from tests.gpu.graphs import Graph
from tools.kernels.interpreter import Interpreted

LOW = (paddle.float16, paddle.bfloat16)
V100, RTX, H100 = ("Tesla V100", (7, 0)), ("NVIDIA GeForce RTX 4090", (8, 9)), ("NVIDIA H100 80GB HBM3", (9, 0))
PINNED = object()
_real = {
    "matmul": paddle.matmul,
    "to_tensor": paddle.to_tensor,
    "from_host": tensors.from_host,
    "get_flags": paddle.get_flags,
    "set_flags": paddle.set_flags,
    "add": Tensor.__add__,
    "gather": paddle.gather,
    "embedding": _C_ops.embedding,
    "scatter_": Tensor.scatter_,
    "concat": paddle.concat,
    "numpy": Tensor.numpy,
    "cumsum": _C_ops.cumsum,
    "swiglu": _C_ops.swiglu,
    "squared_l2_norm": _C_ops.squared_l2_norm,
}


def need(condition, rule):
    if not condition:
        raise ValueError(f"the kernel needs {rule}")


def wide(x):
    return x.astype("float32")


def caller():
    """The name of the product's file that made this call."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((file.name for file in files if "paddle_post" in file.parts), "a test")


class InterpretedPaddle(Interpreted, triton_device.PaddleDevice):
    """Runs the real Triton kernels on Paddle's CPU tensors. A card with few processors keeps their grids small."""

    def __init__(self, stand_in):
        super().__init__(Card(stand_in.capability, 4))
        self.stand_in = stand_in

    def _run(self, kernel, grid, arguments, constants):
        arrays = [x.array for x in (*arguments, *constants.values()) if hasattr(x, "array")]
        need(not any(map(self.stand_in.is_pinned, arrays)), "tensors on the GPU")
        self.stand_in.calls[kernel.__name__] += 1
        with launches.one(kernel.__name__):
            super()._run(kernel, grid, arguments, constants)


class Gpu:
    checked_kernels = ("flashmask",)  # None for all

    def __init__(self, name="NVIDIA A100-SXM4-80GB", capability=(8, 0), flash_version=2):
        self.name, self.capability = name, capability
        self.flags = {"FLAGS_flash_attn_version": flash_version, "FLAGS_cudnn_deterministic": False}
        self.flags["FLAGS_embedding_deterministic"] = 0
        self.calls = Counter()
        self.pack_lengths = set()
        self.waits = []  # the files in which the host would stand still until the GPU has caught up
        self.races = set()  # the files in which a kernel added numbers up in an order that can vary
        self.on_host = False
        self.triton = InterpretedPaddle(self)
        self._pinned = weakref.WeakValueDictionary()
        self._in_flight = {}  # by address: pinned memory, and what a queued copy will put there

    @contextmanager
    def installed(self):
        kernels = ["flashmask_attention", "flashmask_attention_v2", "swiglu"]
        kernels += ["fused_rotary_position_embedding", "fused_linear_param_grad_add", "squared_l2_norm"]
        reads = ["numpy", "item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__"]
        sized_by_their_values = ["nonzero", "masked_select", "unique", "repeat_interleave_with_tensor_index"]
        changes = [
            (devices, "uses_gpu_forms", lambda: not self.on_host),
            (paddle, "device_guard", self.device_guard),
            (paddle.device.cuda, "get_device_name", lambda: self.name),
            (paddle.device.cuda, "get_device_capability", lambda: self.capability),
            (paddle.device.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=80 << 30)),
            (paddle.device, "synchronize", lambda: self.wait()),
            (paddle, "get_flags", self.get_flags),
            (paddle.base.framework, "get_flags", self.get_flags),
            (paddle, "set_flags", self.set_flags),
            (flashmask, "versions", {}),
            (triton_device, "current", lambda: self.triton),
            (triton_device, "failed", set()),
            (first_contact, "checked", set()),
            (first_contact, "run_apart", self.run_checks),
            (paddle, "CUDAPinnedPlace", lambda: PINNED),
            (paddle, "to_tensor", self.to_tensor),
            (tensors, "from_host", self.from_host),
            (paddle.cuda, "mem_get_info", lambda: (60 << 30, 80 << 30)),
            (paddle.device.cuda, "memory_reserved", lambda: 20 << 30),
            (paddle.device.cuda, "memory_allocated", lambda: 16 << 30),
            (gpu.graphs.graphs, "CUDAGraph", partial(Graph, self)),
            (paddle, "matmul", self._queued("matmul")),
            (paddle, "gather", self.gather),
            (Tensor, "gather", lambda x, index: self.gather(x, index)),
            (_C_ops, "embedding", self.embedding),
            (_C_ops, "index_add", self._adding(_C_ops.index_add)),
            (_C_ops, "index_add_", self._adding(_C_ops.index_add_)),
            (Tensor, "__add__", lambda x, y: self.add(x, y)),
            (Tensor, "scatter_", lambda x, index, updates: self.scatter_(x, index, updates)),
            (paddle, "concat", self.concat),
            (Tensor, "cuda", lambda x, blocking=True: self.cuda(x, blocking)),
            (Tensor, "set_value", self._setting(Tensor.set_value)),
            (Tensor, "copy_", self._copying(Tensor.copy_)),
            *((Tensor, name, self._reading(getattr(Tensor, name))) for name in reads),
            *((_C_ops, name, self._reading(getattr(_C_ops, name))) for name in sized_by_their_values),
            (_C_ops, "argsort", self._on_thrust(_C_ops.argsort)),
            (_C_ops, "cumsum", self._on_thrust(self.cumsum)),
            (Tensor, "__getitem__", self._indexing(Tensor.__getitem__)),
            *((_C_ops, name, self._queued(name)) for name in kernels),
        ]
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ))
            for owner, name, value in changes:
                stack.enter_context(patch.object(owner, name, value))
            yield self

    def run_checks(self, checks):
        """In this process. The interpreter is slow, so only the checks of `checked_kernels` run."""
        runner = first_contact.CheckRunner("cpu", gpu.determinism.is_on(), set(), {})
        chosen = (check for check in checks if self.checked_kernels is None or check.kernel in self.checked_kernels)
        return [first_contact.Outcome(kernel, shape, *runner.run(run)) for kernel, shape, run in chosen]

    def _queued(self, name):
        def kernel(*args, **kwargs):
            need(not any(self.is_pinned(x) for x in args if isinstance(x, Tensor)), "tensors on the GPU")
            self.calls[name] += 1
            with launches.one(name):
                return getattr(self, name)(*args, **kwargs)

        return kernel

    # The host and the queue.

    @contextmanager
    def device_guard(self, device):
        before, self.on_host = self.on_host, device == "cpu"
        try:
            yield
        finally:
            self.on_host = before

    def wait(self):
        if self.on_host:
            return
        self.waits.append(caller())
        for pinned, values in self._in_flight.values():
            paddle.assign(values, pinned)
        self._in_flight.clear()

    def is_pinned(self, x):
        return x._is_initialized() and x.data_ptr() in self._pinned

    def _reading(self, read):
        def reading(x, *args, **kwargs):
            if not self.is_pinned(x):  # the host reads its own memory at once, finished or not
                self.wait()
            return read(x, *args, **kwargs)

        return reading

    def _on_thrust(self, kernel):
        """A single row is sorted, or summed along, by a library that waits."""

        def run(x, *args, **kwargs):
            if x.size == x.shape[-1]:
                self.wait()
            return kernel(x, *args, **kwargs)

        return run

    def _indexing(self, getitem):
        """A mask's count is read, and a list is copied up."""

        def indexing(x, key):
            for part in key if isinstance(key, tuple) else [key]:
                if isinstance(part, list | np.ndarray) or (isinstance(part, Tensor) and part.dtype == paddle.bool):
                    self.wait()
            return getitem(x, key)

        return indexing

    def _setting(self, set_value):
        def setting(x, values):
            need(not self.is_pinned(x), "a tensor that may move to the GPU")
            self.wait()
            set_value(x, values)

        return setting

    def _copying(self, copy):
        def copying(target, source, blocking):
            if blocking:
                self.wait()
            if blocking or not self.is_pinned(target):
                return copy(target, source, blocking)
            need(target.shape == source.shape and target.dtype == source.dtype, "a target like its source")
            self._in_flight[target.data_ptr()] = (target, source.clone())
            self.calls["download"] += 1

        return copying

    def to_tensor(self, data, dtype=None, place=None, stop_gradient=True):
        tensor = _real["to_tensor"](data, dtype, None if place is PINNED else place, stop_gradient)
        if place is PINNED:
            self._pinned[tensor.data_ptr()] = tensor
        elif place is None and tensor.size > 1:  # a single number is filled in by a kernel
            self.wait()
        return tensor

    def from_host(self, values, dtype, place):
        tensor = _real["from_host"](values, dtype)
        if place is PINNED:
            self._pinned[tensor.data_ptr()] = tensor
        elif tensor.size:
            self.wait()
        return tensor

    def cuda(self, x, blocking):
        if not self.is_pinned(x):
            return x
        if blocking:
            self.wait()
        self.calls["upload"] += 1
        with launches.one("upload"):
            return self._in_flight.get(x.data_ptr(), (x, x))[1].clone()

    def get_flags(self, names):
        names = [names] if isinstance(names, str) else names
        return {name: self.flags[name] if name in self.flags else _real["get_flags"](name)[name] for name in names}

    def set_flags(self, flags):
        self.flags |= {name: value for name, value in flags.items() if name in self.flags}
        _real["set_flags"]({name: value for name, value in flags.items() if name not in self.flags})

    # Kernels that add with atomics.

    def _note_race(self, index, addends, file):
        """Two numbers have one sum in either order, and zeros change none."""
        counts = _real["numpy"](wide(addends)).reshape(index.size, -1).any(axis=1)
        if np.bincount(_real["numpy"](index).ravel(), counts).max() > 2:
            self.races.add(file)

    def _racing_gradient(self, rows, index):
        if not rows.stop_gradient:
            rows.register_hook(partial(self._note_race, index, file=caller()))
        return rows

    def _adding(self, index_add):
        def adding(x, index, values, axis, **options):
            if self.flags["FLAGS_cudnn_deterministic"]:
                need(values.ndim == 1, "few numbers, as it now runs on one thread")
            else:
                self._note_race(index, values, caller())
            return index_add(x, index, values, axis, **options)

        return adding

    def embedding(self, index, table, *options):
        rows = _real["embedding"](index, table, *options)
        return rows if self.flags["FLAGS_embedding_deterministic"] else self._racing_gradient(rows, index)

    def gather(self, x, index):
        rows = _real["gather"](wide(x), index).astype(x.dtype) if x.dtype in LOW else _real["gather"](x, index)
        return self._racing_gradient(rows, index)

    def cumsum(self, x, axis, *options, **out):
        """A parallel scan, in which each total is added up in an order of its own. So totals need not rise steadily."""
        if self.on_host or x.ndim != 2 or x.dtype != paddle.float64:
            return _real["cumsum"](x, axis, *options, **out)
        need(axis == 1, "rows here")
        totals = _real["numpy"](x).copy()
        for doublings in range(totals.shape[1].bit_length()):
            totals[:, 1 << doublings :] += totals[:, : -(1 << doublings)].copy()
        return _real["to_tensor"](totals)

    # Stock kernels that the CPU lacks in 16 bits.

    def matmul(self, x, y, transpose_x=False, transpose_y=False):
        need(x.dtype == y.dtype, "one type")
        need(x.dtype != paddle.bfloat16 or self.capability >= (8, 0), "compute capability 8 for bfloat16")
        if x.dtype not in LOW:
            return _real["matmul"](x, y, transpose_x, transpose_y)
        return _real["matmul"](wide(x), wide(y), transpose_x, transpose_y).astype(x.dtype)

    def add(self, x, y):
        if x.dtype in LOW and isinstance(y, Tensor):
            need(x.dtype == y.dtype, "one type, or it promotes with a warning")
            return launches.one_each_way("add", lambda x, y: _real["add"](wide(x), wide(y)).astype(x.dtype), x, y)
        return _real["add"](x, y)

    def concat(self, parts, axis=0):
        need(len({x.dtype for x in parts}) == 1, "one type")
        if parts[0].dtype not in LOW:
            return _real["concat"](parts, axis)
        return _real["concat"](list(map(wide, parts)), axis).astype(parts[0].dtype)

    def scatter_(self, x, index, updates):
        need(x.dtype == updates.dtype, "one type")
        need(len(np.unique(_real["numpy"](index))) == index.size, "distinct places, as its writes race")
        self.calls["scatter_"] += 1
        paddle.assign(_real["scatter_"](wide(x), index, wide(updates)).astype(x.dtype), x)
        return x

    def swiglu(self, x, y):
        need(y is None and x.shape[-1] % 2 == 0, "the gate and the value side by side")
        return launches.one_each_way("swiglu", lambda x: _real["swiglu"](wide(x), None).astype(x.dtype), x)

    def squared_l2_norm(self, x):
        need(x.dtype == paddle.float32, "float32, as it sums in its input's type")
        return _real["squared_l2_norm"](x)

    # Kernels that only a GPU has.

    def flashmask_attention(self, q, k, v, rows, seed, dropout, causal, return_softmax, is_test, rng_name):
        need(seed is None and dropout == 0 and not return_softmax, "no dropout here")
        return self._attend(q, k, v, rows, q.shape[-1] ** -0.5, causal), None, None, None

    def flashmask_attention_v2(self, q, k, v, rows, block_mask, scale, causal):
        need(self.capability[0] == 9 and block_mask is None, "Hopper")
        return self._attend(q, k, v, rows, scale, causal), None

    def _attend(self, q, k, v, rows, scale, causal):
        need(self.capability >= (8, 0), "compute capability 8")
        need(q.dtype in LOW and q.dtype == k.dtype == v.dtype, "float16 or bfloat16")
        need(q.ndim == 4 and k.shape == v.shape, "[batch, tokens, heads, dim]")
        batch, tokens, heads, dim = q.shape
        need(dim % 8 == 0 and dim <= 256 and k.shape[3] == dim, "a head size that is a multiple of 8, up to 256")
        need(dim <= 192 or self.capability in ((8, 0), (9, 0)), "an A100 or H100 for the gradient of heads over 192")
        need(heads % k.shape[2] == 0, "whole groups of heads")
        need(all(x.data_ptr() % 16 == 0 or not x.is_contiguous() for x in (q, k, v)), "16-byte alignment")
        need(causal and rows.dtype == paddle.int32 and rows.shape == [batch, 1, tokens, 1], "causal start rows")
        self.pack_lengths.add(tokens)
        if not q.stop_gradient and not self.flags["FLAGS_cudnn_deterministic"]:
            self.races.add(caller())
        query = paddle.arange(tokens, dtype="int32").unsqueeze(1)
        masked = paddle.logical_or(query < query.T, query >= rows.transpose([0, 1, 3, 2]))
        k, v = (paddle.repeat_interleave(wide(x), heads // x.shape[2], 2).transpose([0, 2, 1, 3]) for x in (k, v))
        scores = _real["matmul"](wide(q).transpose([0, 2, 1, 3]), k, False, True) * scale - wide(masked) * 1e30
        weights = wide(paddle.nn.functional.softmax(scores).astype(q.dtype))
        return _real["matmul"](weights, v).transpose([0, 2, 1, 3]).contiguous().astype(q.dtype)

    def fused_rotary_position_embedding(self, q, k, v, sin, cos, position_ids, neox, time_major, base):
        need(k is None and v is None and position_ids is None and not time_major, "only q here")
        need(q.ndim == 4 and q.shape[3] % 2 == 0, "[batch, tokens, heads, an even dim]")
        need(sin.dtype == cos.dtype == q.dtype, "tables of q's type")
        need(sin.shape == cos.shape == [1, q.shape[1], 1, q.shape[3]], "a whole row of each table for each token")
        index, half = np.arange(q.shape[3]), q.shape[3] // 2
        partner, leads = (index ^ 1, index % 2 == 0) if neox else ((index + half) % (2 * half), index < half)
        turned = _real["gather"](wide(q), _real["to_tensor"](partner), 3) * _real["to_tensor"](
            1 - 2 * np.float32(leads)
        )
        return (wide(q) * wide(cos) + turned * wide(sin)).astype(q.dtype), None, None

    def fused_linear_param_grad_add(self, x, dout, dweight, dbias, multi_precision, has_bias):
        need(x.dtype == dout.dtype and x.shape[:-1] == dout.shape[:-1], "inputs of one type and length")
        need(x.shape[-1] % 8 == 0 and dout.shape[-1] % 8 == 0, "aligned rows")
        need(multi_precision and dbias is None and not has_bias, "a float32 sum and no bias here")
        product = _real["matmul"](wide(x).flatten(0, -2), wide(dout).flatten(0, -2), True, False)
        if dweight is None:
            return product, None
        need(dweight.dtype == paddle.float32 and dweight.shape == product.shape, "a float32 gradient of that shape")
        need(dweight.is_contiguous() and dweight.data_ptr() % 16 == 0, "a contiguous, aligned gradient")
        return dweight.add_(product), None


def short_start():
    """The check of a long pack has tests of its own."""
    return patch.object(flashmask, "checked_lengths", lambda _pack_tokens: [256])
