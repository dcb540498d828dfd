"""Writes the statements of one step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from nnmake.ir.expr import Expr, load, result
from nnmake.ir.index import Index, Symbolic, Variable, minimum, simplest
from nnmake.ir.layout import pace
from nnmake.ir.packing import round_up
from nnmake.ir.primitives import Primitive, total_type
from nnmake.ir.program import (
    Argument,
    Buffer,
    Call,
    Guard,
    Kernel,
    Loop,
    Nest,
    Operand,
    Reduction,
    Statement,
    largest_share,
)
from nnmake.ir.size import Size, always, largest, typical
from nnmake.kernels.sets import FUSED, KernelSet
from nnmake.stages.tile.access import Access
from nnmake.stages.tile.choices import Choices
from nnmake.stages.tile.layers import LAYERS

SIZES_TRIED = 8


@dataclass(frozen=True)
class Machine:
    """What tiling knows of a CPU. Cache sizes are in bytes."""

    kernels: KernelSet
    l1: int
    l2: int
    lean: bool = False
    """Whether memory counts before speed, so that layers take the least scratch that they can."""
    threads: int = 1
    bands: int = 1
    """Layers that go through their rows in equally many bands hand few rows on between them."""
    choices: Choices = field(default_factory=Choices)

    @property
    def fuses(self) -> bool:
        """Whether layers may take the kernels that are built for speed."""
        return not self.lean and self.kernels.has(FUSED)

    def layer(self, op: Primitive) -> Callable[..., None]:
        return LAYERS[type(op)]


class Writer:
    def __init__(self, name: str, machine: Machine, sharers: int = 1) -> None:
        """With several `sharers`, rows come in blocks that so many threads can divide evenly."""
        self.name = name
        self.sharers = sharers
        self.machine = machine
        self.body: list[Statement] = []

    def scratch(self, purpose: str, dtype: str, shape: Sequence[int], slack: int = 0) -> Access:
        size = (largest(math.prod(shape)) + slack) * np.dtype(dtype).itemsize
        return Access.dense(Buffer(f"{self.name}.{purpose}", size, scratch=True), dtype, shape)

    @contextmanager
    def blocks(
        self, name: str, total: int, size: int = 1, independent: bool = False, rereads: bool = False
    ) -> Iterator[tuple[Index, Index]]:
        """A loop over `total` things, `size` at a time. Gives a block's start and count.

        Only an `independent` loop, as `Loop` defines it, is shared by threads or joins a chain.
        """
        variable, outer = Variable(name, total, size), self.body
        self.body = []
        if always(size - total):
            yield 0, total
            self.body = [*outer, *Guard.around(tuple(self.body), total)]
            return
        yield variable, minimum(size, total - variable)
        self.body = [*outer, Loop(variable, tuple(self.body), independent, rereads)]

    @contextmanager
    def rows(
        self, total: int, size: int, grain: int = 1, fewest: int = 1
    ) -> Iterator[tuple[Index, Index]]:
        """The loop of a layer that works through its output's rows, at most `size` at a time.

        If it takes fewer, then a multiple of `grain`. It has no bands of under `fewest` rows.
        """
        if self.sharers > 1 and (usual := typical(total)):
            most = min(size, round_up(-(-usual // self.sharers), grain))
            sizes = range(most, max(most // 2, most - SIZES_TRIED * grain), -grain)
            size = min(sizes, key=lambda n: largest_share(Variable("", usual, n), self.sharers))
        bands, band = self.machine.bands, total
        with ExitStack() as loops:
            first: Index = 0
            is_tall = not isinstance(total, Size) and total >= bands * max(fewest, 1)
            if is_tall and bands > 1 and total % (bands * grain) == 0:
                band = total // bands
                most = min(size, band)
                parts = (n for n in range(most, most // 3, -1) if band % n == n % grain == 0)
                size = next(parts, round_up(-(-band // -(-band // most)), grain))
                first, _ = loops.enter_context(self.blocks("band", total, band, independent=True))
            row, count = loops.enter_context(self.blocks("row", band, size, independent=True))
            yield first + row, count

    def channels(self, total: int, size: int) -> AbstractContextManager[tuple[Index, Index]]:
        """The loop of a layer over blocks of its output channels."""
        return self.blocks("channel", total, size, independent=True, rereads=True)

    def call(self, kernel: Kernel, *arguments: Argument, fault: str = "") -> None:
        assert self.machine.kernels.has(*kernel.needs), f"{kernel.name} needs {kernel.needs}"
        self.body.append(Call(kernel, arguments, fault))

    def copy(self, target: Access, source: Access) -> None:
        if target != source and 0 not in target.shape:
            self.compute(target, load(source))

    def reduce(self, output: Access, value: Expr, reduction: Reduction) -> None:
        """As `compute`, with running totals that are wide enough not to drift."""
        dtype, terms = reduction.term.dtype, math.prod(reduction.extents) // reduction.partials
        total = total_type(reduction.op, dtype, terms)
        value = value.substitute({result(dtype): result(total).cast(dtype)})
        self.compute(output, value, replace(reduction, term=reduction.term.cast(total)))

    def compute(self, output: Access, value: Expr, reduction: Reduction | None = None) -> None:
        """`output = value`, where `value` loads accesses that broadcast to the output.

        The accesses that a reduction's term loads have its extents after the output's.
        """
        rank = len(output.shape)
        inner = reduction.extents if reduction else ()
        terms = list(reduction.term.loads()) if reduction else []
        accesses = list(dict.fromkeys([output, *value.loads(), *terms]))
        strides = [
            (*x.broadcast((*output.shape, *x.shape[rank:])).strides, *(0 for _ in inner))
            for x in accesses
        ]
        loops = _merged_loops(output.shape, strides)
        operands = tuple(
            Operand(x.dtype, (*(s[axis] for _, axis in loops), *s[rank : rank + len(inner)]))
            for x, s in zip(accesses, strides, strict=True)
        )
        number = {access: n for n, access in enumerate(accesses)}.__getitem__
        if reduction:
            reduction = Reduction(
                reduction.op, inner, reduction.term.reload(number), reduction.partials
            )
        extents = tuple(None if isinstance(extent, Symbolic) else extent for extent, _ in loops)
        refs = (x.ref(writes=n == 0) for n, x in enumerate(accesses))
        counts = (extent for extent, _ in loops if isinstance(extent, Symbolic))
        nest = Nest(extents, operands, value.reload(number), reduction)
        self.body.append(Call(nest, (*refs, *counts)))


def _merged_loops(
    shape: Sequence[Index], strides: Sequence[Sequence[int]]
) -> list[tuple[Index, int]]:
    """The fewest loops that walk the output in its order in memory.

    Each is an extent, and the axis whose strides it takes.
    """
    loops: list[tuple[Index, int]] = []
    for axis in sorted(range(len(shape)), key=lambda axis: -pace(strides[0][axis])):
        extent = simplest(shape[axis])
        if extent == 1:
            continue
        if loops and all(s[loops[-1][1]] == s[axis] * extent for s in strides):
            loops[-1] = loops[-1][0] * extent, axis
        else:
            loops.append((extent, axis))
    return loops
