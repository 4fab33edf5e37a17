"""From settings to a running loop: check everything, take the output folder, and only then build the model."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from paddle_post.arguments import Settings, report_hints
from paddle_post.checkpoint.format import MANIFEST, METRICS, checkpoints
from paddle_post.checkpoint.options import save_options
from paddle_post.checkpoint.own_files import set_aside
from paddle_post.common.errors import Diverged, InputError, RunError
from paddle_post.common.files import atomic_file, file_digest, value_digest
from paddle_post.common.log import logger
from paddle_post.common.runtime import start_paddle
from paddle_post.packing import StepPlan
from paddle_post.parallel.ranks import Ranks
from paddle_post.trainer.best import Goal
from paddle_post.trainer.callbacks import Callback
from paddle_post.trainer.identity import Identity, identity_in
from paddle_post.trainer.inputs import Inputs
from paddle_post.trainer.job import Job, Site
from paddle_post.trainer.metrics import MetricsFile
from paddle_post.trainer.model_card import write_model_card
from paddle_post.trainer.out_of_memory import explaining_out_of_memory
from paddle_post.trainer.pinning import recorded_commits
from paddle_post.trainer.resuming import Start, choose_start, named_checkpoint
from paddle_post.trainer.run_folder import RunFolder, exclusive
from paddle_post.trainer.source import input_folders
from paddle_post.trainer.stopping import Stopped, StopRequest
from paddle_post.trainer.trackers import Trackers, make_logging_dir, tracker_names

_AUTOTUNER_STEPS = 5
_QUICKLY_PACKED = 50_000


def train(
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    ranks: Ranks | None = None,
    config_files: Sequence[Path] = (),
) -> dict[str, float]:
    """On `ranks`, or else on all that were launched. `config_files` are where the settings came from."""
    site = Site.of(settings, recorded_commits(settings), ranks)
    with site.ranks.together(), explaining_out_of_memory(settings, site.layout):
        return _train(settings, site, callbacks, config_files)


def _train(
    settings: Settings, site: Site, callbacks: Sequence[Callback], config_files: Sequence[Path]
) -> dict[str, float]:
    ranks, writes = site.ranks, not settings.data.autotuner_benchmark
    report_hints(settings)
    options, trackers = save_options(settings), ranks.leader(lambda: tracker_names(settings))
    today = ranks.leader(datetime.date.today)
    named, date = _look_ahead(settings, ranks, today, config_files)
    job, identity = _prepare(settings, site, date, named)
    device = start_paddle(settings.training.device)
    goal = _goal(job, device)

    with exclusive(settings.output_dir, ranks) if writes else nullcontext() as folder:
        start = choose_start(settings.training, identity, folder, named, ranks) if folder else Start(identity=identity)
        if folder and start.finished:
            logger.info("This run has finished already: nothing was trained or evaluated. See %s", folder.path)
            return ranks.leader(MetricsFile(folder.metrics_path).latest) | folder.result
        if folder and not folder.holds_run and not settings.training.overwrite_output_dir:
            ranks.leader(lambda: folder.refuse_foreign(folder.run_paths(settings)))
        commits = site.commits
        if start.replaces_run and commits and not named:  # the run that is replaced has no say in them
            site = Site.of(settings, ranks=ranks)
        if start.replaces_run and (date != today or site.commits != commits):
            job, identity = _prepare(settings, site, today, named)
            start = replace(start, identity=identity) if not start.restores_optimizer else start
        plan = _plan(job, start, device)
        if trackers:
            ranks.leader(lambda: make_logging_dir(settings))  # while a refusal still loses nothing
        if folder:
            ranks.leader(lambda: _take_folder(folder, job, start))

        from paddle_post.trainer.loop import Launch, Training  # needs Paddle

        launch = Launch(job=job, start=start, plan=plan, goal=goal, device=device, options=options, callbacks=callbacks)
        with _reporting(settings, ranks, folder, trackers) as metrics, StopRequest() as stop:
            try:
                result = Training(launch, metrics, stop).complete()
            except Diverged as error:
                raise ranks.leader(partial(_record_divergence, folder, job, start, error)) from None
            if folder:
                ranks.leader(lambda: _finish_folder(folder, job, start, plan, result))
        return ranks.leader(metrics.latest) | result


def _look_ahead(
    settings: Settings, ranks: Ranks, today: datetime.date, config_files: Sequence[Path]
) -> tuple[Path | None, datetime.date]:
    """The named checkpoint and the run's date. Reading the data needs these, and may fail, so no folder is made yet."""
    folder = ranks.leader(lambda: RunFolder(settings.output_dir))
    named = named_checkpoint(settings.training, folder, ranks)

    def refuse_inputs() -> None:
        inputs = Inputs(settings, config_files, input_folders(settings))
        if named and named.resolve() not in map(Path.resolve, checkpoints(folder.path).values()):
            inputs.add_folder("checkpoint", named)
        folder.refuse_inputs(inputs, folder.run_paths(settings))

    if not settings.data.autotuner_benchmark:
        ranks.each(refuse_inputs)
    # A run keeps its first day's date, or a template that writes the date would change its examples.
    earlier = (named and identity_in(named)) or folder.identity
    return named, datetime.date.fromisoformat(earlier.date) if earlier else today


