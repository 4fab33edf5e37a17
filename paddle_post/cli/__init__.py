"""The `paddle-post` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from paddle_post.arguments import TASKS
from paddle_post.cli import task_commands, train_command
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.log import show_messages
from paddle_post.common.runtime import own_process

# These take a task's settings.
_TASK_COMMANDS = {
    **{name: task.summary for name, task in TASKS.items()},
    "train": "Train the task that a config's stage names, with a rank for each visible GPU.",
    "preprocess": "Tokenise and store the data and write data_report.json. Loads no weights.",
    "inspect": "Show examples as the model will see them, with the scored tokens marked.",
    "score": "Write the model's log-probs, or its rewards, for each example of the training file.",
}
# Each of these has a module, `<name>_command`, with `add_arguments` and `run`.
_OTHER_COMMANDS = {
    "plan": "List the parallel layouts that fit a job into memory.",
    "doctor": "Check this machine: the installation, every op, the ranks' collectives, and a job in miniature.",
    "convert": "Convert a model or a checkpoint.",
    "merge-lora": "Write an adapter and its base as one plain model.",
    "generate": "Sample replies from a model, or from two side by side.",
    "sample": "Write groups of replies for a file of prompts, with any rewards, as data for dpo, kto, rm or sft.",
    "compare": "Score several models' replies to the same prompts, and say which is better.",
    "evaluate": "Run lm-eval tasks on one model or several.",
    "report": "Write one HTML page about runs.",
}
_COMMANDS = _TASK_COMMANDS | _OTHER_COMMANDS


def program(argv: Sequence[str] | None = None) -> int:
    """Like `main`, for a process that exits afterwards."""
    own_process()
    return main(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a run that could not continue."""
    show_messages()
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _dispatch(argv: list[str]) -> None:
    listing = "\n".join(f"  {name:<12}{text}" for name, text in _COMMANDS.items())
    top = argparse.ArgumentParser(
        prog="paddle-post",
        usage="paddle-post COMMAND ...",
        epilog=f"commands:\n{listing}\n\n`paddle-post COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    top.add_argument("--version", action="version", version=f"paddle-post {_version()}")
    command = top.parse_args(argv[:1] or ["--help"]).command
    if command in TASKS:
        task_commands.run("train", argv, _COMMANDS[command])
    elif command == "train":
        train_command.run(argv[1:], _COMMANDS[command])
    elif command in _TASK_COMMANDS:
        task_commands.run(command, argv[1:], _COMMANDS[command])
    else:
        _run_other(command, argv[1:])


def _version() -> str:
    try:
        return metadata.version("paddle-post")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _run_other(command: str, argv: list[str]) -> None:
    module = import_module(f"paddle_post.cli.{command.replace('-', '_')}_command")
    takes_settings = command in ("plan", "doctor", "sample")
    parser = argparse.ArgumentParser(
        prog=f"paddle-post {command}", description=_COMMANDS[command], allow_abbrev=not takes_settings
    )
    module.add_arguments(parser)
    if takes_settings:
        options, rest = parser.parse_known_args(argv)
        options.rest = rest
    else:
        options = parser.parse_args(argv)
    module.run(options)
