"""Shifts each layer's bias, so that its output's channels have the means that they have in float.

The layers are corrected in order, each on the corrected ones before it: measured all at once, every
layer would make up again for the errors of all the earlier ones. The means are those after the
activation. Before it, they would be set by the values that a ReLU drops, whose error often has the
other sign.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from nnmake.ir.graph import Graph, Node
from nnmake.ir.layout import Array
from nnmake.ir.primitives import MOST_TERMS
from nnmake.ir.size import Values
from nnmake.ir.sizes import at
from nnmake.ir.tensor import Tensor
from nnmake.stages.quantize.data import Subset
from nnmake.stages.quantize.placement import LayerPrecision
from nnmake.stages.quantize.scheme import Scheme
from nnmake.stages.quantize.statistics import Moment, moments

_MOST_SAMPLES = 32
_MOST_BYTES = 512 << 20
_NUDGE = np.float32(0.01)
_DAMPING = 0.1
# A slope only sets the length of a step, so it is measured until it has seen this much.
_SLOPE_SAMPLES, _SLOPE_ROWS = 8, 1024


def samples_at_once(graph: Graph, sizes: Values) -> int:
    """The samples advance through the graph together, so each one's live tensors take memory."""

    def room(tensors: Iterable[Tensor]) -> int:
        return sum(at(x.nbytes, sizes) for x in tensors)

    live = peak = room(graph.inputs)
    for node in graph.nodes:
        live += (own := room([node.output]))
        peak = max(peak, live + own)
        live -= room(x for x in node.reads if not x.is_constant and graph.readers[x][-1] is node)
    return int(np.clip(_MOST_BYTES // max(peak, 1), 1, _MOST_SAMPLES))


class FloatMeans:
    """The mean of each channel of a float layer's output, and how it answers to the bias."""

    def __init__(self, channels: int) -> None:
        self._sums, self._slopes = np.zeros((2, channels))
        self._samples = self._nudged = 0

    def add(self, moment: Moment) -> None:
        if not moment.result.size:
            return
        self._sums += (mean := _means(moment.finish()))
        self._samples += 1
        if self._nudged < max(_SLOPE_SAMPLES, _SLOPE_ROWS * len(mean) / moment.result.size):
            nudge = _NUDGE * np.sqrt(_means(np.square(moment.result))).astype(np.float32)
            nudged = _means(replace(moment, result=moment.result + nudge).finish())
            self._slopes += np.divide(nudged - mean, nudge, np.zeros_like(mean), where=nudge > 0)
            self._nudged += 1

    def offset(self, mean: Array) -> Array:
        """One step of Newton's method, damped for the channels that hardly answer."""
        error, slope = self._sums / self._samples - mean, self._slopes / self._nudged
        offset = error * slope / (slope**2 + _DAMPING * np.mean(slope**2) + 1e-30)
        return np.asarray(np.where(np.isfinite(offset), offset, 0), np.float32)


def corrected(scheme: Scheme, samples: Subset, targets: Mapping[Node, FloatMeans]) -> Scheme:
    """`targets` come from the same samples."""
    rounded = replace(scheme, offsets={}).rounded
    layers = {
        new: node
        for node, new in rounded.nodes.items()
        if node in targets and scheme.precision(node) < LayerPrecision.float
    }
    offsets = {}
    for together in zip(*(moments(rounded.graph, sample) for sample in samples), strict=True):
        if layer := layers.get(together[0].node):
            if not (means := [_means(x.finish()) for x in together if x.result.size]):
                continue
            mean = np.mean(means, axis=0)
            offsets[layer] = targets[layer].offset(scheme.restored(layer.output, mean))
            for moment in together:
                np.add(moment.result, offsets[layer], out=moment.result)
    return replace(scheme, offsets=offsets)


def _means(values: Array) -> Array:
    rows = values.reshape(-1, values.shape[-1])
    # Widening each value is slow, and so few terms hardly drift in float32.
    parts = (rows[k : k + MOST_TERMS] for k in range(0, len(rows), MOST_TERMS))
    sums = [
        np.full(len(x), 1 / len(rows), np.float32) @ x.astype(np.float32, copy=False) for x in parts
    ]
    return np.asarray(np.sum(sums, 0, np.float64))
