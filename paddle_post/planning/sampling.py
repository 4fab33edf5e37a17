"""What a rank holds and reads while the policy generates replies of the greatest allowed length."""

import math
from typing import NamedTuple

import numpy as np

from paddle_post.data.datasets import Split
from paddle_post.data.example import common_length
from paddle_post.inference.demand import PACK_TOKENS, held_rows, pages_held, usual_prompts
from paddle_post.kernels.decoding_schedule import PAGE
from paddle_post.models.block_specs import CacheSpec
from paddle_post.parallel.stages import Stage
from paddle_post.planning.activations import layer_activations
from paddle_post.planning.cluster import Cluster
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.timing import flops_per_token

_PROMPTS_COMPARED = 256


class PromptLengths(NamedTuple):
    common: int  # the prefix that all prompts share, which is held once
    mean: float
    longest: int

    @classmethod
    def of(cls, prompts: Split) -> "PromptLengths":
        places = np.linspace(0, len(prompts) - 1, min(len(prompts), _PROMPTS_COMPARED)).astype(int).tolist()
        first, *others = (prompts[place].replies[0][0].input_ids for place in places)
        common = min((common_length(first, ids) for ids in others), default=0)
        lengths = prompts.column("lengths")
        return cls(common, float(lengths.mean()), int(lengths.max()))

    def tokens(self, count: int) -> float:
        """The tokens of `count` prompts, one of which is the longest."""
        return self.longest + (count - 1) * max(self.mean - self.common, 0)


class Workload(NamedTuple):
    """One replica's share of the prompts. Each context rank generates different replies, as a replica does."""

    prompts: int
    group: int  # replies per prompt
    rows: int  # replies that are generated at once
    held: int  # those and the ones that wait for tools, which keep their cache

    @classmethod
    def of(cls, job: PlannedJob, prompts: int, group: int) -> "Workload":
        replies = math.ceil(prompts * group / (job.layout.replicas * job.layout.context))
        options = job.settings.sampling
        sizes = options.sampling_batch_size, held_rows(options.sampling_batch_size, options.has_tools)
        return cls(math.ceil(replies / group), group, *(min(replies, size) for size in sizes))


class SamplingMemory(NamedTuple):
    cache: float = 0
    at_work: float = 0  # the prompts' pass, and the logits
    gathered: float = 0  # at stage 3, all the weights


class SamplingWork:
    def __init__(self, job: PlannedJob, lengths: PromptLengths, prompts_per_step: int) -> None:
        self._job, self._lengths, self._options = job, lengths, job.settings.sampling
        options, self.of_step = self._options, Workload.of(job, prompts_per_step, self._options.num_generations)
        self.fullest = self.of_step
        if job.settings.evaluates:  # the dev set is taken to fill the batch
            group = options.num_generations_eval or options.num_generations
            of_dev = Workload.of(job, 4 * options.sampling_batch_size * job.layout.ranks // group + 1, group)
            length = options.max_completion_length
            self.fullest = max(self.of_step, of_dev, key=lambda workload: self._pages(workload, length, None))

    def memory(self, stage: Stage) -> SamplingMemory:
        job, workload = self._job, self.fullest
        cache = self._cache_size(stage, workload, self._options.max_completion_length)
        # A pack of prompts keeps its keys and values until the next has been computed.
        kernel = "flashmask" if job.activation_bytes == 2 and job.settings.model.use_flash_attention else "other"
        all_prompts = self._lengths.tokens(workload.prompts)
        pack = min(min(PACK_TOKENS[kernel], job.settings.data.max_seq_len) + self._lengths.mean, all_prompts)
        held_tokens, states = min(2 * pack, all_prompts), min(2 * pack / self._lengths.tokens(1), workload.prompts)
        prefilled = sum(
            cache.size * (4 * states if cache.is_state else job.activation_bytes * held_tokens)
            for cache in self._caches(stage)
        )
        prefilling = max(sum(layer_activations(job, layer, int(pack))) for layer in stage.layers)
        # A layer's keys and values are copied when a CPU's cache grows.
        decoding = max(self._logits(workload) * stage.has_head, cache / len(stage.layers) * (job.device == "cpu"))
        copied = sum(job.cost(layer.mixer).derived_weights for layer in stage.layers) * job.activation_bytes
        gathered = stage.total(lambda each: each.weight_bytes * (job.layout.stage_of(each) == 3))
        return SamplingMemory(cache, copied + prefilled + max(prefilling, decoding), gathered)

    def seconds(self, cluster: Cluster) -> float:
        """The time to sample a step's replies. Arithmetic or memory reads bound each pass, and stages take turns."""
        job, workload = self._job, self.of_step
        rates = cluster.rates(job.device, job.precision)
        length, token_seconds = self._options.max_completion_length, flops_per_token(job) / rates.speeds.matmul
        read = sum(
            stage.total(lambda each: each.weight_bytes) + self._cache_size(stage, workload, length / 2)
            for stage in job.stages
        )
        passes = math.ceil(workload.prompts * workload.group / workload.rows) * length
        pass_seconds = max(workload.rows * token_seconds, read / rates.speeds.memory)
        return self._lengths.tokens(workload.prompts) * token_seconds + passes * pass_seconds

    def _cache_size(self, stage: Stage, workload: Workload, length: float) -> float:
        """The bytes of the cache when every reply has `length` tokens."""
        token_bytes = 2 if self._job.precision == "bf16" else self._job.activation_bytes
        return sum(
            self._pages(workload, length, cache.window) * cache.size * (4 if cache.is_state else PAGE * token_bytes)
            for cache in self._caches(stage)
        )

    def _caches(self, stage: Stage) -> list[CacheSpec]:
        """The layers that reuse keys need one copy of them, unless the stage has the layer that computes them."""
        spec = self._job.spec
        holders = {spec.sources.get(index, index) for index, layer in enumerate(spec.layers) if layer in stage.layers}
        return [spec.layers[index].mixer.cache(self._job.layout.tensor) for index in holders]

    def _pages(self, workload: Workload, length: float, window: int | None) -> float:
        """Counts pages as the sampler's `Demand.usual` does."""
        common, mean, longest = self._lengths
        others = usual_prompts(workload.held, workload.prompts * workload.group, workload.prompts) - 1
        held = pages_held(common, window) + pages_held(longest - common, window)
        return held + others * pages_held(max(mean - common, 0), window) + workload.held * pages_held(length, window)

    def _logits(self, workload: Workload) -> float:
        """The bytes of the logits, which are in fp32 and whole on each tensor rank.

        Joining the ranks' parts copies them, and so may a penalty. A GPU's sampling kernel needs as much again for the
        candidates of top-k and top-p.
        """
        job, count = self._job, workload.rows * self._job.spec.vocab_size
        copies = 1 + 2 * (job.layout.tensor > 1 or self._options.repetition_penalty != 1)
        return 4 * count * (copies + (job.device == "gpu"))
