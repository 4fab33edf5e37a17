"""Detects a PaddleFormers or ERNIEKit config and its task."""

from collections.abc import Sequence

from paddle_post.arguments.command_line import COMMAND_LINE
from paddle_post.arguments.config_files import Entry, Layer
from paddle_post.arguments.foreign_config import Program
from paddle_post.arguments.paddleformers.keys import TRANSLATED
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.values import shown
from paddle_post.common.errors import InputError

THEIR_TASKS = ("sft", "dpo")
MARKS = ("stage", "fine_tuning", "compute_type", "train_dataset_type", "train_dataset_prob")
_ERNIEKIT_SIGNS = """
    batch_size layerwise_lr_decay_bound dropout_warmup_steps use_sparse_head_and_loss_fn use_sp_callback
    disable_ckpt_quant fuse_rope fuse_linear"""
_PADDLEFORMERS_SIGNS = """
    attn_impl _attn_implementation template template_backend recompute_method tensor_model_parallel_size
    pipeline_model_parallel_size expert_model_parallel_size context_parallel_size"""


_SHARED = {"learning_rate": 5e-5, "use_flash_attention": True, "use_attn_mask_start_row_indices": True}
PADDLEFORMERS = Program(
    "PaddleFormers",
    TRANSLATED,
    _SHARED | {"zero_padding": False, "per_device_train_batch_size": 8, "sharding": "stage1"},
)
ERNIEKIT = Program("ERNIEKit", TRANSLATED, _SHARED | {"normalize_logps": True})


def program_of(layers: Sequence[Layer]) -> Program | None:
    """The program that the config was written for, if any.

    The files decide, so that a flag cannot bring in another program's defaults. The flags decide only if there are no
    files.
    """
    entries = [entry for layer in layers for entry in layer]
    values = {entry.key: entry.value for entry in [e for e in entries if e.source != COMMAND_LINE] or entries}
    if values.keys().isdisjoint(MARKS):
        return None
    counts_by_device = "per_device_train_batch_size" in values and "batch_size" not in values
    if counts_by_device or values.keys() & _PADDLEFORMERS_SIGNS.split():
        return PADDLEFORMERS
    is_its_model = str(values.get("model_name_or_path")).rstrip("/").endswith("-Paddle")
    return ERNIEKIT if is_its_model or values.keys() & _ERNIEKIT_SIGNS.split() else PADDLEFORMERS


def stage_of(layers: Sequence[Layer]) -> Entry | None:
    """The last `stage` entry, with its value as a task's name."""
    given = [entry for layer in layers for entry in layer if entry.key == "stage"]
    if not given:
        return None
    stage = given[-1]
    if str(stage.value).lower() not in TASKS:
        raise InputError(
            f"{stage.source}: stage: {shown(stage.value)} is not supported. Use one of {', '.join(TASKS).upper()}."
        )
    return Entry("stage", stage.value.lower(), stage.source)


def named_task(layers: Sequence[Layer]) -> str | None:
    """The task that the config names. PaddleFormers and ERNIEKit treat a config without a stage as SFT."""
    if stage := stage_of(layers):
        return str(stage.value)
    return "sft" if any(entry.key == "fine_tuning" for layer in layers for entry in layer) else None
