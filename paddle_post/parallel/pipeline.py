"""The decoder as Fleet's pipeline stages."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from paddle_post.models.blueprint import Blueprint
from paddle_post.models.config import EMBEDDING
from paddle_post.models.decoder import LayerRun
from paddle_post.models.heads import Embedding, head_class
from paddle_post.models.inputs import Edges, State
from paddle_post.parallel.layout import Layout


def _pass_states(_layer: nn.Layer, states: Tensor) -> Tensor:
    return states


class _Chunk(nn.Layer):
    def __init__(self, plan: Blueprint, indices: range, waiting: deque[Edges]) -> None:
        super().__init__()
        self.run, self._waiting = LayerRun(plan, indices), waiting

    def forward(self, state: State) -> State | Tensor:
        if self.run.final_norm is not None:
            return self.run(state, self._waiting[0].predictors)
        # Copies, because a pipeline frees what a stage has sent on, and our backward pass still needs these.
        return self.run(state), state[1].clone(), state[2].clone()


class Stages(PipelineLayer):
    def __init__(self, plan: Blueprint, layout: Layout, hcg: Any) -> None:
        waiting: deque[Edges] = deque()
        # The head runs in the loss function, which knows the pack's edges. Its entry here only places the weight.
        head_key = "embedding" if head_class(plan) is Embedding else "head"
        parts = [
            SharedLayerDesc("embedding", Embedding, plan=plan),
            *(LayerDesc(_Chunk, plan, indices, waiting) for indices in layout.layer_runs(plan.config.layers)),
            SharedLayerDesc(head_key, head_class(plan), _pass_states, plan=plan),
        ]
        super().__init__(
            parts,
            topology=hcg.topology(),
            loss_fn=self._loss,
            seg_method="layer:_Chunk",
            num_virtual_pipeline_stages=layout.virtual,
        )
        self._head_key, self._waiting = head_key, waiting
        if not plan.trains(EMBEDDING):
            self.shared_comm.clear()  # or Fleet would make up a gradient of zeros, and add it across stages

    def expect(self, edges: Sequence[Edges], on_scores: Callable[[Tensor], Tensor]) -> None:
        """Packs reach the last stage in order. `on_scores` turns each one's scores into its loss."""
        self._waiting.clear()
        self._waiting.extend(edges)
        self._on_scores = on_scores

    def _loss(self, states: Tensor, _labels: None) -> Tensor:
        return self._on_scores(self.shared_layers[self._head_key].score(states, self._waiting.popleft()))


def micro_batch_count(packs: int, layout: Layout) -> int:
    """Fleet's interleaved schedule needs at least two packs for each stage."""
    return max(packs, 2 * layout.pipeline) if layout.virtual > 1 else packs


def run_schedule(wrapper: Any, states: Sequence[State], backward: bool) -> None:
    # Fleet fixes these at construction, but steps differ in how many packs they have and how long.
    wrapper.accumulate_steps = len(states)
    wrapper._init_user_hooks()
    wrapper._p2p_helper.clear_meta_cache()
    batches = iter([(state, None) for state in states])
    if backward:
        wrapper.train()
        wrapper.set_virtual_pipeline_rank(0)
        wrapper.forward_backward_pipeline(batches, scaler=None)
    else:
        wrapper.eval_batch(batches, compute_loss=True)
