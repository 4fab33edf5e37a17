"""Recurrent states in prefill, in decoding and on context ranks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch

from paddle_post import ops
from paddle_post.arguments import load_settings
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.inference import kv_cache, loading
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Continuation
from paddle_post.inference.steps import Stepper
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context, segments_of
from paddle_post.models.decoder import Decoder
from paddle_post.models.families import parse_spec
from paddle_post.models.recurrent import RecurrentMixer
from paddle_post.models.splits import TensorParallel
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.layout import Layout
from paddle_post.planning import GIB, Cluster, Planner
from tests.evaluation.test_cache import assert_greedy, pools, prompts_of, replies  # noqa: F401
from tests.evaluation.test_turns import Scripted
from tests.models.families import build, folder_of, save
from tests.ops.test_recurrence import FORESTS, conv_inputs, scan_inputs
from tests.oracles import sequence_logp
from tests.weights.helpers import load


def prefixes(texts):
    return len({tuple(ids[:end]) for ids in texts for end in range(1, len(ids) + 1)})


@pytest.mark.parametrize(
    ("name", "changes", "lengths", "budget"),
    [
        ("qwen3_5_text", {}, [40, 0, 17], 1 << 30),
        ("nemotron_h", {}, [40, 3, 17], 0),
        ("lfm2", {}, [40, 1, 17], 0),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 3}, [40, 3, 17], 0),
    ],
)
def test_decoding_equals_a_full_pass(tiny, tmp_path, monkeypatch, pools, name, changes, lengths, budget):  # noqa: F811
    """Prompts fill several packs, a group's replies start at different steps, and steps are padded as on a GPU."""
    model = build(name, use_cache=False, **changes).eval()
    monkeypatch.setitem(loading.PACK_TOKENS, "other", 30)
    monkeypatch.setattr(ops, "cache_budget", lambda: budget)
    monkeypatch.setattr(kv_cache, "_HEADROOM", 4)
    if changes:
        monkeypatch.setattr(Stepper, "padded", lambda _, rows: rows + 2)
    prompts = prompts_of(lengths, 3, 20, temperature=1.0)
    for prompt, reply in zip(prompts, replies(save(model, tiny, tmp_path), prompts, batch_size=4), strict=True):
        logits = model(torch.tensor([[*prompt.ids, *reply.ids]])).logits[0, len(prompt.ids) - 1 : -1]
        entropy = torch.distributions.Categorical(logits=logits).entropy().sum().item()
        assert len(reply.ids) == prompt.max_new_tokens and reply.entropy == pytest.approx(entropy, rel=2e-6)
    assert pools[0][0].spec.is_state and pools[0][0].pages <= 2 + len(lengths) + 4


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_prefill_computes_each_shared_token_once_across_packs_and_calls(tiny, monkeypatch, name):
    """Texts leave one another at any depth, some within a convolution's reach, and some are others' prefixes."""
    monkeypatch.setitem(loading.PACK_TOKENS, "other", 10)
    rng, folder = np.random.default_rng(0), folder_of(name, tiny)
    texts = [rng.integers(256, size=40)]
    for shared, added in zip([5, 6, 7, 20, 5, 9, 12, 30, 6, 0, 1, 3], [30, 30, 0, 50, 2, 30] * 2, strict=True):
        texts.append(np.r_[texts[rng.integers(len(texts))][:shared], rng.integers(256, size=added)])
    prefiller, peer = LanguageModel(str(folder), InferenceOptions()).prefiller, load(folder)

    def computed_tokens(contexts):
        requests, before = [Continuation(np.int32([*ids, 7]), 1) for ids in contexts], prefiller.computed_tokens
        packs = list(prefiller.likelihoods(requests))
        for number, (logp, _) in (item for pack in packs for item in pack.items()):
            assert logp == pytest.approx(sequence_logp(peer, contexts[number].tolist(), [7]).item(), abs=1e-5)
        return prefiller.computed_tokens - before, len(packs)

    tokens, packs = computed_tokens(texts)
    assert tokens == prefixes(texts) and packs >= 5
    few_shot = [np.r_[texts[0], question, 9] for question in range(5)]
    computed_tokens(few_shot[:3])
    assert computed_tokens(few_shot[3:]) == (4, 1)
    assert computed_tokens([texts[0][:30], texts[0]]) == (40, 1)  # no state is held after 30 tokens


@pytest.mark.parametrize("kept", [5, 2], ids=["continued", "rewritten"])
def test_a_reply_that_is_added_to_continues_from_its_state(tiny, pools, kept):  # noqa: F811
    folder = folder_of("qwen3_5_text", tiny)

    def with_a_tool(first):
        script = Scripted(lambda turn: [*first.ids, *turn[:kept], 7, 8, 9])
        return replace(first, ends_after=lambda ids: len(ids) == 5, interaction=script)

    for reply in replies(folder, list(map(with_a_tool, prompts_of([9, 12], 1, 30, temperature=0)))):
        context, sampled = reply.turns[1]
        logits = load(folder)(torch.tensor([[*context, *sampled]])).logits[0, len(context) - 1 : -1]
        assert len(pools) == 1 and len(sampled) == 5 and sampled == logits.argmax(1).tolist()


class OneRankAtATime:
    """It is given all tokens, and returns zeros for the other ranks' heads. So the ranks' results add up."""

    def __init__(self, degree, rank):
        self.degree, self.rank = degree, rank

    def to_heads(self, x):
        return x[:, self.rank].contiguous()

    def to_tokens(self, y):
        return paddle.stack([y * float(rank == self.rank) for rank in range(self.degree)], axis=1)


@pytest.mark.parametrize("degree", [2, 3, 4])
@pytest.mark.parametrize("heads", [ops.ScanHeads(2, 6, 4, 3, True), ops.ScanHeads(1, 4, 4, 3, False), None])
def test_context_ranks_divide_any_number_of_heads(heads, degree):
    mixer, parents = RecurrentMixer(SimpleNamespace(precision=ops.FLOAT32), 0), FORESTS["within reach"]
    arrays = conv_inputs(len(parents), sum(heads.sections) if heads else 6, 4)[:3]
    arrays += [x for x in scan_inputs(len(parents), heads)[1:4] if x is not None] if heads else []

    def on(ranks):
        inputs = x, weight, bias, *rest = [paddle.to_tensor(x, "float32", stop_gradient=False) for x in arrays]
        conv, contexts = ops.Convolution(weight, bias, True), [Context(x, segments_of(parents), ranks=r) for r in ranks]
        y = sum(mixer.scan(c, x, conv, heads, *rest) if heads else mixer.convolve(c, x, conv) for c in contexts)
        y.square().sum().backward()
        return [y.numpy(), *(x.grad.numpy() for x in inputs)]

    for ours, expected in zip(on([OneRankAtATime(degree, rank) for rank in range(degree)]), on([None]), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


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


class SecondOfTwo(TensorParallel):
    degree, rank = 2, 1


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("changes", [{}, {"lora": True, "weight_quantize_algo": "nf4", "bf16": True}])
def test_planned_parameters_are_those_of_the_built_model(tiny, tmp_path, tensor, changes):
    folder = folder_of("qwen3_5_text", tiny)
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
