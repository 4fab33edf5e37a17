"""How many pages of the cache some replies need. It never imports Paddle, so `plan` counts with it too."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paddle_post.kernels.decoding_schedule import PAGE

PACK_TOKENS = {"flashmask": 8192, "other": 1024}  # in a pass over prompts


def pages_held(tokens: float, window: int | None) -> int:
    """The most pages that a run of so many tokens holds at a time.

    A window may straddle one more page. A recurrent state has a window of 0, so it takes one page.
    """
    pages = math.ceil(tokens / PAGE)
    return min(pages, math.ceil(window / PAGE) + 1) if window is not None else pages


def held_rows(batch_size: int, call_tools: bool) -> int:
    """The most replies that have a cache at once. As many may wait for their tools as are being generated."""
    return 2 * batch_size if call_tools else batch_size


def usual_prompts(rows: int, replies: int, prompts: int) -> int:
    """Replies end at different times, so the rows come from up to twice as many prompts as would fill them."""
    return min(2 * math.ceil(rows * prompts / replies), rows, prompts)


class Demand(NamedTuple):
    common: int  # the tokens that all prompts start with
    prompts: Sequence[int]  # the remaining tokens of each distinct prompt
    replies: Sequence[int]  # the most tokens that each reply adds
    rows: int  # the replies that have a cache at once

    def least(self, window: int | None) -> int:
        """The pages with which any one reply can finish, while the prompt of a waiting reply is held beside it."""
        return self._pages(window, 2, 1)

    def most(self, window: int | None) -> int:
        """The pages with which no reply ever waits."""
        return self._pages(window, self.rows + 1, self.rows)

    def usual(self, window: int | None) -> int:
        """The pages for every row to reach its full length, after the longest prompt and others of mean length."""
        others = usual_prompts(self.rows, len(self.replies), len(self.prompts)) - 1
        mean = sum(pages_held(tokens, window) for tokens in self.prompts) / len(self.prompts)
        return min(self._pages(window, 1, self.rows) + math.ceil(others * mean), self.most(window))

    def _pages(self, window: int | None, prompts: int, replies: int) -> int:
        runs = [self.common, *sorted(self.prompts)[-prompts:], *sorted(self.replies)[-replies:]]
        return sum(pages_held(tokens, window) for tokens in runs)
