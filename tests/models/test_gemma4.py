"""What is particular to Gemma 4: layers that reuse keys, embeddings for each layer, and a cap on the logits."""

import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from paddle_post import ops
from paddle_post.common.errors import InputError
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Continuation
from paddle_post.models.families import parse_spec
from tests.evaluation.commands import command
from tests.evaluation.test_turns import START, TOOL_RESULT, Scripted, completions, episode
from tests.models.families import DPO, folder_of
from tests.models.helpers import sft
from tests.models.published import PUBLISHED
from tests.oracles import sequence_logp
from tests.tiny import metrics, write_rows
from tests.weights.helpers import load, logits, shards

REUSING = (2, 3, 4)


@pytest.fixture(scope="module")
def folder(tiny):
    return folder_of("gemma4_text", tiny)


@pytest.fixture
def rows_by_layer(monkeypatch):
    """How many tokens each layer's projection of queries gets, in each pass."""
    seen, op = {layer: [] for layer in range(5)}, ops.linear

    def spy(x, weight, *rest):
        if (name := weight.hf_placements[0].name).endswith("q_proj.weight"):
            seen[int(name.split(".")[2])].append(x.shape[0])
        return op(x, weight, *rest)

    monkeypatch.setattr(ops, "linear", spy)
    return seen


def test_training_skips_unscored_tokens_in_the_layers_that_reuse_keys(tiny, tmp_path, folder, rows_by_layer):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a red cat " * 9, "completion": "sat"}])
    sft(tiny, tmp_path / "out", model_name_or_path=folder, train_dataset_path=rows, max_steps=1)
    assert rows_by_layer[0] == rows_by_layer[1] and min(rows_by_layer[1]) > 90
    assert {count for layer in REUSING for count in rows_by_layer[layer]} == {len("sat") + 1}


def test_a_prompt_and_a_tools_result_go_through_those_layers_only_with_their_last_token(folder, rows_by_layer):
    script = Scripted(lambda first: [*START, *first, *TOOL_RESULT])
    completions(LanguageModel(str(folder), InferenceOptions()), [episode(START, script, 0)])
    assert sum(count > 1 for count in rows_by_layer[1]) == 2
    assert {count for layer in REUSING for count in rows_by_layer[layer]} == {1}


def test_likelihoods_are_right_where_an_earlier_pack_skipped_the_tokens_that_they_score(folder):
    ids, prefiller = np.arange(60, dtype=np.int32), LanguageModel(str(folder), InferenceOptions()).prefiller
    prefiller.pack_tokens = 8
    tails = [(np.arange(70, 99), 2), (np.arange(100, 160), 3), (np.arange(200, 204), 20)]
    requests = [Continuation(np.r_[ids[:25], tail].astype(np.int32), scored) for tail, scored in tails]
    packs, peer = list(prefiller.likelihoods(requests)), load(folder)
    assert len(packs) == 3 and prefiller.computed_tokens < sum(len(request.ids) - 1 for request in requests)
    for (found,), (ids, scored) in zip((pack.values() for pack in packs), requests, strict=True):
        expected = sequence_logp(peer, ids[:-scored].tolist(), ids[-scored:].tolist())
        assert found[0] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("granularity", ["full", "full_attn", "core_attn"])
def test_recomputation_gives_reused_keys_their_whole_gradient(tiny, tmp_path, folder, granularity):
    keys = DPO | {"model_name_or_path": folder, "max_steps": 1, "use_flash_attention": granularity != "core_attn"}
    plain = tiny.train(tmp_path / "plain", **keys)
    again = tiny.train(tmp_path / "again", **keys, recompute=True, recompute_granularity=granularity)
    assert metrics(again, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-5)


def test_unused_projections_of_a_published_checkpoint_are_saved_as_they_came(tiny, tmp_path, folder):
    base = shutil.copytree(folder, tmp_path / "base")
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.randn(4, 8) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(load_file(base / "model.safetensors") | unused, base / "model.safetensors")
    saved = shards(sft(tiny, tmp_path / "out", model_name_or_path=base, max_steps=1))
    for name, values in unused.items():
        np.testing.assert_array_equal(saved[name], values)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:Model with `tie_word")
def test_an_added_token_gets_a_row_in_both_tables(tiny, tmp_path, folder, capsys):
    output = sft(tiny, tmp_path / "out", model_name_or_path=folder, lora=True, add_tokens=["green"], max_steps=1)
    command(capsys, "merge-lora", output, tmp_path / "merged")
    tokenizer, base = PreTrainedTokenizerFast.from_pretrained(output), load(folder)
    base.resize_token_embeddings(len(tokenizer))
    ids = [[5, len(tokenizer) - 1, 7]]
    expected = logits(PeftModel.from_pretrained(base, output), ids)
    np.testing.assert_allclose(logits(load(tmp_path / "merged"), ids), expected, atol=1e-4)


def test_the_temperature_divides_the_logits_after_their_cap(folder):
    prefiller, ids = LanguageModel(str(folder), InferenceOptions()).prefiller, np.arange(9, dtype=np.int32)
    head, (pack,) = prefiller.decoder.head, prefiller.packs([ids])
    object.__setattr__(head.config, "temperature", 0.5)
    expected = torch.tensor(logits(load(folder), [ids.tolist()])[0] / 0.5).log_softmax(1)[:, 3]
    np.testing.assert_allclose(head(pack.states, ops.to_device([3] * 9, "int32"))[0].numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": "all"},
        {"num_kv_shared_layers": 35},
        {"num_kv_shared_layers": 32},
        {"per_layer_config": {"4": {"intermediate_size": 8}}},
        {"vocab_size_per_layer_input": 1000},
        {"attn_logit_softcapping": 50.0},
        {"final_logit_softcapping": -1},
    ],
    ids=str,
)
def test_other_mathematics_is_refused_by_name(change):
    with pytest.raises(InputError, match=next(iter(change))):
        parse_spec(PUBLISHED["gemma-4-E2B"]["text_config"] | change, "config.json")
