"""Recognizes the epilogues that the fused kernels apply in registers: `nn_epilogue` in C."""

from dataclasses import dataclass

import numpy as np

from nnmake.ir.expr import Expr, literal
from nnmake.ir.fixed import HIGHEST, LOWEST
from nnmake.ir.layout import Array
from nnmake.ir.program import Parameters
from nnmake.ir.size import greatest
from nnmake.passes.unsigned import unshifted
from nnmake.stages.tile.access import Access, Sink
from nnmake.stages.tile.layers.weights import channel_constant

# Up to this scale, shift and scale of a residual, no sum leaves the range in which vector units
# convert to integers.
LARGEST = (0.25, 2**24, 2**20)
FIXED = {"requantize": 1, "rescale": 2}
"""The values of `nn_epilogue.fixed`."""


@dataclass(frozen=True)
class FusedEpilogue:
    parameters: Parameters
    residual: Access | None = None
    scales: Array | None = None
    """For bytes, a row of scales, one of shifts, and with a residual one of its scales."""

    @property
    def is_fixed_point(self) -> bool:
        return "fixed" in dict(self.parameters.fields)


def fused_epilogue(sink: Sink) -> FusedEpilogue | None:
    """None where the epilogue, or the way in which its tensors lie, needs a nest."""
    return _in_floats(sink) or _in_integers(sink)


def _in_integers(sink: Sink) -> FusedEpilogue | None:
    """That of a target without an fpu, or of a TFLite file."""
    value, pitch = unshifted(sink.epilogue) or sink.epilogue, pixel_pitch(sink.output)
    if not (pitch and value.op == "cast" and value.dtype in ("int8", "uint8")):
        return None
    limits, (value, zero, low, high) = np.iinfo(value.dtype), _moved_and_bounded(value.args[0])
    is_saturated = limits.min <= low and high <= limits.max and limits.min <= zero <= limits.max
    if not (is_saturated and value.op in FIXED and value.args[0].op == "result"):
        return None
    rows = [row for x in value.args[1:] if (row := channel_constant(x, sink)) is not None]
    if len(rows) < 2:
        return None
    fields = {
        "pitch": pitch,
        "shifts": len(rows[0]),
        "clamps": int((low, high) != (limits.min, limits.max)),
        "zero_point": zero - 128 * (limits.min == 0),
        "flip": 128 * (sink.output.dtype == "uint8"),
        "fixed": FIXED[value.op],
        "lowest": low - zero,
        "highest": high - zero,
    }
    return FusedEpilogue(Parameters("nn_epilogue", tuple(fields.items())), None, np.array(rows))


def _moved_and_bounded(value: Expr) -> tuple[Expr, int, int, int]:
    """An integer as `clamp(x + offset, low, high)`, and those four."""
    is_step = value.op in ("add", "max", "min") and value.args[1].op == "literal"
    if not is_step or abs(number := int(value.args[1].value)) > 2**16:
        return value, 0, LOWEST, HIGHEST
    x, offset, low, high = _moved_and_bounded(value.args[0])
    if value.op == "add":
        return x, offset + number, low + number, high + number
    bound = max if value.op == "max" else min
    return x, offset, bound(low, number), bound(high, number)


def _in_floats(sink: Sink) -> FusedEpilogue | None:
    value, dtype = sink.epilogue, sink.output.dtype
    flip = 128 * (dtype == "uint8")
    fields: dict[str, int | float] = {"pitch": pixel_pitch(sink.output), "clamps": 0}
    channels, floor = sink.output.layout.shape[3], None
    if value.op == "max" and value.args[0].op == "quantize" and value.args[1].op == "literal":
        value, floor = value.args
    if is_quantized := value.op == "quantize" and dtype in ("int8", "uint8"):
        value, scale, zero_point = value.args
        if scale.value != 1 or zero_point.op != "literal":
            return None
        fields |= {"zero_point": zero_point.value - flip, "flip": flip}
    elif dtype != "float32":
        return None

    for op, bound, flag in (("min", "high", 2), ("max", "low", 1)):
        if value.op == op and value.args[1].op == "literal" and abs(value.args[1].value) < 2**24:
            fields |= {bound: value.args[1].value, "clamps": int(fields["clamps"]) | flag}
            value = value.args[0]

    if floor:
        # Rounding keeps the order of values, so a bound on its result may come before it.
        low = float(floor.value - zero_point.value)
        if low > fields.get("high", low):
            return None
        fields |= {"low": max(low, fields.get("low", low)), "clamps": int(fields["clamps"]) | 1}

    residual, more = None, []
    if value.op == "add" and not (is_quantized and _is_constant(value.args[1], sink)):
        other, value = sorted(value.args, key=_uses_result)
        if is_quantized:
            if other.op != "dequantize" or other.args[2].op != "literal":
                return None
            other, scale, zero_point = other.args
            fields["residual_zero_point"] = float(zero_point.value - flip)
            fields["residual_scales"], more = 2 * channels, [scale]
        if other.op != "load" or other.dtype != dtype:
            return None
        residual = other.value
        fields["residual_pitch"] = pixel_pitch(residual)

    scales = None
    if is_quantized:
        shift = literal(0, "float32")
        if value.op == "add":
            value, shift = value.args
            fields["shifts"] = channels
        if value.op != "dequantize" or value.args[2].value != 0:
            return None
        rows = [channel_constant(part, sink) for part in (value.args[1], shift, *more)]
        scales, value = np.array([row for row in rows if row is not None]), value.args[0]
        if len(scales) < len(rows) or not (np.abs(scales).max(1) <= LARGEST[: len(rows)]).all():
            return None
    is_whole = value.op == "result" and (is_quantized or value.dtype == dtype)
    is_linear = fields["pitch"] and fields.get("residual_pitch", 1)
    if not (is_whole and is_linear):
        return None
    return FusedEpilogue(Parameters("nn_epilogue", tuple(fields.items())), residual, scales)


def pixel_pitch(x: Access) -> int:
    """The distance between an NHWC access's pixels, or 0 unless it is even and channels adjoin."""
    _, height, width, channels = x.layout.shape
    pixels = x.part(0, 0, 1).layout.reshape((height * width, channels))
    if x.buffer.contents or not pixels or pixels.strides[1] != 1:
        return 0
    return greatest(pixels.strides[0], 0) if height * width != 1 else channels


def _is_constant(expr: Expr, sink: Sink) -> bool:
    return channel_constant(expr, sink) is not None


def _uses_result(expr: Expr) -> bool:
    return any(part.op == "result" for part in expr.walk())
