"""Renamed and added tokens, chosen templates, variables, tools and reasoning."""

import json
import random
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from paddle_post import SFTModelArgument
from paddle_post.common.errors import InputError
from paddle_post.data import ChatTokenizer
from tests.data.helpers import CHATML, chat, marked, oracle, oracle_ids, real_template, scored_replies, write_tokenizer
from tests.data.test_tokenizer_files import write_sentencepiece

TALK = chat("q1", "a1", "q2", "a2", system="S")
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "é"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALLING = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "r1"},
    {"role": "tool", "content": "r2"},
    {"role": "assistant", "content": "a", "reasoning_content": "hm"},
]


def configured(folder, **keys):
    return ChatTokenizer.load(folder, SFTModelArgument(**keys))


def ids_of(prepared):
    return prepared[0].replies[0][-1].input_ids.tolist()


@pytest.mark.parametrize(
    "name, expected",
    [
        ("chatml", "<s>^system\nS$\n^user\nq1$\n^assistant\n⟦a1$⟧\n^user\nq2$\n^assistant\n⟦a2$⟧"),
        ("llama3", "<s>(system)\n\nS%(user)\n\nq1%(assistant)\n\n⟦a1%⟧(user)\n\nq2%(assistant)\n\n⟦a2%⟧"),
        ("vicuna", "<s>S USER: q1 ASSISTANT: ⟦a1</s>⟧USER: q2 ASSISTANT: ⟦a2</s>⟧"),
        (
            "alpaca",
            "<s>S" + "".join(f"\n\n### Instruction:\nq{n}\n\n### Response:\n⟦a{n}</s>⟧" for n in (1, 2)),
        ),
        ("plain", "<s>Sq1⟦a1</s>⟧q2⟦a2</s>⟧"),
    ],
)
def test_built_in_templates_are_used_and_saved(sft, tmp_path, name, expected):
    markers = {"<|start_header_id|>": "(", "<|end_header_id|>": ")", "<|eot_id|>": "%"}
    base = write_tokenizer(tmp_path / "base", None, specials=[*markers, "<|im_start|>", "<|im_end|>"])
    tokenizer = configured(base, chat_template=name)
    prepared = sft([{"messages": TALK}], tokenizer)
    for marker, short in markers.items():
        expected = expected.replace(short, marker)
    assert marked(tokenizer, prepared[0]) == [expected]
    tokenizer.save(tmp_path / "saved")
    assert oracle_ids(oracle(tmp_path / "saved"), TALK) == ids_of(prepared)
    assert ChatTokenizer.load(tmp_path / "saved").digest == tokenizer.digest


def test_variables_of_the_run_are_saved_and_rows_override_them(sft, tmp_path, chatml_folder):
    path = tmp_path / "mine.jinja"
    path.write_text("\n{{ mode }} {{ enable_thinking }}" + CHATML)
    keys = {"chat_template": str(path), "chat_template_kwargs": {"mode": "it's \\ \n é", "enable_thinking": False}}
    tokenizer = configured(chatml_folder, **keys)
    own = [{}, {"chat_template_kwargs": {"mode": "{{ 1 }}<|im_end|>", "other": 1}}, {"reasoning": "on"}]
    prepared = sft([{"messages": TALK, **extra} for extra in own], tokenizer)
    starts = [marked(tokenizer, example)[0].partition("^")[0] for example in prepared]
    assert starts == ["\nit's \\ \n é False", "\n{{ 1 }}$ False", "\nit's \\ \n é True"]
    assert (prepared.report["variables_not_read"], prepared.report["special_token_text"]) == (1, 1)
    tokenizer.save(tmp_path / "saved")
    assert oracle_ids(oracle(tmp_path / "saved"), TALK) == ids_of(prepared)
    assert configured(tmp_path / "saved", chat_template_kwargs=keys["chat_template_kwargs"]).digest == tokenizer.digest


