"""One way to run a job, and the parameters that it leaves with each pipeline stage."""

import math
from dataclasses import dataclass
from functools import cache

from paddle_post.arguments import Settings
from paddle_post.models.lora import LORA_A, LORA_B, Lora
from paddle_post.models.spec import EMBEDDING, HEAD, SCORE, LayerSpec, LinearSpec, ModelSpec, NormSpec, Shapes
from paddle_post.parallel.layout import Layout


@dataclass(frozen=True)
class PlannedJob:
    settings: Settings
    spec: ModelSpec
    lora: Lora | None
    layout: Layout
    device: str

    @property
    def low_bytes(self) -> int:
        """Of a number between matmuls, or in a frozen matrix. A CPU only rounds them."""
        training = self.settings.training
        return 2 if self.device == "gpu" and (training.bf16 or training.fp16) else 4

    @property
    def recompute(self) -> str | None:
        return self.settings.model.recompute_granularity if self.settings.training.recompute else None

    @property
    def token_split(self) -> int:
        """The ranks among which the residual stream is divided."""
        return self.layout.tensor if self.layout.sequence_parallel else 1

    def stages(self) -> list["Stage"]:
        layout, spec = self.layout, self.spec
        sizes = _sizes(spec, self.lora, layout.tensor, self.low_bytes)
        runs, stages = layout.layer_runs(len(spec.layers)), []
        for index in range(layout.pipeline):
            layers = [layer for run in runs[index :: layout.pipeline] for layer in run]
            is_last = index == layout.pipeline - 1
            has_table = index == 0 or (is_last and spec.tied)
            parts = [sizes[layer] for layer in layers] + [sizes["embedding"]] * has_table + [sizes["head"]] * is_last
            whole = sizes["embedding"] if spec.tied and has_table else WeightBytes()
            stages.append(
                Stage(index, tuple(spec.layers[layer] for layer in layers), is_last, sum(parts, WeightBytes()), whole)
            )
        return stages


@dataclass(frozen=True)
class WeightBytes:
    """In bytes, on one tensor rank and before sharding."""

    weights: float = 0
    gradients: float = 0
    largest_weight: float = 0
    largest_gradient: float = 0

    def __add__(self, other: "WeightBytes") -> "WeightBytes":
        return WeightBytes(
            self.weights + other.weights,
            self.gradients + other.gradients,
            max(self.largest_weight, other.largest_weight),
            max(self.largest_gradient, other.largest_gradient),
        )


@dataclass(frozen=True)
class Stage:
    index: int
    layers: tuple[LayerSpec, ...]
    has_head: bool
    size: WeightBytes
    tied: WeightBytes  # the part of it that sharding's stage 3 leaves whole


@cache
def _sizes(spec: ModelSpec, lora: Lora | None, tensor: int, low_bytes: int) -> dict[int | str, WeightBytes]:
    """Of each layer, the embedding and the head."""
    trained = lora.tensor_shapes(spec) if lora else spec.tensor_shapes()

    def size(shapes: Shapes, ranks: int = 1, frozen_bytes: int = 4) -> WeightBytes:
        """Of tensors that are one parameter."""
        count = sum(map(math.prod, shapes.values())) / ranks
        gradient = 4 * count * any(name in trained for name in shapes)
        return WeightBytes(*(gradient or count * frozen_bytes, gradient) * 2)

    def of_part(part: LinearSpec | NormSpec) -> WeightBytes:
        shapes = part.tensor_shapes()
        if isinstance(part, NormSpec):
            return size(shapes)
        matrix: Shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        adapters = (f"{module}.{side}" for module, _ in part.modules for side in (LORA_A, LORA_B))
        small = [{name: shapes[name]} for name in shapes.keys() - matrix.keys()]
        small += [{name: trained[name]} for name in adapters if name in trained]
        return sum(map(size, small), size(matrix, tensor, low_bytes))

    shapes = spec.tensor_shapes()
    embedding, head, score = ({name: shapes[name]} if name in shapes else {} for name in (EMBEDDING, HEAD, SCORE))
    sizes: dict[int | str, WeightBytes] = {"embedding": size(embedding, tensor)}
    sizes["head"] = of_part(spec.final_norm) + size(head, tensor) + size(score)
    return sizes | {index: sum(map(of_part, layer.parts()), WeightBytes()) for index, layer in enumerate(spec.layers)}
