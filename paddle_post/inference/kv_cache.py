"""What the layers keep of the replies being generated, in pages. What several rows start with is held once."""

from array import array
from collections.abc import Collection, Mapping, Sequence, Sized
from itertools import groupby

import numpy as np

from paddle_post import ops
from paddle_post.inference.demand import pages_held
from paddle_post.inference.pages import PagePool
from paddle_post.inference.prefill import Prefilled
from paddle_post.kernels.decoding_schedule import LEVELS, PAGE
from paddle_post.ops.paged import Segments
from paddle_post.packing.trie import Ints

_HEADROOM = 256  # tokens that every reply must be able to add before another one starts


class Segment:
    """A run of tokens that follows those of `parent`. It lasts until it is released and nothing follows it.

    A reply that was rewound into its prompt follows only those of its ancestors' tokens that precede `first_position`.
    """

    def __init__(self, parent: "Segment | None", longest: int, pools: Sequence[PagePool]) -> None:
        self.parent, self.longest, self.length = parent, longest, 0
        self.first_position: int = parent.end if parent else 0
        self.followers: set[Segment] = set()
        self.is_released = False
        self.pages = {pool: array("i") for pool in pools}  # in a window, only the last ones

    @property
    def path(self) -> list["Segment"]:
        """This segment and its ancestors, back to the first."""
        return [self, *(self.parent.path if self.parent else ())]

    @property
    def end(self) -> int:
        return self.first_position + self.length

    def first_held(self, pool: PagePool) -> int:
        """The position at which its pages start."""
        return self.first_position + (-(-self.length // PAGE) - len(self.pages[pool])) * PAGE

    def last_state(self, pool: PagePool) -> int:
        """The page of the state after its last token. Until a reply has a token, that is its prompt's."""
        return next((each.pages[pool][0] for each in self.path if each.pages[pool]), 0)

    def holds(self, pool: PagePool, start: int, end: int) -> bool:
        """Whether it still has all of its tokens from position `start` up to `end`."""
        return max(start, self.first_position) >= min(end, self.end, self.first_held(pool))

    def earliest_query(self) -> int:
        """The lowest position of a token that may yet read it."""
        return min(follower.earliest_query() for follower in self.followers) if self.is_released else self.end


class KeyValueCache:
    def __init__(self, pools: Sequence[PagePool]) -> None:
        self.pools = pools

    def open(self, parent: Segment | None, longest: int) -> Segment:
        """An empty segment that will get at most `longest` tokens."""
        segment = Segment(parent, longest, self.pools)
        if parent:
            parent.followers.add(segment)
        return segment

    def release(self, segment: Segment) -> None:
        segment.is_released = True
        for each in segment.path:
            if each.followers or not each.is_released:
                break
            for pool, pages in each.pages.items():
                pool.give_back(pages)
            if each.parent:
                each.parent.followers.remove(each)

    def can_step(self, rows: Collection[Segment]) -> bool:
        return all(sum(row.length % pool.page_tokens == 0 for row in rows) <= pool.room for pool in self.pools)

    def fitting(self, tokens: Mapping[Segment, Sized], most: int) -> dict[Segment, int]:
        """How many of each row's tokens there is room for now, up to `most` in all. Rows without any are left out."""
        counts, room = {}, {pool: pool.room for pool in self.pools}
        for row, wanted in tokens.items():
            free = {pool: -row.length % pool.page_tokens for pool in room}  # in its last page
            if count := min(len(wanted), most, *(free[pool] + room[pool] * pool.page_tokens for pool in room)):
                counts[row], most = count, most - count
                room = {pool: pages + (free[pool] - count) // pool.page_tokens for pool, pages in room.items()}
        return counts

    def rewind(self, row: Segment, end: int) -> bool:
        """Forgets the row's tokens from position `end` on, or from earlier. Fails if what precedes them is gone."""
        if end < row.end and any(pool.spec.is_state for pool in self.pools):
            if end < row.first_position:
                return False
            end = row.first_position  # the only earlier state is the one after the prompt
        windows = [(pool, end - pool.window + 1) for pool in self.pools if pool.window]
        if not all(each.holds(pool, start, end) for pool, start in windows for each in row.path):
            return False
        first_position = min(row.first_position, end)
        length = end - first_position
        for pool, pages in row.pages.items():
            kept = max(len(pages) + -row.length // pool.page_tokens - -length // pool.page_tokens, 0)
            pool.give_back(pages[kept:])
            del pages[kept:]
        row.first_position, row.length = first_position, length
        return True

    def can_admit(self, rows: Collection[Segment], prompt: int, reply: int) -> bool:
        """Whether a new reply, and a prompt that is not held yet, leave `rows` room to grow for a while."""

        def needed(pool: PagePool) -> int:
            soon = (pages_held(min(row.length + _HEADROOM, row.longest), pool.window) for row in rows)
            growth = sum(soon) - sum(len(row.pages[pool]) for row in rows)
            return growth + pages_held(prompt, pool.window) + pages_held(min(_HEADROOM, reply), pool.window)

        return all(needed(pool) <= pool.room for pool in self.pools)

    def copy_in(self, parent: Segment | None, pack: Prefilled, nodes: Ints) -> Segment:
        """Stores a prefilled sequence's tokens after `parent`'s, apart from those that a window has passed."""
        nodes = nodes[parent.end if parent else 0 :]
        segment = self.open(parent, len(nodes))
        segment.length = len(nodes)
        for pool, pages in segment.pages.items():
            if pool.spec.is_state:  # a pack keeps one only where a sequence ends
                kept = np.flatnonzero(np.isin(pack.ends, nodes[-1:])).astype(np.int32)
            else:
                kept = nodes[max(len(nodes) - pool.window + 1, 0) // PAGE * PAGE if pool.window else 0 :]
            if len(kept):
                page_of, offsets = np.divmod(np.arange(len(kept)), pool.page_slots)
                pages.extend(pool.take(int(page_of[-1]) + 1))
                slots = ops.to_device(np.array(pages)[page_of] * pool.page_slots + offsets, "int32")
                pool.write(slots, ops.to_device(kept), pack.kept)
        return segment

    def free_behind_windows(self, rows: Collection[Segment]) -> None:
        """Gives back the pages that no later token of these rows, or of the rows that wait, can see."""
        for pool in self.pools:
            for segment in dict.fromkeys(each for row in rows for each in row.path) if pool.window else ():
                if pages := segment.pages[pool]:
                    passed = (segment.earliest_query() - (pool.window or 0) + 1 - segment.first_held(pool)) // PAGE
                    if passed > 0:
                        pool.give_back(pages[:passed])
                        del pages[:passed]

    def extend(
        self, rows: Sequence[Segment], counts: Sequence[int] | None = None
    ) -> list[tuple[list[int], Segments | list[int]]]:
        """Adds `counts` tokens to the rows, by default one each. Rows that share a segment must be neighbours.

        For each pool it gives the slots that the tokens write and what they read. A state has one of each for a row.
        """
        states = {pool: [row.last_state(pool) for row in rows] for pool in self.pools if pool.spec.is_state}
        slots: dict[PagePool, list[int]] = {pool: [] for pool in self.pools}
        tokens: list[tuple[Segment, int]] = []
        for row, count in zip(rows, counts or [1] * len(rows), strict=True):
            for _ in range(count):
                for pool, pages in row.pages.items():
                    if row.length % pool.page_tokens == 0:
                        pages.extend(pool.take(1))
                    slots[pool].append(pages[-1] * pool.page_slots + row.length % pool.page_slots)
                tokens.append((row, row.end))
                row.length += 1
        return [
            ([row.pages[pool][0] for row in rows], states[pool])
            if pool in states
            else (slots[pool], _segments(tokens, pool))
            for pool in self.pools
        ]


def _segments(tokens: Sequence[tuple[Segment, int]], pool: PagePool) -> Segments:
    """What each token reads, given its row and its position: its row up to itself, and what that row follows."""
    reads = [
        [(row, position + 1), *((each, min(each.end, row.first_position)) for each in row.path[1:])]
        for row, position in tokens
    ]
    table, pages, places = [], array("i"), dict[Segment, int]()
    for level in range(LEVELS):
        first = 0
        for (segment, stop), readers in groupby(path[level] for path in reads):
            end = first + len(list(readers))
            if stop > (start := segment.first_held(pool)):
                if segment not in places:
                    places[segment] = len(pages)
                    pages += segment.pages[pool]
                table.append((first, end, start, stop - start, places[segment], level))
            first = end
    positions = np.array([position for _, position in tokens], np.int64)
    return Segments(np.array(table, np.int64), np.array(pages, np.int32), positions, pool.window)
