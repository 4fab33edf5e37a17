"""The model families that convert, whether or not they train."""

from dataclasses import dataclass
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.config import ModelConfig


@dataclass(frozen=True)
class Family:
    class_name: str
    biased: tuple[str, ...] = ()  # the projections that have a bias
    llama3_rope: bool = False  # whether PaddleNLP's class implements it


# By model_type, which is also the first word of PaddleNLP's tensor names.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama3_rope=True),
    "qwen2": Family("Qwen2ForCausalLM", biased=("q_proj", "k_proj", "v_proj")),
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    config: ModelConfig  # of the Llama of the same size

    @classmethod
    def parse(cls, raw: dict[str, Any], where: str) -> "Architecture":
        """`raw` is in Hugging Face's spelling."""
        model_type = raw.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(
                f"{where}: model_type {model_type!r} does not convert. Choose a model of type {', '.join(FAMILIES)}."
            )
        as_llama = raw | {"model_type": "llama"}
        if model_type == "qwen2":  # its files name a window even when it is off
            if raw.get("use_sliding_window"):
                raise InputError(f"{where}: use_sliding_window is true, which does not convert. Choose another model.")
            as_llama["sliding_window"] = None
        return cls(model_type, ModelConfig.parse(as_llama, where))

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, shape in self.config.tensor_shapes().items():
            shapes[name] = shape
            if name.split(".")[-2] in self.family.biased:
                shapes[name.removesuffix("weight") + "bias"] = shape[:1]
        return shapes
