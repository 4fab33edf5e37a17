"""Notes on settings that were given but change nothing."""

from collections.abc import Iterator, Mapping

from paddle_post.arguments.distillation_checks import idle_distillation_keys
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.objective_checks import idle_objective_keys
from paddle_post.arguments.online_checks import idle_online_keys
from paddle_post.arguments.settings import Settings
from paddle_post.arguments.tool_checks import idle_tool_keys
from paddle_post.common.log import logger
from paddle_post.common.ranks import launched_ranks

_CHECKPOINT_KEYS = "save_strategy save_steps save_total_limit save_minutes keep_checkpoint_steps"
_OPTIMIZER_KEYS = """
    num_train_epochs max_steps learning_rate lr_scheduler_type min_lr warmup_steps warmup_ratio weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm recompute recompute_granularity logging_steps eval_steps
    layerwise_lr_decay_bound"""
_BEST_KEYS = """
    load_best_model_at_end metric_for_best_model greater_is_better early_stopping_patience early_stopping_threshold"""
_REWARD_KEYS = "reward_funcs reward_weights reward_kwargs reward_pattern reward_length"
_LORA_KEYS = """
    lora_rank lora_alpha lora_target_modules rslora lora_modules_to_save lora_dropout rslora_plus lora_plus_scale"""


def report_hints(settings: Settings) -> None:
    """Logs the settings that differ from their defaults but have no effect, given the other settings."""
    values = settings.as_dict()
    reasons: dict[str, str] = {}
    for names, reason in _idle_keys(settings):
        for name in names.split():
            if name in values and values[name] != KEYS[settings.task][name].default:
                reasons.setdefault(name, reason)
    report_no_effect(reasons)


def report_no_effect(reasons: Mapping[str, str]) -> None:
    """Logs one line for each reason, with its keys."""
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        logger.warning("%s %s no effect: %s.", ", ".join(names), "has" if len(names) == 1 else "have", reason)


