"""The forward and backward passes of a batch, on any layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import lcm
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import InputError
from paddle_post.common.ranks import Ranks
from paddle_post.data.example import scored_count
from paddle_post.models.config import DecoderConfig
from paddle_post.models.decoder import Decoder
from paddle_post.models.hybrid_specs import fork_cost
from paddle_post.models.linear import Linear
from paddle_post.models.spec import Work
from paddle_post.objectives.base import PLAIN_SCORES, SCORE, TEACHER_MEASURES, TokenTerms
from paddle_post.ops import devices
from paddle_post.ops.tensors import without_gradients
from paddle_post.packing import Batch, MicroBatch, deal
from paddle_post.packing.forest import GPU_MULTIPLE
from paddle_post.parallel.all_to_all import ContextParallel, FleetExpertParallel
from paddle_post.parallel.decoding import Decoding
from paddle_post.parallel.groups import Groups
from paddle_post.parallel.layout import Layout
from paddle_post.parallel.pack_pass import LocalPart, PackLoss, PackPass, PackTargets, StatesPass
from paddle_post.parallel.pipeline import Pipeline
from paddle_post.parallel.sharding import ParameterStore
from paddle_post.parallel.tensor import FleetTensorParallel

Pass = TypeVar("Pass", bound=PackPass)


class BatchOutput(NamedTuple):
    """The results of a batch, which are the same on every rank."""

    sums: dict[str, np.ndarray]  # of each token term, by reply
    work: Work = Work()  # of all replicas
    # [layers, experts], over the tokens of all paths: how often an expert was chosen, and its summed probability
    expert_loads: np.ndarray = np.zeros(0)
    expert_probabilities: np.ndarray = np.zeros(0)

    @property
    def scores(self) -> np.ndarray:
        return self.sums[SCORE]


class Teacher(Protocol):
    def targets(self, batch: Batch) -> PackTargets:
        """Every rank calls it before the batch's first pack runs."""


