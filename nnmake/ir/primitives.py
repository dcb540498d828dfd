"""What a node can compute. Each primitive states its shape, work, input region and value.

On 8-bit integers a sum is exact, in int32, and is taken over `x - zero_point`. Padding adds nothing
to a sum and never wins a maximum.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnmake.ir.index import maximum, minimum, simplest
from nnmake.ir.layout import Array, Layout, Shape, broadcast_shapes
from nnmake.ir.record import Record
from nnmake.ir.shortcuts import Shortcut
from nnmake.ir.size import Size, Varies, always, largest
from nnmake.ir.tensor import Tensor

Region = tuple[range, ...]
Pair = tuple[int, int]
Inputs = Sequence[Tensor]

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
# Equal terms round the same way each time, so a float32 total of n drifts by up to n / 2^25.
MOST_TERMS = 1024
# A dot product up to this length, as of 3x3 by 512 channels, keeps one total for the sake of speed.
LONGEST_PRODUCT = 4608
# A float32 holds every integer up to this, which so many products of two bytes never reach.
EXACT_SUM, _EXACT_TERMS = 2**24, 256


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def broadcast_region(shape: Shape, region: Region) -> Region:
    """The part of a tensor of that shape which a region of its broadcast reads."""
    return tuple(range(1) if n == 1 else part for n, part in zip(shape, region, strict=True))


def sum_type(dtype: str) -> str:
    return "int32" if dtype in ("int8", "uint8", "int16") else dtype


def total_type(reduction: str, dtype: str, terms: int) -> str:
    """The type in which one running total takes so many terms."""
    drifts = dtype == "float32" and reduction in ("add", "mul") and largest(terms) > MOST_TERMS
    return "float64" if drifts else dtype


def identity(reduction: str, dtype: str) -> Any:
    """The value that leaves a reduction unchanged."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    kind = np.dtype(dtype).kind
    if kind in "iu":
        return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max
    return {"f": (-np.inf, np.inf), "b": (False, True)}[kind][reduction == "min"]


def _centered(x: Array, zero_point: int) -> Array:
    widened = x if x.dtype.kind == "f" else x.astype(sum_type(x.dtype.name), copy=False)
    return widened - zero_point if zero_point else widened


def _combined(reduction: str, terms: Iterable[Array], count: int, dtype: str) -> Array:
    total = total_type(reduction, dtype, count)
    widened = (term.astype(total, copy=False) for term in terms)
    return np.asarray(reduce(REDUCTIONS[reduction], widened), dtype)


def _sums_stay_exact(a: Array, b: Array) -> bool:
    """No part of a dot product exceeds the product of its two vectors' lengths."""
    if a.shape[-1] <= _EXACT_TERMS:
        return True
    rows, columns = np.einsum("...k,...k", a, a), np.einsum("...kn,...kn->...n", b, b)
    # Half the room is left for the rounding of these squares.
    return float(rows.max()) * float(columns.max(initial=0)) < EXACT_SUM**2 / 2


def _product(a: Array, b: Array) -> Array:
    """Floats hold sums of narrow integers exactly, and numpy multiplies them far faster."""
    if b.dtype.kind in "iu" and b.itemsize == 1 and a.size and -256 < a.min() <= a.max() < 256:
        left, right = a.astype(np.float32), b.astype(np.float32)
        terms = a.shape[-1] if _sums_stay_exact(left, right) else _EXACT_TERMS
        parts = (slice(k, k + terms) for k in range(0, a.shape[-1], terms))
        return reduce(
            np.add, ((left[..., k] @ right[..., k, :]).astype(np.int32) for k in parts)
        ).astype(a.dtype, copy=False)
    if b.dtype.kind in "iu" and b.itemsize <= 2:
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    if a.shape[-1] <= LONGEST_PRODUCT:
        return np.asarray(a @ b)
    blocks = (slice(k, k + MOST_TERMS) for k in range(0, a.shape[-1], MOST_TERMS))
    return _combined("add", (a[..., k] @ b[..., k, :] for k in blocks), a.shape[-1], a.dtype.name)


