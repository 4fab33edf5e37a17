"""Every key of TRL 1.20, open-r1 and the alignment handbook, with the older names that their recipes still have."""

from typing import Any

from paddle_post.arguments.foreign_config import Program, foreign_key

TRL_TASKS = ("sft", "dpo", "kto", "rm", "grpo", "distill")

# Keys that any config may have. They do not show whom a config was written for.
SHARED = frozenset(
    """model_name_or_path model_revision tokenizer_name_or_path chat_template chat_template_kwargs system_prompt
    eos_token lora_alpha lora_dropout lora_target_modules lora_modules_to_save max_length packing output_dir
    overwrite_output_dir per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
    num_train_epochs max_steps learning_rate lr_scheduler_type warmup_steps warmup_ratio weight_decay adam_beta1
    adam_beta2 adam_epsilon max_grad_norm router_aux_loss_coef optim bf16 fp16 bf16_full_eval fp16_full_eval no_cuda
    seed full_determinism do_train do_eval do_predict evaluation_strategy eval_steps eval_on_start
    eval_accumulation_steps prediction_loss_only logging_strategy logging_steps logging_first_step logging_dir
    log_on_each_node disable_tqdm report_to run_name skip_memory_metrics save_strategy save_steps save_total_limit
    save_on_each_node load_best_model_at_end metric_for_best_model greater_is_better resume_from_checkpoint
    ignore_data_skip push_to_hub hub_token hub_private_repo hub_model_id hub_strategy dataloader_drop_last
    dataloader_num_workers remove_unused_columns label_names ddp_find_unused_parameters local_rank past_index
    beta loss_type loss_weights label_smoothing ld_alpha discopop_tau reference_free desirable_weight
    undesirable_weight center_rewards_coefficient reward_funcs reward_weights num_generations num_generations_eval
    max_completion_length temperature top_p top_k min_p repetition_penalty num_iterations epsilon epsilon_high delta
    importance_sampling_level scale_rewards mask_truncated_completions use_bias_correction_kl log_completions
    max_tool_calling_iterations vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min teacher_model_name_or_path""".split()  # noqa: SIM905
)

# Their names for settings that mean the same here.
SPELLINGS = {
    "use_peft": "lora",
    "lora_r": "lora_rank",
    "use_rslora": "rslora",
    "gradient_checkpointing": "recompute",
    "activation_checkpointing": "recompute",
    "cast_lm_head_to_fp32": "fp32_embeddings_and_head",
    "eval_strategy": "evaluation_strategy",
    "dataset_config": "dataset_subset",
    "dataset_config_name": "dataset_subset",
    "dataset_train_split": "dataset_split",
    "dataset_test_split": "dev_dataset_split",
    "dataset_prompt_column": "field_human",
    "max_prompt_length": "max_prompt_len",
    "rpo_alpha": "sft_loss_ratio",
    "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
}
OLDER_NAMES = {"torch_dtype": "dtype", "max_seq_length": "max_length", "nproc_per_node": "num_processes"}

# open-r1's settings of its rewards: the reward, and the argument that the key sets.
REWARD_ARGUMENTS = {
    **{
        f"cosine_{name}": ("cosine", name)
        for name in ("min_value_wrong", "max_value_wrong", "min_value_correct", "max_value_correct", "max_len")
    },
    "repetition_n_grams": ("repetition_penalty", "ngram_size"),
    "repetition_max_penalty": ("repetition_penalty", "max_penalty"),
    "max_completion_len": ("soft_overlong_punishment", "max_completion_len"),
    "soft_punish_cache": ("soft_overlong_punishment", "soft_punish_cache"),
    "code_language": ("code_format", "language"),
}

_TABLE = dict[str, Any]
# Each key that becomes settings of ours, with what it takes and the setting that serves its purpose here.
_TRANSLATED: dict[str, tuple[Any, ...]] = {
    "dtype": ("bf16", "auto", "bfloat16", "float16", "float32"),
    "model_init_kwargs": ("", _TABLE),
    "teacher_model_init_kwargs": ("", _TABLE),
    "teacher_model_revision": ("teacher_model_name_or_path", str),
    "chat_template_path": ("chat_template", str),
    "use_cpu": ("device", bool),
    "lora_target_parameters": ("lora_target_modules", list[str]),
    "disable_dropout": ("lora_dropout", bool),
    "load_in_4bit": ("weight_quantize_algo", bool),
    "load_in_8bit": ("weight_quantize_algo", bool),
    "bnb_4bit_quant_type": ("weight_quantize_algo", "nf4", "fp4"),
    "lr_scheduler_kwargs": ("min_lr", _TABLE),
    "train_sampling_strategy": ("shuffle", "random", "sequential"),
    "shuffle_dataset": ("shuffle", bool),
    "num_processes": ("", int),
    "accelerate_config": ("sharding", str),
    "deepspeed": ("sharding", str, _TABLE),
    "fsdp": ("sharding", bool, str, list[str]),
    "generation_batch_size": ("global_batch_size", int),
    "steps_per_generation": ("global_batch_size", int),
    "max_length": ("max_seq_len", int),
    "assistant_only_loss": ("train_on_inputs", bool),
    "completion_only_loss": ("train_on_inputs", bool),
    "sync_ref_model": ("ref_model_update_steps", bool),
    "ref_model_mixup_alpha": ("ref_model_update_steps", float),
    "ref_model_sync_steps": ("ref_model_update_steps", int),
    "reward_model_name_or_path": ("reward_funcs", str),
    **dict.fromkeys(REWARD_ARGUMENTS, ("reward_kwargs", int, float, str)),
    "dataset_name": ("train_dataset_path", str),
    "dataset_text_field": ("field_text", str),
    "datasets": ("train_datasets", list[_TABLE]),
    "test_split_size": ("dev_fraction", float),
    "dataset_mixture": ("train_datasets", _TABLE),
    "dataset_mixer": ("train_datasets", _TABLE),
    "dataset_splits": ("dataset_split", list[str]),
    "dataset_configs": ("dataset_subset", list[str]),
    "env": ("", _TABLE),
    **dict.fromkeys(("wandb_project", "wandb_entity", "wandb_run_group"), ("", str)),
}

