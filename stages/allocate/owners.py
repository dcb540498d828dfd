"""Places the buffers that threads divide so that a byte stays with the thread that last wrote it.

To overwrite a dead tensor in another core's cache is as slow as to read it from there. Threads
divide a buffer from its start to its end. So such buffers take turns in slots, each in the middle
of its slot, and the lower half of the threads keeps the lower half of every slot.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from nnmake import packer
from nnmake.ir.plan import Plan
from nnmake.ir.program import Buffer, Parallel, Program, refs_of
from nnmake.placement import Problem, holds


@dataclass
class _Slot:
    pool: str
    members: list[Buffer]
    """From the largest to the smallest."""
    steps: int
    """A bit for each step in which it is taken."""


def with_owners(program: Program, problem: Problem, compact: Plan) -> Plan:
    """It takes more memory than the `compact` plan, which stays if a pool has no room for it."""
    homes = {buffer: pool for buffer, (pool, _) in compact.places.items()}
    if program.overlays or not (slots := _slots(program, homes)):
        return compact
    divided = {buffer for slot in slots for buffer in slot.members}
    others = {
        buffer: replace(block, pools=(homes[buffer],))
        for buffer, block in zip(problem.buffers, problem.blocks, strict=True)
        if holds(buffer) == "work" and buffer not in divided
    }
    end = len(program.steps)
    blocks = [packer.Block(x.members[0].size, 0, end, pools=(x.pool,)) for x in slots]
    blocks += others.values()
    found = packer.pack(blocks, problem.pools, quick=True)
    places = dict(compact.places)
    places |= {b: (at.pool, at.offset) for b, at in zip(others, found[len(slots) :], strict=True)}
    for slot, at in zip(slots, found, strict=False):
        unit = compact.pools[slot.pool].alignment
        for buffer in slot.members:
            margin = (slot.members[0].size - buffer.size) // 2
            places[buffer] = slot.pool, at.offset + margin // unit * unit
    placements = [packer.Placement(*places[buffer]) for buffer in problem.buffers]
    packer.check(problem.blocks, placements, problem.pools)
    sizes = {n: replace(compact.pools[n], size=x) for n, x in packer.heights(blocks, found).items()}
    plan = Plan({**compact.pools, **sizes}, places)
    return compact if problem.excess(plan) else plan


def _slots(program: Program, homes: Mapping[Buffer, str]) -> list[_Slot]:
    """Buffers of one size are divided alike by any number of threads, so they keep together."""
    slots: list[_Slot] = []
    for buffer in sorted(_divided(program), key=lambda buffer: -buffer.size):
        life, pool = program.lifetimes[buffer], homes[buffer]
        steps = (1 << life.stop) - (1 << life.start)
        if free := [slot for slot in slots if slot.pool == pool and not slot.steps & steps]:
            slot = min(free, key=lambda slot: slot.members[-1].size)
            slot.members.append(buffer)
            slot.steps |= steps
        else:
            slots.append(_Slot(pool, [buffer], steps))
    return slots


def _divided(program: Program) -> list[Buffer]:
    """Where sizes vary, so does the place at which threads divide a buffer."""
    fixed = (statement for step in program.steps if not step.varies for statement in step.body)
    refs = refs_of(tuple(statement for statement in fixed if isinstance(statement, Parallel)))
    written = dict.fromkeys(ref.buffer for ref in refs if ref.writes)
    return [buffer for buffer in written if holds(buffer) == "work" and not buffer.external]
