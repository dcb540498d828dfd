"""Writes a planned chain as one step."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from nnmake.ir.index import Index, Variable, maximum, minimum, simplest
from nnmake.ir.program import (
    MOVE,
    Buffer,
    Call,
    Chain,
    ChainedLoop,
    Overlay,
    Ref,
    Share,
    Statement,
    Step,
    Stretch,
    map_refs,
)
from nnmake.stages.tile.fit.chain import ChainPlan, Member, Overlap
from nnmake.stages.tile.fit.stretches import Stretches
from nnmake.stages.tile.threads import privately
from nnmake.stages.tile.writer import Machine


def interleave(chain: ChainPlan, overlap: Overlap | None) -> tuple[Step, list[Overlay]]:
    step = _DepthFirstWriter(chain).alone() if len(chain.members) > 1 else _alone(chain.members[0])
    if not overlap:
        return step, []
    source = overlap.source
    overlays = [Overlay(overlap.target, source)]
    if overlap.distance:
        moved = Buffer(f"{source.name}.moved", source.size)
        overlays.append(Overlay(moved, source, overlap.distance))
        body = map_refs(step.body, lambda r: replace(r, buffer=moved) if r.buffer is source else r)
        refs = Ref(moved, 0, source.size, writes=True), Ref(source, 0, source.size)
        step = replace(step, body=(Call(MOVE, (*refs, source.size)), *body))
    return step, overlays


def in_stretches(chain: ChainPlan, stretches: Stretches, machine: Machine) -> Step:
    return _DepthFirstWriter(chain).shared(stretches, machine)


def _alone(member: Member) -> Step:
    layer = member.layer
    return replace(layer.step, body=(*layer.before, layer.loop, *layer.after))


class _DepthFirstWriter:
    def __init__(self, chain: ChainPlan) -> None:
        self.chain = chain
        self.layers = [member.layer for member in chain.members]
        self.name = f"{self.layers[0].step.name} ... {self.layers[-1].step.name}"
        self.tick = math.gcd(*(member.period for member in chain.members))
        self.start = min(member.start for member in chain.members)
        self.windows = {b: Buffer(f"{b.name}.rows", w.size) for b, w in chain.windows.items()}
        size = max(chain.lives.bytes(layer.transient) for layer in self.layers)
        self.scratch = Buffer(f"{self.name}.scratch", size, scratch=True)
        self.offsets = {
            buffer: chain.lives.bytes(layer.transient[:number])
            for layer in self.layers
            for number, buffer in enumerate(layer.transient)
        }
        end = max(int(member.times[-1]) for member in chain.members)
        self.ticks = Variable("tick", (end - self.start) // self.tick + 1)

    def alone(self) -> Step:
        loops = (
            self._loop(m, *self._shifts(m).values(), *self._work(m)) for m in self.chain.members
        )
        return self._step(Chain(self.ticks, tuple(loops)))

    def shared(self, stretches: Stretches, machine: Machine) -> Step:
        """A window goes on moving for its readers when its writer has ended its stretch."""
        loops, numbers = [], range(len(stretches[self.chain.members[0]]))
        for member in self.chain.members:
            for buffer, shift in self._shifts(member).items():
                moves = tuple(self._moves(buffer, stretches, number) for number in numbers)
                loops.append(replace(self._loop(member, shift), stretches=moves))
            own = tuple((x.start, x.stop) for x in stretches[member])
            loops.append(replace(self._loop(member, *self._work(member)), stretches=own))
        share = Share(Stretch("stretch", len(numbers)), (Chain(self.ticks, tuple(loops)),))
        private = {self.scratch, *self.windows.values()}
        return self._step(privately((share,), private, machine))

    def _step(self, chain: Statement) -> Step:
        body = (
            *(statement for layer in self.layers for statement in layer.before),
            chain,
            *(statement for layer in self.layers for statement in layer.after),
        )
        steps = [layer.step for layer in self.layers]
        results = (x for step in steps for x in step.results if x.buffer not in self.windows)
        return Step(self.name, "chain", sum(step.macs for step in steps), body, tuple(results))

    def _work(self, member: Member) -> tuple[Statement, ...]:
        return map_refs(member.layer.loop.body, partial(self._placed, member))

    def _loop(self, member: Member, *body: Statement) -> ChainedLoop:
        first, period = (member.start - self.start) // self.tick, member.period // self.tick
        return ChainedLoop(member.layer.loop.variable, body, first=first, period=period)

    def _moves(self, buffer: Buffer, stretches: Stretches, number: int) -> tuple[int, int]:
        """Its writer's iterations between the first and the last use of a window in a stretch."""
        times = [
            time
            for member, own in stretches.items()
            if buffer in member.layer.reads or buffer in member.layer.writes
            for time in member.times[own[number].start : own[number].stop]
        ] or [0]
        beats = self.chain.windows[buffer].writer.times
        start, stop = np.searchsorted(beats, (min(times), max(times)), "right").tolist()
        return start, stop

    def _shifts(self, member: Member) -> dict[Buffer, Statement]:
        """Before its writer adds rows to a window, those that are still needed move down."""
        shifts: dict[Buffer, Statement] = {}
        for buffer, window in self.chain.windows.items():
            if window.writer is member and window.carried and window.advance:
                rows, origin = self.windows[buffer], self._origin(member, buffer)
                size = minimum(member.layer.loop.variable, 1) * window.carried
                to = Ref(rows, 0, size, writes=True, origin=origin)
                source = Ref(rows, window.advance, size, origin=origin - window.advance)
                shifts[buffer] = Call(MOVE, (to, source, size))
        return shifts

    def _origin(self, member: Member, buffer: Buffer) -> Index:
        """Where the buffer's window stands at each of the member's iterations."""
        window, row = self.chain.windows[buffer], member.layer.loop.variable
        writer = window.writer
        lead = (member.start - writer.start) // self.tick
        ticks = maximum(row // row.step * (member.period // self.tick) + lead, 0)
        moves = minimum(ticks // (writer.period // self.tick), writer.layer.count - 1)
        return moves * window.advance + window.origin

    def _placed(self, member: Member, ref: Ref) -> Ref:
        if ref.buffer in self.offsets:
            return replace(ref, buffer=self.scratch, offset=ref.offset + self.offsets[ref.buffer])
        if rows := self.windows.get(ref.buffer):
            origin = self._origin(member, ref.buffer)
            # Only a pointer to no bytes can lie outside the window.
            offset = simplest(minimum(maximum(ref.offset - origin, 0), rows.size))
            return replace(ref, buffer=rows, offset=offset, origin=origin)
        return ref
