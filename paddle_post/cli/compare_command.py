"""The flags of `compare`, and the checks that are made before any model loads."""

import argparse
import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.cli.generate_command import add_generation_flags, reply_generators, toolbox_of
from paddle_post.cli.model_flags import (
    add_cache_flags,
    at_least,
    cache_dir_of,
    from_flags,
    seconds,
    some_text,
)
from paddle_post.cli.row_flags import given_row_flags, row_options
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import atomic_file, make_folder, write_json
from paddle_post.common.log import logger
from paddle_post.common.ownership import marked, refuse_foreign_output
from paddle_post.common.ranks import Ranks, launched_rank

if TYPE_CHECKING:
    from paddle_post.episodes.toolbox import Toolbox
    from paddle_post.evaluation.compare.judges import Judge
    from paddle_post.evaluation.prompt_files import Question

_ENDPOINT_FLAGS = ("judge_model", "judge_timeout", "judge_concurrency")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no reward and no judge, the score is agreement."
    add, keys = parser.add_argument, KEYS["grpo"]
    about = "Rows as in training data, a .txt with one prompt per line, or a run's folder for its dev set."
    add("--prompts", type=Path, metavar="FILE", required=True, help=about)
    add("--output", type=Path, metavar="FILE", required=True, help="The JSON file. An .html page goes beside it.")
    about = "What each model is compared with: the first (default), or the previous one, as suits stages of training."
    add("--against", choices=("first", "previous"), help=about)
    add_cache_flags(parser, "replies and verdicts")

    add = parser.add_argument_group("rewards").add_argument
    add("--reward_funcs", nargs="+", action="extend", metavar="REWARD", help=keys["reward_funcs"].help)
    add("--reward_weights", nargs="+", metavar="WEIGHT", help="One for each reward. Adds their weighted total.")
    add("--reward_kwargs", type=some_text, metavar="JSON", help=keys["reward_kwargs"].help)
    add("--reward_pattern", type=some_text, metavar="REGEX", help=keys["reward_pattern"].help)
    add("--reward_length", type=at_least(1), metavar="N", help=keys["reward_length"].help)
    add("--field_answer", type=some_text, metavar="FIELD", help=keys["field_answer"].help)

    add = parser.add_argument_group("a judge, who is asked in both orders").add_argument
    add("--judge", type=some_text, metavar="MODEL|URL", help="A chat model, or an OpenAI-compatible base URL.")
    add("--judge_criteria", type=some_text, metavar="TEXT", help="The question, as in 'Which reply is more polite?'")
    add("--judge_model", type=some_text, metavar="NAME", help="The server's model. Its key is read from JUDGE_API_KEY.")
    add("--judge_timeout", type=seconds, metavar="SECONDS", help="For each of three tries. Default: 120.")
    add("--judge_concurrency", type=at_least(1), metavar="N", help="Questions at once. Default: 4.")
    add_generation_flags(parser, "sampling; without --temperature, the models take the likeliest tokens", seed="0")


def run(args: argparse.Namespace) -> None:
    from paddle_post.report.comparison import comparison_text  # not needed for --help

    results = comparison(args)
    if launched_rank() == 0:
        print(comparison_text(results))


