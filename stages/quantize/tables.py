"""Makes a costly function from one byte to another a table of its 256 results.

A QDQ model rounds before an activation and at each step within it, which is slow to compute.
"""

from dataclasses import replace

import numpy as np

from nnmake.ir.expr import Expr, call
from nnmake.ir.graph import Graph
from nnmake.stages.quantize.fixed_point import chains

_BYTES = ("int8", "uint8")
# Vectors do these faster than they look anything up. One `quantize` is among them.
_CHEAP = {"add", "sub", "mul", "max", "min", "abs", "less", "where", "cast", "dequantize"}


def tabulate(graph: Graph) -> Graph:
    nodes = (replace(node, epilogue=_tabulated(node.epilogue)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _tabulated(epilogue: Expr) -> Expr:
    """From the top down, so that each table takes in all that it can."""
    sources, done = chains.sources(epilogue), dict[Expr, Expr]()

    def visit(part: Expr) -> Expr:
        if part not in done:
            narrow = [x for x in sources[part][1:] if x.dtype in _BYTES]
            if narrow and part.dtype in _BYTES and _is_costly(chains.between(part, narrow[-1])):
                done[part] = _lookup(part, narrow[-1], visit(narrow[-1]))
            else:
                done[part] = replace(part, args=tuple(map(visit, part.args)))
        return done[part]

    return visit(epilogue)


def _is_costly(steps: list[Expr]) -> bool:
    return sum(step.op not in _CHEAP for step in steps) > 1


def _lookup(function: Expr, source: Expr, argument: Expr) -> Expr:
    lowest = np.iinfo(source.dtype).min
    steps = (np.arange(256) + lowest).astype(source.dtype)
    values = chains.evaluate(function, source, steps)
    # So it is with a constant factor between two grids that were calibrated, as in attention.
    if function.dtype == source.dtype and np.array_equal(values, steps):
        return argument
    table = Expr("table", function.dtype, value=tuple(values.tolist()))
    return call("lookup", table, argument.cast("int32") - lowest)
