"""One way to run a job, and the part of the model that each pipeline stage then holds."""

import math
from dataclasses import dataclass
from functools import cached_property

from paddle_post.arguments import Settings
from paddle_post.common import machine
from paddle_post.models.block_specs import AttentionSpec, LayerSpec, MixerCost, MixerSpec
from paddle_post.models.parameters import Parameter, ParameterTable
from paddle_post.models.spec import ModelSpec
from paddle_post.parallel.layout import Layout
from paddle_post.parallel.stages import Stage, stages_of
from paddle_post.run.checkpoints.save_options import SaveOptions
from paddle_post.training.start.initial_model import InitialModel

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class PlannedJob:
    settings: Settings
    model: InitialModel
    layout: Layout
    device: str
    save_options: SaveOptions

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def precision(self) -> str:
        return precision_on(self.device, self.settings)

    @property
    def activation_bytes(self) -> int:
        """The size of a number between matmuls. A CPU rounds such numbers, but keeps most in float32."""
        return 2 if self.device == "gpu" and self.precision != "fp32" else 4

    @property
    def narrows(self) -> bool:
        """Whether a CPU keeps a dense branch's activations in bfloat16 where only its own kernels read them."""
        has_type = self.device == "cpu" and self.precision == "bf16" and machine.has_bfloat16()
        return has_type and self.layout.tensor == 1 and not (self.model.lora and self.model.lora.dropout)

    @property
    def recompute(self) -> str | None:
        return self.settings.model.recompute_granularity if self.settings.training.recompute else None

    @property
    def offloads(self) -> bool:
        return self.device == "gpu" and self.settings.training.offload_optim

    @property
    def token_split(self) -> int:
        """The ranks among which the residual stream is divided."""
        return self.layout.tensor if self.layout.sequence_parallel else 1

    def computes_only_scored(self, layer: LayerSpec) -> bool:
        reuses = isinstance(layer.mixer, AttentionSpec) and layer.mixer.reuses is not None
        return reuses and self.spec.skips_unscored and not self.layout.sequence_parallel

    def cost(self, mixer: MixerSpec) -> MixerCost:
        return mixer.cost(self.layout.tensor, self.layout.context)

    def master_bytes(self, parameter: Parameter) -> int:
        """A 16-bit weight that trains has a float32 master. For bf16, a CPU stores only the master's lower half."""
        size = 2 if self.device == "cpu" and self.precision == "bf16" else 4
        return size * parameter.size * (parameter.trains and parameter.dtype != "float32")

    @cached_property
    def trained_sizes(self) -> list[int]:
        """The numbers in each tensor that is saved."""
        shapes = self.model.lora.tensor_shapes(self.spec) if self.model.lora else self.spec.tensor_shapes()
        return list(map(math.prod, shapes.values()))

    @cached_property
    def table(self) -> ParameterTable:
        dtype = DTYPES[self.precision]
        return ParameterTable(
            lora=self.model.lora,
            quantization=self.model.quantization,
            untrained=self.spec.untrained(self.settings.training.freeze_router),
            dtype=dtype,
            embedding_dtype="float32" if self.settings.model.fp32_embeddings_and_head else dtype,
            stay_in_bfloat16=self.model.published_in_bfloat16 if self.device == "cpu" else frozenset(),
            tensor_ranks=self.layout.tensor,
            expert_ranks=self.layout.expert,
            splits_tokens=self.layout.sequence_parallel,
        )

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.spec, self.table, self.layout)


def precision_on(device: str, settings: Settings) -> str:
    """The precision that `Job.precision` will choose, if CPU ranks are like the CPU that plans."""
    training = settings.training
    asked = "bf16" if training.bf16 else "fp16" if training.fp16 else "fp32"
    is_heeded = device == "gpu" or training.emulate_precision or (training.bf16 and machine.has_bfloat16())
    return asked if is_heeded else "fp32"
