"""Whether a config is for PaddleFormers or ERNIEKit, for which, and for what task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle_post.arguments.command_line import COMMAND_LINE
from paddle_post.arguments.config_files import Entry, Layer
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
    pipeline_model_parallel_size"""


@dataclass(frozen=True)
class Program:
    name: str
    defaults: dict[str, Any]  # of our keys, where they differ from ours


_SHARED = {"learning_rate": 5e-5, "use_flash_attention": True, "use_attn_mask_start_row_indices": True}
PADDLEFORMERS = Program(
    "PaddleFormers", _SHARED | {"zero_padding": False, "per_device_train_batch_size": 8, "sharding": "stage1"}
)
ERNIEKIT = Program("ERNIEKit", _SHARED | {"normalize_logps": True})


def program_of(layers: Sequence[Layer]) -> Program | None:
    """The files decide, so that no flag brings another program's defaults. Where there are none, the flags do."""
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
    """The `stage` that wins, with a task for its value."""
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
    """Their commands take a config without a stage for SFT."""
    if stage := stage_of(layers):
        return str(stage.value)
    return "sft" if any(entry.key == "fine_tuning" for layer in layers for entry in layer) else None
