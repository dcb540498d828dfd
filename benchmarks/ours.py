"""nnmake in the race: built through doit, and called through its C interface."""

import ctypes
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.models import Model
from benchmarks.peers import Call
from nnmake.context import Context
from nnmake.data import Sample
from nnmake.errors import UserError
from nnmake.manifest import LibraryManifest
from nnmake.targets.description import with_bundled_compiler
from nnmake.targets.host import host_processor
from nnmake.targets.toolchain import Toolchain

_PEAK_ROUNDS = 500_000
_ROUND_TRIPS = 2000


def build(
    model: Model, precision: str, target: str, work: Path, threads: int = 1
) -> tuple[Path, dict[str, Any]]:
    """The build's folder, and its entry in results.json."""
    name = f"{model.name}-{precision}-{threads}"
    project: dict[str, Any] = {
        "model": {"path": str(model.path), "shapes": dict(model.shapes)},
        "target": {"base": target, "threads": threads},
        "stages": [
            "ingest",
            "optimize",
            *["quantize"] * (precision != "float32"),
            "tile",
            "allocate",
            "build",
        ],
    }
    if precision == "int8":
        project["quantize"] = {"calibration": dict(model.data)}
    (work / "projects").mkdir(exist_ok=True)
    (work / "projects" / f"{name}.yaml").write_text(yaml.safe_dump(project))
    (work / "doit.cfg").write_text("[GLOBAL]\nloader = nnmake\n")
    command = [sys.executable, "-P", "-m", "doit", name]
    doit = subprocess.run(command, cwd=work, capture_output=True, text=True)
    if doit.returncode:
        raise UserError(f"{name} does not build:\n{doit.stdout}{doit.stderr}")
    (result,) = json.loads((work / "build" / name / "results.json").read_bytes())["configs"]
    return work / "build" / name / result["name"] / "build", result


def nnmake_call(folder: Path, sample: Sample) -> Call:
    manifest = LibraryManifest.load(folder)
    library = ctypes.CDLL(str(folder / f"lib{manifest.prefix}.so"))
    run, context = getattr(library, manifest.entry), Context(manifest, library)
    inputs = [
        (x, sample[port.name]) for x, port in zip(context.inputs, manifest.inputs, strict=True)
    ]

    def call() -> Sequence[Any]:
        for buffer, value in inputs:
            np.copyto(buffer, value, casting="no")
        if run(context.struct):
            raise RuntimeError(f"{manifest.name} reported a fault")
        return [buffer.copy() for buffer in context.outputs]

    return call


def peak_calls(work: Path) -> dict[str, tuple[Call, int]]:
    """For each precision, a call that does nothing but arithmetic, and its MACs."""
    tools = Toolchain.for_target(with_bundled_compiler(host_processor()))
    tools.link_shared(tools.cached_objects([Path(__file__).with_name("peak.c")]), work / "peak.so")
    library = ctypes.CDLL(str(work / "peak.so"))

    def one(function: Any) -> tuple[Call, int]:
        return lambda: function(_PEAK_ROUNDS), function(0) * _PEAK_ROUNDS

    return {"float32": one(library.peak_float32), "int8": one(library.peak_int8)}


def round_trip(work: Path) -> float:
    """The seconds in which a cache line goes to another core and back, after `peak_calls`.

    A virtual machine's cores may share a cache in one minute and not in the next.
    """
    if not hasattr(os, "sched_getaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return float("nan")
    bounce, count = ctypes.CDLL(str(work / "peak.so")).bounce, ctypes.byref(ctypes.c_int())

    def play(side: int) -> float:
        os.sched_setaffinity(0, {cores[side]})
        bounce(count, side, 2)
        start = time.perf_counter()
        bounce(count, side, 2 * _ROUND_TRIPS)
        return (time.perf_counter() - start) / _ROUND_TRIPS

    with ThreadPoolExecutor(2) as players:
        return min(players.map(play, (0, 1)))