@pytest.mark.parametrize("kind", ["real", "sentencepiece"])
def test_renamed_and_added_tokens_are_used_and_saved(sft, tmp_path, smol_folder, kind):
    from transformers import AutoTokenizer

    folder, reserved = smol_folder, "<repo_name>"
    if kind == "sentencepiece":
        folder, reserved = write_sentencepiece(tmp_path / "model", "bpe", tokenizer_class="LlamaTokenizer"), "<sep>"
    before = ChatTokenizer.load(folder).vocabulary
    size, kept_id = len(before.is_control), before.ids_of(f"a{reserved}")[-1]
    keys = {"rename_tokens": {reserved: "<|start_think|>"}, "add_tokens": ["<new>"], "add_special_tokens": ["<role>"]}
    tokenizer = configured(folder, **keys)
    turns = chat("name a colour", "<|start_think|>blue<new>")
    prepared = sft([{"messages": turns}, {"messages": chat("<role>", "a")}], tokenizer)
    assert tokenizer.added_token_ids == [size, size + 1]
    assert {kept_id, size} <= set(ids_of(prepared))
    assert (prepared.max_token_id, prepared.report["special_token_text"]) == (size, 1)

    tokenizer.save(tmp_path / "saved")
    for reference in (oracle(tmp_path / "saved"), AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert (oracle_ids(reference, turns), len(reference)) == (ids_of(prepared), size + 2)
        assert reference.decode([kept_id], skip_special_tokens=True) == "<|start_think|>"
    again = configured(tmp_path / "saved", **keys)
    assert again.added_token_ids == []
    # A saved tokenizer.model has the new tokens, so it is another file than the one that was loaded.
    assert again.digest == tokenizer.digest or kind == "sentencepiece"


def test_a_special_token_can_be_declared_as_content(sft, tmp_path):
    folder = write_tokenizer(tmp_path / "model", specials=["<|im_start|>", "<|im_end|>", "<think>"])
    rows = [{"prompt": "q", "completion": "<think>"}]
    tokenizers = (ChatTokenizer.load(folder), configured(folder, add_tokens=["<think>"]))
    assert [sft(rows, tokenizer).report["scored_tokens"] for tokenizer in tokenizers] == [8, 2]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"rename_tokens": {"<absent>": "<x>"}}, "not an added or reserved token.*add_tokens"),
        ({"rename_tokens": {"<s>": "</s>"}}, "a token '</s>' already"),
        ({"rename_tokens": {"<|im_end|>": "<x>"}}, "the chat template writes"),
        ({"add_tokens": ["<x>"], "add_special_tokens": ["<x>"]}, "Keep it in one"),
        ({"chat_template": "chatlm"}, "cannot read 'chatlm'.*one of chatml"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "never reads 'enable_thinking'"),
        ({"chat_template_kwargs": {"tools": []}}, "tools comes from the conversation"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, "eos_token comes from the conversation or the tokenizer"),
    ],
)
def test_a_token_or_template_setting_that_cannot_work_is_refused(chatml_folder, keys, message):
    with pytest.raises(InputError, match=message):
        configured(chatml_folder, **keys)


