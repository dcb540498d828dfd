"""Attention as one step. Its masks are computed for a block of queries at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from nnmake.ir.attention import ONE, ZERO, Attention
from nnmake.ir.expr import load
from nnmake.ir.index import Index
from nnmake.ir.packing import round_up
from nnmake.ir.program import Argument, Kernel, Parameters, Ref
from nnmake.ir.size import Size, largest, least, typical
from nnmake.ir.sizes import varies
from nnmake.kernels.sets import FUSED, KernelSet
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.layers import tiles
from nnmake.stages.tile.writer import Writer

ATTENTION = Kernel(
    "nn_attention_f32",
    (
        *("layer", "count", "length"),
        *("queries", "query_head_step", "query_step"),
        *("keys", "key_step", "key_feature_step"),
        *("values", "value_step", "value_feature_step"),
        *("biases", "gains", "scratch"),
        *("outputs", "output_head_step", "output_step"),
    ),
    "nn_attention.h",
    "nn_attention_f32.c",
)
MOST_QUERIES = 512
"""What the kernel takes in one call. Each call fetches all the keys again."""
FEW_QUERIES = 128
"""So many take less scratch, and are enough where the cache keeps the keys."""
KEYS_AT_ONCE, NARROW_KEYS_AT_ONCE, NARROW_PANEL = 48, 132, 16
"""The first-level cache holds the scores of more keys for a narrow panel of queries."""


def has_attention(kernels: KernelSet) -> bool:
    return kernels.has(FUSED) or kernels.family == "portable"


@dataclass(frozen=True)
class Operands:
    """All have the same leading axes, the last of which counts the heads of one call."""

    sink: Sink
    queries: Access
    keys: Access
    values: Access
    loaded: tuple[Access, ...]

    def part(self, axis: int, start: Index, count: Index) -> "Operands":
        """Along a leading axis, or along the queries with -2."""
        cache = (x if axis == -2 else x.part(axis, start, count) for x in (self.keys, self.values))
        loaded = tuple(x.part(axis, start, count) for x in self.loaded)
        keys, values = cache
        sink, queries = self.sink.part(axis, start, count), self.queries.part(axis, start, count)
        return Operands(sink, queries, keys, values, loaded)


@tiles(Attention)
def attention(writer: Writer, op: Attention, sink: Sink, *inputs: Access) -> None:
    *batch, count, _ = sink.output.layout.shape
    length = inputs[1].layout.shape[-1]
    operands = [x.broadcast((*batch, *x.shape[-2:])) for x in inputs[:3]]
    operands += [x.broadcast((*batch, count, length)) for x in inputs[3:]]
    if not batch or varies(batch[-1]) or any(x.strides[-3] for x in operands[1:]):
        operands, sink = list(map(_ungrouped, operands)), sink.each(_ungrouped)
    else:
        batch.pop()
    queries, keys, values, *loaded = operands
    whole = Operands(sink, queries, keys, values, tuple(loaded))

    # Heads that share a mask go inside the loop that computes it. Without a mask for each query,
    # queries go innermost, so that the keys of a head stay in the cache.
    is_by_query = any(x.strides[-2] for x in loaded)
    own = [axis for axis in range(len(batch)) if any(x.strides[axis] for x in loaded)]
    shared = [axis for axis in range(len(batch)) if axis not in own]
    head_bytes = typical(length) * (keys.layout.shape[-2] + values.layout.shape[-1]) * 4
    is_long = head_bytes > writer.machine.l2 // 2 and not is_by_query
    rows = _block_of_queries(writer, count, bool(shared) and not is_by_query, is_long)
    pitch = least(count, rows) if is_by_query else 1
    before, after = ([*own, -2], shared) if is_by_query else (own, [*shared, -2])
    with _loops(writer, whole, before, rows) as part:
        masks = _masks(writer, op, part, pitch)
        with _loops(writer, part, after, rows) as block:
            _attend(writer, op, block, masks, pitch, min(rows, largest(count)))


def _ungrouped(x: Access) -> Access:
    axes = list(map(x.axis, range(len(x.shape))))
    return x.with_axes(*axes[:-2], (1, 0), *axes[-2:])


def _block_of_queries(writer: Writer, count: int, has_other_loops: bool, is_long: bool) -> int:
    panel = writer.machine.kernels.panel
    if writer.machine.lean:
        return panel
    sharers = 1 if has_other_loops or varies(count) else writer.sharers
    most = MOST_QUERIES if is_long else FEW_QUERIES
    return min(most // panel * panel, round_up(-(-largest(count) // sharers), panel))


@contextmanager
def _loops(writer: Writer, x: Operands, axes: Sequence[int], rows: int) -> Iterator[Operands]:
    with ExitStack() as loops:
        for axis in axes:
            name, size = ("query", rows) if axis == -2 else (f"head{axis}", 1)
            total = x.queries.shape[axis]
            assert isinstance(total, int | Size)
            start, count = loops.enter_context(writer.blocks(name, total, size, independent=True))
            x = x.part(axis, start, count if axis == -2 else 1)
        yield x


def _masks(writer: Writer, op: Attention, x: Operands, pitch: int) -> list[Ref | int]:
    """The biases and the gains, or null. The kernel loads whole vectors of them."""
    length, count = x.keys.shape[-1], 1 if pitch == 1 else x.queries.shape[-2]
    needed = {"biases": (op.bias, op.gain) != (ZERO, ONE), "gains": op.gain is not ONE}
    masks: list[Ref | int] = []
    for (name, is_needed), mask in zip(needed.items(), (op.bias, op.gain), strict=True):
        if not is_needed:
            masks.append(0)
            continue
        size = largest(x.keys.layout.shape[-1] * pitch) + writer.machine.kernels.panel
        scratch = writer.scratch(name, "float32", (size,))
        seen = [y.with_axes((length, y.strides[-1]), (count, y.strides[-2])) for y in x.loaded]
        writer.compute(
            scratch.with_axes((length, pitch), (count, 1)), mask.reload(seen.__getitem__)
        )
        masks.append(scratch.ref())
    return masks


def _attend(
    writer: Writer, op: Attention, x: Operands, masks: list[Ref | int], pitch: int, rows: int
) -> None:
    queries, keys, values = (_last_axes(y) for y in (x.queries, x.keys, x.values))
    sink, count = x.sink.each(_last_axes), queries.shape[1]
    heads, depth, length = keys.layout.shape
    width, panel = values.layout.shape[2], writer.machine.kernels.panel

    def staged(purpose: str, features: int) -> Access:
        return writer.scratch(purpose, "float32", (heads, rows, features)).part(1, 0, count)

    if queries.strides[2] != 1:
        queries, strided = staged("queries", depth), queries
        writer.copy(queries, strided)
    is_direct = sink.epilogue.op == "result" and sink.output.strides[2] == 1
    outputs = sink.output if is_direct else staged("outputs", width)

    is_narrow = writer.machine.fuses and panel <= NARROW_PANEL
    block = min(NARROW_KEYS_AT_ONCE if is_narrow else KEYS_AT_ONCE, largest(length))
    in_panels = block * panel + round_up(rows, panel) * (2 + depth + width)
    scratch = writer.scratch("panels", "float32", (max(in_panels, heads * (2 + width)),))
    fields = {"scale": float(op.scale), "cap": float(op.cap), "depth": depth, "width": width}
    fields |= {"heads": heads, "block": block, "mask_pitch": pitch}
    fields |= {"zeroes_blind": int(bool(op.zeroes)), "zeroes_nan": int(op.zeroes == "all")}
    arguments: list[Argument] = [Parameters("nn_attention", tuple(fields.items())), count, length]
    arguments += [queries.ref(), *queries.strides[:2]]
    arguments += [keys.ref(), keys.strides[2], keys.strides[1]]
    arguments += [values.ref(), *values.strides[1:]]
    arguments += [*masks, scratch.ref(writes=True)]
    writer.call(ATTENTION, *arguments, outputs.ref(writes=True), *outputs.strides[:2])
    if not is_direct:
        writer.compute(sink.output, sink.of(load(outputs)))


def _last_axes(x: Access) -> Access:
    return x.with_axes(*map(x.axis, (-3, -2, -1)))
