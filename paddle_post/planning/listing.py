"""The plan as text."""

import math
import shlex
from collections.abc import Sequence

from paddle_post.arguments.command_line import without_secret
from paddle_post.common.errors import InputError
from paddle_post.common.tables import text_table
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.planning.memory import GIB, Memory
from paddle_post.planning.search import Changes, LayoutEstimate, Planner
from paddle_post.planning.whole_run import WholeRun
from paddle_post.training.start.lora_choice import may_unfreeze_head

_CLOSEST = 3
_MANY_CHECKPOINTS = 3
_HEADINGS = (
    ("", "memory", "", "", "", "", "", "largest", "tokens", "pipeline", "GiB sent", "relative"),
    ("", "GiB", "weights", "gradients", "moments", "activations", "other", "pack", "saved", "bubble", "a step", "time"),
)


def describe(planner: Planner, estimates: Sequence[LayoutEstimate], most: int | None, argv: Sequence[str]) -> str:
    """Lists the `most` fastest layouts that fit, or the closest if none does. `argv` gave the settings."""
    fitting = list(filter(planner.fits, estimates))
    room = f"in {planner.cluster.memory / GIB:g} GiB a rank"
    if fitting:
        shown = fitting[:most]
        hidden = f" These are the fastest {len(shown)}; --all lists the rest." * (len(shown) < len(fitting))
        verdict = f"Layouts that fit {room}: {len(fitting)} of {len(estimates)}.{hidden}"
    else:
        shown = sorted(estimates, key=lambda estimate: estimate.memory.total)[:_CLOSEST]
        verdict = f"No layout fits {room}. These come closest."
    blocks = [[_job(planner), _as_given(planner), verdict], _table(shown), _flags(shown)]
    if fitting:
        blocks.append([*_whole_run(planner, fitting[0]), *_launch(planner, fitting[0], argv)])
    blocks.append([*_idle_ranks(planner, shown), *_notes(planner)])
    return "\n\n".join("\n".join(lines) for lines in blocks)


def flags(changes: Changes) -> list[str]:
    return [word for key, value in changes.items() for word in (f"--{key}", str(value).lower() or "none")]


def _job(planner: Planner) -> str:
    def count(shapes: dict[str, tuple[int, ...]]) -> str:
        return f"{sum(map(math.prod, shapes.values())) / 1e6:,.1f} million"

    settings, spec, lora = planner.settings, planner.spec, planner.model.lora
    trained = f", {count(lora.tensor_shapes(spec))} trained by LoRA" if lora else ""
    rounded = f" with projections in {form.algorithm}" if (form := planner.model.quantization) else ""
    return (
        f"Task {settings.task}: {settings.model.model_name_or_path} ({count(spec.tensor_shapes())} parameters"
        f"{trained}) in {planner.precision}{rounded}, on {planner.cluster.ranks} x {planner.device.upper()}."
    )


def _as_given(planner: Planner) -> str:
    try:
        estimate = planner.estimate({})
    except InputError as error:
        return f"The settings as given can't run there: {str(error).partition('. ')[0].splitlines()[0].rstrip('.')}."
    fits = "fits" if planner.fits(estimate) else "does not fit"
    idle = f"\nWarning: {_idle(estimate)} would have no example. {_more_examples(planner, estimate.layout.replicas)}"
    idle *= bool(estimate.idle_replicas)
    return f"As given ({estimate.layout}) it takes {estimate.memory.total / GIB:.1f} GiB a rank, and {fits}.{idle}"


def _table(estimates: Sequence[LayoutEstimate]) -> list[str]:
    fastest = min(estimate.cost for estimate in estimates)
    rows = [
        (
            f"{number}.",
            *(f"{size / GIB:.1f}" for size in _memory_columns(estimate.memory)),
            f"{estimate.largest_pack:,}",
            f"{estimate.shared:.0%}",
            f"{estimate.bubble:.0%}",
            f"{sum(estimate.traffic) / GIB:,.1f}",
            f"{estimate.cost / fastest:.2f}",
        )
        for number, estimate in enumerate(estimates, 1)
    ]
    return [text_table([*_HEADINGS, *rows], left_columns=0)]


