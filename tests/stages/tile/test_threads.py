"""Layers that threads share give what one thread gives."""

import ctypes
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnmake.ir.primitives import Pool, Reduce, Window
from nnmake.ir.program import Share
from nnmake.placement import Problem
from nnmake.runtime import Model
from nnmake.stages.allocate.owners import with_owners
from nnmake.stages.tile.draft import Draft
from nnmake.stages.tile.fit.cached import through_cache
from nnmake.stages.tile.fit.search import fit
from tests.stages.run.networks import needs
from tests.stages.tile.graphs import (
    Network,
    assert_computes,
    machine,
    memory,
    planned,
    random_graph,
)

SAME = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int)


def shared_loops(parent):
    for statement in getattr(parent, "body", ()):
        if isinstance(statement, Share):
            yield statement.variable.name
        yield from shared_loops(statement)


def one_layer(dtype, shape, outputs):
    network = Network(0, dtype, shape)
    return network.finish(network.conv(network.image, outputs, SAME))


def test_any_network_on_any_number_of_threads(scale):
    @settings(max_examples=8 * scale, derandomize=True, deadline=None, database=None)
    @given(
        seed=st.integers(0, 10_000),
        dtype=st.sampled_from(["int8", "float32"]),
        threads=st.sampled_from([2, 3, 7]),
        room=st.sampled_from([1, 0.5]),
    )
    def check(seed, dtype, threads, room):
        graph = random_graph(seed, dtype, largest=64)
        draft = Draft(graph, machine(threads=threads))
        pools = memory(int(planned(draft.program, memory()).pools["ram"].size * room))
        program = fit(draft, pools)
        assert_computes(graph, program, planned(program, pools))

    check()


@pytest.mark.parametrize(
    ("shape", "outputs", "loop"), [((1, 54, 54, 32), 32, "row"), ((1, 3, 3, 256), 256, "channel")]
)
def test_the_callers_own_pool_may_run_shares_in_any_order(shape, outputs, loop):
    graph = one_layer("float32", shape, outputs)
    program = Draft(graph, machine(threads=3)).program
    assert set(shared_loops(program.steps[0])) == {loop}
    assert rounds_backwards(graph, program) == [3]


@pytest.fixture
def chains_at_any_cost(monkeypatch):
    """Small maps would not repay the rows that are computed twice."""
    monkeypatch.setattr("nnmake.stages.tile.fit.cached.SPILL_COST", 1000)


def rounds_backwards(graph, program):
    """Checks the program under a pool of one thread, and gives the shares of each round."""
    counts = []

    @PARALLEL_FOR
    def backwards(user, task, argument, count):
        counts.append(count)
        for share in reversed(range(count)):
            task(argument, share)

    hook = ctypes.cast(backwards, ctypes.c_void_p)
    assert_computes(graph, program, planned(program, memory()), parallel_for=hook)
    return counts


@pytest.mark.parametrize(
    ("dtype", "threads", "height", "stride"),
    [("float32", 2, 141, 1), ("int8", 3, 301, 2), ("int8", 4, 255, 1)],
)
@pytest.mark.usefixtures("chains_at_any_cost")
def test_a_chain_is_one_round_whose_shares_need_nothing_from_each_other(
    dtype, threads, height, stride
):
    network = Network(0, dtype, (1, height, 37, 8))
    wide = network.conv(network.image, 48, Window())
    wide = network.conv(wide, 48, replace(SAME, stride=(stride, 1)), groups=48)
    residual = network.image if stride == 1 else None
    graph = network.finish(network.conv(wide, 8, Window(), residual=residual))
    program = through_cache(Draft(graph, machine(threads=threads)))
    assert [step.kind for step in program.steps] == ["chain"]
    assert rounds_backwards(graph, program) == [threads]


@pytest.mark.usefixtures("chains_at_any_cost")
def test_any_network_in_chains_on_threads(scale):
    @settings(max_examples=3 * scale, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 10_000), st.sampled_from(["int8", "float32"]), st.integers(2, 4))
    def check(seed, dtype, threads):
        graph = random_graph(seed, dtype, largest=96)
        small = replace(machine(threads=threads), l2=(48 << 10) * np.dtype(dtype).itemsize)
        program = through_cache(Draft(graph, small))
        plan = with_owners(program, Problem(program, memory()), planned(program, memory()))
        assert_computes(graph, program, plan)

    check()


@pytest.mark.parametrize(
    ("op", "axes", "threads"), [("max", (1, 2, 3), 2), ("add", (1, 2, 3), 3), ("add", (1, 2), 4)]
)
def test_a_reduction_of_rows_is_taken_in_parts(op, axes, threads):
    network = Network(0, "float32", (1, 45, 23, 48))
    graph = network.finish(
        network.apply(Reduce(op, axes), network.conv(network.image, 48, Window()))
    )
    program = Draft(graph, machine(threads=threads)).program
    assert set(shared_loops(program.steps[1])) == {"row"}
    assert rounds_backwards(graph, program) == [threads] * 2


