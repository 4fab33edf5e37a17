"""A mixer that is defined outside the package trains, decodes, splits over ranks and is planned."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import paddle
import pytest
import torch
from transformers import LlamaForCausalLM

from paddle_post import ops
from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.inference import kv_cache, loading
from paddle_post.inference.steps import Stepper
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.decoder import Decoder
from paddle_post.models.families import parse_spec
from paddle_post.models.splits import TensorParallel
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.layout import Layout
from paddle_post.planning import GIB, Cluster, Planner
from tests.evaluation.test_cache import pools, prompts_of, replies  # noqa: F401
from tests.evaluation.test_turns import Scripted
from tests.launching import launch_cases
from tests.models.families import DPO, assert_same_update, save, train_by_torch
from tests.models.published import PUBLISHED
from tests.models.toy_mixer import CHANNELS, register
from tests.shared_data import ROOT
from tests.tiny import assert_same_run, metrics, weights
from tests.weights.helpers import edit_json

ON_EVERY_RANK = (
    f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.models.toy_mixer import register; register()"
)


class TorchDecayedSum(torch.nn.Module):
    """The same mixer on separate sequences, in closed form. It stands in for a Llama's attention."""

    def __init__(self, width):
        super().__init__()
        self.value_proj, self.gate_proj = (torch.nn.Linear(width, CHANNELS, bias=False) for _ in range(2))
        self.conv = torch.nn.Conv1d(2 * CHANNELS, 2 * CHANNELS, 2, padding=1, groups=2 * CHANNELS, bias=False)
        self.decay = torch.nn.Parameter(torch.randn(CHANNELS) + 2)
        self.out_proj = torch.nn.Linear(CHANNELS, width, bias=False)

    def forward(self, hidden_states, **_):
        projected = torch.cat([self.value_proj(hidden_states), self.gate_proj(hidden_states)], -1)
        value, gate = self.conv(projected.mT)[..., :-1].chunk(2, 1)
        places = torch.arange(value.shape[-1])
        decays = (self.decay.sigmoid()[:, None, None] ** (places[:, None] - places).clamp(0)).tril()
        return self.out_proj((torch.einsum("cij,bcj->bci", decays, value) * gate.sigmoid()).mT), None


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    register(monkeypatch.setitem)


def toy_model(tiny, folder, attention_layers=(1,)):
    model = LlamaForCausalLM.from_pretrained(tiny.model(num_hidden_layers=3, tie_word_embeddings=False))
    model.config.use_cache = False
    torch.manual_seed(0)
    for index in set(range(3)) - set(attention_layers):
        model.model.layers[index].self_attn = TorchDecayedSum(model.config.hidden_size)
    edit_json(save(model, tiny, folder) / "config.json", model_type="toy", attention_layers=attention_layers)
    return model, folder


@pytest.mark.parametrize("recompute", [False, True])
def test_training_on_a_forest_equals_a_loop_over_separate_sequences(tiny, tmp_path, recompute):
    model, folder = toy_model(tiny, tmp_path / "model")
    start = deepcopy(model.state_dict())
    output = tiny.train(tmp_path / "run", model_name_or_path=folder, recompute=recompute, **DPO)
    logged = list(zip(metrics(output).values(), metrics(output, "grad_norm").values(), strict=True))
    np.testing.assert_allclose(logged, train_by_torch(tiny, model), rtol=1e-4)
    trained = {name: torch.tensor(values) for name, values in weights(output).items()}
    assert_same_update(trained, model.state_dict(), start)


@pytest.mark.parametrize(
    ("attention_layers", "lengths", "budget"),
    [((1,), [40, 0, 17], 1 << 30), ((1,), [40, 3, 17], 0), ((), [9], 1 << 30), ((), [40, 3, 17], 0)],
)
def test_decoding_equals_a_full_pass(tiny, tmp_path, monkeypatch, pools, attention_layers, lengths, budget):  # noqa: F811
    """Prompts fill several packs, a group's replies start at different steps, and steps are padded as on a GPU."""
    model, folder = toy_model(tiny, tmp_path / "model", attention_layers)
    monkeypatch.setitem(loading.PACK_TOKENS, "other", 30)
    monkeypatch.setattr(ops, "cache_budget", lambda: budget)
    monkeypatch.setattr(kv_cache, "_HEADROOM", 4)
    if not attention_layers:
        monkeypatch.setattr(Stepper, "padded", lambda _, rows: rows + 2)
    prompts = prompts_of(lengths, 3, 20, temperature=1.0)
    for prompt, reply in zip(prompts, replies(folder, prompts, batch_size=4), strict=True):
        logits = model(torch.tensor([[*prompt.ids, *reply.ids]])).logits[0, len(prompt.ids) - 1 : -1]
        entropy = torch.distributions.Categorical(logits=logits).entropy().sum().item()
        assert len(reply.ids) == prompt.max_new_tokens and reply.entropy == pytest.approx(entropy, rel=2e-6)
    assert pools[0][0].spec.is_state and pools[0][0].pages <= 2 + len(lengths) + 4


