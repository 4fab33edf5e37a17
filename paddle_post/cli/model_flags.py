"""The flags of the commands that take a model."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from paddle_post.common.quantization import INT8, NF4, UNQUANTIZED

DTYPES = ("float32", "bfloat16", "float16")
Options = TypeVar("Options")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="A model, checkpoint or LoRA adapter: a folder or a hub name."
    )
    add = parser.add_argument_group("the model").add_argument
    add_revision_flag(add)
    add("--device", choices=("auto", "cpu", "gpu"), help="Default: auto.")
    add("--dtype", choices=DTYPES, help="Default: float32 on a CPU, bfloat16 on a GPU.")
    add_quantization_flag(add)
    add("--tensor_parallel_degree", type=at_least(1), metavar="N", help="Launched ranks that split it. Default: 1.")
    add("--batch_size", type=at_least(1), metavar="N", help="Replies generated at once. Default: 32.")
    add("--max_length", type=at_least(2), metavar="N", help="The context, in tokens. Default: the model's.")
    add("--tokenizer_name_or_path", metavar="MODEL", help="Take the tokenizer and chat template from here instead.")
    add("--chat_template", metavar="NAME", help="chatml, llama3, vicuna, alpaca, plain, or a Jinja file.")
    add("--chat_template_kwargs", type=keys_and_values, metavar="K=V,...", help="As in enable_thinking=false; or JSON.")


def add_revision_flag(add: Callable[..., object]) -> None:
    about = "The branch, tag or commit of the hub model; or of the base, where that is given or an adapter is a folder."
    add("--model_revision", type=some_text, metavar="REVISION", help=about)


def add_quantization_flag(add: Callable[..., object]) -> None:
    about = "Round the projections to 4 or 8 bits. Default: as an adapter was trained, or a checkpoint published."
    add("--weight_quantize_algo", choices=(NF4, INT8, UNQUANTIZED), help=about)


def add_cache_flags(parser: argparse.ArgumentParser, what: str) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--cache_dir", type=Path, metavar="FOLDER", help=f"Where {what} are kept. Default: the user's cache folder.")
    add("--no_cache", action="store_true", help=f"Neither read nor keep {what}.")


def cache_dir_of(args: argparse.Namespace) -> Path | None:
    return None if args.no_cache else (args.cache_dir or user_cache_path("paddle-post")).expanduser()


def from_flags(kind: type[Options], args: argparse.Namespace, **others: Any) -> Options:
    """Builds a dataclass from the flags that have its fields' names. Flags that were not given keep its defaults."""
    values = {field.name: getattr(args, field.name, None) for field in fields(kind)} | others  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if value is not None})


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and int(text) >= lowest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return whole_number


def number(description: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if is_valid(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not {description}")

    return parse


seconds = number("a number of seconds, above 0 and up to a day", lambda value: 0 < value <= 86400)


def some_text(text: str) -> str:
    if not text or text.encode(errors="replace").decode() != text:
        raise argparse.ArgumentTypeError("it is empty, or not UTF-8")
    return text


def keys_and_values(text: str) -> dict[str, Any]:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return {key.strip(): _value(value) for key, value in (item.split("=", 1) for item in text.split(","))}
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"{text[:200]!r} is neither KEY=VALUE,KEY=VALUE nor a JSON object") from None


def _value(text: str) -> Any:
    word = text.strip().lower()
    if word in ("yes", "no", "on", "off"):  # as text, they would all count as true
        raise argparse.ArgumentTypeError(f'write true or false for {text!r}; or, for the text, {{"KEY": "{text}"}}')
    try:
        return json.loads(word if word in ("true", "false") else text)
    except ValueError:
        return text
