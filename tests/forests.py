"""Examples as one pack."""

from paddle_post.packing import Batch


def micro_batch(examples, length=1, multiple=1):
    return Batch(examples, range(len(examples)), None).micro_batch(range(len(examples)), length, multiple)


def forest_of(examples, length=1, multiple=1):
    return micro_batch(examples, length, multiple).forest


def scored_tokens(own):
    """Of each in a micro-batch: its reply, the place of the token that predicts it, and its id."""
    edges = own.edges
    return edges.replies, edges.predictors[edges.parents][edges.uses], edges.targets[edges.uses]
