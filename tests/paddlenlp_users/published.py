"""The keys and values of example configs that PaddleFormers and ERNIEKit publish, from several of their releases."""

import yaml

from tests.tiny import write_rows


def _keys(*parts, without=""):
    """Each part is a table, or `key=value` words, with + for a space."""
    merged = {}
    for part in parts:
        words = (word.replace("+", " ").split("=") for word in part.split()) if isinstance(part, str) else None
        merged |= part if words is None else {key: yaml.safe_load(value) for key, value in words}
    return {key: value for key, value in merged.items() if key not in without.split()}


def _data(folder, train="train.jsonl", dev="eval.jsonl", kind="erniekit"):
    return f"""
        train_dataset_type={kind} train_dataset_path={folder}{train} train_dataset_prob='1.0'
        eval_dataset_type={kind} eval_dataset_path={folder}{dev} eval_dataset_prob='1.0' max_seq_len=8192"""


_FORMERS = """
    model_name_or_path=Qwen/Qwen3-0.6B-Base packing=false mix_strategy=concat seed=23 do_train=true do_eval=true
    per_device_eval_batch_size=1 per_device_train_batch_size=1 gradient_accumulation_steps=4 num_train_epochs=1
    max_steps=-1 eval_steps=100 evaluation_strategy=steps save_steps=100 save_strategy=steps logging_steps=1
    logging_dir=./vdl_log output_dir=./checkpoints/qwen3 disable_tqdm=true eval_accumulation_steps=16 warmup_steps=20
    bf16=true fp16_opt_level=O2"""
_SFT = _keys(_FORMERS, _data("./tests/fixtures/dummy/sft/"), "stage=SFT fine_tuning=full learning_rate=1.0e-5")
_DPO = _keys(_FORMERS, _data("./tests/fixtures/dummy/dpo/"), "stage=DPO fine_tuning=full learning_rate=1.0e-6")
_LORA = "fine_tuning=lora lora=true lora_rank=8"
_RELEASE_0 = """
    attn_impl=flashmask tensor_parallel_degree=1 pipeline_parallel_degree=1 sharding=stage2 recompute=true
    unified_checkpoint=true"""
_RELEASE_1 = """
    _attn_implementation=flashmask template_backend=custom template=qwen3 tensor_model_parallel_size=1
    pipeline_model_parallel_size=1 sharding=stage1 recompute_granularity=full recompute_method=uniform
    recompute_num_layers=1 unified_checkpoint=false save_checkpoint_format=flex_checkpoint
    load_checkpoint_format=flex_checkpoint"""
_RELEASE_1_EARLY = _keys(_RELEASE_1, "attn_impl=flashmask", without="_attn_implementation")
_TP_PP = (
    "packing=true tensor_model_parallel_size=2 pipeline_model_parallel_size=2 sequence_parallel=true sharding=stage1"
)
_FLEET = """
    moe_token_dispatcher_type=deepep weight_decay=0.0 adam_beta2=0.999 moe_router_bias_update_rate=0.0
    save_safetensors=false overlap_p2p_comm=false batch_p2p_comm=true"""
_FUSED_HEAD = "use_fused_head_and_loss_fn=true loss_subbatch_sequence_length=8192"

_KIT = """
    model_name_or_path=baidu/ERNIE-4.5-0.3B-Paddle num_samples_each_epoch=6000000 fine_tuning=Full fuse_rope=true
    do_train=true do_eval=true batch_size=1 num_train_epochs=1 max_evaluate_steps=10000 save_total_limit=5
    logging_steps=1 release_grads=true logging_dir=./vdl_log output_dir=./output disable_tqdm=true
    lr_scheduler_type=cosine weight_decay=0.1 adam_epsilon=1.0e-8 adam_beta1=0.9 adam_beta2=0.95 offload_optim=true
    tensor_parallel_degree=1 pipeline_parallel_degree=1 sharding_parallel_degree=1 sharding=stage1
    sequence_parallel=true recompute=false recompute_use_reentrant=true compute_type=bf16 fp16_opt_level=O2
    amp_master_grad=true unified_checkpoint=true unified_checkpoint_config=async_save
    amp_custom_white_list=[lookup_table,lookup_table_v2,flash_attn,matmul,matmul_v2,fused_gemm_epilogue]
    amp_custom_black_list=[reduce_sum,softmax_with_cross_entropy,c_softmax_with_cross_entropy,elementwise_div,sin,cos]"""
