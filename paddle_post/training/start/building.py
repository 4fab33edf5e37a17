"""Builds this rank's part of a model from a job's settings."""

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.common.log import logger
from paddle_post.models.config import DecoderConfig
from paddle_post.models.dropout import Dropout
from paddle_post.models.families.multimodal import text_config
from paddle_post.ops import devices
from paddle_post.packing.forest import SQUARE_TOKENS
from paddle_post.parallel.engine import Engine
from paddle_post.training.start.initial_model import InitialModel
from paddle_post.training.start.job import Job
from paddle_post.weights.loading.build import decoder_config

_NOISE_KEYS = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


def build_engine(job: Job, model: InitialModel, frozen: bool = False) -> Engine:
    """Build the job's policy or its separate reference. `load_weights` then fills it."""
    if model is job.model and not frozen:
        _announce(job)
    return Engine(config_for(job, model, frozen), job.layout, job.ranks)


def config_for(job: Job, model: InitialModel, frozen: bool) -> DecoderConfig:
    settings, options = job.settings, job.settings.model
    dropout = None
    if model.lora and model.lora.dropout:
        widest = max(linear.inputs for linear in model.spec.linears())
        dropout = Dropout(model.lora.dropout, settings.training.seed, widest)
    return decoder_config(
        model,
        max_positions=settings.data.max_seq_len,
        tiled_attention=options.use_flash_attention,
        compact_mask=options.use_attn_mask_start_row_indices or options.use_flash_attention,
        recompute=options.recompute_granularity if settings.training.recompute else None,
        precision=job.precision,
        head_precision=head_precision(job),
        temperature=job.objective.temperature,
        frozen=frozen,
        untrained=model.spec.untrained(settings.training.freeze_router),
        dropout=dropout,
    )


def head_precision(job: Job) -> ops.Precision:
    return ops.FLOAT32 if job.settings.model.fp32_embeddings_and_head else job.precision


def _announce(job: Job) -> None:
    """Log what is about to run, and the settings that have no effect there."""
    options, training, on_gpu = job.settings.model, job.settings.training, devices.uses_gpu_forms()
    where = f"{machine.thread_count()} CPU threads a rank" if job.device == "cpu" else "GPU"
    form = job.precision.name + (f", with projections in {held.algorithm}" if (held := job.model.quantization) else "")
    logger.info("Loading %s in %s: %s, %s.", options.model_name_or_path, form, job.layout, where)
    if not on_gpu and not options.use_flash_attention:
        logger.warning(
            "Attention builds a square matrix for each pack of up to %d tokens. Set use_flash_attention and "
            "use_attn_mask_start_row_indices for the same numbers in less time and memory.",
            SQUARE_TOKENS,
        )
    if options.use_flash_attention and not options.use_attn_mask_start_row_indices:
        logger.warning("use_attn_mask_start_row_indices false has no effect: the tiled kernel always reads start rows.")
    for key in filter(text_config(job.model.raw_config).get, _NOISE_KEYS):
        logger.info("The model's %s is turned off, so that shared tokens give exact results.", key)
    # With device cpu, a hint has already said so.
    if training.offload_optim and not on_gpu and training.device != "cpu":
        logger.warning("offload_optim has no effect: on a CPU the optimizer is in host memory already.")
