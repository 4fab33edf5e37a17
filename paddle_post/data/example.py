"""What the data layer hands to training: examples as token paths, in seeded orders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TokenPath:
    """One tokenised conversation. Its first token is never scored. Unless it is a prompt, at least one other is."""

    input_ids: NDArray[np.int32]
    scored: NDArray[np.bool_]


# A reply is nearly always one path. It has one path per turn if the template renders earlier turns differently.
Reply = tuple[TokenPath, ...]


class PromptRow(NamedTuple):
    """A prompt and its row, as the reward functions receive them."""

    prompt: str | list[dict[str, Any]]  # a text where the row has one, or else messages
    columns: dict[str, Any]  # the row's other columns, under their names in the file
    answer: str | None = None  # the expected answer
    # The full `prompt`, `tools` and `chat_template_kwargs`, set when the model sees more than `prompt` above.
    request: dict[str, Any] | None = None
    # The `name` and `arguments` of each call that is due. None where the row has no reply, or no tools.
    calls: list[dict[str, Any]] | None = None
    answer_field: str | None = None  # its source's field_answer, which overrules the column that a reward would read

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The schemas of the tools on offer."""
        return (self.request or {}).get("tools")

    def with_observation(self, text: str) -> "PromptRow":
        """Returns the row with an environment's text at the end of its last message."""

        def extended(prompt: Any) -> Any:
            if isinstance(prompt, str):
                return prompt + text
            return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]

        if not text:
            return self
        request = self.request and self.request | {"prompt": extended(self.request["prompt"])}
        return self._replace(prompt=extended(self.prompt), request=request)


@dataclass(frozen=True, eq=False)
class Example:
    row: int  # the file's record, counted from 1
    replies: tuple[Reply, ...]  # best first
    ranks: tuple[int, ...] = ()  # one per reply, equal for tied replies; empty if there are no ties
    weight: float = 1.0  # below 1 for the parts of a list that was split to fit
    label: bool | None = None  # whether a single reply is desirable, for KTO
    source: int = 0  # the index of its source in a mixture
    source_name: str = ""  # and that source's name
    margin: float = 0.0  # the lead that a reward model should give the better reply of each pair
    prompt: PromptRow | None = None  # set if the example awaits a reply; its one path is then the unscored prompt

    @property
    def prompt_ids(self) -> NDArray[np.int32]:
        """The token ids of an example that awaits a reply."""
        return self.replies[0][0].input_ids


def scored_count(reply: Reply) -> int:
    return sum(int(np.count_nonzero(path.scored)) for path in reply)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the prefix that two token sequences share."""
    length = min(len(first), len(second))
    (differences,) = (first[:length] != second[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


def ranked_pairs(ranks: Sequence[int]) -> list[tuple[int, int]]:
    """Pair each reply with every worse one. `ranks` lists the replies best first."""
    return [(better, worse) for better, worse in combinations(range(len(ranks)), 2) if ranks[better] != ranks[worse]]


def untied_pairs(example: Example) -> list[tuple[int, int]]:
    return ranked_pairs(example.ranks or range(len(example.replies)))


class Order(Protocol):
    """An epoch's example indices: an array, or an object that computes a slice on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> np.ndarray: ...


class Examples(Protocol):
    """What training needs of a data set."""

    fingerprint: str  # changes when the examples or their order in an epoch would
    max_token_id: int

    @property
    def report(self) -> dict[str, Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def epoch_order(self, epoch: int, seed: int | None) -> Order:
        """Return an epoch's example indices. Every epoch has the same number of them, and they may repeat."""


def permutation(count: int, seed: int | None, *key: int) -> np.ndarray:
    """Return a seeded permutation that differs for each `key`. Without a seed, the order is 0, 1, 2, ..."""
    if seed is None:
        return np.arange(count)
    # Resuming needs a stable order. NumPy keeps the raw stream fixed between versions, but not its `permutation`.
    return np.random.PCG64([seed, *key]).random_raw(count).argsort(kind="stable")
