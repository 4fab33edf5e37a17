# Published config.json files, retyped without their token ids, class names and initialisers. `billions` is the count
# of parameters that the publisher gives, to its own precision, and is no field of theirs. Those of multimodal
# models are without their other towers, and none counts prediction layers. Gemma 4 E2B's is transformers' count.
# Phi's rope factors are stand-ins of the right length. DeepSeek-V3, MiniMax-M2 and gpt-oss are as their conversions
# to bf16 have them.
ERNIE-4.5-0.3B-PT:
  {billions: 0.36, model_type: ernie4_5, vocab_size: 103424, hidden_size: 1024, intermediate_size: 3072,
   num_hidden_layers: 18, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 128, hidden_act: silu,
   max_position_embeddings: 131072, rms_norm_eps: 1.0e-5, rope_scaling: null, rope_theta: 500000.0,
   tie_word_embeddings: true, use_bias: false, torch_dtype: bfloat16}
ERNIE-4.5-21B-A3B-PT:
  {billions: 21.8, model_type: ernie4_5_moe, vocab_size: 103424, hidden_size: 2560, intermediate_size: 12288,
   num_hidden_layers: 28, num_attention_heads: 20, num_key_value_heads: 4, hidden_act: silu,
   max_position_embeddings: 131072, rms_norm_eps: 1.0e-5, rope_scaling: null, rope_theta: 500000.0,
   tie_word_embeddings: true, use_bias: false, torch_dtype: bfloat16, moe_num_experts: 64, moe_k: 6,
   moe_intermediate_size: 1536, moe_num_shared_experts: 2, moe_layer_start_index: 1, moe_layer_end_index: 27,
   moe_layer_interval: 1, moe_norm_min: 1.0e-12, moe_capacity: [64, 64, 64], moe_gate: topk, moe_use_aux_free: true,
   num_nextn_predict_layers: 1, router_aux_loss_coef: 0.001, output_router_logits: false}
gemma-3-1b-it:
  {billions: 1.0, model_type: gemma3_text, vocab_size: 262144, hidden_size: 1152, intermediate_size: 6912,
   num_hidden_layers: 26, num_attention_heads: 4, num_key_value_heads: 1, head_dim: 256, attention_bias: false,
   attn_logit_softcapping: null, final_logit_softcapping: null, cache_implementation: hybrid,
   hidden_activation: gelu_pytorch_tanh, max_position_embeddings: 32768, query_pre_attn_scalar: 256,
   rms_norm_eps: 1.0e-6, rope_local_base_freq: 10000, rope_scaling: null, rope_theta: 1000000, sliding_window: 512,
   sliding_window_pattern: 6, torch_dtype: bfloat16}
gemma-3-4b-it:
  {billions: 3.88, model_type: gemma3, mm_tokens_per_image: 256, torch_dtype: bfloat16,
   text_config: {model_type: gemma3_text, hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 34,
                 rope_scaling: {factor: 8.0, rope_type: linear}, sliding_window: 1024},
   vision_config: {model_type: siglip_vision_model, hidden_size: 1152, image_size: 896, intermediate_size: 4304,
                   num_attention_heads: 16, num_hidden_layers: 27, patch_size: 14, vision_use_head: false}}
Phi-3.5-mini-instruct: &phi
  {billions: 3.8, model_type: phi3, vocab_size: 32064, hidden_size: 3072, intermediate_size: 8192,
   num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 32, attention_bias: false, hidden_act: silu,
   embd_pdrop: 0.0, resid_pdrop: 0.0, max_position_embeddings: 131072, original_max_position_embeddings: 4096,
   rms_norm_eps: 1.0e-5, rope_theta: 10000.0, sliding_window: 262144, tie_word_embeddings: false, torch_dtype: bfloat16,
   rope_scaling: {
     type: longrope,
     short_factor: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                    2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2],
     long_factor: [1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9, 9, 9, 9, 9, 9, 9,
                   9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9]}}
Phi-4-mini-instruct:
  {<<: *phi, vocab_size: 200064, num_attention_heads: 24, num_key_value_heads: 8, partial_rotary_factor: 0.75,
   tie_word_embeddings: true, full_attn_mod: 1, interpolate_factor: 1, lm_head_bias: false, mlp_bias: false}
