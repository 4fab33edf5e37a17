"""Which modules have an adapter, and which tensors train beside it."""

import math
import re
from dataclasses import dataclass

from paddle_post.models.block_specs import SCORE, VOCABULARY_TABLES, LinearSpec, Shapes
from paddle_post.models.spec import ModelSpec

LORA_A, LORA_B = "lora_A", "lora_B"


def can_train_whole(name: str) -> bool:
    """Whether a tensor can train in full beside an adapter. A projection cannot, as it is fused with frozen ones."""
    return name in (*VOCABULARY_TABLES, SCORE) or name.endswith(("norm.weight", "norm_f.weight"))


@dataclass(frozen=True)
class Lora:
    """A module's weight acts as `W + scaling * B @ A`. `<module>.lora_A` is [rank, in], `.lora_B` [out, rank].

    Where the module is that of all experts, each of them has such a pair, and the pairs are stacked.
    """

    rank: int
    alpha: float
    dropout: float
    rank_stabilized: bool
    modules: frozenset[str]  # "model.layers.0.self_attn.q_proj" and the like
    trained: frozenset[str]  # the full names of the base model's tensors that are not frozen

    @property
    def scaling(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def trains(self, name: str) -> bool:
        return name in self.trained or name.endswith((LORA_A, LORA_B))

    def __str__(self) -> str:
        def short(names: frozenset[str]) -> str:
            return ", ".join(sorted({re.sub(r".*?((experts\.)?\w+)(\.weight)?$", r"\1", name) for name in names}))

        scale = f"rank {self.rank} and alpha {self.alpha:g}{' (rsLoRA)' * self.rank_stabilized}"
        beside = f", beside the whole of {short(self.trained)}" if self.trained else ""
        return f"{scale} on {len(self.modules)} modules ({short(self.modules)}){beside}"

    def tensor_shapes(self, spec: ModelSpec) -> Shapes:
        """Every tensor that trains: the adapter's matrices, then `trained`."""
        shapes: Shapes = {}
        for module, linear in spec.adaptable().items():
            if module in self.modules:
                shapes |= self.shapes_for(module, linear)
        return shapes | {name: shape for name, shape in spec.tensor_shapes().items() if name in self.trained}

    def shapes_for(self, module: str, linear: LinearSpec) -> Shapes:
        a, b = (self.rank * max(linear.experts, 1), linear.inputs), (linear.outputs, self.rank)
        return {f"{module}.{LORA_A}": a, f"{module}.{LORA_B}": b}