def _memory_columns(memory: Memory) -> tuple[float, ...]:
    other = memory.buffers + memory.overhead
    return memory.total, memory.weights, memory.gradients, memory.moments, memory.activations, other


def _flags(estimates: Sequence[LayoutEstimate]) -> list[str]:
    width = len(str(len(estimates)))
    return [
        f"{number:>{width}}. {estimate.layout}\n{'':{width + 2}}{' '.join(flags(estimate.changes)) or '(as given)'}"
        for number, estimate in enumerate(estimates, 1)
    ]


def _whole_run(planner: Planner, estimate: LayoutEstimate) -> list[str]:
    run, cluster, settings = planner.whole_run(estimate), planner.cluster, planner.settings
    about = "about " * (settings.counts_packs and settings.training.max_steps <= 0)
    disk, rates = run.disk, cluster.rates(planner.device, planner.precision)
    final = f"{_size(disk.final_model)} for the final {'adapter' if planner.model.lora else 'model'}"
    checkpoints = f"{disk.checkpoints:,} checkpoint{'s' * (disk.checkpoints != 1)} of {_size(disk.checkpoint)}"
    if disk.checkpoints > _MANY_CHECKPOINTS and not settings.training.save_total_limit:
        checkpoints += " (--save_total_limit keeps fewer)"
    pinned = f", with {_size(run.offloaded)} of offloaded moments a rank" * bool(run.offloaded)
    return [
        "The run on layout 1:",
        f"  Steps        {about}{run.steps:,}",
        f"  Time         {_duration(run.seconds)}, {rates.source}",
        f"  Disk         {_size(disk.total)}: {final}, and {checkpoints}",
        f"  Host memory  {_size(run.node_memory)} a node{pinned}",
        *_sampling(planner, estimate),
        *_teacher(estimate, run),
    ]


def _sampling(planner: Planner, estimate: LayoutEstimate) -> list[str]:
    sampling, lines = estimate.sampling, []
    if sampling.cache:
        gathered = f", and {_size(sampling.gathered)} of gathered weights" * bool(sampling.gathered)
        lines.append(
            f"  Sampling     {_size(sampling.cache)} of keys and values a rank for {estimate.sampled_rows:,} replies "
            f"at once, {_size(sampling.at_work)} for the prompts' pass and the logits{gathered}"
        )
    frozen = {"the reference": estimate.reference, "reward models": planner.frozen.reward_bytes}
    if held := [f"{_size(size)} for {name}" for name, size in frozen.items() if size]:
        lines.append(f"  Frozen       {' and '.join(held)}, among a rank's weights")
    return lines


def _teacher(estimate: LayoutEstimate, run: WholeRun) -> list[str]:
    if not (teacher := estimate.teacher):
        return []
    when = f"until its scores are stored, in about {_size(run.teacher_scores)} under cache_dir"
    return [
        f"  Teacher      {_size(teacher.weights)} of weights a rank, held {when if teacher.top_k else 'throughout'}"
    ]


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"about {seconds / 3600:,.1f} hours" if seconds >= 3600 else f"about {seconds / 60:.0f} minutes"


def _launch(planner: Planner, estimate: LayoutEstimate, argv: Sequence[str]) -> list[str]:
    nodes, ranks = planner.cluster.nodes, planner.cluster.ranks // planner.cluster.nodes
    words = ["paddle-post", planner.settings.task, *without_secret(argv), *flags(estimate.changes)]
    if planner.cluster.ranks > 1:
        on_gpus = ["--gpus", ",".join(map(str, range(ranks)))]
        devices = on_gpus if planner.device == "gpu" else ["--nproc_per_node", str(ranks)]
        meeting = ["--nnodes", str(nodes), "--master", "HOST:8090"] * (nodes > 1)
        words = ["python", "-m", "paddle.distributed.launch", *meeting, *devices, *words]
    where = f" on each of the {nodes} nodes, with the first one's address for HOST" * (nodes > 1)
    return [f"Launch it{where}:", f"  {shlex.join(words)}"]


