"""The `score` command: the model's log-probs, rewards or divergences from a teacher, for every example of a file."""

import datetime
import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from paddle_post.arguments import Settings
from paddle_post.arguments.hints import report_no_effect
from paddle_post.common.errors import InputError
from paddle_post.common.files import atomic_file
from paddle_post.common.log import Progress, logger
from paddle_post.common.ranks import Ranks
from paddle_post.data import Example
from paddle_post.data.example import Examples, TokenPath, scored_count
from paddle_post.data.formats.generated import GENERATED, GENERATED_ALL
from paddle_post.objectives.base import PLAIN_SCORES, SCORE
from paddle_post.packing.batch import batches_of
from paddle_post.parallel.fleet_ranks import join_ranks
from paddle_post.training.control.out_of_memory import explaining_out_of_memory
from paddle_post.training.scoring.score_summary import ScoreSummary, read_origins
from paddle_post.training.start.job import Job, layout_for
from paddle_post.training.start.pinning import agree_on_commits


def score(settings: Settings, output: Path) -> None:
    if settings.data.autotuner_benchmark:
        raise InputError("autotuner_benchmark would score random weights. Remove it.")
    if isinstance(settings.training.resume_from_checkpoint, str):
        raise InputError("score does not read resume_from_checkpoint. Give the checkpoint as model_name_or_path.")
    settings = _with_every_reply(_on_the_data(settings))
    ranks = join_ranks(settings.training.device)
    agree_on_commits(settings, {}, ranks)
    with ranks.together(), explaining_out_of_memory(settings, layout_for(settings, ranks)):
        _score(settings, ranks, output)


def _on_the_data(settings: Settings) -> Settings:
    """A teacher is compared with on the file's replies and on the whole vocabulary, however the config trains."""
    if not settings.teacher_name:
        return settings
    if settings.teacher_top_k:
        report_no_effect({"teacher_top_k": "score compares whole distributions"})
    keys: dict[str, Any] = {"distill_on": "data", "teacher_top_k": None}
    return replace(settings, training=replace(settings.training, **keys))


def _with_every_reply(settings: Settings) -> Settings:
    """Turns off the settings that shorten a list for training, so that every candidate is scored."""
    if not hasattr(settings.data, "max_replies"):
        return settings
    whole: dict[str, Any] = {"max_replies": None}
    every_pair: dict[str, Any] = {"list_loss": "all_pairs"}
    sources = settings.data.train_datasets and [source | whole for source in settings.data.train_datasets]
    data = replace(settings.data, train_datasets=sources, **whole)
    return Settings(settings.model, data, replace(settings.training, **every_pair))


def _score(settings: Settings, ranks: Ranks, output: Path) -> None:
    origins, date = ranks.leader(lambda: read_origins(settings)), ranks.leader(datetime.date.today)
    if origins and settings.data.dataset_format.lower() in ("auto", GENERATED.name):
        settings = replace(settings, data=replace(settings.data, dataset_format=GENERATED_ALL.name))
    # The replies of `generate` stand alone, as SFT's do.
    job = Job.prepare(settings, ranks, date, train=True, dev=False, as_task="sft" if origins else "")
    if job.model.new_head:
        raise InputError("model_name_or_path has no reward head, so its scores would be random. Train one with rm.")
    # A reward is read where the objective reads it. Log-probs are those of the replies as they are.
    assert job.train is not None and job.datasets.train is not None
    examples: Examples | list[Example] = job.datasets.train
    cut_off = {row for row, origin in origins.items() if origin.is_cut_off}
    if cut_off and not job.model.spec.reward_head:
        stored = map(examples.__getitem__, range(len(examples)))
        examples = [_without_end(job, example) if example.row in cut_off else example for example in stored]
    data = job.train if job.model.spec.reward_head else examples

    summary = ScoreSummary(settings, origins, job.model.spec.reward_head)

    from paddle_post.training.start import gpu_start  # these need Paddle
    from paddle_post.training.start.building import build_engine
    from paddle_post.training.teacher.teachers import load_teacher
    from paddle_post.weights.loading.build import load_weights

    with gpu_start.kernels(job), ExitStack() as stack:
        gpu_start.check(job, trains=False)

        def open_output() -> BinaryIO | None:
            try:
                return stack.enter_context(atomic_file(output)) if ranks.leads else None
            except OSError as error:
                raise InputError(f"--output: cannot write {output}: {error.strerror}. Give another file.") from None

        file = ranks.each(open_output)
        engine = build_engine(job, job.model, frozen=True)
        load_weights(engine, job.model)
        engine.teacher = load_teacher(job, None, 0, lambda: None)
        terms = job.objective.token_terms(training=False) if engine.teacher else PLAIN_SCORES
        progress = stack.enter_context(Progress("Scoring", len(data), "example", plain=settings.training.disable_tqdm))
        for batch in batches_of(data, job.batching):
            sums = {name: batch.by_example(values) for name, values in engine.finite_output(batch, terms).sums.items()}
            for place, index in enumerate(batch.indices):
                if file:
                    example, measures = examples[index], {name: values[place].tolist() for name, values in sums.items()}
                    scores = measures.pop(SCORE)
                    line = _line(job, example, scores) | measures
                    if origin := origins.get(example.row):
                        line |= {"model": origin.model, "prompt_row": origin.prompt_row, "sample": origin.sample}
                        line["cut_off"] = origin.is_cut_off
                    file.write(json.dumps(line).encode() + b"\n")
                    summary.add(example, scores, line["tokens"])
            progress.advance(len(batch))
    if ranks.leads:
        print(summary.text())
    logger.info("The scores are in %s", output)


def _without_end(job: Job, example: Example) -> Example:
    """The template closes every reply, but the model never generated the end of one that was cut off."""
    tokenizer, (*earlier, path) = job.datasets.tokenizer, example.replies[0]
    for start in path.scored.nonzero()[0][1:][::-1]:
        if tokenizer.turn_end.text.strip() in tokenizer.vocabulary.decode(path.input_ids[start:].tolist()):
            return replace(example, replies=((*earlier, TokenPath(path.input_ids[:start], path.scored[:start])),))
    return example


def _line(job: Job, example: Example, scores: list[float]) -> dict[str, Any]:
    tokens = list(map(scored_count, example.replies))
    if not job.model.spec.reward_head:
        return {"row": example.row, "divergences" if job.teacher_model else "logps": scores, "tokens": tokens}
    # The texts are included, since an empty or repeated candidate is left out and a long list is split.
    tokenizer, last_paths = job.datasets.tokenizer, (reply[-1] for reply in example.replies)
    texts = (tokenizer.vocabulary.decode(path.input_ids[path.scored].tolist()) for path in last_paths)
    replies = [text.removesuffix(tokenizer.turn_end.text) for text in texts]
    return {"row": example.row, "rewards": scores, "tokens": tokens, "replies": replies}
