"""The `tile` stage."""

from nnmake.ir import files, hazards
from nnmake.ir.graph import Graph
from nnmake.ir.program import Kernel, Step, calls
from nnmake.job import Cell, Job, Report, Table
from nnmake.kernels.sets import UNSIGNED, kernels_for
from nnmake.passes import Pass, run_passes
from nnmake.passes.attention import fuse_attention
from nnmake.passes.quotients import with_fewer_divisions
from nnmake.passes.resample import read_taps_in_place
from nnmake.passes.unsigned import Unsigned
from nnmake.passes.winograd import allow_winograd
from nnmake.stages.tile.choices import Choices
from nnmake.stages.tile.draft import Draft
from nnmake.stages.tile.fit.search import fit
from nnmake.stages.tile.layers.attention import has_attention
from nnmake.stages.tile.writer import Machine


def tile(job: Job) -> Report:
    target, choices = job.target, Choices.load(job)
    cache = target["cache"]
    graph = files.load(Graph, job)
    machine = Machine(
        kernels_for(target),
        cache["l1"],
        cache["l2"],
        threads=target["threads"],
        choices=choices,
    )
    caller_io = job.settings["allocate"]["io"] == "caller"
    unsigned = Unsigned()
    rewrites = {
        "allow winograd": (allow_winograd, machine.fuses and job.settings["tile"]["winograd"]),
        "multiply by reciprocals": (with_fewer_divisions, True),
        "fuse attention": (fuse_attention, has_attention(machine.kernels)),
        "store unsigned": (unsigned.rewrite, machine.kernels.has(UNSIGNED)),
        "read taps in place": (read_taps_in_place, True),
    }
    passes = [
        Pass(n, rewrite, enters_loops=False) for n, (rewrite, pays) in rewrites.items() if pays
    ]
    graph, _ = run_passes(graph, passes, job.folder)
    program = unsigned.restored(fit(Draft(graph, machine, caller_io), target["memory"]))
    hazards.verify(program)
    files.save(program, job)
    choices.save(job.folder)
    columns = ("step", "kind", "MACs", "bytes", "kernel", "blocks")
    return Report(
        f"{len(program.steps)} steps on the {program.kernels} kernels",
        {"kernels": program.kernels},
        [Table("Steps", columns, list(map(_row, program.steps)))],
    )


def _row(step: Step) -> list[Cell]:
    found = list(calls(step.body))
    kernels = [call.kernel.name for call, _ in found if isinstance(call.kernel, Kernel)]
    kernel = kernels[-1] if step.macs and kernels and step.kind != "chain" else ""
    loops = dict.fromkeys(loop for _, around in found for loop in around)
    blocks = ", ".join(f"{loop.name}: {loop.step} of {loop.stop}" for loop in loops)
    size = sum(buffer.size for buffer in {ref.buffer for ref in step.refs} if not buffer.scratch)
    return [step.name, step.kind, step.macs, size, kernel, blocks]