OLMo-2-0425-1B-Instruct: &olmo
  {billions: 1.48, model_type: olmo2, vocab_size: 100352, hidden_size: 2048, intermediate_size: 8192,
   num_hidden_layers: 16, num_attention_heads: 16, num_key_value_heads: 16, attention_bias: false, hidden_act: silu,
   max_position_embeddings: 4096, rms_norm_eps: 1.0e-6, rope_scaling: null, rope_theta: 500000,
   tie_word_embeddings: false, torch_dtype: bfloat16}
Olmo-3.1-32B-Instruct:  # its layer_types, which are the default ones, are left out
  {<<: *olmo, billions: 32, model_type: olmo3, vocab_size: 100278, hidden_size: 5120, intermediate_size: 27648,
   num_hidden_layers: 64, num_attention_heads: 40, num_key_value_heads: 8, max_position_embeddings: 65536,
   sliding_window: 4096,
   rope_scaling: {rope_type: yarn, attention_factor: 1.2079441541679836, beta_fast: 32, beta_slow: 1, factor: 8.0,
                  original_max_position_embeddings: 8192}}
GLM-4-9B-0414:
  {billions: 9, model_type: glm4, vocab_size: 151552, hidden_size: 4096, intermediate_size: 13696,
   num_hidden_layers: 40, num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128, attention_bias: true,
   hidden_act: silu, max_position_embeddings: 32768, partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-5,
   rope_theta: 10000.0, tie_word_embeddings: false, torch_dtype: bfloat16}
GLM-4.5-Air:
  {billions: 106, model_type: glm4_moe, vocab_size: 151552, hidden_size: 4096, intermediate_size: 10944,
   num_hidden_layers: 46, num_attention_heads: 96, num_key_value_heads: 8, head_dim: 128, attention_bias: true,
   hidden_act: silu, max_position_embeddings: 131072, partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-5,
   rope_scaling: null, rope_theta: 1000000, tie_word_embeddings: false, use_qk_norm: false, torch_dtype: bfloat16,
   first_k_dense_replace: 1, moe_intermediate_size: 1408, n_group: 1, topk_group: 1, n_routed_experts: 128,
   n_shared_experts: 1, norm_topk_prob: true, num_experts_per_tok: 8, routed_scaling_factor: 1.0,
   num_nextn_predict_layers: 1}
SmolLM3-3B:  # likewise its layer_types and no_rope_layers
  {billions: 3, model_type: smollm3, vocab_size: 128256, hidden_size: 2048, intermediate_size: 11008,
   num_hidden_layers: 36, num_attention_heads: 16, num_key_value_heads: 4, attention_bias: false, mlp_bias: false,
   hidden_act: silu, max_position_embeddings: 65536, max_window_layers: 28, no_rope_layer_interval: 4,
   pretraining_tp: 2, rms_norm_eps: 1.0e-6, rope_scaling: null, rope_theta: 5000000.0, sliding_window: null,
   use_sliding_window: false, tie_word_embeddings: true, torch_dtype: bfloat16}
granite-3.1-1b-a400m-instruct:
  {billions: 1.3, model_type: granitemoe, vocab_size: 49155, hidden_size: 1024, intermediate_size: 512,
   num_hidden_layers: 24, num_attention_heads: 16, num_key_value_heads: 8, attention_bias: false, hidden_act: silu,
   attention_multiplier: 0.015625, embedding_multiplier: 12.0, logits_scaling: 6.0, residual_multiplier: 0.22,
   max_position_embeddings: 131072, rms_norm_eps: 1.0e-6, rope_scaling: null, rope_theta: 1500000.0,
   tie_word_embeddings: true, torch_dtype: bfloat16, num_experts_per_tok: 8, num_local_experts: 32}
