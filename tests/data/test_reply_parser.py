"""Replies that the real templates write are parsed back into their messages."""

import datetime
import functools
import json
import random
import re

import pytest

from paddle_post.arguments import ModelArgument
from paddle_post.data import ChatTokenizer
from paddle_post.data.conversation import Message, TemplateInputs, ToolCall
from paddle_post.data.replies.parser import ReplyParser
from paddle_post.data.tokens.rendering import Renderer
from tests.data.helpers import real_template, write_tokenizer

TYPES = {"text": "string", "code": "string", "count": "integer", "ratio": "number", "flag": "boolean"}
TYPES |= {"items": "array", "options": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in TYPES.items()}}
NAMES = ["lookup", "get_weather", "math.add-two"]
TOOLS = [{"type": "function", "function": {"name": n, "description": ".", "parameters": PARAMETERS}} for n in NAMES]
PIECES = [
    "Oslo",
    "75001",
    "true",
    "é日",
    " ",
    "\n",
    '"',
    "\\",
    "\\n",
    "{",
    "}",
    "[1]",
    ",",
    ":",
    "<b>",
    "=",
    "it's",
    "a)",
]
QUESTION = Message("user", "Well?")

# Each template's token after a call, how many calls a turn holds, and whether text may stand beside them.
FORMATS = {
    "qwen2_5": ("<|im_end|>", 3, True),
    "qwen3": ("<|im_end|>", 3, True),
    "qwen3_5_think": ("<|im_end|>", 3, True),
    "qwen3_6": ("<|im_end|>", 3, True),
    "qwen3_coder_v2": ("<|im_end|>", 3, True),
    "nemotron_3_nano": ("<|im_end|>", 3, True),
    "llama3_1": ("<|eot_id|>", 1, False),
    "mistral_medium_3_5": ("</s>", 3, True),
    "glm4moe": ("<|observation|>", 3, True),
    "glm4_7": ("<|observation|>", 3, True),
    "gptoss": ("<|call|>", 1, False),
    "gemma4": ("<|tool_response>", 3, False),
    "gemma": ("<end_of_turn>", 3, True),
    "gemma4_v5": ("<|tool_response>", 3, False),
    "deepseekv3_v4": ("<\uff5cend\u2581of\u2581sentence\uff5c>", 3, False),
    "deepseekv4_1_flash": ("<\uff5cend\u2581of\u2581sentence\uff5c>", 3, True),
    "lfm2_v2": ("<|im_end|>", 3, True),
    "lfm2_2_5_v4": ("<|im_end|>", 3, True),
    "olmo3_instruct": ("</s>", 3, True),
    "smollm2": ("<|im_end|>", 3, True),
    "chatml": ("<|im_end|>", 3, True),
    "llama3": ("<|eot_id|>", 3, True),
    "vicuna": ("</s>", 3, True),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(name):
        is_ours = name in ("chatml", "llama3", "vicuna")
        source = "<|im_start|><|im_end|><|eot_id|>" if is_ours else real_template(name)
        markers = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]+\]|<\w+_of_turn>', source)
        folder = write_tokenizer(tmp_path_factory.mktemp(name), source, sorted({*markers, "<|python_tag|>"}))
        tokenizer = ChatTokenizer.load(folder, ModelArgument(chat_template=name if is_ours else None))
        return tokenizer, ReplyParser(tokenizer)

    return model


def random_value(draw, kind, depth=0):
    def anything():
        return random_value(draw, draw.choice([*TYPES.values(), "null"][: 8 if depth < 2 else 5]), depth + 1)

    return {
        "string": lambda: "".join(draw.choices(PIECES, k=draw.randrange(5))),
        "integer": lambda: draw.randrange(-99, 99),
        "number": lambda: draw.choice([0.5, -1e-07, 3.25]),
        "boolean": lambda: draw.random() < 0.5,
        "null": lambda: None,
        "array": lambda: [anything() for _ in range(draw.randrange(3))],
        "object": lambda: {key: anything() for key in draw.sample(["a", "b c"], draw.randrange(3))},
    }[kind]()