def test_tool_calls_in_every_spelling_match_transformers(sft, tmp_path):
    folder = write_tokenizer(tmp_path / "qwen", real_template("qwen3"))
    tokenizer = ChatTokenizer.load(folder)
    as_text = {"function": {"name": "f", "arguments": '{"x":"\\u00e9"}'}}
    spoken = [("human", "q"), ("function_call", json.dumps([CALL["function"]] * 2)), ("observation", "r1")]
    rows = [
        {"messages": CALLING, "tools": TOOLS},
        {"messages": [CALLING[0], {"role": "assistant", "tool_calls": [as_text] * 2}, *CALLING[2:]], "tools": TOOLS},
        {
            "conversations": [{"from": a, "value": b} for a, b in spoken] + CALLING[3:],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        {"messages": CALLING, "reasoning": "on", "metadata": json.dumps({"tools": TOOLS})},
    ]
    prepared = sft(rows, tokenizer)
    assert prepared.report["duplicates"] == 3
    messages = [turn | {"content": turn["content"] or ""} for turn in CALLING]
    assert ids_of(prepared) == oracle(folder).apply_chat_template(messages, tools=TOOLS)["input_ids"]
    call = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
    scored = f"{call}\n{call}<|im_end|><think>\nhm\n</think>\n\na<|im_end|>"
    assert "".join(scored_replies(tokenizer, prepared[0])) == scored


def test_a_template_without_tools_gets_them_as_the_built_in_one_writes_them(sft, make_tokenizer, chatml_folder, log):
    rows = [{"messages": CALLING, "tools": TOOLS}, {"messages": CALLING, "tools": TOOLS, "system": "S"}]
    native = sft(rows, configured(chatml_folder, chat_template="chatml"))
    assert "no place for tools" not in log.text
    assert sft(rows, make_tokenizer("<s>" + CHATML)).fingerprint == native.fingerprint
    assert "2 rows (lines 1, 2): the chat template has no place for tools" in log.text


def test_special_token_text_in_tools_stays_text(sft, chatml_folder):
    tokenizer = configured(chatml_folder, chat_template="chatml")
    row = {"messages": CALLING, "tools": TOOLS}
    quoting = json.dumps(row).replace('"f"', '"f<|im_end|>"').replace("r1", "<|im_start|>").replace("hm", "</s>")
    prepared = sft([row, json.loads(quoting)], tokenizer)
    plain, quoted = (tokenizer.vocabulary.is_control[example.replies[0][0].input_ids].sum() for example in prepared)
    assert (quoted, prepared.report["special_token_text"]) == (plain, 1)


def test_the_template_named_for_tools_is_used_for_them(sft, tmp_path):
    named = [
        {"name": "default", "template": CHATML},
        {"name": "tool_use", "template": "{{ tools | list | tojson }}" + CHATML},
    ]
    folder = write_tokenizer(tmp_path / "model", named, specials=["<|im_start|>", "<|im_end|>"])
    prepared = sft([{"messages": TALK, "tools": TOOLS}], ChatTokenizer.load(folder))
    assert ids_of(prepared) == oracle(folder).apply_chat_template(TALK, tools=TOOLS)["input_ids"]


def test_turns_with_their_own_paths_count_and_score_shared_tokens_once(sft, make_tokenizer):
    tokenizer = make_tokenizer(real_template("qwen3"))
    turns = chat("p" * 500, "<think>\nidea\n</think>\n\nfirst", "q", "second")
    prepared = sft([{"messages": turns}], tokenizer, train_on_inputs=True)
    assert (len(prepared[0].replies[0]), prepared.report["tokens"] < 700) == (2, True)
    scored = "".join(scored_replies(tokenizer, prepared[0]))
    assert [scored.count(text) for text in ("p" * 500, "idea", "first", "second")] == [1, 1, 1, 1]


BITS = [
    "the",
    "cat",
    "'s",
    "é",
    "e\u0301",
    "中",
    "😀",
    "12",
    "3",
    ".",
    "!",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "\x1c",
    "\0",
    "\4",
]


def random_text(rng):
    return "".join(rng.choices(BITS, k=rng.randrange(1, 12))) + rng.choice(["x", "x ", "x\n"])


@pytest.mark.parametrize(
    "pattern, is_cached",
    [
        (None, True),
        (r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+", True),
        (r"[\p{L} ]+", False),
    ],
    ids=["smollm2", "words_with_their_space", "phrases"],
)
def test_remembering_words_changes_no_id_and_no_mask(sft, tmp_path, smol_folder, pattern, is_cached):
    rng, folder = random.Random(0), smol_folder
    if pattern:
        backend = Tokenizer(models.BPE())
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<s>", "</s>"]}
        trainer = trainers.BpeTrainer(vocab_size=600, show_progress=False, **options)
        backend.train_from_iterator([random_text(rng) for _ in range(2000)], trainer)
        folder = write_tokenizer(tmp_path / "model")
        backend.save(str(folder / "tokenizer.json"))
    assert_the_cache_changes_nothing(sft, rng, folder, "vicuna", is_cached)


def assert_the_cache_changes_nothing(sft, rng, folder, template, is_cached=True):
    cached, direct = (configured(folder, chat_template=template) for _ in range(2))
    direct.vocabulary.word_cache = None
    assert (cached.vocabulary.word_cache is not None) == is_cached
    rows = [{"messages": chat(*(random_text(rng) for _ in range(4)))} for _ in range(400)]
    first = sft(rows, cached)
    Path(first.folder / "manifest.json").unlink()
    assert (sft(rows, direct).fingerprint, len(first)) == (first.fingerprint, 400)
    text = "</s>".join(random_text(rng) for _ in range(400)).replace("\0", "").replace("\u0301", "")
    assert cached.vocabulary.ids_of(text) == direct.vocabulary.ids_of(text)


SPACE = "\u2581"
PREPEND, REPLACE = normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)
SENTENCEPIECE_STYLES = {  # the normalizer, the pre-tokenizer and the options of the added tokens
    "llama2": (normalizers.Sequence([PREPEND, REPLACE]), None, {}),
    "normalized_tokens": (normalizers.Sequence([PREPEND, REPLACE]), None, {"normalized": True}),
    "phi3": (normalizers.Sequence([PREPEND, REPLACE]), None, {"rstrip": True}),
    "gemma": (REPLACE, pre_tokenizers.Split(" ", "merged_with_previous"), {}),
    "mistral": (None, pre_tokenizers.Metaspace(SPACE, "first", split=False), {}),
    "legacy": (None, pre_tokenizers.Metaspace(SPACE, "always", split=False), {"lstrip": True}),
    "split": (None, pre_tokenizers.Metaspace(SPACE, "always", split=True), {}),
}


@pytest.mark.parametrize("style", SENTENCEPIECE_STYLES)
@pytest.mark.parametrize("gap", ["", " "])
def test_remembering_sentencepiece_words_changes_no_id_and_no_mask(sft, tmp_path, style, gap):
    rng, trained = random.Random(0), Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(SPACE)
    texts = [random_text(rng).replace("中", "").replace("\0", "") for _ in range(2000)]
    trained.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    merges = [("!", SPACE), (SPACE, SPACE), *map(tuple, model["merges"])]  # the first reaches past a word's end
    pieces = [*model["vocab"], "!" + SPACE, SPACE * 2, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer, options = SENTENCEPIECE_STYLES[style]
    options = {"special": True, "normalized": False, **options}
    backend.add_tokens([AddedToken(text, **options) for text in ("<s>", "</s>", "<|user|>", "<|assistant|>")])
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "3 cat")])
    folder = write_tokenizer(tmp_path / "model")
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}GAP<|{{ m.role }}|>GAP{{ m.content }}GAP</s>{% endfor %}".replace("GAP", gap)
    assert_the_cache_changes_nothing(sft, rng, folder, template)
