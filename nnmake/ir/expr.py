"""Elementwise expressions: what a node does to each element after its primitive."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, cast
from weakref import WeakValueDictionary

import numpy as np

from nnmake.ir.layout import Array
from nnmake.ir.record import Record
from nnmake.ir.scalar import OPERATIONS
from nnmake.ir.shortcuts import Shortcut

# So many elements go through all operations of an expression while they are in the cache.
_BLOCK = 1 << 15


@dataclass(frozen=True, eq=False)
class Expr(Record):
    """An operation of `scalar.OPERATIONS`, a `cast`, or a leaf.

    A `literal` holds a number, and a `table` many. A `load` holds what it reads: a tensor in the
    graph, and the number of an operand in the program. `result` is the value that the node's
    primitive computed. Equal expressions are one object, so common parts are computed once.
    """

    op: str
    dtype: str
    args: tuple["Expr", ...] = ()
    value: Any = None

    _existing: ClassVar[WeakValueDictionary[object, Any]] = WeakValueDictionary()

    def __new__(cls, op: str, dtype: str, args: tuple["Expr", ...] = (), value: Any = None) -> Self:
        # repr tells -0.0 from 0.0, and finds a NaN equal to itself.
        key = (op, dtype, args, repr(value) if op == "literal" else value)
        existing: Self = cls._existing.setdefault(key, super().__new__(cls))
        return existing

    def __add__(self, other: "Expr | float") -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return call("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return call("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return call("div", self, other)

    def cast(self, dtype: str) -> "Expr":
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def walk(self) -> list["Expr"]:
        """Every part once, arguments before their users."""
        seen: dict[Expr, None] = {}

        def visit(expr: Expr) -> None:
            if expr not in seen:
                for arg in expr.args:
                    visit(arg)
                seen[expr] = None

        visit(self)
        return list(seen)

    def loads(self) -> Iterator[Any]:
        return (part.value for part in self.walk() if part.op == "load")

    def rewrite(self, rule: Callable[["Expr"], "Expr | None"]) -> "Expr":
        """Applies `rule` to every part, from the leaves up. None keeps a part."""
        new: dict[Expr, Expr] = {}
        for part in self.walk():
            args = tuple(new[arg] for arg in part.args)
            rebuilt = part if args == part.args else _simplest(Expr(part.op, part.dtype, args))
            new[part] = rule(rebuilt) or rebuilt
        return new[self]

    def substitute(self, parts: Mapping["Expr", "Expr"]) -> "Expr":
        """Replaces the parts that are keys, all at once."""
        new = dict(parts)
        for part in self.walk():
            if part not in new:
                args = tuple(new[arg] for arg in part.args)
                new[part] = _simplest(Expr(part.op, part.dtype, args)) if args else part
        return new[self]

    def reload(self, source: Callable[[Any], Any]) -> "Expr":
        """The same expression, reading `source(x)` wherever it reads `x`."""
        loads = (part for part in self.walk() if part.op == "load")
        return self.substitute({p: Expr("load", p.dtype, value=source(p.value)) for p in loads})

    @cached_property
    def _plan(self) -> "_Plan":
        return _Plan(self.walk())

    def evaluate(self, read: Callable[[Any], Array], result: Array | None = None) -> Array:
        with np.errstate(all="ignore"):
            return self._plan.evaluate(self, read, result)

    def text(self, name: Callable[[Any], str]) -> str:
        """A part that has several users is written once, as `$n = ...;`, and then named."""
        parts = self.walk()
        used = [arg for part in parts for arg in part.args]
        texts: dict[Expr, str] = {}
        shared: list[str] = []
        for part in parts:
            if part.op == "load":
                texts[part] = name(part.value)
            elif part.op == "literal":
                texts[part] = str(np.dtype(part.dtype).type(part.value))
            elif part.op == "table":
                texts[part] = f"table[{len(part.value)}]"
            elif part.op == "result":
                texts[part] = "_"
            else:
                function = part.dtype if part.op == "cast" else part.op
                texts[part] = f"{function}({', '.join(texts[arg] for arg in part.args)})"
                if used.count(part) > 1:
                    shared.append(f"${len(shared)} = {texts[part]}; ")
                    texts[part] = f"${len(shared) - 1}"
        return "".join(shared) + texts[self]


EXPRESSIONS = Shortcut[[Expr, Mapping[int, Array]]]()
"""To the value of a large expression, from its leaves by their place in `walk`."""


class _Plan:
    """An expression's parts as numbered steps, since calibration evaluates each many times."""

    def __init__(self, parts: list[Expr]) -> None:
        number = {part: n for n, part in enumerate(parts)}
        last_user = {arg: part for part in parts for arg in part.args}
        self.constants: list[Any] = [
            np.asarray(x.value).astype(x.dtype) if x.op in ("literal", "table") else None
            for x in parts
        ]
        self.leaves = [
            (number[x], x.op == "load", x.value, np.dtype(x.dtype))
            for x in parts
            if x.op in ("load", "result")
        ]
        self.steps = [
            (
                number[x],
                np.asarray if x.op == "cast" else OPERATIONS[x.op].evaluate,
                [number[arg] for arg in x.args],
                np.dtype(x.dtype),
                [number[arg] for arg in x.args if last_user[arg] is x],
            )
            for x in parts
            if x.args
        ]

    def evaluate(self, expr: Expr, read: Callable[[Any], Array], result: Array | None) -> Array:
        values, most = self.constants.copy(), 0
        for n, is_load, source, dtype in self.leaves:
            values[n] = np.asarray(read(source) if is_load else result, dtype)
            most = max(most, values[n].size)
        if most >= _BLOCK // 2 and self.steps:
            given = {n: x for n, x in enumerate(values) if x is not None}
            if (output := EXPRESSIONS(expr, given)) is not None:
                return output
        if most < 2 * _BLOCK or len(self.steps) < 2:
            return self._run(values)
        leaves = {n: values[n] for n, *_ in self.leaves}
        shape = np.broadcast_shapes(*(x.shape for x in leaves.values()))
        axis = next(axis for axis, n in enumerate(shape) if n > 1) - len(shape)
        rows = max(_BLOCK * shape[axis] // max(math.prod(shape), 1), 1)
        output = np.empty(shape, self.steps[-1][3])
        for start in range(0, shape[axis], rows):
            block: Any = (..., slice(start, start + rows), *[slice(None)] * (-1 - axis))
            for n, x in leaves.items():
                values[n] = x[block] if x.ndim >= -axis and x.shape[axis] > 1 else x
            output[block] = self._run(values.copy())
        return output

    def _run(self, values: list[Any]) -> Array:
        for n, function, args, dtype, finished in self.steps:
            values[n] = np.asarray(function(*[values[arg] for arg in args]), dtype)
            for arg in finished:
                values[arg] = None
        return cast(Array, values[-1])


def literal(value: Any, dtype: str) -> Expr:
    return Expr("literal", dtype, value=np.asarray(value).astype(dtype).item())


def load(source: Any) -> Expr:
    return Expr("load", source.dtype, value=source)


def result(dtype: str) -> Expr:
    return Expr("result", dtype)


def call(op: str, *args: Expr | float) -> Expr:
    """A bare number takes the type of the last expression among the arguments."""
    dtype = [arg.dtype for arg in args if isinstance(arg, Expr)][-1]
    typed = tuple(arg if isinstance(arg, Expr) else literal(arg, dtype) for arg in args)
    operation = OPERATIONS[op]
    return _simplest(Expr(op, operation.result or typed[operation.typed_by].dtype, typed))


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}


def _simplest(expr: Expr) -> Expr:
    first, last = expr.args[0], expr.args[-1]
    if all(arg.op == "literal" for arg in expr.args):
        return literal(expr.evaluate(np.asarray), expr.dtype)
    if last.op == "literal" and last.value == _NEUTRAL.get(expr.op):
        return first
    if (expr.op, first.op) == ("quantize", "dequantize") and expr.args[1:] == first.args[1:]:
        return first.args[0]
    return expr
