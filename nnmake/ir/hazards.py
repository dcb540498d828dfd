"""Proves that sharing memory loses nothing, by following a step byte by byte.

It knows only the program, and none of the reasoning that scheduled it. No byte may be read after
it was overwritten or has left its window, and in a chain none may be read before it is written.
Where threads share a chain, that holds for each stretch, and none may touch another's results.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnmake.ir import index
from nnmake.ir.index import Variable
from nnmake.ir.program import (
    FAR,
    MOVE,
    Buffer,
    Call,
    Chain,
    ChainedLoop,
    Loop,
    Parallel,
    Program,
    Share,
    Statement,
    Step,
    refs_of,
)


@dataclass(frozen=True, slots=True)
class _Touch:
    """The bytes from `low` up to `high` of a buffer, which then starts at `origin` of a tensor."""

    buffer: Buffer
    low: int
    high: int
    origin: int
    writes: bool


@dataclass(frozen=True, slots=True)
class _Event:
    """One statement in one iteration. Its touches may come in any order, unless it is a move."""

    turn: int
    is_move: bool
    touches: list[_Touch]


_Turn = tuple[ChainedLoop, list[list[_Event]]]
"""A loop of a chain, with the events of each iteration."""


def verify(program: Program) -> None:
    places = _places(program)
    groups: defaultdict[tuple[int, Buffer], list[Buffer]] = defaultdict(list)
    for buffer, (base, _) in places.items():
        for number in program.lifetimes[buffer]:
            groups[number, base].append(buffer)
    ports = {binding.buffer for binding in program.inputs}
    results = {binding.buffer for binding in program.outputs}
    sharing: defaultdict[int, list[list[Buffer]]] = defaultdict(list)
    for (number, _), group in groups.items():
        sharing[number] += [group] * (len(group) > 1)
    for number, step in enumerate(program.steps):
        for chain in _shared_chains(step):
            assert not sharing[number], f"step {step.name!r}: threads overwrite their input"
            _verify_stretches(step, chain)
        if sharing[number] or any(isinstance(statement, Chain) for statement in step.body):
            shared = [buffer for group in sharing[number] for buffer in group]
            lives = {buffer: program.lifetimes[buffer] for buffer in shared}
            if step.varies:
                _verify_in_place(step, sharing[number], places)
                needed = (b for b in shared if b in results or lives[b][-1] > number)
                assert not any(map(step.replaces, needed)), f"step {step.name!r}: bytes are lost"
                continue
            memory = _Memory(step, {b: places[b] for b in shared})
            present = [b for b in shared if b in ports or lives[b].start < number]
            memory.follow(present, [event for part in step.body for event in _events(part)])
            for buffer in shared:
                is_needed = buffer in results or lives[buffer][-1] > number
                assert not (is_needed and memory.has_lost(buffer)), memory.fault(buffer, "lost")


def _shared_chains(step: Step) -> Iterator[Chain]:
    for parallel in (x for x in step.body if isinstance(x, Parallel)):
        for share in (x for x in parallel.body if isinstance(x, Share)):
            yield from (x for x in share.body if isinstance(x, Chain))


def _verify_stretches(step: Step, chain: Chain) -> None:
    turns = _turns(chain)
    for loop, _ in turns:
        edges = [0, *(stop for _, stop in loop.stretches)]
        is_divided = loop.stretches == tuple(pairwise(edges)) and edges[-1] == loop.variable.count
        for ref in refs_of(loop.body):
            if ref.writes and ref.buffer.copies == 1:
                is_own = is_divided and edges == sorted(edges) and ref.origin == 0
                fault = f"step {step.name!r}: bytes of {ref.buffer.name!r} are not one thread's"
                assert is_own and not ref.buffer.scratch, fault
    # The tensors' bytes that each loop writes: a row of iteration, low and high for each touch.
    written: defaultdict[Buffer, defaultdict[int, list[tuple[int, int, int]]]]
    written = defaultdict(lambda: defaultdict(list))
    for number, (_, iterations) in enumerate(turns):
        for n, events in enumerate(iterations):
            for x in (x for e in events if not e.is_move for x in e.touches if x.writes):
                written[x.buffer][number].append((n, x.origin + x.low, x.origin + x.high))
    tables = {b: {n: np.array(rows).T for n, rows in by.items()} for b, by in written.items()}
    for stretch in range(len(turns[0][0].stretches)):
        spans = [range(*loop.stretches[stretch]) for loop, _ in turns]
        memory, events = _Memory(step, {}), _in_order(chain, turns, spans)
        memory.follow([], events)
        read: dict[tuple[Buffer, int], tuple[int, int]] = {}
        for event in (event for event in events if not event.is_move):
            for x in (x for x in event.touches if not x.writes):
                low, high = read.get((x.buffer, event.turn), (FAR, 0))
                read[x.buffer, event.turn] = (
                    min(low, x.origin + x.low),
                    max(high, x.origin + x.high),
                )
        for (buffer, turn), (low, high) in read.items():
            for writer, (n, lows, highs) in tables.get(buffer, {}).items():
                is_left_out = (n < spans[writer].start) | (n >= spans[writer].stop)
                is_missed = writer + 1 < turn and any(is_left_out & (lows < high) & (highs > low))
                assert not is_missed, memory.fault(buffer, "left to another stretch")


def _verify_in_place(
    step: Step, groups: list[list[Buffer]], places: dict[Buffer, tuple[Buffer, int]]
) -> None:
    """Where sizes vary, only what holds at any size is allowed: each element replaces its own."""
    assert not any(isinstance(statement, Chain) for statement in step.body), "a chain varies"
    for source, target, *others in (sorted(g, key=lambda b: not step.replaces(b)) for g in groups):
        is_safe = step.replaces(source) is target and places[source] == places[target]
        assert is_safe and not others, f"step {step.name!r}: {source.name!r} is overwritten"


def _places(program: Program) -> dict[Buffer, tuple[Buffer, int]]:
    """For each buffer of an overlay, the one that its group hangs on, and its distance."""
    places: dict[Buffer, tuple[Buffer, int]] = {}
    for overlay in program.overlays:
        assert overlay.buffer not in places, f"{overlay.buffer.name!r} is laid over two buffers"
        base, distance = places.setdefault(overlay.base, (overlay.base, 0))
        places[overlay.buffer] = base, distance + overlay.distance
    return places


class _State(NamedTuple):
    is_written: bool = False
    is_lost: bool = False
    last_reader: int = 0


class _Runs:
    """The states of a tensor's bytes, as runs of equal ones, so that its size costs no time."""

    def __init__(self) -> None:
        self.starts, self.states = [-FAR], [_State()]

    def change(self, low: int, high: int, how: Callable[[_State], _State]) -> list[_State]:
        """Gives the states that the bytes from `low` up to `high` had."""
        if low >= high:
            return []
        starts, states = self.starts, self.states
        first, end = bisect_right(starts, low) - 1, bisect_left(starts, high)
        old, rest = states[first:end], states[bisect_right(starts, high) - 1]
        runs = [*zip([low, *starts[first + 1 : end]], map(how, old), strict=True), (high, rest)]
        first, end = bisect_left(starts, low), bisect_right(starts, high)
        before = [states[first - 1], *(state for _, state in runs)]
        runs = [run for run, state in zip(runs, before, strict=False) if run[1] != state]
        starts[first:end], states[first:end] = [at for at, _ in runs], [state for _, state in runs]
        return old


