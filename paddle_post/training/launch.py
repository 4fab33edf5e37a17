"""From settings to a finished run. Everything is checked before the output folder changes or the model loads."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from paddle_post.arguments import Settings, report_hints
from paddle_post.common.errors import Diverged, InputError
from paddle_post.common.files import file_digest, value_digest
from paddle_post.common.log import logger
from paddle_post.common.ranks import Ranks
from paddle_post.packing import StepPlan
from paddle_post.parallel.fleet_ranks import join_ranks
from paddle_post.run.checkpoints.resuming import StartingPoint, choose_start, named_checkpoint
from paddle_post.run.checkpoints.save_options import SaveOptions, save_options
from paddle_post.run.folder import RunFolder, exclusive
from paddle_post.run.identity import RunIdentity, identity_in
from paddle_post.run.inputs import Inputs
from paddle_post.run.publishing.trackers import Trackers, make_logging_dir, tracker_names
from paddle_post.run.publishing.uploading import HubUpload
from paddle_post.run.records.metrics import MetricsFile
from paddle_post.training.control.callbacks import Callback
from paddle_post.training.control.out_of_memory import explaining_out_of_memory
from paddle_post.training.control.rescue import Abandoned, announce_stop
from paddle_post.training.control.stopping import Stopped, StopRequest
from paddle_post.training.dev.best import BestMetric
from paddle_post.training.dev.dev_prompts import DevPrompts
from paddle_post.training.output.run_output import finish_folder, record_divergence, take_folder
from paddle_post.training.start.initial_model import input_folders
from paddle_post.training.start.job import Job, batching_for, layout_for
from paddle_post.training.start.pinning import agree_on_commits, recorded_commits
from paddle_post.training.start.run_code import RunCode
from paddle_post.training.start.warm_pages import warming_pages
from paddle_post.weights.checkpoint_format import MANIFEST, checkpoints

_AUTOTUNER_STEPS = 5
_QUICKLY_PACKED = 50_000


class _Prepared(NamedTuple):
    """The parts of a run that follow from its settings, its date and its hub commits."""

    job: Job
    identity: RunIdentity
    prompts: DevPrompts | None
    code: RunCode
    best_metric: BestMetric | None


def train(
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    ranks: Ranks | None = None,
    config_files: Sequence[Path] = (),
) -> dict[str, float]:
    """Train on `ranks`, or else on all that were launched. `config_files` are where the settings came from."""
    ranks = ranks or join_ranks(settings.training.device)
    report_hints(settings)
    with _for_autotuner(settings) as settings:
        commits = agree_on_commits(settings, recorded_commits(settings), ranks)
        layout = layout_for(settings, ranks)
        with ranks.together(), explaining_out_of_memory(settings, layout):
            return _launch(settings, ranks, commits, callbacks, config_files)


def _launch(
    settings: Settings,
    ranks: Ranks,
    commits: dict[str, str],
    callbacks: Sequence[Callback],
    config_files: Sequence[Path],
) -> dict[str, float]:
    # 1. Check the settings, read the data, describe the models and start Paddle.
    options, trackers = save_options(settings), ranks.leader(lambda: tracker_names(settings))
    upload = _on_hub(settings, ranks)
    named, date, asks_at_calls = _look_ahead(settings, ranks, config_files)
    with warming_pages(settings, ranks):
        run = _prepare(settings, ranks, commits, date, named, asks_at_calls)
    from paddle_post.training.start import gpu_start  # imports Paddle

    # 2. Lock the output folder, and decide whether the run is new, resumes or has finished.
    with exclusive(settings.output_dir, ranks, all_write=settings.saves_model) as folder, gpu_start.kernels(run.job):
        start = choose_start(settings.training, run.identity, folder, named, ranks)
        upload(HubUpload.open)
        if start.finished:
            logger.info("This run has finished already: nothing was trained or evaluated. See %s", folder.path)
            result = folder.result
        else:
            # 3. Make the last checks, while a refusal still loses nothing.
            if not folder.holds_run and not settings.training.overwrite_output_dir:
                ranks.leader(lambda: folder.refuse_foreign(folder.run_paths(settings)))
            if start.replaces_run:
                run, start = _prepare_as_new(run, start, settings, named)
            gpu_start.check(run.job, trains=settings.training.do_train)
            plan = _plan(run.job, start)
            if trackers:
                ranks.leader(lambda: make_logging_dir(settings))
            # 4. Load the model, train it and save it.
            result = _run(run, folder, start, plan, options, trackers, callbacks)
        # 5. Upload, once the run is recorded as finished, so that a failure here loses nothing.
        upload(HubUpload.push)
        return ranks.leader(MetricsFile(folder.metrics_path).latest) | result


def _run(
    run: _Prepared,
    folder: RunFolder,
    start: StartingPoint,
    plan: StepPlan | None,
    options: SaveOptions,
    trackers: list[str],
    callbacks: Sequence[Callback],
) -> dict[str, float]:
    from paddle_post.training.dev.watch import Watch
    from paddle_post.training.loop import TrainingLoop  # these import Paddle
    from paddle_post.training.trainer import Trainer

    job, ranks = run.job, run.job.ranks

    def load() -> Trainer:
        with stop.abandonable("loading the model and scoring the reference"):
            return Trainer(job, start, plan, stop.check, is_watched=any(ranks.gather(bool(callbacks))))

    with _announcing_a_stop(), StopRequest(ranks) as stop, ExitStack() as reporting:
        try:
            trainer = load() if start.replaces_run else None  # so that a failure leaves the earlier run as it was
            ranks.leader(lambda: take_folder(folder, job, start))
            metrics, tracked = reporting.enter_context(_reporting(job.settings, ranks, folder, trackers))
            watch = Watch(job, plan, run.prompts, tracked)
            with run.code.running(folder, start.identity):
                result = TrainingLoop(
                    trainer or load(), start, plan, run.best_metric, options, callbacks, metrics, stop, watch
                ).complete()
        except Diverged as error:
            raise ranks.leader(partial(record_divergence, folder, job, start, error)) from None
        ranks.leader(lambda: finish_folder(folder, job, start, plan, result))
    return result


@contextmanager
def _for_autotuner(settings: Settings) -> Iterator[Settings]:
    """Makes an autotuner's run a short benchmark, in a temporary folder."""
    if not settings.data.autotuner_benchmark:
        yield settings
        return
    with TemporaryDirectory() as folder:
        training = replace(
            settings.training,
            output_dir=folder,
            max_steps=_AUTOTUNER_STEPS,
            report_to=None,
            resume_from_checkpoint=None,
        )
        yield replace(settings, training=training)


