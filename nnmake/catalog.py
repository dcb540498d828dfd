"""What each stage reads and writes, and which back end supplies it.

The loader reads this, so it imports nothing heavy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

SOURCES = "sources.json"
"""The hashes of the files beside the model that a stage read, by their names."""
MODEL_HASH = "model.sha256"
"""The SHA-256 of the model's file, which a library's header states."""
RANDOM_SCALES = "random_scales"
"""An empty file that `quantize` leaves if random inputs set the ranges."""
CODE_ROOM = "code_room.json"
"""The pools of constants, if the one that holds the code has a size."""
FORECAST = "forecast.json"
"""For each config of a search, what its figures can come to."""
DISTURBED = "timing_disturbed"
"""The figure of a stage whose times other work has spoilt. No shared cache takes its result."""
EXTERNAL_FILES = "nnmake.stages.ingest.model:external_files"
"""Gives those names for a model's path. It spares the pipeline a reader of models."""


@dataclass(frozen=True)
class Stage:
    name: str
    entry: str
    """`module:function`, a `nnmake.job.Entry`."""
    settings: tuple[str, ...] = ()
    """Dotted keys of the project. `name` is the project's name."""
    reads: tuple[str, ...] = ()
    """Files of earlier stages, as `Job.find` finds them, or `STAGE/` for a whole folder.
    An IR names its constants by their hashes, so it stands for the `tensors.h5` files too."""
    writes: tuple[str, ...] = ()
    """The files that it always leaves, beside its report. `{prefix}` and `{header}` are the C
    names of the project."""
    tools: tuple[str, ...] = ()
    """Distributions whose versions may change the result."""
    role: Literal["required", "optional", "extra", "internal"] = "required"
    """A project's list may leave out an optional stage, and only that list or a section of its
    name brings in an extra one. An internal one follows the first, whenever its folder is read."""
    timed: bool = False
    """Measures time if the target is this machine's kind. It then runs here, and alone."""
    calls: tuple[str, ...] = ()
    """The other stages whose code it runs."""
    sees_entries: bool = False
    """Whether it also reads the other entries' first stage, as `STAGE.ENTRY`."""


@dataclass(frozen=True, eq=False)
class BackEnd:
    """A kind of hardware. It supplies the stages after `quantize`."""

    name: str
    schema: str
    """Of its targets."""
    stages: tuple[Stage, ...]
    is_simulated: bool = False
    """Whether its programs run in a simulator on this machine, and are never deployed."""
    forecast: Stage | None = None
    """Bounds the figures of many targets at once, for a search. It runs the code of the stage whose
    name it has, in whose place it would stand."""


_GRAPH = ("graph.json", "graph.txt", "tensors.h5")
_FRONT_END = (
    Stage(
        "ingest",
        "nnmake.stages.ingest.stage:ingest",
        ("model",),
        writes=(*_GRAPH, "interface.json", SOURCES, MODEL_HASH),
        tools=("onnx", "numpy"),
    ),
    Stage(
        "optimize",
        "nnmake.stages.optimize.stage:optimize",
        ("optimize",),
        ("graph.json",),
        _GRAPH,
        ("numpy",),
        role="optional",
        sees_entries=True,
    ),
    Stage(
        "quantize",
        "nnmake.stages.quantize.stage:quantize",
        ("quantize", "run.state", "target.fpu"),
        ("graph.json",),
        _GRAPH,
        ("numpy", "onnx", "pillow", "ziglang"),
        role="optional",
    ),
)

_INSTRUCTION_SET = ("target.architecture", "target.features", "target.kernels")
_RESOURCES = ("target.cache", "target.memory", "target.threads", "target.fpu")
_COMPILATION = tuple(
    f"target.{key}" for key in ("os", "compiler", "float_abi", "cflags", "optimize_for")
)
_TUNE = Stage(
    "tune",
    "nnmake.stages.tune.stage:tune",
    ("tune", "tile", "allocate.io", "target"),
    ("graph.json",),
    ("tuned.json",),
    ("numpy", "ziglang"),
    role="extra",
    timed=True,
    calls=("tile", "allocate", "build"),
)
_TILE = Stage(
    "tile",
    "nnmake.stages.tile.stage:tile",
    ("tile", "allocate.io", *_INSTRUCTION_SET, *_RESOURCES),
    ("graph.json", "tuned.json"),
    ("program.json", "program.txt"),
    ("numpy",),
)
LINK = Stage(
    "link",
    "nnmake.stages.link.stage:link",
    ("model.entries.*.state",),
    writes=("program.json", "program.txt", MODEL_HASH),
    tools=("numpy",),
    role="internal",
)
"""Only a library with `model.entries` has it. It reads the folders of their earlier stages."""
SHARED_BY_ENTRIES = ("link", "allocate", "build")
_ALLOCATE = Stage(
    "allocate",
    "nnmake.stages.allocate.stage:allocate",
    ("allocate", "target.memory"),
    ("program.json",),
    ("plan.json",),
    ("numpy",),
)
_BUILD = Stage(
    "build",
    "nnmake.stages.build.stage:build",
    ("name", "build", *_INSTRUCTION_SET, *_COMPILATION, "target.stack"),
    ("program.json", "plan.json", MODEL_HASH, RANDOM_SCALES, CODE_ROOM),
    ("lib{prefix}.a", "{header}", "{prefix}.c", "manifest.json"),
    ("jinja2", "numpy", "ziglang"),
)
_REFERENCE = Stage(
    "reference",
    "nnmake.stages.reference.stage:reference",
    ("model", "run.inputs", "run.state"),
    ("interface.json", SOURCES),
    tools=("onnx", "onnxruntime", "tflite-micro", "ai-edge-litert", "numpy", "pillow"),
    role="internal",
)
_EARLIER_FORMS = ("ingest/", "graph.json", "program.json", "plan.json")
"""With the model itself, these show at which layer a wrong output starts."""
_RUN = Stage(
    "run",
    "nnmake.stages.run.stage:run",
    ("run", "model", *_INSTRUCTION_SET, *_COMPILATION, "target.runner"),
    ("interface.json", "input_ranges.json", "build/", "reference/", *_EARLIER_FORMS),
    ("outputs.npz", "outputs.h5"),
    ("numpy", "pillow", "ziglang"),
    timed=True,
    calls=("reference",),
)
CPU = BackEnd("cpu", "target", (_TUNE, _TILE, LINK, _ALLOCATE, _BUILD, _REFERENCE, _RUN))

