"""The dev prompts that each evaluation answers. They are chosen, and their rewards checked, before the model loads."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paddle_post.arguments import Settings
from paddle_post.arguments.intervals import in_steps
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.data import Example, Examples
from paddle_post.data.conversation import json_text
from paddle_post.data.example import common_length, permutation
from paddle_post.data.formats.prompt_turns import is_asked
from paddle_post.data.sources import Source, dev_sources, train_sources
from paddle_post.data.store.preparation import prepare
from paddle_post.episodes.toolbox import rewards_with
from paddle_post.inference.text import ReplyText
from paddle_post.inference.thinking import Thinking
from paddle_post.packing import StepPlan
from paddle_post.packing.trie import Ints
from paddle_post.rewards import Rewards
from paddle_post.run.records.replies import REPLY_METRICS
from paddle_post.training.dev.dev_results import eval_prefix
from paddle_post.training.start.job import Job

_TO_READ, _TO_REWARD = 16, 64  # prompts
_USUAL_LENGTH = 96
_FEW_EVALUATIONS, _MANY_STEPS = 10, 20


class DevPrompt(NamedTuple):
    example: Example  # its `prompt` has the row's columns, where rewards need them
    ids: Ints
    target_ids: list[int] | None  # the row's reply, where it has a good one

    @property
    def answer(self) -> str | None:
        row = self.example.prompt
        return (row.answer or (json_text(row.calls) if row.calls else None)) if row else None


@dataclass(frozen=True)
class DevPrompts:
    """The prompts, which come from the first dev set, and how they are answered."""

    prompts: list[DevPrompt]
    length: int
    rewards: Rewards | None
    prefix: str  # of the metrics' names
    is_asked_for: bool  # if not, they are answered only where that is cheap

    @classmethod
    def of(cls, job: Job, date: datetime.date) -> "DevPrompts | None":
        settings, options = job.settings, job.settings.training
        if not isinstance(options, RewardOptions) or options.eval_replies == 0 or not job.dev:
            return None
        name, data = next(iter(job.datasets.dev.items()))
        toolbox, task = job.toolbox, settings.task_row
        has_dev_rewards = bool(options.reward_funcs or (toolbox and toolbox.rewards)) and not task.trains_on_rewards
        is_asked_for = bool(options.eval_replies or options.eval_reply_length) or has_dev_rewards
        is_asked_for |= "replies/" in (options.metric_for_best_model or "") or bool(
            toolbox and not task.samples_replies
        )
        prompts = _choose(data, options.eval_replies or (_TO_REWARD if has_dev_rewards else _TO_READ), job, name)
        rewards = job.rewards if task.trains_on_rewards and not job.rollout_function else None
        if (has_dev_rewards or toolbox) and not task.samples_replies:
            prompts = _with_columns(prompts, job, name, date)
        if has_dev_rewards:
            rewards = rewards_with(toolbox, options, options.device)
            rewards.check((one.example.row, one.example.prompt) for one in prompts if one.example.prompt)
        if not prompts and is_asked_for:
            raise InputError(
                "The dev set has no prompt to answer, as with plain text or train_on_inputs. Set eval_replies to 0."
            )
        length = options.eval_reply_length or getattr(options, "max_completion_length", _USUAL_LENGTH)
        return cls(prompts, length, rewards, eval_prefix(name), is_asked_for) if prompts else None

    @property
    def reward_metrics(self) -> list[str]:
        return ["replies/reward", *(f"replies/rewards/{name}" for name in self.rewards.names)] if self.rewards else []

    @property
    def metric_names(self) -> list[str]:
        """The metrics that can pick the best step."""
        return [self.prefix + name for name in (*REPLY_METRICS, *self.reward_metrics)]

    @property
    def digest(self) -> str:
        """A digest of what decides those metrics, besides the dev data and the weights."""
        return value_digest([len(self.prompts), self.length, self.rewards.digest if self.rewards else None])

    def are_answered(self, job: Job, plan: StepPlan | None) -> bool:
        if not self.is_asked_for and (reason := _why_costly(job, plan)):
            logger.info("No dev prompts are answered, as %s. eval_replies turns that on.", reason)
            return False
        return True


def _why_costly(job: Job, plan: StepPlan | None) -> str | None:
    training, strategy = job.settings.training, job.settings.evaluation_strategy
    if job.layout.pipeline > 1 or training.sharding == "stage3":
        return "this layout generates slowly"
    if job.settings.timing_only:
        return "this is a benchmark"
    if job.rollout_function:
        return "rollout_func does the sampling"
    if plan is None or strategy == "no":
        return None
    if strategy == "steps":
        evaluations = plan.total_steps // in_steps(training.eval_steps or training.logging_steps, plan.total_steps)
    else:
        evaluations = sum(map(plan.ends_epoch, range(1, plan.total_steps + 1)))
    return "evaluations are frequent" if evaluations > max(_FEW_EVALUATIONS, plan.total_steps / _MANY_STEPS) else None


def _choose(data: Examples, count: int, job: Job, name: str) -> list[DevPrompt]:
    """Picks distinct prompts, independently of the run's seed, so that runs can be compared.

    Rows labelled undesirable are used only if there are too few others.
    """
    wanted: dict[bytes, DevPrompt] = {}
    spare: dict[bytes, DevPrompt] = {}
    settings, codec = job.settings, ReplyText(job.datasets.tokenizer, Thinking())
    sources = _sources(settings, name)
    for index in permutation(len(data), 0).tolist():
        example = data[index]
        setting = sources[example.source_name].options.prompt_turns
        for prompt in _prompts_of(example, settings.task_row.examples, setting, codec):
            if len(prompt.ids) < settings.data.max_seq_len:
                (spare if example.label is False else wanted).setdefault(prompt.ids.tobytes(), prompt)
        if len(wanted) >= count:
            break
    chosen = [*wanted.values(), *(prompt for key, prompt in spare.items() if key not in wanted)][:count]
    return sorted(chosen, key=lambda prompt: (prompt.example.source, prompt.example.row))


def _prompts_of(example: Example, kind: str, setting: str | None, codec: ReplyText) -> Iterator[DevPrompt]:
    """Yields the prefix that ranked replies share, or else all that precedes each turn that `prompt_turns` asks for."""
    if kind == "prompt":
        yield DevPrompt(example, example.prompt_ids, None)
        return
    turns = [
        (path.input_ids[:start], path.input_ids[start : end - 1].tolist())
        for path in example.replies[0]
        for start, end in np.flatnonzero(np.diff(path.scored, prepend=False, append=False)).reshape(-1, 2)
    ]
    *earlier, last = turns[:1] if kind == "ranked" else turns if kind == "single" else turns[-1:]

    def makes_calls(prompt_ids: Ints, ids: list[int]) -> bool:
        return bool(codec.parser and codec.parser.parse(ids, prompt_ids.tolist()).tool_calls)

    for ids, target_ids in (*(turn for turn in earlier if is_asked(setting, makes_calls(*turn))), last):
        if len(ids) > 1:  # or else all of it is scored
            yield DevPrompt(example, np.array(ids), None if example.label is False else target_ids)


def _with_columns(prompts: list[DevPrompt], job: Job, name: str, date: datetime.date) -> list[DevPrompt]:
    """Adds the rows' columns. Examples keep only their tokens, so the files are read again as GRPO reads them."""
    settings, sources = job.settings, _sources(job.settings, name)
    as_prompts = {
        key: prepare(
            replace(
                sources[key],
                task="grpo",
                options=replace(sources[key].options, skip_invalid=True),
                tools=job.toolbox.offered if job.toolbox else None,
                purpose="read again as prompts, for " + ("the tools" if job.toolbox else "reward_funcs"),
            ),
            job.datasets.tokenizer,
            settings.cache_dir,
            date=date,
            plain_progress=settings.training.disable_tqdm,
        )
        for key in sorted({prompt.example.source_name for prompt in prompts})
    }
    found = []
    for prompt in prompts:
        store = as_prompts[prompt.example.source_name]
        if of_row := [store[index] for index in np.flatnonzero(store.column("rows") == prompt.example.row).tolist()]:
            nearest = min(of_row, key=lambda other: _distance(prompt.ids, other.prompt_ids))
            found.append(prompt._replace(example=replace(prompt.example, prompt=nearest.prompt)))
    return found


def _sources(settings: Settings, name: str) -> dict[str, Source]:
    """Returns a dev set's sources, by the names that its examples record."""
    if settings.data.dev_fraction and not name:
        return {source.name: source for source in train_sources(settings.data, settings.task)}
    return {"": next(source for source in dev_sources(settings.data, settings.task) if source.name == name)}


def _distance(ids: Ints, others: Ints) -> int:
    """Counts the tokens outside the common start and end. This picks among a row's prompts, whatever their tools."""
    shared = common_length(ids, others) + common_length(ids[::-1], others[::-1])
    return len(ids) + len(others) - 2 * min(shared, len(ids), len(others))
