"""The flags of `generate`, some of which `compare` shares."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.tool_options import TOOL_LIMITS, ToolOptions
from paddle_post.cli.model_flags import add_model_flags, at_least, from_flags, seconds, some_text
from paddle_post.cli.row_flags import add_row_flags, given_row_flags, row_options
from paddle_post.common.errors import InputError
from paddle_post.common.files import make_folder
from paddle_post.common.ownership import json_lines, refuse_foreign_output
from paddle_post.common.ranks import launched_ranks
from paddle_post.data.formats.generated import EPISODE_KEY, GENERATED_KEYS, LOGPROBS_KEY, REQUEST_KEYS

if TYPE_CHECKING:
    from paddle_post.episodes.toolbox import Toolbox
    from paddle_post.evaluation.prompt_files import Question
    from paddle_post.evaluation.replies import ReplyGenerator
    from paddle_post.inference.model import LanguageModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With neither --prompt nor --prompts, it chats. Several models are shown side by side."
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt", action="append", metavar="TEXT", help="A user's message. May be repeated.")
    add("--prompts", type=Path, metavar="FILE", help="A .txt with one prompt per line, or rows as in training data.")
    add = parser.add_argument
    add("--raw", action="store_true", help="Continue the text as it is, without the chat template.")
    add("--output", type=Path, metavar="FILE", help="Write the replies as JSON Lines instead.")
    with_top = "Add each token's log-prob to --output, and the N likeliest tokens in its place. Default N: 0."
    add("--logprobs", nargs="?", const=0, type=at_least(0), metavar="N", help=with_top)
    add_generation_flags(parser, "sampling; the defaults are the model's generation config", seed="a new one each time")


def add_generation_flags(parser: argparse.ArgumentParser, sampling_title: str, seed: str) -> None:
    add = parser.add_argument
    add("--system", type=some_text, metavar="TEXT", help="A system message.")
    add("--max_new_tokens", type=at_least(1), metavar="N", help="Default: 512.")
    add("--stop", action="append", type=some_text, metavar="TEXT", help="End a reply before this. May be repeated.")
    add = parser.add_argument_group(sampling_title).add_argument
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token.")
    add("--top_k", type=int, metavar="K", help="Draw from the K likeliest tokens; 0 for all.")
    add("--top_p", type=float, metavar="P", help="Draw from the likeliest tokens that add up to P.")
    add("--min_p", type=float, metavar="P", help="Keep tokens with at least P times the highest probability.")
    add("--repetition_penalty", type=float, metavar="R", help="Above 1, it lowers the tokens that have occurred.")
    add("--num_samples", type=at_least(1), metavar="N", help="Replies to each prompt. Default: 1.")
    add("--seed", type=at_least(0), metavar="N", help=f"Default: {seed}.")
    add, keys = parser.add_argument_group("tools").add_argument, KEYS["grpo"]
    add("--tools", nargs="+", action="extend", metavar="FILE:FUNCTION", help=keys["tools"].help)
    add("--environment_factory", metavar="FILE:CLASS", help=keys["environment_factory"].help)
    for name in TOOL_LIMITS:
        default = f" Default: {keys[name].default:g}." if keys[name].default else ""
        kind = seconds if name == "tool_timeout" else at_least(int(name == "tool_concurrency"))
        add(f"--{name}", type=kind, metavar="N", help=keys[name].help + default)
    add_row_flags(parser)
    add_model_flags(parser)


def toolbox_of(args: argparse.Namespace) -> "Toolbox | None":
    from paddle_post.episodes.toolbox import Toolbox  # not needed for --help

    try:
        tools = [entry for word in args.tools or () for entry in KEYS["grpo"]["tools"].convert(word) or ()]
        factory = KEYS["grpo"]["environment_factory"].convert(args.environment_factory)
    except ValueError as error:
        raise InputError(f"--tools or --environment_factory {error}") from None
    options = from_flags(ToolOptions, args, tools=tools, environment_factory=factory)
    if not options.has_tools and (given := [name for name in TOOL_LIMITS if getattr(args, name) is not None]):
        raise InputError(f"--{given[0]} needs --tools or --environment_factory. Give one, or remove the flag.")
    return Toolbox.of(options)


def reply_generators(
    args: argparse.Namespace,
    toolboxes: Sequence["Toolbox | None"],
    loaded: Mapping[int, "LanguageModel"] = {},
    **overrides: Any,
) -> list["ReplyGenerator"]:
    """`toolboxes` has one for each model. `loaded` has the models that are in memory already, by their place."""
    from paddle_post.evaluation.replies import GenerationOptions, ReplyGenerator  # not needed for --help
    from paddle_post.inference.model import InferenceOptions, LanguageModel

    settings, options = from_flags(GenerationOptions, args, **overrides), from_flags(InferenceOptions, args)
    models = (loaded.get(place) or LanguageModel(name, options) for place, name in enumerate(args.models))
    return [ReplyGenerator(model, settings, toolbox) for model, toolbox in zip(models, toolboxes, strict=True)]


def run(args: argparse.Namespace) -> None:
    from paddle_post.evaluation import console  # not needed for --help

    generators, questions = prepare(args)
    if questions:
        console.answer(generators, questions, args.output)
    else:
        console.chat(generators)


def prepare(
    args: argparse.Namespace, loaded: Mapping[int, "LanguageModel"] = {}
) -> tuple[list["ReplyGenerator"], list["Question"]]:
    """Checks the flags, reads the prompts and finds the models. A chat has no questions yet."""
    from paddle_post.evaluation.console import typed_turn  # not needed for --help
    from paddle_post.evaluation.prompt_files import Question, read_questions
    from paddle_post.inference.sampling import SAMPLING_KEYS

    _refuse_conflicts(args)
    if launched_ranks() > 1 and not (args.prompt or args.prompts):
        raise InputError("Launched ranks cannot read a chat from the terminal. Give --prompt or --prompts.")
    toolboxes = [toolbox_of(args) for _ in args.models]  # in a chat, each model keeps its environment
    questions = []
    if args.prompts:
        tools = toolboxes[0].offered if toolboxes[0] else None
        questions = read_questions(args.prompts.expanduser(), args.raw, row_options(args), bool(tools), tools)
    for number, text in enumerate(args.prompt or (), 1):
        questions.append(Question((typed_turn(text, "--prompt"),), "--prompt", number))
    generators = reply_generators(args, toolboxes, loaded, sampling={key: getattr(args, key) for key in SAMPLING_KEYS})
    if args.output:
        make_folder(args.output.parent, "--output")
    return generators, questions


def _refuse_conflicts(args: argparse.Namespace) -> None:
    for flag in ("system", "chat_template", "chat_template_kwargs", "tools", "environment_factory"):
        if args.raw and getattr(args, flag):
            raise InputError(f"--{flag} needs the chat template, which --raw leaves out. Remove one of them.")
    if not args.prompts and (given := given_row_flags(args)):
        raise InputError(f"--{next(iter(given))} is for the rows of --prompts. Give that file, or remove it.")
    for flag in ("raw", "output", "num_samples"):
        if getattr(args, flag) and not (args.prompt or args.prompts):
            raise InputError(f"--{flag} is not for a chat. Give --prompt or --prompts.")
    if args.logprobs is not None and not args.output:
        raise InputError("--logprobs are written to a file, as only the reply is printed. Give --output.")
    if args.output and args.prompts and args.output.resolve() == args.prompts.expanduser().resolve():
        raise InputError(f"--output: {args.output} is the file of prompts. Give another file.")
    if args.output:
        refuse_foreign_output(
            args.output, json_lines(lambda keys: keys - {*REQUEST_KEYS, EPISODE_KEY, LOGPROBS_KEY} == {*GENERATED_KEYS})
        )
