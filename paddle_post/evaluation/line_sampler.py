"""The lines of a sample: groups of replies from a stored model, with their rewards."""

import copy
import datetime
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from paddle_post.arguments import Settings
from paddle_post.common.files import value_digest
from paddle_post.common.log import Progress
from paddle_post.data import ChatTokenizer, Example, Examples
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.episodes.sampler import with_tools
from paddle_post.episodes.toolbox import Toolbox
from paddle_post.evaluation.group_file import COMPLETIONS
from paddle_post.evaluation.group_lines import GroupLines
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Completion, Prompt
from paddle_post.inference.sampler import Sampler
from paddle_post.inference.sampling import SAMPLING_KEYS, Sampling
from paddle_post.inference.text import ReplyText
from paddle_post.inference.thinking import Thinking
from paddle_post.rewards import Rewards
from paddle_post.rewards.rollouts import reward_groups

if TYPE_CHECKING:
    from paddle_post.inference.prefill import Prefiller

# A block of prompts is sampled, scored and written together. A larger block leaves fewer batch rows idle, but loses
# more work when the job is stopped.
_BATCHES_A_BLOCK = 4


class LineSampler:
    def __init__(
        self,
        settings: Settings,
        tokenizer: ChatTokenizer,
        longest_prompt: int,
        rewards: Rewards,
        toolbox: Toolbox | None,
        date: datetime.date,
    ) -> None:
        """Prepares the sampler. The weights are not read until the first block is sampled."""
        model, training, options = settings.model, settings.training, settings.sampling
        self._settings, self._options, self._rewards, self._toolbox = settings, options, rewards, toolbox
        if toolbox and toolbox.offered.has_environments:  # they add text to the prompts
            longest_prompt = settings.data.max_seq_len - options.max_completion_length
        self._model = LanguageModel(
            model.model_name_or_path,
            InferenceOptions(
                model_revision=model.model_revision,
                device=training.device,
                dtype="bfloat16" if training.bf16 else "float16" if training.fp16 else "float32",
                weight_quantize_algo=model.weight_quantize_algo,
                tensor_parallel_degree=training.tensor_parallel_degree,
                batch_size=options.sampling_batch_size,
                max_length=longest_prompt + options.max_completion_length,
                tokenizer_name_or_path=model.tokenizer_name_or_path,
            ),
        )
        codec, self._lines = ReplyText(tokenizer, Thinking()), GroupLines(tokenizer, date, rewards)
        sampler = Sampler(
            complete=self._complete,
            codec=codec,
            sampling=Sampling(**{key: getattr(options, key) for key in SAMPLING_KEYS}),
            stop_ids=self._model.stop_ids(is_chat=False).union(tokenizer.stop_token_ids),
            stop_texts=codec.turn_end_texts,
            max_new_tokens=options.max_completion_length,
            max_length=self._model.max_length,
        )
        self._sampler = with_tools(sampler, toolbox, date, self._model.ranks, self._model.led_replica)
        self.group_size = options.num_generations
        replicas = self._model.ranks.count // training.tensor_parallel_degree
        self.block = max(_BATCHES_A_BLOCK * options.sampling_batch_size // options.num_generations, 1) * replicas

    def digest(self, prompts: Examples) -> str:
        """Identifies the sample. The ranks and the batch size are left out, since they change only the rounding."""
        settings, options = self._settings, self._options
        drawing = [asdict(self._sampler.sampling), settings.training.seed, sorted(self._sampler.stop_ids)]
        drawing += [self._toolbox.digest] if self._toolbox else []
        sizes = [options.num_generations, options.max_completion_length]
        return value_digest(
            [self._model.digest(settings.cache_dir), prompts.fingerprint, self._rewards.digest, drawing, sizes]
        )

    def scoring_digest(self) -> str:
        return value_digest([self._rewards.code_digest, self._rewards.correctness.rule])

    def groups(self, examples: Sequence[Example], progress: Progress) -> list[dict[str, Any]]:
        """Returns a line for each example. Every rank passes all of them."""
        seeds = [(self._settings.training.seed, example.source, example.row) for example in examples]
        return self._rewarded(examples, self._sampler.sample_groups(examples, seeds, self.group_size, progress.advance))

    def rescored(self, examples: Sequence[Example], earlier: Sequence[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """The earlier lines scored by the current rewards, or None if their replies must be sampled again."""
        if self._toolbox:  # the rewards may read an environment, which is gone
            return None
        groups = [
            ReplyGroup(example.row, self._stored_rollouts(example.prompt_ids.tolist(), line), example.prompt)
            for example, line in zip(examples, earlier, strict=True)
        ]
        lines = self._rewarded(examples, groups)
        if all(COMPLETIONS in line for line in earlier):
            return lines
        # Version 1 stored no ids. Tokenizing the texts may give other ids than were sampled, so the result is used only
        # if it confirms the stored scores.
        for line in lines:
            del line[COMPLETIONS]
        before, now = (
            [(text, details["rewards"]) for line in version for text, details in _texts_and_details(line)]
            for version in (earlier, lines)
        )
        return lines if before == now else None

    def _stored_rollouts(self, prompt_ids: list[int], line: dict[str, Any]) -> list[Rollout]:
        sampler, rollouts = self._sampler, []
        if COMPLETIONS in line:
            return [sampler.rollout(prompt_ids, Completion(*fields)) for fields in line[COMPLETIONS]]
        for text, details in _texts_and_details(line):
            ids, count = sampler.codec.tokenizer.vocabulary.encode([text], [[]])[0].ids.tolist(), details["tokens"]
            ids = (ids + [min(sampler.stop_ids, default=0)] * count)[:count]
            rollout = sampler.rollout(prompt_ids, Completion(ids, details.get("reason") != "cut_off"))
            rollouts.append(replace(rollout, text=text))
        return rollouts

    def _rewarded(self, examples: Sequence[Example], groups: Sequence[ReplyGroup]) -> list[dict[str, Any]]:
        reward_groups(self._rewards, groups, self._sampler.codec, self._model.ranks)
        return [
            self._lines.line(example, group.rollouts)
            | {COMPLETIONS: [(one.ids_before_stop, one.stopped, one.stop_id) for one in group.rollouts]}
            for example, group in zip(examples, groups, strict=True)
        ]

    @cached_property
    def _unused_prefiller(self) -> "Prefiller":
        return self._model.prefiller

    def _complete(self, prompts: Sequence[Prompt]) -> Iterator[dict[int, Completion]]:
        # A prefiller remembers its last path. Start from a fresh copy, so that a resumed job rounds the same way.
        self._model.prefiller = copy.copy(self._unused_prefiller)
        return self._model.complete(prompts)


def _texts_and_details(line: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    kept = zip((reply["content"] for reply in line["responses"]), line["details"], strict=True)
    return [*kept, *((reply["content"], reply) for reply in line["left_out"])]
