"""The program: buffers, and steps made of loops and kernel calls.

Loops stay rolled, so a program's size follows the layers and not the tiles.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from nnmake.interface import RUN, Port
from nnmake.ir import index
from nnmake.ir.expr import Expr
from nnmake.ir.index import Index, Variable
from nnmake.ir.layout import Array, Layout, Shape
from nnmake.ir.record import Record
from nnmake.ir.size import Dim, Size, least, typical
from nnmake.ir.sizes import at, dims_of
from nnmake.ir.tensor import Tensor

FAR = 1 << 60


@dataclass(frozen=True)
class Thread(Variable):
    """Counts threads, which divide the iterations of the loops within and add none."""


@dataclass(frozen=True)
class Stretch(Variable):
    """Counts the parts of a chain that threads can run apart, which also add few iterations."""


@dataclass(frozen=True)
class Contents(Record):
    """What a constant buffer holds. Only `build` asks for the bytes."""

    def array(self) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Verbatim(Contents):
    tensor: Tensor

    def array(self) -> Array:
        return self.tensor.array


@dataclass(frozen=True, eq=False)
class Buffer(Record):
    """Bytes that `allocate` places in a pool, unless they are the caller's own (`external`)."""

    name: str
    size: int
    contents: Contents | None = None
    external: bool = False
    pool: str = ""
    """The pool that it must lie in, if `tile` has chosen one."""
    scratch: bool = False
    """Whether it is a layer's own, and holds no tensor."""
    persists: bool = False
    """Whether it is state, which keeps its bytes from one call to the next."""
    copies: int = 1
    """With several, each thread of a `Parallel` has one, from whose start its offsets count."""

    @property
    def pitch(self) -> int:
        """The bytes of one copy."""
        return self.size // self.copies


@dataclass(frozen=True)
class Overlay(Record):
    """`buffer` starts `distance` bytes after `base` does, and may share its bytes."""

    buffer: Buffer
    base: Buffer
    distance: int = 0


@dataclass(frozen=True)
class Ref(Record):
    """A pointer argument. The callee touches only `size` bytes, from `below` bytes before it."""

    buffer: Buffer
    offset: Index
    size: Index
    writes: bool = False
    below: Index = 0
    origin: Index = 0
    """In a buffer that holds rolling rows: the byte of the whole tensor that lies at its start."""

    def sweep(self, loop: Variable) -> tuple[Array, Array]:
        """For each iteration, its first byte and the one past its last. `FAR` and 0 for none."""
        _, low, size = np.broadcast_arrays(
            *index.every_value(loop, self.offset - self.below, self.size, first=loop)
        )
        inner = tuple(range(1, low.ndim))
        high = np.where(size > 0, low + size, 0).max(inner)
        return np.where(size > 0, low, FAR).min(inner), high


@dataclass(frozen=True)
class Parameters(Record):
    """A pointer to a constant C struct. A field is a float, an int32 or a table of those."""

    struct: str
    fields: tuple[tuple[str, float | tuple[int, ...]], ...]


@dataclass(frozen=True)
class Operand(Record):
    """How a nest walks one of its pointers: a stride in elements for each loop."""

    dtype: str
    strides: Shape


@dataclass(frozen=True)
class Reduction(Record):
    """A nest's `result`: `term`, combined by the scalar operation `op` over inner loops.

    The innermost loop deals its terms out to `partials` running results, which are combined last.
    That fixes the order of a float sum for every target, and still lets it fill a vector.
    """

    op: str
    extents: Shape
    term: Expr
    partials: int = 1


@dataclass(frozen=True)
class Nest(Record):
    """A kernel that `build` generates: loops around `operands[0] = value`.

    Loads name the other operands by their number. The strides cover `extents`, then those of the
    reduction. The arguments are a pointer for each operand, then each extent that is None. Other
    extents, and strides, may be sizes that vary.
    """

    extents: tuple[int | None, ...]
    operands: tuple[Operand, ...]
    value: Expr
    reduction: Reduction | None = None


