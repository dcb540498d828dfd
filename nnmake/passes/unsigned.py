"""Stores int8 activations as uint8, for CPUs whose instructions favour that.

Each layer then reads its input where it lies. No value that the model computes changes.
"""

from collections import defaultdict
from dataclasses import replace

from nnmake.ir.expr import Expr, call, load, result
from nnmake.ir.graph import Graph, Node
from nnmake.ir.primitives import Concat, Conv, Elementwise, MatMul, Pool, Reduce, View
from nnmake.ir.program import Program, Step, Stored
from nnmake.ir.tensor import Tensor

BIAS = 128
_CENTERED = (Conv, MatMul, Pool, Reduce)


class Unsigned:
    def __init__(self) -> None:
        self._stored: dict[Tensor, Tensor] = {}

    def rewrite(self, graph: Graph) -> Graph:
        chosen = _convertible(graph)
        self._stored = {x: replace(x, dtype="uint8", quantization=None) for x in chosen}
        return replace(graph, nodes=tuple(map(self._node, graph.nodes)))

    def restored(self, program: Program) -> Program:
        """With steps that name the graph's own tensors as their results."""
        originals = {stored: x for x, stored in self._stored.items()}

        def named(x: Stored) -> Stored:
            original = originals.get(x.tensor)
            return replace(x, tensor=original, is_biased=True) if original else x

        def step(step: Step) -> Step:
            return replace(step, results=tuple(map(named, step.results)))

        return replace(program, steps=tuple(map(step, program.steps))) if originals else program

    def _node(self, node: Node) -> Node:
        stored, op = self._stored, node.op
        if stored.keys().isdisjoint((*node.reads, node.output)):
            return node
        leaves = {load(x): load(stored[x]) for x in node.epilogue.loads() if x in stored}
        if node.inputs and node.inputs[0] in stored:
            if isinstance(op, _CENTERED):
                op = replace(op, zero_point=op.zero_point + BIAS)
            if node.result.dtype == "int8":
                leaves[node.result] = result("uint8")
        epilogue = node.epilogue.substitute({old: _shifted(new) for old, new in leaves.items()})
        epilogue = (_shifted(epilogue) if node.output in stored else epilogue).rewrite(_absorbed)
        inputs = tuple(stored.get(x, x) for x in node.inputs)
        return Node(node.name, op, inputs, epilogue, stored.get(node.output, node.output))


def _convertible(graph: Graph) -> list[Tensor]:
    """The bytes that meet in a node change together, since its kernel takes them in one type."""
    neighbours: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    fixed = [*graph.inputs, *graph.outputs]
    for node in graph.nodes:
        op, met = node.op, [x for x in (node.output, *node.reads) if x.dtype == "int8"]
        if isinstance(op, Conv | MatMul):
            fixed.append(node.inputs[1])
            is_depthwise = isinstance(op, Conv) and op.is_depthwise(node.inputs[1].shape)
            apart = node.inputs[is_depthwise:]
            met = [x for x in met if x not in apart or x in node.epilogue.loads()]
        elif not isinstance(op, Concat | Elementwise | View | Pool | Reduce):
            fixed += met
        if isinstance(op, Pool | Reduce) and op.reduction == "mul":
            fixed += met
        fixed += [x for x in (*met, *node.inputs) if x.is_constant]
        for x in met:
            neighbours[x].append(met[0])
            neighbours[met[0]].append(x)
    while fixed:
        fixed += neighbours.pop(fixed.pop(), [])
    return list(neighbours)


def _shifted(value: Expr) -> Expr:
    """The same step of a grid, in the other type of byte."""
    if value.dtype == "int8":
        return (value.cast("int16") + BIAS).cast("uint8")
    return (value.cast("int16") + -BIAS).cast("int8")


def unshifted(value: Expr) -> Expr | None:
    """The bytes that this pass has moved into the other type, if that is what `value` is."""
    inner = value
    for op in ("cast", "add", "cast"):
        if inner.op != op:
            return None
        inner = inner.args[0]
    return inner if inner.dtype in ("int8", "uint8") and _shifted(inner) is value else None


def _absorbed(expr: Expr) -> Expr | None:
    """A shift cancels against another, or moves into a zero point."""

    def moved(op: str, value: Expr, scale: Expr, zero: Expr) -> Expr | None:
        return call(op, value, scale, _shifted(zero)) if zero.op == "literal" else None

    if expr.op == "dequantize" and (source := unshifted(expr.args[0])):
        return moved("dequantize", source, *expr.args[1:])
    if source := unshifted(expr):
        if source.op in ("max", "min"):
            return call(source.op, *(_shifted(x).rewrite(_absorbed) for x in source.args))
        return moved("quantize", *source.args) if source.op == "quantize" else unshifted(source)
    return None
