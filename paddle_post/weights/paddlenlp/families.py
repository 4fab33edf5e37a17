"""What PaddleNLP 3.0.0b4's class for each model family implements."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FamilySupport:
    rope_scaling: tuple[str, ...] = ()
    ties_head: bool = True
    fuses: bool = True
    biased: tuple[str, ...] = ()


# By model_type, which is also the first word of PaddleNLP's tensor names.
ABILITIES = {
    "llama": FamilySupport(rope_scaling=("linear", "llama3")),
    "mistral": FamilySupport(ties_head=False, fuses=False),
    "qwen2": FamilySupport(biased=("q_proj", "k_proj", "v_proj")),
}
