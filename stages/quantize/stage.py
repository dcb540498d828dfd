"""The `quantize` stage."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped,unused-ignore]

from nnmake.catalog import RANDOM_SCALES
from nnmake.data.ranges import RANDOM_CALIBRATION, save_ranges
from nnmake.errors import UserError
from nnmake.ir import files
from nnmake.ir.custom import Custom
from nnmake.ir.expr import EXPRESSIONS
from nnmake.ir.graph import Graph, Node
from nnmake.ir.primitives import CONVOLUTIONS, Conv, MatMul, View
from nnmake.ir.scan import Scan, unroll
from nnmake.job import Cell, Job, Report, Table
from nnmake.passes.fusion import fuse
from nnmake.stages.quantize.calibration import Calibration
from nnmake.stages.quantize.compiled import CompiledLoops
from nnmake.stages.quantize.convolutions import SparseConvolutions
from nnmake.stages.quantize.data import Data, load_data
from nnmake.stages.quantize.diagnosis import diagnose
from nnmake.stages.quantize.embeddings import with_outlying_rows
from nnmake.stages.quantize.goal import Goal, reach
from nnmake.stages.quantize.integers import make_integer
from nnmake.stages.quantize.judge import Judge, class_count
from nnmake.stages.quantize.lowering import Lowered, lower
from nnmake.stages.quantize.placement import (
    LayerPrecision,
    clipped_inputs,
    has_weights,
    rounding_nodes,
)
from nnmake.stages.quantize.products import (
    decode_narrow_weights,
    has_narrow_weights,
    multiply_given_grids,
    round_activation_products,
)
from nnmake.stages.quantize.recipe import Recipe, needs_judge, steps_to_try
from nnmake.stages.quantize.scheme import Scheme
from nnmake.stages.quantize.selection import named_mix
from nnmake.stages.quantize.weights_only import quantize_weights, with_int4_matrices

_DECODED = (
    "Without an fpu, weights of fewer than 8 bits are widened to int8, and a build holds them so. "
    "Only an NPU's traffic counts them in their narrow form."
)
_POOR_SQNR_DB = 15
_MOST_SEEN_SAMPLES = 32


def quantize(job: Job) -> Report:
    # The order of a matrix product's sums, and so its last bits, must not depend on the cores.
    with (
        threadpool_limits(1),
        np.errstate(all="ignore"),
        EXPRESSIONS.through(CompiledLoops()),
        CONVOLUTIONS.through(SparseConvolutions()),
    ):
        return _quantize(job)


def _quantize(job: Job) -> Report:
    settings, has_fpu = job.settings["quantize"], job.target["fpu"]
    graph = files.load(Graph, job)
    if "weights" in settings and (has_fpu or settings["weights"] != "int4"):
        return quantize_weights(job, fuse(graph), partial(_data, job))
    if "round_activations" in settings:
        raise UserError(
            "quantize.round_activations is for the layers of quantize.weights, which is not set.",
            "Set quantize.weights too. Weights that are already as small stay as they are.",
        )
    graph = fuse(graph if has_fpu else unroll(graph))
    total, arrives_float = len(_products(graph)), not graph.is_quantized
    if not has_fpu and "weights" in settings:
        graph = with_int4_matrices(job, graph, partial(_data, job))
    if not arrives_float:
        graph = make_integer(graph if has_fpu else multiply_given_grids(graph))
    is_decoded = not has_fpu and any(map(has_narrow_weights, graph.nodes))
    if is_decoded:
        graph = fuse(decode_narrow_weights(graph, {x.name for x in named_mix(graph, settings)}))
    source = settings.get("calibration")
    has_data = source not in (None, "random")
    if arrives_float and source is None and _needs_ranges(graph, has_fpu):
        raise _no_calibration(has_fpu)
    # Layers that a quantized model leaves in float stay so, unless the project has data for them.
    if arrives_float or (has_data and any(map(has_weights, graph.nodes))):
        lowered, found = _calibrate(job, graph)
    else:
        lowered, found = _keep_scales(job, graph)
    files.save(lowered.graph, job)

    floats = [node.name for node in _products(lowered.layers) if node.inputs[0].is_float]
    figures = {
        "integer_layers": total - len(floats),
        "float_layers": len(floats),
        "random_scales": False,
        **found.figures,
    }
    notices = [*found.notices, *lowered.report.notices]
    if figures["random_scales"]:
        figures["random_calibration"] = True
        notices.append(RANDOM_CALIBRATION)
        save_ranges(None, job.folder)
        (job.folder / RANDOM_SCALES).touch()
    notices += [_DECODED] * is_decoded
    if has_fpu and floats:
        notices.append(
            f"{len(floats)} convolutions or matrix products stay in float, such as {floats[0]!r}, "
            "so the last bits of the outputs may differ between targets."
        )
    return Report(
        f"{total - len(floats)} of {total} layers in integers, {found.summary}",
        {"quantization": figures},
        [*found.tables, _grids(lowered.layers), *lowered.report.tables],
        notices,
    )


def _products(graph: Graph) -> list[Node]:
    """The convolutions and matrix products, also those in loops."""
    inner = (_products(node.op.body) for node in graph.nodes if isinstance(node.op, Scan))
    return [node for node in chain(graph.nodes, *inner) if isinstance(node.op, Conv | MatMul)]


def _needs_ranges(graph: Graph, has_fpu: bool) -> bool:
    """Whether any value of a float model is to be held in integers."""
    if has_fpu:
        return any(map(has_weights, graph.nodes))
    computing = (node for node in graph.nodes if not isinstance(node.op, View))
    return any(x.is_float for node in computing for x in (*node.reads, node.output))


def _no_calibration(has_fpu: bool) -> UserError:
    work = "Quantizing a float model" if has_fpu else "A float model on a target without an fpu"
    return UserError(
        f"{work} needs the range of its values, and the project has no quantize.calibration.",
        "Set it to about 100 real samples. To see only time and memory, write "
        "`quantize: {calibration: random}`: the outputs then mean nothing.",
    )


def _data(job: Job, graph: Graph) -> Data:
    source = job.settings["quantize"].get("calibration")
    state = job.settings.get("run", {}).get("state", {})
    return load_data(None if source == "random" else source, graph, state)


def _keep_scales(job: Job, graph: Graph) -> tuple[Lowered, Report]:
    """For a model that is quantized already. Data serves only its fixed point."""
    settings, has_fpu = job.settings["quantize"], job.target["fpu"]
    source, summary = settings.get("calibration"), "the model's own scales"
    notices = [
        f"The model is quantized already, so quantize.{key} is not used."
        for key in ("float", "int16", *("calibration", "goal") * has_fpu)
        if settings.get(key) and settings[key] != "random"
    ]
    if not has_fpu and (source not in (None, "random") or "goal" in settings):
        data, goal = _data(job, graph), _goal(graph, settings)
        _, held_out = data.split(for_goal=goal is not None)
        judge = Judge(graph, held_out, data.state) if held_out else None
        lowered = lower(graph, has_fpu, data.usable)
        found = _assess(job, Scheme(graph, {}, {}, {}), lowered, data, judge, goal)
        notices += [*data.notices, *found.notices]
        return lowered, replace(found, summary=summary + found.summary, notices=notices)
    try:
        return lower(graph, has_fpu, None), Report(summary, notices=notices)
    except UserError:
        if source != "random":
            raise
    # The model's scales leave some value unbounded.
    lowered = lower(graph, has_fpu, _data(job, graph).usable)
    return lowered, Report(summary, {"random_scales": True}, notices=notices)


def _calibrate(job: Job, graph: Graph) -> tuple[Lowered, Report]:
    settings, has_fpu, data = job.settings["quantize"], job.target["fpu"], _data(job, graph)
    mix = {**named_mix(graph, settings), **dict.fromkeys(data.need_float, LayerPrecision.float)}
    goal = _goal(graph, settings)
    samples, held_out = data.usable, data.usable.some(0)
    if goal or needs_judge(settings):
        samples, held_out = data.split(for_goal=goal is not None)
    judge = Judge(graph, held_out, data.state) if held_out else None
    calibration = Calibration(
        graph, with_outlying_rows(graph, samples), job.progress, steps_to_try(settings, judge)
    )
    recipe = Recipe(calibration, settings, mix, judge and judge.some(calibration.trial_samples))

    def for_target(scheme: Scheme) -> Lowered:
        rounded = scheme.rounded.graph
        # Attention follows the layers into int8, unless a goal has had to widen some of those.
        if not has_fpu and scheme.mix == mix and _has_integer_layers(scheme):
            rounded = round_activation_products(rounded, {node.name for node in mix})
        return lower(rounded, has_fpu, data.usable, not graph.is_quantized)

    scheme = recipe.scheme
    if goal and judge:
        widths = [LayerPrecision.int16, *[LayerPrecision.float] * has_fpu]
        scheme = reach(goal, recipe, judge, for_target, widths, job.progress)
    lowered = for_target(scheme)
    found = _assess(job, scheme, lowered, data, judge, goal)

    figures: dict[str, Any] = {
        "random_scales": data.is_random and _needs_ranges(graph, has_fpu),
        "calibration_samples": len(samples),
        "held_out_samples": len(held_out),
        "method": recipe.method,
        "steps": recipe.steps,
        **found.figures,
    }
    summary = f"calibrated on {len(samples)} samples{found.summary}"
    layers = rounding_nodes(graph)
    if widened := [node for node in layers if node in scheme.mix]:
        figures["widened"] = {node.name: scheme.mix[node].name for node in widened}
        summary = f"{len(widened)} widened, {summary}"
    if layers and not data.is_random:
        clipped = clipped_inputs(graph)
        save_ranges({name: x for name, x in data.ranges.items() if name in clipped}, job.folder)
    tables = [*found.tables, *[recipe.table] * bool(judge and layers)]
    notices = [*data.notices, *calibration.notices(scheme), *found.notices]
    notices += _export(scheme, job.folder) if settings["export"] else []
    return lowered, Report(summary, figures, tables, notices)


def _has_integer_layers(scheme: Scheme) -> bool:
    return any(
        node not in scheme.mix if has_weights(node) else not node.inputs[1].is_float
        for node in _products(scheme.graph)
    )


def _assess(
    job: Job, scheme: Scheme, lowered: Lowered, data: Data, judge: Judge | None, goal: Goal | None
) -> Report:
    """What the target's graph loses, and where. Fails if that is more than the goal allows."""
    if data.is_random:
        return Report("")
    has_fpu, is_held_out = job.target["fpu"], judge is not None
    if not judge:
        pick = data.usable.last if data.state else data.usable.some
        judge = Judge(scheme.graph, pick(_MOST_SEEN_SAMPLES), data.state)
    table = diagnose(scheme, lowered.unfused, has_fpu, judge.samples, job.folder)
    worst = str(table.rows[0][0]) if table else ""
    if _opaque_operators(scheme.graph):
        return Report("", tables=[table] if table else [])
    verdict, count = judge.verdict(lowered.graph), len(judge.samples)
    can_widen = any(node.name == worst for node in rounding_nodes(scheme.graph))
    if goal and not goal.is_met(verdict):
        wider = "name that layer in quantize.float, " * (can_widen and not has_fpu)
        others = "" if has_fpu else f", {wider}or choose a target with an fpu"
        raise goal.unmet(verdict, count, worst, f"Lower the goal{others}.")

    notices = []
    if goal and goal.agreement and count * (1 - goal.agreement) < 1:
        notices.append(
            f"The agreement of quantize.goal rests on only {count} held-out samples. Give more "
            "calibration data, or add sqnr_db to the goal."
        )
    if not goal and worst and verdict.sqnr_db < _POOR_SQNR_DB:
        notices.append(
            f"Quantizing leaves an SQNR of only {verdict.sqnr_db:.1f} dB, and {worst!r} has the "
            "largest error of its own."
            + " quantize.goal widens the layers that need it."
            * can_widen
        )
    figures: dict[str, Any] = {"worst_layer": worst} if worst else {}
    if is_held_out:
        figures |= {"held_out_samples": count, "sqnr_db": verdict.sqnr_db}
        figures |= {} if verdict.agreement is None else {"agreement": verdict.agreement}
        figures |= {"goal_met": True} if goal else {}
    summary = f", {verdict.sqnr_db:.1f} dB on {count} held out" if is_held_out else ""
    return Report(summary, figures, [table] if table else [], notices)


