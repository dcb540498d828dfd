"""Calibration's convolutions that skip zeros agree with numpy's, in integers to the bit."""

import numpy as np
import pytest

from nnmake.ir.primitives import Conv, Window
from nnmake.kernels.sets import SPARSE, kernels_for
from nnmake.stages.quantize.convolutions import SparseConvolutions
from nnmake.targets.host import host_processor

pytestmark = pytest.mark.skipif(
    not kernels_for({**host_processor(), "kernels": "auto"}).has(SPARSE),
    reason="This CPU's kernels skip no zeros.",
)
CASES = [
    (Window((3, 3), before=(1, 1), after=(1, 1)), (2, 23, 19, 72), 64),
    (Window((1, 1), (2, 2)), (1, 27, 30, 264), 200),
    (Window((3, 2), (1, 3), (2, 1), (0, 2), (3, 0)), (1, 9, 700, 8), 104),
    (Window(), (1, 500, 1, 136), 128),
]


def rectified(shape):
    return np.maximum(np.random.default_rng(0).normal(size=shape), 0).astype(np.float32)


@pytest.mark.parametrize(("window", "shape", "outputs"), CASES)
def test_the_sums_are_numpys(window, shape, outputs):
    x, convolve = rectified(shape), SparseConvolutions()
    weights = np.random.default_rng(1).integers(-127, 128, (outputs, *window.size, shape[3]), "i1")
    op, floats = Conv(window), weights / np.float32(1000)
    np.testing.assert_allclose(convolve(op, x, floats), op.evaluate(x, floats), atol=2e-5)

    op, steps = Conv(window, zero_point=-100), (np.minimum(x * 50, 227) - 100).astype(np.int8)
    expected = op.evaluate(steps, weights)
    np.testing.assert_array_equal(convolve(op, steps, weights), expected, strict=True)


def test_numpy_keeps_what_the_kernel_would_get_wrong_or_not_speed_up():
    op, convolve = Conv(Window()), SparseConvolutions()
    x, weights = rectified((1, 8, 8, 4096)), np.ones((64, 1, 1, 4096), np.float32)
    assert convolve(op, x, weights) is not None
    assert convolve(op, x + 1, weights) is None
    assert convolve(op, x, weights * np.inf) is None
    # These sums pass what a float32 holds exactly.
    assert convolve(op, (x > 0) * np.uint8(255), np.full(weights.shape, 127, np.int8)) is None


def test_new_weights_are_not_taken_for_freed_ones():
    op, convolve, x = Conv(Window()), SparseConvolutions(), rectified((1, 32, 32, 128))
    for value in range(1, 5):
        sums = convolve(op, x, np.full((64, 1, 1, 128), value, np.float32))
        np.testing.assert_allclose(sums[..., 0], value * x.sum(-1), rtol=1e-5)
