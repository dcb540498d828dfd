"""Both IRs as text, for people to read."""

from collections.abc import Iterator
from dataclasses import fields

from nnmake.ir import index
from nnmake.ir.compressed import compressed
from nnmake.ir.expr import Expr
from nnmake.ir.graph import Graph
from nnmake.ir.names import Names, quoted
from nnmake.ir.program import (
    Argument,
    Break,
    Buffer,
    ChainedLoop,
    Guard,
    Loop,
    Measurement,
    Nest,
    Parallel,
    Parameters,
    Program,
    Ref,
    Share,
    Statement,
)
from nnmake.ir.record import Record
from nnmake.ir.size import Dim, Size
from nnmake.ir.tensor import Tensor


def type_text(tensor: Tensor) -> str:
    text = f"{tensor.dtype}{list(tensor.shape)}"
    if values := compressed(tensor):
        matrix = values.matrix
        text += (
            f" {{stored as {matrix.type}{f' in blocks of {matrix.block}' * bool(matrix.scales)}}}"
        )
    if not (grid := tensor.quantization):
        return text
    if grid.axis is not None:
        return f"{text} {{{grid.dtype} scales along axis {grid.axis}}}"
    return f"{text} {{scale {grid.scales[0]:.6g}, zero {grid.zero_points[0]}}}"


def graph_text(graph: Graph) -> str:
    names = Names()

    def name(tensor: Tensor) -> str:
        return "%" + quoted(names.of(tensor, tensor.name))

    lines = [f"dim {dim.name}: {dim}" for dim in graph.given_dims]
    lines += [f"input {name(x)}: {type_text(x)}" for x in graph.inputs]
    for node in graph.nodes:
        name(node.output)  # Computed tensors choose their names before the constants do.
    lines += [f"constant {name(x)}: {type_text(x)}" for x in graph.constants]
    for node in graph.nodes:
        steps = []
        if not node.is_elementwise:
            steps.append(f"{node.op.kind}({', '.join([*map(name, node.inputs), *_set(node.op)])})")
        if node.epilogue is not node.result:
            steps.append(node.epilogue.text(name))
        lines.append(f"\n{name(node.output)}: {type_text(node.output)}  # {quoted(node.name)}")
        lines += [f"    {word} {step}" for word, step in zip(("=", "then"), steps, strict=False)]
    lines.append("")
    for label, tensor in zip(graph.output_names, graph.outputs, strict=True):
        lines.append(f"output {quoted(label)} = {name(tensor)}")
    return "\n".join(lines) + "\n"


def program_text(program: Program) -> str:
    names = Names()
    nests: dict[Nest, str] = {}

    def name(buffer: Buffer) -> str:
        return "@" + quoted(names.of(buffer, buffer.name))

    def argument(value: Argument) -> str:
        if isinstance(value, Ref):
            offset = f" + {index.text(value.offset)}" if value.offset else ""
            return f"{'out ' * value.writes}{name(value.buffer)}{offset}"
        if isinstance(value, Parameters):
            return "{" + ", ".join(f"{key}={field}" for key, field in value.fields) + "}"
        return index.text(value)

    def block(body: tuple[Statement, ...], indent: str) -> Iterator[str]:
        for statement in body:
            if isinstance(statement, Loop):
                yield f"{indent}{_loop_text(statement)}:"
                yield from block(statement.body, indent + "  ")
                continue
            kernel = statement.kernel
            if isinstance(kernel, Nest):
                callee = nests.setdefault(kernel, f"nest_{len(nests)}")
            else:
                callee = kernel.name
            if isinstance(statement, Break):
                callee = f"break unless {callee}"
            if isinstance(statement, Measurement):
                callee = f"{statement.dim} = {callee}"
            yield f"{indent}{callee}({', '.join(map(argument, statement.arguments))})"

    lines = [f"kernels {program.kernels}", *(f"dim {dim.name}: {dim}" for dim in program.dims)]
    lines += [f"input {quoted(b.name)} = {name(b.buffer)}" for b in program.inputs]
    lines += [f"output {quoted(b.name)} = {name(b.buffer)}" for b in program.outputs]
    for buffer in program.lifetimes:
        size = f"{buffer.pitch}{' for each thread' * (buffer.copies > 1)}"
        lines.append(f"{'constant' if buffer.contents else 'buffer'} {name(buffer)}: {size}")
    lines += [f"overlay {name(o.buffer)} = {name(o.base)} + {o.distance}" for o in program.overlays]
    for number, step in enumerate(program.steps):
        lines += [f"\nstep {number} {quoted(step.name)}: {step.kind}", *block(step.body, "  ")]
    lines += [f"\n{label}: {_nest_text(nest)}" for nest, label in nests.items()]
    return "\n".join(lines) + "\n"


def _loop_text(loop: Loop) -> str:
    i = loop.variable
    values = f"{i.name} in range(0, {i.stop}{f', {i.step}' * (i.step != 1)})"
    if isinstance(loop, Guard):
        return f"if {loop.size} > 0"
    if isinstance(loop, ChainedLoop):
        stretches = ", ".join(f"{start}:{stop}" for start, stop in loop.stretches)
        text = f"from tick {loop.first}, every {loop.period}, the next {values}"
        return f"{text}, by stretch [{stretches}]" if stretches else text
    words = {Parallel: "in parallel, for", Share: "for the thread's share of"}
    return f"{words.get(type(loop), 'for')} {values}"


def _nest_text(nest: Nest) -> str:
    operand = "x{}".format
    lines = [f"over [{', '.join(str(extent or '?') for extent in nest.extents)}]"]
    lines += [f"x{n}: {x.dtype}, strides {list(x.strides)}" for n, x in enumerate(nest.operands)]
    if inner := nest.reduction:
        lines.append(f"_ = {inner.op} over {list(inner.extents)} of {inner.term.text(operand)}")
    return "\n  ".join([*lines, f"x0 = {nest.value.text(operand)}"])


def _set(record: Record) -> Iterator[str]:
    """The fields that differ from their defaults, those of nested records included."""
    for field in fields(record):
        if not field.repr:
            continue
        value = getattr(record, field.name)
        if isinstance(value, Expr):
            yield f"{field.name}={value.text('x{}'.format)}"
        elif isinstance(value, Dim):
            yield f"{value.name}={value}"
        elif isinstance(value, Record) and not isinstance(value, Size):
            yield from _set(value)
        elif value != field.default:
            yield f"{field.name}={list(value) if isinstance(value, tuple) else value}"
