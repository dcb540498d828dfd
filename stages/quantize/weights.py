"""Rounds weights to a symmetric int8 grid for each output channel.

Compensated rounding takes the weights of a channel in turn, and lets those that are still free make
up for the error so far, as far as their inputs are correlated. This is the method of GPTQ (Frantar
et al., 2022), in the form that needs one Cholesky factorization and no inverse.
"""

import math

import numpy as np

from nnmake.ir.graph import Node
from nnmake.ir.layout import Array
from nnmake.ir.primitives import Conv, MatMul
from nnmake.ir.tensor import Quantization, Tensor

LARGEST_STEP = 127
# Keeps a product of two scales a normal float32, also for a channel that is all but dead.
SMALLEST_SCALE = 2.0**-60
# Weights compensate each other within blocks of so many, which makes the cost linear in depth.
BLOCK = 640
# A block's correlations are estimated from this many rows for each of its weights.
ROWS_PER_WEIGHT = 8
LEAST_ROWS = 2048
_BATCH = 64
# Blocks with so many correlations between them share the steps of one loop in Python.
_AT_ONCE = 1 << 21


def as_filters(node: Node, weights: Array) -> Array:
    """A layer's weights as (groups, outputs, taps, inputs). A batch of matrices counts as taps."""
    if isinstance(node.op, Conv):
        groups = node.op.groups
        return weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])
    return np.moveaxis(weights.reshape(1, -1, *weights.shape[-2:]), -1, 1)


