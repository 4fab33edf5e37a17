"""The keys of PaddleFormers (0.4 to 1.2) and ERNIEKit that neither we nor PaddleNLP have, or that mean more there."""

from typing import Any

from paddle_post.arguments.foreign_config import foreign_key

# Those that become settings of ours.
TRANSLATED = {
    key.name: key
    for key in (
        foreign_key("fine_tuning", "lora", "full"),
        foreign_key("compute_type", str),
        foreign_key("batch_size", int),
        foreign_key("attn_impl", "flashmask", "sdpa", "eager"),
        foreign_key("_attn_implementation", "flashmask", "sdpa", "eager"),
        foreign_key("use_attn_mask_startend_row_indices", bool),
        foreign_key("tensorwise_offload_optimizer", bool),
        foreign_key("save_checkpoint_format", "flex_checkpoint", "unified_checkpoint", "sharding_io"),
        foreign_key("attention_probs_dropout_prob", float),
        foreign_key("sft_benchmark", bool),
        foreign_key("dpo_benchmark", bool),
        foreign_key("template", str),
        foreign_key("template_backend", "jinja", "custom"),
        foreign_key("random_shuffle", bool),
        foreign_key("train_dataset_type", list[str]),
        foreign_key("train_dataset_prob", list[float]),
        foreign_key("eval_dataset_type", list[str]),
        foreign_key("eval_dataset_prob", list[float]),
        foreign_key("context_parallel_size", int),
        foreign_key("expert_model_parallel_size", int),
    )
}

