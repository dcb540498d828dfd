"""Walks the graph, and gives each node that has work to do a step."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import groupby

from nnmake.errors import UserError
from nnmake.ir.conditions import conditions_of_nodes
from nnmake.ir.expr import Expr, call
from nnmake.ir.graph import Graph, Node
from nnmake.ir.index import Symbolic, Variable
from nnmake.ir.primitives import Field, View
from nnmake.ir.program import (
    Binding,
    Break,
    Call,
    Guard,
    Loop,
    Nest,
    Program,
    Statement,
    Step,
    Stored,
    calls,
    refs_of,
)
from nnmake.ir.size import Varies, typical
from nnmake.ir.tensor import Tensor
from nnmake.plugins import import_all
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.pieces import Cutter
from nnmake.stages.tile.state import States
from nnmake.stages.tile.storage import access_of, bind, homes, own_buffer
from nnmake.stages.tile.threads import shared
from nnmake.stages.tile.writer import Machine, Writer
from nnmake.stages.tile.zeros import rectified

import_all("nnmake.stages.tile.layers")


@dataclass(frozen=True)
class Apply:
    node: Node
    sink: Sink
    operands: list[Access]

    def __call__(self, writer: Writer) -> None:
        writer.machine.layer(self.node.op)(writer, self.node.op, self.sink, *self.operands)

    @property
    def accesses(self) -> list[Access]:
        return [*self.sink.accesses, *self.operands]


@dataclass(frozen=True)
class Copy:
    pairs: list[tuple[Access, Access]]
    """Each target and its source."""

    def __call__(self, writer: Writer) -> None:
        for target, source in self.pairs:
            writer.copy(target, source)

    @property
    def accesses(self) -> list[Access]:
        return [x for target, source in self.pairs if target != source for x in (target, source)]


@dataclass(frozen=True, eq=False)
class Task:
    """A step whose tensors have their places, and which can be written for any machine."""

    name: str
    kind: str
    macs: int
    write: Apply | Copy
    results: tuple[Stored, ...] = ()
    conditions: tuple[Expr, ...] = ()
    """It runs only if all of these booleans are true."""

    @property
    def accesses(self) -> list[Access]:
        return [*self.write.accesses, *(x for test in self.conditions for x in test.loads())]

    def step(self, writer: Writer) -> Step:
        try:
            self.write(writer)
        except Varies as error:
            cause = f"The {self.kind} '{self.name}' cannot take a size that varies. {error.cause}"
            raise UserError(cause, error.remedy) from None
        return Step(self.name, self.kind, self.macs, tuple(writer.body), self.results)


class Draft:
    """A graph's tasks in its own order."""

    def __init__(self, graph: Graph, machine: Machine, caller_io: bool = False) -> None:
        self.machine, self._is_float = machine, not graph.is_quantized
        states = States(graph)
        graph, self.states = states.graph, list(states.bindings.values())
        self._dims = graph.dims
        self.inputs = [bind(x.name, x, caller_io) for x in states.arguments]
        self.outputs = [bind(name, x, caller_io) for name, x in states.results]
        self._places = homes(graph, self.inputs, self.outputs, states.homes)
        self._conditions = conditions_of_nodes(graph)
        self._rectified = rectified(graph)
        self.tasks = [*map(self._node, graph.nodes), *map(self._output, self.outputs)]
        commits = states.commits(self._places, [task.accesses for task in self.tasks])
        # Those that store one value, as the lengths of all caches do, are one step.
        groups = [list(same) for _, same in groupby(commits, lambda x: (x.after, x.source))]
        for group in reversed(groups):
            copies = Copy([(x.target, x.source) for x in group])
            self.tasks.insert(group[0].after + 1, Task(group[0].name, "copy", 0, copies))

    @cached_property
    def steps(self) -> dict[Task, Step]:
        """The tasks that have work to do, each at its fastest."""
        steps = {task: self.write(task, self.machine) for task in self.tasks}
        return {task: step for task, step in steps.items() if step.body}

    @property
    def program(self) -> Program:
        steps = tuple(self.steps.values())
        inputs, outputs = tuple(self.inputs), tuple(self.outputs)
        return Program(
            self.machine.kernels.name,
            inputs,
            steps,
            outputs,
            is_float=self._is_float,
            states=tuple(self.states),
            dims=self._dims,
        )

    def on(self, machine: Machine) -> "Draft":
        """The same tasks, written for another machine."""
        other = copy(self)
        other.machine, other.steps = machine, {t: self.write(t, machine) for t in self.steps}
        return other

    def write(self, task: Task, machine: Machine, in_pieces: bool = False) -> Step:
        """`in_pieces` gives a loop to a task that has none."""
        step = self._shared(task, machine, in_pieces)
        size = task.write.node.output.size if isinstance(task.write, Apply) else 1
        body = Guard.around(step.body, size)
        if body and task.conditions:
            writer = Writer(task.name, machine)
            is_needed = writer.scratch("is_needed", "bool", ())
            writer.compute(is_needed, reduce(partial(call, "and"), task.conditions))
            once = Loop(Variable("once", 1), (Break.unless(is_needed.ref()), *body))
            body = (*writer.body, once)
        return replace(step, body=body)

    def _shared(self, task: Task, machine: Machine, in_pieces: bool) -> Step:
        """A layer in bands is for a chain, which threads share as a whole."""
        alone, threads = replace(machine, threads=1), 1 if machine.bands > 1 else machine.threads
        step = task.step(Writer(task.name, alone))
        if not step.body or (threads == 1 and not in_pieces):
            return step
        if all(map(_is_lone_nest, step.body)):
            outputs = [binding.buffer for binding in self.outputs]
            in_parts = max(machine.threads, machine.bands) > 1 and self._may_regroup(step)
            cut = task.step(Cutter(task.name, alone, threads, outputs, in_parts))
            return shared([step, cut], machine) if threads > 1 else cut
        if threads == 1:
            return step
        by_rows, by_channels = Writer(task.name, alone, threads), Writer(task.name, machine)
        return shared([step, task.step(by_rows), task.step(by_channels)], machine)

    def _may_regroup(self, step: Step) -> bool:
        """A quantized model's bits must not depend on the threads, as a sum of floats would."""
        nests = (call.kernel for call, _ in calls(step.body) if isinstance(call.kernel, Nest))
        found = (nest.reduction for nest in nests if nest.reduction)
        terms = (x.term for x in found if x.op not in ("min", "max"))
        return self._is_float or not any(term.dtype.startswith("float") for term in terms)

    def _node(self, node: Node) -> Task:
        places = self._places
        write: Apply | Copy
        if isinstance(node.op, View):
            write = self._view(node, node.op)
        elif isinstance(node.op, Field):
            field = places[node.inputs[0]].field(node.op.offset, node.op.type, node.op.extents)
            write = Copy([(places.setdefault(node.output, field), field)])
        else:
            output = places.setdefault(node.output, own_buffer(node.output))
            loads = {x: places[x].broadcast(output.shape) for x in node.epilogue.loads()}
            sink = Sink(output, node.epilogue.reload(loads.__getitem__))
            operands = [replace(places[x], is_rectified=x in self._rectified) for x in node.inputs]
            write = Apply(node, sink, operands)
        conditions = tuple(
            condition.reload(lambda x: places[x].with_axes())
            for condition in self._conditions[node]
        )
        macs, results = typical(node.macs), self._stored(node.output)
        return Task(node.name, node.op.kind, macs, write, results, conditions)

    def _output(self, binding: Binding) -> Task:
        copies = [(access_of(binding), self._places[binding.tensor])]
        return Task(binding.name, "copy", 0, Copy(copies))

    def _view(self, node: Node, op: View) -> Copy:
        places, copies = self._places, []
        source = places[node.inputs[0]]
        if not (layout := source.layout.then(op.layout)):
            if op.layout.is_dense and op.layout.size == source.layout.size:
                target = places.get(node.output)
                if target and (direct := target.layout.reshape(source.layout.shape)):
                    return Copy([(target.laid_out(direct), source)])
            dense = places[node.inputs[0]] = own_buffer(node.inputs[0])
            copies.append((dense, source))
            source, layout = dense, op.layout
        viewed = source.laid_out(layout)
        return Copy([*copies, (places.setdefault(node.output, viewed), viewed)])

    def _stored(self, tensor: Tensor) -> tuple[Stored, ...]:
        place = self._places[tensor]
        assert not isinstance(place.offset, Symbolic)
        return (Stored(tensor, place.buffer, replace(place.layout, offset=place.offset)),)


def _is_lone_nest(statement: Statement) -> bool:
    is_nest = isinstance(statement, Call) and isinstance(statement.kernel, Nest)
    return is_nest and not any(ref.buffer.scratch for ref in refs_of((statement,)))
