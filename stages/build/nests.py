"""A nest as a C function, in loops that a compiler vectorizes."""

import math
from collections.abc import Sequence

import numpy as np

from nnmake.ir.expr import Expr, call, result
from nnmake.ir.index import is_number
from nnmake.ir.primitives import identity
from nnmake.ir.program import Nest, Operand, Reduction
from nnmake.ir.size import Size, largest, typical
from nnmake.kernels.sources import c_type
from nnmake.stages.build.expressions import block, operation, statements
from nnmake.stages.build.text import PASSED_SIZES, number, size_parameters, unused_sizes

# Results that a reduction carries at once: a few registers' worth.
MOST_LANES = 64
# An innermost loop shorter than this is unrolled, and the one around it is vectorized.
FEWEST_LANES = 8
# The terms of a reduction that is unrolled within the loop that is vectorized.
MOST_UNROLLED = 16
SHORT_ROW_BYTES, ROWS_AHEAD = range(128, 513), 4
VECTORIZE = "NN_VECTORIZE_BY"
RESCALING = {"rescale", "add", "sub", "mul", "min", "max", "cast"}


def nest_function(name: str, nest: Nest) -> str:
    pointers = [
        f"{'const ' * (n > 0)}{'NN_STRIDED ' * _is_strided(nest, x)}{c_type(x.dtype)} "
        f"*restrict {_pointer(n)}"
        for n, x in enumerate(nest.operands)
    ]
    counts = [f"ptrdiff_t n{axis}" for axis, extent in enumerate(nest.extents) if extent is None]
    counts += size_parameters(nest)
    extents = [f"n{axis}" if extent is None else extent for axis, extent in enumerate(nest.extents)]
    indices = [f"i{axis}" for axis in range(len(extents))]
    if not nest.reduction and _is_ragged(nest):
        head, *rest = _loops(indices[-1:], extents[-1:], _assign(nest, indices, "y", nest.value))
        body = _loops(indices[:-1], extents[:-1], [f"NN_VECTORIZE_RAGGED {head}", *rest])
    elif not nest.reduction:
        macro = "NN_VECTORIZE_RESCALING" if _only_rescales(nest) else VECTORIZE
        body = _assign(nest, indices, "y", nest.value)
        if ahead := _expected_row(nest, indices):
            row = _loops(indices[-1:], extents[-1:], body, macro)
            body = _loops(indices[:-1], extents[:-1], [ahead, *row])
        else:
            body = _loops(indices, extents, body, macro)
    elif _is_unrolled(nest.reduction):
        unrolled = _reduce_unrolled(nest, nest.reduction, indices)
        body = _loops(indices, extents, unrolled, VECTORIZE)
    elif nest.reduction.partials > 1 or not extents:
        body = _loops(indices, extents, _reduce_along(nest, nest.reduction, indices))
    else:
        body = _loops(
            indices[:-1], extents[:-1], _reduce_across(nest, nest.reduction, indices, extents[-1])
        )
    body = unused_sizes(nest, body) + body
    return "\n".join(block(f"NN_NOINLINE void {name}({', '.join(pointers + counts)})", body))


def _expected_row(nest: Nest, indices: list[str]) -> str:
    """Fetches a later row of the output, if rows are too short and far apart for a CPU to guess."""
    output, length = nest.operands[0], nest.extents[-1] if len(nest.extents) == 2 else None
    if not (isinstance(length, int) and is_number(length) and all(map(is_number, output.strides))):
        return ""
    (pitch, step), item = output.strides, np.dtype(output.dtype).itemsize
    if not (step == 1 and pitch > length and length * item in SHORT_ROW_BYTES):
        return ""
    return f"nn_expect(y, ({indices[0]} + {ROWS_AHEAD}) * {pitch * item}, {length * item});"


def _only_rescales(nest: Nest) -> bool:
    """Whether it is a plain integer epilogue along dense rows, which needs no gather."""
    operations = {part.op for part in nest.value.walk() if part.args}
    if not (nest.extents and "rescale" in operations and operations <= RESCALING):
        return False
    return _is_long(nest.extents[-1]) and all(x.strides[-1] in (0, 1) for x in nest.operands)


def _is_unrolled(reduction: Reduction) -> bool:
    terms = math.prod(reduction.extents)
    return reduction.partials == 1 and is_number(terms) and terms <= MOST_UNROLLED


def _is_long(extent: int | str | None) -> bool:
    return extent is None or isinstance(extent, str) or largest(extent) >= FEWEST_LANES


def _text(extent: int | str) -> str:
    return extent if isinstance(extent, str) else PASSED_SIZES.factor(extent)


def _is_strided(nest: Nest, operand: Operand) -> bool:
    """Whether its 32-bit words might be gathered or scattered, by the innermost long loop or by a
    short one within that."""
    extents, reduction = list(nest.extents), nest.reduction
    if reduction and not _is_unrolled(reduction):
        extents += reduction.extents
    loops = list(zip(extents, operand.strides, strict=False))
    if reduction and reduction.partials == 1 and nest.extents:
        loops.append(loops.pop(len(nest.extents) - 1))
    long = (n for n, (extent, _) in enumerate(loops) if _is_long(extent))
    strides = {stride for _, stride in loops[max(long, default=0) :]}
    return operand.dtype.endswith("32") and not strides <= {0, 1}


