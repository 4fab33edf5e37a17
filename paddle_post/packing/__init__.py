"""Examples to steps and forests, in NumPy."""

from paddle_post.packing.dealing import deal
from paddle_post.packing.forest import Forest, build_forest
from paddle_post.packing.plan import Batching, Pack, StepPlan, scoring_batches

__all__ = ["Batching", "Forest", "Pack", "StepPlan", "build_forest", "deal", "scoring_batches"]
