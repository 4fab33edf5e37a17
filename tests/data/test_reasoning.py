"""Reasoning under templates that delete it or write their own block, and beside replies that have none."""

import datetime
import os

import pytest

from tests.data.helpers import chat, marked, oracle, scored_replies, text_of

TODAY = datetime.date.today()
THOUGHT = "<think>\nAdd.\n</think>\n\n5"
END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.mark.parametrize(
    "reply",
    [{"content": THOUGHT}, {"content": "Add.\n</think>\n\n5"}, {"content": "5", "reasoning_content": "Add."}],
)
@pytest.mark.parametrize("template, opening", [("deepseek_r1_distill", ""), ("deepseek_r1_distill_v2", "<think>\n")])
def test_deepseek_r1_learns_what_it_generates_after_its_prompt(sft, shipped, reply, template, opening):
    tokenizer, folder = shipped(template)
    question, turn = chat("2+3?")[0], {"role": "assistant", **reply}
    (example,) = sft([{"messages": [question, turn, question, turn]}], tokenizer)
    generated = f"{opening}Add.\n</think>\n\n5{END}"
    assert scored_replies(tokenizer, example) == [generated] * 2
    histories = (chat("2+3?"), chat("2+3?", "5", "2+3?"))
    prompts = oracle(folder).apply_chat_template(histories, add_generation_prompt=True, tokenize=False)
    assert [text_of(tokenizer, path) for path in example.replies[0]] == [prompt + generated for prompt in prompts]


def test_a_template_with_a_switch_takes_reasoning_once_it_is_on(sft, shipped):
    tokenizer, _ = shipped("deepseekv3_v5")
    (example,) = sft([{"messages": chat("q", THOUGHT), "chat_template_kwargs": {"thinking": True}}], tokenizer)
    assert marked(tokenizer, example)[0].endswith(f"<think>⟦Add.</think>5{END}⟧")


def test_a_template_that_writes_its_own_block_does_not_get_a_second(sft, shipped):
    tokenizer, _ = shipped("qwen3_8")
    assert marked(tokenizer, sft([{"messages": chat("q", THOUGHT)}], tokenizer)[0])[0].count("</think>") == 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "glm4moe", "gptoss", "deepseek_r1_distill"])
def test_all_replies_are_scored_from_where_they_part_from_the_prompt(run, shipped, template):
    tokenizer, folder = shipped(template)
    thinking = {"role": "assistant", "content": "5", "reasoning_content": "Add."}
    (example,) = run([{"prompt": "2+3?", "responses": ["6", thinking, "7"], "scores": [3, 2, 1]}], tokenizer, TODAY)
    prompt = oracle(folder).apply_chat_template(chat("2+3?"), add_generation_prompt=True)["input_ids"]
    paths = [path for (path,) in example.replies]
    shared = len(os.path.commonprefix([prompt, *(path.input_ids.tolist() for path in paths)]))  # noqa: RUF071
    assert [path.scored.argmax() for path in paths] == [shared] * 3