def _on_hub(settings: Settings, ranks: Ranks) -> Callable[[Callable[[HubUpload], None]], None]:
    """Runs a step of push_to_hub on the first rank, which alone needs a token, while the others wait."""
    if not settings.uploads:
        return lambda step: None
    upload = ranks.each(lambda: HubUpload(settings) if ranks.leads else None)
    return lambda step: ranks.each(lambda: step(upload) if upload else None)


def _look_ahead(
    settings: Settings, ranks: Ranks, config_files: Sequence[Path]
) -> tuple[Path | None, datetime.date, bool]:
    """Finds the named checkpoint, the run's date and its `asks_at_calls`, which reading the data needs.

    Reading may fail, so no folder is created yet.
    """
    folder = ranks.leader(lambda: RunFolder(settings.output_dir))
    named = named_checkpoint(settings.training, folder, ranks)

    def refuse_inputs() -> None:
        inputs = Inputs(settings, config_files, input_folders(settings))
        if named and named.resolve() not in map(Path.resolve, checkpoints(folder.path).values()):
            inputs.add_folder("checkpoint", named)
        folder.refuse_inputs(inputs, folder.run_paths(settings))

    ranks.each(refuse_inputs)
    # A run keeps its first day's date, or a template that writes the date would change its examples.
    earlier = (named and identity_in(named)) or folder.identity
    date = datetime.date.fromisoformat(earlier.date) if earlier else ranks.leader(datetime.date.today)
    resumed = folder.identity if settings.training.ignore_load_lr_and_optim else earlier
    return named, date, resumed is None or resumed.asks_at_calls