_GPU_TILE = replace(
    _TILE,
    entry="nnmake.stages.tile.gpu.stage:tile",
    settings=("allocate.io", "target.gpu"),
)
_GPU_BUILD = replace(_BUILD, settings=(*_BUILD.settings, "target.gpu"))
GPU = BackEnd("gpu", "target", (_TUNE, _GPU_TILE, LINK, _ALLOCATE, _GPU_BUILD, _REFERENCE, _RUN))
"""Its library is a CPU's, whose steps launch kernels."""


def _for_npu(stage: Stage, *settings: str) -> Stage:
    entry = f"nnmake.stages.{stage.name}.npu.stage:{stage.name}"
    return replace(stage, entry=entry, settings=settings, timed=False)


_SHAPE = ("target.array", "target.cores", "target.split")
_CORE = (*_SHAPE, "target.clock", "target.dataflow", "target.macs_per_pe", "target.timing")
_ON_CHIP = ("target.memory.local", "target.memory.sram")
_DRAM = ("bandwidth", "read_bandwidth", "write_bandwidth", "holds", "compression")
_OFF_CHIP = tuple(f"target.memory.dram.{key}" for key in _DRAM)
_CHIP = (*_CORE, "target.memory", "target.process_nm", "target.area", "target.energy")
NPU = BackEnd(
    "npu",
    "npu",
    (
        _for_npu(_TILE, "tile", "allocate.io", *_CORE, *_ON_CHIP, *_OFF_CHIP),
        _for_npu(_ALLOCATE, *_SHAPE, *_ON_CHIP, "target.memory.dram.size"),
        replace(
            _for_npu(_BUILD, "name", "target.host"),
            reads=("program.json", "plan.json"),
            writes=("stream.npz", "weights.bin", "manifest.json"),
        ),
        _REFERENCE,
        _for_npu(_RUN, "run", "model", *_CHIP),
    ),
    is_simulated=True,
    forecast=Stage(
        "tile",
        "nnmake.stages.tile.npu.forecast:forecast",
        (*_CHIP, "custom.*.cycles", "run.batch"),
        ("ingest/", "graph.json"),
        (FORECAST,),
        ("numpy",),
    ),
)

BACK_ENDS = {back_end.name: back_end for back_end in (CPU, NPU)}
STAGES = {stage.name: stage for stage in (*_FRONT_END, *CPU.stages)}
"""Every stage, in order. A back end may lack an extra one."""
_STAGES_OF = {b: {s.name: s for s in (*_FRONT_END, *b.stages)} for b in (CPU, GPU, NPU)}

# What each stage takes of a custom operator, such that a new source reruns only the last two.
_CUSTOM = {
    "ingest": ("operator", "inputs", "outputs", "constants", "results", "scratch"),
    "link": ("scratch",),
    "build": ("source",),
    "run": ("cycles", "latency_ms"),
}


def back_end_of(target: Mapping[str, Any]) -> BackEnd:
    """An architecture names a back end, or else a CPU, which may have a GPU."""
    return BACK_ENDS.get(str(target.get("architecture")), GPU if target.get("gpu") else CPU)


def stage_for(name: str, settings: Mapping[str, Any]) -> Stage:
    """The stage as it is for a config's settings."""
    stage = _STAGES_OF[back_end_of(settings["target"])][name]
    if settings.get("custom") and name in _CUSTOM:
        keys = tuple(f"custom.*.{key}" for key in _CUSTOM[name])
        return replace(stage, settings=stage.settings + keys)
    return stage