def _is_ragged(nest: Nest) -> bool:
    """Whether its rows are short, lie in one piece, and would leave a tail of scalars."""
    length = nest.extents[-1] if nest.extents else None
    if isinstance(length, Size):
        length = typical(length)
    is_uneven = length and FEWEST_LANES < length < 16 * 16 and length % FEWEST_LANES
    return bool(is_uneven) and all(x.strides[-1] in (0, 1) for x in nest.operands)


def _reduce_unrolled(nest: Nest, reduction: Reduction, indices: list[str]) -> list[str]:
    dtype, inner = reduction.term.dtype, [f"k{axis}" for axis in range(len(reduction.extents))]
    body = _combine(nest, reduction, indices + inner, "acc")
    for index, extent in reversed(list(zip(inner, reduction.extents, strict=True))):
        body = block(f"NN_UNROLL for (ptrdiff_t {index} = 0; {index} < {extent}; {index}++)", body)
    start = f"{c_type(dtype)} acc = {number(identity(reduction.op, dtype), dtype)};"
    return [start, *body, *_assign(nest, indices, "y", nest.value, "acc")]


def _reduce_across(
    nest: Nest, reduction: Reduction, indices: list[str], extent: int | str
) -> list[str]:
    """Each lane carries one of a block of neighbouring results."""
    lanes = MOST_LANES
    if isinstance(extent, int):
        divisors = (n for n in range(MOST_LANES, 0, -FEWEST_LANES) if extent % n == 0)
        lanes = extent if extent <= MOST_LANES else next(divisors, MOST_LANES)
    is_even = isinstance(extent, int) and extent % lanes == 0
    count: int | str = lanes if is_even else f"nn_min({lanes}, {_text(extent)} - {indices[-1]})"
    here = [*indices[:-1], f"({indices[-1]} + lane)"]
    inner = [f"k{axis}" for axis in range(len(reduction.extents))]
    combine = _loops(["lane"], [count], _combine(nest, reduction, here + inner), VECTORIZE)
    body = [
        *_start(reduction, lanes),
        *_loops(inner, reduction.extents, combine),
        *_loops(["lane"], [count], _assign(nest, here, "y", nest.value), VECTORIZE),
    ]
    index = indices[-1]
    return block(
        f"for (ptrdiff_t {index} = 0; {index} < {_text(extent)}; {index} += {lanes})", body
    )


def _reduce_along(nest: Nest, reduction: Reduction, indices: list[str]) -> list[str]:
    """The lanes share the terms of one result, and are then combined in halves."""
    lanes, (*outer, length) = reduction.partials, reduction.extents or (1,)
    inner = [f"k{axis}" for axis in range(len(outer))]

    def deal(start: int | str, count: int) -> list[str]:
        term = _combine(nest, reduction, [*indices, *inner, f"({_text(start)} + lane)"])
        return _loops(["lane"], [count], term, VECTORIZE) if count else []

    whole = length // lanes * lanes
    rows = block(f"for (ptrdiff_t k = 0; k < {_text(whole)}; k += {lanes})", deal("k", lanes))
    body = _start(reduction, lanes) + _loops(inner, outer, rows + deal(whole, length - whole))
    while lanes := lanes // 2:
        halves = operation(
            reduction.op, reduction.term.dtype, ["acc[lane]", f"acc[lane + {lanes}]"]
        )
        body += _loops(["lane"], [lanes], [f"acc[lane] = {halves};"])
    return body + _assign(nest, indices, "y", nest.value, "acc[0]")


def _start(reduction: Reduction, lanes: int) -> list[str]:
    dtype = reduction.term.dtype
    start = number(identity(reduction.op, dtype), dtype)
    return [f"{c_type(dtype)} acc[{lanes}];", *_loops(["lane"], [lanes], [f"acc[lane] = {start};"])]


def _combine(
    nest: Nest, reduction: Reduction, indices: Sequence[str], accumulator: str = "acc[lane]"
) -> list[str]:
    value = call(reduction.op, result(reduction.term.dtype), reduction.term)
    return _assign(nest, indices, "acc", value, accumulator)


def _assign(
    nest: Nest, indices: Sequence[str], target: str, value: Expr, accumulator: str = "acc[lane]"
) -> list[str]:
    """Statements that store `value` in `y` or `acc`."""

    def element(operand: int) -> str:
        strides = zip(indices, nest.operands[operand].strides, strict=False)
        terms = [
            index if stride == 1 else f"{index} * {_text(stride)}"
            for index, stride in strides
            if stride
        ]
        return f"{_pointer(operand)}[{' + '.join(terms) or 0}]"

    def leaf(part: Expr) -> str:
        return element(part.value) if part.op == "load" else accumulator

    return statements(element(0) if target == "y" else accumulator, value, leaf)


def _pointer(operand: int) -> str:
    return f"x{operand}" if operand else "y"


def _loops(
    indices: Sequence[str], extents: Sequence[int | str], body: list[str], macro: str = ""
) -> list[str]:
    """`macro` goes before the innermost loop that is long enough to be vectorized."""
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        hint = ""
        if macro and _is_long(extent):
            hint, macro = f"{macro}({_width(extent)}) ", ""
        body = block(
            f"{hint}for (ptrdiff_t {index} = 0; {index} < {_text(extent)}; {index}++)", body
        )
    return body


def _width(extent: int | str) -> int:
    """Wide vectors narrow to bytes in fewer instructions, but must not leave a long scalar tail."""
    if isinstance(extent, str):
        return 16
    return next((n for n in (32, 16) if extent % n == 0 or typical(extent) >= 16 * n), FEWEST_LANES)
