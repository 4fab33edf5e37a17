"""Pure functions from replies' scores to a loss and its metrics. They know nothing of packs or ranks.

Importing this does not import Paddle, so that a script can register a loss before the run starts it.
"""

from typing import TYPE_CHECKING

from paddle_post.arguments import DPOTrainingArguments, KTOTrainingArguments, RMTrainingArguments, Settings
from paddle_post.objectives.base import Counts, Objective, Ratio, Scores
from paddle_post.objectives.pairs import Pairs
from paddle_post.objectives.registration import register_loss

if TYPE_CHECKING:
    from paddle_post.data import Datasets

__all__ = ["Counts", "Objective", "Pairs", "Ratio", "Scores", "objective_for", "register_loss"]


def objective_for(settings: Settings, datasets: "Datasets | None" = None) -> Objective:
    """Call it once Paddle is started."""
    from paddle_post.objectives.kto import KTO, warn_of_weak_signal
    from paddle_post.objectives.preference import Preference
    from paddle_post.objectives.reward import Reward
    from paddle_post.objectives.supervised import Supervised

    training = settings.training
    if isinstance(training, DPOTrainingArguments):
        return Preference(training)
    if isinstance(training, KTOTrainingArguments):
        if datasets and datasets.train:
            warn_of_weak_signal(settings, training, datasets.train.report)
        return KTO(training, settings.data.max_seq_len)
    if isinstance(training, RMTrainingArguments):
        return Reward(training, datasets.source_names if datasets else ())
    return Supervised()
