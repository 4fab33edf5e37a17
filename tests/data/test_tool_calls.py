"""Calls, results and schemas, in the ways that data sets write them."""

import json

import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import chat, marked, oracle, scored_replies, text_of
from tests.data.test_reported_inputs import INPUTS


def says(role, content, **others):
    return {"role": role, "content": content, **others}


def calls(*functions, content="", **others):
    return says("assistant", content, tool_calls=[{"type": "function", "function": one} for one in functions], **others)


def schema(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


HULL, LEITH = ({"name": "tide", "arguments": {"port": port}} for port in ("Hull", "Leith"))
ASKED, ANSWERED = chat("Tides?", "4 and 5.")
RESULTS = [says("tool", "4"), says("tool", "5")]
CLEAN = [ASKED, calls(HULL, LEITH, content="Wait."), *RESULTS, ANSWERED]
WAIT, TEXT = says("assistant", "Wait."), {"type": "text", "text": "Wait."}


@pytest.mark.parametrize(
    "middle",
    [
        [WAIT, calls(HULL), calls(LEITH), *RESULTS],
        [calls(HULL, content="Wait."), says("Tool-Call", json.dumps(LEITH)), *RESULTS],
        [WAIT, says("tool_calls", [HULL, LEITH]), says("function", "4"), says("function", "5")],
        [WAIT, says("Function", HULL), says("function", json.dumps(LEITH)), *(says("observation", n) for n in "45")],
        [
            WAIT,
            says("function", "".join(f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in (HULL, LEITH))),
            *RESULTS,
        ],
        [WAIT, *({"from": "function_call", "value": json.dumps(call)} for call in (HULL, LEITH)), *RESULTS],
        [
            says("assistant", [TEXT, {"type": "tool_call", "value": HULL}, {"type": "function", "function": LEITH}]),
            *RESULTS,
        ],
        [
            says(
                "assistant",
                [TEXT, *({"type": "tool_use", "name": "tide", "input": c["arguments"]} for c in (HULL, LEITH))],
            ),
            says("user", [{"type": "tool_result", "content": number} for number in "45"]),
        ],
        [
            WAIT,
            *(
                {"type": "function_call", "name": "tide", "arguments": json.dumps(c["arguments"])}
                for c in (HULL, LEITH)
            ),
            *({"type": "function_call_output", "output": number} for number in "45"),
        ],
        [WAIT | {"tool_calls": [{"name": "tide", "args": call["arguments"]} for call in (HULL, LEITH)]}, *RESULTS],
    ],
)
def test_text_and_the_calls_after_it_are_one_turn(run, sft, shipped, middle):
    tokenizer, _ = shipped("qwen2_5")
    turns = [ASKED, *middle, ANSWERED]
    assert sft([{"messages": turns}], tokenizer).fingerprint == sft([{"messages": CLEAN}], tokenizer).fingerprint
    given, clean = ({"prompt": [ASKED], "chosen": side[1:], "rejected": "No."} for side in (turns, CLEAN))
    assert run([given], tokenizer).fingerprint == run([clean], tokenizer).fingerprint


def test_what_precedes_the_function_role_decides(sft, chatml):
    def scored(prompt, completion):
        return scored_replies(chatml, sft([{"prompt": prompt, "completion": completion}])[0])[0]

    function = says("function", json.dumps(LEITH))
    assert "Leith" in scored([ASKED], [function])
    assert "Leith" in scored([ASKED, calls(HULL), RESULTS[0]], [function])
    assert "Leith" not in scored([ASKED, calls(HULL)], [function, ANSWERED])
    assert "Drizzle" not in scored([ASKED, WAIT], [says("function", "Drizzle", name="sky"), ANSWERED])
    with pytest.raises(InputError, match="a tool call in message 1 of 'completion' is text"):
        scored([ASKED], [says("function", '{"name": "tide", "argu'), RESULTS[0], ANSWERED])


def test_masks_count_calls_either_way_and_agree_within_a_turn(sft, chatml):
    turns = [ASKED, says("tool_call", HULL), says("tool_call", LEITH), *RESULTS, ANSWERED]
    for label in ([0, 0, 1], [0, 1]):
        assert scored_replies(chatml, sft([{"messages": turns, "label": label}])[0]) == ["4 and 5.<|im_end|>"]
    with pytest.raises(InputError, match="just one of them is masked"):
        sft([{"messages": turns, "label": [0, 1, 1]}])


@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "gptoss", "deepseek_r1_distill"])
def test_inline_thinking_beside_calls_is_the_reasoning(sft, shipped, template):
    tokenizer, thought = shipped(template)[0], "<think>\nLook.\n</think>\n\n"
    spellings = [
        [calls(HULL, reasoning_content="Look.")],
        [calls(HULL, content=thought)],
        [calls(HULL, content="Look.\n</think>")],
        [says("assistant", thought), says("tool_call", HULL)],
        [says("function", thought + json.dumps(HULL))],
    ]
    prepared = sft([{"messages": [ASKED, *middle, RESULTS[0], ANSWERED]} for middle in spellings], tokenizer)
    assert prepared.report["duplicates"] == len(spellings) - 1
    assert "".join(scored_replies(tokenizer, prepared[0])).count("Look.") == 1


