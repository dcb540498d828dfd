"""Depthwise convolutions, by a kernel that is compiled for the layer's own window and width."""

import math

import numpy as np

from nnmake.ir.expr import load
from nnmake.ir.index import minimum, varies
from nnmake.ir.layout import Array
from nnmake.ir.primitives import sum_type
from nnmake.ir.program import Kernel, Parameters
from nnmake.ir.size import typical
from nnmake.ir.tensor import Tensor
from nnmake.kernels.sets import FUSED, NEIGHBOURS
from nnmake.kernels.sources import c_suffix
from nnmake.stages.tile.access import Access
from nnmake.stages.tile.band import even_blocks
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.layers.weights import constant_access, constant_of, take_bias, values_of
from nnmake.stages.tile.methods.epilogue import fused_epilogue
from nnmake.stages.tile.methods.method import Method
from nnmake.stages.tile.methods.specialized import FEWEST_STEPS
from nnmake.stages.tile.methods.stencil import STACKED_ROWS, Stencil
from nnmake.stages.tile.writer import Writer

MOST_SIZE = 9
# A tile of fewer sums waits for its multiply-adds.
BUSY_PIXELS = 8

STENCIL_SPECIALIZED = Kernel(
    "nn_specialized_stencil_{t}",
    (
        *("shape", "epilogue", "input", "weights", "starts", "scales", "residual", "outputs"),
        *("top", "height", "rows", "pixels", "last_pixels"),
    ),
    "nn_specialized_stencil_{t}.h",
    needs=(FUSED,),
    is_specialized=True,
)


class SpecializedStencil(Method):
    needs, knob = STENCIL_SPECIALIZED.needs, "shaped_stencil"

    def applies(self) -> bool:
        window, x = self.layer.op.window, self.layer.x
        size, stride = window.size[0], window.stride[0]
        return (
            self.layer.is_depthwise
            and constant_of(self.layer.filters) is not None
            and (1 < size <= MOST_SIZE and stride <= 2)
            and (window.size, window.stride, window.dilation)
            == ((size, size), (stride, stride), (1, 1))
            and max(window.before + window.after) < size
            and x.layout.shape[3] >= self.kernels.lanes
            and x.strides[3] == 1
            and x.is_forward
            and self._tiles() is not None
        )

    def cost(self) -> float:
        size = self.layer.op.window.size[0]
        has_dot_product = self.layer.is_int8 and self.kernels.depth == STACKED_ROWS
        if has_dot_product and Stencil(self.layer).applies():
            return math.inf  # The shared stencil takes four rows in one.
        steps = math.prod(self.layer.typical_output) * size * size / self.kernels.lanes
        return FEWEST_STEPS / max(steps, 1)

    @property
    def _neighbours(self) -> int:
        """The pixels that one multiply takes."""
        return 2 if self.layer.is_int8 and self.kernels.has(NEIGHBOURS) else 1

    def _packed(self, weights: Array) -> Array:
        """From (channel, row, column). The last vector of channels overlaps the one before."""
        channels, lanes, more = len(weights), self.kernels.lanes, self._neighbours - 1
        padded = np.pad(weights, ((0, 0), (0, 0), (more, more)))
        words = np.lib.stride_tricks.sliding_window_view(padded, self._neighbours, 2)
        firsts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
        by_vector = words[firsts[:, None] + np.arange(lanes)].transpose(0, 2, 3, 1, 4)
        return by_vector.astype("float32" if self.layer.is_float else "int16", "C")

    def _tiles(self) -> tuple[int, int] | None:
        """The pixels of a row's tiles and of its last. Only that and the first may meet padding."""
        window, width = self.layer.op.window, self.layer.x.layout.shape[2]
        outputs, size = self.layer.sink.output.layout.shape[2], window.size[1]
        # The registers that a row's weights leave. Pairs take four more to be made and multiplied.
        spare = self.kernels.pixels * self.kernels.vectors + 3 - size - 4 * (self._neighbours - 1)
        most = max(min(spare, 12), BUSY_PIXELS)
        if varies(width):
            return BUSY_PIXELS, 0
        if outputs <= most:
            return outputs, outputs
        found = [
            (pixels, last)
            for pixels in range(most, 0, -1)
            for last in range(most, 0, -1)
            if (outputs - last) % pixels == 0
            and window.start(1, pixels) >= 0
            and window.span(1, outputs - last) - window.before[1] <= width
        ]

        def time(tiles: tuple[int, int]) -> int:
            each, last = (max(pixels, BUSY_PIXELS) + 1 for pixels in tiles)
            return (outputs - tiles[1]) // tiles[0] * each + last

        return min(found, key=time, default=None)

    def write(self, writer: Writer, knobs: Knobs) -> None:
        op, x, tiles = self.layer.op, self.layer.x, self._tiles()
        window, weights = op.window, values_of(self.layer.filters)
        assert weights is not None and tiles
        bias, sink = take_bias(self.layer.sink, sum_type(x.dtype))
        batch, height, outputs, channels = sink.output.layout.shape
        _, input_rows, width, _ = x.layout.shape
        is_like_input = (sink.output.dtype == "float32") == self.layer.is_float
        epilogue = fused_epilogue(sink) if is_like_input else None

        biases = np.broadcast_to(bias.array.ravel() if isinstance(bias, Tensor) else bias, channels)
        starts = constant_access(writer, "starts", biases.astype(sum_type(x.dtype)))
        packed, scales = constant_access(writer, "weights", self._packed(weights[..., 0])), None
        if epilogue and epilogue.scales is not None:
            scales = constant_access(writer, "scales", epilogue.scales)

        # Sums are to stay in the first-level cache until the nest takes them.
        budget = writer.machine.l2 // 16 if epilogue else writer.machine.l1 // 2
        if self.layer.is_float:
            # Its inputs are large too, and a taller block reads them less often.
            budget = min(8 * budget, writer.machine.l2 // 2)
        default = even_blocks(height, budget // (max(typical(outputs), 1) * channels * 4))
        rows = knobs.pick("rows", default, (even_blocks(height, n) for n in (1, 2, 4, 8, 16)))
        extents = 1, rows, outputs, channels
        sums = None if epilogue else writer.scratch("sums", starts.dtype, extents)
        shape = {
            "size": window.size[0],
            "stride": window.stride[0],
            "channels": channels,
            "width": width,
            "left": window.before[1],
            "outputs": outputs,
            "pixel_step": x.strides[2],
            "row_step": x.strides[1],
            "zero_point": op.zero_point,
            "flip": 128 * (x.dtype == "uint8"),
        }
        with (
            writer.blocks("image", batch, independent=True) as (image, _),
            writer.rows(height, rows) as (row, count),
        ):

            def part(y: Access) -> Access:
                return y.part(0, image, 1).part(1, row, count)

            start, given = window.inside(0, row, count, input_rows)
            tile = sink.each(part)
            target = sums.part(1, 0, count) if sums else tile.output
            writer.call(
                STENCIL_SPECIALIZED.of(t=c_suffix(self.layer.filters.dtype)),
                Parameters("nn_stencil", tuple(shape.items())),
                epilogue.parameters if epilogue else 0,
                x.part(0, image, 1).part(1, start, given).ref(),
                packed.ref(),
                starts.ref(),
                scales.ref() if scales else 0,
                part(epilogue.residual).ref() if epilogue and epilogue.residual else 0,
                target.ref(writes=True),
                *(minimum(window.start(0, row), 0), given, count, *tiles),
            )
            if sums:
                writer.compute(tile.output, tile.of(load(target)))
