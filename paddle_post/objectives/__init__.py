"""Pure functions from replies' scores to a loss and its metrics. They know nothing of packs or ranks.

Importing this does not import Paddle, so that a script can register a loss before the run starts it.
"""

from paddle_post.objectives.base import Counts, Objective, Ratio, Scores
from paddle_post.objectives.pairs import Pairs, register_loss

__all__ = ["Counts", "Objective", "Pairs", "Ratio", "Scores", "register_loss"]
