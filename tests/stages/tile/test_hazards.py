"""The checker of shared memory refuses each way in which a schedule can be a little wrong."""

from dataclasses import replace

import pytest

from nnmake.ir import hazards
from nnmake.ir.primitives import Window
from nnmake.ir.program import MOVE, Call, Overlay, map_refs
from nnmake.kernels.sets import KERNEL_SETS
from nnmake.stages.tile.draft import Draft
from nnmake.stages.tile.fit.cached import through_cache
from nnmake.stages.tile.fit.search import fit
from tests.stages.tile.graphs import Network, machine, memory

SAME = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def smallest(*channels):
    network = Network(0, "int8", (1, 32, 8, 2))
    x = network.image
    for count in channels:
        x = network.conv(x, count, SAME)
    program = fit(Draft(network.finish(x), machine("portable")), memory(1))
    hazards.verify(program)
    return program


def with_turn(program, number, change):
    [step] = program.steps
    *before, chain = step.body
    turns = [change(turn) if n == number else turn for n, turn in enumerate(chain.body)]
    body = (*before, replace(chain, body=tuple(turns)))
    return replace(program, steps=(replace(step, body=body),))


def test_an_output_that_catches_up_with_its_input():
    program = smallest(2)
    closer = tuple(replace(o, distance=max(o.distance - 1, 0)) for o in program.overlays)
    assert closer != program.overlays
    with pytest.raises(AssertionError, match="read after they are lost"):
        hazards.verify(replace(program, overlays=closer))


def test_an_overlay_on_a_tensor_that_is_read_later():
    network = Network(0, "int8", (1, 8, 8, 2))
    first = network.conv(network.image, 2, SAME)
    graph = network.finish(network.conv(first, 2, SAME, residual=network.image))
    program = Draft(graph, machine("portable")).program
    overlay = Overlay(program.steps[0].results[0].buffer, program.inputs[0].buffer)
    with pytest.raises(AssertionError, match="are lost"):
        hazards.verify(replace(program, overlays=(overlay,)))


@pytest.mark.parametrize(
    ("number", "shift"), [(0, 1), (1, -1)], ids=["late writer", "early reader"]
)
def test_layers_out_of_step(number, shift):
    program = with_turn(smallest(32, 2), number, lambda t: replace(t, first=t.first + shift))
    with pytest.raises(AssertionError, match=r"lost|before they are written"):
        hazards.verify(program)


def test_a_window_that_does_not_slide():
    def still(turn):
        assert isinstance(turn.body[0], Call)
        assert turn.body[0].kernel == MOVE
        return replace(turn, body=turn.body[1:])

    with pytest.raises(AssertionError, match="read after they are lost"):
        hazards.verify(with_turn(smallest(32, 2), 0, still))


@pytest.fixture(scope="module")
def shared_chain():
    """Its loops are a window's shift, the layer that fills it, and the one that reads it."""
    network = Network(0, "float32", (1, 1024, 64, 2))
    wide = network.conv(network.image, 32, Window())
    graph = network.finish(network.conv(wide, 32, SAME, groups=32))
    program = through_cache(Draft(graph, replace(machine(threads=2), kernels=KERNEL_SETS["avx2"])))
    hazards.verify(program)
    return program


def in_share(program, change):
    [step] = program.steps
    [parallel] = step.body
    [share] = parallel.body
    body = (replace(parallel, body=(replace(share, body=change(share.body)),)),)
    return replace(program, steps=(replace(step, body=body),))


@pytest.mark.parametrize(
    ("number", "start", "stop", "fault"),
    [
        (0, 1, 0, "lost"),
        (1, 1, 0, "left to another stretch"),
        (1, 0, -1, "left to another stretch"),
        (2, -1, 0, "not one thread's"),
        (2, 0, -1, "not one thread's"),
    ],
    ids=["still window", "late start", "early end", "rows twice", "rows never"],
)
def test_a_stretch_that_is_one_band_off(shared_chain, number, start, stop, fault):
    def change(body):
        [chain] = body
        turns = list(chain.body)
        first, (low, high), *rest = turns[number].stretches
        turns[number] = replace(turns[number], stretches=(first, (low + start, high + stop), *rest))
        return (replace(chain, body=tuple(turns)),)

    with pytest.raises(AssertionError, match=fault):
        hazards.verify(in_share(shared_chain, change))


def test_threads_with_one_window(shared_chain):
    single = {ref.buffer: replace(ref.buffer, copies=1) for ref in shared_chain.steps[0].refs}

    def change(body):
        return map_refs(body, lambda ref: replace(ref, buffer=single[ref.buffer]))

    with pytest.raises(AssertionError, match="not one thread's"):
        hazards.verify(in_share(shared_chain, change))
