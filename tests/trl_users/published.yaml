# The keys and values of configs that Hugging Face publishes under the Apache License 2.0, retyped. Each is named
# TASK PROJECT/PATH, in github.com/huggingface. The chat template and the system prompt of the DeepSeek recipe are
# left out.
sft trl/examples/cli_configs/example_config.yaml:
  model_name_or_path: Qwen/Qwen2.5-0.5B
  dataset_name: stanfordnlp/imdb
  report_to: none
  learning_rate: 0.0001
  lr_scheduler_type: cosine

dpo trl/docs/source/clis.md:
  model_name_or_path: Qwen/Qwen2.5-0.5B
  datasets: [{path: BAAI/Infinity-Preference}, {path: argilla/Capybara-Preferences}]

rm trl/docs/source/clis.md:
  model_name_or_path: Qwen/Qwen2.5-0.5B
  dataset_name: trl-lib/ultrafeedback_binarized
  nproc_per_node: 4

kto trl/docs/source/clis.md:
  model_name_or_path: Qwen/Qwen2.5-0.5B
  dataset_name: trl-lib/kto-mix-14k

grpo trl/docs/source/clis.md:
  model_name_or_path: Qwen/Qwen2.5-0.5B
  dataset_name: HuggingFaceH4/Polaris-Dataset-53K
  reward_funcs: [accuracy_reward]

sft open-r1/recipes/OlympicCoder-7B/sft/config_v00.00.yaml:
  model_name_or_path: Qwen/Qwen2.5-Coder-7B-Instruct
  <<: &recipe
    torch_dtype: bfloat16
    attn_implementation: flash_attention_2
    bf16: true
    gradient_checkpointing: true
    gradient_checkpointing_kwargs: {use_reentrant: false}
    log_level: info
    push_to_hub: true
    seed: 42
  model_revision: main
  dataset_name: open-r1/codeforces-cots
  dataset_config: solutions_decontaminated
  dataset_num_proc: 48
  do_eval: false
  eval_strategy: "no"
  gradient_accumulation_steps: 8
  hub_model_id: open-r1/OlympicCoder-7B
  hub_strategy: every_save
  learning_rate: 1.0e-05
  logging_steps: 1
  logging_strategy: steps
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  packing: false
  max_grad_norm: 0.2
  max_length: 32768
  max_steps: -1
  num_train_epochs: 10
  output_dir: data/OlympicCoder-7B
  overwrite_output_dir: true
  per_device_eval_batch_size: 1
  per_device_train_batch_size: 2
  report_to: [wandb]
  save_strategy: epoch
  save_total_limit: 1
  use_liger: true
  warmup_ratio: 0.03

grpo open-r1/recipes/DeepSeek-R1-Distill-Qwen-1.5B/grpo/config_demo.yaml:
  <<: *recipe
  model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  model_revision: main
  dataset_name: open-r1/OpenR1-Math-220k
  use_vllm: true
  vllm_device: auto
  vllm_gpu_memory_utilization: 0.7
  do_eval: false
  gradient_accumulation_steps: 4
  hub_model_id: DeepSeek-R1-Distill-Qwen-1.5B-GRPO
  hub_strategy: every_save
  learning_rate: 1.0e-06
  log_completions: true
  logging_first_step: true
  logging_steps: 1
  logging_strategy: steps
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  max_prompt_length: 512
  max_completion_length: 2048
  max_steps: -1
  num_generations: 16
  num_train_epochs: 1
  output_dir: data/DeepSeek-R1-Distill-Qwen-1.5B-GRPO
  overwrite_output_dir: true
  per_device_eval_batch_size: 16
  per_device_train_batch_size: 16
  report_to: [wandb]
  reward_funcs: [accuracy, format, tag_count]
  reward_weights: [1.0, 1.0, 1.0]
  save_strategy: epoch
  save_total_limit: 1
  temperature: 0.7
  warmup_ratio: 0.1