class Engine:
    """This rank's part of the model. All ranks make the same calls. Its weights are zero until `parameters` load."""

    def __init__(self, config: DecoderConfig, layout: Layout, ranks: Ranks) -> None:
        self.layout, self.ranks, self.groups = layout, ranks, Groups.of(layout)
        if self.groups.tensor:
            config = replace(config, tensor_parallel=FleetTensorParallel(self.groups.tensor, layout.sequence_parallel))
        if self.groups.expert:
            config = replace(config, expert_parallel=FleetExpertParallel(self.groups.expert))
        self._context_ranks = ContextParallel(self.groups.context)
        self.config, self._multiple = config, GPU_MULTIPLE if devices.uses_gpu_forms() else 1
        self._fork_cost = fork_cost(config.spec, devices.uses_gpu_forms())
        self._pipeline = Pipeline(config, self.groups) if layout.pipeline > 1 else None
        self.model = self._pipeline.model if self._pipeline else Decoder(config)
        self.chunks: Sequence[Decoder] = self._pipeline.chunks if self._pipeline else [self.model]
        units = [unit for chunk in self.chunks for unit in chunk.units()]
        self.parameters = ParameterStore(units, self.model.parameters(), self.groups, config.spec.tied)
        self.teacher: Teacher | None = None  # what the head compares with, for terms that ask for it

    def forward_backward(
        self,
        batch: Batch,
        terms: TokenTerms,
        loss: PackLoss,
        meanwhile: Callable[[], object] = lambda: None,
        router_gradients: np.ndarray | None = None,
    ) -> BatchOutput:
        """Leaves the gradient of the packs' summed losses in `parameters`. `meanwhile` runs while a GPU is busy.

        `router_gradients` add a loss: their product with the output's `expert_probabilities`.
        """
        gradients = None if router_gradients is None else ops.to_device(router_gradients, "float32")
        passes = self._passes(batch, terms, loss, gradients)
        self.parameters.expect_backward_passes(len(passes))
        with paddle.enable_grad():
            if self._pipeline:
                self._pipeline.run(passes, backward=True)
            else:
                for pack_pass in passes:
                    pack_pass.finish(self.model.head, self.model(pack_pass.tokens, pack_pass.context)).backward()
                    self.parameters.end_backward_pass()
        self.parameters.reduce_gradients()
        meanwhile()
        return self._collect(batch, terms, passes)

    def forward(self, batch: Batch, terms: TokenTerms = PLAIN_SCORES) -> BatchOutput:
        return self._collect(batch, terms, self._run_forward(self._passes(batch, terms, None)))

    def token_scores(self, batch: Batch) -> list[np.ndarray]:
        """Returns the score of every scored token, as one array per reply."""
        ends = np.cumsum([scored_count(reply) for example in batch.examples() for reply in example.replies])
        scores, passes = np.zeros(ends[-1]), self._run_forward(self._passes(batch, PLAIN_SCORES, None))
        places = np.split(np.arange(ends[-1]), ends[:-1])
        for pack_pass in passes if self.groups.reports_scores else ():
            if pack_pass.token_scores is not None:
                scored = np.concatenate([places[reply] for reply in pack_pass.micro_batch.replies])
                scores[scored] = pack_pass.token_scores.numpy()
        return np.split(self.ranks.sum(scores), ends[:-1])

    def final_states(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Each pack's states for the head, one for each of this rank's edges. Earlier pipeline stages get none."""
        passes = [
            StatesPass(self.config, self._context_ranks, each, self._multiple, {}, None, None) for each in micro_batches
        ]
        return [each.states for each in self._run_forward(passes) if each.states is not None]

    def local_edges(self, micro_batch: MicroBatch) -> slice:
        return LocalPart.of(micro_batch, self._context_ranks).edges

    @contextmanager
    def decoding(self) -> Iterator[Decoding]:
        """A decoding pass has one token per reply, too few to split among ranks, so the weights stay gathered."""
        ranks = self.config.tensor_parallel
        splits_tokens, ranks.splits_tokens = ranks.splits_tokens, False
        try:
            with self.parameters.gathered():
                yield Decoding(self.chunks, self.groups, self.ranks)
        finally:
            ranks.splits_tokens = splits_tokens

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        linears = [layer for layer in self.model.sublayers() if isinstance(layer, Linear) and layer.is_adapted]
        for linear in linears:
            linear.is_adapted = False
        try:
            yield
        finally:
            for linear in linears:
                linear.is_adapted = True

    def finite_scores(self, batch: Batch) -> np.ndarray:
        return self.finite_output(batch, PLAIN_SCORES).scores

    def finite_output(self, batch: Batch, terms: TokenTerms) -> BatchOutput:
        """Scores a batch, and blames the user's weights if a score is not finite."""
        output = self.forward(batch, terms)
        if rows := batch.rows_text(~np.isfinite(output.scores)):
            remedy = ", or use bf16: fp16 may have overflowed" * (self.config.precision.name == "float16")
            raise InputError(f"The model gives no finite score for {rows}. Check its weights for NaN{remedy}.")
        return output

    def micro_batches(self, batch: Batch) -> list[MicroBatch]:
        """Returns this replica's micro-batches, padded with empty ones so that all ranks join every collective."""
        if not batch.micro_batches:
            layout, packs = self.layout, batch.pack(self.ranks)
            dealt, members = deal(packs, layout.replicas), batch.members(packs)
            local_packs = [members[index] for index in dealt[self.groups.replica]]
            local_packs += [[]] * (layout.micro_batch_count(max(map(len, dealt))) - len(local_packs))
            multiple = lcm(layout.tensor if layout.sequence_parallel else 1, self._multiple) * layout.context
            _ = batch.first_replies  # the ranks count these together, even a rank that has no pack

            def padded_to(length: int) -> list[MicroBatch]:
                return [
                    batch.micro_batch(places, length, multiple, self.config.spec.long_from, self._fork_cost)
                    for places in local_packs
                ]

            batch.micro_batches = padded_to(max(pack.tokens for pack in packs) if layout.pipeline > 1 else 1)
            lengths = {len(micro_batch.forest.tokens) for micro_batch in batch.micro_batches}
            if layout.pipeline > 1 and len(lengths) > 1:  # long sequences share less than the packer counted on
                batch.micro_batches = padded_to(max(lengths))
        return batch.micro_batches

    @without_gradients
    def _run_forward(self, passes: list[Pass]) -> list[Pass]:
        if self._pipeline:
            self._pipeline.run(passes, backward=False)
        else:
            for pack_pass in passes:
                pack_pass.finish(self.model.head, self.model(pack_pass.tokens, pack_pass.context))
        return passes

    def _passes(
        self, batch: Batch, terms: TokenTerms, loss: PackLoss | None, router_gradients: Tensor | None = None
    ) -> list[PackPass]:
        micro_batches = self.micro_batches(batch)
        teacher = self.teacher.targets(batch) if self.teacher and terms.keys() >= set(TEACHER_MEASURES) else None
        return [
            PackPass(self.config, self._context_ranks, each, self._multiple, terms, loss, router_gradients, teacher)
            for each in micro_batches
        ]

    def _collect(self, batch: Batch, terms: TokenTerms, passes: list[PackPass]) -> BatchOutput:
        """Collects the passes' results with one wait for the device and one sum over the ranks."""
        sums, work = np.zeros((len(terms), batch.first_replies[-1])), np.zeros(len(Work._fields))
        if self.groups.reports_scores:
            work += np.sum([_work(each.micro_batch, self.config.spec.sliding_window) for each in passes], axis=0)
            if scored := [paddle.stack(each.sums) for each in passes if each.sums]:
                replies = np.concatenate([each.micro_batch.replies for each in passes])
                sums[:, replies] = paddle.concat(scored, 1).numpy()
        experts = np.zeros((2, len(self.config.spec.layers), self.config.spec.experts))
        for routing in filter(None, (each.context.routing for each in passes if self.groups.tensor_rank == 0)):
            for total, by_layer in zip(experts, (routing.loads, routing.probabilities), strict=True):
                if by_layer:
                    total[list(by_layer)] += paddle.stack(list(by_layer.values())).numpy()
        parts = (sums, work, experts)
        flat = self.ranks.sum(np.concatenate([part.ravel() for part in parts]))
        for part, total in zip(parts, np.split(flat, [sums.size, sums.size + work.size]), strict=True):
            part[...] = total.reshape(part.shape)
        return BatchOutput(dict(zip(terms, sums, strict=True)), Work(*work.tolist()), *experts)


def _work(micro_batch: MicroBatch, window: int | None) -> Work:
    forest, edges = micro_batch.forest, micro_batch.edges
    pairs = (forest.attended_pairs(size, queries) for queries in (None, edges.predictors) for size in (None, window))
    return Work(len(forest.tokens), forest.real_tokens, len(edges.predictors), len(edges.targets), *pairs)
