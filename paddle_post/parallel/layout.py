"""How the ranks are arranged, and whether the model can be split that way. Never imports Paddle."""

import math
from dataclasses import dataclass
from itertools import pairwise

from paddle_post.arguments import Settings
from paddle_post.common.errors import InputError
from paddle_post.models.parameters import Parameter
from paddle_post.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Layout:
    data: int = 1
    sharding: int = 1
    sharding_stage: int = 0
    whole_gradient_layers: int = 0  # the first ones, which are at stage 1 where the rest is at stage 2
    tensor: int = 1
    sequence_parallel: bool = False
    pipeline: int = 1
    virtual: int = 1
    context: int = 1
    expert: int = 1  # a divisor of the number of replicas

    @property
    def replicas(self) -> int:
        """Groups of ranks that each get different packs."""
        return self.data * self.sharding

    @property
    def ranks(self) -> int:
        return self.replicas * self.context * self.tensor * self.pipeline

    def shards(self, of_experts: bool = False) -> int:
        """How many ranks shard one weight's state. Context ranks hold the same weights, so they take part."""
        holders = self.sharding // math.gcd(self.sharding, self.expert) if of_experts else self.sharding
        return holders * self.context if self.sharding_stage else 1

    def copies(self, of_experts: bool = False) -> int:
        """How many sharding groups hold each weight."""
        return self.replicas * self.context // (self.expert if of_experts else 1) // self.shards(of_experts)

    def stage_of(self, parameter: Parameter) -> int:
        """The sharding stage of a parameter. Small ones stop at stage 1, and only stage 3 divides a frozen one."""
        stage = min(self.sharding_stage, 3 if parameter.is_matrix and not parameter.has_whole_gradient else 1)
        return stage if (parameter.trains or stage == 3) and self.shards(parameter.is_expert) > 1 else 0

    def share_of(self, parameter: Parameter, from_stage: int) -> float:
        """The fraction that one rank holds of a parameter's state, if that state is sharded from `from_stage` on."""
        return 1 / self.shards(parameter.is_expert) if self.stage_of(parameter) >= from_stage else 1

    def layer_runs(self, layers: int) -> list[range]:
        """The layers of each pipeline chunk. The remainder goes to the earlier chunks, as the last has the head."""
        chunks = self.pipeline * self.virtual
        each, odd = divmod(layers, chunks)
        return [range(*ends) for ends in pairwise(chunk * each + min(chunk, odd) for chunk in range(chunks + 1))]

    def micro_batch_count(self, packs: int) -> int:
        """Fleet's interleaved schedule needs at least two micro-batches for each stage."""
        return max(packs, 2 * self.pipeline) if self.virtual > 1 else packs

    def __str__(self) -> str:
        parts = {
            f"data {self.data}": self.data > 1,
            f"sharding {self.sharding} (stage {self.sharding_stage})": self.sharding_stage > 0,
            f"context {self.context}": self.context > 1,
            f"tensor {self.tensor}" + " (with sequence)" * self.sequence_parallel: self.tensor > 1,
            f"pipeline {self.pipeline}" + f" ({self.virtual} virtual stages)" * (self.virtual > 1): self.pipeline > 1,
        }
        whole = " x ".join(text for text, used in parts.items() if used) or "one process"
        return whole + f", with experts over {self.expert}" * (self.expert > 1)


def choose_layout(settings: Settings, spec: ModelSpec, ranks: int) -> Layout:
    model, training = settings.model, settings.training
    tensor, pipeline = training.tensor_parallel_degree, training.pipeline_parallel_degree
    virtual, sharding = model.virtual_pp_degree, training.sharding_parallel_degree
    stage = int(training.sharding.removeprefix("stage") or 0)
    context, expert = training.context_parallel_degree, training.expert_parallel_degree
    if sharding == -1:
        sharding = max(ranks // (tensor * pipeline * context), 1) if stage else 1
    needed = tensor * pipeline * context * math.lcm(sharding, expert)
    stage = stage if sharding * context > 1 else 0

    faults = []
    if fault := split_fault(spec, tensor):
        faults.append(fault)
    if pipeline * virtual > len(spec.layers):
        faults.append(
            f"pipeline_parallel_degree {pipeline} with virtual_pp_degree {virtual} makes more stages than the "
            f"model's {len(spec.layers)} layers."
        )
    if virtual > 1 and pipeline < 3:
        faults.append("virtual_pp_degree needs a pipeline_parallel_degree of at least 3: Fleet interleaves no fewer.")
    if sharding > 1 and not stage:
        faults.append("sharding_parallel_degree needs sharding to be stage1, stage2 or stage3.")
    for heads in {layer.mixer.cost(1, 1).pair_heads for layer in spec.layers} if context > 1 else ():
        if heads % (tensor * context):
            degrees = f"context_parallel_degree {context} x tensor_parallel_degree {tensor}"
            faults.append(f"{degrees} must divide the model's {heads} heads.")
    if expert > 1 and (not spec.experts or spec.experts % expert):
        faults.append(f"expert_parallel_degree {expert} must divide the model's experts, and it has {spec.experts}.")
    if stage > 1 and pipeline > 1:
        faults.append(f"sharding {training.sharding} does not combine with a pipeline. Use stage1.")
    if ranks % needed:
        others = f" x context_parallel_degree {context}" * (context > 1)
        others += f", with expert_parallel_degree {expert}," * (expert > 1)
        faults.append(
            f"tensor_parallel_degree {tensor} x pipeline_parallel_degree {pipeline} x sharding_parallel_degree "
            f"{sharding}{others} needs a multiple of {needed} ranks, but the job has {ranks}. Launch it with "
            f"`python -m paddle.distributed.launch --nproc_per_node {needed} llm/run_{settings.task}.py ...` "
            "(on GPUs, list them with --gpus)."
        )
    if faults:
        raise InputError("\n".join([*faults, _alternatives(spec, needed if ranks == 1 else ranks)]))
    return Layout(
        data=ranks // (tensor * pipeline * context * sharding),
        sharding=sharding,
        sharding_stage=stage,
        whole_gradient_layers=min(training.whole_gradient_layers, len(spec.layers)) if stage == 2 else 0,
        tensor=tensor,
        sequence_parallel=model.sequence_parallel and tensor > 1,
        pipeline=pipeline,
        virtual=virtual,
        context=context,
        expert=expert,
    )


def split_fault(spec: ModelSpec, degree: int) -> str | None:
    if all(size % degree == 0 for _, size in spec.split_sizes):
        return None
    sizes = ", ".join(f"{size} {name}" for name, size in spec.split_sizes)
    return f"tensor_parallel_degree {degree} must divide the model's {sizes}."


def _alternatives(spec: ModelSpec, ranks: int) -> str:
    pairs = [
        f"{tensor} x {pipeline}"
        for tensor in range(1, ranks + 1)
        if ranks % tensor == 0 and not split_fault(spec, tensor)
        for pipeline in range(1, len(spec.layers) + 1)
        if ranks % (tensor * pipeline) == 0
    ]
    return (
        f"On {ranks} rank{'s' * (ranks > 1)} this model runs with tensor_parallel_degree x pipeline_parallel_degree = "
        f"{', '.join(pairs)}. Ranks left over do data parallelism or sharding."
    )
