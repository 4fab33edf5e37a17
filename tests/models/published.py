"""The config.json of a real model of each family."""

from pathlib import Path

import yaml

PUBLISHED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
BILLIONS = {name: config.pop("billions") for name, config in PUBLISHED.items()}
