"""Faster ways to a value, which a stage can lend the evaluator for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, ParamSpec

from nnmake.ir.layout import Array

P = ParamSpec("P")


class Shortcut(Generic[P]):
    """A call gives None where there is no faster way, and numpy must compute the value."""

    def __init__(self) -> None:
        self._way = ContextVar[Callable[P, Array | None] | None]("way", default=None)

    @contextmanager
    def through(self, way: Callable[P, Array | None]) -> Iterator[None]:
        token = self._way.set(way)
        try:
            yield
        finally:
            self._way.reset(token)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array | None:
        way = self._way.get()
        return way(*args, **kwargs) if way else None