@dataclass(frozen=True)
class Kernel(Record):
    """A hand-written C function, which the code that calls it declares."""

    name: str
    parameters: tuple[str, ...] = ()
    header: str = ""
    """The file of `kernels/c/` that declares it, if it is one of ours..."""
    source: str = ""
    """...and the one to compile, unless the header defines it."""
    needs: tuple[str, ...] = ()
    """Traits of the kernel set."""
    is_specialized: bool = False
    """Whether `build` compiles it anew for each set of constant arguments."""

    def of(self, **types: str) -> "Kernel":
        """Fills in the blanks of a family's names, as in `nn_conv_{t}`."""
        name, header, source = (x.format(**types) for x in (self.name, self.header, self.source))
        return replace(self, name=name, header=header, source=source)


Argument = Ref | Parameters | Index


@dataclass(frozen=True)
class Call(Record):
    """Calls a nest or a kernel. Every argument is one machine word."""

    kernel: Kernel | Nest
    arguments: tuple[Argument, ...]
    fault: str = ""
    """For a kernel that can fail, what a non-zero return means. The run then ends."""

    @property
    def refs(self) -> list[Ref]:
        return [argument for argument in self.arguments if isinstance(argument, Ref)]

    def is_twin(self, number: int) -> bool:
        """Whether a nest reads that operand in step with its output, at the same offsets."""
        if not (isinstance(nest := self.kernel, Nest) and number):
            return False
        refs = self.refs
        return (nest.operands[number], refs[number].offset) == (nest.operands[0], refs[0].offset)


@dataclass(frozen=True)
class Measurement(Call):
    """The callee also gets the address of a dimension, and sets it."""

    dim: str = ""


@dataclass(frozen=True)
class Break(Call):
    """Ends the loop around it, unless the callee returns true."""

    @staticmethod
    def unless(condition: Ref) -> "Break":
        return Break(Kernel("nn_is_true", ("condition",), "nn_sizes.h"), (condition,))


@dataclass(frozen=True)
class SeededCall(Call):
    """The callee also gets the context's seed."""


@dataclass(frozen=True)
class Loop(Record):
    variable: Variable
    body: tuple["Statement", ...]
    independent: bool = False
    """Whether the iterations write different results, and scratch that is used nowhere else
    carries nothing from one to the next."""
    rereads: bool = False
    """Whether each iteration reads all of the input, as one over output channels does."""


@dataclass(frozen=True)
class Chain(Loop):
    """Interleaves the loops of several layers. It counts the ticks of its `ChainedLoop`s."""


@dataclass(frozen=True)
class ChainedLoop(Loop):
    """A loop in a chain, whose iteration `n` runs at the tick `first + n * period`."""

    first: int = 0
    period: int = 1
    stretches: tuple[tuple[int, int], ...] = ()
    """If threads share the chain: the range of the iterations that run in each `Stretch`."""


@dataclass(frozen=True)
class Parallel(Loop):
    """Its variable is a `Thread`. All threads may run the body at once."""


@dataclass(frozen=True)
class Share(Loop):
    """Within a `Parallel`, each thread does its own part of these iterations."""


@dataclass(frozen=True)
class Guard(Loop):
    """Runs its body once, unless a size is zero. So no kernel meets an empty result."""

    size: int = 1

    @staticmethod
    def around(body: tuple["Statement", ...], size: int) -> tuple["Statement", ...]:
        any_element = least(size, 1)
        is_needed = body and isinstance(any_element, Size)
        return (Guard(Variable("any", any_element), body, size=size),) if is_needed else body

    @property
    def narrowed(self) -> dict[str, int]:
        """Within it, the dimensions whose lowest value would make the size zero."""
        lowest = (dim for dim in dims_of(self.size) if not at(self.size, {dim.name: dim.min}))
        return {dim.name: replace(dim, min=dim.min + dim.step).size for dim in lowest}


