"""A step seen as one loop over rows, and the bytes of each tensor that an iteration touches."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from nnmake.ir.layout import Array
from nnmake.ir.program import Buffer, Loop, Ref, Statement, Step, refs_of


@dataclass(frozen=True)
class Footprint:
    """For each iteration, the bytes from `low` up to `high`. None, where `low` is not below."""

    low: Array
    high: Array
    first: int
    last: int
    """The statements of the loop's body that are the first and the last to touch them."""

    def joined(self, other: "Footprint") -> "Footprint":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Footprint(low, high, self.first, other.last)

    @cached_property
    def used(self) -> Array:
        """The iterations that touch any byte."""
        return np.flatnonzero(self.low < self.high)

    @cached_property
    def pace(self) -> Fraction:
        """The bytes by which an iteration moves on, away from the tensor's edges."""
        steps = np.maximum(np.diff(self.low[self.used]), np.diff(self.high[self.used]))
        moves = steps[steps > 0]
        if not moves.size:
            return Fraction(0)
        return Fraction(
            int(np.sort(moves)[moves.size // 2]), round((steps.size + 1) / (moves.size + 1))
        )


class RowLayer:
    def __init__(self, step: Step, position: int, loop: Loop) -> None:
        self.step, self.loop = step, loop
        self.before, self.after = step.body[:position], step.body[position + 1 :]
        self.count = len(loop.variable.values)
        self.outside = {ref.buffer for ref in refs_of((*self.before, *self.after))}
        """What it also touches outside the loop."""
        self.reads: dict[Buffer, Footprint] = {}
        self.writes: dict[Buffer, Footprint] = {}
        for number, statement in enumerate(loop.body):
            for ref in filter(_is_tensor, refs_of((statement,))):
                sweep = Footprint(*ref.sweep(loop.variable), number, number)
                if sweep.used.size:
                    known = self.writes if ref.writes else self.reads
                    known[ref.buffer] = known.get(ref.buffer, sweep).joined(sweep)
        scratch = dict.fromkeys(ref.buffer for ref in step.refs if ref.buffer.scratch)
        self.transient = [buffer for buffer in scratch if buffer not in self.outside]
        """The scratch that other layers may use between two iterations."""
        self.kept = [buffer for buffer in scratch if buffer in self.outside]
        self.accumulates = any(ref.writes and ref.buffer in self.kept for ref in refs_of(loop.body))
        """Whether its scratch may carry something from one iteration to the next."""

    @staticmethod
    def of(step: Step) -> "RowLayer | None":
        """None unless just one loop touches tensors, and it is independent, and no size varies."""
        if step.varies:
            return None
        loops = [
            (position, statement)
            for position, statement in enumerate(step.body)
            if isinstance(statement, Loop) and any(map(_is_tensor, refs_of(statement.body)))
        ]
        if len(loops) != 1 or not loops[0][1].independent or step.overwritten:
            return None
        return RowLayer(step, loops[0][0], _by_memory_order(loops[0][1]))


def _is_tensor(ref: Ref) -> bool:
    return not (ref.buffer.scratch or ref.buffer.contents)


def _by_memory_order(loop: Loop) -> Loop:
    """Of directly nested independent loops, moves out the one that best divides the output."""
    nest = [loop]
    while len(nest[-1].body) == 1 and isinstance(inner := nest[-1].body[0], Loop):
        if not inner.independent:
            break
        nest.append(inner)
    written = [ref for ref in refs_of(loop.body) if ref.writes and _is_tensor(ref)]

    def reach(loop: Loop) -> int:
        sweeps = (ref.sweep(loop.variable) for ref in written)
        return sum(int(np.max(high - low)) for low, high in sweeps)

    if len(nest) == 1:
        return loop
    outer = min(nest, key=reach)
    body: tuple[Statement, ...] = nest[-1].body
    for inner in reversed(nest):
        if inner is not outer:
            body = (replace(inner, body=body),)
    return replace(outer, body=body)
