"""Distillation: the divergence from a teacher's distribution, averaged over the step's scored tokens."""

from collections.abc import Sequence
from functools import partial

from paddle import Tensor

from paddle_post.arguments.distillation_options import DistillationOptions
from paddle_post.data.rollout import ReplyGroup
from paddle_post.objectives.base import PLAIN_SCORES, TEACHER_MEASURES, Scores, TokenScores, TokenTerms
from paddle_post.objectives.online import OnlineObjective, SampledExample, is_trainable
from paddle_post.objectives.supervised import Supervised


class Distillation(Supervised, OnlineObjective):
    """The head gives each token's divergence as its score. `ops/divergence.py` has the formulas."""

    score_weight = 1.0

    def __init__(self, options: DistillationOptions) -> None:
        self._options, self.temperature = options, options.temperature

    def examples(self, groups: Sequence[ReplyGroup]) -> list[SampledExample]:
        """Each reply is an example. The packer puts those that share a prompt in one tree."""
        return [
            SampledExample(group.row, (rollout.as_reply(),), rollouts=(rollout,))
            for group in groups
            for rollout in group.rollouts
            if is_trainable(rollout, self._options)
        ]

    def token_terms(self, training: bool) -> TokenTerms:
        return {**PLAIN_SCORES, **{name: partial(_measure, name) for name in TEACHER_MEASURES}}

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        return {name: scores.terms[name].sum() for name in TEACHER_MEASURES}


def _measure(name: str, tokens: TokenScores) -> Tensor:
    return tokens.measures[name]
