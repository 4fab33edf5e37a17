"""Losses on pairs of replies. A ranked list is the mean of its untied pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import paddle
from paddle import Tensor
from paddle.nn.functional import log_sigmoid

from paddle_post.data import Example
from paddle_post.objectives.base import Scores


@dataclass(frozen=True)
class Pairs:
    """One entry a pair. A reward is beta times the policy's log-prob less the reference's."""

    chosen_logps: Tensor
    rejected_logps: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    weights: Tensor

    @property
    def margins(self) -> Tensor:
        return self.chosen_rewards - self.rejected_rewards


@dataclass(frozen=True)
class Preference:
    loss_type: str
    beta: float
    label_smoothing: float
    needs_reference: bool = True

    def weight(self, examples: Sequence[Example]) -> float:
        return sum(example.weight for example in examples)

    def loss(self, scores: Scores) -> Tensor:
        pairs = self._pairs(scores)
        return (LOSSES[self.loss_type](pairs, self) * pairs.weights).sum()

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        pairs = self._pairs(scores)
        values = {
            "rewards/chosen": pairs.chosen_rewards,
            "rewards/rejected": pairs.rejected_rewards,
            "rewards/accuracies": pairs.margins > 0,
            "rewards/margins": pairs.margins,
            "logps/chosen": pairs.chosen_logps,
            "logps/rejected": pairs.rejected_logps,
            "logps/accuracies": pairs.chosen_logps > pairs.rejected_logps,
        }
        return {name: (value.astype("float64") * pairs.weights).sum() for name, value in values.items()}

    def _pairs(self, scores: Scores) -> Pairs:
        winners, losers, weights, first = [], [], [], 0
        for example in scores.examples:
            ranks = example.ranks or range(len(example.replies))
            pairs = [(i, j) for i, j in combinations(range(len(ranks)), 2) if ranks[i] != ranks[j]]
            winners += [first + winner for winner, _ in pairs]
            losers += [first + loser for _, loser in pairs]
            weights += [example.weight / len(pairs)] * len(pairs)
            first += len(ranks)
        rewards = (scores.policy - scores.reference) * paddle.to_tensor(self.beta, "float64")
        chosen, rejected = paddle.to_tensor(winners), paddle.to_tensor(losers)
        return Pairs(
            chosen_logps=paddle.gather(scores.policy, chosen),
            rejected_logps=paddle.gather(scores.policy, rejected),
            chosen_rewards=paddle.gather(rewards, chosen),
            rejected_rewards=paddle.gather(rewards, rejected),
            weights=paddle.to_tensor(weights, "float64"),
        )


def sigmoid(pairs: Pairs, options: Preference) -> Tensor:
    """-(1 - s) log sigmoid(margin) - s log sigmoid(-margin), where s is the label smoothing."""
    return -log_sigmoid(pairs.margins) + options.label_smoothing * pairs.margins


LOSSES: dict[str, Callable[[Pairs, Preference], Tensor]] = {"sigmoid": sigmoid}
