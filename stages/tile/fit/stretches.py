"""Cuts a chain into stretches of rows that need nothing from each other, for threads to take.

Each stretch starts with empty windows, so the rows at a seam are computed on both sides of it.
"""

from itertools import pairwise

import numpy as np

from nnmake.ir.program import calls
from nnmake.stages.tile.fit.chain import ChainPlan, Member

Stretches = dict[Member, list[range]]
"""For each layer, its iterations in each stretch."""


def cut(chain: ChainPlan, count: int) -> Stretches | None:
    """None if a layer needs one thread, or two stretches would write one row of a whole tensor."""
    found: Stretches = {}
    for member in reversed(chain.members):
        layer = member.layer
        if layer.accumulates or any(call.fault for call, _ in calls(layer.loop.body)):
            return None
        needed = [_needed(member, found, number) for number in range(count)]
        if layer.writes.keys() <= chain.windows.keys():
            found[member] = needed
            continue
        starts = (x.start if x else -(-layer.count * n // count) for n, x in enumerate(needed))
        edges = np.maximum.accumulate([0, *list(starts)[1:], layer.count]).tolist()
        found[member] = own = [range(*pair) for pair in pairwise(edges)]
        if any(x and not (x[0] in y and x[-1] in y) for x, y in zip(needed, own, strict=True)):
            return None
    return found


def _needed(writer: Member, later: Stretches, number: int) -> range:
    """Its iterations whose results the later layers read in that stretch."""
    is_read = np.zeros(writer.layer.count, bool)
    for reader, stretches in later.items():
        for buffer, written in writer.layer.writes.items():
            if (read := reader.layer.reads.get(buffer)) and (own := stretches[number]):
                is_read |= (written.low < read.high[own].max()) & (
                    written.high > read.low[own].min()
                )
    found = np.flatnonzero(is_read).tolist()
    return range(found[0], found[-1] + 1) if found else range(0)