Qwen3-30B-A3B:
  {billions: 30.5, model_type: qwen3_moe, vocab_size: 151936, hidden_size: 2048, intermediate_size: 6144,
   num_hidden_layers: 48, num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, attention_bias: false,
   hidden_act: silu, max_position_embeddings: 40960, max_window_layers: 48, rms_norm_eps: 1.0e-6, rope_scaling: null,
   rope_theta: 1000000.0, sliding_window: null, use_sliding_window: false, tie_word_embeddings: false,
   torch_dtype: bfloat16, decoder_sparse_step: 1, mlp_only_layers: [], moe_intermediate_size: 768,
   norm_topk_prob: true, num_experts: 128, num_experts_per_tok: 8, router_aux_loss_coef: 0.001}
Qwen1.5-MoE-A2.7B:
  {billions: 14.3, model_type: qwen2_moe, vocab_size: 151936, hidden_size: 2048, intermediate_size: 5632,
   num_hidden_layers: 24, num_attention_heads: 16, num_key_value_heads: 16, hidden_act: silu,
   max_position_embeddings: 8192, max_window_layers: 21, rms_norm_eps: 1.0e-6, rope_theta: 1000000.0,
   sliding_window: 32768, use_sliding_window: false, tie_word_embeddings: false, torch_dtype: bfloat16,
   decoder_sparse_step: 1, moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632, norm_topk_prob: false,
   num_experts: 60, num_experts_per_tok: 4, router_aux_loss_coef: 0.001}
Mixtral-8x7B-v0.1:
  {billions: 46.7, model_type: mixtral, vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336,
   num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, hidden_act: silu,
   max_position_embeddings: 32768, rms_norm_eps: 1.0e-5, rope_theta: 1000000.0, sliding_window: null,
   tie_word_embeddings: false, torch_dtype: bfloat16, num_experts_per_tok: 2, num_local_experts: 8,
   router_aux_loss_coef: 0.02}
DeepSeek-V3: &deepseek
  {billions: 671, model_type: deepseek_v3, vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432,
   num_hidden_layers: 61, num_attention_heads: 128, num_key_value_heads: 128, attention_bias: false, hidden_act: silu,
   kv_lora_rank: 512, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
   max_position_embeddings: 163840, rms_norm_eps: 1.0e-6, rope_theta: 10000, tie_word_embeddings: false,
   rope_scaling: {type: yarn, beta_fast: 32, beta_slow: 1, factor: 40, mscale: 1.0, mscale_all_dim: 1.0,
                  original_max_position_embeddings: 4096},
   torch_dtype: bfloat16, ep_size: 1, first_k_dense_replace: 3, moe_intermediate_size: 2048, moe_layer_freq: 1,
   n_group: 8, topk_group: 4, n_routed_experts: 256, n_shared_experts: 1, norm_topk_prob: true, num_experts_per_tok: 8,
   routed_scaling_factor: 2.5, scoring_func: sigmoid, topk_method: noaux_tc, num_nextn_predict_layers: 1}
Moonlight-16B-A3B-Instruct:
  {<<: *deepseek, billions: 16, vocab_size: 163840, hidden_size: 2048, intermediate_size: 11264, num_hidden_layers: 27,
   num_attention_heads: 16, num_key_value_heads: 16, q_lora_rank: null, max_position_embeddings: 8192,
   rms_norm_eps: 1.0e-5, rope_theta: 50000.0, rope_scaling: null, first_k_dense_replace: 1, moe_intermediate_size: 1408,
   n_group: 1, topk_group: 1, n_routed_experts: 64, n_shared_experts: 2, num_experts_per_tok: 6,
   routed_scaling_factor: 2.446, aux_loss_alpha: 0.001, seq_aux: true, num_nextn_predict_layers: 0}
Qwen3.5-0.8B:
  {billions: 0.75, model_type: qwen3_5, tie_word_embeddings: true,
   text_config: {
     model_type: qwen3_5_text, vocab_size: 248320, hidden_size: 1024, intermediate_size: 3584, num_hidden_layers: 24,
     num_attention_heads: 8, num_key_value_heads: 2, head_dim: 256, attention_bias: false, attn_output_gate: true,
     hidden_act: silu, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, tie_word_embeddings: true,
     dtype: bfloat16, full_attention_interval: 4, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
     linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 16, mamba_ssm_dtype: float32,
     mlp_only_layers: [], mtp_num_hidden_layers: 1, mtp_use_dedicated_embeddings: false,
     rope_parameters: {rope_type: default, rope_theta: 10000000, partial_rotary_factor: 0.25, mrope_interleaved: true,
                       mrope_section: [11, 11, 10]},
     layer_types: [&L linear_attention, *L, *L, &F full_attention, *L, *L, *L, *F, *L, *L, *L, *F,
                   *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F]}}