grpo open-r1/recipes/Qwen2.5-1.5B-Instruct/grpo/config_demo.yaml:
  <<: *recipe
  model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
  model_revision: main
  dataset_name: AI-MO/NuminaMath-TIR
  dataset_configs: [all]
  num_processes: 7
  use_vllm: true
  vllm_device: auto
  vllm_gpu_memory_utilization: 0.7
  do_eval: true
  eval_strategy: steps
  eval_steps: 100
  gradient_accumulation_steps: 16
  hub_model_id: Qwen2.5-1.5B-Open-R1-GRPO
  hub_strategy: every_save
  learning_rate: 2.0e-05
  logging_steps: 5
  logging_strategy: steps
  lr_scheduler_type: cosine
  max_prompt_length: 512
  max_completion_length: 1024
  max_steps: -1
  num_generations: 2
  num_train_epochs: 1
  output_dir: data/Qwen2.5-1.5B-Open-R1-GRPO
  overwrite_output_dir: true
  per_device_eval_batch_size: 4
  per_device_train_batch_size: 2
  report_to: [wandb]
  reward_funcs: [accuracy, format]
  reward_weights: [1.0, 1.0]
  save_strategy: "no"
  warmup_ratio: 0.1

dpo alignment-handbook/recipes/smollm3/dpo/apo.yaml:
  <<: *recipe
  model_name_or_path: HuggingFaceTB/SmolLM3-3B-checkpoints
  model_revision: it-SFT
  trust_remote_code: true
  dataset_mixture:
    datasets:
      - &preferences
        id: HuggingFaceTB/smoltalk2
        config: Preference
        split: llama_3.1_tulu_3_8b_preference_mixture_no_think
        columns: [chosen, rejected, prompt, chat_template_kwargs]
        weight: 0.5
      - {<<: *preferences, split: tulu_3_8b_pref_mix_Qwen3_32B_Qwen3_0.6B_think, weight: 0.25}
  dataset_num_proc: 12
  do_eval: false
  eval_strategy: "no"
  gradient_accumulation_steps: 2
  gradient_checkpointing_kwargs: {use_reentrant: true}
  output_dir: data/SmolLM3-DPO
  run_name: SmolLM3-DPO
  hub_strategy: every_save
  learning_rate: 1.0e-06
  logging_steps: 1
  logging_strategy: steps
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  max_grad_norm: 0.2
  beta: 0.05
  loss_type: apo_zero
  max_length: 24576
  num_train_epochs: 1
  overwrite_output_dir: true
  per_device_train_batch_size: 1
  padding_free: true
  report_to: [wandb]
  save_strategy: steps
  save_steps: 0.5
  save_total_limit: 1
  use_liger_kernel: true
  warmup_ratio: 0.1

