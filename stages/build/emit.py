"""The program as C: a function for each step, and the entry point that calls them."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from nnmake.ir import index
from nnmake.ir.expr import Expr
from nnmake.ir.plan import Plan
from nnmake.ir.program import (
    Argument,
    Break,
    Buffer,
    Call,
    ChainedLoop,
    Guard,
    Loop,
    Measurement,
    Nest,
    Parallel,
    Parameters,
    Program,
    Ref,
    SeededCall,
    Share,
    Statement,
    Step,
    Thread,
    calls,
    refs_of,
)
from nnmake.ir.sizes import dims_of, varies
from nnmake.stages.build.identifiers import Identifiers
from nnmake.stages.build.nests import nest_function
from nnmake.stages.build.specialized import KernelCopy, Specializer
from nnmake.stages.build.text import C_SIZES, remark, string, struct


@dataclass(frozen=True)
class StepCode:
    step: Step
    function: str
    copies: list[KernelCopy]
    definitions: list[str]
    """The copies of kernels, nests and parameters that this step is the first to use."""
    body: list[str]


class Emitter:
    """A step's code takes `pools`, a struct with a byte pointer for each pool and each of the
    caller's buffers."""

    def __init__(self, program: Program, plan: Plan, specialized: Specializer) -> None:
        self._specialized = specialized
        self._places = {
            buffer: (f"pools->{pool}", at) for buffer, (pool, at) in plan.places.items()
        }
        for part in program.parts.values():
            for side, bindings in (("inputs", part.inputs), ("outputs", part.outputs)):
                for n, binding in enumerate(bindings):
                    self._places.setdefault(binding.buffer, (f"pools->{side}[{n}]", 0))
        self._threads, self._identifiers = program.threads, Identifiers()
        self._defined: set[str] = set()
        self._code: StepCode
        self._locals: dict[str, Parameters] = {}
        """The parameters of the latest call that vary, and so are declared just before it."""
        self._balanced: Loop | None = None

    def step(self, step: Step) -> StepCode:
        name = self._identifiers.of(step, step.name, "step", step.kind)
        self._code = StepCode(step, name, [], [], [])
        self._code.body.extend(self._function(step.body))
        return self._code

    def _function(self, body: tuple[Statement, ...]) -> list[str]:
        buffers: dict[Buffer, str] = {}
        statements = list(self._statements(body, buffers))
        written = {ref.buffer for ref in refs_of(body) if ref.writes}
        pointers = []
        for buffer, name in buffers.items():
            pool, offset = self._places[buffer]
            pointer = f"{'const ' * (buffer not in written)}void *const {name}"
            own = f" + thread * {buffer.pitch}" * (buffer.copies > 1)
            pointers.append(f"{pointer} = {pool} + {offset}{own}; {remark(buffer.name)}")
        return pointers + statements

    def _task(self, loop: Parallel) -> str:
        """Defines the function that each thread runs, and gives its name."""
        step, thread = self._code.step, loop.variable.name
        name = self._identifiers.of(object(), step.name, "task", step.kind)
        self._balanced = _sole_share(loop.body)
        lines = ["const nn_pools *const pools = argument;", *self._function(loop.body)]
        head = f"NN_NOINLINE void {name}(void *argument, int share) {{"
        lines.insert(1, f"const ptrdiff_t {thread} = share;")
        self._code.definitions.append("\n  ".join([head, *lines]) + "\n}")
        return name

    def _statements(self, body: tuple[Statement, ...], buffers: dict[Buffer, str]) -> Iterator[str]:
        declared: set[str] = set()
        for number, statement in enumerate(body):
            if isinstance(statement, Parallel):
                yield f"nn_parallel(pools->_team, {self._task(statement)}, (void *)pools);"
            elif isinstance(statement, Loop):
                if isinstance(statement, ChainedLoop):
                    yield from _chained_head(statement, number)
                else:
                    head = _balanced_head if statement is self._balanced else _head
                    yield from head(statement, self._threads)
                yield from (f"  {line}" for line in self._statements(statement.body, buffers))
                yield "}"
            else:
                text, fault = self._call(statement, buffers), statement.fault
                for name in [name for name in self._locals if name not in declared]:
                    declared.add(name)
                    yield from struct(name, self._locals[name]).splitlines()
                self._locals.clear()
                if isinstance(statement, Break):
                    yield f"if (!{text}) break;"
                else:
                    yield f"if ({text}) return 1; /* {string(fault)} */" if fault else f"{text};"

    def _call(self, call: Call, buffers: dict[Buffer, str]) -> str:
        """What a call needs is named after the buffer that it writes."""
        call = self._in_place(call)
        label = next((ref.buffer.name for ref in call.refs if ref.writes), self._code.step.name)
        kernel, definitions = call.kernel, self._code.definitions
        if isinstance(kernel, Nest):
            name = self._define(
                kernel, label, "loop", lambda n: definitions.append(nest_function(n, kernel))
            )
        elif kernel.is_specialized:
            whole, copies, maker = call, self._code.copies, self._specialized
            name = self._define(
                maker.key(whole), label, "kernel", lambda n: copies.append(maker.define(n, whole))
            )
            call = maker.remainder(whole)
        else:
            name = kernel.name
        roles = () if isinstance(call.kernel, Nest) else call.kernel.parameters
        texts = [self._argument(*x, label, buffers) for x in zip_longest(call.arguments, roles)]
        if isinstance(kernel, Nest):
            texts += map(C_SIZES.name, dims_of(kernel))
        if isinstance(call, SeededCall):
            texts.append("pools->_seed")
        if isinstance(call, Measurement):
            texts.append(f"&pools->_sizes->{call.dim}")
        return f"{name}({', '.join(texts)})"

    def _in_place(self, call: Call) -> Call:
        """A nest's pointers are `restrict`, so what it overwrites it reads through its output's."""
        if not isinstance(nest := call.kernel, Nest):
            return call
        places = [self._places[ref.buffer] for ref in call.refs]
        kept = [n for n, at in enumerate(places) if not (at == places[0] and call.is_twin(n))]
        if len(kept) == len(places):
            return call

        def renumbered(expr: Expr) -> Expr:
            return expr.reload(lambda n: kept.index(n) if n in kept else 0)

        inner = nest.reduction and replace(nest.reduction, term=renumbered(nest.reduction.term))
        operands = tuple(nest.operands[n] for n in kept)
        nest = replace(nest, operands=operands, value=renumbered(nest.value), reduction=inner)
        return Call(nest, (*(call.arguments[n] for n in kept), *call.arguments[len(places) :]))

    def _argument(
        self, argument: Argument, role: str | None, label: str, buffers: dict[Buffer, str]
    ) -> str:
        if isinstance(argument, Parameters):
            label, definitions = f"{label}.{role or ''}", self._code.definitions
            if varies(argument):
                name = self._identifiers.of(argument, label, "params", self._code.step.kind)
                self._locals[name] = argument
                return f"&{name}"
            return "&" + self._define(
                argument, label, "params", lambda n: definitions.append(struct(n, argument))
            )
        if isinstance(argument, int) and role:
            return f"/* {role} */ {argument}"
        if not isinstance(argument, Ref):
            return index.text(argument, C_SIZES)
        buffer = argument.buffer
        name = buffers[buffer] = self._identifiers.of(buffer, buffer.name, "buf", "tensor")
        if argument.offset == 0:
            return name
        macro = "WRITE_AT" if argument.writes else "READ_AT"
        return f"{macro}({name}, {index.text(argument.offset, C_SIZES)})"

    def _define(self, thing: Hashable, label: str, role: str, write: Callable[[str], None]) -> str:
        """Its name. `write` is given that name on the first use."""
        name = self._identifiers.of(thing, label, role, self._code.step.kind)
        if name not in self._defined:
            self._defined.add(name)
            write(name)
        return name


