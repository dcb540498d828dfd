"""Moves a pointwise convolution before the resize that enlarges its input.

The one mixes channels and the other pixels, so their order does not matter.
"""

import numpy as np

from nnmake.ir.affine import leading_affine
from nnmake.ir.builder import Builder, rewrite
from nnmake.ir.expr import Expr, load
from nnmake.ir.graph import Graph, Node
from nnmake.ir.indexing import Gather
from nnmake.ir.primitives import Conv, Window
from nnmake.ir.size import largest
from nnmake.ir.tensor import Tensor


def convolve_before_enlarging(graph: Graph) -> Graph:
    def is_private(x: Tensor, readers: list[Node]) -> bool:
        return len(graph.readers[x]) == len(readers) and x not in graph.outputs

    def rule(builder: Builder, node: Node) -> Tensor | None:
        if not (isinstance(node.op, Conv) and node.op.window == Window()):
            return None
        (x, weights), readers = node.inputs, [node]
        axes: list[tuple[Node, list[Node]]] = []
        # More channels would make the resize dearer, and so would a second use of it.
        if largest(node.output.shape[3]) > largest(x.shape[3]) or x in node.epilogue.loads():
            return None
        while is_private(x, readers) and (taps := _enlarging_taps(builder, x)):
            axes.insert(0, (builder.producers[x], taps))
            x, readers = taps[0].inputs[0], taps
        if not axes:
            return None
        # A weighted mean keeps a bias, so that too is added to the few pixels.
        affine = leading_affine(node).part
        builder.tensor_name = f"{node.output.name}.small"
        y = builder.apply(node.op, x, weights, epilogue=affine)
        for mean, taps in axes:
            builder.node_name = mean.name
            gathered = {load(t.output): load(builder.apply(t.op, y, t.inputs[1])) for t in taps}
            value = mean.epilogue.substitute(gathered)
            if mean is axes[-1][0]:
                builder.tensor_name = node.output.name
                value = node.epilogue.substitute({affine: value})
            y = builder.map(value)
        y.quantization = node.output.quantization
        return y

    return rewrite(graph, rule)


def _enlarging_taps(builder: Builder, x: Tensor) -> list[Node]:
    """The gathers of rows or of columns of a smaller image, if `x` is their weighted mean."""
    node = builder.producers.get(x)
    if not (node and node.is_elementwise and x.dtype == "float32"):
        return []
    taps, total = [], np.zeros(())
    for term in _terms(node.epilogue):
        if term.op != "mul" or term.args[0].op != "load":
            return []
        tap, weight = builder.producers.get(term.args[0].value), term.args[1]
        is_tap = tap and isinstance(tap.op, Gather) and tap.op.axis in (1, 2)
        is_even = all(y.is_constant and y.shape[3] == 1 for y in weight.loads())
        if not (tap and is_tap and is_even and tap.output.shape == x.shape):
            return []
        taps.append(tap)
        total = total + weight.evaluate(lambda y: y.array)
    source = taps[0].inputs[0]
    is_mean = all(tap.inputs[0] is source for tap in taps) and np.allclose(total, 1, 1e-6, 0)
    return taps if is_mean and largest(source.size) < largest(x.size) else []


def _terms(expr: Expr) -> list[Expr]:
    return [term for arg in expr.args for term in _terms(arg)] if expr.op == "add" else [expr]
