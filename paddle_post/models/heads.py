"""The decoder's two ends: the embedding, and the heads, which give a score for each scored token."""

from typing import NamedTuple

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.config import DecoderConfig
from paddle_post.models.placement import Placement


class SoftTargets(NamedTuple):
    """A teacher's distribution for each row of states, in place of a target token."""

    teacher: ops.Logits | ops.TopK
    beta: float  # chooses the divergence
    vocabulary: int  # both distributions are over this many tokens; a head's further rows are padding


def vocabulary_table(config: DecoderConfig, name: str) -> Tensor:
    rows, width = config.spec.table_shape(name)
    ids, columns = config.tensor_parallel.share(rows), range(width)
    placement = Placement(name, (range(len(ids)), columns), (ids, columns))
    return config.parameter(config.table.of_vocabulary(config.spec, name), placement)


class Embedding(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, self.weight = config, vocabulary_table(config, EMBEDDING)

    def forward(self, tokens: Tensor, _positions: Tensor) -> Tensor:
        hidden = self.rows(self.weight, tokens)
        if (scale := self.config.spec.embedding_scale) != 1:
            hidden = ops.scale(hidden, scale)
        if self.weight.stop_gradient and paddle.is_grad_enabled():
            hidden.stop_gradient = False  # recompute and pipelines skip the backward pass of an input that needs none
        return hidden

    def rows(self, table: Tensor, tokens: Tensor) -> Tensor:
        ranks = self.config.tensor_parallel
        if ranks.degree == 1:
            return ops.embedding(tokens, table)
        rows = tokens - ranks.rank * table.shape[0]
        local = rows.clip(0, table.shape[0] - 1)
        return ranks.row_output(ops.embedding(local, table) * (local == rows).astype("float32").unsqueeze(1))


class LanguageModelHead(nn.Layer):
    def __init__(self, config: DecoderConfig, embedding: Embedding | None) -> None:
        """On a pipeline's last stage, a tied head is a copy of the first stage's embedding."""
        super().__init__()
        self.config, tied = config, config.spec.tied
        self.weight = embedding.weight if tied and embedding else vocabulary_table(config, EMBEDDING if tied else HEAD)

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
            return ops.token_logps_and_hits(states, self.weight, targets, *split, self._soft_cap)
        return ops.token_logps(states, self.weight, targets, *split, dscores, self._soft_cap), None

    def logits(self, states: Tensor) -> Tensor:
        local = ops.logits(self._scaled(states.astype("float32")), self.weight, self.config.head_precision)
        local = ops.reference.soft_capped(local, self.config.spec.logit_soft_cap)
        return self.config.tensor_parallel.all_columns(local)[:, : self.config.spec.vocab_size]

    def lazy_logits(self, states: Tensor) -> ops.Logits:
        """This rank's logits at the run's temperature, for an op that computes them a block at a time."""
        return ops.Logits(self._scaled(states, self.config.temperature).contiguous(), self.weight, self._soft_cap)

    def top_k(self, targets: SoftTargets, k: int) -> ops.TopK:
        assert isinstance(targets.teacher, ops.Logits)
        return self._divergence_form(targets).top_k(targets.teacher, k)

    def _divergence_form(self, targets: SoftTargets) -> ops.DivergenceForm:
        ranks = self.config.tensor_parallel
        share = ranks.share(self.config.spec.vocab_size)
        ids = range(share.start, min(share.stop, targets.vocabulary))
        return ops.divergence_form(ids, ranks.group, self.config.head_precision)

    @property
    def _soft_cap(self) -> float | None:
        """For states that have been divided by the temperature, which the model applies after its cap."""
        cap = self.config.spec.logit_soft_cap
        return cap and cap / self.config.temperature

    def _scaled(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        return states if (scale := self.config.spec.logit_scale / temperature) == 1 else states * scale


class RewardHead(nn.Layer):
    """Gives a reply one score, from the state of its last token."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.weight = config.tensor(config.spec.score)

    def forward(self, states: Tensor, *_for_log_probs: object) -> tuple[Tensor, None]:
        return (states.astype("float32") * self.weight).sum(axis=1), None
