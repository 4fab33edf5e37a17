"""Finds a folder's weights in whichever files hold them, under the names that they have there."""

from dataclasses import dataclass
from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.models.block_specs import HEAD
from paddle_post.models.placement import Readable, Tensors
from paddle_post.weights.checkpoint_format import read_tensors
from paddle_post.weights.comparing import are_equal
from paddle_post.weights.paddlenlp.pickles import pickled_tensors, read_pickle
from paddle_post.weights.paddlenlp.views import Transposed
from paddle_post.weights.rank_files import JoinedTensor
from paddle_post.weights.tensor_files import StoredTensor, read_indexed, read_shards

PDPARAMS = "model_state.pdparams"
# The first that exists is read.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", PDPARAMS, f"{PDPARAMS}.index.json")
PARAMETER_NAMES = "StructuredToParameterName@@"  # from a tensor's name to the one that the optimizer knows it by


@dataclass(frozen=True)
class StoredWeights:
    tensors: Tensors

    @property
    def files(self) -> list[Path]:
        return sorted({entry.path for tensor in self.tensors.values() for entry in _entries(tensor)})

    @property
    def dtype(self) -> str:
        """The narrowest type, up to float32, that holds every weight exactly."""
        weights = (tensor for name, tensor in self.tensors.items() if not name.endswith("rotary_emb.inv_freq"))
        labels = {entry.dtype for tensor in weights for entry in _entries(tensor)}
        in_bfloat16 = {"BF16", "U16", "U8"}  # the bytes of MXFP4 hold numbers that fit it
        return "bfloat16" if labels <= in_bfloat16 else "float16" if labels == {"F16"} else "float32"

    def with_masters(self, masters: Tensors, tied: bool) -> "StoredWeights":
        """Replaces rounded weights with PaddleNLP's float32 master weights."""
        tensors = dict(self.tensors)
        copies = [tensor for name, tensor in tensors.items() if _is_tied_copy(name)]
        # A tied embedding and head share one master weight. If they differ, both are kept, and are refused later.
        if tied and any(map(_is_tied_copy, masters)) and (len(copies) != 2 or are_equal(*copies)):
            tensors = {name: tensor for name, tensor in tensors.items() if not _is_tied_copy(name)}
        return StoredWeights({**tensors, **masters})


def find_weights(folder: Path, tied: bool) -> StoredWeights:
    rounded = StoredWeights(read_tensors(folder, "model") or read_indexed(folder / PDPARAMS, _read_pdparams) or {})
    weights = rounded.with_masters(read_shards(folder, "master_weights") or {}, tied)
    if weights.tensors:
        return weights
    if piece := min(folder.glob("model_state.*.pdparams"), default=None):
        raise InputError(
            f"{piece} is one rank's part of a model. Have PaddleNLP save it with unified_checkpoint set to true."
        )
    raise InputError(
        f"{folder} has no model.safetensors, model.safetensors.index.json or {PDPARAMS}. "
        "For a model in another format, save it again with transformers' save_pretrained."
    )


def _read_pdparams(path: Path) -> dict[str, Readable]:
    return pickled_tensors(read_pickle(path))


def _is_tied_copy(name: str) -> bool:
    return name == HEAD or name.endswith(".embed_tokens.weight")


def _entries(tensor: Readable) -> list[StoredTensor]:
    if isinstance(tensor, JoinedTensor):
        return [block for _, block in tensor.blocks]
    if isinstance(tensor, Transposed):
        return _entries(tensor.tensor)
    assert isinstance(tensor, StoredTensor)
    return [tensor]
