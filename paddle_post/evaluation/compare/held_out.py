"""The prompts that a run was evaluated on, and never trained on."""

import datetime
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from paddle_post.arguments import ModelArgument, load_settings
from paddle_post.common.errors import InputError
from paddle_post.data import load_datasets
from paddle_post.data.conversation import Message
from paddle_post.data.sources import dev_sources, train_sources
from paddle_post.episodes.toolbox import Toolbox
from paddle_post.evaluation.prompt_files import Question, questions_of_rows
from paddle_post.run.folder import RunFolder


def held_out_questions(folder: Path, toolbox: Toolbox | None = None) -> list[Question]:
    identity = RunFolder(folder).identity
    if identity is None:
        raise InputError(f"--prompts: {folder} is a folder that holds no run. Give a file, or a run's output_dir.")
    settings = load_settings([str(folder / "args.json")], identity.steps["task"])
    data = settings.data
    if not (settings.evaluates or data.dev_fraction):
        raise InputError(f"--prompts: the run in {folder} had no dev set. Give a file of prompts that it did not see.")
    had_tools = settings.task_row.samples_replies and settings.sampling.has_tools
    if had_tools and not toolbox:
        raise InputError(f"--prompts: the run in {folder} had tools. Give the same --tools or --environment_factory.")
    try:
        date, tools = datetime.date.fromisoformat(identity.date), toolbox.offered if toolbox and had_tools else None
        as_read = settings if identity.asks_at_calls else settings.with_last_turns()
        datasets = load_datasets(as_read, date, train=bool(data.dev_fraction), dev=True, tools=tools)
    except InputError as error:
        raise InputError(f"--prompts: cannot read the dev set of the run in {folder}. {error}") from None
    if datasets.train and identity.steps.get("data") not in (None, datasets.train.fingerprint):
        raise InputError(
            f"--prompts: the data of the run in {folder} has changed, so the rows that it held out are not known. "
            f"Restore the data{' and the tools' * had_tools}, or give a file of prompts."
        )

    questions, dev_files = [], {source.name: source for source in dev_sources(data, settings.task)}
    train_files = {source.name: source for source in train_sources(data, settings.task)}
    for name, examples in datasets.dev.items():
        rows = defaultdict(set)
        for example in map(examples.__getitem__, range(len(examples))):
            rows[example.source_name].add(example.row)
        for source_name, held_out in rows.items():
            source = replace(dev_files.get(name) or train_files[source_name], tools=tools)
            questions += questions_of_rows(source, held_out)
    return [_as_in_training(question, settings.model) for question in questions]


def _as_in_training(question: Question, model: ModelArgument) -> Question:
    """Applies the settings that are built into the trained model's template, so that its base gets them too."""
    turns, context = question.turns, question.context
    if model.system_prompt and turns[0].role != "system":
        turns = (Message("system", model.system_prompt), *turns)
    if model.chat_template_kwargs:
        context = context._replace(variables=model.chat_template_kwargs | (context.variables or {}))
    return question._replace(turns=turns, context=context)