def random_reply(draw, most_calls, has_text_beside_calls):
    calls = tuple(
        ToolCall(draw.choice(NAMES), {key: random_value(draw, TYPES[key]) for key in draw.sample(list(TYPES), count)})
        for count in draw.choices(range(4), k=draw.randint(0, most_calls))
    )
    has_text = not calls or (has_text_beside_calls and draw.random() < 0.5)
    thinks = draw.random() < 0.5 and (has_text_beside_calls or not calls)
    return Message("assistant", "Let me see,\n{one} [moment]." * has_text, "Hm.\n\nSo, 1 < 2." * thinks, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_written_reply_is_read_back(model, name):
    (tokenizer, parser), (call_end, *shape), draw = model(name), FORMATS[name], random.Random(name)
    renderer, ids_of = Renderer(tokenizer, datetime.date.today(), False), tokenizer.vocabulary.ids_of
    assert parser.call_end_ids == set(ids_of(call_end))
    for _ in range(20):
        reply = random_reply(draw, *shape)
        (path,) = renderer.paths((QUESTION, reply), TemplateInputs(TOOLS), set())
        ((start, end),) = path.scored
        prompt, ids = ids_of(path.text[:start]), ids_of(path.text[start:end])
        for sampled in (ids, ids[:-1]):  # with the token that stopped it, and without
            assert json.dumps(parser.parse(sampled, prompt, TOOLS), sort_keys=True) == json.dumps(reply, sort_keys=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_reply_still_gives_a_message(model, name):
    (tokenizer, parser), draw = model(name), random.Random(name)
    layout = tokenizer.layout(tokenizer.template, datetime.date.today())
    call = ToolCall("lookup", {"text": "a'b", "items": [1, {"a": None}], "ratio": 0.5})
    ids = tokenizer.vocabulary.ids_of(
        layout.reply_text((QUESTION, Message("assistant", "", "", (call,))), TemplateInputs())
    )
    for _ in range(50):
        start = draw.randrange(len(ids))
        damaged = ids[:start] + draw.choices(ids, k=draw.randrange(3)) + ids[start + draw.randrange(9) :]
        reply = parser.parse(damaged, (), TOOLS)
        assert all(isinstance(one.name, str) and isinstance(one.arguments, dict) for one in reply.tool_calls)
        json.dumps(reply, allow_nan=False, ensure_ascii=False).encode()
    # A call that the length limit cut is never run.
    assert not [cut for cut in range(len(ids) // 2) if parser.parse(ids[:cut], (), TOOLS).tool_calls]


OSLO = [("lookup", {"text": "Oslo"})]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen3", '<tool_call>{"arguments":{"text":"Oslo"},"name":"lookup"}</tool_call> Done.', "Done.", OSLO),
        ("qwen3", '<tool_call>{"name": "lookup", "arguments": "{\\"text\\": \\"Oslo\\"}"}</tool_call>', "", OSLO),
        ("qwen3", '<tool_call>{"name": "unknown"}</tool_call>', "", [("unknown", {})]),
        ("qwen3", '<think>Maybe <tool_call>{"name": "lookup", "arguments": {}}</tool_call>', "", []),
        ("llama3_1", '<|python_tag|>{"name": "lookup", "parameters": {"text": "Oslo"}}', "", OSLO),
        ("lfm2_2_5", '<|tool_call_start|>[lookup(text="Oslo")]<|tool_call_end|>Checking.', "Checking.", OSLO),
        ("lfm2_2_5", "<|tool_call_start|>[lookup(text='it's')]<|tool_call_end|>", "", [("lookup", {"text": "it's"})]),
        ("deepseekv3_v4", '<tool_call>\n{"name": "lookup", "arguments": {"text": "Oslo"}}\n</tool_call>', "", OSLO),
        (
            "gptoss",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.lookup <|constrain|>json<|message|>{"text":"Oslo"}<|call|>',
            "One moment.",
            OSLO,
        ),
    ],
)
def test_models_do_not_write_exactly_as_their_templates_do(model, name, text, content, calls):
    reply = model(name)[1].parse_text(text, tools=TOOLS)
    assert (reply.content, [call[:2] for call in reply.tool_calls]) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {"text": Oslo}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": [1]}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {"ratio": NaN}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {"text": "\\ud800"}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "lookup", "arguments": {}}'),
        pytest.param("qwen3", '<tool_call>{"name": "a", "arguments": {"a": ' + "[" * 5000, id="deep"),
        ("qwen3_6", "<tool_call>\n<function=lookup>\n<parameter=text>\nOslo\n</function>\n</tool_call>"),
        ("llama3_1", '{"name": "Ada", "born": 1815}'),
        ("llama3_1", '{"name": "lookup", "parameters": {}} is how to call it.'),
        ("olmo3_instruct", "<function_calls>lookup(text=__import__('os').getcwd())</function_calls>"),
        ("olmo3_instruct", "<function_calls>lookup(count=1+1)</function_calls>"),
    ],
)
def test_a_malformed_call_is_plain_text(model, name, text):
    assert model(name)[1].parse_text(text, tools=TOOLS) == Message("assistant", text)


def test_a_marker_that_ordinary_tokens_spell_is_text(model):
    tokenizer, parser = model("mistral_medium_3_5")
    ids_of = tokenizer.vocabulary.ids_of
    spelled = ids_of("[TOOL_") + ids_of("CALLS]lookup[AR") + ids_of("GS]{}")
    assert parser.parse(spelled) == Message("assistant", "[TOOL_CALLS]lookup[ARGS]{}")
    assert parser.parse(ids_of("[TOOL_CALLS]lookup[ARGS]{}")).tool_calls == (ToolCall("lookup", {}),)


def test_only_the_template_opens_a_thought_in_the_prompt(model):
    _, parser = model("qwen3")
    asked = "<|im_start|>user\nWhat is <think>?<|im_end|>\n<|im_start|>assistant\n"
    assert parser.parse_text("A tag.", asked) == Message("assistant", "A tag.")
    assert parser.parse_text("A tag.", asked + "<think>\n") == Message("assistant", "", "A tag.")
    assert model("vicuna")[1].parse_text("A tag.", "USER: What is <think>? ASSISTANT:") == Message(
        "assistant", "A tag."
    )
