"""What calibration remembers of the activations. None of it grows with the samples."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nnmake.ir.graph import Graph, Node
from nnmake.ir.layout import Array, Shape
from nnmake.ir.size import Values
from nnmake.ir.sizes import at
from nnmake.ir.tensor import Tensor


@dataclass(frozen=True)
class Moment:
    """A node about to apply its epilogue. A change to `result` takes effect."""

    node: Node
    result: Array
    values: Mapping[Tensor, Array]
    sizes: Values
    """Of the dimensions, for this sample."""

    @property
    def shape(self) -> Shape:
        return at(self.node.output.shape, self.sizes)

    def read(self, x: Tensor) -> Array:
        return x.array if x.is_constant else self.values[x]

    def finish(self) -> Array:
        return self.node.finish(self.read, self.result, self.shape)


def moments(
    graph: Graph, sample: Mapping[str, Array], output: Callable[[Moment], Array] = Moment.finish
) -> Iterator[Moment]:
    """Evaluates the graph, and pauses in every node. The later nodes read its `output`."""
    live = {x: np.asarray(sample[x.name]) for x in graph.inputs}
    sizes = graph.sizes_of(sample)
    for node in graph.nodes:
        op, shape = at((node.op, node.output.shape), sizes)
        with np.errstate(all="ignore"):
            arrays = (x.array if x.is_constant else live[x] for x in node.inputs)
            result = np.empty(shape, node.result.dtype) if 0 in shape else op.evaluate(*arrays)
        moment = Moment(node, result, live, sizes)
        yield moment
        live[node.output] = output(moment)
        if node.measures:
            sizes[node.measures.name] = int(live[node.output])
        for x in node.reads:
            if graph.readers[x][-1] is node:
                live.pop(x, None)


def finite(values: Array) -> Array:
    """With zero, which every range holds, in place of NaN and infinity."""
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.asarray(np.where(is_finite, values, 0))


class ChannelPeaks:
    """A channel's peak is its largest magnitude in one sample. Negative values have the first row
    of each array, and positive ones the second."""

    def __init__(self, channels: int) -> None:
        self.largest, self._sums, self._squares = np.zeros((3, 2, channels))
        self._repeated = np.zeros((2, channels), bool)
        self.samples = 0

    def add(self, peaks: Array) -> None:
        self._repeated = (peaks == self.largest) | (self._repeated & (peaks < self.largest))
        self.largest = np.maximum(self.largest, peaks)
        self._sums += peaks
        self._squares += peaks**2
        self.samples += 1

    def tails(self) -> tuple[Array, Array]:
        """`start` and `decay`: a new peak passes t with a chance of exp((start - t) / decay).

        This is the tail of a Gumbel distribution, which maxima tend to. A peak that two samples
        reached exactly is a bound of the function before it, and has no tail.
        """
        samples = max(self.samples, 1)
        mean = self._sums / samples
        deviation = np.sqrt(np.maximum(self._squares / samples - mean**2, 0))
        lead = math.log(samples) + np.euler_gamma  # Of the largest peak, in decays.
        decay = np.maximum(deviation * math.sqrt(6) / math.pi, (self.largest - mean) / (lead + 1))
        start = np.maximum(mean - np.euler_gamma * decay, self.largest - lead * decay)
        return np.where(self._repeated, self.largest, start), np.where(self._repeated, 0, decay)


class ChannelStatistics:
    """The values of each of a tensor's channels."""

    def __init__(self, count: int) -> None:
        self.peaks = ChannelPeaks(count)
        self.halves = ChannelPeaks(count), ChannelPeaks(count)
        """Of the even and of the odd samples, so that each can check what the other suggests."""
        self.energy, self.nonzero = np.zeros((2, count))
        """Sums over all samples, of the squares and of the values that are not zero."""
        self.rows = 0
        self.is_finite = True

    def add(self, values: Array) -> None:
        if not values.size:
            return
        rows = values.reshape(-1, len(self.energy))
        lowest = np.zeros(len(self.energy)) if rows.min() >= 0 else rows.min(0)
        peaks = np.maximum([-lowest, rows.max(0)], 0, dtype=np.float64)
        if not np.isfinite(peaks).all():
            self.is_finite = False
            self.add(finite(rows))
            return
        self.halves[self.peaks.samples % 2].add(peaks)
        self.peaks.add(peaks)
        self.energy += np.einsum("ij,ij->j", rows, rows)
        self.nonzero += (rows != 0).sum(0, np.int32)
        self.rows += len(rows)
