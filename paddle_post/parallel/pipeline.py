"""The decoder as Fleet's pipeline stages."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from paddle_post.models.decoder import Blueprint, Edges, Embedding, Head, LayerRun, State, reply_logps
from paddle_post.parallel.layout import Layout


def _pass_hidden(_layer: nn.Layer, state: State) -> Tensor:
    return state[0]


class Stages(PipelineLayer):
    def __init__(self, plan: Blueprint, layout: Layout, hcg: Any) -> None:
        # The head runs in the loss function, which knows the pack's edges. Its entry here only places the weight.
        head_key, head_class = ("embedding", Embedding) if plan.config.tied else ("head", Head)
        parts = [
            SharedLayerDesc("embedding", Embedding, plan=plan),
            *(LayerDesc(LayerRun, plan, indices) for indices in layout.layer_runs(plan.config.layers)),
            SharedLayerDesc(head_key, head_class, _pass_hidden, plan=plan),
        ]
        super().__init__(
            parts,
            topology=hcg.topology(),
            loss_fn=self._loss,
            seg_method="layer:LayerRun",
            num_virtual_pipeline_stages=layout.virtual,
        )
        self._plan, self._head_key = plan, head_key
        self._waiting: deque[Edges] = deque()

    def expect(self, edges: Sequence[Edges], on_scores: Callable[[Tensor], Tensor]) -> None:
        """Packs reach the last stage in order. `on_scores` turns each one's log-probs into its loss."""
        self._waiting, self._on_scores = deque(edges), on_scores

    def _loss(self, hidden: Tensor, _labels: None) -> Tensor:
        weight = self.shared_layers[self._head_key].weight
        return self._on_scores(reply_logps(self._plan, weight, hidden, self._waiting.popleft()))


def micro_batch_count(packs: int, layout: Layout) -> int:
    """Fleet's interleaved schedule needs at least two packs for each stage."""
    return max(packs, 2 * layout.pipeline) if layout.virtual > 1 else packs


def run_schedule(wrapper: Any, states: Sequence[State], backward: bool) -> None:
    # Fleet fixes both of these at construction, but steps differ in how many packs they have and how long.
    wrapper.accumulate_steps = len(states)
    wrapper._p2p_helper.clear_meta_cache()
    batches = iter([(state, None) for state in states])
    if backward:
        wrapper.train()
        wrapper.set_virtual_pipeline_rank(0)
        wrapper.forward_backward_pipeline(batches, scaler=None)
    else:
        wrapper.eval_batch(batches, compute_loss=True)