class _Memory:
    """The state of each byte of the tensors that a step touches."""

    def __init__(self, step: Step, places: dict[Buffer, tuple[Buffer, int]]) -> None:
        self.step, self.places = step, places
        self.runs: defaultdict[Buffer, _Runs] = defaultdict(_Runs)
        self.origins: dict[Buffer, int] = {}

    def has_lost(self, buffer: Buffer) -> bool:
        return any(state.is_lost for state in self.runs[buffer].states)

    def fault(self, buffer: Buffer, what: str) -> str:
        return f"step {self.step.name!r}: bytes of {buffer.name!r} are {what}"

    def follow(self, present: list[Buffer], events: list[_Event]) -> None:
        for buffer in present:
            self._write(_Touch(buffer, 0, buffer.size, 0, True), 0)
        # Each element of these is read by the one operation that overwrites it.
        replaced = {
            buffer
            for buffer in present
            if (target := self.step.replaces(buffer))
            and self.places.get(target) == self.places[buffer]
        }
        for event in events:
            touches = sorted(event.touches, key=lambda touch: touch.writes == event.is_move)
            if event.is_move and len(touches) == 2 and touches[0].buffer is touches[1].buffer:
                self._slide(*touches)
                continue
            for touch in touches:
                if touch.writes:
                    self._write(touch, event.turn)
                elif touch.buffer not in replaced:
                    self._read(touch, event.turn)

    def _part(self, touch: _Touch) -> tuple[int, int]:
        """Its bytes in the whole tensor. A window that moves on without a shift keeps nothing."""
        if self.origins.get(touch.buffer, touch.origin) != touch.origin:
            self._lose(touch.buffer, 0, touch.buffer.size)
        self.origins[touch.buffer] = touch.origin
        return touch.origin + touch.low, touch.origin + touch.high

    def _read(self, touch: _Touch, turn: int) -> None:
        part, buffer = self._part(touch), touch.buffer
        old = self.runs[buffer].change(
            *part, lambda x: _State(x.is_written, x.is_lost, max(x.last_reader, turn))
        )
        assert not any(x.is_lost for x in old), self.fault(buffer, "read after they are lost")

    def _write(self, touch: _Touch, turn: int) -> None:
        part, buffer = self._part(touch), touch.buffer
        old = self.runs[buffer].change(*part, lambda x: _State(True, x.is_lost, x.last_reader))
        is_late = turn and any(x.last_reader > turn for x in old)
        assert not is_late, self.fault(buffer, "read before they are written")
        base, start = self.places.get(buffer, (buffer, 0))
        for other, (other_base, other_start) in self.places.items():
            if other_base is base and other is not buffer:
                shift = start - other_start
                self._lose(other, touch.low + shift, touch.high + shift)

    def _slide(self, source: _Touch, target: _Touch) -> None:
        buffer = source.buffer
        is_aligned = source.origin + source.low == target.origin + target.low
        assert is_aligned, self.fault(buffer, "moved to the wrong place")
        self._part(source)
        self._lose(buffer, 0, source.low)
        self._lose(buffer, source.high, buffer.size)
        self.origins[buffer] = target.origin

    def _lose(self, buffer: Buffer, low: int, high: int) -> None:
        start = self.origins.get(buffer, 0)
        part = start + max(low, 0), start + min(high, buffer.size)
        self.runs[buffer].change(*part, lambda x: _State(x.is_written, x.is_written, x.last_reader))


