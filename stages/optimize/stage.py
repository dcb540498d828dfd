"""The `optimize` stage."""

from dataclasses import replace
from functools import partial

from nnmake.ir import files
from nnmake.ir.builder import rewrite
from nnmake.ir.graph import Graph
from nnmake.job import Job, Report, Table
from nnmake.passes import Pass, run_passes
from nnmake.passes.compression import compress_losslessly, tie_tables
from nnmake.passes.fusion import fuse
from nnmake.stages.optimize.folding import fold_into_weights, reduce_whole_windows
from nnmake.stages.optimize.padding import fold_padding
from nnmake.stages.optimize.repeats import merge_repeats, rejoin_slices, shrink_broadcasts
from nnmake.stages.optimize.resizes import convolve_before_enlarging
from nnmake.stages.optimize.rows import compute_read_rows
from nnmake.stages.optimize.transposes import order_copies, sink_transposes

_TIE = Pass("tie tables", tie_tables)
PASSES = (
    Pass("reduce whole windows", partial(rewrite, rule=reduce_whole_windows)),
    Pass("shrink broadcasts", partial(rewrite, rule=shrink_broadcasts)),
    Pass("sink transposes", partial(rewrite, rule=sink_transposes)),
    Pass("order copies", partial(rewrite, rule=order_copies)),
    Pass("rejoin slices", partial(rewrite, rule=rejoin_slices)),
    Pass("compute read rows", compute_read_rows),
    Pass("merge repeats", merge_repeats),
    Pass("fold padding", partial(rewrite, rule=fold_padding)),
    Pass("fuse", fuse),
    _TIE,
    Pass("fold into weights", partial(rewrite, rule=fold_into_weights)),
    Pass("convolve before enlarging", convolve_before_enlarging),
    Pass("compress losslessly", compress_losslessly),
)


def optimize(job: Job) -> Report:
    ingested = files.load(Graph, job)
    entries = ({name: folder} for name, folder in job.earlier.items() if name.startswith("ingest."))
    others = [files.load(Graph, replace(job, earlier=folders)) for folders in entries]
    tie = Pass(_TIE.name, partial(tie_tables, others=others))
    graph, counts = run_passes(ingested, [tie if x is _TIE else x for x in PASSES], job.folder)
    rows = [("as ingested", len(ingested.nodes)), *counts.items()]
    files.save(graph, job)
    return Report(
        f"{rows[0][1]} nodes became {rows[-1][1]}",
        tables=[Table("Passes", ("pass", "nodes"), rows)],
    )
