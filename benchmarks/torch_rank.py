"""One rank of a PyTorch job, which runs the eagermesh backend and Gloo by turns."""

import importlib
import os
import site
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.timing import Case, Job, paired
from benchmarks.workloads import Workloads


class Torch(Workloads):
    def __init__(self, group: Any) -> None:
        self.group = group
        super().__init__(
            dist.get_rank(),
            dist.get_world_size(),
            lambda x: dist.all_reduce(torch.from_numpy(x), dist.ReduceOp.MAX, group) or x,
        )

    def all_reduce(self, length: int) -> Case:
        x = np.empty(length, "f4")
        tensor, group = torch.from_numpy(x), self.group
        return self.summing_in_place(x, lambda: dist.all_reduce(tensor, group=group))


def main(job: Job) -> None:
    site.addsitedir(os.environ["BENCH_EAGERMESH_SITE"])  # this is the peer's Python
    importlib.import_module("eagermesh.torch")
    dist.init_process_group("eagermesh")
    ours, theirs = Torch(dist.group.WORLD), Torch(dist.new_group(backend="gloo"))
    figures = {
        size: paired(f"all_reduce of {size}", ours.all_reduce(nbytes // 4), theirs.all_reduce(nbytes // 4))
        for size, nbytes in job.sizes.items()
    }
    if ours.rank == 0:
        job.answer(figures)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Job.from_command_line())
