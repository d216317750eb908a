"""One rank of a job in which a single library runs."""

import functools
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.network import BEYOND_LOOPBACK
from benchmarks.timing import Case, Job, paired, take_turns
from benchmarks.workloads import Eagermesh, Workloads, values


class Gloo(Workloads):
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.torch, self.dist = torch, dist
        super().__init__(
            dist.get_rank(),
            dist.get_world_size(),
            lambda x: dist.all_reduce(torch.from_numpy(x), dist.ReduceOp.MAX) or x,
        )

    def all_reduce(self, length: int) -> Case:
        x = np.empty(length, "f4")
        dist, tensor = self.dist, self.torch.from_numpy(x)
        return self.summing_in_place(x, lambda: dist.all_reduce(tensor))


class TensorFlow(Workloads):
    """The raw collective op, which is quicker than going through a strategy. It has no in-place form."""

    def __init__(self) -> None:
        import tensorflow as tf

        self.tf = tf
        resolver = tf.distribute.MultiWorkerMirroredStrategy().cluster_resolver
        size = resolver.cluster_spec().num_tasks("worker")
        super().__init__(resolver.task_id, size, lambda x: self._reduction(x, "Max", 1)().numpy())
        self.scope = tf.device(f"/job:worker/task:{self.rank}/device:CPU:0")
        self.scope.__enter__()

    def all_reduce(self, length: int) -> Case:
        call = self._reduction(values(length, self.scale), "Add", 1 + length)
        return self.returning(values(length, self.total_scale), call)

    def _reduction(self, x: np.ndarray, merge: str, key: int) -> Callable:
        tf = self.tf
        tensors = {"input": x, "group_size": self.size, "group_key": 77, "instance_key": key}
        arguments = {name: tf.constant(value) for name, value in tensors.items()}
        return lambda: tf.raw_ops.CollectiveReduceV2(**arguments, ordering_token=[], merge_op=merge, final_op="Id")


def join_eagermesh() -> Eagermesh:
    import eagermesh as em

    return Eagermesh(em.init())


@functools.cache
def join_encrypted(plain: Eagermesh) -> Eagermesh:
    """A second group of the same processes, which listen beyond loopback and so encrypt."""
    import eagermesh as em

    with socket.create_server((BEYOND_LOOPBACK.address, 0)) as free:
        addresses = plain.world.all_gather_object("{}:{}".format(*free.getsockname()))
    world = em.Context().enable_collective_ops(em.ServerDef({"worker": addresses}, "worker", plain.rank))
    if (links := ({*plain.world.transports.values()}, {*world.transports.values()})) != ({"tcp"}, {"tls"}):
        sys.exit(f"the groups' links are {links}, and not plain and encrypted TCP")
    return Eagermesh(world)


def measure(library: Workloads, workload: str, size: str, length: int) -> dict[str, float] | float:
    what = f"{workload} of {size}"
    if workload == "fresh_all_reduce":
        return paired(what, library.fresh_all_reduce(length), library.all_reduce(length))
    if workload == "encrypted_all_reduce":
        return paired(what, join_encrypted(library).all_reduce(length), library.all_reduce(length))
    return statistics.median(*take_turns(what, getattr(library, workload)(length)))


def main(job: Job) -> None:
    library = {"eagermesh": join_eagermesh, "gloo": Gloo, "tensorflow": TensorFlow}[job.library]()
    figures = {
        workload: {size: measure(library, workload, size, nbytes // 4) for size, nbytes in job.sizes.items()}
        for workload in job.workloads
    }
    if library.rank == 0:
        job.answer(figures)
    library.maximum(np.zeros(2))
    if job.library == "tensorflow":
        time.sleep(1)  # a slower rank may still be fetching its result from this one, and fails if it has gone
    if job.library != "eagermesh":
        os._exit(0)  # TensorFlow's server cannot be stopped, and PyTorch is slow to unload


if __name__ == "__main__":
    main(Job.from_command_line())