def _prepare(
    settings: Settings,
    ranks: Ranks,
    commits: dict[str, str],
    date: datetime.date,
    named: Path | None,
    asks_at_calls: bool,
) -> _Prepared:
    settings = settings if asks_at_calls else settings.with_last_turns()
    job = Job.prepare(settings, ranks, date, train=settings.training.do_train, dev=settings.evaluates)
    from paddle_post.training.loop import evaluator_class  # imports Paddle

    identity = replace(_identity(job, date, named), commits=commits, asks_at_calls=asks_at_calls)
    prompts = ranks.each(lambda: DevPrompts.of(job, date))
    code = RunCode(job, prompts)
    identity = code.added_to(identity)
    best_metric = BestMetric.of(job, evaluator_class(job).metric_names(job), prompts) if settings.tracks_best else None
    return _Prepared(job, identity, prompts, code, best_metric)


def _prepare_as_new(
    run: _Prepared, start: StartingPoint, settings: Settings, named: Path | None
) -> tuple[_Prepared, StartingPoint]:
    """A run that replaces another does not inherit its date, its hub commits or its default of prompt_turns."""
    ranks, commits = run.job.ranks, run.identity.commits
    today = ranks.leader(datetime.date.today)
    newest = agree_on_commits(settings, {}, ranks) if commits and not named else commits
    asks_at_calls = run.identity.asks_at_calls or not start.restores_optimizer
    if (run.identity.date, commits, run.identity.asks_at_calls) == (today.isoformat(), newest, asks_at_calls):
        return run, start
    run = _prepare(settings, ranks, newest, today, named, asks_at_calls)
    return run, start if start.restores_optimizer else replace(start, identity=run.identity)


def _identity(job: Job, date: datetime.date, named: Path | None) -> RunIdentity:
    settings, training, ranks = job.settings, job.settings.training, job.ranks
    splits = [job.datasets.train] if job.datasets.train else job.datasets.dev.values()
    content = {"model": job.model.digest, "data": " ".join(data.fingerprint for data in splits)}
    content["reference"] = job.reference_model.digest if job.reference_model else ""
    if job.teacher_model:
        content["teacher"] = job.teacher_model.digest
    lora = job.model.lora
    content["adapter"] = value_digest([lora.rank, lora.scaling, sorted(lora.modules | lora.trained)]) if lora else ""
    if not training.resume_from_checkpoint:  # a run that is told to resume accepts whichever start was recorded
        content["start"] = ""
    if named:
        job.model.check_checkpoint(named)
        if training.ignore_load_lr_and_optim or not training.do_train:
            content["start"] = file_digest(named / MANIFEST)
    identity = RunIdentity.of(settings, job.layout.replicas, date.isoformat(), content)
    if settings.rollout_func:
        ranks.each(lambda: job.rollout_function)
    if settings.task_row.trains_on_rewards:
        identity.schedule["rewards"] = ranks.each(lambda: job.rewards.digest)
    return identity


def _plan(job: Job, start: StartingPoint) -> StepPlan | None:
    data, training = job.train, job.settings.training
    if data is None:
        return None
    batching = batching_for(job.settings, job.model.spec, job.layout, job.device, start.identity.batch_per_step)
    if not batching.examples_per_step and training.max_steps < 0 and len(data) > _QUICKLY_PACKED:
        logger.info("Packing every example to count the steps. With global_batch_size or max_steps there is no wait.")
    plan = StepPlan(data, batching, training.num_train_epochs, training.max_steps, job.ranks)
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
def _reporting(
    settings: Settings, ranks: Ranks, folder: RunFolder, names: list[str]
) -> Iterator[tuple[MetricsFile, Trackers]]:
    trackers, finished = Trackers(), False
    metrics = MetricsFile(folder.metrics_path if ranks.leads else None, trackers.write)
    try:
        if names:
            ranks.leader(lambda: trackers.open(names, settings, metrics.lines()))
        yield metrics, trackers
        finished = True
    finally:
        trackers.close(finished)


@contextmanager
def _announcing_a_stop() -> Iterator[None]:
    try:
        yield
    except (Stopped, Abandoned):
        announce_stop()
        raise