dpo alignment-handbook/recipes/zephyr-7b-beta/dpo/config_qlora.yaml:
  <<: *recipe
  model_name_or_path: alignment-handbook/zephyr-7b-sft-qlora
  use_peft: true
  load_in_4bit: true
  lora_r: 128
  lora_alpha: 128
  lora_dropout: 0.05
  lora_target_modules: &projections [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  dataset_mixer: {HuggingFaceH4/ultrafeedback_binarized: 1.0}
  dataset_splits: [train_prefs, test_prefs]
  preprocessing_num_workers: 12
  beta: 0.01
  do_eval: true
  eval_strategy: steps
  eval_steps: 100
  gradient_accumulation_steps: 4
  hub_model_id: zephyr-7b-dpo-qlora
  learning_rate: 5.0e-6
  logging_steps: 10
  lr_scheduler_type: cosine
  max_length: 1024
  max_prompt_length: 512
  num_train_epochs: 1
  optim: paged_adamw_32bit
  output_dir: data/zephyr-7b-dpo-qlora
  per_device_train_batch_size: 4
  per_device_eval_batch_size: 8
  save_strategy: steps
  save_steps: 100
  save_total_limit: 1
  warmup_ratio: 0.1

sft alignment-handbook/recipes/zephyr-7b-beta/sft/config_qlora.yaml:
  <<: *recipe
  model_name_or_path: mistralai/Mistral-7B-v0.1
  model_revision: main
  load_in_4bit: true
  use_peft: true
  lora_r: 16
  lora_alpha: 16
  lora_dropout: 0.05
  lora_target_modules: *projections
  chat_template: "{% for message in messages %}\n{% if message['role'] == 'user' %}\n{{ '<|user|>\n' + message['content'] + eos_token }}\n{% elif message['role'] == 'system' %}\n{{ '<|system|>\n' + message['content'] + eos_token }}\n{% elif message['role'] == 'assistant' %}\n{{ '<|assistant|>\n'  + message['content'] + eos_token }}\n{% endif %}\n{% if loop.last and add_generation_prompt %}\n{{ '<|assistant|>' }}\n{% endif %}\n{% endfor %}"
  dataset_mixture:
    datasets:
      - {id: HuggingFaceH4/ultrachat_200k, config: default, split: train_sft, columns: [messages], weight: 1.0}
      - {id: HuggingFaceH4/ultrachat_200k, config: default, split: test_sft, columns: [messages], weight: 1.0}
    test_split_size: 1000
    seed: 0
  dataset_num_proc: 12
  do_eval: true
  eval_strategy: epoch
  gradient_accumulation_steps: 2
  hub_model_id: zephyr-7b-sft-qlora
  hub_strategy: every_save
  learning_rate: 2.0e-04
  logging_steps: 5
  logging_strategy: steps
  lr_scheduler_type: cosine
  max_length: 2048
  max_steps: -1
  num_train_epochs: 1
  output_dir: data/zephyr-7b-sft-qlora
  overwrite_output_dir: true
  per_device_eval_batch_size: 8
  per_device_train_batch_size: 4
  report_to: [tensorboard]
  save_strategy: steps
  save_steps: 100
  save_total_limit: 1
  warmup_ratio: 0.1

sft alignment-handbook/recipes/smollm3/sft/mid.yaml:
  <<: *recipe
  model_name_or_path: HuggingFaceTB/SmolLM3-3B-Base
  model_revision: main
  trust_remote_code: true
  chat_template: "{%- for message in messages -%}\n    {{- \"<|im_start|>\" + message.role + \"\\n\" + message.content + \"<|im_end|>\" + \"\\n\" -}}\n{%- endfor -%}\n{%- if add_generation_prompt -%}\n\t{{- \"<|im_start|>assistant\\n\" -}}\n{%- endif -%}"
  dataset_mixture:
    datasets:
      - &mid
        id: HuggingFaceTB/smoltalk2
        config: Mid
        split: Llama_Nemotron_Post_Training_Dataset_reasoning_r1
        columns: [messages]
        weight: 1.0
      - {<<: *mid, split: OpenThoughts3_1.2M}
    seed: 0
  dataset_num_proc: 48
  eos_token: <|im_end|>
  ddp_timeout: 14400
  do_eval: false
  eval_strategy: "no"
  gradient_accumulation_steps: 2
  gradient_checkpointing_kwargs: {use_reentrant: true}
  output_dir: data/SmolLM3-Mid
  hub_strategy: every_save
  learning_rate: 2.0e-05
  logging_steps: 1
  logging_strategy: steps
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  packing: true
  max_grad_norm: 0.2
  max_length: 32768
  max_steps: -1
  num_train_epochs: 5
  overwrite_output_dir: true
  per_device_train_batch_size: 1
  report_to: [wandb]
  save_strategy: steps
  save_steps: 0.05
  save_total_limit: 1
  use_liger_kernel: true
  warmup_ratio: 0.03
  run_name: smollm3-midtraining
  average_tokens_across_devices: true
