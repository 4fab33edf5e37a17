"""The settings of distillation. The names are TRL's where TRL has the setting."""

from dataclasses import dataclass
from typing import Literal

from paddle_post.arguments.groups import setting
from paddle_post.arguments.online_options import OnlineOptions


@dataclass(kw_only=True)
class TeacherOptions:
    teacher_model_name_or_path: str | None = setting(
        None, "The model or adapter to learn from, with the student's vocabulary. Required."
    )
    teacher_quantize_algo: Literal["nf4", "weight_only_int8", "unquantized"] | None = setting(
        None, "Hold the teacher's projections in 4 or 8 bits. Default: as its adapter or checkpoint was made."
    )


@dataclass(kw_only=True)
class DistillationOptions(OnlineOptions):
    distill_beta: float = setting(
        1.0, "0 is the forward KL, KL(teacher || student), and 1 the reverse. Between them is a Jensen-Shannon mix."
    )
    distill_on: Literal["samples", "data"] = setting(
        "samples", "Compare the two models on replies that the student samples, or on the replies in the data."
    )
    teacher_top_k: int | None = setting(
        None, "With distill_on data, store this many of the teacher's log-probs a token, and train without the teacher."
    )
    num_generations: int = setting(1, "Replies that are sampled for each prompt.")
    temperature: float = setting(1.0, "Divides the logits of both models, and is the sampling temperature.")
