"""The decoder's two ends: the embedding, and the heads, which give a score for each scored token."""

from typing import NamedTuple

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.placement import Placement
from paddle_post.models.spec import EMBEDDING, HEAD


class SoftTargets(NamedTuple):
    """A teacher's distribution for each row of states, in place of a target token."""

    teacher: ops.Logits | ops.TopK
    beta: float  # chooses the divergence
    vocabulary: int  # both distributions are over this many tokens; a head's further rows are padding


def _table(config: DecoderConfig, name: str) -> Tensor:
    ids, columns = config.tensor_parallel.share(config.spec.vocab_size), range(config.spec.width)
    placement = Placement(name, (range(len(ids)), columns), (ids, columns))
    return config.parameter(config.table.of_vocabulary(config.spec, name), placement)


class Embedding(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, self.weight = config, _table(config, EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        ranks = self.config.tensor_parallel
        if ranks.degree == 1:
            hidden = ops.embedding(tokens, self.weight)
        else:
            rows = tokens - ranks.share(self.config.spec.vocab_size).start
            local = rows.clip(0, self.weight.shape[0] - 1)
            hidden = ranks.row_output(
                ops.embedding(local, self.weight) * (local == rows).astype("float32").unsqueeze(1)
            )
        if (scale := self.config.spec.embedding_scale) != 1:
            hidden = hidden * scale
        if self.weight.stop_gradient and paddle.is_grad_enabled():
            hidden.stop_gradient = False  # recompute and pipelines skip the backward pass of an input that needs none
        return hidden


class LanguageModelHead(nn.Layer):
    def __init__(self, config: DecoderConfig, embedding: Embedding | None) -> None:
        """On a pipeline's last stage, a tied head is a copy of the first stage's embedding."""
        super().__init__()
        self.config, tied = config, config.spec.tied
        self.weight = embedding.weight if tied and embedding else _table(config, EMBEDDING if tied else HEAD)

    def forward(
        self, states: Tensor, targets: Tensor | SoftTargets, with_hits: bool = False, dscores: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None] | ops.Divergences:
        """Returns each target's log-prob after its row of `states`, and its hits if they are asked for.

        A hit is 1 where the target is the likeliest token; `with_hits` gives no gradient. `dscores` is the gradient
        that the log-probs will get, where the loss knows it beforehand. Soft targets give divergences instead, and
        need `dscores` for a backward pass.
        """
        if isinstance(targets, SoftTargets):
            form = self._divergence_form(targets)
            return form.divergences(self.lazy_logits(states), targets.teacher, targets.beta, dscores)
        ranks, states = self.config.tensor_parallel, self._scaled(states, self.config.temperature)
        split = (ranks.share(self.config.spec.vocab_size), ranks.group, self.config.head_precision)
        if with_hits:
            return ops.token_logps_and_hits(states, self.weight, targets, *split)
        return ops.token_logps(states, self.weight, targets, *split, dscores), None

    def logits(self, states: Tensor) -> Tensor:
        local = ops.logits(self._scaled(states.astype("float32")), self.weight, self.config.head_precision)
        return self.config.tensor_parallel.all_columns(local)[:, : self.config.spec.vocab_size]

    def lazy_logits(self, states: Tensor) -> ops.Logits:
        """This rank's logits at the run's temperature, for an op that computes them a block at a time."""
        return ops.Logits(self._scaled(states, self.config.temperature).contiguous(), self.weight)

    def top_k(self, targets: SoftTargets, k: int) -> ops.TopK:
        assert isinstance(targets.teacher, ops.Logits)
        return self._divergence_form(targets).top_k(targets.teacher, k)

    def _divergence_form(self, targets: SoftTargets) -> ops.DivergenceForm:
        ranks = self.config.tensor_parallel
        share = ranks.share(self.config.spec.vocab_size)
        ids = range(share.start, min(share.stop, targets.vocabulary))
        return ops.divergence_form(ids, ranks.group, self.config.head_precision)

    def _scaled(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        return states if (scale := self.config.spec.logit_scale / temperature) == 1 else states * scale


class RewardHead(nn.Layer):
    """Gives a reply one score, from the state of its last token."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.weight = config.tensor(config.spec.score)

    def forward(self, states: Tensor, *_for_log_probs: object) -> tuple[Tensor, None]:
        return (states.astype("float32") * self.weight).sum(axis=1), None
