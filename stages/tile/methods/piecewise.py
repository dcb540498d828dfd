"""For a microcontroller's last bytes: a row in pieces of a few pixels by a few channels."""

from nnmake.ir.expr import load
from nnmake.ir.index import minimum
from nnmake.ir.packing import round_up
from nnmake.ir.primitives import sum_type
from nnmake.ir.program import Parameters
from nnmake.ir.sizes import varies
from nnmake.kernels.sets import FUSED
from nnmake.stages.tile.band import Band
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.layers.weights import pack_weights
from nnmake.stages.tile.methods.direct import Depthwise, Direct, Tile, reshaped
from nnmake.stages.tile.methods.method import Convolution
from nnmake.stages.tile.writer import Writer

# Smaller pieces would spend their time on calls.
PIXELS, DEPTHWISE_CHANNELS = 8, 16


class Piecewise(Direct):
    """It keeps the sums of one piece, where `Direct` keeps those of a row."""

    def applies(self) -> bool:
        layer = self.layer
        is_small_core = self.machine.lean and not self.kernels.has(FUSED)
        return is_small_core and layer.is_int8 and not varies(layer.x.layout.shape)

    @property
    def piece(self) -> int:
        """Its channels."""
        return self.panel

    def write(self, writer: Writer, knobs: Knobs) -> None:
        op, x, lanes = self.layer.op, self.layer.x, self.kernels.lanes
        channels, inputs, run = self.channels, self.inputs, self.adjoining()
        batch, height, width, _ = self.layer.sink.output.layout.shape
        runs, slack = self.length // run, -run % self.depth
        band = Band(x.part(3, 0, inputs), op.window, self.encoding, self.input_pitch, slack)
        filters = reshaped(writer, self.layer.filters, (self.groups, channels, runs, run))
        packed, sink = pack_weights(
            writer, filters, self.layer.sink, lanes, self.panel, self.depth, self.zero()
        )
        padded = round_up(channels, lanes)
        pixels, pitch = min(PIXELS, width), min(self.piece, padded)
        steps = self.steps(band, run)
        sizes = {"runs": runs, "run_length": run + slack, "runs_per_pass": runs, "pitch": pitch}
        scratch = band.scratch(writer, 1)
        all_sums = writer.scratch("sums", sum_type(filters.dtype), (1, 1, pixels, pitch))
        with (
            writer.blocks("image", batch, independent=True) as (image, _),
            writer.blocks("group", self.groups, independent=True) as (group, _),
            writer.rows(height, 1) as (row, _),
        ):
            source = x.part(0, image, 1).part(3, group * inputs, inputs)
            filled = band.fill(writer, scratch, source, row, 1)
            # A kernel is told the width of its rows, so a last, narrower piece is one of its own.
            for start, total, count in (
                (0, width // pixels, pixels),
                (width - width % pixels, int(width % pixels > 0), width % pixels),
            ):
                if not total:
                    continue
                window = Parameters("nn_window", tuple((steps | sizes | {"width": count}).items()))
                with (
                    writer.blocks("piece", total) as (number, _),
                    writer.channels(padded, pitch) as (channel, size),
                ):
                    column, used = start + number * count, minimum(size, channels - channel)
                    seen = filled.part(2, column * op.window.stride[1], op.window.span(1, count))
                    weights, starts = packed.part(group, channel, size)
                    sums = all_sums.part(2, 0, count)
                    refs = weights.ref(), starts.ref(), sums.part(3, 0, size).ref(writes=True)
                    own = self.inputs_of(band, seen, band.ref(seen), channel, size)
                    self.call(writer, Tile(window, own, *refs, 1, count, size))
                    piece = sink.part(0, image, 1).part(1, row, 1).part(2, column, count)
                    piece = piece.part(3, group * channels + channel, used)
                    writer.compute(piece.output, piece.of(load(sums.part(3, 0, used))))


class PiecewiseDepthwise(Piecewise, Depthwise):
    """Its band holds only a piece's channels at a time."""

    def __init__(self, layer: Convolution) -> None:
        super().__init__(layer)
        self.take_groups(range(DEPTHWISE_CHANNELS, 0, -self.panel))

    def applies(self) -> bool:
        return super().applies() and self.layer.is_depthwise

    @property
    def piece(self) -> int:
        return round_up(DEPTHWISE_CHANNELS, self.panel)