_HINTS_BY_REASON = {
    "the trainer chooses the kernels and memory layout": """
        fuse_rope apply_rope_fusion fuse_linear fuse_rms_norm fuse_swiglu fuse_softmax_mask high_precision_rope
        fp32_residual_connection use_mem_eff_attn use_sparse_flash_attn use_flash_attn_with_mask fa_version
        use_fused_head_and_loss_fn use_sparse_head_and_loss_fn use_filtered_label_loss model_with_dpo_criterion
        loss_subbatch_sequence_length loss_subbatch_seqlen enable_linear_fused_grad_add pre_alloc_memory gc_interval
        use_cache experimental_dataflow fuse_optimizer_states use_intermediate_api""",
    "recompute_granularity alone says what is recomputed": """
        recompute_method recompute_num_layers recompute_modules use_recompute_loss_fn""",
    "the trainer chooses how ranks work together": """
        use_sp_callback pp_seg_method add_tail_layers num_empty_layers_add_in_head num_empty_layers_add_in_tail
        tensor_parallel_rank num_of_gpus nccl_comm_group_config reorder_pipeline_priority split_norm_comm
        sharding_comm_group_call_opt sharding_offload_opt_buffersize_GB cp_balance_mode cp_comm_type dp_comm_overlap
        pp_sharding_comm_overlap sd_sharding_comm_overlap sd_shardingv1_comm_overlap tp_async_allreduce
        mp_async_allreduce sp_async_reduce_scatter overlap_p2p_comm batch_p2p_comm non_batch_p2p_comm p2p_cache_shape
        partial_send_recv send_recv_overlap variable_seq_lengths dp_allreduce_avg_in_gradinent_scale
        sp_allreduce_avg_in_gradinent_scale gradient_sync_after_accumulate mp_skip_c_identity
        mp_fused_linear_param_grad_add pp_delay_scale_loss tp_delay_scale_loss pp_sync_param tp_sync_param sync_grad
        pp_sync_moment tp_sync_moment replace_with_c_embedding replace_with_parallel_cross_entropy pp_release_grads
        sd_release_grads clear_every_step_cache auto_parallel_sync_shared_params best_unbalanced_scheduler
        offload_queue use_dualpipev forward_backward_overlap_scheduler split_backward tensor_fusion
        stage1_tensor_fusion overlap stage1_overlap stage2_overlap stage1_broadcast_overlap stage1_allgather_overlap
        stage1_reduce_avg split_param disable_pipeline_warmup""",
    "the data is prepared once, before training": """
        prefetch_factor dataset_num_proc dataset_batch_size share_folder data_cache packed_idx_cache_dir
        dataset_output_dir skip_warmup warmup_only_rank0 max_estimate_samples estimation_output_file same_data""",
    "examples are always packed without padding, buffer_size at a time": """
        padding_free padding binpacking packing_interval packing_size""",
    "random_shuffle alone says whether examples are shuffled": "dataloader_shuffle",
    "each turn gets the text that the chat template gives it": "encode_one_turn",
    "every evaluation reads the whole dev set": "max_evaluate_steps eval_iters",
    "a model's format is found from its files": """
        convert_from_hf load_from_hf use_huggingface_model load_checkpoint_format load_via_cpu from_hf_hub""",
    "checkpoints are whole and unquantized, and transformers loads them as it does the final model": """
        save_to_hf save_safetensors save_hf_steps save_hf_total_limit save_hf_memory_growth_threshold save_tokenizer
        save_rng_states disable_ckpt_quant optim_shard_num replicate_saved_into_local flex_ckpt_comm_method
        copy_custom_file_list""",
    "save_strategy says when checkpoints are written, and the final model always is": """
        save_last_step enable_zero_cost_checkpoint zcc_workers_num zcc_pipeline_hooks_capacity_usage
        flash_device_save_steps""",
    "the same metrics always go to metrics.jsonl and to report_to": """
        timer profile profile_step_start profile_step_end log_global_grad_norm global_logging_interval
        enable_global_training_logs record_optimizer_stat internal_medicine_monitors
        internal_medicine_monitor_interval""",
    "the optimizer is AdamW, with fp32 moments": """
        use_lowprecision_moment muon_exclude_patterns muon_qkv_update_mode muon_ffn_split muon_extra_scale_factor
        muon_momentum muon_version muon_ns_steps muon_ns_coeff_type muon_ns_coeffs""",
    "lr_scheduler_type names the schedule": "lr_scheduler decay_function",
    "every pair has the same score difference, there too": "offset_alpha",
    "no dropout is applied": "dropout_warmup_steps",
    "the feature that it tunes is off": """
        neftune_noise_alpha zcc_ema_interval zcc_ema_loss_threshold online_merge_ema mtp_loss_scaling_factor
        multi_token_pred_lambda mtp_attention_flexible enable_mtp_magic_send use_recompute_mtp recompute_mtp_granularity
        recompute_mtp_method recompute_mtp_modules dsa_indexer_loss_coeff load_sharded_model_remap_parameter_name""",
    "only frozen weights are quantized, by weight_quantize_algo alone": """
        apply_hadamard hadamard_block_size quant_input_grad quant_weight_grad apply_online_actscale_step
        actscale_moving_rate fp8_format_type fp8_wgrad fp8_force_clear_state enable_fp8_quantize_analysis
        merge_with_qdq_base_model offload_fp8_expert_master_weight""",
    "tensor ranks split each expert, and expert_model_parallel_size divides the experts among other ranks": "moe_group",
    "tokens are routed as the model's config.json says, none is dropped, and the trainer chooses the kernels": """
        moe_gate moe_token_dispatcher_type ep_communication_type moe_multimodal_dispatch_use_allgather
        moe_subbatch_token_num moe_subbatch_token_num_before_dispatch moe_subbatch_token_num_after_dispatch
        use_unified_moe using_sonic_moe moe_deepep_num_sms moe_use_fusion_node moe_expert_fusion moe_router_fusion
        moe_grouped_gemm moe_deep_gemm moe_ep_barrier moe_dequant_input moe_shared_expert_overlap
        moe_pad_expert_input_to_capacity moe_token_drop_policy moe_router_load_balancing_type
        moe_with_send_router_loss moe_use_aux_free_update_coef fuse_gate_detach_matmul use_recompute_moe""",
    "it is for generation or serving": """
        max_new_tokens min_tokens temperature top_p frequency_penalty presence_penalty repetition_penalty stream
        stream_options enable_thinking server_tp_degree""",
    "it is for stages other than SFT and DPO on text": """
        vision_config ernie_model_config rope_3d bos_token_id eos_token_id max_position_embeddings from_scratch
        init_method output_layer_init_method embedding_init_method embedding_init_method_std split data_impl
        truncate_packing num_consecutive shuffle_consecutive data_filelist data_weights dataset_name dataset_kwargs
        dataset_text_field num_comparisons use_cls tokenizer tokenizer_name processor_use_fast video_fps
        video_min_frames video_max_frames video_target_frames video_frames_sample video_max_pixels video_min_pixels
        max_pixels min_pixels corpus_name im_prefix_length use_pic_id prompt_dir serialize_output
        one_sample_in_one_seq variable_resolution spatial_conv_size adaptive_max_imgtoken_option
        adaptive_max_imgtoken_rate drop_untrainble_sample image_token_len image_dtype render_timestamp
        sft_shift_by_one load_args_from_api balanced_image_preprocess factor vit_lr_ratio visual_ld
        vit_second_fwd_batch_size modality_interleave modality_ratio text_dataset_prob example_from_same_task_prob
        pseudo_sampling_prob trigger_data_prob drop_history_with_k add_sys_token min_shot max_shot
        sampling_wo_replacement_data_resuming use_train_part_sharding text_use_train_part_sharding""",
}
NO_EFFECT = {key: reason for reason, keys in _HINTS_BY_REASON.items() for key in keys.split()}