def test_a_byte_keeps_its_thread_where_the_pool_has_room():
    network = Network(0, "float32", (1, 32, 32, 8))
    x = network.image
    for channels in (64, 16, 40, 24, 96, 8):
        x = network.conv(x, channels, Window())
    program = Draft(network.finish(x), machine(threads=2)).program
    compact = planned(program, memory())

    def changes_owner(plan):
        lower, upper = np.zeros((2, plan.pools["ram"].size), bool)
        for buffer in (step.results[0].buffer for step in program.steps):
            _, start = plan.places[buffer]
            lower[start : start + buffer.size // 2] = True
            upper[start + buffer.size // 2 : start + buffer.size] = True
        return (lower & upper).any()

    assert changes_owner(compact)
    assert not changes_owner(with_owners(program, Problem(program, memory()), compact))
    tight = Problem(program, memory(compact.pools["ram"].size))
    assert with_owners(program, tight, compact) is compact


def test_chains_and_means_give_the_same_bits_on_any_number_of_threads(workspace):
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    net (float[1,8,1007,21] x) => (float[1,8,504,11] y) {
        a = Conv (x, up)
        b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1], strides = [2, 2], group = 96> (b, each)
        d = Conv (c, down)
        e = Conv (d, up)
        f = Conv <pads = [1, 1, 1, 1], group = 96> (e, each)
        mean = GlobalAveragePool(f)
        g = Mul(f, mean)
        h = Conv (g, down)
        y = Add(h, d)
    }""")
    random = np.random.default_rng(0)
    for name, shape in {"up": (96, 8, 1, 1), "each": (96, 1, 3, 3), "down": (8, 96, 1, 1)}.items():
        weights = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    sample = random.uniform(-1, 1, (1, 8, 1007, 21)).astype(np.float32)
    np.save(workspace.root / "sample.npy", sample)
    workspace.project(
        model=model,
        target={"base": "host", "cache": {"l2": "128KB"}},
        quantize={"calibration": "../sample.npy"},
        stages=["ingest", "optimize", "quantize", "tile", "allocate", "build"],
        sweep={"target.threads": [1, 2, 3]},
    )
    workspace.doit()
    names = [config["name"] for config in workspace.results()]
    for name in names[1:]:
        program = (workspace.folder("tile", config=name) / "program.txt").read_text()
        assert "share of stretch" in program
        assert ".parts" in program
    alone, *others = (Model(workspace.folder("build", config=name)) for name in names)
    for shared in others * 3:
        np.testing.assert_equal(shared(sample), alone(sample))


@pytest.mark.parametrize("shape", [(1, 997, 1, 768), (1, 4, 1, 100_000)])
def test_a_mean_whose_rows_make_no_good_parts_is_shared_by_its_results(shape):
    network = Network(0, "float32", shape)
    program = Draft(network.finish(network.mean(network.image)), machine(threads=4)).program
    assert program.threads == 4
    assert planned(program, memory()).pools["ram"].size < 1.3 * network.input.nbytes


def test_a_small_layer_is_not_worth_sharing():
    assert Draft(one_layer("int8", (1, 4, 4, 4), 4), machine(threads=2)).program.threads == 1


def two_layers():
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    net (float[1,16,30,30] x) => (float[1,16,28,28] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Relu(a)
        y = Conv (b, w)
    }""")
    weights = np.random.default_rng(0).normal(0, 0.1, (16, 16, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


@pytest.mark.parametrize("target", ["host", pytest.param("aarch64", marks=needs("qemu-aarch64"))])
def test_builds_differ_in_nothing_but_their_need_of_a_library(workspace, target):
    sweep = {"target.threads": [1, 4]}
    workspace.project(
        model=two_layers(),
        target=target,
        quantize={"calibration": "random"},
        sweep=sweep,
        run={"repeat": 2},
    )
    workspace.doit()
    names = [config["name"] for config in workspace.results()]
    builds = [workspace.folder("build", config=name) for name in names]
    imports = [json.loads((build / "manifest.json").read_text())["imports"] for build in builds]
    assert ["pthread_create" in found for found in imports] == [False, True]
    outputs = (np.load(workspace.folder("run", config=name) / "outputs.npz") for name in names)
    np.testing.assert_equal(*map(dict, outputs))

    if target == "host":
        alone, shared = map(Model, builds)
        before = len(list(Path("/proc/self/task").iterdir()))
        samples = np.random.default_rng(1).standard_normal((12, 1, 16, 30, 30), np.float32)
        with ThreadPoolExecutor(3) as callers:
            np.testing.assert_equal(list(callers.map(shared, samples)), list(map(alone, samples)))
        for sample in samples[:3]:
            np.testing.assert_equal(shared(sample), alone(sample))
            deadline = time.monotonic() + 60
            while len(list(Path("/proc/self/task").iterdir())) > before:  # Idle workers leave.
                assert time.monotonic() < deadline
                time.sleep(0.01)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_a_pool_that_reads_its_input_in_place_is_shared(threads):
    network = Network(0, "float32", (1, 58, 56, 1))
    graph = network.finish(network.apply(Pool("add", Window((2, 2), (2, 2))), network.image))
    program = Draft(graph, machine(threads=threads), caller_io=True).program
    assert_computes(graph, program, planned(program, memory()))
