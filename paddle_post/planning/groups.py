"""The steps of a task that samples its replies, if every reply runs to `max_completion_length` and is trained on."""

import math

import numpy as np

from paddle_post.arguments import Settings
from paddle_post.arguments.objective_options import DPOOptions
from paddle_post.data import Example, TokenPath
from paddle_post.data.datasets import Split
from paddle_post.packing import Batching, StepPlan
from paddle_post.packing.plan import around_prefix, pack_examples
from paddle_post.planning.steps import SampledSteps

_PACKED_REPLIES = 256


def steps_of_groups(prompts: Split, batching: Batching, settings: Settings) -> SampledSteps:
    """Packs the first steps, plus one with the longest prompt, which gives the largest pack."""
    training, options = settings.training, settings.sampling
    plan = StepPlan(prompts, batching, training.num_train_epochs, training.max_steps)
    count = math.ceil(_PACKED_REPLIES / options.num_generations / len(plan.examples(1)))
    chosen = [plan.examples(step) for step in range(1, plan.total_steps + 1, batching.repeats)[:count]]
    chosen.append([int(prompts.column("lengths").argmax()), *chosen[0][1:]])
    steps, apart, scored = [], [], []
    for indices in chosen:
        ids = [prompts[index].prompt_ids for index in indices]
        trees = [tree for place, prompt in enumerate(ids) for tree in _trees(prompt, place, settings)]
        hinted = around_prefix(batching, [ids[tree.row].tolist() for tree in trees])
        steps.append(pack_examples(trees, range(len(trees)), hinted))
        paths = [path for tree in trees for (path,) in tree.replies]
        apart.append(sum(len(path.input_ids) - 1 for path in paths))
        scored.append(len(paths) * options.max_completion_length)
    tokens = sum(pack.tokens for packs in steps[:-1] for pack in packs)
    assert batching.examples_per_step
    return SampledSteps(
        steps[:-1],
        max(pack.tokens for packs in steps for pack in packs),
        shared=1 - tokens / sum(apart[:-1]),
        scored=min(sum(scored[:-1]) / tokens, 1),
        most_scored=1.0,
        steps_per_epoch=math.ceil(len(prompts.epoch_order(0, None)) / batching.examples_per_step) * batching.repeats,
    )


def _trees(prompt: np.ndarray, place: int, settings: Settings) -> list[Example]:
    """A group that no pack can hold is split, except in online DPO, where the replies that are compared always fit."""
    options = settings.sampling
    length = options.max_completion_length
    count = settings.reply_room // length if isinstance(options, DPOOptions) else options.num_generations
    scored = np.arange(len(prompt) + length) >= len(prompt)
    # Each reply repeats a different token, so that none shares anything but its prompt.
    ids = (np.append(prompt, np.full(length, place * count + number, np.int32)) for number in range(count))
    replies = [(TokenPath(path, scored),) for path in ids]
    most = (settings.data.max_seq_len - len(prompt)) // length
    return [Example(place, tuple(replies[first : first + most])) for first in range(0, count, most)]