@pytest.mark.parametrize("kept", [5, 2], ids=["continued", "rewritten"])
def test_a_reply_that_is_added_to_continues_from_its_state(tiny, tmp_path, pools, kept):  # noqa: F811
    model, folder = toy_model(tiny, tmp_path / "model")

    def with_a_tool(first):
        script = Scripted(lambda turn: [*first.ids, *turn[:kept], 7, 8, 9])
        return replace(first, ends_after=lambda ids: len(ids) == 5, interaction=script)

    for reply in replies(folder, list(map(with_a_tool, prompts_of([9, 12], 1, 30, temperature=0)))):
        context, sampled = reply.turns[1]
        logits = model(torch.tensor([[*context, *sampled]])).logits[0, len(context) - 1 : -1]
        assert len(pools) == 1 and len(sampled) == 5 and sampled == logits.argmax(1).tolist()


def test_a_feed_forward_block_gives_its_true_result_to_any_reader_under_recompute():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    config = DecoderConfig(spec=parse_spec({"model_type": "llama", **sizes}, ""), max_positions=4, recompute="full")
    block = Engine(config, Layout(), ONE_PROCESS).model.layers[0].feed_forward
    for weight in block.parameters():
        weight.copy_(paddle.ones(weight.shape), False)
    with paddle.enable_grad():
        result = block(paddle.ones([1, 8]), Context.idle(paddle.zeros([1], "int32")))
    np.testing.assert_allclose(result.numpy(), 8 * 8 * 8 / (1 + np.exp(-8)), rtol=1e-5)


def test_a_bias_on_experts_is_refused_and_not_skipped():
    block = parse_spec(PUBLISHED["Qwen3-30B-A3B"] | {"num_hidden_layers": 1}, "").routed[0]
    with pytest.raises(NotImplementedError, match="biases"):
        replace(block, experts=replace(block.experts, down=replace(block.experts.down, bias=True)))


class SecondOfTwo(TensorParallel):
    degree, rank = 2, 1


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("changes", [{}, {"lora": True, "weight_quantize_algo": "nf4", "bf16": True}])
def test_planned_parameters_are_those_of_the_built_model(tiny, tmp_path, tensor, changes):
    _, folder = toy_model(tiny, tmp_path / "model")
    config = tiny.config(tmp_path / "run", model_name_or_path=folder, tensor_parallel_degree=tensor, **changes)
    planner = Planner(load_settings([str(config)]), Cluster(tensor, GIB))
    precision = ops.Precision("bfloat16" if changes else "float32")
    built = Decoder(
        DecoderConfig(
            spec=planner.spec,
            max_positions=8,
            tensor_parallel=SecondOfTwo() if tensor == 2 else TensorParallel(),
            precision=precision,
            head_precision=precision,
            lora=planner.model.lora,
            quantization=planner.model.quantization,
        )
    )
    tensors = [(paddle.empty(weight.shape, weight.dtype), weight.trainable) for weight in built.parameters()]
    tensors += [(layer.diagonal[0], False) for layer in built.sublayers() if hasattr(layer, "diagonal")]
    trained = sum(int(x.size) for x, trains in tensors if trains)
    weight_bytes = sum(int(x.size) * x.element_size() for x, _ in tensors)
    assert planner.estimate({}).memory[:3] == (weight_bytes, 4 * trained, 8 * trained)


def test_a_degree_that_does_not_divide_its_channels_is_refused(tiny, tmp_path):
    _, folder = toy_model(tiny, tmp_path / "model", ())
    with pytest.raises(InputError, match=f"must divide the model's {CHANNELS} channels"):
        tiny.train(tmp_path / "run", model_name_or_path=folder, tensor_parallel_degree=13)


def test_two_ranks_equal_one(tiny, tmp_path):
    _, folder = toy_model(tiny, tmp_path / "model")
    dpo = DPO | {"model_name_or_path": folder}
    grpo = dpo | {"reward_funcs": ["agreement", "pattern"], "reward_pattern": "^.?[a-zA-Z]", "max_completion_length": 8}
    cases = {
        "tensor": ("dpo", dpo | {"tensor_parallel_degree": 2, "sequence_parallel": True}),
        "context": ("dpo", dpo | {"context_parallel_degree": 2, "sharding": "stage1"}),
        "sampling": ("grpo", grpo | {"tensor_parallel_degree": 2}),
    }
    configs = [(task, tiny.config(tmp_path / name, **keys)) for name, (task, keys) in cases.items()]
    *on_ranks, sampled = launch_cases(2, configs, ON_EVERY_RANK)
    alone = tiny.train(tmp_path / "dpo", **dpo)
    for output in on_ranks:
        assert_same_run(output, alone, folder, without=["eval_loss"])
    alone = tiny.train(tmp_path / "grpo", "grpo", **grpo)
    assert_same_run(sampled, alone, folder, without=["eval_loss", "logps/chosen"])
