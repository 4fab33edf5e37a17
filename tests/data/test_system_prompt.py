"""`system_prompt`: the examples of rows that spell it out, and a saved template that transformers renders alike."""

import pytest

from paddle_post.arguments import ModelArgument
from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.data import ChatTokenizer
from paddle_post.data.conversation import Message
from paddle_post.inference.text import TextCodec
from paddle_post.inference.thinking import Thinking
from tests.data.helpers import CHATML, chat, oracle, oracle_ids, real_template, text_of, write_tokenizer

PROMPT = 'Acme\'s "desk": {{ 1 + 1 }} {% endif %} {# x #} C:\\new\\u1234 %s\r\n\nRéponds 简短 \U0001f600\u2028.'
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Finds.", "parameters": {}}}]
EXCHANGE = chat("One?", "A.", "Two?", "B.")


def with_prompt(folder, text=PROMPT, **others):
    return ChatTokenizer.load(folder, ModelArgument(system_prompt=text, **others))


def saved(tokenizer, folder):
    folder.mkdir()
    tokenizer.save(folder)
    return folder


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "gptoss", None])
def test_it_stands_for_a_system_turn_in_every_row_without_one(sft, tmp_path, name):
    template = real_template(name) if name else CHATML
    specials = None if name else ["<|im_start|>", "<|im_end|>"]
    folder = write_tokenizer(tmp_path / "base", template, specials, plain_tokens=["<think>", "</think>"])
    tokenizer, own = with_prompt(folder), {"messages": chat("Q?", "R.", system="Mine.")}
    rows = [{"messages": EXCHANGE}, {"messages": EXCHANGE, "tools": TOOLS}]
    ours = sft([*rows, own], tokenizer)
    spelt_out = sft([*(row | {"system": PROMPT} for row in rows), own], ChatTokenizer.load(folder))
    assert ours.fingerprint == spelt_out.fingerprint
    theirs, base = oracle(saved(tokenizer, tmp_path / "saved")), oracle(folder)
    assert oracle_ids(theirs, EXCHANGE) == oracle_ids(base, [{"role": "system", "content": PROMPT}, *EXCHANGE])
    assert oracle_ids(theirs, own["messages"]) == oracle_ids(base, own["messages"])


def test_a_token_that_it_mentions_is_still_a_token_in_replies(sft, tmp_path):
    folder = write_tokenizer(tmp_path / "base", plain_tokens=["<tool_call>"])
    tokenizer = with_prompt(folder, "Write <tool_call> first.")
    (path,) = sft([{"messages": chat("Q?", "<tool_call>")}], tokenizer)[0].replies[0]
    assert path.scored.sum() == 2


def test_a_later_run_keeps_it_or_replaces_it(sft, chatml_folder, tmp_path):
    first = with_prompt(chatml_folder, "First.")
    folder = saved(first, tmp_path / "first")
    assert ChatTokenizer.load(folder).digest == with_prompt(folder, "First.").digest == first.digest
    second = with_prompt(folder, "Second.")
    assert "First." not in second.template.source
    rendered = "<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\nR.<|im_end|>\n"
    (path,) = sft([{"text": rendered}], second)[0].replies[0]
    assert text_of(second, path).startswith("<|im_start|>system\nSecond.<|im_end|>\n<|im_start|>user\nQ?")


def test_what_a_template_cannot_hold_is_refused(chatml_folder, tmp_path, configure):
    with pytest.raises(InputError, match=r"system_prompt holds '<\|im_end\|>'"):
        with_prompt(chatml_folder, "Be brief.<|im_end|>")
    without_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
    for number, template in enumerate([real_template("gemma"), without_system]):
        with pytest.raises(InputError, match="system_prompt: the chat template has no system turn"):
            with_prompt(write_tokenizer(tmp_path / str(number), template))
    with pytest.raises(InputError, match="system_prompt must be text"):
        configure(system_prompt="half of \ud83d")


def test_an_adapter_and_its_merged_model_answer_with_it(tiny, tmp_path):
    adapter = tiny.train(tmp_path / "adapter", lora=True, max_steps=1, system_prompt=PROMPT)
    assert main(["merge-lora", str(adapter), str(tmp_path / "merged")]) == 0
    expected = f"<|im_start|>system\n{PROMPT}<|im_end|>\n<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n"
    for folder in (adapter, tmp_path / "merged"):
        assert oracle(folder).apply_chat_template(chat("cat"), tokenize=False, add_generation_prompt=True) == expected
        assert TextCodec(folder, None, None, Thinking()).render((Message("user", "cat"),)).text == expected