Qwen3.5-35B-A3B:
  {billions: 35, model_type: qwen3_5_moe, tie_word_embeddings: false,
   text_config: {
     model_type: qwen3_5_moe_text, vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40,
     num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256, attention_bias: false, attn_output_gate: true,
     hidden_act: silu, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, dtype: bfloat16,
     full_attention_interval: 4, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
     linear_num_key_heads: 16, linear_num_value_heads: 32, mamba_ssm_dtype: float32, mtp_num_hidden_layers: 1,
     mtp_use_dedicated_embeddings: false, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512,
     shared_expert_intermediate_size: 512,
     rope_parameters: {rope_type: default, rope_theta: 10000000, partial_rotary_factor: 0.25, mrope_interleaved: true,
                       mrope_section: [11, 11, 10]},
     layer_types: [*L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F,
                   *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F, *L, *L, *L, *F]}}
Qwen3-Next-80B-A3B-Instruct:
  {billions: 80, model_type: qwen3_next, vocab_size: 151936, hidden_size: 2048, intermediate_size: 5120,
   num_hidden_layers: 48, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256, hidden_act: silu,
   max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, rope_scaling: null, rope_theta: 10000000,
   partial_rotary_factor: 0.25, tie_word_embeddings: false, torch_dtype: bfloat16, use_sliding_window: false,
   full_attention_interval: 4, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
   linear_num_key_heads: 16, linear_num_value_heads: 32, decoder_sparse_step: 1, mlp_only_layers: [], num_experts: 512,
   num_experts_per_tok: 10, moe_intermediate_size: 512, shared_expert_intermediate_size: 512, norm_topk_prob: true,
   router_aux_loss_coef: 0.001}
LFM2-1.2B:
  {billions: 1.17, model_type: lfm2, vocab_size: 65536, hidden_size: 2048, num_hidden_layers: 16,
   num_attention_heads: 32, num_heads: 32, num_key_value_heads: 8, max_position_embeddings: 128000, norm_eps: 1.0e-5,
   rope_theta: 1000000.0, use_pos_enc: true, torch_dtype: bfloat16, block_auto_adjust_ff_dim: true, block_dim: 2048,
   block_ff_dim: 12288, block_ffn_dim_multiplier: 1.0, block_multiple_of: 256, block_norm_eps: 1.0e-5,
   block_use_swiglu: true, conv_L_cache: 3, conv_bias: false, conv_dim: 2048, conv_dim_out: 2048,
   full_attn_idxs: [2, 5, 8, 10, 12, 14]}
granite-4.0-h-tiny:
  {billions: 7, model_type: granitemoehybrid, vocab_size: 100352, hidden_size: 1536, intermediate_size: 512,
   shared_intermediate_size: 1024, num_hidden_layers: 40, num_attention_heads: 12, num_key_value_heads: 4,
   attention_bias: false, hidden_act: silu, max_position_embeddings: 131072, normalization_function: rmsnorm,
   rms_norm_eps: 1.0e-5, position_embedding_type: nope, rope_scaling: null, rope_theta: 10000,
   tie_word_embeddings: true, torch_dtype: bfloat16, attention_multiplier: 0.0078125, embedding_multiplier: 12,
   logits_scaling: 6, residual_multiplier: 0.22, num_local_experts: 64, num_experts_per_tok: 6, mamba_chunk_size: 256,
   mamba_conv_bias: true, mamba_d_conv: 4, mamba_d_head: 64, mamba_d_state: 128, mamba_expand: 2, mamba_n_groups: 1,
   mamba_n_heads: 48, mamba_proj_bias: false,
   layer_types: [&M mamba, *M, *M, *M, *M, &A attention, *M, *M, *M, *M, *M, *M, *M, *M, *M, *A, *M, *M, *M, *M,
                 *M, *M, *M, *M, *M, *A, *M, *M, *M, *M, *M, *M, *M, *M, *M, *A, *M, *M, *M, *M]}
