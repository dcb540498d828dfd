"""The ways to compute a convolution or a matrix product. A new one is a file and a row here."""

from itertools import groupby

from nnmake.ir.index import varies
from nnmake.stages.tile.choices import Knobs
from nnmake.stages.tile.methods.blocked import Blocked
from nnmake.stages.tile.methods.clipped import Clipped
from nnmake.stages.tile.methods.direct import Depthwise, Direct
from nnmake.stages.tile.methods.dots import Dots
from nnmake.stages.tile.methods.general import General
from nnmake.stages.tile.methods.method import Convolution, Method
from nnmake.stages.tile.methods.piecewise import Piecewise, PiecewiseDepthwise
from nnmake.stages.tile.methods.sparse import Sparse
from nnmake.stages.tile.methods.specialized import Specialized
from nnmake.stages.tile.methods.specialized_stencil import SpecializedStencil
from nnmake.stages.tile.methods.stencil import Stencil
from nnmake.stages.tile.methods.varying import Varying
from nnmake.stages.tile.methods.widening import Widening
from nnmake.stages.tile.methods.winograd import WinogradInRegisters, WinogradMatrices

# Those that can gain the most come first. The last four cover every layer between them.
METHODS: tuple[type[Method], ...] = (
    SpecializedStencil,
    Stencil,
    Dots,
    Sparse,
    WinogradMatrices,
    WinogradInRegisters,
    Blocked,
    Clipped,
    Widening,
    Specialized,
    PiecewiseDepthwise,
    Piecewise,
    Depthwise,
    Direct,
    Varying,
    General,
)


def choose(layer: Convolution, knobs: Knobs) -> Method:
    """The first method that applies and costs no more than the direct one, unless tuning has found
    otherwise. Of those that share a knob, the cheapest stands for all."""
    kinds = (k for k in METHODS if k.takes_varying_filters or not varies(*layer.filters.shape))
    methods = (kind(layer) for kind in kinds if layer.allows(kind.needs))
    for knob, group in groupby((m for m in methods if m.applies()), lambda method: method.knob):
        if not knob:
            return next(group)
        rivals = {method.setting: method for method in group}
        best = min(rivals.values(), key=lambda method: method.cost())
        if setting := knobs.pick(knob, best.setting if best.cost() <= 1 else 0, (0, *rivals)):
            return rivals[setting]
    raise AssertionError("the general method applies to every layer")
