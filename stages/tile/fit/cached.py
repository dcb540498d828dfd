"""Chains layers whose tensors outgrow the cache, so that each reads rows that are still there."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnmake.ir.program import Buffer, Program, Step
from nnmake.ir.sizes import varies
from nnmake.stages.tile.choices import Choices
from nnmake.stages.tile.costs import CACHE_LINE, MEETING_COST, SPILL_COST, shared_time
from nnmake.stages.tile.draft import Draft, Task
from nnmake.stages.tile.fit.chain import ChainPlan
from nnmake.stages.tile.fit.interleave import in_stretches, interleave
from nnmake.stages.tile.fit.lives import Lives
from nnmake.stages.tile.fit.rows import RowLayer
from nnmake.stages.tile.fit.stretches import Stretches, cut

LONGEST = 12
# A band of a tensor takes one of so many parts of the cache. 0 leaves the layers apart.
PARTS, OTHER_PARTS = 8, (4, 16, 0)
# Threads compute the bands at a seam twice. Against that stands only the part of a spill's time
# which the layers' arithmetic does not hide.
EXPOSED = 0.25
# With several stretches each, a thread can relieve a slower one. That is worth this much more work.
STRETCHES_EACH, BALANCE_WORTH = (1, 2, 4), 0.01


class _Found(NamedTuple):
    saving: float
    first: int
    step: Step | None


def through_cache(draft: Draft) -> Program:
    machine, program, tasks = draft.machine, draft.program, list(draft.steps)
    if not machine.fuses:
        return program
    lives = Lives(program, CACHE_LINE)
    steps: list[Step] = []
    last = len(tasks) - 1
    while last >= 0:
        _, first, chain = _chain(draft, tasks, lives, last, PARTS)
        apart = program.steps[first : last + 1]
        if chain:
            key = " + ".join(map(_key, tasks[first : last + 1]))
            for step in apart:
                machine.choices.of(step.name, key)
            parts = machine.choices.of(chain.name, key).pick("fused", PARTS, OTHER_PARTS)
            if parts != PARTS:
                other = _chain(draft, tasks, lives, last, parts) if parts else None
                chain = other.step if other and other.first == first else None
        steps += [chain] if chain else reversed(apart)
        last = first - 1
    return replace(program, steps=tuple(reversed(steps)))


def _chain(draft: Draft, tasks: Sequence[Task], lives: Lives, last: int, parts: int) -> _Found:
    """The chain to `last` that saves the most, if any does."""
    cache, threads = draft.machine.l2, draft.machine.threads

    def large(position: int) -> set[Buffer]:
        dying = (b for b in lives.dying[position] if lives.first[b] < position)
        return {buffer for buffer in dying if buffer.size >= cache // 2}

    run, constants, wanted = ChainPlan(lives, last), 0, large(last)
    found, results = _Found(0, last, None), tasks[last].results
    if draft.steps[tasks[last]].varies or varies(tuple(x.tensor.shape for x in results)):
        return found
    rows = next((n for x in results for n in x.tensor.shape if n > 1), 1)
    fewest = max((buffer.size for buffer in wanted), default=0) * parts // cache
    bands = next((n for n in range(max(fewest, 2, threads), rows) if rows % n == 0), rows)
    smaller = replace(draft.machine, l2=cache // 2, bands=bands, choices=Choices())
    times: list[float] = []
    for position in range(last, max(last - LONGEST, -1), -1):
        if not any(0 <= lives.first[buffer] <= position for buffer in wanted):
            break
        step = draft.write(tasks[position], smaller, in_pieces=True)
        constants += sum(b.size for b in {ref.buffer for ref in step.refs} if b.contents)
        layer = RowLayer.of(step)
        if not (layer and run.prepend(layer)) or run.own_bytes + constants > cache * 3 // 4:
            break
        spared = sum(buffer.size for buffer in run.windows if buffer in wanted)
        moved = sum(window.carried * window.writer.layer.count for window in run.windows.values())
        saving = SPILL_COST * spared - moved
        if threads == 1:
            if saving > found.saving:
                found = _Found(saving, position, interleave(run, None)[0])
        else:
            times.append(shared_time(draft.steps[tasks[position]], threads) - MEETING_COST)
            gain = saving * EXPOSED / threads + (last - position) * MEETING_COST
            for extra, stretches in _divisions(run, times, threads) if spared else ():
                if gain - extra > found.saving:
                    found = _Found(
                        gain - extra, position, in_stretches(run, stretches, draft.machine)
                    )
        wanted |= large(position)
    return found


def _divisions(
    chain: ChainPlan, times: Sequence[float], threads: int
) -> Iterator[tuple[float, Stretches]]:
    """Ways to share a chain, with what each adds to the `times` of its layers, last first."""
    for rank, each in enumerate(STRETCHES_EACH):
        if stretches := cut(chain, each * threads):
            loads = (
                sum(
                    time * threads * sum(map(len, own[start : start + each])) / member.layer.count
                    for time, (member, own) in zip(times, stretches.items(), strict=True)
                )
                for start in range(0, each * threads, each)
            )
            yield max(loads) - sum(times) * (1 + rank * BALANCE_WORTH), stretches


def _key(task: Task) -> str:
    tensors = (f"{x.tensor.dtype} {'x'.join(map(str, x.tensor.shape))}" for x in task.results)
    return " ".join([task.kind, *tensors, f"macs {task.macs}"])