NVIDIA-Nemotron-3-Nano-4B:
  {billions: 4, model_type: nemotron_h, vocab_size: 131072, hidden_size: 3136, intermediate_size: 12544,
   num_hidden_layers: 42, hybrid_override_pattern: "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
   num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, attention_bias: false, mlp_bias: false,
   mlp_hidden_act: relu2, max_position_embeddings: 262144, layer_norm_epsilon: 1.0e-5, rms_norm_eps: 1.0e-5,
   tie_word_embeddings: false, chunk_size: 256, conv_kernel: 4, expand: 2, mamba_head_dim: 80, mamba_num_heads: 96,
   mamba_proj_bias: false, n_groups: 8, ssm_state_size: 128, time_step_limit: [0.0, .inf], use_bias: false,
   use_conv_bias: true}
NVIDIA-Nemotron-3-Nano-30B-A3B:
  {billions: 31.6, model_type: nemotron_h, vocab_size: 131072, hidden_size: 2688, intermediate_size: 1856,
   num_hidden_layers: 52, hybrid_override_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
   num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128, attention_bias: false, mlp_bias: false,
   mlp_hidden_act: relu2, mamba_hidden_act: silu, max_position_embeddings: 262144, layer_norm_epsilon: 1.0e-5,
   norm_eps: 1.0e-5, rope_theta: 10000, tie_word_embeddings: false, torch_dtype: bfloat16, chunk_size: 128,
   conv_kernel: 4, expand: 2, mamba_head_dim: 64, mamba_num_heads: 64, mamba_proj_bias: false, n_groups: 8,
   ssm_state_size: 128, time_step_floor: 0.0001, time_step_max: 0.1, time_step_min: 0.001, use_bias: false,
   use_conv_bias: true, n_routed_experts: 128, n_shared_experts: 1, num_experts_per_tok: 6, moe_intermediate_size: 1856,
   moe_shared_expert_intermediate_size: 3712, n_group: 1, topk_group: 1, norm_topk_prob: true,
   routed_scaling_factor: 2.5}
gemma-2-2b:
  {billions: 2.6, model_type: gemma2, vocab_size: 256000, hidden_size: 2304, intermediate_size: 9216,
   num_hidden_layers: 26, num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256, attention_bias: false,
   attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0, cache_implementation: hybrid,
   hidden_act: gelu_pytorch_tanh, hidden_activation: gelu_pytorch_tanh, max_position_embeddings: 8192,
   query_pre_attn_scalar: 256, rms_norm_eps: 1.0e-6, rope_theta: 10000.0, sliding_window: 4096, torch_dtype: float32}
gemma-4-E2B:
  billions: 4.6
  model_type: gemma4
  tie_word_embeddings: true
  text_config: &gemma4
    {model_type: gemma4_text, vocab_size: 262144, hidden_size: 1536, intermediate_size: 6144, num_hidden_layers: 35,
     num_attention_heads: 8, num_key_value_heads: 1, head_dim: 256, global_head_dim: 512, attention_bias: false,
     num_global_key_value_heads: null, attention_k_eq_v: false, num_kv_shared_layers: 20, use_double_wide_mlp: true,
     hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, enable_moe_block: false, num_experts: null,
     top_k_experts: null, final_logit_softcapping: 30.0, hidden_activation: gelu_pytorch_tanh, sliding_window: 512,
     max_position_embeddings: 131072, rms_norm_eps: 1.0e-6, tie_word_embeddings: true, dtype: bfloat16,
     use_bidirectional_attention: null,
     rope_parameters: {full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
                       sliding_attention: {rope_theta: 10000.0, rope_type: default}},
     layer_types: [&s sliding_attention, *s, *s, *s, &f full_attention, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f,
                   *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f]}