def _sole_share(body: tuple[Statement, ...]) -> Loop | None:
    """A team hands out the iterations of one loop in each round. Others are divided evenly."""
    loops = [statement for statement in body if isinstance(statement, Loop)]
    return loops[0] if len(loops) == 1 and isinstance(loops[0], Share) else None


def _balanced_head(loop: Loop, threads: int) -> Iterator[str]:
    i = loop.variable
    taken = f"nn_take(pools->_team, thread, {C_SIZES(i.count)}, {threads})"
    yield f"for (ptrdiff_t {i.name}; ({i.name} = {taken} * {i.step}) >= 0;) {{"


def _head(loop: Loop, threads: int) -> Iterator[str]:
    i = loop.variable
    if isinstance(loop, Guard):
        yield f"if ({C_SIZES(loop.size)} > 0) {{"
        return
    edges: tuple[index.Index, ...] = 0, i.stop
    if isinstance(loop, Share):
        thread = Thread("thread", threads)
        edges = tuple(((thread + n) * i.count + threads - 1) // threads * i.step for n in (0, 1))
    start, stop = (index.text(edge, C_SIZES) for edge in edges)
    yield f"for (ptrdiff_t {i.name} = {start}; {i.name} < {stop}; {i.name} += {i.step}) {{"


def _chained_head(loop: ChainedLoop, number: int) -> Iterator[str]:
    i = loop.variable
    last = loop.first + (len(i.values) - 1) * loop.period
    is_due = f"tick >= {loop.first} && tick <= {last}"
    if loop.stretches:
        ticks = ([loop.first + n * loop.period for n in pair] for pair in loop.stretches)
        table, pairs = f"ticks_{number}", ", ".join(f"{{{start}, {end}}}" for start, end in ticks)
        yield f"static const int32_t {table}[][2] = {{{pairs}}};"
        is_due = f"tick >= {table}[stretch][0] && tick < {table}[stretch][1]"
    on_beat = f" && tick % {loop.period} == {loop.first % loop.period}" * (loop.period > 1)
    yield f"if ({is_due}{on_beat}) {{"
    if any(i in index.variables(x) for call, _ in calls(loop.body) for x in _indices(call)):
        value = (index.Variable("tick", last + 1) - loop.first) // loop.period * i.step
        yield f"  const ptrdiff_t {i.name} = {index.text(value)};"


def _indices(call: Call) -> Iterator[index.Index]:
    for argument in call.arguments:
        if not isinstance(argument, Parameters):
            yield argument.offset if isinstance(argument, Ref) else argument
