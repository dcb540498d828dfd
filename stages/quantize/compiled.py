"""Runs the expressions on which calibration spends its time as loops of C.

numpy makes a pass over memory for each operation. Only those operations are compiled that give
numpy's bits, so no result depends on when a loop was compiled, or whether. The exception is the
sign of the larger or smaller of two zeros, which numpy too leaves to the CPU.
"""

import ctypes
import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nnmake.errors import UserError
from nnmake.ir.expr import Expr
from nnmake.ir.layout import Array, Shape
from nnmake.ir.scalar import OPERATIONS
from nnmake.kernels.sets import kernels_for
from nnmake.kernels.sources import c_suffix, c_type, write_kernels
from nnmake.targets.description import with_bundled_compiler
from nnmake.targets.host import host_processor
from nnmake.targets.toolchain import Toolchain

_EXACT = {"add", "sub", "mul", "div", "abs", "max", "min", "less", "equal", "where"}
_EXACT |= {"quantize", "dequantize"}
# numpy takes about as long for so many operations on elements as the compiler does for a loop.
_WORTH_COMPILING = 1 << 26


class CompiledLoops:
    """A way for `expr.EXPRESSIONS`. Numbers are operands too, so that layers share a loop."""

    def __init__(self, worth_compiling: int = _WORTH_COMPILING) -> None:
        self._worth_compiling, self._work = worth_compiling, Counter[str]()
        self._known = WeakKeyDictionary[Expr, dict[tuple[Shape, ...], tuple[Shape, int, str]]]()
        """What `_loop_for` gave, by the shapes of the leaves."""

    def __call__(self, expr: Expr, leaves: Mapping[int, Array]) -> Array | None:
        shapes, known = tuple(x.shape for x in leaves.values()), self._known.setdefault(expr, {})
        if shapes not in known:
            known[shapes] = _loop_for(expr.walk(), {n: x.shape for n, x in leaves.items()})
        shape, operations, source = known[shapes]
        self._work[source] += math.prod(shape) * operations
        if self._work[source] <= self._worth_compiling or not (loop := host_function(source)):
            return None
        output = np.empty(shape, expr.dtype)
        arrays = [
            output,
            *(x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in leaves.values()),
        ]
        pointers = (ctypes.c_void_p(x.ctypes.data) for x in arrays)
        loop(*pointers, *map(ctypes.c_ssize_t, (math.prod(shape[:-1]), shape[-1])))
        return output


def _loop_for(parts: list[Expr], leaves: Mapping[int, Shape]) -> tuple[Shape, int, str]:
    """The shape of the result, the count of operations, and the C unless numpy must do it."""
    if not all(map(_is_exact, parts)):
        return (), 0, ""
    shape = np.broadcast_shapes(*leaves.values())
    elements = {n: _element(own, shape) for n, own in leaves.items()}
    if not all(elements.values()):
        return (), 0, ""
    return shape, len(parts) - len(leaves), _source(parts, elements)


def _is_exact(part: Expr) -> bool:
    if part.op == "cast":
        return not part.args[0].dtype.startswith("float") and part.dtype not in ("bool", "float16")
    return part.dtype != "float16" and part.op in (*_EXACT, "load", "result", "literal")


def _element(shape: Shape, whole: Shape) -> str:
    """The index of an operand within rows of channels, or nothing if it repeats in another way."""
    shape = (1,) * (len(whole) - len(shape)) + shape
    if math.prod(shape) == 1:
        return "0"
    if math.prod(shape[:-1]) == 1:
        return "c"
    return {whole: "r * channels + c", (*whole[:-1], 1): "r"}.get(shape, "")


def _source(parts: list[Expr], elements: Mapping[int, str]) -> str:
    number, lines = {part: n for n, part in enumerate(parts)}, []
    for n, part in enumerate(parts):
        args = ", ".join(f"t{number[arg]}" for arg in part.args)
        if n in elements:
            value = f"x{n}[{elements[n]}]"
        elif part.op == "cast":
            value = args
        else:
            typed_by = part.args[OPERATIONS[part.op].typed_by]
            value = f"nn_{part.op}_{c_suffix(typed_by.dtype)}({args})"
        lines.append(f"const {c_type(part.dtype)} t{n} = {value};")
    operands = "".join(f"const {c_type(parts[n].dtype)} *restrict x{n}, " for n in elements)
    return f"""\
#include "nn_scalar.h"
void function({c_type(parts[-1].dtype)} *restrict y, {operands}
              ptrdiff_t rows, ptrdiff_t channels) {{
  for (ptrdiff_t r = 0; r < rows; r++)
    for (ptrdiff_t c = 0; c < channels; c++) {{
      {" ".join(lines)}
      y[r * channels + c] = t{len(parts) - 1};
    }}
}}
"""


@cache
def _toolchain() -> Toolchain:
    return Toolchain.for_target(with_bundled_compiler(host_processor()))


@cache
def host_function(source: str, *traits: str) -> Any:
    """The source's `function`, which may include kernels that need these traits.

    None where this machine lacks them or cannot compile for itself. numpy then goes on.
    """
    try:
        host = host_processor()
        if not (kernels := kernels_for({**host, "kernels": "auto"})).has(*traits):
            return None
        with TemporaryDirectory() as folder:
            write_kernels(kernels, host["features"], Path(folder))
            (file := Path(folder, "function.c")).write_text(source)
            return _toolchain().load(_toolchain().cached_objects([file])).function
    except (UserError, OSError):
        return None