def _prepare(settings: Settings, site: Site, date: datetime.date, named: Path | None) -> tuple[Job, Identity]:
    training = settings.training
    job = Job.prepare(settings, site, date, train=training.do_train, dev=settings.evaluates)
    splits = [job.datasets.train] if job.datasets.train else job.datasets.dev.values()
    content = {"model": job.source.digest, "data": " ".join(data.fingerprint for data in splits)}
    content["reference"] = job.reference.digest if job.reference else ""
    lora = job.source.lora
    content["adapter"] = value_digest([lora.rank, lora.scaling, sorted(lora.modules | lora.trained)]) if lora else ""
    if not training.resume_from_checkpoint:  # one that resumes on purpose takes the run's start as it finds it
        content["start"] = ""
    if named:
        job.source.check_checkpoint(named)
        if training.ignore_load_lr_and_optim or not training.do_train:
            content["start"] = file_digest(named / MANIFEST)
    return job, replace(Identity.of(settings, site.layout.replicas, date.isoformat(), content), commits=site.commits)


def _goal(job: Job, device: str) -> Goal | None:
    if not job.settings.tracks_best:
        return None
    from paddle_post.trainer.evaluating import metric_names  # needs Paddle

    return Goal.of(job, metric_names(job, device))


def _plan(job: Job, start: Start, device: str) -> StepPlan | None:
    data, training = job.train, job.settings.training
    if data is None:
        return None
    batching = job.batching(device, start.identity.batch_per_step)
    max_steps = _AUTOTUNER_STEPS if job.settings.data.autotuner_benchmark else training.max_steps
    if not batching.examples_per_step and max_steps < 0 and len(data) > _QUICKLY_PACKED:
        logger.info("Packing every example to count the steps. With global_batch_size or max_steps there is no wait.")
    plan = StepPlan(data, batching, training.num_train_epochs, max_steps, job.ranks)
    if start.state.step > plan.total_steps or (start.changes and start.state.step == plan.total_steps):
        raise InputError(
            f"{start.checkpoint} leaves none of the run's {plan.total_steps} steps. Raise max_steps or the epochs."
        )
    if batching.examples_per_step:
        size = f"{min(batching.examples_per_step, len(plan.examples(1)))} examples"
    else:
        mean = sum(len(plan.examples(step)) for step in range(1, plan.total_steps + 1)) / plan.total_steps
        size = f"{batching.packs_per_step} x {batching.max_seq_len} tokens, about {mean:.0f} examples"
    logger.info("Training on %d examples for %d steps of %s each.", len(data), plan.total_steps, size)
    return plan


@contextmanager
def _reporting(settings: Settings, ranks: Ranks, folder: RunFolder | None, names: list[str]) -> Iterator[MetricsFile]:
    trackers, finished = Trackers(), False
    metrics = MetricsFile(folder.metrics_path if folder and ranks.leads else None, trackers.write)
    try:
        if names:
            ranks.leader(lambda: trackers.open(names, settings, metrics.lines()))
        yield metrics
        finished = True
    except Stopped:
        logger.info("Stopped by a signal. The same command goes on from what was saved.")
        raise
    finally:
        trackers.close(finished)


def _take_folder(folder: RunFolder, job: Job, start: Start) -> None:
    with _writing_to(folder):
        if start.replaces_run:
            folder.clear(job.settings, keep=start.after_divergence)
        elif start.after_divergence:
            later = [path for step, path in checkpoints(folder.path).items() if step > start.state.step]
            set_aside(folder.path, later, "from a diverged run")
        folder.take(start.identity, job.settings, job.datasets)
        saved_lines = start.checkpoint / METRICS if start.checkpoint else None
        if saved_lines and saved_lines.exists() and saved_lines.resolve().parents[1] == folder.path.resolve():
            with atomic_file(folder.metrics_path) as file:  # ours may have gone back to an earlier checkpoint
                file.write(saved_lines.read_bytes())
        MetricsFile(folder.metrics_path).rewind(start.state.step if start.restores_optimizer else -1)


def _record_divergence(folder: RunFolder | None, job: Job, start: Start, error: Diverged) -> RunError:
    """Returns the error with the ways on from here."""
    if folder is None:
        return error
    with _writing_to(folder):
        folder.record(start.identity, job.settings, diverged=True)
    advice = " After such a change, the same command starts again, and moves this run's files aside."
    if saved := checkpoints(folder.path):
        advice += (
            " To go back only to a checkpoint from before the loss rose, also give its path as resume_from_checkpoint: "
            f"{folder.path} has those of steps {', '.join(map(str, saved))}."
        )
    return RunError(f"{error}{advice}")


def _finish_folder(folder: RunFolder, job: Job, start: Start, plan: StepPlan | None, result: dict[str, float]) -> None:
    with _writing_to(folder):
        if plan and not job.settings.timing_only:
            lines = MetricsFile(folder.metrics_path).lines()
            write_model_card(job.settings, job.datasets.report(), lines, result, plan.total_steps)
        folder.record(start.identity, job.settings, result)


@contextmanager
def _writing_to(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write to output_dir {folder.path}: {error.strerror}.") from None
