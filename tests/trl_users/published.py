"""The published configs, and TRL's own reading of a config."""

import importlib
from pathlib import Path

import yaml

CONFIGS = yaml.safe_load(Path(__file__).with_name("published.yaml").read_text())
_SCRIPTS = {"rm": "reward", "distill": "distillation"}
# The recipes are older than TRL 1.20, which would silently skip these keys under their old names.
_TODAY = {"torch_dtype": "dtype", "warmup_ratio": "warmup_steps"}


def published(task, part):
    (config,) = (config for name, config in CONFIGS.items() if name.startswith(f"{task} ") and part in name)
    return config


def write_config(path, config):
    path.write_text(yaml.safe_dump(config))
    return str(path)


def script(task):
    return importlib.import_module(f"trl.scripts.{_SCRIPTS.get(task, task)}")


def parsed_by_trl(task, config, folder, *flags):
    """The script's, the trainer's, the model's and the mixture's arguments."""
    path = write_config(folder / "today.yaml", {_TODAY.get(key, key): value for key, value in config.items()})
    argv = ["--config", path, "--use_cpu", *map(str, flags)]
    return script(task).make_parser().parse_args_and_config(argv, fail_with_unknown_args=False)
