"""One rank under mpiexec, which runs eagermesh and MPI by turns."""

import os
import site

from benchmarks.seccomp import refuse_process_vm_calls
from benchmarks.timing import Job, paired
from benchmarks.workloads import Eagermesh, Mpi


def main(job: Job) -> None:
    if job.refuse_reads:
        refuse_process_vm_calls()
    site.addsitedir(os.environ["BENCH_EAGERMESH_SITE"])  # this is the peer's Python
    from mpi4py import MPI

    import eagermesh as em

    os.environ["EAGERMESH_RANK"] = str(MPI.COMM_WORLD.rank)
    with em.init() as world:
        sides = Eagermesh(world), Mpi(MPI)
        figures = {
            workload: {
                size: paired(f"{workload} of {size}", *(getattr(side, workload)(nbytes // 4) for side in sides))
                for size, nbytes in job.sizes.items()
            }
            for workload in job.workloads
        }
        if world.rank == 0:
            job.answer(figures)


if __name__ == "__main__":
    main(Job.from_command_line())
