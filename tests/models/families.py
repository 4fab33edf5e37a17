"""A tiny random model of each family, built by transformers. Windows are far shorter than the conversations."""

import shutil
from functools import cache

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.oracles import reply_tokens, sequence_logp

YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
_MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
_GEMMA = _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 16}
_DEEPSEEK = _GROUPED | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 20}
_DEEPSEEK |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 6}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET = _HYBRID | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_ROUTED_DELTA_NET = _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 20}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
_GRANITE_MAMBA = _GRANITE | _HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 12, "mamba_chunk_size": 32}
_GRANITE_MAMBA |= {"shared_intermediate_size": 20, "intermediate_size": 24}
_NEMOTRON = _GROUPED | {"moe_shared_expert_intermediate_size": 20, "routed_scaling_factor": 1.5, "head_dim": 16}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 12, "chunk_size": 32}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 20, "final_logit_softcapping": 2.0}
_GEMMA4 |= {"hidden_size_per_layer_input": 6, "rms_norm_eps": 0.05, "vocab_size_per_layer_input": 259}
_REUSING = {"num_hidden_layers": 5, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
_REUSING |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
_GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
_MINISTRAL_ROPE = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3, "factor": 16.0}
# By name: the model_type, and its fields.
FAMILIES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, **_MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16, "rms_norm_eps": 0.01}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "biased_llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 256}),
    "ernie4_5": ("ernie4_5", {"head_dim": 16, "use_bias": True}),
    "gemma3_text": ("gemma3_text", _GEMMA),
    "gemma3": ("gemma3", _GEMMA),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 20}
        | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    ),
    "gemma4_text": ("gemma4_text", _GEMMA4 | _REUSING),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE}),
    "granite": ("granite", _GRANITE),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _MIXED | {"rope_scaling": YARN, "max_position_embeddings": 256}),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 60},
    ),
    "glm4": ("glm4", {"head_dim": 16}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 24, "sliding_window": 20}),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4, "intermediate_size": 24}),
    "qwen2_moe": ("qwen2_moe", _QWEN_EXPERTS | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [1]}),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True, "tie_word_embeddings": True}),
    "ernie4_5_moe": ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 12}),
    "glm4_moe": ("glm4_moe", _GROUPED | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _DEEPSEEK | {"v_head_dim": 16, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8}),
    # The experts' matrices for down_proj are square, as in the real model.
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 16}
        | {"sliding_window": 20, "swiglu_limit": 0.7},
    ),
    "moonlight": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1},
    ),
    "qwen3_5_text": ("qwen3_5_text", _DELTA_NET | {"rope_parameters": _MULTIMODAL_ROPE, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _ROUTED_DELTA_NET),
    "qwen3_next": ("qwen3_next", _ROUTED_DELTA_NET | {"mlp_only_layers": [1], "attention_bias": True}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 8, "norm_eps": 0.01}),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE_MAMBA | {"num_local_experts": 4, "mamba_proj_bias": True}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp"]}),
}
_SIZES = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 52, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_TOKENS = {"eos_token_id": 258, "pad_token_id": None, "bos_token_id": None}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def build(name, **changes):
    model_type, fields = FAMILIES[name]
    fields = (
        _SIZES | _TOKENS | {key: dict(own) if isinstance(own, dict) else own for key, own in fields.items()} | changes
    )
    if model_type == "gemma3":
        tower = _TOWER | {"image_size": 8, "patch_size": 4}
        fields = {"text_config": fields, "vision_config": tower, "mm_tokens_per_image": 4}
    return randomised(AutoConfig.for_model(model_type, **fields))


def randomised(config):
    """Norms and biases too."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            if not (key == "lm_head.weight" and model.config.tie_word_embeddings):
                weight.add_(torch.randn_like(weight) * 0.1)
            if key.endswith("A_log"):  # as initialised, a state fades within a token or two
                weight.copy_(torch.linspace(-5, 0, len(weight)))
    return model


def save(model, tiny, folder, **options):
    """With the tiny Llama's tokenizer."""
    model.save_pretrained(folder, **options)
    for path in tiny.model().glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


@cache
def folder_of(name, tiny):
    transformers.logging.disable_progress_bar()
    return save(build(name), tiny, tiny.folder / f"family-{name}")


# Adam's steps are then nearly in proportion to the gradient, so the weights show a wrong one.
DPO = {"global_batch_size": 3, "max_steps": 2, "shuffle": False, "num_train_epochs": None, "weight_decay": 0.0}
DPO |= {"lr_scheduler_type": "constant", "learning_rate": 0.1, "adam_epsilon": 1.0, "max_grad_norm": 0.0}


def train_by_torch(tiny, model, extra_loss=lambda step, paths: 0):
    """A plain loop over separate sequences, with the settings of `DPO`. Returns each step's loss and gradient norm."""
    tokenizer, rows = PreTrainedTokenizerFast.from_pretrained(tiny.model()), tiny.rows[:6]
    paths = [reply_tokens(tokenizer, row["prompt"] + row[side]) for row in rows for side in ("chosen", "rejected")]
    with torch.no_grad():
        reference = torch.stack([sequence_logp(model, *path) for path in paths])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, logged = torch.optim.AdamW(trained, lr=0.1, eps=1.0, weight_decay=0.0), []
    for step, own in enumerate((slice(0, 6), slice(6, 12))):
        ratios = torch.stack([sequence_logp(model, *path) for path in paths[own]]) - reference[own]
        loss = -torch.nn.functional.logsigmoid(0.1 * (ratios[::2] - ratios[1::2])).mean() + extra_loss(step, paths[own])
        optimizer.zero_grad()
        loss.backward()
        logged.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1e9).item()))
        optimizer.step()
    return logged


def assert_same_update(actual, expected, start):
    """Of three state dicts."""
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        assert (actual[name] - weight).norm() <= 1e-3 * (weight - start[name]).norm() + 2e-7 * weight.norm(), name
