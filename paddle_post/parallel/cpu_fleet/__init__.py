"""What Fleet's classes need, and lack, on CPU ranks over Gloo.

This changes Paddle's internals. It is tested with Paddle 3.3.1, and never loaded on a GPU.
"""

from functools import cache

from paddle_post.parallel.cpu_fleet import collectives, places


@cache
def install() -> None:
    collectives.install()
    places.install()
