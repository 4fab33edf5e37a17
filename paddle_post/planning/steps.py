"""What a step asks of a replica, found by packing the run's first steps as training would."""

import math
from dataclasses import dataclass, replace

import numpy as np

from paddle_post.data.datasets import Split
from paddle_post.packing import Batching, Pack, StepPlan, deal
from paddle_post.packing.forest import GPU_MULTIPLE
from paddle_post.packing.trie import computed_ids
from paddle_post.parallel.layout import Layout

_SAMPLED_EXAMPLES = 1024
_MOST_STEPS = 32
_UNSEEN_STEPS = 1.25  # how much larger a pack may be in the steps that were not sampled


@dataclass(frozen=True, kw_only=True)
class StepWork:
    """Means over the sampled steps, for a rank of the replica that takes longest."""

    turns: float  # packs, with any empty ones
    tokens: float  # with padding
    scored_tokens: float  # also with padding
    work: float  # counted in tokens, as a pack's work is
    useful_work: float  # of all replicas
    scored: float  # the share of the packs' tokens that the head reads
    most_scored: float  # the most tokens that it reads in one pack, as a share of the largest pack
    largest_pack: int  # of the whole run, before context ranks divide it
    most_turns: int
    idle_replicas: int  # replicas that get no example, even in the fullest step


@dataclass(frozen=True)
class SampledSteps:
    steps: list[list[Pack]]
    largest_pack: int
    shared: float  # the share of tokens that separate sequences would compute, and packs don't
    scored: float
    most_scored: float
    steps_per_epoch: int

    @classmethod
    def of(cls, data: Split, batching: Batching, epochs: float, max_steps: int) -> "SampledSteps":
        if batching.examples_per_step:
            plan = StepPlan(data, batching, epochs, max_steps)
            count = min(math.ceil(_SAMPLED_EXAMPLES / batching.examples_per_step), _MOST_STEPS, plan.total_steps)
            is_whole_run = count == plan.total_steps
        else:  # single tight packs, of which a step takes several
            plan = StepPlan(data, replace(batching, packs_per_step=1, pack_multiple=1), max_steps=_MOST_STEPS)
            count, is_whole_run = plan.total_steps, False
        steps = [plan.packs(step) for step in range(1, count + 1)]
        packs = [pack for step in steps for pack in step]
        by_pack = [[path for at in pack.examples for reply in data[at].replies for path in reply] for pack in packs]
        paths = [path for of_pack in by_pack for path in of_pack]
        scored = [sum(int(path.scored.sum()) for path in of_pack) for of_pack in by_pack]
        tokens, largest = sum(pack.tokens for pack in packs), max(pack.tokens for pack in packs)
        most_scored = min(max(scored) / largest, 1)
        if not is_whole_run:
            largest = min(max(int(largest * _UNSEEN_STEPS), int(data.column("lengths").max())), batching.max_seq_len)
        examples_per_step = batching.examples_per_step or sum(len(pack.examples) for pack in packs) / len(packs)
        estimated_end = math.ceil(len(data.epoch_order(0, batching.seed)) / examples_per_step)
        return cls(
            steps,
            largest,
            shared=1 - tokens / sum(len(computed_ids(path)) for path in paths),
            scored=min(sum(scored) / tokens, 1),
            most_scored=most_scored,
            steps_per_epoch=next(filter(plan.ends_epoch, range(1, count + 1)), estimated_end),
        )

    def in_steps_of(self, count: int) -> "SampledSteps":
        """Turns single packs into one step of `count` average packs, as training balances them across ranks."""
        tokens, work = np.mean([(pack.tokens, pack.work) for (pack,) in self.steps], axis=0)
        step = [Pack((), int(tokens), float(work))] * min(count, self.steps_per_epoch)
        return replace(self, steps=[step], steps_per_epoch=math.ceil(self.steps_per_epoch / count))

    def total_steps(self, epochs: float, max_steps: int) -> int:
        return max_steps if max_steps > 0 else max(math.ceil(round(epochs * self.steps_per_epoch, 9)), 1)

    def on(self, layout: Layout, device: str) -> StepWork:
        multiple = math.lcm(GPU_MULTIPLE if device == "gpu" else 1, layout.tensor if layout.sequence_parallel else 1)
        multiple *= layout.context
        rows = [_slowest_replica(packs, layout, multiple, self.scored) for packs in self.steps]
        turns, *of_replica = np.mean(rows, axis=0).tolist()
        work, tokens, scored_tokens = (total / layout.context for total in of_replica)
        return StepWork(
            turns=turns,
            tokens=tokens,
            scored_tokens=scored_tokens,
            work=work,
            useful_work=sum(pack.work for packs in self.steps for pack in packs) / len(self.steps),
            scored=self.scored,
            most_scored=self.most_scored,
            largest_pack=_rounded_up(self.largest_pack, multiple),
            most_turns=max(row[0] for row in rows),
            idle_replicas=max(layout.replicas - max(map(len, self.steps)), 0),
        )


def _slowest_replica(packs: list[Pack], layout: Layout, multiple: int, scored: float) -> tuple[int, float, int, int]:
    """Returns the turns, work, tokens and scored tokens of the replica with the most work."""
    dealt = [[packs[index] for index in indices] for indices in deal(packs, layout.replicas)]
    turns = layout.micro_batch_count(max(map(len, dealt)))
    length = max(pack.tokens for pack in packs) if layout.pipeline > 1 else 1

    def load(local_packs: list[Pack]) -> tuple[float, int, int]:
        sizes = [pack.tokens for pack in local_packs] + [0] * (turns - len(local_packs))
        padded = sum(_rounded_up(max(size, length), multiple) for size in sizes)
        read = sum(_rounded_up(max(round(scored * size), 1), multiple) for size in sizes)
        return sum(pack.work for pack in local_packs) + padded - sum(sizes), padded, read

    return turns, *max(map(load, dealt))


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
