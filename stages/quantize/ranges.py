"""Sets the range of an activation's grid: by min-max, percentile or least squared error."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnmake.ir.layout import Array
from nnmake.ir.tensor import Quantization, Tensor
from nnmake.stages.quantize.families import Family
from nnmake.stages.quantize.placement import LayerPrecision
from nnmake.stages.quantize.statistics import ChannelStatistics
from nnmake.stages.quantize.weights import SMALLEST_SCALE

_BINS = 2048
# The ends that the search for the least error tries, as shares of the extremes.
_SHARES = 0.96 ** np.arange(80)


class ValueSpan(NamedTuple):
    low: float
    high: float

    def grid(self, precision: LayerPrecision) -> Quantization:
        """int16 spends a bit on values beyond those that calibration saw."""
        limits = np.iinfo(precision.name)
        low, high = (end * (2 if precision == LayerPrecision.int16 else 1) for end in self)
        step = (high - low) / (limits.max - limits.min)
        scale = float(np.float32(max(step, SMALLEST_SCALE) if step else 1))
        return Quantization((scale,), (round(limits.min - low / scale),), precision.name)


def extremes(
    family: Family, seen: Mapping[Tensor, ChannelStatistics], factors: Mapping[Tensor, Array]
) -> ValueSpan:
    return ValueSpan(
        -max(float((seen[x].peaks.largest[0] / factors.get(x, 1)).max()) for x in family.observed),
        max(float((seen[x].peaks.largest[1] / factors.get(x, 1)).max()) for x in family.observed),
    )


class Histogram:
    """Of values within known extremes."""

    def __init__(self, span: ValueSpan) -> None:
        self._span = span
        self._width = max((span.high - span.low) / _BINS, SMALLEST_SCALE)
        self._counts = np.zeros(_BINS + 1, np.int64)

    def add(self, values: Array, factors: Array | None) -> None:
        per_unit = np.float32(1 / self._width) / (np.float32(1) if factors is None else factors)
        values = (values * per_unit).ravel()
        values = values.take(np.flatnonzero(values != 0))  # A mask would mispredict branches.
        bins = np.nan_to_num(values - np.float32(self._span.low / self._width), copy=False)
        self._counts += np.bincount(bins.clip(0, _BINS).astype(np.intp), minlength=_BINS + 1)

    def percentile(self, percent: float) -> ValueSpan:
        """Of the values other than zero, which every grid holds."""
        spare = self._counts.sum() * (1 - percent / 100)
        below = int(np.searchsorted(self._counts.cumsum(), spare, "right"))
        above = int(np.searchsorted(self._counts[::-1].cumsum(), spare, "right"))
        low, high = self._span
        return ValueSpan(
            min(low + below * self._width, 0), max(high - max(above - 1, 0) * self._width, 0)
        )

    def least_error(self) -> ValueSpan:
        """Weighs the noise of rounding against that of clipping."""
        centres = self._span.low + (np.arange(_BINS + 1) + 0.5) * self._width
        centres = centres.clip(*self._span)
        lows, highs = (end * _SHARES for end in self._span)
        below = np.maximum(lows[:, None] - centres, 0) ** 2 @ self._counts
        above = np.maximum(centres - highs[:, None], 0) ** 2 @ self._counts
        rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * self._counts.sum()
        low, high = divmod(int(np.argmin(below[:, None] + above + rounding)), len(_SHARES))
        return ValueSpan(float(lows[low]), float(highs[high]))
