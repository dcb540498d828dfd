"""A layer's weights and bias, in the order in which the kernels read them."""

import math
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import numpy as np

from nnmake.ir.affine import sole_user
from nnmake.ir.expr import Expr, literal, load, result
from nnmake.ir.index import Index, is_number, varies
from nnmake.ir.layout import Array
from nnmake.ir.packing import Panels, Starts, round_up
from nnmake.ir.primitives import sum_type
from nnmake.ir.program import Buffer, Contents, Verbatim
from nnmake.ir.tensor import Tensor
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.writer import Writer

# Layers with the same weights, such as the steps of a recurrence, share one packed copy.
_PACKED: WeakValueDictionary[Contents, Buffer] = WeakValueDictionary()


@dataclass(frozen=True)
class Packed:
    """Both are (groups, channels filled to whole vectors, ...)."""

    weights: Access
    starts: Access

    def part(self, group: Index, channel: Index, channels: Index) -> tuple[Access, Access]:
        weights, starts = (
            x.part(0, group, 1).part(1, channel, channels) for x in (self.weights, self.starts)
        )
        return weights, starts


def packed_buffer(name: str, size: int, contents: Contents) -> Buffer:
    return _PACKED.setdefault(contents, Buffer(name, size, contents))


def constant_of(access: Access) -> Tensor | None:
    """The constant that an access reads, if it reads the same elements at every turn and size."""
    contents = access.buffer.contents
    moving = (n for axis in zip(access.shape, access.strides, strict=True) if axis[1] for n in axis)
    is_fixed = all(map(is_number, (access.offset, *moving)))
    return contents.tensor if isinstance(contents, Verbatim) and is_fixed else None


def values_of(access: Access) -> Array | None:
    if not (tensor := constant_of(access)) or varies(*access.shape):
        return None
    assert isinstance(access.offset, int)
    return replace(access.layout, offset=access.offset).read(tensor.array)


def channel_constant(expr: Expr, sink: Sink) -> Array | None:
    """The value for each channel of a literal, or of a constant that depends on nothing else."""
    if expr.op == "literal":
        return np.full(sink.output.layout.shape[3], expr.value, expr.dtype)
    if expr.op != "load" or any(expr.value.strides[:3]):
        return None
    return values_of(expr.value.with_axes(expr.value.axis(3)))


def constant_access(writer: Writer, purpose: str, array: Array) -> Access:
    tensor = Tensor.constant(array, f"{writer.name}.{purpose}")
    return Access.dense(
        Buffer(tensor.name, tensor.nbytes, Verbatim(tensor)), tensor.dtype, tensor.shape
    )


def pack_weights(
    writer: Writer, weights: Access, sink: Sink, lanes: int, width: int, depth: int, zero: int
) -> tuple[Packed, Sink]:
    """Packs what `Panels` takes. Also gives the sink, less a bias that it took."""
    groups, channels, *runs, length = weights.layout.shape
    dtype = sum_type(weights.dtype)
    shape = groups, round_up(channels, lanes), math.prod(runs) * round_up(length, depth)
    panels = writer.scratch("weights", weights.dtype, shape)
    starts = writer.scratch("starts", dtype, shape[:2])
    if not (tensor := constant_of(weights)):
        _pack_at_run_time(writer, weights, panels, width)
        writer.compute(starts, literal(0, dtype))
        return Packed(panels, starts), sink

    def holding(access: Access, contents: Panels | Starts) -> Access:
        return replace(
            access, buffer=packed_buffer(access.buffer.name, access.buffer.size, contents)
        )

    assert isinstance(weights.offset, int)
    layout = replace(weights.layout, offset=weights.offset)
    bias, sink = take_bias(sink, dtype)
    return Packed(
        holding(panels, Panels(tensor, layout, lanes, width, depth)),
        holding(starts, Starts(tensor, layout, lanes, dtype, bias, zero)),
    ), sink


def take_bias(sink: Sink, dtype: str) -> tuple[Tensor | float, Sink]:
    """A sum can start from its bias at no cost."""
    sums = result(dtype)
    addition = sole_user(sink.epilogue, sums)
    if not (addition and addition.op == "add" and addition.args[0] is sums):
        return 0, sink
    bias, rest = addition.args[1], Sink(sink.output, sink.epilogue.substitute({addition: sums}))
    if bias.op == "literal":
        return bias.value, rest
    if bias.op == "load" and bias.value.strides == (0, 0, 0, 1):
        tensor = constant_of(bias.value)
        if tensor and tensor.size == bias.value.shape[3]:
            return tensor, rest
    return 0, sink


def _pack_at_run_time(writer: Writer, weights: Access, panels: Access, width: int) -> None:
    """As `Panels` does, for float weights that the model computes."""
    _, channels, runs, length = weights.layout.shape
    padded, depth = panels.layout.shape[1:]
    last = channels // width * width
    if padded != channels:
        writer.compute(panels.part(1, last, padded - last), literal(0, panels.dtype))
    for first, count, used, room in (
        (0, last // width, width, width),
        (last, 1, channels - last, padded - last),
    ):
        if count and used:
            step = weights.strides[1]
            source = weights.part(1, first, 1).with_axes(
                weights.axis(0),
                (count, width * step),
                (used, step),
                weights.axis(2),
                weights.axis(3),
            )
            target = panels.part(1, first, 1).with_axes(
                panels.axis(0),
                (count, width * depth),
                (used, 1),
                (runs, length * room),
                (length, room),
            )
            writer.compute(target, load(source))