_KIT_SFT = _keys(
    _KIT,
    _data("./examples/data/sft-"),
    """
    stage=SFT seed=23 use_sparse_head_and_loss_fn=true distributed_dataloader=false dataloader_num_workers=1
    max_steps=100 eval_steps=10000 evaluation_strategy=steps save_steps=10000000 save_strategy=steps
    gradient_accumulation_steps=8 warmup_steps=20 learning_rate=1.0e-5 min_lr=1.0e-6 layerwise_lr_decay_bound=1.0
    disable_ckpt_quant=true
    pipeline_parallel_config=enable_delay_scale_loss+enable_release_grads+disable_partial_send_recv""",
)
_KIT_SFT_BY_EPOCH = _keys(
    _KIT_SFT,
    "max_steps=-1 eval_steps=100 save_steps=100 optim=adamw_custom tensorwise_offload_optimizer=true",
    without="""
        num_samples_each_epoch distributed_dataloader save_total_limit min_lr layerwise_lr_decay_bound offload_optim
        sharding_parallel_degree unified_checkpoint_config""",
)
_KIT_DPO = _keys(
    _KIT,
    _data("./examples/data/dpo-"),
    """
    stage=DPO seed=42 distributed_dataloader=true dataloader_num_workers=4 max_steps=800 eval_steps=20000
    evaluation_strategy=epoch save_steps=100 save_strategy=epoch gradient_accumulation_steps=36 warmup_steps=50
    learning_rate=5.0e-7 min_lr=5.0e-7 layerwise_lr_decay_bound=0.5 attention_probs_dropout_prob=0.1
    dropout_warmup_steps=100 offset_alpha=0.0 scale_loss=8192 use_sp_callback=true
    tensor_parallel_config=sync_param+sync_grad+sync_moment""",
    {
        "pipeline_parallel_config": "disable_partial_send_recv enable_clear_every_step_cache enable_delay_scale_loss "
        "enable_overlap_p2p_comm best_unbalanced_scheduler"
    },
)

CONFIGS = {
    "formers sft lora": _keys(_SFT, _RELEASE_0, _LORA, "learning_rate=1.0e-4"),
    "formers sft full_map": _keys(_SFT, _RELEASE_1, "dataset_type=map gradient_accumulation_steps=1"),
    "formers sft full_tp_pp": _keys(_SFT, _RELEASE_1, _TP_PP, _FLEET),
    "formers sft lora_tp_pp_ep": _keys(
        *(_SFT, _RELEASE_1, _LORA, _TP_PP, _FLEET),
        "learning_rate=1.0e-4 max_steps=10 amp_master_grad=true use_expert_parallel=true expert_model_parallel_size=4",
        without="unified_checkpoint",
    ),
    "formers dpo full": _keys(_DPO, _RELEASE_1_EARLY, "loss_type=sigmoid reference_free=false"),
    "formers dpo lora": _keys(_DPO, _RELEASE_0, _LORA, "learning_rate=1.0e-5"),
    "formers dpo lora_tp_pp": _keys(
        *(_DPO, _RELEASE_0, _LORA, _TP_PP),
        "learning_rate=1.0e-5 clear_every_step_cache=true partial_send_recv=false",
        without="tensor_parallel_degree pipeline_parallel_degree",
    ),
    "formers dpo full_function_call": _keys(
        *(_DPO, _RELEASE_1_EARLY, _FUSED_HEAD, "split_multi_turn=false sharding=stage2"),
        _data("./tests/fixtures/dummy/dpo/function-call-", kind="messages"),
    ),
    "kit sft 8k": _KIT_SFT,
    "kit sft lora_8k": _keys(
        _KIT_SFT_BY_EPOCH,
        """
        fine_tuning=LoRA lora_rank=32 learning_rate=1.0e-4 weight_decay=0.01
        unified_checkpoint_config=ignore_merge_optimizer
        pipeline_parallel_config=disable_partial_send_recv+enable_clear_every_step_cache""",
        without="sequence_parallel",
    ),
    "kit sft 21B": _keys(
        _KIT_SFT_BY_EPOCH,
        "model_name_or_path=baidu/ERNIE-4.5-21B-A3B-Paddle moe_group=mp",
        "tensor_parallel_degree=2 use_sp_callback=true recompute=true",
    ),
    "kit dpo 8k": _KIT_DPO,
    "kit dpo lora_8k": _keys(
        _KIT_DPO,
        "mix_strategy=random packing=true fine_tuning=LoRA lora_rank=32 lora_alpha=128 lora_plus_scale=12 rslora=true",
    ),
}


def row(task, number):
    question, right, wrong = f"Double {number}.", str(2 * number), f"It is {number + 11}."
    if task == "sft":
        return {"src": [question], "tgt": [right]}
    return {"src": [question], "tgt": [], "response": [[wrong], [right]], "sort": [0, 1]}


def write_job(folder, keys, rows=10):
    """The config as job.yaml, and rows in their layout at the paths that it names."""
    for key, numbers in {"train_dataset_path": range(rows), "eval_dataset_path": range(rows, rows + 3)}.items():
        (folder / keys[key]).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / keys[key], [row(keys["stage"].lower(), number) for number in numbers])
    (folder / "job.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return folder / "job.yaml"
