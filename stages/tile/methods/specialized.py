"""Narrow convolutions, by a micro-kernel that is compiled for the layer's own shape."""

import math

import numpy as np

from nnmake.ir import index
from nnmake.ir.index import Index
from nnmake.ir.packing import round_up
from nnmake.ir.primitives import Window
from nnmake.ir.program import Kernel
from nnmake.ir.size import smallest
from nnmake.kernels.sets import FUSED
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.methods.direct import ChannelBlock, Direct, Tile
from nnmake.stages.tile.methods.epilogue import FusedEpilogue
from nnmake.stages.tile.methods.method import Convolution
from nnmake.stages.tile.writer import Writer

MOST_PIXELS = 16
# The shared kernel is as fast where a tile takes more vector multiply-adds than this...
LONG_TILE = 768
# ...and faster where rows are too short for so many sums, since its tiles span rows.
FEWEST_SUMS = 8
# With a window of no more inputs, a smaller tile lets its stores overlap the next one's sums. That
# tile still keeps two units busy whose multiply-adds take five cycles.
SHORT_WINDOW, SMALL_TILE = 32, 10
# A layer of fewer multiply-adds does not repay a tenth of a second in the C compiler.
FEWEST_STEPS = 4000
# Past LONG_TILE it gains a few percent, which only a layer of so many repays.
FEWEST_LONG_STEPS = 250_000

CONV_SPECIALIZED = Kernel(
    "nn_specialized_conv_{t}",
    (
        *("window", "epilogue", "band", "weights", "starts"),
        *("rows", "width", "pixels", "channels", "ahead", "scales", "residual", "outputs"),
    ),
    "nn_specialized_conv_{t}.h",
    needs=(FUSED,),
    is_specialized=True,
)


class Specialized(Direct):
    """It takes a whole window in one pass."""

    needs, knob = CONV_SPECIALIZED.needs, "shaped"

    def __init__(self, layer: Convolution) -> None:
        super().__init__(layer)
        self.is_cramped = layer.is_float and (self.kernels.pixels, self.kernels.vectors) == (6, 2)
        """Whether its sums would fill the registers, as with AVX2."""
        # A panel of one vector loads an input for every multiply-add.
        if self.is_cramped and self._vectors % 2 and self._vectors % 3 != 1:
            self.panel = 3 * self.kernels.lanes

    @property
    def _vectors(self) -> int:
        return -(-self.channels // self.kernels.lanes)

    @property
    def _row(self) -> int:
        """The pixels that a row of tiles may span."""
        _, height, width, _ = self.layer.typical_output
        return height * width if self.layer.op.window == Window() or width == 1 else width

    @property
    def _steps(self) -> int:
        """The layer's multiply-adds of vectors."""
        pixels = math.prod(self.layer.typical_output[:3])
        return pixels * (self.length // self.depth) * self._vectors

    @property
    def _tile(self) -> int:
        return self.length // self.depth * self.kernels.pixels * self.kernels.vectors

    @property
    def _is_long(self) -> bool:
        """Whether it takes a long window in the shared kernel's manner, less its bookkeeping.
        Only the shared one makes full use of a set's higher levels."""
        is_large = self._tile > LONG_TILE and self._steps >= FEWEST_LONG_STEPS
        is_wide = self._row >= (self.kernels.pixels - 1) ** 2 and self._vectors > 2
        return is_large and is_wide and self.streams and not self.kernels.levels

    def applies(self) -> bool:
        panel = min(self._vectors * self.kernels.lanes, self.panel)
        room = self.machine.l2 // 4 if self._is_long else self.machine.l1
        fits = self.length // self.depth * panel * 4 <= room
        # A tile lies within a row, so rows that vary must be long enough for a good one.
        _, height, width, _ = self.layer.sink.output.layout.shape
        is_wide = not index.varies(height, width) or smallest(width) >= self._most_pixels(panel)
        return fits and is_wide and not self.layer.is_depthwise

    def _most_pixels(self, channels: int) -> int:
        registers = self.kernels.pixels * self.kernels.vectors
        vectors = -(-channels // self.kernels.lanes)
        if self.is_cramped and (vectors == 1 or (vectors == 2 and self.length <= SHORT_WINDOW)):
            registers = SMALL_TILE
        return min(registers // vectors, MOST_PIXELS)

    def cost(self) -> float:
        has_rival = self.panel == self.kernels.panel and not self._is_long
        return max(
            min(self._vectors / 2, self._tile / LONG_TILE) if has_rival else 0,
            FEWEST_SUMS / (self._row * self._vectors),
            FEWEST_STEPS / max(self._steps, 1),
        )

    def pass_length(self, knobs: Knobs) -> int:
        return self.length

    def blocks(self, epilogue: FusedEpilogue | None) -> list[ChannelBlock]:
        if not epilogue:
            padded = round_up(self.channels, self.kernels.lanes)
            size = round_up(self.nest_channels, self.panel)
            whole, size = (padded, padded) if padded < 2 * size else (padded // size * size, size)
            return [
                ChannelBlock(0, whole, size, None),
                ChannelBlock(whole, padded - whole, padded - whole, None),
            ]
        whole, last = (
            self.channels // self.panel * self.panel,
            epilogue if self.stores_all else None,
        )
        rest = (self.channels if last else round_up(self.channels, self.kernels.lanes)) - whole
        return [ChannelBlock(0, whole, self.panel, epilogue), ChannelBlock(whole, rest, rest, last)]

    def block_size(self, block: ChannelBlock, size: Index) -> Index:
        return block.size

    def calls(self, size: Index) -> list[tuple[int, Index]]:
        assert isinstance(size, int)
        return [(at, min(self.panel, size - at)) for at in range(0, size, self.panel)]

    def call(self, writer: Writer, tile: Tile) -> None:
        rows, width = tile.longest_rows
        sizes = {"rows": rows, "width": width, "pixels": self._pixels(tile.channels, width)}
        sizes["ahead"] = self._ahead(tile.channels, rows * width, sizes["pixels"])
        arguments = tile.arguments(CONV_SPECIALIZED, **sizes, outputs=tile.outputs or tile.sums)
        writer.call(CONV_SPECIALIZED.of(t=self.suffix), *arguments)

    def _ahead(self, channels: Index, total: Index, pixels: Index) -> int:
        """The bytes of weights that each word fetches, for a call to fetch a whole panel."""
        assert isinstance(channels, int) and isinstance(pixels, int)
        return -(-channels * 4 * pixels // max(index.largest(total), 1)) if self._is_long else 0

    def _pixels(self, channels: Index, width: Index) -> int:
        """As many as the registers hold, or fewer if the last tile of a row then repeats less."""
        assert isinstance(channels, int)
        if self._is_long:
            return self._most_pixels(channels)
        most = min(self._most_pixels(channels), -index.largest(0 - width))
        if index.varies(width):
            return max(most, 1)
        widths = np.ravel(index.every_value(width))
        return min(range(most, 0, -1), key=lambda n: (-(-widths // n)).sum() * (n + 1))
