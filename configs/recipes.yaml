# Whole jobs, as sections for `--configs`. A name ends with its task, and docs/recipes.md has the commands.

# SFT, then DPO: a base model learns to chat from the chosen replies of some pairs, then learns preferences from others.
# The rows are short enough for one CPU core. On more, raise max_seq_len.
pipeline_sft: &pipeline
  model_name_or_path: HuggingFaceTB/SmolLM2-135M
  chat_template: chatml
  train_dataset_path: data/hh/sft.jsonl
  dev_dataset_path: data/hh/dev.jsonl
  output_dir: output/pipeline_sft
  max_seq_len: 96
  global_batch_size: 8
  learning_rate: 1e-4
  warmup_ratio: 0.1
  do_eval: true
  eval_on_start: true

pipeline_dpo:
  <<: *pipeline
  model_name_or_path: output/pipeline_sft
  chat_template: null  # saved with that model
  train_dataset_path: data/hh/dpo.jsonl
  output_dir: output/pipeline_dpo
  max_seq_len: 128
  global_batch_size: 16
  learning_rate: 1e-5
  dpo_beta: 0.1

# An adapter in place of full fine-tuning. It needs a higher learning rate.
lora_dpo:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  train_dataset_path: examples/direct_answers/train.jsonl
  dev_dataset_path: examples/direct_answers/dev.jsonl
  output_dir: output/lora_dpo
  lora: true
  lora_rank: 16
  global_batch_size: 8
  learning_rate: 2e-4
  warmup_ratio: 0.1
  do_eval: true

# The same on a mixture of experts. all-linear adapts the experts too, which are left out by default.
experts_lora_dpo:
  model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
  train_dataset_path: examples/direct_answers/train.jsonl
  dev_dataset_path: examples/direct_answers/dev.jsonl
  output_dir: output/experts_lora_dpo
  lora: true
  lora_rank: 4
  lora_target_modules: [all-linear]
  global_batch_size: 8
  max_steps: 5  # these pairs are easy; remove it for your own
  learning_rate: 1e-4
  do_eval: true

# Single replies marked good or bad. A pair counts as one of each.
feedback_kto:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  train_dataset_path: examples/direct_answers/train.jsonl
  dev_dataset_path: examples/direct_answers/dev.jsonl
  output_dir: output/feedback_kto
  kto_beta: 0.1
  global_batch_size: 16  # the baseline is estimated within a step
  learning_rate: 1e-5
  warmup_ratio: 0.1
  do_eval: true

# A reward model from transcripts in pairs, ranked trees and scored replies, with a dev set for each.
mixed_rm:
  model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
  output_dir: output/mixed_rm
  train_datasets:
    - {name: hh, path: Anthropic/hh-rlhf, subset: helpful-base, weight: 2}
    - {name: oasst, path: OpenAssistant/oasst1, languages: [en], weight: 1}
    - {name: helpsteer, path: nvidia/HelpSteer2, weight: 1}
  dev_datasets:
    - {name: hh, path: Anthropic/hh-rlhf, subset: helpful-base, split: test}
    - {name: oasst, path: OpenAssistant/oasst1, split: validation, languages: [en]}
    - {name: helpsteer, path: nvidia/HelpSteer2, split: validation}
  skip_invalid: true
  max_seq_len: 4096
  global_batch_size: 64
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_ratio: 0.03
  do_eval: true
  eval_steps: 200
  save_steps: 200
  save_total_limit: 2

# A base model learns to think between two of its reserved tokens.
reasoning_sft:
  model_name_or_path: meta-llama/Llama-3.1-8B
  output_dir: output/reasoning_sft
  chat_template: llama3
  rename_tokens:
    "<|reserved_special_token_0|>": "<|start_think|>"
    "<|reserved_special_token_1|>": "<|end_think|>"
  replacements: {"<think>": "<|start_think|>", "</think>": "<|end_think|>"}
  drop_unclosed_thinking: true
  train_datasets:
    - name: nemotron
      path: nvidia/Llama-Nemotron-Post-Training-Dataset
      subset: SFT
      split: math+code+science+chat
      max_rows: 300000
      weight: 3
    - name: openthoughts
      path: open-thoughts/OpenThoughts3-1.2M
      max_rows: 300000
      weight: 1
  skip_invalid: true
  dev_fraction: 0.002
  max_seq_len: 16384
  global_batch_size: 128
  learning_rate: 4e-5
  lr_scheduler_type: cosine
  warmup_ratio: 0.03
  recompute: true
  do_eval: true
  eval_steps: 500
  save_minutes: 30
  save_total_limit: 2

# GRPO on word problems that examples/arithmetic/write.py makes. A reply gets 1 if its answer is right.
arithmetic_grpo:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  train_dataset_path: data/arithmetic/train.jsonl
  dev_dataset_path: data/arithmetic/dev.jsonl
  output_dir: output/arithmetic_grpo
  bf16: true
  reward_funcs: [math]
  num_generations: 8
  max_completion_length: 14
  lora: true  # full training at 2e-5 or 5e-5 settled on always adding
  lora_rank: 16
  global_batch_size: 12
  max_steps: 60
  learning_rate: 5e-4
  lr_scheduler_type: constant
  log_completions: true
  do_eval: true
  eval_on_start: true
  num_generations_eval: 1

# A small model learns a larger one's distribution, on its own replies to the same word problems.
arithmetic_distill:
  <<: &student
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: true
    lora_rank: 16
    global_batch_size: 8
    learning_rate: 5e-4
  teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
  train_dataset_path: data/arithmetic/train.jsonl
  output_dir: output/arithmetic_distill
  distill_beta: 0.5
  max_completion_length: 24
  max_steps: 16

# The baseline for it: SFT on replies that the teacher wrote.
teacher_replies_sft:
  <<: *student
  train_dataset_path: output/teacher_replies.jsonl
  output_dir: output/teacher_replies_sft
  last_turn_only: true
  num_train_epochs: 1

# An agent: a short SFT teaches it to write calls, and GRPO teaches it which call solves a problem. The rows come from
# examples/calculator/write.py.
calculator_sft:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  train_dataset_path: data/calculator/warmup.jsonl
  output_dir: output/calculator_sft
  lora: true
  lora_rank: 16
  global_batch_size: 4
  learning_rate: 1e-3
  lr_scheduler_type: constant

calculator_grpo:
  model_name_or_path: output/calculator_sft
  train_dataset_path: data/calculator/train.jsonl
  output_dir: output/calculator_grpo
  lora: true
  tools: [examples/calculator/calculator.py:calculate]
  max_tool_calling_iterations: 1
  reward_funcs: [exact_match]
  num_generations: 4
  max_completion_length: 80
  global_batch_size: 8
  max_steps: 12
  learning_rate: 1e-4  # at a constant 5e-4, it stopped subtracting and dividing within three steps
  adam_beta1: 0.5
  log_completions: true
