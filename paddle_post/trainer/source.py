"""The model that a run starts from."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.checkpoint.model_folder import open_model, read_config
from paddle_post.checkpoint.paddlenlp.stored_weights import PDPARAMS_FILES
from paddle_post.checkpoint.starting_weights import random_weights, with_vocabulary
from paddle_post.checkpoint.tensor_files import Tensors
from paddle_post.common.digests import DigestMemory
from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest, read_json_object, value_digest, write_json
from paddle_post.common.hub import SMALL_FILES, WEIGHT_FILES, model_folder
from paddle_post.common.log import logger
from paddle_post.data import ChatTokenizer, Datasets
from paddle_post.models.config import ModelConfig
from paddle_post.parallel.ranks import Ranks

_KEY = "model_name_or_path"


@dataclass(frozen=True)
class Source:
    raw_config: dict[str, Any]
    generation_config: dict[str, Any]
    config: ModelConfig
    tensors: Tensors
    digest: str  # of all that decides its scores

    def write_configs(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        """All of a Hugging Face model but its weights."""
        config = {key: value for key, value in self.raw_config.items() if key != "torch_dtype"}
        dtype = {"dtype": "float32", "torch_dtype": "float32"}  # the second is read by transformers 4
        write_json(folder / "config.json", config | dtype | {"vocab_size": self.config.vocab_size})
        tokens = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
        generation = tokens | {key: value for key, value in self.generation_config.items() if not key.startswith("_")}
        known = generation.get("eos_token_id")
        ends = [*(known if isinstance(known, list) else [known]), *tokenizer.stop_token_ids]
        ends = [end for end in dict.fromkeys(ends) if end is not None]
        generation["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
        write_json(folder / "generation_config.json", generation)
        tokenizer.save(folder)


def locate_model(settings: Settings) -> tuple[Path, ModelConfig]:
    """Downloads no weights."""
    folder = model_folder(settings.model.model_name_or_path, _KEY)
    return folder, read_config(folder)[1]


def open_source(settings: Settings, folder: Path, datasets: Datasets, ranks: Ranks) -> Source:
    raw, stored_config = read_config(folder)
    size = max(stored_config.vocab_size, max(datasets.tokenizer.added_token_ids, default=0) + 1)
    config = replace(stored_config, vocab_size=size)
    for data in filter(None, (datasets.train, *datasets.dev.values())):
        if data.max_token_id >= size:
            raise InputError(
                f"The data has token id {data.max_token_id}, but the model's embedding has {size} rows. "
                "Use the tokenizer that belongs to the model, and add_tokens for new tokens."
            )
    if size > stored_config.vocab_size:
        logger.info("The embedding grows from %d to %d rows for the added tokens.", stored_config.vocab_size, size)
    generation_path = folder / "generation_config.json"
    generation = ranks.each(lambda: read_json_object(generation_path) if generation_path.exists() else {})
    if settings.data.autotuner_benchmark:
        return Source(raw, generation, config, random_weights(config, settings.training.seed), "random")

    model = ranks.each(lambda: open_model(_with_weights(settings.model.model_name_or_path), verify=ranks.leads))
    digests = DigestMemory(settings.cache_dir)
    contents = ranks.leader(lambda: [digests.digest(path, file_digest) for path in model.weight_files])
    return Source(
        raw, generation, config, with_vocabulary(model.tensors, size), value_digest([asdict(config), contents])
    )


def _with_weights(name: str) -> Path:
    folder = model_folder(name, _KEY, SMALL_FILES + WEIGHT_FILES)
    return folder if any(folder.glob("model*.safetensors")) else model_folder(name, _KEY, SMALL_FILES + PDPARAMS_FILES)
