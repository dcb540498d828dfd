"""Layers with very few output channels, whose lanes lie along the window."""

import math

from nnmake.ir.index import largest
from nnmake.ir.primitives import LONGEST_PRODUCT
from nnmake.ir.program import Kernel
from nnmake.kernels.sets import FUSED, WIDENING
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.layers.weights import constant_of
from nnmake.stages.tile.methods.direct import ChannelBlock, Direct, Tile
from nnmake.stages.tile.methods.epilogue import FusedEpilogue
from nnmake.stages.tile.methods.method import Convolution
from nnmake.stages.tile.methods.specialized import FEWEST_STEPS
from nnmake.stages.tile.methods.winograd import WinogradMatrices
from nnmake.stages.tile.writer import Writer

MOST_PIXELS = 8
# In multiply-adds of vectors: adding up an output's lanes, and a product that fills no vector.
LANES_COST, REST_COST = 6, 2

CONV_DOTS = Kernel(
    "nn_specialized_dots_{t}",
    ("window", "band", "weights", "starts", "sums", "rows", "width", "pixels", "channels"),
    "nn_specialized_dots_{t}.h",
    needs=(FUSED,),
    is_specialized=True,
)


class Dots(Direct):
    """To its weights and sums, a vector has one lane."""

    needs, knob = CONV_DOTS.needs, "dots"

    def __init__(self, layer: Convolution) -> None:
        super().__init__(layer)
        self.word = self.depth
        self.lanes, self.panel, self.depth, self.can_fuse = 1, 1, 1, False

    def applies(self) -> bool:
        layer = self.layer
        return (
            # A widening dot product takes the same inputs in every lane.
            (layer.is_float or not self.kernels.has(WIDENING))
            and not layer.is_depthwise
            and constant_of(layer.filters) is not None
            and 0 < 2 * self.channels <= self.kernels.lanes
            and 0 < self.length <= LONGEST_PRODUCT
        )

    def cost(self) -> float:
        """Where Winograd's method would be the next choice, this is relative to that."""
        run, direct = self.adjoining(), self.length / self.word
        vectors, rest = divmod(run, self.kernels.lanes * self.word)
        own = self.channels * (self.length // run * (vectors + REST_COST * rest) + LANES_COST)
        rival = WinogradMatrices(self.layer)
        return max(
            own / direct / min(rival.cost() if rival.applies() else 1, 1),
            FEWEST_STEPS / (math.prod(self.layer.typical_output[:3]) * direct),
        )

    def pass_length(self, knobs: Knobs) -> int:
        return self.length

    def blocks(self, epilogue: FusedEpilogue | None) -> list[ChannelBlock]:
        return [ChannelBlock(0, self.channels, self.channels, None)]

    def call(self, writer: Writer, tile: Tile) -> None:
        rows, width = tile.longest_rows
        registers = self.kernels.pixels * self.kernels.vectors - self.channels
        pixels = max(min(registers // self.channels, MOST_PIXELS, -largest(0 - width)), 1)
        arguments = tile.arguments(CONV_DOTS, rows=rows, width=width, pixels=pixels)
        writer.call(CONV_DOTS.of(t=self.suffix), *arguments)
