"""Small tokenizers and rows for the data tests."""

import importlib.util
import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from paddle_post.data import render_example

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PAIR = {"prompt": "Name a colour.", "chosen": "Blue.", "rejected": "Seven."}


def real_template(name):
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def write_tokenizer(folder, template=CHATML, specials=None, plain_tokens=(), merges=(), **config):
    """A token a byte, so that lengths can be counted by eye. Like Llama's, it adds BOS when asked."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    if specials is None:
        markers = re.findall(r"<\|?[\w\uff5c\u2581]+\|?>|\[/?[A-Z_]+\]", template or "")
        specials = sorted({marker for marker in markers if "think" not in marker})
    backend.add_special_tokens(["<s>", "</s>", *specials])
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain_tokens])
    bos = ("<s>", backend.token_to_id("<s>"))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*contents, system=None):
    turns = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def text_of(tokenizer, path):
    return tokenizer.vocabulary.decode(path.input_ids.tolist())


def scored_text(tokenizer, path):
    return tokenizer.vocabulary.decode(path.input_ids[path.scored].tolist())


def scored_replies(tokenizer, example):
    return [scored_text(tokenizer, path) for reply in example.replies for path in reply]


def oracle(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def oracle_ids(reference, messages):
    return reference.apply_chat_template(messages)["input_ids"]


def exchanges(count, tag="q"):
    return [{"prompt": f"{tag}{number}", "completion": f"a{number}"} for number in range(count)]


def marked(tokenizer, example):
    """Each path as `inspect` shows it, with ChatML's markers shortened."""
    paths = re.split(r"^--- .*\n", render_example(example, tokenizer, colour=False) + "\n", flags=re.MULTILINE)[1:]
    return [path.replace("<|im_start|>", "^").replace("<|im_end|>", "$").removesuffix("\n") for path in paths]
