"""Which parallel layouts fit a job, from its model's config and its data. It needs no Paddle and no weights."""

from paddle_post.planning.cluster import Cluster
from paddle_post.planning.listing import advice, describe
from paddle_post.planning.memory import GIB
from paddle_post.planning.search import LayoutEstimate, Planner
from paddle_post.planning.tasks import infer_task

__all__ = ["GIB", "Cluster", "LayoutEstimate", "Planner", "advice", "describe", "infer_task"]
