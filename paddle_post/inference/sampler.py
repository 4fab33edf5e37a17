"""From prompts to rollouts, for training, dev replies, `sample`, `compare` and `generate` alike."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from paddle_post.data import Example
from paddle_post.data.example import PromptRow
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.inference.requests import Completion, Prompt, SampledTurn
from paddle_post.inference.sampling import Sampling
from paddle_post.inference.text import ReplyText, cut_at
from paddle_post.packing.trie import Ints


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Every rank passes all the prompts, and gets all the rollouts."""

    complete: Callable[[Sequence[Prompt]], Iterator[dict[int, Completion]]]  # a stored model, or the policy
    codec: ReplyText
    sampling: Sampling
    stop_ids: frozenset[int]
    stop_texts: Sequence[str]
    max_new_tokens: int
    max_length: int = sys.maxsize  # of a prompt with its reply
    logprobs: int | None = None  # as in `Prompt`

    def prompt(self, ids: Ints, seed: tuple[int, ...] = (), row: PromptRow | None = None) -> Prompt:
        return Prompt(
            ids=ids,
            max_new_tokens=min(self.max_new_tokens, self.max_length - len(ids)),
            stop_ids=self.stop_ids,
            sampling=self.sampling,
            seed=seed,
            ends_after=self.ends_with_stop_text,
            logprobs=self.logprobs,
            row=row,
        )

    def sample(self, prompts: Sequence[Prompt], advance: Callable[[int], None] = lambda count: None) -> list[Rollout]:
        """`advance` is told how many more replies have finished."""
        completions: dict[int, Completion] = {}
        for finished in self.complete(prompts):
            completions |= finished
            advance(len(finished))
        return [self.rollout(prompt.ids.tolist(), completions[number]) for number, prompt in enumerate(prompts)]

    def sample_groups(
        self,
        examples: Sequence[Example],
        seeds: Sequence[tuple[int, ...]],
        size: int,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[ReplyGroup]:
        """Samples `size` replies to each example's prompt. An example's seed decides its draws."""
        prompts = [
            self.prompt(example.prompt_ids, (*seed, number), example.prompt)
            for example, seed in zip(examples, seeds, strict=True)
            for number in range(size)
        ]
        return in_groups(examples, self.sample(prompts, advance))

    def rollout(self, prompt_ids: list[int], completion: Completion) -> Rollout:
        paths: list[tuple[list[int], list[bool]]] = [(prompt_ids, [False] * len(prompt_ids))]
        for context, sampled in completion.turns or [SampledTurn(prompt_ids, completion.sampled_ids)]:
            ids, scored = paths[-1]
            scored = paths.pop()[1] if context[: len(ids)] == ids else []
            paths.append((context + sampled, scored + [False] * (len(context) - len(scored)) + [True] * len(sampled)))
        (ids, scored), *branches = paths
        return Rollout(
            prompt_ids=prompt_ids,
            ids=ids[len(prompt_ids) :],
            scored=scored[len(prompt_ids) :],
            branches=branches,
            text=self.text(completion.ids),
            stopped=completion.stopped,
            stop_id=completion.stop_id,
            fills_context=len(prompt_ids) + self.max_new_tokens > self.max_length,
            entropy=completion.entropy,
            logprobs=completion.logprobs,
            episode=completion.episode,
        )

    def text(self, ids: Sequence[int]) -> str:
        return cut_at(self.codec.decode(ids), self.stop_texts)

    def ends_with_stop_text(self, reply: list[int]) -> bool:
        tail = self.codec.tail(reply, self.stop_texts) if self.stop_texts else ""
        return any(stop in tail for stop in self.stop_texts)


def in_groups(examples: Sequence[Example], rollouts: list[Rollout]) -> list[ReplyGroup]:
    """Each example has equally many of the rollouts, in order."""
    size = len(rollouts) // len(examples)
    return [
        ReplyGroup(example.row, rollouts[place * size : (place + 1) * size], example.prompt)
        for place, example in enumerate(examples)
    ]
