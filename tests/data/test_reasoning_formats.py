"""Models that set their reasoning and their calls apart in their own ways: gpt-oss, Gemma 4 and Ministral."""

import datetime
import re

import pytest

from paddle_post.data import ChatTokenizer
from paddle_post.inference.text import ReplyText
from paddle_post.inference.thinking import Thinking
from tests.data.helpers import chat, oracle, real_template, scored_replies, write_tokenizer
from tests.data.test_shipped_templates import CALL, TOOLS

# Templates of our own, with the habits of Ministral's and of Nemotron Nano 2's.
IN_PARTS = """{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}
{% for part in ([{'text': m.content}] if m.content is string else m.content) %}
{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}</s>{% endif %}
{% endfor %}"""
OPENS_LAST = """{% for m in messages %}<|{{ m.role }}|>{{ '<think>\\n' if loop.last and m.role == 'assistant' -}}
{{ m.content }}</s>{% endfor %}{{ '<|assistant|><think>\\n' if add_generation_prompt }}"""
THOUGHT_THEN_ANSWER = {
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>Yes.<turn|>",
    "gemma4_v2": "<|channel>thought\nHm.\n<channel|>Yes.<turn|>",
    "gemma4_v5": "<|channel>thought\nHm.\n<channel|>Yes.<turn|>",
    "mistral_medium_3_5": "[THINK]Hm.[/THINK]Yes.</s>",
    "in_parts": "[THINK]Hm.[/THINK]Yes.</s>",
    "opens_last": "Hm.\n</think>\n\nYes.</s>",
}
QUESTION, ANSWER = chat("Well?", "Yes.")
RESULT = {"role": "tool", "content": "Drizzle", "tool_call_id": CALL["id"], "name": "lookup"}


@pytest.fixture
def model(tmp_path):
    def model(name):
        source = {"in_parts": IN_PARTS, "opens_last": OPENS_LAST}.get(name) or real_template(name)
        markers = sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]', source)))
        return ChatTokenizer.load(write_tokenizer(tmp_path / name, source, markers)), tmp_path / name

    return model


def calling(thought, **fields):
    return {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [CALL], **fields}


@pytest.mark.parametrize("name", THOUGHT_THEN_ANSWER)
def test_reasoning_is_written_in_the_models_own_way_however_the_row_gives_it(sft, model, name):
    tokenizer, _ = model(name)
    replies = [ANSWER | {"reasoning_content": "Hm."}, ANSWER | {"content": "<think>\nHm.\n</think>\n\nYes."}]
    prepared = sft([{"messages": [QUESTION, reply]} for reply in replies], tokenizer)
    assert [scored_replies(tokenizer, example) for example in prepared] == [[THOUGHT_THEN_ANSWER[name]]] * 2
    assert not prepared.report["reasoning_as_text"]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "in_parts"])
def test_a_generated_thought_is_shown_between_think_tags_and_only_ever_grows(model, name):
    tokenizer, _ = model(name)
    codec, ids = ReplyText(tokenizer, Thinking()), tokenizer.vocabulary.ids_of(THOUGHT_THEN_ANSWER[name])
    texts = [codec.decode(ids[:count]) for count in range(len(ids) + 1)]
    assert "".join(texts[-1].split()) == "<think>Hm.</think>Yes."
    assert all(texts[-1].startswith(text) for text in texts)


@pytest.mark.parametrize(
    ("name", "key", "ends"),
    [
        ("gptoss", "thinking", ["<|call|>", "<|return|>"]),
        ("gemma4_v5", "reasoning_content", ["<|tool_response>", "<turn|>"]),
        ("qwen3_5_think", "reasoning_content", ["<|im_end|>", "<|im_end|>"]),
    ],
)
def test_each_turn_of_an_episode_is_scored_from_its_prompt_to_its_stop_token(sft, model, name, key, ends):
    (tokenizer, folder), today = model(name), datetime.date.today()
    turns = [QUESTION, calling("One."), RESULT, calling("Two."), RESULT, ANSWER | {"reasoning_content": "Hm."}]
    (example,) = sft([{"messages": turns, "tools": TOOLS}], tokenizer, today, max_seq_len=30_000)
    reference = oracle(folder)
    turns = [{key if field == "reasoning_content" else field: value for field, value in t.items()} for t in turns]
    texts = [reference.apply_chat_template(turns[:count], tools=TOOLS, tokenize=False) for count in (2, 4, 6)]
    expected = [reference.encode(text, add_special_tokens=False) for text in texts]
    assert all(path.input_ids.tolist() in expected for path in example.replies[0])

    prompts = [
        reference.apply_chat_template(turns[:count], tools=TOOLS, tokenize=False, add_generation_prompt=True)
        for count in (1, 3, 5)
    ]
    written = [text.removeprefix(prompt).rstrip() for text, prompt in zip(texts, prompts, strict=True)]
    if name == "gptoss":  # whose template drops the earlier thoughts once the answer is there
        written[-1] = THOUGHT_THEN_ANSWER[name]
    assert "".join(scored_replies(tokenizer, example)) == "".join(written)
    assert written[0].endswith(ends[0]) and written[-1].endswith(ends[1])
    assert set(tokenizer.stop_token_ids) == set(reference.convert_tokens_to_ids([*ends, "</s>"]))


def test_gpt_oss_keeps_the_text_beside_a_call_and_refuses_to_lose_a_call(sft, model):
    tokenizer, _ = model("gptoss")
    replies = [calling("Hm.", content="One moment."), calling("Hm.", tool_calls=[CALL, CALL | {"id": "other"}])]
    rows = [{"messages": [QUESTION, reply], "tools": TOOLS} for reply in replies]
    (example,) = prepared = sft(rows, tokenizer, skip_invalid=True)
    assert scored_replies(tokenizer, example)[0].startswith("<|channel|>analysis<|message|>Hm.\n\nOne moment.<|end|>")
    assert prepared.report["dropped"] == {"refused_by_template": 1}


def test_gpt_oss_sees_the_runs_date_and_not_todays(sft, model):
    tokenizer, _ = model("gptoss")
    for day in (datetime.date(2025, 8, 5), datetime.date(2025, 8, 6)):
        (example,) = sft([{"messages": [QUESTION, ANSWER]}], tokenizer, day)
        assert f"Current date: {day}" in tokenizer.vocabulary.decode(example.replies[0][0].input_ids.tolist())