def _export(scheme: Scheme, folder: Path) -> list[str]:
    from nnmake.stages.quantize.export import export  # onnx is slow to import.

    # On x86, onnxruntime's optimizer fails on many graphs with signed activations.
    return export(replace(scheme, unsigned=True).rounded.graph, folder)


def _opaque_operators(graph: Graph) -> list[Custom]:
    """Those whose results the evaluator can only make up."""
    return [n.op for n in graph.nodes if isinstance(n.op, Custom) and not n.op.reference]


def _goal(graph: Graph, settings: Mapping[str, Any]) -> Goal | None:
    if "goal" not in settings:
        return None
    if opaque := _opaque_operators(graph):
        raise UserError(
            f"quantize.goal needs the model's answers, and nnmake cannot compute the custom "
            f"operator {opaque[0].name} itself.",
            "Leave the goal out, and judge the outputs of `run` instead.",
        )
    if "agreement" in settings["goal"] and not class_count(graph):
        raise UserError(
            f"quantize.goal.agreement compares top classes, but output {graph.output_names[0]!r} "
            f"of shape {list(graph.outputs[0].shape)} holds no scores of classes.",
            "State the goal as sqnr_db.",
        )
    return Goal(**settings["goal"])


def _grids(graph: Graph) -> Table:
    """Each quantized tensor's range and scale. For weights, those of the coarsest channel."""
    rows: list[list[Cell]] = []
    for tensor in (*graph.inputs, *graph.producers, *graph.constants):
        if (grid := tensor.quantization) and not tensor.is_float:
            scale, zero = max(zip(grid.scales, grid.zero_points, strict=True))
            limits = np.iinfo(tensor.dtype)
            low, high = ((int(q) - zero) * scale for q in (limits.min, limits.max))
            rows.append([tensor.name, tensor.dtype, low, high, scale, zero])
    return Table("Tensors", ("tensor", "type", "min", "max", "scale", "zero point"), rows)
