"""Runs the float model on the calibration samples, and makes schemes from what it saw."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from nnmake.errors import UserError
from nnmake.ir.affine import channel_count
from nnmake.ir.graph import Graph, Node
from nnmake.ir.layout import Array
from nnmake.ir.sizes import at
from nnmake.ir.tensor import Tensor
from nnmake.job import Progress
from nnmake.stages.quantize import bias
from nnmake.stages.quantize.data import Subset, spread
from nnmake.stages.quantize.equalization import equalize
from nnmake.stages.quantize.families import find_families, free_layers
from nnmake.stages.quantize.noise import LayerNoise
from nnmake.stages.quantize.placement import LayerPrecision, has_weights
from nnmake.stages.quantize.ranges import Histogram, ValueSpan, extremes
from nnmake.stages.quantize.scheme import Scheme
from nnmake.stages.quantize.statistics import ChannelStatistics, finite, moments
from nnmake.stages.quantize.weights import Correlations, round_weights

_MOST_CORRELATED_SAMPLES = 128
_TRIAL_MACS = 4 * 10**10
_LEAST_TRIAL_SAMPLES = 8


class Calibration:
    def __init__(
        self, graph: Graph, samples: Subset, progress: Progress, steps: Collection[str]
    ) -> None:
        """`steps` are those that may be asked for later."""
        self.graph, self._samples, self._progress = graph, samples, progress
        self._families = find_families(graph)
        self._layers = [node for node in graph.nodes if has_weights(node)]
        self._observed: dict[Node, list[Tensor]] = defaultdict(list)
        """Each tensor is looked at when one of its readers runs."""
        self.seen: dict[Tensor, ChannelStatistics] = {}
        for family in self._families:
            for node, x in family.uses:
                if x not in self.seen:
                    self._observed[node].append(x)
                    self.seen[x] = ChannelStatistics(channel_count(x))
        self._sizes = samples.largest_sizes(graph)
        for_bias = min(bias.samples_at_once(graph, self._sizes), 2 * self.trial_samples)
        self._for_bias = spread(len(samples), for_bias)
        self._targets = {
            node: bias.FloatMeans(node.output.shape[-1])
            for node in self._layers
            if "correct_bias" in steps and node.output.dtype == "float32"
        }
        self._correlations: dict[Node, Correlations] = {}
        self._ranges: dict[tuple[bool, bool], Scheme] = {}
        correlate = "compensate_rounding" in steps
        self._observe(spread(len(samples), _MOST_CORRELATED_SAMPLES) if correlate else [])
        if unseen := [x.name for x, seen in self.seen.items() if not seen.rows]:
            raise UserError(
                f"The tensor {unseen[0]!r} is empty on every calibration sample.",
                "Add samples in which the model finds something, so that its range can be seen.",
            )

    @property
    def trial_samples(self) -> int:
        """How many a recipe is tried on. A large model has many values in each."""
        macs = 1 + at(sum(node.macs for node in self.graph.nodes), self._sizes)
        return max(_TRIAL_MACS // macs, _LEAST_TRIAL_SAMPLES)

    def notices(self, scheme: Scheme) -> list[str]:
        uses = (use for family in self._families for use in family.uses)
        rounded = {x for node, x in uses if scheme.precision(node) < LayerPrecision.float}
        names = [x.name for x, seen in self.seen.items() if x in rounded and not seen.is_finite]
        return [
            f"Calibration makes values of {len(names)} tensors NaN or infinite, first in {name!r}. "
            "int8 cannot hold them. If they matter, name the layers that read them in "
            "quantize.float."
            for name in names[:1]
        ]

    def scheme(self, *, equalized: bool, compensated: bool, extended: bool) -> Scheme:
        """With min-max ranges, or with ranges extended to the tails that the samples suggest."""
        if (key := (equalized, extended)) not in self._ranges:
            self._ranges[key] = self._find_ranges(*key)
        ranges = self._ranges[key]
        weights = {
            node: round_weights(
                node,
                ranges.factors.get(node.inputs[0]),
                self._correlations.get(node) if compensated else None,
            )
            for node in self._progress(self._layers, "rounding weights", len(self._layers))
        }
        return replace(ranges, weights=weights)

    def _find_ranges(self, equalized: bool, extended: bool) -> Scheme:
        """A scheme that still lacks its weights."""
        factors: dict[Tensor, Array] = {}
        spans: dict[Tensor, ValueSpan] = {}
        limits: dict[Tensor, ValueSpan] = {}
        for family in self._families:
            factors |= equalize(family, self.seen) if equalized else {}
            span = extremes(family, self.seen, factors)
            limits |= dict.fromkeys(family.members, span)
            # Unless it is scaled, an input may lie on a grid already, such as that of 8-bit pixels.
            as_given = any(x in self.graph.inputs and x not in factors for x in family.members)
            if extended and not as_given:
                _, span = LayerNoise(family, self.seen).least(factors)
            spans |= dict.fromkeys(family.members, span)
        return Scheme(self.graph, spans, limits, {}, factors)

    def clipped(self, scheme: Scheme, percent: float | None, *, on_trial: bool = False) -> Scheme:
        """With ranges at that percentile, or else of the least squared error."""
        histograms: dict[Tensor, Histogram] = {}
        for family in self._families:
            histogram = Histogram(scheme.extremes[family.members[0]])
            histograms |= dict.fromkeys(family.members, histogram)
        samples = self._samples
        if on_trial:  # It seldom wins, so a large model does not spend a whole pass on it.
            samples = samples.some(self.trial_samples)
        for sample in self._progress(samples, "setting ranges", len(samples)):
            for moment in moments(self.graph, sample):
                for x in self._observed[moment.node]:
                    histograms[x].add(moment.read(x), scheme.factors.get(x))
        spans = {
            histogram: histogram.percentile(percent) if percent else histogram.least_error()
            for histogram in set(histograms.values())
        }
        return replace(scheme, spans={x: spans[found] for x, found in histograms.items()})

    def unbiased(self, scheme: Scheme) -> Scheme:
        return bias.corrected(scheme, self._samples.some(len(self._for_bias)), self._targets)

    def _observe(self, correlated: list[int]) -> None:
        for node in filter(Correlations.suit, free_layers(self.graph) if correlated else ()):
            self._correlations[node] = Correlations(node, len(correlated))
        shown = self._progress(self._samples, "calibrating", len(self._samples))
        for index, sample in enumerate(shown):
            for moment in moments(self.graph, sample):
                node = moment.node
                for x in self._observed[node]:
                    self.seen[x].add(moment.read(x))
                if node in self._correlations and index in correlated and moment.result.size:
                    self._correlations[node].add(finite(moment.read(node.inputs[0])))
                if node in self._targets and index in self._for_bias:
                    self._targets[node].add(moment)