_SWITCHES = """
    neftune freeze_training use_mora lora_use_mixer use_global_causal_attn split_multi_turn mask_out_eos_token
    make_offline_data token_balance_loss adaptive_norm_clip multimodal train_emb_only pp_need_data from_aistudio
    from_modelscope sharded_model_from_ema reshard_save_then_exit use_fp8 train_mtp_only mtp_distillation_loss
    multi_latent_attention no_rope_freq use_moe train_moe_only moe_group_experts moe_use_hard_gate moe_use_aux_free
    moe_router_force_load_balancing using_fake_gate use_ortho_loss_callback"""
_DEGREES = "sep_parallel_size expert_tensor_model_parallel_size"
_ZEROS = """
    hidden_dropout_prob num_nextn_predict_layers mtp_num_layers multi_token_pred_depth pp_need_data_degree
    zcc_save_ema_coef router_z_loss_coef moe_z_loss_lambda moe_orthogonal_loss_lambda
    moe_router_bias_update_rate moe_expert_capacity_factor moe_dropout_prob"""
_UNSET = """
    decay_steps freeze_config new_special_tokens_path custom_register_path input_dir offline_dataset_path
    text_dataset_path resume_from_huggingface_ckpt aoa_config vision_model_name_or_path fp8 moe_gate_lr_ratio
    hybrid_parallel_expert_grad_scale num_hidden_layers num_attention_heads num_key_value_heads num_experts_per_tok
    hidden_size intermediate_size n_routed_experts use_qk_norm tie_word_embeddings softmax_scale"""

# The weights of their load-balancing losses. At these defaults they are skipped with a note.
BALANCING_DEFAULTS = {"moe_aux_loss_lambda": 1e-5, "aux_loss_alpha": 1e-4}

# Features we lack, with the values that leave each one off. Any other value is refused.
OFF_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), (False,)),
    **dict.fromkeys(_DEGREES.split(), (1, -1)),
    **dict.fromkeys(_ZEROS.split(), (0.0,)),
    **dict.fromkeys(_UNSET.split(), (None,)),
    **dict.fromkeys(("use_template", "in_tokens_batching", "gated_linear_unit"), (True,)),
    "dataset_type": ("iterable", "iterator", "map"),
    "truncation_strategy": ("delete",),
    "download_hub": ("huggingface",),
    "position_embedding_type": ("rope",),
    "normalization": ("RMSNorm",),
    "softmax_type": ("vanilla",),
    **{key: (0.0, default) for key, default in BALANCING_DEFAULTS.items()},
}

# The setting that serves the same purpose here.
REPLACEMENTS = {
    "truncation_strategy": "long_samples",
    "use_template": "chat_template plain",
    "custom_register_path": "a Jinja file in chat_template",
    "new_special_tokens_path": "add_special_tokens",
    "make_offline_data": "`paddle-post preprocess`",
    "resume_from_huggingface_ckpt": "model_name_or_path",
    "sep_parallel_size": "context_parallel_size",
    **dict.fromkeys(BALANCING_DEFAULTS, "router_aux_loss_coef"),
    **dict.fromkeys(("download_hub", "from_aistudio", "from_modelscope"), "a local folder in model_name_or_path"),
}

# Their programs keep the keys of both stages in one class, so an SFT config may have these.
DPO_KEYS = """
    beta loss_type label_smoothing pref_loss_ratio sft_loss_ratio simpo_gamma dpop_lambda reference_free
    ref_model_update_steps normalize_logps ignore_eos_token"""

THEIR_KEYS = (*TRANSLATED, *NO_EFFECT, *OFF_VALUES, *DPO_KEYS.split())
