"""One rank of a PyTorch job, which runs the eagermesh backend and Gloo by turns."""

import importlib
import os
import site
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.timing import MODEL, Case, Job, paired
from benchmarks.workloads import Workloads

TOKENS = 32
ROUNDS, UNTIMED_STEPS, TIMED_STEPS = 2, 2, 3  # DDP rearranges its buckets in the second step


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

    def train(self) -> tuple[list[float], list[float]]:
        """Each step's loss, and each timed step's microseconds on the slowest rank."""
        from transformers import AutoModelForCausalLM

        torch.manual_seed(self.rank)
        model = AutoModelForCausalLM.from_pretrained(MODEL).train()
        batch = torch.randint(model.config.vocab_size, (1, TOKENS))
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=self.group)
        optimizer, losses, times = torch.optim.SGD(model.parameters(), lr=1e-3), [], []
        for _ in range(UNTIMED_STEPS + TIMED_STEPS):
            dist.barrier(self.group)
            start = time.monotonic()
            optimizer.zero_grad()
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            times.append(float(self.maximum(np.array([time.monotonic() - start]))[0]) * 1e6)
            losses.append(loss.item())
        return losses, times[UNTIMED_STEPS:]


def ddp(ours: Torch, theirs: Torch) -> dict[str, float]:
    our_times, their_times = [], []
    for _ in range(ROUNDS):
        (our_losses, our_round), (their_losses, their_round) = ours.train(), theirs.train()
        if not np.allclose(our_losses, their_losses, rtol=1e-4):
            sys.exit(f"the losses are {our_losses}, but Gloo's are {their_losses}")
        our_times += our_round
        their_times += their_round
    our_time, their_time = statistics.median(our_times), statistics.median(their_times)
    return {"ours": our_time, "theirs": their_time, "ratio": their_time / our_time}


def main(job: Job) -> None:
    site.addsitedir(os.environ["BENCH_EAGERMESH_SITE"])  # this is the peer's Python
    importlib.import_module("eagermesh.torch")
    dist.init_process_group("eagermesh")
    ours, theirs = Torch(dist.group.WORLD), Torch(dist.new_group(backend="gloo"))
    if job.workloads == ["ddp"]:
        figures = {MODEL: ddp(ours, theirs)}
    else:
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
