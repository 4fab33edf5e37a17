"""Pure functions from replies' scores to a loss and its metrics. They know nothing of packs or ranks."""

from paddle_post.arguments import DPOTrainingArguments, Settings
from paddle_post.objectives.base import Objective, Scores
from paddle_post.objectives.preference import Preference
from paddle_post.objectives.supervised import Supervised

__all__ = ["Objective", "Scores", "objective_for"]


def objective_for(settings: Settings) -> Objective:
    training = settings.training
    if isinstance(training, DPOTrainingArguments):
        return Preference(training.dpo_loss_type, training.dpo_beta, training.dpo_label_smoothing)
    return Supervised()
