"""Which parallel layouts fit a job, from its model's config and its data. It needs no Paddle and no weights."""

from paddle_post.planning.listing import describe
from paddle_post.planning.memory import GIB
from paddle_post.planning.search import Cluster, LayoutEstimate, Planner
from paddle_post.planning.tasks import infer_task

__all__ = ["GIB", "Cluster", "LayoutEstimate", "Planner", "describe", "infer_task"]