def _idle(estimate: LayoutEstimate) -> str:
    layout = estimate.layout
    return f"{estimate.idle_replicas * layout.ranks // layout.replicas} of the {layout.ranks} ranks"


def _idle_ranks(planner: Planner, estimates: Sequence[LayoutEstimate]) -> list[str]:
    idle = {number: estimate for number, estimate in enumerate(estimates, 1) if estimate.idle_replicas}
    if not idle:
        return []
    where = "; ".join(f"{_idle(estimate)} in layout {number}" for number, estimate in idle.items())
    replicas = max(estimate.layout.replicas for estimate in idle.values())
    return [f"Warning: some ranks would have no example in any step: {where}. {_more_examples(planner, replicas)}"]


def _more_examples(planner: Planner, replicas: int) -> str:
    remedy = f"a global_batch_size of at least {replicas}" if len(planner.data) >= replicas else "more data"
    return f"Use {remedy}, or fewer ranks."


def _may_train_head(planner: Planner) -> bool:
    lora, head = planner.model.lora, EMBEDDING if planner.spec.tied else HEAD
    is_new = not planner.settings.model.lora_path
    return bool(lora and is_new and head not in lora.trained and may_unfreeze_head(planner.settings))


def _notes(planner: Planner) -> list[str]:
    training = planner.settings.training
    rates = planner.cluster.rates(planner.device, planner.precision)
    is_fp32, on_gpu = planner.precision == "fp32", planner.device == "gpu"
    settings, samples = planner.settings, planner.settings.task_row.samples_replies
    notes = {
        "These are estimates. Memory and traffic were checked on CPU ranks, and never on a GPU.": True,
        f"Time assumes {rates.within_node / 1e9:g} GB/s within a node of {planner.cluster.ranks_per_node} and "
        f"{rates.between_nodes / 1e9:g} GB/s between nodes. It leaves out loading, evaluations and saves.": True,
        "Without global_batch_size, a step grows with the data and sharding ranks. Relative time is for each token.": (
            not training.global_batch_size
        ),
        "Before another parallel degree, try --bf16 true: in fp32 a GPU has no flash attention.": on_gpu and is_fp32,
        "This CPU has no fast matmul in that 16-bit type, so a run would use fp32, as the plan does.": (
            is_fp32 and (training.bf16 or training.fp16)
        ),
        "Tokens are taken to choose evenly among expert ranks. One that gets more also holds more activations.": (
            planner.spec.experts and planner.cluster.ranks > 1
        ),
        "The reference model is not counted. It is scored and freed first, and matters only if it is the larger.": bool(
            settings.reference_name and not samples
        ),
        "Every reply is taken to run to max_completion_length and to be trained on, so most runs take less.": samples,
        f"Sampling is taken to read {rates.speeds.memory / 1e9:,.0f} GB/s. The time of rewards is left out.": (
            settings.decodes_in_steps
        ),
        "The head is taken to be frozen. If the model never saw its end token, SFT trains the head too, which only "
        "the weights can show. To count it, add --lora_modules_to_save lm_head.": _may_train_head(planner),
        "The memory and the time of rollout_func are left out.": bool(settings.rollout_func),
    }
    return [note for note, applies in notes.items() if applies]


def advice(planner: Planner) -> str:
    """Suggests what to change in a job that no layout fits."""
    settings = planner.settings
    lora = "" if settings.model.lora else ", --lora true"
    lora += ", --teacher_quantize_algo nf4" * bool((teacher := planner.frozen.teacher) and not teacher.quantization)
    shorter = ", a lower max_completion_length" * settings.task_row.samples_replies
    others = f"more ranks{lora}{shorter}, or a max_seq_len below {settings.data.max_seq_len}"
    if not (remedy := planner.remedy()):
        lacks_flash = planner.device == "gpu" and planner.precision == "fp32"
        return f"Try {'--bf16 true, which allows flash attention, and then ' * lacks_flash}{others}."
    return (
        f"With coarser numbers it takes {remedy.memory.total / GIB:.1f} GiB a rank: "
        f"{' '.join(flags(remedy.changes))}. Or try {others}."
    )
