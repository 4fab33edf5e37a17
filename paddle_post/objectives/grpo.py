"""GRPO and its variants, which raise the probability of a reply's tokens in proportion to the reply's advantage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.arguments import Settings
from paddle_post.arguments.online_options import GRPOOptions
from paddle_post.data import Datasets
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.objectives.advantages import advantages
from paddle_post.objectives.base import PLAIN_SCORES, Ratio, Scores, TokenScores, TokenTerms
from paddle_post.objectives.online import OnlineObjective, SampledExample, check_group_size, is_trainable
from paddle_post.objectives.rankings import floats, pick
from paddle_post.ops import to_device

_CISPO_LIMIT = 5.0
# The metrics of a serving engine's replies, under TRL's names.
LOGP_DIFFERENCE = "sampling/sampling_logp_difference/mean"
SAMPLER_WEIGHT = "sampling/importance_sampling_ratio/mean"
_LIMITED_WEIGHTS = "sampling/frac_modified_importance_sampling_ratio"


class _Credit(NamedTuple):
    """The factors of a reply's loss that depend on the whole step."""

    advantage: float
    loss_share: float  # the weight of each of its tokens in the step's loss
    mean_share: float  # the weight of each of its tokens in a mean over the step's tokens


@dataclass(frozen=True, eq=False)
class _Tree(SampledExample):
    credits: tuple[_Credit, ...] = ()


class GRPO(OnlineObjective):
    """Each token's terms are already normalized, so the weights of a step's examples add up to 1."""

    empty_weight = 1.0

    def __init__(self, options: GRPOOptions, max_seq_len: int) -> None:
        check_group_size(options)
        self._options, self._max_seq_len = options, max_seq_len
        self.needs_reference, self.temperature = options.grpo_beta > 0, options.temperature

    @classmethod
    def for_job(cls, settings: Settings, datasets: Datasets) -> "GRPO":
        assert isinstance(settings.training, GRPOOptions)
        return cls(settings.training, settings.data.max_seq_len)

    def examples(self, groups: Sequence[ReplyGroup]) -> list[_Tree]:
        options, replies = self._options, sum(len(group.rollouts) for group in groups)
        tokens = sum(one.length for group in groups for one in group.rollouts if is_trainable(one, options))

        def credit(rollout: Rollout, advantage: float) -> _Credit:
            divisors = {"grpo": replies * rollout.length, "dr_grpo": replies * options.max_completion_length}
            return _Credit(advantage, 1 / divisors.get(options.grpo_loss_type, tokens), 1 / tokens)

        trees = []
        step_advantages = advantages(np.array([group.rewards for group in groups]), options).tolist()
        for group, group_advantages in zip(groups, step_advantages, strict=True):
            credits = {
                rollout: credit(rollout, advantage)
                for rollout, advantage in zip(group.rollouts, group_advantages, strict=True)
                if is_trainable(rollout, options) and (advantage or self.needs_reference)
            }
            for rollouts in self._fitting_packs(list(credits)):
                paths = tuple(rollout.as_reply() for rollout in rollouts)
                trees.append(
                    _Tree(group.row, paths, rollouts=rollouts, credits=tuple(map(credits.__getitem__, rollouts)))
                )
        return [replace(tree, weight=1 / len(trees)) for tree in trees]

    def token_terms(self, training: bool) -> TokenTerms:
        options = self._options
        terms = {**PLAIN_SCORES, "loss": lambda tokens: _Tokens(tokens, options).loss()}
        if self.needs_reference:
            terms["kl"] = lambda tokens: _Tokens(tokens, options).mean_kl()
        if options.num_iterations > 1:
            terms["clip_ratio/low_mean"] = lambda tokens: _Tokens(tokens, options).clipped(from_above=False)
            terms["clip_ratio/high_mean"] = lambda tokens: _Tokens(tokens, options).clipped(from_above=True)
        if options.rollout_func:
            terms[LOGP_DIFFERENCE] = lambda tokens: _Tokens(tokens, options).sampler_gaps().abs()
        if options.rollout_func and options.vllm_importance_sampling_correction:
            terms[SAMPLER_WEIGHT] = lambda tokens: _Tokens(tokens, options).sampler_weights()
            terms[_LIMITED_WEIGHTS] = lambda tokens: _Tokens(tokens, options).limited_weights()
        return terms

    def loss(self, scores: Scores) -> Tensor:
        return scores.terms["loss"].sum()

    def metrics(self, scores: Scores) -> dict[str, Tensor | Ratio]:
        sums = {name: values.sum() for name, values in scores.terms.items() if name not in (*PLAIN_SCORES, "loss")}
        low, high = (sums.get(f"clip_ratio/{side}_mean", floats(0)) for side in ("low", "high"))
        trees = cast(Sequence[_Tree], scores.examples)
        given = np.array([logp for tree in trees for one in tree.rollouts for logp in one.sampler_logps or ()])
        counts = {LOGP_DIFFERENCE: np.isfinite(given).sum(), SAMPLER_WEIGHT: len(given), _LIMITED_WEIGHTS: len(given)}
        means = {name: Ratio(sums[name], float(count)) for name, count in counts.items() if name in sums}
        return {**sums, **means, "clip_ratio/region_mean": low + high}

    def _fitting_packs(self, rollouts: Sequence[Rollout]) -> Iterator[tuple[Rollout, ...]]:
        """A group stays one tree, so that its prompt is computed once. It is split only if it would not fit a pack."""
        tree: list[Rollout] = []
        tokens = 0
        for rollout in rollouts:
            tokens += (added := rollout.tokens_after_prompt)
            if tree and (
                len(rollout.prompt_ids) + tokens > self._max_seq_len or rollout.prompt_ids != tree[0].prompt_ids
            ):
                yield tuple(tree)
                tree, tokens = [], added
            tree.append(rollout)
        if tree:
            yield tuple(tree)


