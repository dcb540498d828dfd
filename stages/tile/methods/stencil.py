"""Depthwise convolutions that read their input where it lies: `nn_stencil` in C."""

import numpy as np

from nnmake.ir.expr import load, result
from nnmake.ir.index import minimum
from nnmake.ir.layout import Array
from nnmake.ir.primitives import Conv, sum_type
from nnmake.ir.program import Kernel, Parameters
from nnmake.ir.size import largest, least, typical
from nnmake.ir.tensor import Tensor
from nnmake.kernels.sets import FUSED, MASKS, KernelSet
from nnmake.kernels.sources import c_suffix
from nnmake.stages.tile.access import Sink
from nnmake.stages.tile.band import Encoding, even_blocks
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.layers.weights import constant_access, constant_of, take_bias, values_of
from nnmake.stages.tile.methods.epilogue import FusedEpilogue, fused_epilogue
from nnmake.stages.tile.methods.method import Method
from nnmake.stages.tile.writer import Writer

# The part of a bias that a float sum starts from. The rest has few enough bits to be a float too.
LOW_BIAS = 2**12
# The rows of a column that one dot product takes, where there is one of bytes.
STACKED_ROWS = 4


STENCIL = Kernel(
    "nn_stencil_{t}",
    ("shape", "epilogue", "input", "packed", "output", "top", "height", "rows"),
    "nn_stencil.h",
    "nn_stencil_{weights}.c",
    (FUSED,),
)


class Stencil(Method):
    needs = STENCIL.needs

    def _split(self) -> tuple[Tensor | float, Sink, FusedEpilogue | None]:
        """The bias, the sink without it, and the rest of the epilogue if the kernel applies it."""
        bias, sink = take_bias(self.layer.sink, sum_type(self.layer.x.dtype))
        epilogue = fused_epilogue(sink) if sink.output.dtype == self.layer.x.dtype else None
        is_direct = epilogue and not (epilogue.residual or epilogue.is_fixed_point)
        return bias, sink, epilogue if is_direct else None

    def applies(self) -> bool:
        window, x, lanes = self.layer.op.window, self.layer.x, self.kernels.lanes
        size, stride, channels = window.size[0], window.stride[0], x.layout.shape[3]
        return (
            self.layer.is_depthwise
            and constant_of(self.layer.filters) is not None
            and (size in (3, 5) and stride in (1, 2))
            and (window.size, window.stride, window.dilation)
            == ((size, size), (stride, stride), (1, 1))
            and max(window.before + window.after) < size - stride + 1
            and (channels >= lanes or (self.kernels.has(MASKS) and 2 * channels >= lanes))
            and x.strides[3] == 1
            and x.is_forward
            and (x.dtype == "float32" or self._split()[2] is not None)
        )

    def write(self, writer: Writer, knobs: Knobs) -> None:
        op, x, kernels, lanes = self.layer.op, self.layer.x, self.kernels, self.kernels.lanes
        window, weights = op.window, values_of(self.layer.filters)
        assert weights is not None
        size, stride, (bias, sink, epilogue) = window.size[0], window.stride[0], self._split()
        batch, height, outputs, channels = sink.output.layout.shape
        _, input_rows, width, _ = x.layout.shape
        row_bytes = max(typical(width * stride + outputs), 1) * channels * x.itemsize
        default = even_blocks(height, min(writer.machine.l1, writer.machine.l2 // 4) // row_bytes)
        rows = knobs.pick(
            "rows", default, (even_blocks(height, n) for n in (1, 2, 4, 8, 16, largest(height)))
        )
        # Narrow pixels are read from a copy, after which there is room for the last one's vector.
        sums, padded, spare = None, None, max(lanes - channels, 0)
        if spare:
            extents = (1, least(window.span(0, rows), input_rows), width, channels)
            padded = writer.scratch("rows", x.dtype, extents, spare)
        if not epilogue:
            sums = writer.scratch("sums", x.dtype, (1, rows, outputs, channels))
            epilogue = fused_epilogue(Sink(sums, result(x.dtype)))
        assert epilogue
        biases = np.broadcast_to(bias.array.ravel() if isinstance(bias, Tensor) else bias, channels)
        table = _table(kernels, op, x.dtype, weights[..., 0].transpose(1, 2, 0), biases, epilogue)
        table = np.pad(table, ((0, 0), (0, spare)))
        firsts = np.minimum(np.arange(0, channels, lanes), channels + spare - lanes)
        packed = constant_access(
            writer, "weights", table[:, firsts[:, None] + np.arange(lanes)].swapaxes(0, 1)
        )
        shape = {
            "size": size,
            "stride": stride,
            "channels": channels,
            "width": width,
            "left": window.before[1],
            "outputs": outputs,
            "pixel_step": (padded or x).strides[2],
            "row_step": (padded or x).strides[1],
            "zero_point": op.zero_point,
        }
        parameters = Parameters("nn_stencil", tuple(shape.items())), epilogue.parameters

        with (
            writer.blocks("image", batch, independent=True) as (image, _),
            writer.rows(height, rows) as (row, count),
        ):
            first = window.start(0, row)
            start, given = window.inside(0, row, count, input_rows)
            source = x.part(0, image, 1).part(1, start, given)
            tile = sink.part(0, image, 1).part(1, row, count)
            target = sums.part(1, 0, count) if sums else tile.output
            if padded:
                writer.copy(padded.part(1, 0, given), source)
                source = padded.part(1, 0, given).part(3, 0, lanes)
            refs = source.ref(), packed.ref(), target.ref(writes=True)
            kernel = STENCIL.of(t=c_suffix(x.dtype), weights=c_suffix(self.layer.filters.dtype))
            writer.call(kernel, *parameters, *refs, minimum(first, 0), given, count)
            if sums:
                writer.compute(tile.output, tile.of(load(target)))


def _table(
    kernels: KernelSet, op: Conv, dtype: str, weights: Array, biases: Array, epilogue: FusedEpilogue
) -> Array:
    """The 32-bit words that the kernel reads for each channel, from (row, column, channel)."""
    size, _, channels = weights.shape
    taps = weights.reshape(-1, channels)
    if epilogue.scales is None:
        return np.vstack([taps, biases]).astype(np.float32)
    is_stacked = kernels.depth == STACKED_ROWS
    zero = Encoding.for_sums(dtype, op.zero_point, kernels.dot_input if is_stacked else "int8")
    starts = biases - zero.padding * taps.sum(0, np.int64)
    if not is_stacked:
        rest = biases - biases % LOW_BIAS
        return np.vstack([taps, starts - rest, rest, *epilogue.scales]).astype(np.float32)
    stacks = np.pad(weights, ((0, -size % STACKED_ROWS), (0, 0), (0, 0)))
    stacks = stacks.reshape(-1, STACKED_ROWS, size, channels).transpose(0, 2, 3, 1)
    words = np.ascontiguousarray(stacks).view(np.int32).reshape(-1, channels)
    scales = epilogue.scales.view(np.int32)
    return np.vstack([words, starts, np.zeros(channels, int), *scales]).astype(np.int32)
