"""The checks and setup of a GPU job, before it writes a file or loads a weight. They do nothing on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import paddle

from paddle_post.arguments.distillation_options import DistillationOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.inference.kernel_checks import check_divergence, check_kernels
from paddle_post.ops import Precision, devices, gpu
from paddle_post.ops.gpu import hardware
from paddle_post.training.start.building import config_for
from paddle_post.training.start.host_memory import PINNED_FLAG, check_offload, offloaded_bytes
from paddle_post.training.start.job import Job

_UNLIMITED_PINNING = "FLAGS_use_auto_growth_pinned_allocator"


def kernels(job: Job) -> AbstractContextManager[None]:
    """Selects deterministic kernels if they are asked for. Hold the context for the whole job, checks included."""
    is_needed = job.settings.training.deterministic and devices.uses_gpu_forms()
    return gpu.determinism.switched_on() if is_needed else nullcontext()


def check(job: Job, trains: bool) -> None:
    if not devices.uses_gpu_forms():
        return
    job.ranks.each(partial(_check_precision, job.precision))
    if trains and job.settings.training.offload_optim:
        job.ranks.each(partial(_check_host_memory, job))
    samples = job.settings.task_row.samples_replies or bool(job.dev and job.settings.training.eval_replies != 0)
    check_kernels(config_for(job, job.model, frozen=not trains), job.layout, job.ranks, samples)
    for model in filter(None, (job.reference_model, job.teacher_model)):
        check_kernels(config_for(job, model, frozen=True), job.layout, job.ranks, samples=False)
    if isinstance(options := job.settings.training, DistillationOptions):
        config = config_for(job, job.model, frozen=not trains)
        check_divergence(config, job.layout, job.ranks, options.distill_beta, is_stored=bool(options.teacher_top_k))
    _warn_of_slow_path(job.precision.is_mixed, job.settings.model.use_flash_attention)


def _check_precision(precision: Precision) -> None:
    if not hardware.supports(precision):
        raise InputError(f"bf16 needs compute capability 8.0, which the {hardware.name()} lacks. Use fp16.")


def _check_host_memory(job: Job) -> None:
    """Checks now, because the moments are not allocated until the first update, after the reference's pass."""
    flags = paddle.get_flags([PINNED_FLAG, _UNLIMITED_PINNING])
    share = 1.0 if flags[_UNLIMITED_PINNING] else flags[PINNED_FLAG]
    offloaded = offloaded_bytes(job.model.spec, job.model.lora, job.layout, job.settings.training.moment_bytes)
    check_offload(offloaded, job.layout, share)


def _warn_of_slow_path(is_mixed: bool, is_tiled: bool) -> None:
    """Only warns, since changing the precision would change what is learnt."""
    losses, keys = [], []
    if not is_mixed:
        losses.append("its matmuls run in float32, off the 16-bit tensor cores and on activations of twice the size")
        keys.append("bf16: true" if hardware.supports(Precision("bfloat16")) else "fp16: true")
    if not is_tiled and hardware.capability() >= (8, 0):
        losses.append("attention runs on Paddle's plain ops, and not on a tiled kernel")
        keys.append("use_flash_attention: true")
    if keys:
        logger.warning("This job takes a slow path on the GPU: %s. Set %s.", "; ".join(losses), " and ".join(keys))
