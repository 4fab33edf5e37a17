"""A CUDA graph played by the CPU. A replay repeats the recorded kernels on the same memory, without our Python.

So whatever a step takes from the host, other than through its input tensor, is frozen at the capture, as on a GPU.
"""

import ctypes
import inspect
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import paddle
from paddle import Tensor, _C_ops

from paddle_post.kernels.device import Pointer
from tests.gpu import launches

_EMPTY = _C_ops.empty
_NOT_KERNELS = {"__new__", "__init__", "__hash__", "__getattribute__", "__setattr__", "__delattr__", "data_ptr"}


def _tensors(value):
    values = value if type(value) in (list, tuple) else [value]
    return [each for each in values if isinstance(each, Tensor) and each._is_initialized()]


def _aliases(value):
    """Other tensors on the same memory, because `contiguous` moves the tensor that it is called on."""
    if type(value) in (list, tuple):
        return type(value)(map(_aliases, value))
    if not _tensors(value):
        return value
    alias = _EMPTY([0], paddle.float32, paddle.CPUPlace())
    alias.get_tensor()._share_data_with(value.get_tensor())
    return alias


def _arrays(value):
    """The tensors among a call's arguments. A Triton launch has its own in a list of pointers."""
    if type(value) in (list, tuple):
        return [tensor for each in value for tensor in _arrays(each)]
    return _aliases(_tensors(value.array if isinstance(value, Pointer) else value))


def _bytes(tensor):
    return ctypes.string_at(tensor.data_ptr(), int(tensor.size) * tensor.element_size())


def _is_kernel(name, value):
    """Paddle's Python functions all end in one of these: a compiled function, or a stand-in for one."""
    is_stand_in = getattr(value, "__module__", None) == "tests.gpu.stand_ins"
    return name not in _NOT_KERNELS and (inspect.isbuiltin(value) or inspect.ismethoddescriptor(value) or is_stand_in)


class Graph:
    def __init__(self, gpu, _place=None):
        self.gpu, self.calls, self.is_inside_a_call, self.stack = gpu, [], False, ExitStack()
        self.overwritten = None  # during a capture: the tensors that calls may change, and their bytes before that

    @contextmanager
    def recording(self):
        """Gives the list of calls. Each ends with the tensors that it made, and their bytes."""
        with ExitStack() as stack:
            stack.enter_context(patch.object(self.gpu.triton, "_run", self._recorded(self.gpu.triton._run, True)))
            for owner in (_C_ops, paddle, Tensor):
                for name, value in list(vars(owner).items()):
                    if _is_kernel(name, value) and callable(value):
                        setattr(owner, name, self._recorded(value, name.endswith("_") and not name.endswith("__")))
                        stack.callback(setattr, owner, name, value)
            yield self.calls

    def capture_begin(self):
        self.host_work = (len(self.gpu.waits), self.gpu.calls["upload"])
        self.overwritten = []
        self.stack.enter_context(self.recording())

    def capture_end(self):
        self.stack.close()
        if self.host_work != (len(self.gpu.waits), self.gpu.calls["upload"]):
            raise RuntimeError(f"a capture may neither upload nor wait, and the last wait was in {self.gpu.waits[-1:]}")
        self.gpu.calls["capture"] += 1
        for tensor, contents in reversed(self.overwritten):  # a capture computes nothing, and advances no state
            ctypes.memmove(tensor.data_ptr(), contents, len(contents))
        for *_, written in self.calls:
            for tensor, size in written.values():
                ctypes.memset(tensor.data_ptr(), 255, size)

    def replay(self):
        assert self.calls, "the graph was reset"
        self.gpu.calls["replay"] += 1
        with launches.one("replay"):
            for function, args, kwargs, written in self.calls:
                results = _tensors(function(*_aliases(args), **kwargs))
                for place, (tensor, size) in written.items():
                    ctypes.memmove(tensor.data_ptr(), results[place].data_ptr(), size)

    def reset(self):
        self.calls = []

    def _recorded(self, function, works_in_place):
        def record(*args, **kwargs):
            if self.is_inside_a_call:
                return function(*args, **kwargs)
            self.is_inside_a_call = True
            try:
                before = _aliases(args)
                if works_in_place and self.overwritten is not None:
                    self.overwritten += [
                        (tensor, _bytes(tensor)) for tensor in _arrays(before) if tensor.is_contiguous()
                    ]
                result = function(*args, **kwargs)
                inputs = [tensor for value in (*before, *kwargs.values()) for tensor in _tensors(value)]
                written = {
                    place: (_aliases(tensor), int(tensor.size) * tensor.element_size())
                    for place, tensor in enumerate(_tensors(result))
                    if tensor.size and not any(map(tensor._is_shared_buffer_with, inputs))
                }
                if written or works_in_place:
                    self.calls.append((function, before, kwargs, written))
                return result
            finally:
                self.is_inside_a_call = False

        return record