def _events(statement: Statement) -> Iterator[_Event]:
    if isinstance(statement, Chain):
        turns = _turns(statement)
        yield from _in_order(statement, turns, [range(len(events)) for _, events in turns])
    else:
        # What threads do has no order, so it is one event, like a call.
        loop = statement if type(statement) is Loop else Loop(Variable("", 1), (statement,))
        yield from (event for events in _iterations(loop, 0) for event in events)


def _turns(chain: Chain) -> list[_Turn]:
    loops = [loop for loop in chain.body if isinstance(loop, ChainedLoop)]
    assert len(loops) == len(chain.body)
    return [(loop, _iterations(loop, number)) for number, loop in enumerate(loops, start=1)]


def _in_order(chain: Chain, turns: list[_Turn], spans: list[range]) -> list[_Event]:
    """The events of these iterations of each loop."""
    timed = [
        (loop.first + n * loop.period, iterations[n])
        for (loop, iterations), span in zip(turns, spans, strict=True)
        for n in span
    ]
    timed.sort(key=lambda entry: entry[0])
    assert all(0 <= tick < chain.variable.stop for tick, _ in timed), "a turn is never taken"
    return [event for _, events in timed for event in events]


def _iterations(loop: Loop, turn: int) -> list[list[_Event]]:
    values = np.array(loop.variable.values)
    iterations: list[list[_Event]] = [[] for _ in values]
    for statement in loop.body:
        is_move = isinstance(statement, Call) and statement.kernel == MOVE
        for events in iterations:
            events.append(_Event(turn, is_move, []))
        for ref in refs_of((statement,)):
            if ref.buffer.contents or ref.buffer.scratch:
                continue
            origins = index.evaluate(ref.origin, {loop.variable: values}) + np.zeros_like(values)
            columns = (column.tolist() for column in (*ref.sweep(loop.variable), origins))
            for events, low, high, origin in zip(iterations, *columns, strict=True):
                if low < high:
                    events[-1].touches.append(_Touch(ref.buffer, low, high, origin, ref.writes))
    return iterations