_HINTS_BY_REASON = {
    "the trainer chooses the kernels and memory layout": """
        attn_implementation use_flash_attention_2 use_liger_kernel use_liger use_liger_loss liger_kernel_config tf32
        torch_compile torch_compile_backend torch_compile_mode use_cache torch_empty_cache_steps activation_offloading
        gradient_checkpointing_kwargs activation_checkpointing_kwargs bf16_full_eval fp16_full_eval
        auto_find_batch_size use_logits_to_keep half_precision_backend""",
    "examples are always packed, without padding": """
        padding_free pad_to_multiple_of pad_token eval_packing group_by_length length_column_name""",
    "the data is prepared once, before training": """
        dataset_num_proc preprocessing_num_workers dataset_streaming streaming dataset_kwargs dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        no_remove_unused_columns""",
    "seed also sets the order of the examples": "data_seed",
    "the model that trains also samples": """
        use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
        vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
        vllm_max_model_len vllm_tensor_parallel_size vllm_device vllm_dtype vllm_enable_prefix_caching
        ds3_gather_for_generation cache_implementation use_transformers_paged use_transformers_continuous_batching
        transformers_continuous_batching_config""",
    "the trainer chooses how ranks work together": """
        ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout ignore_bias_buffers
        fsdp_config accelerator_config""",
    "the loss is always averaged over the whole step": "average_tokens_across_devices",
    "the reference always scores the data ahead of the steps": "precompute_ref_log_probs precompute_ref_batch_size",
    "evaluation runs a pack at a time": "eval_do_concat_batches eval_use_gather_object batch_eval_metrics",
    "the same metrics always go to metrics.jsonl and to report_to": """
        log_level log_level_replica logging_nan_inf_filter include_num_input_tokens_seen include_for_metrics debug
        include_tokens_per_second project trackio_space_id trackio_bucket_id trackio_static_space_id""",
    "metrics are logged every logging_steps steps": "logging_strategy",
    "log_completions writes every reply to rollouts.jsonl": """
        num_completions_to_print log_unique_prompts wandb_log_unique_prompts log_multimodal""",
    "a checkpoint always holds all that a resume needs, and a signal always saves one": """
        save_only_model save_safetensors enable_jit_checkpoint restore_callback_states_from_checkpoint""",
    "push_to_hub uploads the final model, and no checkpoint": "hub_strategy hub_always_push overwrite_hub_revision",
    "no code of a model's is ever run": "trust_remote_code",
    "the command says what kind of model is adapted": "lora_task_type",
    "4-bit weights are stored in one way, with float32 scales": "use_bnb_nested_quant bnb_4bit_quant_storage",
    "it belongs to a feature that is off": """
        f_alpha_divergence_coef sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
        vespo_lambda_neg entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target code_eval_test_batch_size
        code_eval_scoring_mode parallel_code_exec_per_proc code_provider ioi_provider e2b_router_url
        morph_router_url""",
}
NO_EFFECT = {key: reason for reason, keys in _HINTS_BY_REASON.items() for key in keys.split()}

_SWITCHES = "use_dora use_weighting use_adaptive_entropy push_to_hub_revision auto_insert_empty_system_msg"
_UNSET = """
    parallelism_config optim_args optim_target_modules generation_kwargs vllm_structured_outputs_regex
    vllm_guided_decoding_regex off_policy_mask_threshold log_completions_hub_repo benchmarks callbacks"""
# Features we lack, with the values that leave each one off. Any other value is refused.
OFF_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), (False,)),
    **dict.fromkeys(_UNSET.split(), (None,)),
    **dict.fromkeys(("label_smoothing_factor", "neftune_noise_alpha", "entropy_coef", "eval_delay"), (0.0,)),
    **dict.fromkeys(("hub_revision", "hub_model_revision"), ("main",)),
    "loss_type": ("nll", "chunked_nll"),  # of SFT; the other tasks have a setting of this name
    "truncation_mode": ("keep_start",),
    "packing_strategy": ("bfd", "ffd"),
    "f_divergence_type": ("reverse_kl",),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "top_entropy_quantile": (1.0,),
}

# The setting that serves the same purpose here.
REPLACEMENTS = {
    **SPELLINGS,
    **{name: ours for name, (ours, *_) in _TRANSLATED.items() if ours},
    "parallelism_config": "tensor_parallel_degree and context_parallel_degree",
    "benchmarks": "`paddle-post evaluate`",
}

TRL = Program(
    "TRL",
    {name: foreign_key(name, *takes) for name, (_, *takes) in _TRANSLATED.items()},
    {"output_dir": "trainer_output", "logging_steps": 10, "recompute": True},
)
TRL_KEYS = dict.fromkeys([*SPELLINGS, *OLDER_NAMES, *_TRANSLATED, *NO_EFFECT, *OFF_VALUES])
