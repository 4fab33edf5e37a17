"""Loading and saving tokenizer folders."""

import io
import json
import os

import pytest
import sentencepiece

from paddle_post.common.errors import InputError
from paddle_post.data import TOKENIZER_FILES, ChatTokenizer
from tests.data.helpers import CHATML, PAIR, chat, oracle, oracle_ids, scored_replies, text_of, write_tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"


def write_sentencepiece(folder, model_type, **config):
    words = ["name", "a", "colour", "blue", "seven", "user", "assistant", "the", "sky", "is", "green", "grass"]
    lines = [" ".join(words[i * j % len(words)] for j in range(1, 9)) for i in range(60)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=model_type,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["<sep>"],
        minloglevel=2,
        num_threads=1,
    )
    size = len(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()))
    added = {str(size): {"content": "<|turn|>", "special": True, "normalized": False}}
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "config.json").write_text('{"model_type": "llama"}')
    config = {**named, "added_tokens_decoder": added, "chat_template": TEMPLATE, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "model_type, config",
    [
        ("bpe", {"tokenizer_class": "LlamaTokenizer"}),
        ("bpe", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("bpe", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("bpe", {}),
        ("unigram", {}),
        ("unigram", {"legacy": False}),
    ],
)
def test_sentencepiece_matches_transformers(run, tmp_path, model_type, config):
    from transformers import AutoTokenizer

    folder = write_sentencepiece(tmp_path / "model", model_type, **config)
    tokenizer, reference = ChatTokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    sides = [chat("name  a colour <sep> 色", reply) for reply in ("the sky is blue", " seven\n")]
    prepared = run([{"chosen": sides[0], "rejected": sides[1]}, {**PAIR, "chosen": "a </s> b <|turn|> c"}], tokenizer)
    assert [path.input_ids.tolist() for (path,) in prepared[0].replies] == [oracle_ids(reference, s) for s in sides]
    assert scored_replies(tokenizer, prepared[0])[0].lstrip() == "the sky is blue</s>"

    (quoting,), (plain,) = prepared[1].replies
    control = tokenizer.vocabulary.is_control
    assert control[quoting.input_ids].sum() == control[plain.input_ids].sum() == 5
    assert text_of(tokenizer, quoting) == text_of(tokenizer, plain).replace("Seven.", "a </s> b <|turn|> c")


@pytest.mark.parametrize("place", ["config", "named", "jinja", "json"])
def test_the_template_is_found_and_saved(run, tmp_path, place):
    in_config = {
        "config": TEMPLATE,
        "named": [{"name": "tool_use", "template": CHATML}, {"name": "default", "template": TEMPLATE}],
        "jinja": CHATML,  # the file wins
    }
    source = write_tokenizer(tmp_path / "source", in_config.get(place), specials=["<|turn|>"])
    if place in ("jinja", "json"):
        text = TEMPLATE if place == "jinja" else json.dumps({"chat_template": TEMPLATE})
        (source / f"chat_template.{place}").write_text(text)
    links, saved = tmp_path / "links", tmp_path / "saved"
    links.mkdir()
    for file in source.iterdir():
        file.chmod(0o444)
        (links / file.name).symlink_to(file)
    saved.mkdir()
    (saved / "chat_template.jinja").write_text("left by another model")

    ChatTokenizer.load(links).save(saved)
    assert set(os.listdir(saved)) <= set(TOKENIZER_FILES)
    assert all(not file.is_symlink() and file.stat().st_mode & 0o200 for file in saved.iterdir())
    tokenizer = ChatTokenizer.load(saved)
    (path,), _ = run([PAIR], tokenizer)[0].replies
    assert text_of(tokenizer, path) == "<s><|turn|>user\nName a colour.</s><|turn|>assistant\nBlue.</s>"
    assert path.input_ids.tolist() == oracle_ids(oracle(saved), chat(PAIR["prompt"], PAIR["chosen"]))


def test_truncation_saved_in_the_tokenizer_is_not_applied(run, tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer")
    content = json.loads((folder / "tokenizer.json").read_bytes())
    content["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    assert run([PAIR], ChatTokenizer.load(folder)).fingerprint == run([PAIR]).fingerprint


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("tokenizer.json", None, "neither tokenizer.json nor tokenizer.model"),
        ("tokenizer.json", b'{"model"', "Cannot load .*tokenizer.json"),
        ("tokenizer_config.json", b"[", "tokenizer_config.json does not hold a JSON object"),
        ("added_tokens.json", b'{"<new>": 999}', "'<new>' is declared as id 999"),
        ("chat_template.jinja", b"\xff", "not UTF-8"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, message):
    path = write_tokenizer(tmp_path) / name
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        ChatTokenizer.load(tmp_path)


def test_paddlenlps_name_for_the_sentencepiece_file(tmp_path):
    folder = write_sentencepiece(tmp_path / "model", "bpe")
    expected = ChatTokenizer.load(folder).digest
    (folder / "tokenizer.model").rename(folder / "sentencepiece.bpe.model")
    assert ChatTokenizer.load(folder).digest == expected
