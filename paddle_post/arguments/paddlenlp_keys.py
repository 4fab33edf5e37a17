"""The keys of PaddleNLP's configs that are not fields here: other spellings, hints, and features we lack."""

from collections.abc import Mapping
from typing import Any

from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.values import CONVERTERS, is_null, shown

_COMMON_ALIASES = {
    "flash_mask": "use_attn_mask_start_row_indices",
    "greedy_zero_padding": "greedy_intokens",
    "packing": "zero_padding",
    "max_length": "max_seq_len",
    "src_length": "max_prompt_len",
    "eval_dataset_path": "dev_dataset_path",
    "tensor_model_parallel_size": "tensor_parallel_degree",
    "pipeline_model_parallel_size": "pipeline_parallel_degree",
    "virtual_pipeline_model_parallel_size": "virtual_pp_degree",
    "sharding_parallel_size": "sharding_parallel_degree",
    "sharding_degree": "sharding_parallel_degree",
    "eval_datasets": "dev_datasets",
    "full_determinism": "deterministic",
    "deterministic_mode": "deterministic",
}
# Each task's other spellings, with ours.
ALIASES = {task: dict(_COMMON_ALIASES) for task in KEYS}
ALIASES["dpo"] |= {name: f"dpo_{name}" for name in ("beta", "loss_type", "label_smoothing", "loss_weights")}
ALIASES["online_dpo"] = ALIASES["dpo"] | {"max_new_tokens": "max_completion_length"}
ALIASES["grpo"] |= {"beta": "grpo_beta", "loss_type": "grpo_loss_type", "epsilon_low": "epsilon"}
ALIASES["distill"] |= {"beta": "distill_beta"}
ALIASES["kto"] |= {"beta": "kto_beta", "loss_type": "kto_loss_type"}
ALIASES["rm"] |= {"loss_type": "rm_loss_type"}

_HINTS_BY_REASON = {
    "evaluation runs a pack at a time": "per_device_eval_batch_size eval_accumulation_steps prediction_loss_only",
    "the data is prepared once, before training": """
        lazy lazy_data_processing dataloader_num_workers distributed_dataloader remove_unused_columns label_names
        pad_token_id""",
    "mixed precision always lowers the matmuls and keeps weights and gradients in fp32": """
        fp16_opt_level amp_master_grad amp_custom_black_list amp_custom_white_list""",
    "the trainer chooses the kernels and memory layout": """
        use_fused_rms_norm use_fused_rope use_fused_linear use_fused_dropout_add use_fused_linear_cross_entropy
        use_fast_layer_norm fuse_attention_qkv fuse_attention_ffn flatten_param_grads release_grads to_static
        use_quick_lora""",
    "recompute_granularity alone says what is recomputed": """
        refined_recompute no_recompute_layers pp_recompute_interval recompute_use_reentrant""",
    "the trainer chooses how ranks work together": """
        data_parallel_config tensor_parallel_config pipeline_parallel_config sharding_parallel_config
        sequence_parallel_config hybrid_parallel_topo_order sharding_comm_buffer_size_MB tensor_parallel_output
        sharding_parallel_mesh_dimension fuse_sequence_parallel_allreduce split_inputs_sequence_dim local_rank
        ddp_find_unused_parameters log_on_each_node save_on_each_node ordered_save_group_size force_reshard_pp
        output_signal_dir expert_max_capacity expert_min_capacity""",
    "the same metrics always go to metrics.jsonl and to report_to": """
        metrics_output_path skip_memory_metrics skip_profile_timer count_trained_tokens""",
    "Weights & Biases reads WANDB_API_KEY and HTTPS_PROXY from the environment": "wandb_api_key wandb_http_proxy",
    "there is no polynomial schedule; min_lr ends the others": "lr_end power",
    "scores are not normalised during training": "normalizer_type normalizer_momentum",
    "checkpoints are read from local folders": "pdc_download_timeout",
}

# Keys that cannot change what is learnt: accepted at any value, and reported with the reason.
NO_EFFECT = {key: reason for reason, keys in _HINTS_BY_REASON.items() for key in keys.split()}

_SWITCHES = """
    pissa normalize_score_during_training ignore_eos_token do_predict
    do_export eval_with_do_generation bf16_full_eval fp16_full_eval no_cuda dataloader_drop_last
    ignore_data_skip ignore_save_lr_and_optim use_async_save save_sharded_model load_sharded_model
    save_sharding_stage1_model_include_freeze_params offload_recompute_inputs use_expert_parallel
    enable_auto_parallel auto_parallel_resume_form_hybrid_parallel pdc_download_ckpt"""
_DEGREES = "sep_parallel_degree expert_tensor_parallel_degree"
_UNSET = "minimum_eval_times skip_data_intervals"

# Features we lack, with the values that leave each one off. Any other value is refused.
OFF_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), (False,)),
    **dict.fromkeys(_DEGREES.split(), (1, -1)),
    **dict.fromkeys(_UNSET.split(), (None,)),
    "offset_alpha": (0.0,),
    "max_evaluate_steps": (-1,),
    "past_index": (-1,),
    "num_cycles": (0.5,),
    "logging_strategy": ("steps",),
    "hub_strategy": ("end",),
    "ckpt_quant_stage": ("O0",),
    "continue_training": (True,),
}

# The setting that serves the same purpose here.
REPLACEMENTS = {
    "no_cuda": "device",
    "ignore_data_skip": "ignore_load_lr_and_optim",
    "logging_strategy": "logging_steps",
    "use_expert_parallel": "expert_parallel_degree",
    "sep_parallel_degree": "context_parallel_degree",
}

# The keys above that belong to some tasks only.
_TASKS_OF = {
    "offset_alpha": ("dpo",),
    **dict.fromkeys(("normalize_score_during_training", "normalizer_type", "normalizer_momentum"), ("rm",)),
    "ignore_eos_token": ("dpo", "kto"),
}


def known_keys(task: str) -> list[str]:
    """Every key that a config of this task may hold, its fields first."""
    foreign = [key for key in (*NO_EFFECT, *OFF_VALUES) if task in _TASKS_OF.get(key, KEYS)]
    return [*KEYS[task], *ALIASES[task], *foreign]


def refusal(
    key: str,
    value: Any,
    table: Mapping[str, tuple[Any, ...]] = OFF_VALUES,
    replacements: Mapping[str, str] = REPLACEMENTS,
) -> str:
    remedy = f"Remove it, or set it to {shown(table[key][0])}."
    instead = f" Use {replacements[key]} instead." if key in replacements else ""
    return f"{key}: {shown(value)} is not supported yet. {remedy}{instead}"


def is_off(key: str, value: Any, table: Mapping[str, tuple[Any, ...]] = OFF_VALUES) -> bool:
    if is_null(value) or value == []:
        return True
    off_values = table[key]
    converter = CONVERTERS.get(type(off_values[0]))
    try:
        return converter is not None and converter(value) in off_values
    except (ValueError, OverflowError):
        return False
