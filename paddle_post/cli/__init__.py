"""The `paddle-post` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from paddle_post.arguments import TASKS
from paddle_post.cli import convert_command, task_commands
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.log import show_messages

_COMMANDS = {
    "dpo": "Train on preferences with DPO.",
    "sft": "Train on conversations or text.",
    "preprocess": "Tokenise and store the data and write data_report.json. Loads no weights.",
    "inspect": "Show examples as the model will see them, with the scored tokens marked.",
    "score": "Write the model's log-probs for each example of the training file.",
    "convert": "Convert a model or a checkpoint.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a run that could not go on."""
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
    command = top.parse_args(argv[:1]).command
    if command == "convert":
        parser = argparse.ArgumentParser(prog="paddle-post convert", description=_COMMANDS[command])
        convert_command.add_arguments(parser)
        convert_command.run(parser.parse_args(argv[1:]))
    elif command in TASKS:
        task_commands.run("train", argv, _COMMANDS[command])
    else:
        task_commands.run(command, argv[1:], _COMMANDS[command])
