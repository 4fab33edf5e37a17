"""What is particular to mixtures of experts: their files, their routers and the loss that balances them."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from paddle_post.common.errors import InputError
from tests.evaluation.commands import command
from tests.models.families import DPO, assert_same_update, build, folder_of, save, train_by_torch
from tests.models.helpers import dev_conversations, peer_scores, scores
from tests.models.quantized import rounded_model
from tests.tiny import assert_identical_run, metrics, weights
from tests.weights.helpers import convert, load, shards


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "ernie4_5_moe", "gemma3"])
def test_transformers_own_layout_loads_as_the_published_one_does(tiny, tmp_path, name):
    folder = save(build(name), tiny, tmp_path / "fused", save_original_format=False)
    assert shards(folder).keys() != shards(folder_of(name, tiny)).keys()
    found = scores(tiny, tmp_path / "scores", model_name_or_path=folder)
    np.testing.assert_allclose(found, peer_scores(tiny, load(folder)), rtol=1e-5)


@pytest.mark.parametrize("unified", [True, False])
def test_what_does_not_train_is_kept_to_the_bit_and_a_resume_is_exact(tiny, tmp_path, capsys, unified):
    folder = shutil.copytree(folder_of("glm4_moe", tiny), tmp_path / "model")
    later = {"model.layers.3.eh_proj.weight": np.float16([[1.5, 2]]), "model.layers.3.steps": np.array(7)}
    save_file((start := load_file(folder / "model.safetensors")) | later, folder / "model.safetensors")
    run = DPO | {"model_name_or_path": folder, "freeze_router": True, "router_aux_loss_coef": 0.1, "save_steps": 1}
    run |= {"save_dtype": "float16", "unified_checkpoint": unified}
    output = tiny.train(tmp_path / "out", **run)
    kept = later | {name: values for name, values in start.items() if ".mlp.gate." in name}
    adapter = tiny.train(tmp_path / "adapter", **DPO, model_name_or_path=folder, lora=True)
    command(capsys, "merge-lora", adapter, tmp_path / "merged")
    for saved in (output, convert(output / "checkpoint-1", tmp_path / "hf", "hf"), tmp_path / "merged"):
        for name, values in kept.items():
            np.testing.assert_array_equal(shards(saved)[name], values, strict=True)
    shutil.copytree(output / "checkpoint-1", tmp_path / "resumed" / "checkpoint-1")
    assert_identical_run(tiny.train(tmp_path / "resumed", **run), output)


@pytest.mark.parametrize(("name", "chances"), [("qwen3_moe", lambda x: x.softmax(1)), ("glm4_moe", torch.sigmoid)])
def test_the_balancing_loss_and_the_loads_are_those_of_separate_sequences(tiny, tmp_path, name, chances):
    peer, routed, loads = load(folder_of(name, tiny)), [], []
    routers = [module for key, module in peer.named_modules() if key.endswith("mlp.gate")]
    for router in routers:
        router.register_forward_hook(lambda _module, _inputs, output: routed.append(output))

    def balancing(step, paths):
        routed.clear()
        for prompt, reply in paths:
            peer(torch.tensor([prompt + reply[:-1]]))
        layers = [
            [torch.cat(own) for own in zip(*routed[at :: len(routers)], strict=True)] for at in range(len(routers))
        ]
        count, chosen = layers[0][0].shape[1], layers[0][2].shape[1]
        loads.append(torch.stack([own[2].flatten().bincount(minlength=count) / len(own[2]) for own in layers]))
        means = torch.stack([torch.nn.functional.normalize(chances(own[0]), p=1).mean(0) for own in layers])
        return 0.5 * count * ((loads[step - 1] if step else chosen / count) * means).sum(1).mean()

    run = DPO | {"router_aux_loss_coef": 0.5, "recompute": True}
    output = tiny.train(tmp_path / "out", model_name_or_path=folder_of(name, tiny), **run)
    logged = train_by_torch(tiny, peer, balancing)
    np.testing.assert_allclose(
        [list(metrics(output, key).values()) for key in ("loss", "grad_norm")], np.transpose(logged), rtol=1e-4
    )
    assert_same_update(load(output).state_dict(), peer.state_dict(), load(folder_of(name, tiny)).state_dict())
    largest = [(own.max(1)[0] / own.mean(1)).mean().item() for own in loads]
    assert list(metrics(output, "experts/max_load").values()) == pytest.approx(largest)


def test_qlora_of_experts_trains_as_lora_does_on_the_rounded_model(tiny, tmp_path):
    folder, run = folder_of("deepseek_v3", tiny), DPO | {"lora": True, "lora_target_modules": ["experts", "kv_b_proj"]}
    ours = tiny.train(tmp_path / "ours", model_name_or_path=folder, **run, weight_quantize_algo="nf4")
    plain = tiny.train(tmp_path / "plain", model_name_or_path=rounded_model(folder, tmp_path / "model", "nf4"), **run)
    assert metrics(ours, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-4)
    assert any("experts.base_layer.lora_B" in name for name in weights(ours))


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_a_reward_model_loads_in_transformers(tiny, tmp_path, name):
    output = tiny.train(tmp_path / "out", "rm", model_name_or_path=folder_of(name, tiny), max_steps=1)
    peer, report = AutoModelForSequenceClassification.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(output)
    ids = tokenizer.apply_chat_template(dev_conversations(tiny), return_dict=True)["input_ids"]
    expected = [peer(torch.tensor([own])).logits.item() for own in ids]
    found = scores(tiny, tmp_path / "scores", "rm", "rewards", model_name_or_path=output)
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("qwen3", {"freeze_router": True}, "freeze_router is set, and model_name_or_path has no experts"),
        ("qwen3", {"expert_parallel_degree": 2}, "must divide the model's experts, and it has 0"),
        ("mixtral", {"expert_parallel_degree": 2}, "with expert_parallel_degree 2, needs a multiple of 2 ranks"),
        ("mixtral", {"context_parallel_degree": 3}, "must divide the model's 4 heads"),
        ("mixtral", {"lora": True, "lora_target_modules": ["w2"], "lora_dropout": 0.1}, "lora_dropout"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(tiny, tmp_path, name, keys, named):
    with pytest.raises(InputError, match=named):
        tiny.train(tmp_path / "out", model_name_or_path=folder_of(name, tiny), **keys)
