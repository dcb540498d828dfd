"""Layers that skip the zeros of a ReLU give the sums of those that do not."""

from dataclasses import replace

import numpy as np
import pytest

from nnmake.ir.expr import call, load, result
from nnmake.ir.primitives import Concat, Conv, MatMul, Pool, Window
from nnmake.ir.program import kernels_of
from nnmake.ir.tensor import Tensor
from nnmake.kernels.sets import KERNEL_SETS, SPARSE
from nnmake.stages.tile.choices import Choices
from nnmake.stages.tile.draft import Draft
from nnmake.stages.tile.zeros import rectified
from tests.stages.tile.graphs import HOST, Network, machine, memory, planned, run

AVX2 = replace(machine(), kernels=KERNEL_SETS["avx2"])
STRIDED = Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))
DILATED = Window((2, 3), (1, 1), (2, 2))


def relu(value):
    return call("max", value, 0)


def skipping(program):
    return [
        step.name
        for step in program.steps
        if any(kernel.name == "nn_conv_sparse_f32" for kernel in kernels_of([step]))
    ]


@pytest.mark.skipif("avx2" not in HOST["features"], reason="this CPU has no AVX2")
@pytest.mark.parametrize("threads", [1, 2])
def test_every_panel_and_pass_gives_the_bits_of_the_direct_sum(threads):
    network = Network(0, "float32", (2, 7, 9, 144))
    builder, random = network.builder, network.random
    whole = builder.map(relu(load(network.image)))

    def conv(inputs, channels, window=Window(), groups=1, then=lambda y: y):  # noqa: B008
        weights = random.standard_normal((channels, *window.size, inputs // groups), "f4")
        x, value = builder.slice(whole, 3, range(inputs)), then(result("float32") + 0.5)
        builder.node_name = builder.tensor_name = f"t{len(builder.producers)}"
        return builder.apply(Conv(window, groups), x, Tensor.constant(weights, "w"), epilogue=value)

    outputs = [conv(72, channels) for channels in (3, 16, 24, 32, 40, 48, 72, 80, 88, 96, 104, 203)]
    outputs += [
        conv(8, 144, then=lambda y: relu(y + load(whole))),
        conv(136, 136, then=lambda y: call("tanh", y)),
        conv(40, 64, STRIDED, then=relu),
        conv(24, 64, DILATED),
        conv(128, 128, groups=2),
    ]
    matrix = Tensor.constant(random.standard_normal((1, 1, 144, 70), "f4"), "w")
    graph = network.finish(*outputs, builder.apply(MatMul(), whole, matrix))

    x = random.standard_normal(network.input.shape, "f4")
    x[0, 0], x[0, 1] = -1, 1
    x[1, 2, 3, 5], x[1, 5, 0, 71], x[1, 6, 8, 0] = np.nan, np.inf, 1e-40
    fast = replace(AVX2, threads=threads, choices=Choices())
    assert Draft(graph, fast).steps
    results = []
    for sparse in (0, 1):
        choice = {"sparse": sparse, "shaped": 0, "dots": 0}
        records = Choices(dict.fromkeys(fast.choices.offers, choice))
        program = Draft(graph, replace(fast, choices=records)).program
        assert len(skipping(program)) == sparse * len(graph.outputs)
        results.append(run(program, planned(program, memory()), x))
    np.testing.assert_equal(*results)
    with np.errstate(invalid="ignore"):
        for name, expected in graph.evaluate({"x": x}).items():
            np.testing.assert_allclose(results[1][name], expected, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize(("weight", "is_skipping"), [(1, True), (np.inf, False), (np.nan, False)])
def test_zero_times_a_weight_that_is_not_finite_stays_nan(weight, is_skipping):
    assert AVX2.kernels.has(SPARSE)
    network, weights = Network(0, "float32", (1, 7, 7, 64)), np.ones((64, 1, 1, 64), "f4")
    weights[3, 0, 0, 5] = weight
    x = network.builder.map(relu(load(network.image)))
    graph = network.finish(network.apply(Conv(Window()), x, Tensor.constant(weights, "w")))
    assert bool(skipping(Draft(graph, AVX2).program)) == is_skipping


def test_zeros_are_expected_only_where_a_relu_leaves_them():
    network = Network(0, "float32", (1, 4, 4, 8))
    builder, x = network.builder, load(network.image)
    y, gate = builder.map(relu(x)), builder.map(relu(load(network.mean(network.image))))
    with_zeros = [
        y,
        builder.map(call("min", relu(x), 6)),
        builder.map(load(y) * load(gate)),
        builder.apply(Concat(3), y, builder.transpose(y, (0, 2, 1, 3)), network.image),
    ]
    without = [
        builder.map(x * call("min", relu(x * (1 / 6) + 0.5), 1)),
        builder.map(x * load(gate)),
        builder.map(load(y) + x),
        builder.map(call("max", x, x * 0.1)),
        builder.apply(Pool("max", STRIDED), y),
    ]
    found = rectified(network.finish(*with_zeros, *without))
    assert [tensor in found for tensor in with_zeros + without] == [True] * 4 + [False] * 5
