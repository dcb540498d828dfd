"""Runs calibration's large convolutions in the kernel that skips zeros, where they have many.

numpy multiplies matrices near the peak, so only less arithmetic is faster. The kernel spells out
the order of its sums, so no compiler changes their bits. Like those of numpy's products, they
depend on the kind of CPU, and on nothing else but the operands.
"""

import ctypes
import math
import weakref
from dataclasses import dataclass
from itertools import product

import numpy as np

from nnmake.ir.layout import Array
from nnmake.ir.primitives import EXACT_SUM, LONGEST_PRODUCT, Conv
from nnmake.kernels.sets import SPARSE
from nnmake.stages.quantize.compiled import host_function

_LEAST_MACS = 1 << 23
# The inputs and sums of a band stay in the second-level cache.
_BAND_PIXELS = 196
# With fewer vectors of channels in a panel, the kernel waits for its multiply-adds.
_LANES, _LEAST_VECTORS, _MOST_VECTORS = 8, 8, 12
_MOST_NONZERO = 0.65
# Every so many inputs are counted. A prime meets all channels in turn.
_COUNTED = 251

_SOURCE = """\
#include "nn_sparse_f32.c"
void function(const float *image, const int32_t *offsets, const float *weights, float *sums,
              float *outputs, int height, int width, int pixel_step, int row_step, int runs,
              int run_length, int channels, int rows, int panel) {
  static const float zeros[NN_VECTORS * NN_LANES];
  const nn_window window = {.width = width, .pixel_step = pixel_step, .row_step = row_step,
                            .runs = runs, .offsets = offsets, .run_length = run_length,
                            .pitch = panel};
  const nn_epilogue store = {.pitch = channels};
  for (ptrdiff_t row = 0; row < height; row += rows)
    for (ptrdiff_t first = 0; first < channels; first += panel)
      nn_conv_sparse_f32(&window, &store, image + row * row_step,
                         weights + first * runs * run_length, zeros, sums,
                         nn_min(rows, height - row) * width, nn_min(panel, channels - first), NULL,
                         outputs + row * width * channels + first);
}
"""


@dataclass(frozen=True)
class _Panels:
    """A layer's weights in float32, as the kernel takes them."""

    values: Array
    width: int
    energy: float
    """The largest sum of a channel's squares."""

    @staticmethod
    def of(weights: Array) -> "_Panels":
        rows = weights.reshape(len(weights), -1).astype(np.float32, copy=False)
        vectors = len(rows) // _LANES
        count = max(vectors // _LEAST_VECTORS, -(-vectors // _MOST_VECTORS))
        width = -(-vectors // count) * _LANES
        values = _aligned(rows.size)
        for first in range(0, len(rows), width):
            some = rows[first : first + width].T
            values[first * len(some) :][: some.size].reshape(some.shape)[...] = some
        return _Panels(values, width, float(np.einsum("ok,ok->o", rows, rows).max()))


class SparseConvolutions:
    """A way for `primitives.CONVOLUTIONS`."""

    def __init__(self) -> None:
        self._panels: dict[int, _Panels] = {}
        """By the identity of the weights, while those live."""

    def __call__(self, op: Conv, x: Array, weights: Array) -> Array | None:
        if not _suits(op, x, weights) or not (function := host_function(_SOURCE, SPARSE)):
            return None
        if id(weights) not in self._panels:
            self._panels[id(weights)] = _Panels.of(weights)
            weakref.finalize(weights, self._panels.pop, id(weights))
        panels, is_float = self._panels[id(weights)], x.dtype == np.float32
        # Zero times a weight that is not finite is NaN.
        if not math.isfinite(panels.energy):
            return None
        if not is_float:
            x = np.subtract(x, op.zero_point, dtype=np.float32)
            # No part of a dot product exceeds the product of its two vectors' lengths.
            energy = float(np.einsum("...c,...c", x, x).max()) * math.prod(op.window.size)
            if energy * panels.energy >= EXACT_SUM**2 / 2:
                return None

        windows = op.window.windows(np.ascontiguousarray(x), 0)
        shape = *windows.shape[:3], len(weights)
        _, row_step, pixel_step, down, across, _ = (n // 4 for n in windows.strides)
        taps = product(*map(range, op.window.size))
        offsets = np.array([i * down + j * across for i, j in taps], np.int32)
        numbers = *shape[1:3], pixel_step, row_step, len(offsets), x.shape[3], shape[3]
        sums = _aligned(math.prod(shape)).reshape(shape)
        rows = -(-_BAND_PIXELS // shape[2])
        shared = offsets, panels.values, _aligned(rows * shape[2] * panels.width)
        for image, own in zip(windows, sums, strict=True):
            pointers = (ctypes.c_void_p(a.ctypes.data) for a in (image, *shared, own))
            function(*pointers, *numbers, rows, panels.width)
        return sums if is_float else sums.astype(np.int32)


def _suits(op: Conv, x: Array, weights: Array) -> bool:
    length, channels = math.prod(weights.shape[1:]), len(weights)
    macs = math.prod(x.shape[:3]) // math.prod(op.window.stride) * weights.size
    is_large = macs >= _LEAST_MACS and channels >= _LEAST_VECTORS * _LANES
    is_whole = op.groups == 1 and not (channels % _LANES or x.shape[3] % _LANES)
    if not (is_large and is_whole and length <= LONGEST_PRODUCT and x.nbytes < 1 << 29):
        return False
    if not all(a.dtype in (np.float32, np.int8, np.uint8) for a in (x, weights)):
        return False
    counted = x.ravel()[::_COUNTED]
    return bool(np.count_nonzero(counted != op.zero_point) <= _MOST_NONZERO * counted.size)


def _aligned(count: int) -> Array:
    """Floats that start a line of the cache, so that no vector lies across two."""
    room = np.empty(count + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]