@pytest.mark.parametrize("data", [{"m": 4}, [{"type": "hotel", "name": "Ü"}], [], 4, 4.5, False, {"type": "text"}])
def test_a_result_is_data_of_any_shape(sft, shipped, data):
    row = json.loads((INPUTS / "result_is_an_object.jsonl").read_text())
    row["messages"][2]["content"] = data
    (llama, folder), (qwen, _) = shipped("llama3_1"), shipped("qwen2_5")
    expected = oracle(folder).apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    assert text_of(llama, sft([row], llama)[0].replies[0][0]) == expected
    assert f"\n{json.dumps(data, ensure_ascii=False)}\n" in text_of(qwen, sft([row], qwen)[0].replies[0][0])


def test_padding_goes_at_every_depth_and_real_nulls_stay(sft, shipped):
    def row(tool, arguments, **others):
        return {"tools": [tool], "messages": [ASKED, calls({"name": "f", "arguments": arguments})], **others}

    note = {"type": ["string", "null"], "default": None, "enum": ["a", None]}
    stop = {"type": "object", "properties": {"port": {"type": "string"}}}
    padded_stop = {"type": "object", "properties": {"port": {"type": "string", "enum": None}, "default": None}}
    clean = row(schema("f", note=note, stops={"items": stop}), {"note": None, "stops": [{"port": "Hull"}]})
    padded = row(
        schema("f", note=note | {"items": None}, day=None, stops={"items": padded_stop}) | {"strict": None},
        {"note": None, "day": None, "stops": [{"port": "Hull", "default": None}]},
        chat_template_kwargs={"enable_thinking": None},
    )
    tokenizer, folder = shipped("qwen2_5")
    expected = oracle(folder).apply_chat_template(clean["messages"], tools=clean["tools"], tokenize=False)
    assert text_of(tokenizer, sft([padded], tokenizer)[0].replies[0][0]) == expected


# It checks ids as Mistral v0.3's does.
NINE_CHARACTER_IDS = """
{%- macro checked(id) %}{{ id if id is defined and id | length == 9 else raise_exception("Bad id") }}{% endmacro %}
{%- for m in messages %}
{%- if m.role == "user" %}[INST]{{ m.content }}[/INST]
{%- elif m.role == "tool" %}[RESULT]{{ checked(m.tool_call_id) }}={{ m.content }}
{%- elif m.tool_calls %}{% for c in m.tool_calls %}[CALL]{{ checked(c.id) }}{{ c.function | tojson }}{% endfor %}</s>
{%- else %}{{ m.content }}</s>
{%- endif %}
{%- endfor %}"""


def test_ids_that_a_template_refuses_are_replaced_as_missing_ones_are(sft, make_tokenizer):
    def shown(ids, answered):
        turn = says(
            "assistant", None, tool_calls=[{"id": id, **call} for id, call in zip(ids, (HULL, LEITH), strict=True)]
        )
        results = [result | {"tool_call_id": id} for result, id in zip(RESULTS, answered, strict=True)]
        return marked(tokenizer, sft([{"messages": [ASKED, turn, *results, ANSWERED]}], tokenizer)[0])[0]

    tokenizer, long, missing = make_tokenizer(NINE_CHARACTER_IDS), ["call_k3Jd82hsPq01", "c2"], [None, None]
    assert shown(long, long) == shown(long, missing) == shown(missing, long) == shown(missing, missing)
    assert "[RESULT]000010001=4[RESULT]000010000=5" in shown(long, long[::-1])
    assert "[RESULT]abcde1234=4[RESULT]000010001=5" in shown(["abcde1234", "c2"], ["abcde1234", None])
