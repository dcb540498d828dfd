"""Estimates of a step's time on a CPU, in bytes touched within the cache.

A method's own `cost` is of another kind: a ratio between two micro-kernels for one layer.
"""

import math
from collections.abc import Iterator

import numpy as np

from nnmake.ir import index
from nnmake.ir.program import (
    Call,
    Kernel,
    Loop,
    Nest,
    Parallel,
    Parameters,
    Ref,
    Share,
    Statement,
    Step,
    calls,
    largest_share,
    repetitions,
)

CACHE_LINE = 64
MAC_COST = 0.5
LEAN_COST = 0.25
"""What a plain kernel adds to each MAC."""
CALL_COST = 200
MEETING_COST = 20_000
"""To wake the threads and wait for them."""
SPILL_COST = 2
"""A byte's way to memory and back."""
WEIGHT_COST = 4
"""A byte of weights comes from memory, but while the sums are made: the slower one counts."""
CROSSING_COST = 1.12
"""A factor for a thread that takes some channels of all rows, from the other threads' caches."""


def overhead(step: Step) -> int:
    """Its calls and its traffic, which are what smaller blocks add to."""
    count = sum(repetitions(loops) for _, loops in calls(step.body))
    return count * CALL_COST + step.traffic.total()


def shared_time(step: Step, threads: int) -> float:
    """An estimate for the thread with the most to do. The busiest kernel does the MACs."""
    shares: list[tuple[float, float]] = []
    fetched: list[float] = []

    def traffic(body: tuple[Statement, ...], repeats: float, part: float) -> float:
        total = 0.0
        for statement in body:
            if isinstance(statement, Parallel):
                total += MEETING_COST + traffic(statement.body, repeats, part)
            elif isinstance(statement, Loop):
                if not (loop := statement.variable).stop:
                    continue
                own = largest_share(loop, threads) / loop.stop if type(statement) is Share else 1
                total += traffic(statement.body, repeats * loop.stop / loop.step, part * own)
            else:
                sizes = list(_touched(statement))
                size = repeats * sum(n for n, _ in sizes)
                fetched.append(repeats * part * sum(n for n, is_constant in sizes if is_constant))
                total += size * part - fetched[-1]
                if isinstance(statement.kernel, Kernel):
                    shares.append((size, part))
        return total

    moved = traffic(step.body, 1, 1)
    _, part = max(shares, default=(0, 1))
    return moved + max(step.macs * MAC_COST * part, sum(fetched) * WEIGHT_COST)


def _touched(call: Call) -> Iterator[tuple[int, bool]]:
    """Each pointer's bytes, and whether they are constant. A nest may skip most of its span."""
    spans = [index.largest(ref.size) for ref in call.refs]
    if isinstance(nest := call.kernel, Nest):
        given = (x for x in call.arguments if not isinstance(x, Ref | Parameters))
        extents = [index.largest(next(given) if n is None else n) for n in nest.extents]
        count = math.prod([*extents, *(nest.reduction.extents if nest.reduction else ())])
        sizes = (count * np.dtype(operand.dtype).itemsize for operand in nest.operands)
        spans = list(map(min, spans, sizes))
    return ((n, bool(ref.buffer.contents)) for n, ref in zip(spans, call.refs, strict=True))
