"""Every chat template that TRL ships, against transformers."""

import datetime
import importlib.util
import re
from pathlib import Path

import pytest

from paddle_post.data import ChatTokenizer
from tests.data.helpers import chat, oracle, real_template, scored_replies, text_of, write_tokenizer
from tests.tiers import in_tier

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
VARIANTS = [name for name in NAMES if re.search(r"_v\d|_training", name)]
# These refuse reasoning until their thinking is turned on (row 2).
REFUSED_ROWS = {name: {2} for name in ("deepseekv3_v5", "deepseekv3_v6", "gemma4_v6")}
REFUSED_ROWS |= {f"gemma4_v{number}{kind}": {2} for number in (7, 8, 9) for kind in ("", "_training")}
# What these models write between their prompt and a plain reply.
OPENINGS = {"gptoss": "<|channel|>final<|message|>", "inkling": "<|content_text|>", "muse": " to=user<|message|>"}

REPLIES = ["First réply.", "Second,\n\nin two parts.", "Third."]
PLAIN = chat("One?", REPLIES[0], "Two?", REPLIES[1], "Three?", REPLIES[2])
THINKING = [
    PLAIN[0],
    PLAIN[1] | {"reasoning_content": "Idea one."},
    PLAIN[2],
    PLAIN[3] | {"reasoning_content": "Idea two."},
]
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "lookup", "arguments": {"city": "Oslo"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Finds weather.", "parameters": CITY}}]
CALLING = [
    PLAIN[0],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Drizzle", "tool_call_id": "abcde1234", "name": "lookup"},
    PLAIN[1],
]


def reference_ids(reference, messages, tools=None):
    """Templates for models that see images take only lists of parts."""
    parts = [turn | {"content": [{"type": "text", "text": turn["content"] or ""}]} for turn in messages]
    try:
        takes_text = "One?" in reference.apply_chat_template(messages[:1], tokenize=False)
    except Exception:
        takes_text = False
    return reference.apply_chat_template(messages if takes_text else parts, tools=tools)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("name", in_tier(NAMES, thorough=VARIANTS))
def test_ids_equal_transformers_and_each_reply_is_scored_once(sft, tmp_path, name):
    folder = write_tokenizer(tmp_path / name, real_template(name))
    tokenizer, reference = ChatTokenizer.load(folder), oracle(folder)
    rows = [{"messages": PLAIN}, {"messages": THINKING}, {"messages": CALLING, "tools": TOOLS}]
    prepared = sft(rows, tokenizer, datetime.date.today(), skip_invalid=True, max_seq_len=30_000)
    examples, end = {example.row: example for example in prepared}, tokenizer.turn_end

    opening = next((text for start, text in OPENINGS.items() if name.startswith(start)), "")
    assert "".join(scored_replies(tokenizer, examples[1])) == "".join(opening + reply + end.text for reply in REPLIES)
    expected = [reference_ids(reference, PLAIN[:count]) for count in (2, 4, 6)]
    if end.opens_next_role:  # which is added, so that the model learns to stop
        texts = [reference.decode(ids).rstrip() + end.text for ids in expected]
        expected = [reference.encode(text, add_special_tokens=False) for text in texts]
    paths = [path.input_ids.tolist() for path in examples[1].replies[0]]
    assert paths[-1] == expected[-1]
    assert all(path in expected for path in paths)

    # Reasoning and tool calls are scored once too, or else the row is refused.
    assert set(prepared.report["dropped"]) <= {"refused_by_template"}
    assert {1, 2, 3} - examples.keys() == REFUSED_ROWS.get(name, set())
    for row, scored_texts in ((2, ["Idea one.", "Idea two.", *REPLIES[:2]]), (3, ["Oslo", REPLIES[0]])):
        if row in examples:
            scored = "".join(scored_replies(tokenizer, examples[row]))
            assert [scored.count(text) for text in scored_texts] == [1] * len(scored_texts)
            assert not [text for text in ("One?", "Two?", "Drizzle", "Finds weather.") if text in scored]
    if 3 in examples:
        assert all(text in text_of(tokenizer, examples[3].replies[0][-1]) for text in ("Drizzle", "Finds weather."))

    # What the template had no place for, its saved form writes as it trained.
    needs = {2: prepared.report["reasoning_as_text"], 3: prepared.report["tools_as_text"]}
    if any(needs.values()):
        tokenizer.keep_fallbacks(prepared.report)
        tokenizer.save(folder)
        saved = oracle(folder)
        for row in [1, *(row for row, count in needs.items() if count)]:
            ids = reference_ids(saved, rows[row - 1]["messages"], rows[row - 1].get("tools"))
            if end.opens_next_role:
                ids = saved.encode(saved.decode(ids).rstrip() + end.text, add_special_tokens=False)
            assert ids == examples[row].replies[0][-1].input_ids.tolist()
