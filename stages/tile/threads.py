"""Shares a step between threads, along whichever of its independent loops ends it soonest."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nnmake.ir.packing import round_up
from nnmake.ir.program import (
    Buffer,
    Loop,
    Parallel,
    Ref,
    Share,
    Statement,
    Step,
    Thread,
    calls,
    map_refs,
    refs_of,
)
from nnmake.ir.size import typical_values
from nnmake.ir.sizes import at, dims_of
from nnmake.stages.tile.costs import CACHE_LINE, CROSSING_COST, shared_time
from nnmake.stages.tile.writer import Machine

PAGE, GAPS_IN_CACHE = 4096, 16

Body = tuple[Statement, ...]


def shared(versions: Iterable[Step], machine: Machine) -> Step:
    """The best of some ways to write one step, the first of which is kept if none gains."""
    serial, *others = versions
    candidates = [
        (replace(step, body=body), CROSSING_COST if rereads else 1)
        for step in (serial, *others)
        for name, rereads in {x.variable.name: x.rereads for x in _independent(step.body)}.items()
        if (body := _sharing(step.body, name, machine))
    ]
    usual = typical_values(dims_of(serial.body) if serial.varies else ())
    return min(
        [(serial, 1), *candidates],
        key=lambda c: shared_time(at(c[0], usual), machine.threads) * c[1],
    )[0]


def _independent(body: Body) -> Iterator[Loop]:
    """The loops that are independent, within none that is not."""
    for statement in body:
        if isinstance(statement, Loop) and statement.independent:
            yield statement
            yield from _independent(statement.body)


def _sharing(body: Body, name: str, machine: Machine) -> Body:
    """With the loops of that name shared, or empty if none can be."""
    # To prepare a band again is faster than to fetch it from another thread's cache.
    loops = [loop.rereads for loop in _independent(body)]
    if loops == [True] and (whole := _parallel(body, (), name, machine)):
        return (whole,)
    result = tuple(
        _parallel((statement,), (*body[:n], *body[n + 1 :]), name, machine) or statement
        for n, statement in enumerate(body)
    )
    return result if any(isinstance(statement, Parallel) for statement in result) else ()


def _parallel(body: Body, others: Body, name: str, machine: Machine) -> Parallel | None:
    """Each thread runs all of `body` but for the loops of that name, in scratch of its own."""
    split = _split(body, name)
    inside, around = _refs_by_side(split)
    own = {ref.buffer for ref in inside + around if ref.writes and ref.buffer.scratch}
    written = {ref.buffer for ref in inside if ref.writes}
    if (
        inside
        and own.isdisjoint(ref.buffer for ref in refs_of(others))
        and all(ref.buffer.scratch for ref in around if ref.writes)
        and written.isdisjoint(ref.buffer for ref in around)
        and not any(call.fault for call, _ in calls(split))
    ):
        return privately(split, own, machine)
    return None


def _split(body: Body, name: str) -> Body:
    def split(statement: Statement) -> Statement:
        if not (isinstance(statement, Loop) and statement.independent):
            return statement
        if statement.variable.name == name:
            return Share(statement.variable, statement.body)
        return replace(statement, body=_split(statement.body, name))

    return tuple(map(split, body))


def _refs_by_side(body: Body) -> tuple[list[Ref], list[Ref]]:
    """Those within shared loops, and those that every thread repeats."""
    inside: list[Ref] = []
    around: list[Ref] = []
    for statement in body:
        if isinstance(statement, Share):
            inside += refs_of(statement.body)
        elif isinstance(statement, Loop):
            within, without = _refs_by_side(statement.body)
            inside, around = inside + within, around + without
        else:
            around += statement.refs
    return inside, around


def privately(body: Body, buffers: set[Buffer], machine: Machine) -> Parallel:
    """Each thread gets a copy of the buffers, with a gap after it.

    A core fetches ahead of a loop's end, and would keep taking the next copy from its thread.
    """

    def copied(buffer: Buffer) -> Buffer:
        gap = min(max(buffer.size, PAGE), machine.l2 // GAPS_IN_CACHE)
        pitch = round_up(buffer.size + gap, CACHE_LINE)
        return replace(buffer, size=pitch * machine.threads, copies=machine.threads)

    copies = {buffer: copied(buffer) for buffer in buffers}
    own = map_refs(body, lambda ref: replace(ref, buffer=copies.get(ref.buffer, ref.buffer)))
    return Parallel(Thread("thread", machine.threads), own)