def _idle_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    """Keys that this run does not read, and why. A key is reported with the first reason that it has."""
    data, training = settings.data, settings.training
    if not training.do_train:
        yield f"{_OPTIMIZER_KEYS} {_CHECKPOINT_KEYS} {_BEST_KEYS} logging_first_step", "do_train is false"
    if data.autotuner_benchmark:
        yield "num_train_epochs max_steps", "autotuner_benchmark fixes the number of steps"
        yield "report_to logging_dir run_name", "autotuner_benchmark writes nothing"
    if settings.timing_only:
        yield f"{_CHECKPOINT_KEYS} load_best_model_at_end", "a benchmark saves no model"
    if not settings.uploads:
        why = "the run saves no model" if training.push_to_hub else "push_to_hub is false"
        yield "push_to_hub hub_model_id hub_private_repo", why
    if training.global_batch_size is not None:
        yield "per_device_train_batch_size gradient_accumulation_steps buffer_size", "global_batch_size sets the step"
        yield "zero_padding", "global_batch_size sets the step"
    if not data.zero_padding:
        yield "buffer_size", "zero_padding is false, so steps count examples"
    if data.mix_strategy != "random":
        yield "num_samples_each_epoch", "mix_strategy is not random"
    if not training.bf16 and not training.fp16:
        yield "fp32_embeddings_and_head emulate_precision scale_loss", "the run is all fp32"
    if not training.fp16:
        yield "scale_loss", "only fp16 scales the loss"
    if training.device == "cpu":
        yield "offload_optim", "on a CPU the optimizer is in host memory already"
    if not settings.model.lora:
        yield _LORA_KEYS, "LoRA is off"
    else:
        yield "freeze_router", "LoRA leaves the routers frozen anyway"
    yield from idle_objective_keys(settings)
    yield from idle_online_keys(settings)
    yield from idle_distillation_keys(settings)
    yield from idle_tool_keys(settings)
    yield from _idle_reply_keys(settings)
    if training.max_steps > 0:
        yield "num_train_epochs", "max_steps sets the length of the run"
    if not (settings.steps_use_seed or data.autotuner_benchmark or settings.task_row.reward_head):
        yield "seed", "shuffle is false"
    if not training.recompute:
        yield "recompute_granularity", "recompute is false"
    if data.long_samples != "truncate" and not settings.task_row.samples_replies:
        yield "max_prompt_len", "prompts are cut only when long_samples is truncate"
    if settings.task_row.samples_replies:
        yield "max_conversation_len", "max_prompt_len and max_completion_length are the limits"
    if not settings.evaluates:
        yield "dev_dataset_path dev_datasets dev_dataset_split eval_steps", "evaluation is off; do_eval turns it on"
    if not data.dev_fraction:
        yield "dev_group_by", "dev_fraction is unset"
    if data.dev_fraction and not data.dev_datasets:
        yield "dev_dataset_split", "dev_fraction makes the dev set"
    if settings.evaluation_strategy != "steps":
        yield "eval_steps", "evaluation_strategy is not steps"
    if settings.evaluation_strategy == "no":
        yield _BEST_KEYS, "nothing is evaluated during training; evaluation_strategy turns that on"
    if not settings.tracks_best:
        yield "greater_is_better", "metric_for_best_model is unset"
    if not training.early_stopping_patience:
        yield "early_stopping_threshold", "early_stopping_patience is unset"
    if training.report_to in (None, ["none"]):
        yield "logging_dir", "report_to names no tracker"
    if not {"wandb", "all"} & set(training.report_to or ()):
        yield "run_name", "only wandb names its runs"
        yield "wandb_log_replies", "report_to does not name wandb"
    if training.lr_scheduler_type == "constant":
        yield "warmup_steps warmup_ratio", "the constant schedule has no warm-up; constant_with_warmup does"
    if training.lr_scheduler_type in ("constant", "constant_with_warmup"):
        yield "min_lr", "a constant schedule does not decay"
    if training.warmup_steps > 0:
        yield "warmup_ratio", "warmup_steps sets the warm-up"
    if training.save_strategy == "no":
        yield "save_steps save_total_limit save_minutes keep_checkpoint_steps", "save_strategy is no"
    if training.save_strategy == "epoch":
        yield "save_steps", "save_strategy is epoch"
    spare_ranks = launched_ranks() > training.tensor_parallel_degree * training.pipeline_parallel_degree
    is_alone = training.sharding_parallel_degree == 1 and training.context_parallel_degree == 1
    if is_alone or (training.sharding_parallel_degree == -1 and not spare_ranks):
        yield "sharding", "there is only one rank to shard across"
    if training.sharding != "stage2":
        yield "whole_gradient_layers", "sharding is not stage2"
    elif settings.model.lora:
        yield "whole_gradient_layers", "the gradients of LoRA's adapters are whole anyway"
    if training.tensor_parallel_degree == 1:
        yield "sequence_parallel", "tensor_parallel_degree is 1"
    if not training.unified_checkpoint:
        yield "unified_checkpoint_config", "unified_checkpoint is false"


def _idle_reply_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    task = settings.task_row
    of_rewards = "" if task.trains_on_rewards else _REWARD_KEYS
    count = settings.training.eval_replies
    keys = f"{'eval_replies' * bool(count)} eval_reply_length {of_rewards}"
    if not task.samples_replies:
        keys += " prompt_turns"
    if task.reward_head:
        yield keys, "a reward model generates no replies"
    if task.examples in ("ranked", "labelled"):
        yield "prompt_turns", "dev replies are asked for where the row's replies begin"
    if not settings.evaluates:
        yield keys, "evaluation is off; do_eval turns it on"
    if count == 0:
        yield keys, "eval_replies is 0"
    if not getattr(settings.training, "reward_funcs", None):
        yield of_rewards, "reward_funcs is not set"
    if not task.trains_on_rewards:
        yield "pass_reward pass_threshold", "only the tasks that train on rewards report pass@k"
