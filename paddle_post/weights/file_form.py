"""Maps a model's tensors to those of its files, which may stack the experts, add a prefix or hold extras."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from paddle_post.models.block_specs import LinearSpec, TensorSpec
from paddle_post.models.hybrid_specs import LinearAttentionSpec
from paddle_post.models.placement import Readable, Region, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.paddlenlp.views import Flattened, Stacked, SwappedAxes
from paddle_post.weights.tensor_files import FileForm, StoredTensor
from paddle_post.weights.tensor_names import file_name, spec_name


def from_file_form(stored: Tensors, spec: ModelSpec) -> tuple[dict[str, Readable], dict[str, Readable]]:
    """Separates the model's tensors from the extras. It accepts published files and transformers' internal layout."""
    tensors: dict[str, Readable] = {}
    others: dict[str, Readable] = {}
    aliases = {part.alias: part.name for part in spec.parts() if isinstance(part, TensorSpec)}
    for name, tensor in stored.items():
        own = spec_name(name, spec)
        if spec.unused and (re.match(spec.unused, name) or re.match(spec.unused, own)):
            others[name] = tensor
        else:
            tensors[aliases.get(own, own)] = tensor
    for linear in filter(lambda linear: linear.experts, spec.linears()):
        module = linear.modules[0][0]
        stacked = linear.fused_name if linear.fused_name in tensors else f"{module}.weight"
        whole = _stacked_shape(linear)
        if (found := tensors.get(stacked)) and found.shape == whole:
            del tensors[stacked]
            tensors |= _unstacked(SwappedAxes(found) if linear.stored_as == "transposed" else found, linear)
        if linear.bias and (bias := tensors.pop(f"{linear.fused_name}_bias", None)):
            tensors[f"{module}.bias"] = _Vector(bias) if bias.shape == _bias_shape(linear) else bias
    return tensors, others


def _stacked_shape(linear: LinearSpec) -> tuple[int, ...]:
    sizes = (linear.outputs // linear.experts, linear.inputs)
    return linear.experts, *(sizes[::-1] if linear.stored_as == "transposed" else sizes)


def _bias_shape(linear: LinearSpec) -> tuple[int, ...]:
    return linear.experts, linear.outputs // linear.experts


@dataclass(frozen=True)
class _Vector:
    """A small tensor, flattened."""

    tensor: Readable

    @property
    def shape(self) -> tuple[int, ...]:
        return (math.prod(self.tensor.shape),)

    def read(self, region: Region = ()) -> np.ndarray:
        return self.tensor.read().ravel()[region]


def _unstacked(stacked: Readable, linear: LinearSpec) -> dict[str, Readable]:
    tensors, first = dict[str, Readable](), 0
    for name, shape in replace(linear, bias=False).tensor_shapes().items():
        if isinstance(stacked, StoredTensor):
            row_bytes = stacked.byte_count // linear.outputs
            offset = stacked.offset + first * row_bytes
            tensors[name] = replace(stacked, shape=shape, offset=offset, byte_count=shape[0] * row_bytes)
        else:
            tensors[name] = Stacked([(Flattened(stacked), range(first, first + shape[0]))])
        first += shape[0]
    return tensors


def file_form(spec: ModelSpec, others: Tensors, untrained: Tensors) -> FileForm:
    """Returns the form in which the family is published.

    `others` and `untrained` are copied unchanged, and `others` are named as in their files.
    """
    entries = {name: (file_name(name, spec), shape) for name, shape in spec.tensor_shapes().items()}
    transposed = set()
    for linear in spec.linears():
        if not linear.experts or len(modules := dict(linear.modules)) > 1:
            continue
        weight, bias = (f"{module}.{suffix}" for module in modules for suffix in ("weight", "bias"))
        stored = file_name(weight if linear.stored_as == "modules" else linear.fused_name, spec)
        entries[weight] = (stored, _stacked_shape(linear))
        entries |= {bias: (f"{stored}_bias", _bias_shape(linear))} if linear.bias else {}
        transposed |= {weight} if linear.stored_as == "transposed" else set()
    copied = {**others, **{entries[name][0]: tensor for name, tensor in untrained.items()}}
    return FileForm(entries, copied, frozenset(transposed), _never_rounded(spec))


def _never_rounded(spec: ModelSpec) -> frozenset[str]:
    """Small tensors that publishers store in float32 beside 16-bit weights, and that loaders keep so.

    A decay's error compounds from token to token, and a router's makes it choose other experts.
    """
    mixers = (layer.mixer for layer in spec.layers if isinstance(layer.mixer, LinearAttentionSpec))
    routers = (block.router for block in spec.routed.values() if block.correction_bias)
    return frozenset(part.name for part in (*routers, *(own for m in mixers for own in (m.log_rate, m.step_bias))))