gemma-4-26B-A4B:
  billions: 25.2
  model_type: gemma4
  tie_word_embeddings: true
  text_config:
    {<<: *gemma4, hidden_size: 2816, intermediate_size: 2112, num_hidden_layers: 30, num_attention_heads: 16,
     num_key_value_heads: 8, num_global_key_value_heads: 2, attention_k_eq_v: true, num_kv_shared_layers: 0,
     use_double_wide_mlp: false, hidden_size_per_layer_input: 0, enable_moe_block: true, num_experts: 128,
     top_k_experts: 8, moe_intermediate_size: 704, sliding_window: 1024, max_position_embeddings: 262144,
     use_bidirectional_attention: vision,
     layer_types: [*s, *s, *s, *s, *s, *f, *s, *s, *s, *s, *s, *f, *s, *s, *s, *s, *s, *f, *s, *s, *s, *s, *s, *f,
                   *s, *s, *s, *s, *s, *f]}
gpt-oss-20b:
  {billions: 20.9, model_type: gpt_oss, vocab_size: 201088, hidden_size: 2880, intermediate_size: 2880,
   num_hidden_layers: 24, num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, attention_bias: true,
   hidden_act: silu, initial_context_length: 4096, max_position_embeddings: 131072, rms_norm_eps: 1.0e-5,
   experts_per_token: 4, num_experts_per_tok: 4, num_local_experts: 32, router_aux_loss_coef: 0.9, swiglu_limit: 7.0,
   sliding_window: 128, tie_word_embeddings: false, rope_theta: 150000,
   rope_scaling: {beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, original_max_position_embeddings: 4096,
                  rope_type: yarn, truncate: false},
   layer_types: [*s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f, *s, *f]}
Ministral-3-3B:
  billions: 3.4
  model_type: mistral3
  tie_word_embeddings: true
  text_config:
    {model_type: ministral3, vocab_size: 131072, hidden_size: 3072, intermediate_size: 9216, num_hidden_layers: 26,
     num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, hidden_act: silu, rms_norm_eps: 1.0e-5,
     max_position_embeddings: 262144, sliding_window: null, tie_word_embeddings: true, dtype: bfloat16,
     rope_parameters: {beta_fast: 32.0, beta_slow: 1.0, factor: 16.0, llama_4_scaling_beta: 0.1, mscale: 1.0,
                       mscale_all_dim: 1.0, original_max_position_embeddings: 16384, rope_theta: 1000000.0,
                       rope_type: yarn, type: yarn}}
GLM-4.7-Flash:
  {billions: 30, model_type: glm4_moe_lite, vocab_size: 154880, hidden_size: 2048, intermediate_size: 10240,
   num_hidden_layers: 47, num_attention_heads: 20, num_key_value_heads: 20, attention_bias: false, hidden_act: silu,
   q_lora_rank: 768, kv_lora_rank: 512, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256,
   max_position_embeddings: 202752, partial_rotary_factor: 1.0, rms_norm_eps: 1.0e-5, rope_scaling: null,
   rope_theta: 1000000, tie_word_embeddings: false, dtype: bfloat16, moe_intermediate_size: 1536, n_group: 1,
   topk_group: 1, topk_method: noaux_tc, norm_topk_prob: true, n_routed_experts: 64, n_shared_experts: 1,
   routed_scaling_factor: 1.8, num_experts_per_tok: 4, first_k_dense_replace: 1, num_nextn_predict_layers: 1}
MiniMax-M2:
  {billions: 229, model_type: minimax_m2, vocab_size: 200064, hidden_size: 3072, intermediate_size: 1536,
   num_hidden_layers: 62, num_attention_heads: 48, num_key_value_heads: 8, head_dim: 128, hidden_act: silu,
   max_position_embeddings: 196608, rms_norm_eps: 1.0e-6, rope_theta: 5000000, rotary_dim: 64, use_qk_norm: true,
   qk_norm_type: per_layer, tie_word_embeddings: false, num_local_experts: 256, num_experts_per_tok: 8,
   shared_intermediate_size: 0, scoring_func: sigmoid, use_routing_bias: true, router_aux_loss_coef: 0.001,
   router_jitter_noise: 0.0, use_mtp: true, num_mtp_modules: 3, mtp_transformer_layers: 1}
