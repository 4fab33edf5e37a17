"""The commands that take a task and its settings. Each imports only what it needs."""

import argparse
import datetime
import os
from pathlib import Path

from paddle_post.arguments import TASKS, Settings, load_settings, settings_help
from paddle_post.common.errors import InputError
from paddle_post.common.ownership import json_lines, refuse_foreign_output
from paddle_post.objectives.base import TEACHER_MEASURES

# The keys of the lines that each command writes, by which its earlier output is recognized.
_SCORE_KEYS = {"row", "logps", "rewards", "tokens", "replies", "model", "prompt_row", "sample", "cut_off"}
_SCORE_KEYS |= {"divergences", *TEACHER_MEASURES}
_INSPECT_KEYS = {"row", "paths", "source", "ranks", "weight", "margin", "label", "prompt", "columns", "answer"}


def run(command: str, argv: list[str], description: str) -> None:
    """`argv` starts with the task."""
    task = argv[0] if argv and argv[0] in TASKS else None
    parser = argparse.ArgumentParser(
        prog=f"paddle-post {task if command == 'train' else command + ' TASK'}",
        usage="%(prog)s [CONFIG ...] [--configs NAME ...] [--KEY VALUE ...]",
        description=description + ("" if command == "train" else f" TASK is one of: {', '.join(TASKS)}."),
        epilog=settings_help(task or "dpo").replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if command == "inspect":
        parser.add_argument("--json", type=Path, metavar="FILE", help="Also write every example's ids and masks.")
        parser.add_argument("--rows", type=int, default=3, metavar="N", help="How many examples to show. Default: 3.")
    if command == "score":
        parser.add_argument("--output", type=Path, metavar="FILE", required=True, help="The JSON Lines file to write.")
    options, rest = parser.parse_known_args(argv[1:] if task else argv)
    if task is None:
        raise InputError(f"`paddle-post {command}` needs a task first, one of: {', '.join(TASKS)}.")
    if command == "score" and TASKS[task].trains_on_rewards:
        raise InputError(
            f"`score` needs replies, and {task} reads only prompts. `paddle-post sample` writes rewarded replies to "
            "them, and `score dpo` gives the log-probs of that file."
        )
    settings = load_settings(rest, task)
    config_files = list(map(Path, filter(os.path.isfile, rest)))

    if command == "train":
        from paddle_post.training.launch import train

        train(settings, config_files=config_files)
    elif command == "score":
        from paddle_post.training.scoring.score import score

        _refuse_overwriting(options.output, "--output", _SCORE_KEYS, settings, config_files)
        score(settings, options.output)
    elif command == "inspect":
        from paddle_post.cli.data_commands import inspect

        _refuse_overwriting(options.json, "--json", _INSPECT_KEYS, settings, config_files)
        inspect(settings, datetime.date.today(), options.json, options.rows)
    else:
        _preprocess(settings, config_files)


def _preprocess(settings: Settings, config_files: list[Path]) -> None:
    from paddle_post.cli.data_commands import preprocess
    from paddle_post.run.folder import RunFolder
    from paddle_post.run.inputs import Inputs

    folder = RunFolder(settings.output_dir)
    model_folder = Path(settings.model.model_name_or_path).expanduser()
    folder.refuse_inputs(Inputs(settings, config_files, [model_folder]), folder.report_paths())
    if not folder.holds_run and not settings.training.overwrite_output_dir:
        folder.refuse_foreign(folder.report_paths())
    held = folder.identity
    datasets = preprocess(settings, datetime.date.fromisoformat(held.date) if held else datetime.date.today())
    same_data = held and datasets.train and held.steps["data"] == datasets.train.fingerprint
    if folder.holds_run and not same_data and not settings.training.overwrite_output_dir:
        raise folder.refusal(["the training examples"] if held else [])
    folder.write_reports(datasets)


def _refuse_overwriting(
    target: Path | None, flag: str, keys: set[str], settings: Settings, config_files: list[Path]
) -> None:
    from paddle_post.run.inputs import Inputs

    if target is None or not target.exists():
        return
    if Inputs(settings, config_files, []).name_of(target):
        raise InputError(f"{flag}: {target} is one of this command's inputs. Give another file.")
    refuse_foreign_output(target, json_lines(lambda found: {"row"} < found <= keys), flag)
