"""A run reads each hub model and data set at one commit, on every rank and in every launch."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.common import commits, hub
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.named_model import NamedModel
from paddle_post.common.ranks import Ranks
from paddle_post.data.containers import locate
from paddle_post.data.datasets import named_policy
from paddle_post.data.sources import dev_sources, train_sources
from paddle_post.run.folder import RunFolder
from paddle_post.run.identity import identity_in
from paddle_post.training.start.initial_model import input_folders

_OTHER_MODELS = ("tokenizer_name_or_path", "lora_path", "ref_model_name_or_path", "teacher_model_name_or_path")


def recorded_commits(settings: Settings) -> dict[str, str]:
    """Returns the commits of the run that this launch may resume. Damaged files are reported later, on resuming."""
    identities, named = [], settings.training.resume_from_checkpoint
    with suppress(InputError, TypeError):
        if named is not False:
            identities.append(RunFolder(settings.output_dir).identity)
        if isinstance(named, str):
            identities.append(identity_in(Path(named).expanduser()))
    return {asked: commit for identity in identities if identity for asked, commit in identity.commits.items()}


def agree_on_commits(settings: Settings, recorded: Mapping[str, str], ranks: Ranks) -> dict[str, str]:
    """The first rank resolves the names that are not `recorded`, and the other ranks use its commits."""
    agreed = ranks.leader(lambda: _resolve(settings, recorded))
    if not ranks.leads:
        hub.start_from(agreed)
    return agreed


def _resolve(settings: Settings, recorded: Mapping[str, str]) -> dict[str, str]:
    hub.start_from(recorded)
    input_folders(settings)
    if name := settings.model.tokenizer_name_or_path:
        _ = NamedModel(name, "tokenizer_name_or_path").tokenizer_folder
    data, task = settings.data, settings.task
    trains = settings.training.do_train or data.dev_fraction
    for source in (*(train_sources(data, task) if trains else ()), *(dev_sources(data, task) * settings.evaluates)):
        if locate.is_hub_name(source.path):
            locate.fetch_card(source)
    for asked, commit in commits.in_use().items():
        if commits.COMMIT.fullmatch(commit) and not asked.endswith(commit):
            logger.info("%s is commit %s%s.", asked, commit, ", as the run recorded" * (asked in recorded))
    return commits.in_use()


def at_commits(settings: Settings) -> Settings:
    """Returns the settings with each model's commit written out, so that args.json repeats the run."""
    model, policy = settings.model, named_policy(settings.model)
    changes: dict[str, Any] = {}
    name, key = policy.base if policy.is_adapter_folder or policy.given_adapter else policy.adapter or policy.base
    if commit := hub.commit_of(name, key):
        changes["model_revision"] = commit
        if not policy.is_adapter_folder:
            changes["model_name_or_path"] = hub.repository_of(name)
    for key in _OTHER_MODELS:
        if (other := getattr(model, key, None)) and (commit := hub.commit_of(other, key)):
            changes[key] = f"{hub.repository_of(other)}@{commit}"
    return replace(settings, model=replace(model, **changes)) if changes else settings
