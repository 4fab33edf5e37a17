"""Sampling from the model that is being trained, on the ranks and weights that train."""

from collections.abc import Iterator, Sequence
from functools import partial

from paddle_post.common.errors import Diverged, RunError
from paddle_post.episodes.sampler import with_tools
from paddle_post.inference.generation import complete
from paddle_post.inference.loading import pack_tokens
from paddle_post.inference.prefill import Prefiller
from paddle_post.inference.requests import Completion, Prompt, replica_share
from paddle_post.inference.sampler import Sampler
from paddle_post.inference.sampling import Sampling
from paddle_post.inference.text import ReplyText
from paddle_post.inference.thinking import Thinking
from paddle_post.parallel.engine import Engine
from paddle_post.training.start.job import Job

_USUAL_BATCH_SIZE = 32


def policy_sampler(job: Job, engine: Engine, sampling: Sampling, max_new_tokens: int) -> Sampler:
    codec = ReplyText(job.datasets.tokenizer, Thinking())
    sampler = Sampler(
        complete=partial(complete_on_ranks, job, engine),
        codec=codec,
        sampling=sampling,
        stop_ids=frozenset(job.model.end_ids(codec.tokenizer)),
        stop_texts=codec.turn_end_texts,
        max_new_tokens=max_new_tokens,
        max_length=job.settings.data.max_seq_len,
    )
    return with_tools(
        sampler, job.toolbox, job.datasets.date, job.ranks, _share(engine) if engine.groups.leads_replica else None
    )


def _share(engine: Engine) -> int:
    """Context ranks hold the same weights, so each of them takes a share of the prompts, as a replica does."""
    groups = engine.groups
    return int(groups.replica * engine.layout.context + (groups.context.rank if groups.context else 0))


def complete_on_ranks(job: Job, engine: Engine, prompts: Sequence[Prompt]) -> Iterator[dict[int, Completion]]:
    """Each replica decodes a share of the prompts, and then the ranks exchange their replies."""
    numbers = replica_share(prompts, _share(engine), engine.layout.replicas * engine.layout.context)
    batch_size = getattr(job.settings.training, "sampling_batch_size", _USUAL_BATCH_SIZE)
    found, is_finite = dict[int, Completion](), True
    with engine.decoding() as model:
        prefiller = Prefiller(model, min(pack_tokens(engine.config), job.settings.data.max_seq_len))
        try:
            for finished in complete(prefiller, [prompts[number] for number in numbers], batch_size):
                found |= {numbers[place]: completion for place, completion in finished.items()}
        except RunError:
            is_finite = False
        model.serve_others()
    by_rank = job.ranks.gather((is_finite, found if engine.groups.leads_replica else {}))
    if not all(is_finite for is_finite, _ in by_rank):
        raise Diverged("The model's logits are not finite, so it cannot generate replies. Lower learning_rate.")
    return (completions for _, completions in by_rank)