class Correlations:
    """Sums of the products of a layer's inputs, as (groups, blocks, weight, weight)."""

    def __init__(self, node: Node, samples: int) -> None:
        self._op = node.op
        self._groups, _, self._taps, inputs = as_filters(node, node.inputs[1].array).shape
        most = max(BLOCK // self._taps, 1)
        self._depth = max(n for n in range(1, most + 1) if inputs % n == 0)
        width = self._taps * self._depth
        self._quota = -(-max(ROWS_PER_WEIGHT * width, LEAST_ROWS) // samples)
        self._sums = np.zeros((self._groups, inputs // self._depth, width, width), np.float32)
        self._pending: list[Array] = []
        self._random = np.random.default_rng(0)
        self.rows = 0

    @staticmethod
    def suit(node: Node) -> bool:
        """Whether every output of a group sees the same inputs, and a window fits a block."""
        shape = node.inputs[1].shape
        if isinstance(node.op, MatMul):
            return math.prod(shape[:-2]) == 1
        return math.prod(shape[1:3]) <= 2 * BLOCK

    def add(self, x: Array) -> None:
        self._pending.append(self.blocks(self._some_windows(x)))
        self.rows += self._pending[-1].shape[2]
        # Adding to the sums costs as much for one row as for hundreds.
        if sum(rows.shape[2] for rows in self._pending) >= self._sums.shape[-1]:
            self.sums()

    def sums(self) -> Array:
        if self._pending:
            rows = np.concatenate(self._pending, axis=2)
            self._sums += rows.mT @ rows
            self._pending.clear()
        return self._sums

    def blocks(self, rows: Array) -> Array:
        """(groups, rows, taps, inputs) as (groups, blocks, rows, weight)."""
        groups, count, taps, _ = rows.shape
        split = rows.reshape(groups, count, taps, -1, self._depth).transpose(0, 3, 1, 2, 4)
        return split.reshape(groups, -1, count, taps * self._depth)

    def unblocked(self, blocks: Array) -> Array:
        groups, _, count, _ = blocks.shape
        split = blocks.reshape(groups, -1, count, self._taps, self._depth)
        return split.transpose(0, 2, 3, 1, 4).reshape(groups, count, self._taps, -1)

    def _some_windows(self, x: Array) -> Array:
        """What some of the outputs read, as (groups, rows, taps, inputs)."""
        if isinstance(self._op, Conv):
            taps = self._op.window.taps(x, 0)
        else:
            taps = [x.reshape(-1, x.shape[-1])]
        windows = some_windows(taps, self._quota, self._random)
        return windows.reshape(len(windows), len(taps), self._groups, -1).transpose(2, 0, 1, 3)


def some_windows(taps: list[Array], most: int, random: np.random.Generator) -> Array:
    """Those of up to `most` outputs, as (outputs, taps, channels)."""
    places = taps[0].shape[:-1]
    total = math.prod(places)
    index = np.unravel_index(random.choice(total, min(total, most), replace=False), places)
    return np.stack([tap[index] for tap in taps], axis=1)


def round_weights(node: Node, factors: Array | None, seen: Correlations | None) -> Tensor:
    """The weights of a layer whose input channels are divided by `factors`, as floats on a grid."""
    assert isinstance(node.op, Conv | MatMul)
    weights = node.inputs[1]
    axis = node.op.channel_axis % weights.rank
    if (grid := weights.quantization) and grid.axis in (None, axis) and all(grid.scales):
        return weights
    filters = as_filters(node, weights.array)
    groups, _, taps, inputs = filters.shape
    factors = np.ones(groups * inputs, np.float32) if factors is None else factors
    factors = np.broadcast_to(factors.reshape(groups, 1, 1, inputs), (groups, 1, taps, inputs))
    filters = filters * factors
    peaks = np.abs(filters).max((2, 3), keepdims=True)
    scales = np.maximum(peaks / LARGEST_STEP, SMALLEST_SCALE).astype(np.float32)
    steps = filters / scales
    if seen and np.isfinite(sums := seen.sums()).all():
        blocks, moved = seen.blocks(steps).copy(), seen.blocks(factors).astype(np.float64)
        each, moved, sums = (x.reshape(-1, *x.shape[2:]) for x in (blocks, moved, sums))
        for first in range(0, len(each), count := max(_AT_ONCE // sums[0].size, 1)):
            some = slice(first, first + count)
            products = sums[some] / (moved[some] * moved[some].mT)
            each[some] = compensated(each[some], products, seen.rows)
        steps = seen.unblocked(blocks)
    rounded = np.rint(steps) * scales
    if isinstance(node.op, MatMul):
        rounded = np.moveaxis(rounded, 1, -1)
    grid = Quantization(tuple(scales.ravel().tolist()), (0,) * scales.size, "int8", axis)
    return Tensor.constant(rounded.reshape(weights.shape), weights.name, grid)


def damped(products: Array, rows: int) -> Array:
    """Correlations that rest on few rows are partly chance, so they are trusted less."""
    width, energy = products.shape[-1], np.diagonal(products, axis1=1, axis2=2)
    damping = energy * (0.01 + 0.25 * width / rows) + 0.01 * energy.mean(1, keepdims=True)
    steady = products.astype(np.float64)
    np.einsum("gii->gi", steady)[...] += np.where(damping > 0, damping, 1)
    return steady


def compensated(
    weights: Array,
    products: Array,
    rows: int,
    scales: Array | float = 1,
    lowest: int = -LARGEST_STEP,
    highest: int = LARGEST_STEP,
) -> Array:
    """Rounds (groups, outputs, weight) to steps of their scales, given the (groups, weight, weight)
    products of the inputs.

    With `products = L L'`, the output's squared error is that of `error L`, whose element k depends
    only on the errors from k on. So each weight, from the last, is rounded to make that one small.
    """
    width = weights.shape[-1]
    energy = np.diagonal(products, axis1=1, axis2=2)
    steady = damped(products, rows)
    # The strongest inputs are rounded first, while most weights can still make up for them.
    order = np.argsort(energy, axis=1, kind="stable")
    group = np.arange(len(weights))[:, None]
    for block, own in zip(steady, order, strict=True):
        block.take(own, 0).take(own, 1, out=block, mode="clip")
    lower = np.linalg.cholesky(steady.mT)  # The same matrix, in the order that LAPACK reads.
    lower /= np.diagonal(lower, axis1=1, axis2=2)[:, None].copy()
    feedback = lower.astype(np.float32).mT.copy()

    exact = weights.mT[group, order]
    units = np.broadcast_to(np.asarray(scales, np.float32), weights.shape).mT[group, order]
    rounded, errors = np.empty_like(exact), np.zeros_like(exact)
    for stop in range(width, 0, -_BATCH):
        start = max(stop - _BATCH, 0)
        wanted = exact[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for k in reversed(range(start, stop)):
            recent = feedback[:, k, None, k + 1 : stop] @ errors[:, k + 1 : stop]
            nearest = np.rint((wanted[:, k - start] + recent[:, 0]) / units[:, k])
            rounded[:, k] = np.minimum(np.maximum(nearest, lowest), highest)
            errors[:, k] = exact[:, k] - rounded[:, k] * units[:, k]
    restored = np.empty_like(rounded)
    restored[group, order] = rounded
    return restored.mT