class _Tokens:
    """The per-token terms of the loss for one pack. Every tensor has one number per scored token."""

    def __init__(self, tokens: TokenScores, options: GRPOOptions) -> None:
        trees, self._options, self._logps = cast(Sequence[_Tree], tokens.examples), options, tokens.scores
        self._rollouts = [rollout for tree in trees for rollout in tree.rollouts]
        self._lengths = np.array([rollout.length for rollout in self._rollouts])
        credits = np.repeat([credit for tree in trees for credit in tree.credits], self._lengths, axis=0)
        self._advantages, self._loss_shares, self._mean_shares = (floats(column.copy()) for column in credits.T)
        self._old = self._stored("old_logps") if options.num_iterations > 1 else self._logps.detach()

    def loss(self) -> Tensor:
        options, ratios, (lowest, highest) = self._options, self._ratios, self._limits
        if options.grpo_loss_type == "cispo":
            gains = ratios.detach().clip(max=highest) * self._advantages * self._logps
        else:
            capped = ratios.clip(max=options.delta) if options.delta else ratios
            gains = paddle.minimum(capped * self._advantages, ratios.clip(lowest, highest) * self._advantages)
        if options.vllm_importance_sampling_correction and self._rollouts[0].sampler_logps is not None:
            gains = gains * self.sampler_weights()
        return (self._kl() * options.grpo_beta - gains if options.grpo_beta else -gains) * self._loss_shares

    def mean_kl(self) -> Tensor:
        return self._kl().detach() * self._mean_shares

    def clipped(self, from_above: bool) -> Tensor:
        ratios, advantages, (lowest, highest) = self._ratios, self._advantages, self._limits
        is_clipped = (ratios > highest) & (advantages > 0) if from_above else (ratios < lowest) & (advantages < 0)
        return is_clipped.astype("float64") * self._mean_shares

    def sampler_gaps(self) -> Tensor:
        """The policy's log-prob minus the serving engine's, and 0 where the engine gave none."""
        gaps = self._old - self._stored("sampler_logps")
        return paddle.where(gaps.isnan(), paddle.zeros_like(gaps), gaps)

    def sampler_weights(self) -> Tensor:
        """The importance weights that correct for the difference between the engine and the policy."""
        options, ratios = self._options, self._sampler_ratios
        lowest, highest = options.vllm_importance_sampling_clip_min, options.vllm_importance_sampling_clip_max
        within = paddle.minimum(paddle.maximum(ratios, floats(lowest or 0)), floats(highest or np.inf))
        if options.vllm_importance_sampling_mode.endswith("truncate"):
            return within
        return paddle.where(within == ratios, ratios, paddle.zeros_like(ratios))

    def limited_weights(self) -> Tensor:
        return (self.sampler_weights() != self._sampler_ratios).astype("float64")

    @cached_property
    def _sampler_ratios(self) -> Tensor:
        gaps = self.sampler_gaps()
        return (
            gaps if self._options.vllm_importance_sampling_mode.startswith("token") else self._reply_sums(gaps)
        ).exp()

    @property
    def _limits(self) -> tuple[float, float]:
        options = self._options
        if options.grpo_loss_type == "cispo":
            return 0.0, options.epsilon_high or _CISPO_LIMIT
        return 1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon)

    @cached_property
    def _ratios(self) -> Tensor:
        """The ratio of each token's probability under the policy to that under the policy that sampled it."""
        logs = self._logps - self._old
        if self._options.importance_sampling_level == "sequence":
            logs = self._reply_sums(logs) / floats(np.repeat(self._lengths, self._lengths))
        return logs.exp()

    def _kl(self) -> Tensor:
        """The k3 estimator of the KL divergence from the reference, which is never negative."""
        logs = self._stored("reference_logps") - self._logps
        kl = logs.exp() - logs - 1
        return kl * (self._logps - self._old).exp() if self._options.use_bias_correction_kl else kl

    def _stored(self, name: str) -> Tensor:
        return floats(np.concatenate([getattr(rollout, name) for rollout in self._rollouts]))

    def _reply_sums(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its reply."""
        owners = np.repeat(np.arange(len(self._lengths)), self._lengths)
        return pick(paddle.index_add(floats(np.zeros(len(self._lengths))), to_device(owners), 0, values), owners)