@dataclass(frozen=True)
class Primitive(Record):
    takes_epilogue: ClassVar[bool] = True
    """Whether elementwise work on the result can join the node."""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def shape(self, inputs: Inputs) -> Shape:
        raise NotImplementedError

    def dtype(self, inputs: Inputs) -> str:
        return inputs[0].dtype

    def macs(self, inputs: Inputs) -> int:
        return 0

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        """The part of each input that this region of the result needs."""
        return [whole(x.shape) for x in inputs]

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Elementwise(Primitive):
    """No inputs and no result of its own: the node's epilogue is all that it computes."""

    extents: Shape

    def shape(self, inputs: Inputs) -> Shape:
        return self.extents

    def dtype(self, inputs: Inputs) -> str:
        return "bool"

    def evaluate(self, *arrays: Array) -> Array:
        return np.broadcast_to(False, self.extents)


@dataclass(frozen=True)
class View(Primitive):
    """Reshapes, transposes, slices and broadcasts."""

    layout: Layout
    takes_epilogue = False

    def shape(self, inputs: Inputs) -> Shape:
        low, high = self.layout.reach
        # What varies may be empty, and then reaches nowhere. The program's verifier checks it.
        if not any(isinstance(n, Size) for n in (low, high, inputs[0].size)):
            assert not self.layout.size or 0 <= low <= high < inputs[0].size
        return self.layout.shape

    def evaluate(self, *arrays: Array) -> Array:
        return self.layout.read(arrays[0])


