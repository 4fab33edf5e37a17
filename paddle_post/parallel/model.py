"""This rank's part of the model and its optimizer, inside whichever of Fleet's wrappers the layout calls for."""

import logging
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from paddle_post.models.blueprint import Blueprint
from paddle_post.models.config import EMBEDDING
from paddle_post.models.decoder import Decoder
from paddle_post.models.inputs import to_tensors
from paddle_post.models.lora_config import LORA_B
from paddle_post.models.pieces import Block, blocks
from paddle_post.ops import devices
from paddle_post.packing import Forest
from paddle_post.parallel import sharding
from paddle_post.parallel.exchange import GradientExchange
from paddle_post.parallel.layout import Layout
from paddle_post.parallel.optimizer import AdamW, Slot, Update
from paddle_post.parallel.pipeline import Stages, run_schedule
from paddle_post.parallel.ranks import Ranks
from paddle_post.parallel.tensor import SequenceCut, TensorCut

PackLoss = Callable[[int, Tensor], Tensor]  # from a pack's place in the list, and its replies' log-probs


@dataclass(frozen=True)
class Held:
    """Numbers that this rank holds, with their places in the named tensors."""

    tensor: Tensor
    blocks: list[Block]
    primary: bool
    offloaded: bool = False

    def fill(self, values: np.ndarray) -> None:
        """From flat float32."""
        values, dtype = values.reshape(self.tensor.shape), self.tensor.dtype
        if self.offloaded:  # `set_value` would move it to the GPU
            self.tensor.copy_(paddle.to_tensor(values, place=paddle.CPUPlace()), True)
        else:  # on a GPU, frozen matrices are kept in the low precision
            self.tensor.set_value(values if dtype == paddle.float32 else paddle.to_tensor(values).astype(dtype))