def largest_share(loop: Variable, threads: int) -> int:
    """The most that one thread covers of a shared loop's range."""
    count = len(loop.values)
    edges = [min(-(-count * n // threads) * loop.step, loop.stop) for n in range(threads + 1)]
    return max(end - start for start, end in pairwise(edges))


MOVE = Kernel("nn_move", ("to", "from", "bytes"), "nn_move.h", "nn_move.c")
"""The one kernel whose source and target may overlap."""

Statement = Call | Loop


def calls(body: tuple[Statement, ...]) -> Iterator[tuple[Call, tuple[Variable, ...]]]:
    """Each call, with the variables of the loops around it."""
    for statement in body:
        if isinstance(statement, Loop):
            own = () if isinstance(statement, Chain) else (statement.variable,)
            yield from ((call, (*own, *loops)) for call, loops in calls(statement.body))
        else:
            yield statement, ()


def repetitions(loops: tuple[Variable, ...]) -> int:
    """How often a call within these loops runs. Threads only divide the iterations."""
    return math.prod(typical(x.count) for x in loops if not isinstance(x, Thread | Stretch))


def kernels_of(steps: Iterable["Step"]) -> list[Kernel]:
    found = (call.kernel for step in steps for call, _ in calls(step.body))
    return list(dict.fromkeys(kernel for kernel in found if isinstance(kernel, Kernel)))


def refs_of(body: tuple[Statement, ...]) -> list[Ref]:
    return [ref for call, _ in calls(body) for ref in call.refs]


def map_refs(body: tuple[Statement, ...], change: Callable[[Ref], Ref]) -> tuple[Statement, ...]:
    return tuple(
        replace(s, body=map_refs(s.body, change))
        if isinstance(s, Loop)
        else replace(
            s, arguments=tuple(change(a) if isinstance(a, Ref) else a for a in s.arguments)
        )
        for s in body
    )


@dataclass(frozen=True)
class Stored(Record):
    """Where a tensor lies. The layout counts elements from the start of the buffer."""

    tensor: Tensor
    buffer: Buffer
    layout: Layout
    is_biased: bool = False
    """Whether an int8 tensor lies there as uint8, with 128 added."""


@dataclass(frozen=True, eq=False)
class Step(Record):
    """A layer, or a chain of them: the unit of timing, and of the buffers' lifetimes."""

    name: str
    kind: str
    macs: int
    body: tuple[Statement, ...]
    results: tuple[Stored, ...] = ()
    """The tensors that it computes, but for those of which it only ever holds some rows."""

    @cached_property
    def refs(self) -> list[Ref]:
        return refs_of(self.body)

    @cached_property
    def varies(self) -> bool:
        """Whether what it touches depends on a size that varies."""
        loops = {loop for _, around in calls(self.body) for loop in around}
        return index.varies(*loops, *(x for ref in self.refs for x in (ref.offset, ref.size)))

    @property
    def overwritten(self) -> set[Buffer]:
        """The buffers in which it may change bytes that already held a tensor."""
        written = (ref.buffer for ref in self.refs if ref.writes and not ref.buffer.scratch)
        return {buffer for buffer in written if buffer.persists or self.kind == "scatter"}

    def replaces(self, source: Buffer) -> Buffer | None:
        """The buffer that may lie on `source`, as each element is only read to compute its own."""
        targets = {
            call.refs[0].buffer if call.is_twin(number) else None
            for call, _ in calls(self.body)
            for number, ref in enumerate(call.refs)
            if ref.buffer is source
        }
        target = targets.pop() if len(targets) == 1 else None
        writes = [ref for ref in self.refs if ref.buffer is target and ref.writes]
        return target if len(writes) == 1 else None

    @cached_property
    def traffic(self) -> Counter[Buffer]:
        """An estimate of the bytes that its calls read and write, by buffer."""
        traffic: Counter[Buffer] = Counter()
        for call, loops in calls(self.body):
            repeats = repetitions(loops)
            for ref in call.refs:
                traffic[ref.buffer] += repeats * index.largest(ref.size)
        return traffic


@dataclass(frozen=True)
class Binding(Record):
    """One of the model's inputs, outputs or states, which fills `buffer`."""

    name: str
    tensor: Tensor
    buffer: Buffer

    @property
    def port(self) -> Port:
        return self.tensor.port(self.name)


@dataclass(frozen=True, eq=False)
class Program(Record):
    kernels: str
    """The name of the kernel set, whose tile sizes the calls and packed weights assume."""
    inputs: tuple[Binding, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Binding, ...]
    overlays: tuple[Overlay, ...] = ()
    is_float: bool = False
    """Whether the model has no quantized tensor, so that its bits may depend on the target."""
    states: tuple[Binding, ...] = ()
    dims: tuple[Dim, ...] = ()
    """Those that the inputs have, and then those that steps measure."""
    entries: tuple[tuple[str, "Program"], ...] = ()
    """Programs that are called one at a time. This one then has their steps, and no ports."""

    @property
    def parts(self) -> dict[str, "Program"]:
        """What each function of the library runs."""
        return dict(self.entries) or {RUN: self}

    @property
    def size_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim.name for x in self.parts.values() for dim in x.dims))

    @cached_property
    def threads(self) -> int:
        loops = (loop for step in self.steps for _, around in calls(step.body) for loop in around)
        return max((loop.stop for loop in loops if isinstance(loop, Thread)), default=1)

    @cached_property
    def lifetimes(self) -> dict[Buffer, range]:
        """The steps in which each buffer is live, in the order of first use."""
        end = max(len(self.steps), 1)
        touches, start = [], 0
        for part in self.parts.values():
            first, last = min(start, end - 1), max(start + len(part.steps) - 1, min(start, end - 1))
            touches += [(binding.buffer, first) for binding in (*part.inputs, *part.states)]
            touches += [
                (x.buffer, n) for n, step in enumerate(part.steps, start) for x in step.refs
            ]
            touches += [(binding.buffer, last) for binding in part.outputs]
            start += len(part.steps)
        lifetimes: dict[Buffer, range] = {}
        for buffer, step in touches:
            first = lifetimes[buffer].start if buffer in lifetimes else step
            lasts = buffer.contents or buffer.persists
            lifetimes[buffer] = range(end) if lasts else range(first, step + 1)
        return lifetimes

    def verify(self) -> None:
        """Fails on an access outside its buffer in any iteration, or a read before any write."""
        for part in self.parts.values():
            part._verify_call()

    def _verify_call(self) -> None:
        written = {binding.buffer for binding in (*self.inputs, *self.states)}
        read_only = {buffer for buffer in written if buffer.external}
        for step in self.steps:
            for call, loops in calls(_narrowed(step.body)):
                if isinstance(kernel := call.kernel, Kernel) and kernel.header:
                    assert len(call.arguments) == len(kernel.parameters), (
                        f"{kernel.name}: arguments"
                    )
                is_shift = call.kernel == MOVE and call.refs[0].buffer is call.refs[1].buffer
                for ref in sorted(call.refs, key=lambda ref: ref.writes != is_shift):
                    where = f"step {step.name!r}, buffer {ref.buffer.name!r}"
                    _verify_bounds(ref, loops, where, isinstance(call.kernel, Nest))
                    if ref.writes:
                        assert not ref.buffer.contents, f"{where}: writes a constant"
                        assert ref.buffer not in read_only, f"{where}: writes the caller's input"
                        written.add(ref.buffer)
                    assert ref.buffer.contents or ref.buffer in written, f"{where}: read too early"
        for binding in self.outputs:
            assert binding.buffer in written or not binding.buffer.size, f"{binding.name}: not set"


def _narrowed(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """With what each guard ensures written into the sizes within it."""
    return tuple(
        replace(s, body=_narrowed(at(s.body, s.narrowed) if isinstance(s, Guard) else s.body))
        if isinstance(s, Loop)
        else s
        for s in body
    )


def _verify_bounds(ref: Ref, loops: tuple[Variable, ...], where: str, skips_empty: bool) -> None:
    """Loops never touch an empty array, so at the sizes that empty it, it may lie anywhere."""
    used = index.variables(ref.offset) | index.variables(ref.size)
    assert used <= set(loops), f"{where}: a variable is used outside its loop"
    has_owner = ref.buffer.copies == 1 or Thread("thread", ref.buffer.copies) in loops
    assert has_owner, f"{where}: not one copy for each thread"
    start = ref.offset - ref.below
    is_inside = all(
        index.is_never_negative(room)
        or (skips_empty and index.is_never_negative(room * index.minimum(ref.size, 1)))
        for room in (start, ref.buffer.pitch - start - ref.size)
    )
    assert is_inside, f"{where}: access outside its {ref.buffer.pitch} bytes"