def comparison(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the results on every rank, and writes them if there is an `output`."""
    from paddle_post.episodes.toolbox import rewards_with  # not needed for --help
    from paddle_post.evaluation.compare.job import ComparisonJob
    from paddle_post.inference.sampling import SAMPLING_KEYS

    output = args.output and args.output.expanduser()
    page = output and _check_output(output)
    _refuse_idle_flags(args)
    cache_dir = cache_dir_of(args)
    toolbox = toolbox_of(args)
    questions = _questions(args, toolbox)
    options = _reward_options(args, questions, bool(toolbox and toolbox.rewards))
    with ExitStack() as stack:
        rewards = (
            stack.enter_context(closing(rewards_with(toolbox, options, args.device or "auto"))) if options else None
        )
        sampling = {key: getattr(args, key) for key in SAMPLING_KEYS} | {"temperature": args.temperature or 0.0}
        seed = (args.seed or 0) if args.temperature else args.seed
        generators = reply_generators(args, [toolbox] * len(args.models), sampling=sampling, seed=seed)
        ranks = generators[0].model.ranks
        judge = _judge(args, cache_dir, ranks)
        if output:
            make_folder(output.parent, "--output")
        job = ComparisonJob(
            generators=generators,
            rewards=rewards,
            with_total=bool(args.reward_weights),
            judge=judge,
            cache_dir=cache_dir,
            against=args.against or "first",
        )
        results = job.run(questions)
    if output:
        ranks.leader(lambda: _write(results, output, page))
    return results


def _holds_comparison(file: BinaryIO) -> bool:
    start = file.read(1024)  # a large file of another kind is not read further
    return b'"models"' in start and "rows_too_long" in json.loads(start + file.read())


def _check_output(output: Path) -> Path:
    """Returns the page's path. Only an earlier comparison may be replaced."""
    from paddle_post.report.comparison import PAGE_OPENING

    if output.is_dir() or output.suffix.lower() == ".html":
        raise InputError(f"--output: {output} is not a name for a JSON file. Give one; the page goes beside it.")
    page = output.with_suffix(".html") if output.suffix.lower() == ".json" else Path(f"{output}.html")
    refuse_foreign_output(output, _holds_comparison, another="name")
    refuse_foreign_output(page, marked(PAGE_OPENING, within=1024), another="name")
    return page


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    from paddle_post.evaluation.compare.endpoint import is_url

    needs = {
        **dict.fromkeys(_ENDPOINT_FLAGS, ("a URL as --judge", is_url(args.judge or ""))),
        **dict.fromkeys(
            ("reward_weights", "reward_kwargs", "reward_pattern", "reward_length"),
            ("--reward_funcs", args.reward_funcs),
        ),
        "judge_criteria": ("--judge", args.judge),
        **dict.fromkeys(("judge", "against"), ("two models or more", len(args.models) > 1)),
    }
    for flag, (what, is_there) in needs.items():
        if getattr(args, flag) is not None and not is_there:
            raise InputError(f"--{flag} needs {what}. Give that, or remove the flag.")


def _questions(args: argparse.Namespace, toolbox: "Toolbox | None") -> list["Question"]:
    from paddle_post.arguments.tasks import GRPODataArgument
    from paddle_post.evaluation.compare.held_out import held_out_questions
    from paddle_post.evaluation.prompt_files import read_questions

    path = args.prompts.expanduser()
    if not path.is_dir():
        options = GRPODataArgument(**vars(row_options(args)), field_answer=args.field_answer)
        return read_questions(path, options=options, for_rewards=True, tools=toolbox.offered if toolbox else None)
    if given := [*given_row_flags(args), *["field_answer"] * bool(args.field_answer)]:
        raise InputError(f"--{given[0]} is for a file. A run's dev set is read as the run read it; remove the flag.")
    return held_out_questions(path, toolbox)


def _reward_options(
    args: argparse.Namespace, questions: list["Question"], environments_reward: bool
) -> RewardOptions | None:
    def listed(flag: str) -> Any:
        """Each word may be a list itself, as training takes them."""
        try:
            return [item for word in getattr(args, flag) or () for item in KEYS["grpo"][flag].convert(word) or ()]
        except ValueError as error:
            raise InputError(f"--{flag} {error}") from None

    if args.reward_funcs:
        weights = listed("reward_weights") or None
        try:
            keywords = KEYS["grpo"]["reward_kwargs"].convert(args.reward_kwargs)
        except ValueError as error:
            raise InputError(f"--reward_kwargs {error}") from None
        return from_flags(
            RewardOptions, args, reward_funcs=listed("reward_funcs"), reward_weights=weights, reward_kwargs=keywords
        )
    if environments_reward:
        return RewardOptions()
    if args.judge:
        return None
    rows = [question.prompt for question in questions if question.prompt]
    names = ["tool_call_match"] * any(row.calls for row in rows) + ["agreement"] * any(row.answer for row in rows)
    if names:
        message = "The replies are scored against the file's, by %s. See --reward_funcs and --judge for other scores."
        logger.info(message, " and ".join(names))
        return RewardOptions(reward_funcs=names)
    logger.warning("Nothing scores the replies, as the rows have no answers. Give --reward_funcs or --judge.")
    return None


def _judge(args: argparse.Namespace, cache_dir: Path | None, ranks: Ranks) -> "Judge | None":
    from paddle_post.evaluation.compare.endpoint import EndpointJudge, EndpointOptions, is_url
    from paddle_post.evaluation.compare.judges import LocalJudge
    from paddle_post.inference.model import InferenceOptions

    if not args.judge:
        return None
    if is_url(args.judge):
        return EndpointJudge(from_flags(EndpointOptions, args), args.judge_criteria, cache_dir, ranks)
    shared = argparse.Namespace(**{key: getattr(args, key) for key in ("device", "dtype", "tensor_parallel_degree")})
    return LocalJudge(args.judge, from_flags(InferenceOptions, shared), args.judge_criteria, cache_dir)


def _write(results: dict[str, Any], output: Path, page: Path) -> None:
    from paddle_post.report.comparison import comparison_page

    try:
        write_json(output, results)
        with atomic_file(page) as file:
            file.write(comparison_page(results).encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"Cannot write {output} and its page: {error.strerror}.") from None
    logger.info("The figures are in %s, and the replies side by side in %s", output, page)