class ParallelModel:
    """Its weights are zero until they are loaded through `weights()`."""

    def __init__(self, plan: Blueprint, layout: Layout, ranks: Ranks, device: str, offloads: bool = False) -> None:
        """`offloads` keeps the optimizer's moments off the GPU."""
        self.layout, self.ranks, self._dropout = layout, ranks, plan.dropout
        self.config, self.lora, self.precision = plan.config, plan.lora, plan.precision
        plan = replace(plan, gradients_in_place=layout.sharding_stage < 2)
        degrees = (layout.data, layout.sharding, layout.tensor, layout.pipeline)
        self._hcg = hcg = _start_fleet(*degrees) if layout.ranks > 1 else None
        if hcg is not None and layout.tensor > 1:
            cut = SequenceCut if layout.sequence_parallel else TensorCut
            plan = replace(plan, cut=cut(hcg.get_model_parallel_group()))
        with paddle.LazyGuard() if layout.sharding_stage == 3 else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No shared comm")  # an untied head shares nothing
            self.layers = Stages(plan, layout, hcg) if layout.pipeline > 1 else Decoder(plan)
        self._parameters = self.layers.parameters()
        self._shapes = {param.name: tuple(param.shape) for param in self._parameters}
        self._trained = [param for param in self._parameters if param.trainable]
        # A stage may have nothing to train, yet has its part in the gradient's norm.
        self._adamw = AdamW(self._trained or self._parameters, ranks, offloads and devices.uses_gpu_forms())

        self._data_rank = hcg.get_data_parallel_rank() if hcg else 0
        self._sharding_rank = hcg.get_sharding_parallel_rank() if hcg else 0
        self._tensor_rank = plan.cut.rank
        self._stage = hcg.get_stage_id() if hcg else 0
        self.replica = self._data_rank * layout.sharding + self._sharding_rank
        self.reports_scores = self._tensor_rank == 0 and self._stage == layout.pipeline - 1

        self._wrapper, self._optimizer, self._owners = self._wrap(device)
        self._exchange: GradientExchange | None = None
        for param in self._trained:
            if self._owners.get(param.name, self._sharding_rank) == self._sharding_rank:
                size, is_matrix = int(sharding.stored(param).size), len(self._shapes[param.name]) > 1
                name = param.pieces[0].name
                is_b, depth = name.endswith(LORA_B), self.config.depth_of(name)
                self._adamw.slots[param.name] = Slot(size, is_matrix, self._is_primary(param), is_b, depth)

    def _wrap(self, device: str) -> tuple[Any, Any, dict[str, int]]:
        """The wrapped model and optimizer, and the sharding rank of each parameter that only one updates."""
        if self._hcg is None:
            return self.layers, self._adamw, {}
        if self.layout.sharding_stage == 3:
            return sharding.stage3(self.layers, self._adamw, self._hcg, device), self._adamw, {}
        if self.layout.sharding_stage == 2:
            model, optimizer = sharding.stage2(self.layers, self._adamw, self._hcg, device)
            return model, optimizer, optimizer.param2rank
        for param in self._parameters:
            param.no_sync = True  # each rank reads its own weights, so Fleet need not broadcast them
        model = fleet.distributed_model(self.layers) if self.layout.pipeline > 1 else self.layers
        if not self.layout.sharding_stage:
            return model, self._adamw, {}
        optimizer = sharding.stage1(self._adamw, self._hcg)
        return model, optimizer, optimizer._param2rank

    def _expect_gradients(self, packs: int) -> None:
        if self.layout.replicas == 1 or self.layout.sharding_stage > 1:
            return
        if self._exchange is None:  # only now, as a model that just scores needs no memory for gradients
            # A pipeline adds up a tied embedding's two gradients after its schedule.
            tied = self.layout.pipeline > 1 and self.config.tied
            late = {param.name for param in self._trained if tied and param.pieces[0].name == EMBEDDING}
            self._exchange = GradientExchange(self._trained, self._hcg, self._owners, late)
        self._exchange.expect(packs)

    def _is_primary(self, param: Tensor) -> bool:
        name = param.pieces[0].name
        return (
            zlib.crc32(name.encode()) % self.layout.data == self._data_rank  # spreads the writing of checkpoints
            and (param.is_distributed or self._tensor_rank == 0)
            and (self.layout.sharding_stage != 3 or sharding.is_sliced(param) or self._sharding_rank == 0)
            and (name != EMBEDDING or self._stage == 0)
        )

    def in_step(self, step: int) -> AbstractContextManager[None]:
        """Passes in here have the step's dropout."""
        return self._dropout.during(step) if self._dropout else nullcontext()

    def run(self, forests: Sequence[Forest], loss: PackLoss | None = None, hits: bool = False) -> list[Tensor]:
        """Each forest's reply scores, on the last stage. Given a `loss`, it also finds the gradient for `step`.

        With `hits`, they are followed by each reply's count of tokens that were the model's first choice.
        All replicas must pass equally many forests, and in a pipeline all of one length.
        """
        scores: list[Tensor] = []
        # Fleet averages over replicas and a pipeline's packs. The loss has been divided already.
        undo_averaging = self.layout.replicas * (len(forests) if self.layout.pipeline > 1 else 1)

        def on_scores(logps: Tensor) -> Tensor:
            scores.append(logps.detach())
            value = loss(len(scores) - 1, logps) if loss else logps.sum()
            return (value * undo_averaging).astype("float32").reshape([1])

        inputs = [to_tensors(forest, hits) for forest in forests]
        if loss:
            self._expect_gradients(len(forests))
        with paddle.set_grad_enabled(loss is not None):
            if self.layout.pipeline > 1:
                states, edges = zip(*inputs, strict=True)
                self.layers.expect(edges, on_scores)
                run_schedule(self._wrapper, states, backward=loss is not None)
                return scores
            for state, pack_edges in inputs:
                value = on_scores(self._wrapper(state, pack_edges))
                if loss:
                    value.backward()
                    if self.layout.sharding_stage == 2:
                        sharding.await_reductions(self._optimizer)
        return scores

    def step(self, update: Update) -> float:
        """Apply the gradient and return its norm. Where that is not finite, no rank changes anything."""
        self._adamw.update = update
        if self._exchange:
            self._exchange.finish()
        self._optimizer.step()
        if self._exchange:
            self._exchange.clear()
        elif self.layout.sharding_stage > 1:
            self._optimizer.clear_grad()
        else:
            # Autograd would overwrite a zeroed gradient, and with it what a tied head has added in place.
            self._optimizer.clear_grad(set_to_zero=False)
        return self._adamw.grad_norm

    def release(self) -> None:
        """Free the weights now: Fleet's hooks would keep them alive."""
        for param in self._parameters:
            sharding.stored(param)._clear_data()

    def weights(self, trained_only: bool = False) -> Iterator[Held]:
        params = self._trained if trained_only else self._parameters
        return (self._held(param, sharding.stored(param)) for param in params)

    def moments(self, index: int) -> Iterator[Held]:
        if self._adamw.offloads:
            paddle.device.synchronize()  # the last update may still be copying them back
        owned = (param for param in self._parameters if param.name in self._adamw.slots)
        holdings = (self._held(param, self._adamw.moments(param.name)[index]) for param in owned)
        return (replace(held, offloaded=self._adamw.offloads) for held in holdings)

    def _held(self, param: Tensor, tensor: Tensor) -> Held:
        size, slot = int(tensor.size), self._adamw.slots.get(param.name)
        start = self._sharding_rank * size if sharding.is_sliced(param) else 0
        found = list(blocks(param.pieces, self._shapes[param.name], start, size))
        return Held(tensor, found, slot is not None and slot.primary)


@lru_cache(maxsize=1)  # groups are never freed, so the next model on the same degrees uses these again
def _start_fleet(data: int, sharding: int, tensor: int, pipeline: int) -> Any:
    fleet.utils.log_util.set_log_level(logging.ERROR)  # it would warn that the ranks are connected already
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": data,
        "sharding_degree": sharding,
        "mp_degree": tensor,
        "pp_degree": pipeline,
    }
    strategy.hybrid_configs["sharding_configs"].use_reduce_avg = False  # unused, but stage 1 warns that Gloo lacks it
    strategy.pipeline_configs = {
        "accumulate_steps": 2 * pipeline,  # selects the interleaved schedule; each step sets its own
        "enable_partial_send_recv": False,  # silently wrong under sequence parallelism
    }
    topology._HYBRID_PARALLEL_GROUP = None  # or a second run in this process would keep the first one's layout
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # said of every group that this rank is not in
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
    fleet.utils.log_util.set_log_level(logging.WARNING)
    return fleet.get_hybrid_communicate_group()
