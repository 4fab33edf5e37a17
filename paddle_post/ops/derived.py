"""What layers compute from their weights alone. Decoding keeps it from step to step, as the weights do not change."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("derived", default=None)


@contextmanager
def keeping_derived(kept: dict[Hashable, Any]) -> Iterator[None]:
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


def is_keeping_derived() -> bool:
    return _kept.get() is not None


def derived(key: Hashable, make: Callable[[], T]) -> T:
    """Returns `make()`. Within `keeping_derived`, it is called once for each key."""
    if (kept := _kept.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    value: T = kept[key]
    return value
