"""Gives a loop to the layers that are one nest, so that they too can be done piece by piece."""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from nnmake.ir.expr import Expr, call, literal, load, result
from nnmake.ir.index import Index, Variable
from nnmake.ir.layout import Shape, pace
from nnmake.ir.primitives import identity
from nnmake.ir.program import Buffer, Reduction, largest_share
from nnmake.ir.size import largest, typical
from nnmake.ir.sizes import varies
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.band import even_blocks
from nnmake.stages.tile.writer import Machine, Writer

FEWEST_BYTES = 128
MOST_PIECES = 4096
PART_COST = 8
"""In terms of a reduction: a partial result is stored, and read by another core."""


class Cutter(Writer):
    """Cuts each nest along the axis that is outermost in memory."""

    def __init__(
        self,
        name: str,
        machine: Machine,
        sharers: int,
        outputs: Collection[Buffer],
        in_parts: bool = False,
    ) -> None:
        """The model's `outputs` are whole anyway, so their order in memory counts last.

        `in_parts` lets a reduction of rows group its terms in another way, as threads need.
        In a chain, that also spares floats a call for each pixel.
        """
        super().__init__(name, machine, sharers)
        self._outputs, self._in_parts, self._loops = outputs, in_parts, 0

    @contextmanager
    def blocks(
        self, name: str, total: int, size: int = 1, independent: bool = False, rereads: bool = False
    ) -> Iterator[tuple[Index, Index]]:
        with super().blocks(name, total, size, independent, rereads) as block:
            self._loops += block[0] != 0
            yield block
            self._loops -= block[0] != 0

    def compute(self, output: Access, value: Expr, reduction: Reduction | None = None) -> None:
        if self._loops:  # The layer has cut itself.
            return super().compute(output, value, reduction)
        terms = list(reduction.term.loads()) if reduction else []
        if reduction and _is_over_rows(output, terms):
            if self._in_parts and (size := self._part(reduction)):
                return self._partial(output, value, reduction, terms[0], size)
            if self.sharers == reduction.partials == 1:
                return self._running(output, value, reduction, terms[0])
        axes = [axis for axis, extent in enumerate(output.shape) if extent != 1]
        if not axes or 0 in output.shape:
            return super().compute(output, value, reduction)
        whole = (x for x in (*terms, output, *value.loads()) if all(x.strides[a] for a in axes))
        guide = min(whole, key=lambda x: x.buffer in self._outputs, default=output)
        axis = max(
            axes,
            key=lambda axis: pace(guide.strides[axis]) * (typical(output.layout.shape[axis]) > 1),
        )
        total = output.layout.shape[axis]
        size = self._piece(guide, axis, total)
        with self.rows(total, even_blocks(total, size)) as (start, count):

            def part(x: Access) -> Access:
                full = x.broadcast((*output.shape, *x.shape[len(output.shape) :]))
                return full.part(axis, start, count)

            inner = reduction and replace(reduction, term=reduction.term.reload(part))
            super().compute(part(output), value.reload(part), inner)

    def _piece(self, x: Access, axis: int, total: int) -> int:
        row = typical(abs(x.strides[axis])) * x.itemsize or 1
        return max(
            max(self.machine.l2 // 4, FEWEST_BYTES) // row, -(-largest(total) // MOST_PIECES)
        )

    def _partial(
        self, output: Access, value: Expr, reduction: Reduction, x: Access, size: int
    ) -> None:
        """Reduces each piece apart, so that a thread reads only the rows that it has written.

        The running results stay apart too, so the terms keep their order in new groups.
        """
        shape, dtype, lanes = output.layout.shape, reduction.term.dtype, reduction.partials
        rank, step, extents = len(shape), x.strides[-1], _of_each_partial(reduction)
        axes = list(map(x.axis, range(len(x.shape) - 1)))
        x = x.with_axes(*axes[:rank], (lanes, step), *axes[rank:], (extents[-1], step * lanes))
        dense = (extents[0] // size, *shape, lanes)
        buffer = Buffer(f"{self.name}.parts", math.prod(dense) * np.dtype(dtype).itemsize)
        parts = Access.dense(buffer, dtype, dense)
        pieces, *kept, running = map(parts.axis, range(len(dense)))
        with self.blocks("row", extents[0], size, independent=True) as (row, _):
            term = reduction.term.reload(lambda _: x.part(rank + 1, row, size))
            own = parts.part(0, row // size, 1).with_axes(*kept, running)
            super().compute(own, result(dtype), Reduction(reduction.op, (size, *extents[1:]), term))
        term = load(parts.with_axes(*kept, pieces, running))
        super().compute(output, value, replace(reduction, extents=(dense[0], lanes), term=term))

    def _part(self, reduction: Reduction) -> int:
        """The rows of each of some equal pieces, or 0 if none has the terms to repay its cost."""
        if reduction.extents[-1] % reduction.partials:
            return 0
        total, *others = _of_each_partial(reduction)
        across = math.prod(others)

        def time(size: int) -> int:
            share = largest_share(Variable("", total, size), self.sharers)
            return share * across + PART_COST * total // size

        most = -(-total // max(self.machine.bands, self.sharers))
        sizes = (n for n in range(most, 0, -1) if total % n == 0 and n * across >= PART_COST)
        return min(sizes, key=time, default=0)

    def _running(self, output: Access, value: Expr, reduction: Reduction, x: Access) -> None:
        """Adds each piece to running totals, so that a global pooling can end a chain."""
        rank, dtype = len(output.shape), reduction.term.dtype
        total = reduction.extents[0]
        totals = self.scratch("totals", dtype, output.layout.shape)
        super().compute(totals, literal(identity(reduction.op, dtype), dtype))
        # Floats are taken one by one, in the order of the whole reduction, to give its bits.
        is_float = dtype.startswith("float")
        most = 1 if is_float else min(self._piece(x, rank, total), total)
        size = next(n for n in range(most, 0, -1) if total % n == 0)
        with ExitStack() as loops:
            piece = x.part(rank, *loops.enter_context(self.rows(total, size)))
            for axis, extent in enumerate(reduction.extents[1:] * is_float, start=rank + 1):
                piece = piece.part(axis, loops.enter_context(self.blocks(f"k{axis}", extent))[0], 1)
            extents, term = piece.layout.shape[rank:], reduction.term.reload(lambda _: piece)
            running = call(reduction.op, load(totals), result(dtype))
            super().compute(totals, running, replace(reduction, extents=extents, term=term))
        super().compute(output, Sink(output, value).of(load(totals)))


def _of_each_partial(reduction: Reduction) -> Shape:
    """The extents of the terms that go to one of its running results."""
    return *reduction.extents[:-1], reduction.extents[-1] // reduction.partials


def _is_over_rows(output: Access, terms: list[Access]) -> bool:
    """Whether it reduces the rows of one input."""
    if len(terms) != 1 or 0 in terms[0].shape or varies(terms[0].layout):
        return False
    moves = [abs(s) * (n != 1) for n, s in zip(terms[0].shape, terms[0].strides, strict=True)]
    return any(moves) and moves.index(max(moves)) == len(output.shape)