@dataclass(frozen=True)
class Field(Primitive):
    """One result of a primitive that has several. It yields them as one bundle of bytes."""

    offset: int
    type: str
    extents: Shape
    takes_epilogue = False
    ALIGNMENT: ClassVar[int] = 16

    @staticmethod
    def bundle(results: Sequence[tuple[str, Shape]]) -> tuple[list["Field"], int]:
        """A field for each type and shape, and the bytes of their bundle."""
        fields, end = [], 0
        for dtype, shape in results:
            fields.append(Field(end + -end % Field.ALIGNMENT, dtype, shape))
            end = fields[-1].end
        return fields, end

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.extents) * np.dtype(self.type).itemsize

    def shape(self, inputs: Inputs) -> Shape:
        return self.extents

    def dtype(self, inputs: Inputs) -> str:
        return self.type

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0][self.offset : self.end].view(self.type).reshape(self.extents)


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int
    takes_epilogue = False

    def shape(self, inputs: Inputs) -> Shape:
        others = {x.shape[: self.axis] + x.shape[self.axis + 1 :] for x in inputs}
        if len(others) > 1:
            raise ValueError(f"cannot join {[x.shape for x in inputs]} along axis {self.axis}")
        shape, total = inputs[0].shape, sum(x.shape[self.axis] for x in inputs)
        return (*shape[: self.axis], total, *shape[self.axis + 1 :])

    def parts(self, inputs: Inputs) -> Iterator[Pair]:
        """The start and the extent of each input along the axis."""
        extents = [x.shape[self.axis] for x in inputs]
        return zip(accumulate(extents, initial=0), extents, strict=False)

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        wanted = region[self.axis]
        spans = (
            range(count)[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]
            for start, count in self.parts(inputs)
        )
        return [(*region[: self.axis], span, *region[self.axis + 1 :]) for span in spans]

    def evaluate(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Window(Record):
    """A window that slides over the height and width of an NHWC tensor."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    def start(self, axis: int, output: Any) -> Any:
        """The first input of an output's window, which is below zero within the padding."""
        return output * self.stride[axis] - self.before[axis]

    def span(self, axis: int, outputs: Any = 1) -> Any:
        """How many padded inputs a row (axis 0) or column of so many outputs covers."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def inside(self, axis: int, first: Any, outputs: Any, extent: int) -> tuple[Any, Any]:
        """The first and the count of the inputs that so many outputs read, less padding."""
        start = self.start(axis, first)
        low, high = maximum(start, 0), minimum(start + simplest(self.span(axis, outputs)), extent)
        return low, simplest(maximum(high - low, 0))

    def slide(self, shape: Shape) -> Shape:
        """The batch, height and width of the result."""
        room = [shape[1 + a] + self.before[a] + self.after[a] - self.span(a) for a in (0, 1)]
        # A matrix product is a window of one pixel, and its rows may come to none.
        spare = [isinstance(n, Size) and self.span(a) == 1 for a, n in enumerate(room)]
        if not all(always(n + more) for n, more in zip(room, spare, strict=True)):
            cause = f"a window of {self.size} does not fit an input of {shape[1:3]}"
            if min(map(largest, room)) < 0:
                raise ValueError(cause)
            raise Varies(f"At the smallest sizes, {cause}.", "Raise `min` in model.dims.")
        return shape[0], room[0] // self.stride[0] + 1, room[1] // self.stride[1] + 1

    def region(self, shape: Shape, region: Region) -> Region:
        """The batch, rows and columns that a region of the result reads, less padding."""
        spans = []
        for axis, outputs in enumerate(region[1:3]):
            start, count = self.inside(axis, outputs.start, len(outputs), shape[1 + axis])
            spans.append(range(start, start + count))
        return region[0], *spans

    def taps(self, x: Array, padding: Any) -> list[Array]:
        """For each position in the window, the input that every output sees there."""
        windows = self.windows(x, padding)
        return [windows[:, :, :, i, j] for i, j in np.ndindex(self.size)]

    def windows(self, x: Array, padding: Any) -> Array:
        """What each output sees, as a view of (batch, height, width, row, column, channel)."""
        pads = ((0, 0), *zip(self.before, self.after, strict=True), (0, 0))
        padded = x
        if any(self.before + self.after):
            padded = np.full(
                [n + sum(p) for n, p in zip(x.shape, pads, strict=True)], padding, x.dtype
            )
            (top, left), (_, rows, columns, _) = self.before, x.shape
            padded[:, top : top + rows, left : left + columns] = x
        image, *pixel, channel = padded.strides
        steps = (
            n * step
            for by in (self.stride, self.dilation)
            for n, step in zip(pixel, by, strict=True)
        )
        shape = *self.slide(x.shape), *self.size, x.shape[3]
        return as_strided(padded, shape, (image, *steps, channel), writeable=False)


@dataclass(frozen=True)
class Conv(Primitive):
    """An NHWC input, and weights of shape (outputs, height, width, inputs of one group)."""

    window: Window
    groups: int = 1
    zero_point: int = 0
    allows_winograd: bool = False
    """Whether a float result may carry the rounding errors of its neighbours' windows."""
    channel_axis: ClassVar[int] = 0
    """The axis of the weights along which the output channels lie."""

    def shape(self, inputs: Inputs) -> Shape:
        x, weights = inputs
        if x.shape[3] != weights.shape[3] * self.groups or weights.shape[0] % self.groups:
            raise ValueError(
                f"the input has {x.shape[3]} channels, but the weights are for "
                f"{weights.shape[3]} in each of {self.groups} groups"
            )
        assert weights.shape[1:3] == self.window.size
        return *self.window.slide(x.shape), weights.shape[0]

    def dtype(self, inputs: Inputs) -> str:
        return sum_type(inputs[0].dtype)

    def is_depthwise(self, weights: Shape) -> bool:
        """Whether each of several output channels sees one input channel of its own."""
        return self.groups == weights[0] != 1 and weights[3] == 1

    def macs(self, inputs: Inputs) -> int:
        return math.prod(self.shape(inputs)) * math.prod(inputs[1].shape[1:])

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        x, weights = inputs
        outputs, depth = weights.shape[0] // self.groups, weights.shape[3]
        channels = range(region[3].start // outputs * depth, -(-region[3].stop // outputs) * depth)
        return [
            (*self.window.region(x.shape, region), channels),
            (region[3], *whole(weights.shape[1:])),
        ]

    def evaluate(self, *arrays: Array) -> Array:
        x, weights = arrays
        if (sums := CONVOLUTIONS(self, x, weights)) is not None:
            return sums
        x, outputs, depth = _centered(x, self.zero_point), weights.shape[0], weights.shape[3]
        if self.is_depthwise(weights.shape):
            taps, columns = self.window.taps(x, 0), weights.reshape(outputs, -1).T
            return _combined("add", map(np.multiply, taps, columns), len(taps), taps[0].dtype.name)
        windows, length = self.window.windows(x, 0), math.prod(weights.shape[1:])
        by_group = np.moveaxis(windows.reshape(*windows.shape[:5], self.groups, depth), 5, 0)
        patches = np.ascontiguousarray(by_group).reshape(self.groups, -1, length)
        sums = _product(patches, weights.reshape(self.groups, -1, length).mT)
        return sums.transpose(1, 0, 2).reshape(*windows.shape[:3], outputs)


CONVOLUTIONS = Shortcut[[Conv, Array, Array]]()
"""To the sums of a convolution, from its input and its weights."""


@dataclass(frozen=True)
class MatMul(Primitive):
    """(..., M, K) times (..., K, N). Both have one rank, and their leading axes broadcast."""

    zero_point: int = 0
    allows_rounding: bool = False
    """Whether float inputs may be rounded to 8 bits, in short groups, for compressed weights."""
    channel_axis: ClassVar[int] = -1

    def shape(self, inputs: Inputs) -> Shape:
        a, b = inputs
        if a.shape[-1] != b.shape[-2] or a.rank != b.rank:
            raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
        return *broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]

    def dtype(self, inputs: Inputs) -> str:
        return sum_type(inputs[0].dtype)

    def macs(self, inputs: Inputs) -> int:
        return math.prod(self.shape(inputs)) * inputs[0].shape[-1]

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        a, b = (broadcast_region(x.shape[:-2], region[:-2]) for x in inputs)
        depth = range(inputs[0].shape[-1])
        return [(*a, region[-2], depth), (*b, depth, region[-1])]

    def evaluate(self, *arrays: Array) -> Array:
        return _product(_centered(arrays[0], self.zero_point), arrays[1])


@dataclass(frozen=True)
class Pool(Primitive):
    """The sum (`add`) or the `max` of each window of an NHWC input."""

    reduction: str
    window: Window
    zero_point: int = 0

    def shape(self, inputs: Inputs) -> Shape:
        return *self.window.slide(inputs[0].shape), inputs[0].shape[3]

    def dtype(self, inputs: Inputs) -> str:
        return sum_type(inputs[0].dtype) if self.reduction == "add" else inputs[0].dtype

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        return [(*self.window.region(inputs[0].shape, region), region[3])]

    def evaluate(self, *arrays: Array) -> Array:
        x = _centered(arrays[0], self.zero_point) if self.reduction == "add" else arrays[0]
        taps = self.window.taps(x, identity(self.reduction, x.dtype.name))
        return _combined(self.reduction, taps, len(taps), x.dtype.name)


@dataclass(frozen=True)
class Reduce(Primitive):
    """One of `REDUCTIONS` over some axes, which keep one element each."""

    reduction: str
    axes: Shape
    zero_point: int = 0

    def shape(self, inputs: Inputs) -> Shape:
        return tuple(1 if a in self.axes else n for a, n in enumerate(inputs[0].shape))

    def dtype(self, inputs: Inputs) -> str:
        return sum_type(inputs[0].dtype) if self.reduction == "add" else inputs[0].dtype

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        everything = whole(inputs[0].shape)
        return [tuple(everything[a] if a in self.axes else r for a, r in enumerate(region))]

    def evaluate(self, *arrays: Array) -> Array:
        x = _centered(arrays[0], self.zero_point) if self.reduction == "add" else arrays[0]
        start = identity(self.reduction, x.dtype.name)
        ufunc = REDUCTIONS[self.reduction]
        total = total_type(self.reduction, x.dtype.name, math.prod(x.shape[a] for a in self.axes))
        return np.asarray(ufunc.reduce(x, self.axes, total, keepdims=True, initial=start), x.dtype)


@dataclass(frozen=True)
class Softmax(Primitive):
    axis: int

    def shape(self, inputs: Inputs) -> Shape:
        return inputs[0].shape

    def regions(self, inputs: Inputs, region: Region) -> list[Region]:
        row = range(inputs[0].shape[self.axis])
        return [(*region[: self.axis], row, *region[self.axis + 1 :])]

    def evaluate(self, *arrays: Array) -> Array:
        x = arrays[0].astype(np.float64)
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True), arrays[0].dtype)
