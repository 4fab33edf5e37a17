"""Lists the sources of training and dev data that a run's settings name."""

from dataclasses import dataclass, replace
from typing import Any

from paddle_post.arguments import TASKS, DataArgument
from paddle_post.data.custom_formats import CustomFormat
from paddle_post.data.offered_tools import OfferedTools

_SOURCE_KEYS = ("path", "name", "weight")


@dataclass(frozen=True)
class Source:
    path: str
    key: str  # the setting that names it, for messages
    task: str
    options: DataArgument  # the run's data settings, with this source's overrides
    name: str = ""
    weight: float | None = None
    is_dev: bool = False
    shares_folder: bool = False  # with the training data, so only a part that is named as dev data may be used
    custom: CustomFormat | None = None  # rewrites each row before its format is found
    reply_room: int = 0  # the tokens that a prompt must leave free within max_seq_len
    tools: OfferedTools | None = None  # that every prompt offers
    purpose: str = ""  # why it is read, where that is neither to train nor to evaluate

    @property
    def title(self) -> str:
        """Its name in the log. One launch may read a path several times, and this tells the readings apart."""
        options = self.options
        is_dev = "dev set" if self.is_dev and self.shares_folder else ""
        details = ", ".join(filter(None, (options.dataset_subset, options.dataset_split, self.purpose or is_dev)))
        return f"{self.path} ({details})" if details else self.path

    @property
    def length_key(self) -> str:
        """The setting that limits the length of its examples."""
        return "max_conversation_len" if self.options.max_conversation_len and not self.has_prompts else "max_seq_len"

    @property
    def example_kind(self) -> str:
        return TASKS[self.task].examples

    @property
    def has_prompts(self) -> bool:
        """Whether the examples are prompts that await replies, and not replies to learn from."""
        return self.example_kind == "prompt"

    @property
    def has_environments(self) -> bool:
        """Whether a prompt may be empty, because an environment can supply its text."""
        return bool(self.tools and self.tools.has_environments)

    @property
    def prompt_limit(self) -> int:
        return min(self.options.max_prompt_len, self.options.max_seq_len - self.reply_room)

    @property
    def split_key(self) -> str:
        return "dev_dataset_split" if self.is_dev and not self.name else "dataset_split"


def train_sources(data: DataArgument, task: str) -> list[Source]:
    if data.train_datasets:
        return [_listed(entry, "train_datasets", data, task) for entry in data.train_datasets]
    if data.dataset_name_or_path:
        return [Source(data.dataset_name_or_path, "dataset_name_or_path", task, data)]
    return [Source(data.train_dataset_path, "train_dataset_path", task, data)]


def dev_sources(data: DataArgument, task: str) -> list[Source]:
    """Return the dev sets that are read from files. This excludes the one that `dev_fraction` holds out."""
    train_paths = [source.path for source in train_sources(data, task)]

    def inherited(path: str) -> DataArgument:
        options = replace(data, dataset_split=data.dev_dataset_split, max_rows=None)
        return options if path in train_paths else replace(options, dataset_subset=None, dataset_revision=None)

    if data.dev_datasets:
        sources = [_listed(entry, "dev_datasets", inherited(entry["path"]), task) for entry in data.dev_datasets]
    elif data.dev_fraction:
        sources = []
    else:
        key, path = "dev_dataset_path", data.dev_dataset_path
        if path in (DataArgument.dev_dataset_path, ""):
            if data.dataset_name_or_path:
                key, path = "dataset_name_or_path", data.dataset_name_or_path
            elif data.dev_dataset_split and not data.train_datasets:
                key, path = "train_dataset_path", data.train_dataset_path
        sources = [Source(path, key, task, inherited(path))]
    return [replace(source, is_dev=True, shares_folder=source.path in train_paths) for source in sources]


def _listed(entry: dict[str, Any], key: str, data: DataArgument, task: str) -> Source:
    options = replace(data, **{name: value for name, value in entry.items() if name not in _SOURCE_KEYS})
    return Source(entry["path"], f"{key} ({entry['name']})", task, options, entry["name"], entry.get("weight"))
