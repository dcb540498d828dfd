"""Convolution as it is defined: a micro-kernel, in loops over bands of rows and blocks of channels.

The methods that differ only in their micro-kernel extend `Direct`.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from nnmake.ir.expr import load
from nnmake.ir.index import Index, minimum
from nnmake.ir.packing import round_up
from nnmake.ir.primitives import sum_type
from nnmake.ir.program import Argument, Kernel, Parameters, Ref
from nnmake.ir.size import largest, typical
from nnmake.kernels.sets import FUSED, MASKS, WIDE
from nnmake.kernels.sources import c_suffix
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.band import Band, Encoding, even_blocks, rows_within
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.layers.weights import constant_access, pack_weights
from nnmake.stages.tile.methods.epilogue import FusedEpilogue, fused_epilogue
from nnmake.stages.tile.methods.method import Convolution, Method
from nnmake.stages.tile.writer import Writer

# Best first. A nest over fewer neighbouring channels spends its time on loop overhead.
NEST_CHANNELS = (64, 96, 80, 72, 48, 112, 120)
# Best first. With so few channels, the rows of a large depthwise window stay in the cache.
GROUP_CHANNELS = (32, 48, 40, 24, 56, 16)
FEWEST_TILES = 2

_SUMS = ("band", "weights", "starts", "sums", "pixels", "channels")
CONV = Kernel("nn_conv_{t}", ("window", *_SUMS), "nn_conv.h", "nn_{t}.c")
DEPTHWISE = Kernel("nn_depthwise_{t}", ("window", *_SUMS), "nn_conv.h", "nn_{t}.c")
CONV_FUSED = Kernel(
    "nn_conv_fused_{t}",
    ("window", "epilogue", *_SUMS, "scales", "residual", "outputs"),
    "nn_fused.h",
    "nn_fused_{t}.c",
    (FUSED,),
)


class ChannelBlock(NamedTuple):
    """A loop over `total` channels from `first` on, `size` at a time."""

    first: int
    total: int
    size: int
    epilogue: FusedEpilogue | None
    """Without one, the kernel leaves sums for a nest."""


class Tile(NamedTuple):
    """What a micro-kernel is called with, by the names of its parameters."""

    window: Parameters
    band: Ref
    weights: Ref
    starts: Ref
    sums: Ref
    rows: Index
    width: int
    channels: Index
    epilogue: Argument = 0
    scales: Argument = 0
    residual: Argument = 0
    outputs: Argument = 0

    @property
    def longest_rows(self) -> tuple[Index, Index]:
        """Its rows and their width, where rows that adjoin count as one."""
        steps = dict(self.window.fields)
        is_one_row = steps["row_step"] == steps["pixel_step"] * self.width
        return (1, self.rows * self.width) if is_one_row else (self.rows, self.width)

    def arguments(self, kernel: Kernel, **others: Argument) -> list[Argument]:
        known = {**self._asdict(), "pixels": self.rows * self.width, **others}
        return [known[name] for name in kernel.parameters]


class Direct(Method):
    """A window is `runs` of neighbouring inputs, and a pass takes as many as the cache holds."""

    def __init__(self, layer: Convolution) -> None:
        super().__init__(layer)
        outputs, rows, columns, self.inputs = layer.filters.layout.shape
        self.groups, self.channels = layer.op.groups, outputs // layer.op.groups
        self.length = rows * columns * self.inputs
        """The weights of one output channel."""
        self.input_type = "float32" if layer.is_float else self.kernels.dot_input
        self.depth = 1 if layer.is_float else self.kernels.depth
        self.input_pitch = self.inputs
        self.lanes, self.panel = self.kernels.lanes, self.kernels.panel
        self.can_fuse = self.machine.fuses
        self.suffix = c_suffix(layer.filters.dtype)

    def applies(self) -> bool:
        return self.layer.is_float or self.layer.is_int8

    @property
    def streams(self) -> bool:
        """Whether the second-level cache passes weights faster than a tile multiplies them."""
        return self.layer.is_float and self.machine.fuses and not self.kernels.has(WIDE)

    def pass_length(self, knobs: Knobs) -> int:
        """The most weights of one channel that a pass takes."""
        itemsize, depth = self.layer.filters.itemsize, self.depth
        fitting = max(self.machine.l1 // 2 // (self.panel * itemsize), depth)
        lengths = [fitting, max(fitting // 2, depth), 2 * fitting, 8 * fitting]
        if self.streams:
            lengths.insert(0, max(self.machine.l2 // 4 // (self.panel * itemsize), fitting))
        default, *others = (min(length, self.length) for length in lengths)
        return knobs.pick("pass", default, others)

    def adjoining(self) -> int:
        """A row of the window if its pixels adjoin, and else a pixel. A run is an even part."""
        window = self.layer.op.window
        return self.inputs * (window.size[1] if window.dilation[1] == 1 else 1)

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding.for_sums(self.layer.x.dtype, self.layer.op.zero_point, self.input_type)

    def zero(self) -> int:
        """What stands for zero among the micro-kernel's inputs."""
        return int(self.encoding.padding)

    def blocks(self, epilogue: FusedEpilogue | None) -> list[ChannelBlock]:
        """The kernel applies the epilogue to the channels that it can store."""
        channels, panel, machine = self.channels, self.panel, self.machine
        padded = round_up(channels, self.lanes)
        fused = (channels if self.stores_all else channels // panel * panel) if epilogue else 0
        size = min(panel if fused or machine.lean else round_up(self.nest_channels, panel), padded)
        blocks = [ChannelBlock(0, fused, round_up(-(-fused // machine.threads), panel), epilogue)]
        return blocks + [ChannelBlock(fused, padded - fused, size, None)] * (fused < channels)

    @property
    def stores_all(self) -> bool:
        """Whether the last vector of channels is whole, or can be stored through a mask."""
        return self.channels % self.lanes == 0 or self.kernels.has(MASKS)

    @property
    def nest_channels(self) -> int:
        """Blocks of one size give the nest a constant length, which is vectorized more widely."""
        padded = round_up(self.channels, self.lanes)
        even = (n for n in NEST_CHANNELS if padded % n == n % self.panel == 0)
        return next(even, NEST_CHANNELS[0])

    def rows(self, knobs: Knobs, band: Band, row_bytes: int, weight_bytes: int) -> int:
        """The height of a band, where a row of output takes so many bytes of scratch."""
        if self.machine.lean:
            return 1
        # Every band reads all the weights again, so those that the cache cannot keep get tall ones.
        l2, height = self.machine.l2, self.layer.sink.output.layout.shape[1]
        budgets = (l2 * sixteenths // 16 for sixteenths in (1, 2, 4, 8, 16, 32))
        tall = l2 // 2 if self.streams else l2
        sizes = tall if weight_bytes > l2 // 2 else l2 // 4, *budgets
        default, *others = (rows_within(size, band, height, row_bytes) for size in sizes)
        if self.streams and band.outputs == 1:
            # A matrix's tiles are fastest when they are full, also in its last band.
            tile, most = self.kernels.pixels, largest(height)
            heights, usual = range(round_up(default, tile), most, tile), max(typical(height), tile)
            default = next((n for n in heights if not 0 < usual % n < tile), most)
        return knobs.pick("rows", default, others)

    @property
    def _fewest_rows(self) -> int:
        """Those that fill some tiles."""
        pixels = FEWEST_TILES * self.kernels.pixels * self.machine.fuses
        return -(-pixels // self.layer.typical_output[2])

    def steps(self, band: Band, run: int) -> dict[str, int | tuple[int, ...]]:
        """The fields of `nn_window` that say where the windows and their runs lie."""
        (down, right), width = band.window.stride, band.outputs
        row_step = band.row_stride * down
        # A matrix is an image of one column, in which each pixel's neighbour is the one below.
        pixel_step = band.pixel_stride * right if width != 1 else row_step
        # Rows that adjoin are one long row to the fused kernel, which saves it their bookkeeping.
        is_one_row = self.can_fuse and row_step == pixel_step * width
        return {
            "width": 0 if is_one_row else width,
            "pixel_step": pixel_step,
            "row_step": row_step,
            "offsets": tuple(_run_offsets(band, self.layer.filters.layout.shape[3], run)),
        }

    def prepare(self, writer: Writer, band: Band, filled: Access, most: int, rows: Index) -> Ref:
        """What the micro-kernel reads of a band of `rows`, which are never more than `most`."""
        return band.ref(filled)

    def inputs_of(self, band: Band, filled: Access, whole: Ref, first: Index, count: Index) -> Ref:
        """The part of that which some output channels need."""
        return whole

    def block_size(self, block: ChannelBlock, size: Index) -> Index:
        return size

    def calls(self, size: Index) -> list[tuple[int, Index]]:
        """The first channel and the count for each call that makes a block's raw sums."""
        return [(0, size)]

    def call(self, writer: Writer, tile: Tile) -> None:
        kernel = (CONV_FUSED if tile.epilogue else CONV).of(t=self.suffix)
        writer.call(kernel, *tile.arguments(kernel))

    def write(self, writer: Writer, knobs: Knobs) -> None:
        op, x, lanes = self.layer.op, self.layer.x, self.lanes
        channels, inputs, depth = self.channels, self.inputs, self.depth
        batch, height, width, _ = self.layer.sink.output.layout.shape
        most = self.pass_length(knobs)
        run = _even_part(self.adjoining(), depth, most)
        runs = self.length // run
        band = Band(x.part(3, 0, inputs), op.window, self.encoding, self.input_pitch, -run % depth)
        filters = reshaped(writer, self.layer.filters, (self.groups, channels, runs, run))
        packed, sink = pack_weights(
            writer, filters, self.layer.sink, lanes, self.panel, depth, self.zero()
        )
        fused = self._epilogue(sink)
        blocks = [block for block in self.blocks(fused) if block.total]
        sizes = (min(b.size, self.panel) if b.epilogue else b.size for b in blocks)
        pitch = round_up(max(sizes), lanes)
        rows = self.rows(knobs, band, width * pitch * 4, packed.weights.buffer.size)
        steps = self.steps(band, run)
        offsets = steps.pop("offsets")
        passes = {
            "run_length": round_up(run, depth),
            "runs_per_pass": even_blocks(runs, most // run),
        }
        fields = {**steps, "runs": runs, "offsets": offsets, **passes, "pitch": pitch}
        window = Parameters("nn_window", tuple(fields.items()))
        scratch = band.scratch(writer, rows)
        all_sums = writer.scratch("sums", sum_type(filters.dtype), (1, rows, width, pitch))
        scales = None
        if fused and fused.scales is not None:
            scales = constant_access(writer, "scales", fused.scales)
        with (
            writer.blocks("image", batch, independent=True) as (image, _),
            writer.blocks("group", self.groups, independent=True) as (group, _),
            writer.rows(height, rows, fewest=self._fewest_rows) as (row, count),
        ):
            source = x.part(0, image, 1).part(3, group * inputs, inputs)
            filled = band.fill(writer, scratch, source, row, count)
            sums, seen = all_sums.part(1, 0, count), self.prepare(writer, band, filled, rows, count)

            def write(channel: Index, size: Index, epilogue: FusedEpilogue | None) -> None:
                used = minimum(size, channels - channel)
                first = group * channels + channel

                def part(y: Access) -> Access:
                    return y.part(0, image, 1).part(1, row, count).part(3, first, used)

                for at, taken in [(0, size)] if epilogue else self.calls(size):
                    filled_up = (taken + lanes - 1) // lanes * lanes
                    weights, starts = packed.part(group, channel + at, filled_up)
                    tile = Tile(
                        window,
                        self.inputs_of(band, filled, seen, channel + at, taken),
                        weights.ref(),
                        starts.ref(),
                        sums.part(3, at, pitch if epilogue else taken).ref(writes=True),
                        count,
                        width,
                        taken,
                    )
                    if epilogue:
                        tile = tile._replace(
                            epilogue=epilogue.parameters,
                            scales=scales.part(1, first, used).ref() if scales else 0,
                            residual=part(epilogue.residual).ref() if epilogue.residual else 0,
                            outputs=part(sink.output).ref(writes=True),
                        )
                    self.call(writer, tile)
                if not epilogue:
                    own = sink.each(part)
                    writer.compute(own.output, own.of(load(sums.part(3, 0, used))))

            for block in blocks:
                with writer.channels(block.total, block.size) as (at, size):
                    write(block.first + at, self.block_size(block, size), block.epilogue)

    def _epilogue(self, sink: Sink) -> FusedEpilogue | None:
        is_like_weights = (sink.output.dtype == "float32") == self.layer.is_float
        return fused_epilogue(sink) if self.can_fuse and is_like_weights else None


class Depthwise(Direct):
    """To its kernel the channels of a band are one group, and a run is one tap of the window."""

    def __init__(self, layer: Convolution) -> None:
        super().__init__(layer)
        self.groups, self.depth, self.can_fuse = 1, 1, False
        self.channels = self.inputs = layer.filters.layout.shape[0]
        self.input_type = "float32" if layer.is_float else self.kernels.tap_input
        self.panel = self.lanes
        self.input_pitch = round_up(self.channels, self.panel)
        if self.machine.fuses and self.channels > GROUP_CHANNELS[0]:
            self.take_groups(n for n in GROUP_CHANNELS if n % self.panel == 0)

    def take_groups(self, sizes: Iterable[int]) -> None:
        """Bands then hold as many channels as the first of these sizes that divides them."""
        if size := next((n for n in sizes if self.channels % n == 0), 0):
            self.groups = self.channels // size
            self.channels = self.inputs = self.input_pitch = size

    def applies(self) -> bool:
        return super().applies() and self.layer.is_depthwise

    def pass_length(self, knobs: Knobs) -> int:
        return self.length

    def adjoining(self) -> int:
        return 1

    @property
    def nest_channels(self) -> int:
        return self.input_pitch

    def inputs_of(self, band: Band, filled: Access, whole: Ref, first: Index, count: Index) -> Ref:
        return band.ref(filled.part(3, first, count))

    def call(self, writer: Writer, tile: Tile) -> None:
        writer.call(DEPTHWISE.of(t=self.suffix), *tile.arguments(DEPTHWISE))


def _even_part(whole: int, depth: int, most: int) -> int:
    if whole <= most:
        return whole
    parts = (n for n in range(most, most // 4, -1) if whole % n == 0 and n % depth == 0)
    return next(parts, whole)


def _run_offsets(band: Band, inputs: int, run: int) -> Iterator[int]:
    (rows, columns), (down, right) = band.window.size, band.window.dilation
    for first in range(0, rows * columns * inputs, run):
        tap, channel = divmod(first, inputs)
        row, column = divmod(tap, columns)
        yield row * down * band.row_stride + column * right * band.pixel_stride + channel


def reshaped(writer: Writer, x: Access, shape: tuple[int, ...]) -> Access:
    if layout := x.layout.reshape(shape):
        return x.laid_out(layout)
    copy = writer.scratch("filters", x.dtype, x.layout.shape)
    writer.compute(copy, load(x))
    return Access.dense(copy.buffer, x.dtype, shape)
