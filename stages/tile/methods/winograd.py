"""3x3 convolutions in tiles of 4x4 outputs, with a quarter of the products: `nn_points.inc`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from nnmake.ir.expr import load, result
from nnmake.ir.index import Index, minimum
from nnmake.ir.packing import round_up
from nnmake.ir.primitives import Window, sum_type
from nnmake.ir.program import Argument, Kernel, Parameters
from nnmake.ir.size import largest, typical
from nnmake.kernels.sets import FUSED, PAIRS, WIDE
from nnmake.kernels.sources import c_suffix
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.band import Band, Encoding, even_blocks
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.costs import CACHE_LINE
from nnmake.stages.tile.layers.weights import Packed, constant_of, pack_weights, values_of
from nnmake.stages.tile.methods.epilogue import fused_epilogue
from nnmake.stages.tile.methods.method import Method
from nnmake.stages.tile.writer import Writer

TILE, POINTS = 4, 36
GROUP = 4
"""The tiles that share one evaluation of the weights in registers."""
# A shorter pass would keep its weights in the first-level cache, but reloads its sums too often.
PASS_WORDS = 64
# The integer kernel's sums are exact below this.
EXACT_BELOW = 2**25


@dataclass(frozen=True)
class Costs:
    """For one vector of each, counted in vector multiply-adds."""

    input: int
    output: int
    weight: int = 0
    product: int = POINTS


INTEGER_COSTS, FLOAT_COSTS = Costs(260, 260, 100), Costs(260, 260, 190)
WIDE_COSTS = Costs(600, 800, 300)
REGISTER_COSTS = Costs(300, 250, product=60)


_FILES = "nn_winograd.h", "nn_winograd_{t}.c"
TRANSFORM = Kernel(
    "nn_winograd_input_{t}", ("shape", "band", "points", "rows", "width"), *_FILES, (FUSED,)
)
MULTIPLY = Kernel(
    "nn_winograd_{t}",
    (
        *("shape", "epilogue", "band", "points", "weights", "starts"),
        *("evaluated", "products", "residual", "outputs", "rows", "width", "channels"),
        *("image", "upcoming"),
    ),
    *_FILES,
    (FUSED,),
)
TRANSFORM_SPECIALIZED = Kernel(
    "nn_specialized_winograd_f32_input",
    ("shape", "band", "points", "tiles"),
    "nn_specialized_winograd_f32.h",
    needs=(FUSED, WIDE),
    is_specialized=True,
)
MULTIPLY_SPECIALIZED = replace(
    TRANSFORM_SPECIALIZED,
    name="nn_specialized_winograd_f32_output",
    parameters=(
        *("shape", "epilogue", "band", "points", "weights", "starts"),
        *("halves", "rows", "width", "lanes", "residual", "outputs"),
    ),
)


class Winograd(Method):
    knob = "winograd"

    def applies(self) -> bool:
        op, filters = self.layer.op, self.layer.filters
        is_plain = (
            replace(op.window, before=(0, 0), after=(0, 0)) == Window((3, 3)) and op.groups == 1
        )
        if not (is_plain and constant_of(filters) and self.inputs % self.depth == 0):
            return False
        if self.layer.is_float:
            return op.allows_winograd
        return self.kernels.has(PAIRS) and _is_exact(filters)

    def relative(self, each: Costs, tiles: int, bands: int = 0) -> float:
        """The cost of so many tiles, where the weights are transformed for each of the `bands`."""
        _, height, width, channels = self.layer.typical_output
        outputs, words = round_up(channels, self.kernels.lanes), self.inputs / self.depth
        tile = each.input * self.pitch / self.depth + (each.output + each.product * words) * outputs
        direct = height * width * 9 * words * outputs
        return (typical(tiles) * tile + typical(bands) * each.weight * words * outputs) / direct

    @property
    def inputs(self) -> int:
        return self.layer.x.layout.shape[3]

    @property
    def depth(self) -> int:
        return 1 if self.layer.x.dtype == "float32" else 2

    @property
    def dtype(self) -> str:
        return "float32" if self.depth == 1 else "int16"

    @property
    def pitch(self) -> int:
        return round_up(self.inputs, self.kernels.lanes * self.depth)

    @property
    def tiles(self) -> tuple[int, int]:
        _, height, width, _ = self.layer.sink.output.layout.shape
        return -(-height // TILE), -(-width // TILE)

    @property
    def band(self) -> Band:
        (_, height, width, _), window = self.layer.sink.output.layout.shape, self.layer.op.window
        after = window.after[0] + -height % TILE, window.after[1] + -width % TILE
        encoding = Encoding.for_sums(self.layer.x.dtype, self.layer.op.zero_point, self.dtype)
        return Band(self.layer.x, replace(window, after=after), encoding, self.pitch)

    def parameters(self, **more: int) -> Parameters:
        fields = {
            "inputs": self.inputs,
            "input_pitch": self.pitch,
            "row_step": self.band.row_stride,
        }
        return Parameters("nn_winograd", (*fields.items(), *more.items()))

    def pack(self, writer: Writer, panel: int) -> tuple[Packed, Sink]:
        filters, depth = self.layer.filters, self.depth
        by_word = filters.with_axes(
            (1, 0),
            filters.axis(0),
            (self.inputs // depth, depth * filters.strides[3]),
            filters.axis(1),
            filters.axis(2),
            (depth, filters.strides[3]),
        )
        return pack_weights(writer, by_word, self.layer.sink, self.kernels.lanes, panel, depth, 0)

    @contextmanager
    def bands(self, writer: Writer, rows: int) -> Iterator[tuple[Access, Index, Index, Index]]:
        """Loops over `rows` of tiles. Gives the band, its image, and its first row and count."""
        batch, height, _, _ = self.layer.sink.output.layout.shape
        scratch = self.band.scratch(writer, rows * TILE)
        with (
            writer.blocks("image", batch, independent=True) as (image, _),
            writer.rows(height, rows * TILE, TILE) as (row, count),
        ):
            source, whole = self.layer.x.part(0, image, 1), (count + TILE - 1) // TILE * TILE
            yield self.band.fill(writer, scratch, source, row, whole), image, row, count


class WinogradMatrices(Winograd):
    """The 36 points of all tiles in a band make 36 matrix products."""

    needs = MULTIPLY.needs

    @property
    def _costs(self) -> Costs:
        narrow = FLOAT_COSTS if self.layer.is_float else INTEGER_COSTS
        return WIDE_COSTS if self.kernels.has(WIDE) else narrow

    def cost(self) -> float:
        rows, columns = self.tiles
        blocks = -(-rows // self._rows()) * -(-typical(columns) // self._columns())
        return self.relative(self._costs, rows * columns, blocks)

    def _most_tiles(self) -> int:
        """Enough tiles to pay for transforming the weights, and otherwise what the cache holds."""
        tile_bytes = POINTS * (self.pitch * 4 // self.depth + self.kernels.panel * 4)
        is_roomy = self.machine.l2 > self.machine.l1  # A memory limit shrinks that cache.
        fewest = 48 if self._costs is FLOAT_COSTS and is_roomy else 28
        return max(self.machine.l2 * 3 // 4 // tile_bytes, fewest)

    def _rows(self) -> int:
        columns = max(typical(self.tiles[1]), 1)
        return even_blocks(self.tiles[0], round(self._most_tiles() / columns))

    def _columns(self) -> int:
        """A row of a large image is taken in parts, which bounds the scratch."""
        return even_blocks(self.tiles[1], 2 * self._most_tiles())

    def write(self, writer: Writer, knobs: Knobs) -> None:
        kernels, tile_rows, columns = writer.machine.kernels, self.tiles[0], self._columns()
        _, _, width, channels = self.layer.sink.output.layout.shape
        heights = (even_blocks(tile_rows, n) for n in (1, 2, 4, 7, 14))
        rows, share = self._rows(), -(-typical(tile_rows) // writer.sharers)
        # One band for each thread divides more evenly than a few between them.
        is_one_each = writer.sharers > 1 and rows < share < 3 * rows
        rows = knobs.pick("tile_rows", share if is_one_each else rows, heights)
        default, *others = (min(words * self.depth, self.inputs) for words in (PASS_WORDS, 32, 128))
        most = knobs.pick("pass_inputs", default, others)
        pass_inputs = round_up(even_blocks(self.inputs, most), self.depth)
        packed, sink = self.pack(writer, kernels.panel)

        def planes(purpose: str, dtype: str, count: int, elements: int) -> Access:
            """Each is an odd number of cache lines long, or all would share a few sets."""
            line = CACHE_LINE // np.dtype(dtype).itemsize
            return writer.scratch(
                purpose, dtype, (count, (-(-largest(elements) // line) | 1) * line)
            )

        padded, sum_dtype = round_up(channels, kernels.lanes), sum_type(self.layer.x.dtype)
        block, suffix = min(max(2 * kernels.panel, 32), padded), c_suffix(self.layer.filters.dtype)
        if self.machine.threads > 1 and padded % (block * self.machine.threads):
            block = min(kernels.panel, padded)
        points = planes("points", self.dtype, POINTS, rows * columns * self.pitch)
        evaluated = planes("evaluated", self.dtype, POINTS // 3, pass_inputs * kernels.panel)
        products = planes("products", sum_dtype, POINTS, rows * columns * kernels.panel)
        can_store = self.layer.is_float and sink.output.dtype == "float32" and channels == padded
        epilogue, sums = fused_epilogue(sink) if can_store else None, None
        if not epilogue:
            sums = writer.scratch("sums", sum_dtype, (1, rows * TILE, columns * TILE, block))
            epilogue = fused_epilogue(Sink(sums, result(sum_dtype)))
        # Weights that stay in the cache leave the kernel time to fetch the next band's inputs,
        # unless those may be another thread's.
        x, pass_bytes = self.layer.x, 0
        row_bytes, passes = typical(x.strides[1]) * x.itemsize, -(-self.inputs // pass_inputs)
        is_cached = packed.weights.buffer.size <= self.machine.l2 // 2
        is_dense = x.strides[2] == self.inputs and x.strides[1] == x.layout.shape[2] * self.inputs
        is_alone = writer.sharers == self.machine.threads == 1
        if self.layer.is_float and is_cached and is_dense and is_alone and columns == self.tiles[1]:
            pass_bytes = rows * TILE * row_bytes // (passes * -(-padded // kernels.panel))
        parameters = self.parameters(
            pass_bytes=pass_bytes,
            tile_columns=columns,
            pass_inputs=pass_inputs,
            input_plane=points.strides[0],
            weight_plane=evaluated.strides[0],
            product_plane=products.strides[0],
            pitch=block,
            row_pixels=columns * TILE if sums else width,
        )

        with (
            self.bands(writer, rows) as (whole, image, row, count),
            writer.blocks("column", width, columns * TILE) as (left, across),
        ):
            band = whole.part(2, left, (across + TILE - 1) // TILE * TILE + 2)
            refs = band.ref(), points.ref(writes=True)
            writer.call(TRANSFORM.of(t=suffix), parameters, *refs, count, across)
            with writer.channels(padded, block) as (channel, lanes):
                constants = (y.ref() for y in packed.part(0, channel, lanes))
                used = minimum(lanes, channels - channel)

                def part(y: Access) -> Access:
                    own = y.part(0, image, 1).part(1, row, count).part(2, left, across)
                    return own.part(3, channel, used)

                tile = sink.each(part)
                writer.call(
                    MULTIPLY.of(t=suffix),
                    parameters,
                    epilogue.parameters if epilogue else 0,
                    band.ref() if self.layer.is_float else 0,
                    points.ref(),
                    *constants,
                    *(y.ref(writes=True) for y in (evaluated, products)),
                    part(epilogue.residual).ref() if epilogue and epilogue.residual else 0,
                    (sums or tile.output).ref(writes=True),
                    *(count, across, lanes),
                    x.part(0, image, 1).part(1, row, 1).ref() if pass_bytes else 0,
                    (rows * TILE + 1) * row_bytes
                    + channel * (passes * pass_bytes // kernels.panel),
                )
                if sums:
                    own = sums.part(1, 0, count).part(2, 0, across).part(3, 0, used)
                    writer.compute(tile.output, tile.of(load(own)))


class WinogradInRegisters(Winograd):
    """A few tiles at a time, whose weights are transformed in registers as they are used."""

    needs, setting = MULTIPLY_SPECIALIZED.needs, 2

    def applies(self) -> bool:
        return self.layer.is_float and super().applies()

    def cost(self) -> float:
        return self.relative(REGISTER_COSTS, round_up(math.prod(self.tiles), GROUP))

    def write(self, writer: Writer, knobs: Knobs) -> None:
        (tile_rows, columns), lanes = self.tiles, self.kernels.lanes
        _, _, width, channels = self.layer.sink.output.layout.shape
        packed, sink = self.pack(writer, lanes)
        # The fewest rows that make whole groups, unless each band would fetch the weights anew.
        is_cached = packed.weights.buffer.size <= writer.machine.l2 // 2
        tile_rows = largest(tile_rows)
        fewest = min(GROUP // math.gcd(GROUP, typical(columns)), tile_rows)
        heights = (min(fewest * n, tile_rows) for n in (1, 2, 4))
        rows = knobs.pick("tile_rows", fewest if is_cached else tile_rows, heights)
        groups = -(-rows * columns // GROUP)
        points = writer.scratch("points", "float32", (groups * GROUP * POINTS, self.pitch))
        halves = writer.scratch("halves", "float32", (GROUP * TILE * 6, lanes))
        epilogue, sums = fused_epilogue(sink), None
        if not epilogue or sink.output.dtype != "float32":
            sums = writer.scratch("sums", "float32", (1, rows * TILE, width, lanes))
            epilogue = fused_epilogue(Sink(sums, result("float32")))
        assert epilogue
        # Each input's nine vectors of weights are read in six passes for each group.
        ahead_step = -(-9 * lanes * 4 // (6 * max(typical(groups), 1))) if channels > lanes else 0
        parameters, whole = (
            self.parameters(tile_columns=columns, ahead_step=ahead_step),
            channels // lanes * lanes,
        )

        with self.bands(writer, rows) as (band, image, row, count):
            tiles = (count + TILE - 1) // TILE * columns
            writer.call(
                TRANSFORM_SPECIALIZED, parameters, band.ref(), points.ref(writes=True), tiles
            )

            def write(channel: Index, used: int) -> None:
                def part(y: Access) -> Access:
                    return y.part(0, image, 1).part(1, row, count).part(3, channel, used)

                tile = sink.each(part)
                target = sums.part(1, 0, count).part(3, 0, used) if sums else tile.output
                residual: Argument = part(epilogue.residual).ref() if epilogue.residual else 0
                operands = (y.ref() for y in (band, points, *packed.part(0, channel, lanes)))
                writer.call(
                    MULTIPLY_SPECIALIZED,
                    parameters,
                    epilogue.parameters,
                    *operands,
                    halves.ref(writes=True),
                    count,
                    width,
                    used,
                    residual,
                    target.ref(writes=True),
                )
                if sums:
                    writer.compute(tile.output, tile.of(load(target)))

            if whole:
                with writer.channels(whole, lanes) as (channel, _):
                    write(channel, lanes)
            if whole < channels:
                write(whole, channels - whole)


def _is_exact(filters: Access) -> bool:
    weights = values_of(filters)
    assert weights is not None
    # Inputs span 255 steps around zero, so a sum is largest where the weights of one sign get all.
    signed = (np.maximum(weights, 0), np.minimum(weights, 0))
    return all(255 * np.abs(part.sum((1, 2, 3))).max() < EXACT_BELOW for part in signed)
