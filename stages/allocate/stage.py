"""The `allocate` stage."""

import json

from nnmake.catalog import CODE_ROOM
from nnmake.ir import files
from nnmake.ir.plan import Plan
from nnmake.ir.program import Program
from nnmake.job import Job, Report
from nnmake.placement import Problem, code_pool
from nnmake.stages.allocate import report
from nnmake.stages.allocate.owners import with_owners

TIGHTENINGS = 4


def allocate(job: Job) -> Report:
    program = files.load(Program, job)
    memory = job.target["memory"]
    problem, code = Problem(program, memory), code_pool(memory)
    plan = problem.solve()
    if problem.excess(plan):
        raise report.too_small(program, problem, tightest(program, problem, plan))
    plan = with_owners(program, problem, plan)
    plan.save(program, job.folder)
    if code and "size" in memory[code]:
        pools = {name: pool for name, pool in memory.items() if pool["holds"] == "constants"}
        (job.folder / CODE_ROOM).write_text(json.dumps({"code": code, "pools": pools}))
    return report.describe(program, problem, plan)


def tightest(program: Program, problem: Problem, plan: Plan) -> Plan:
    """A plan at the smallest sizes that build. The packer tries harder at a size within reach."""
    overfull, memory = problem.excess(plan), problem.given

    def within(plan: Plan, less: int) -> Plan | None:
        sizes = {n: memory[n] | {"size": problem.need(plan, n) - less} for n in overfull}
        resized = Problem(program, {**memory, **sizes})
        found = resized.solve()
        return None if resized.excess(found) else found

    for _ in range(TIGHTENINGS):
        if not ((smaller := within(plan, 1)) and within(smaller, 0)):
            break
        plan = smaller
    return plan
