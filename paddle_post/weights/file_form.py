"""Maps a model's tensors to those of its files, which may stack the experts, add a prefix or hold extras."""

import re
from dataclasses import replace

from paddle_post.models.placement import Readable, Tensors
from paddle_post.models.spec import LinearSpec, ModelSpec, TensorSpec
from paddle_post.weights.paddlenlp.views import Flattened, Stacked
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
        stacked = linear.fused_name if linear.fused_name in tensors else f"{linear.modules[0][0]}.weight"
        whole = (linear.experts, linear.outputs // linear.experts, linear.inputs)
        if (found := tensors.get(stacked)) and found.shape == whole:
            del tensors[stacked]
            tensors |= _unstacked(found, linear)
    return tensors, others


def _unstacked(stacked: Readable, linear: LinearSpec) -> dict[str, Readable]:
    tensors, first = dict[str, Readable](), 0
    for name, shape in linear.tensor_shapes().items():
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
    for linear in spec.linears():
        if linear.experts and len(shapes := linear.tensor_shapes()) == 1:
            (name,) = shapes
            entries[name] = (entries[name][0], (linear.experts, linear.outputs // linear.experts, linear.inputs))
    return FileForm(entries, {**others, **{entries[name][0]: tensor for name, tensor in untrained.items()}})
