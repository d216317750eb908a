"""One rank of a PyTorch job, which trains on the eagermesh backend and on Gloo by turns."""

import importlib
import os
import site
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import MODEL, Job

LAYERS, WIDTH, ROWS = 8, 1024, 4  # 32 MiB of weights, and so few rows that moving them outweighs using them
TOKENS = 32
ROUNDS, UNTIMED_STEPS = 2, 2  # DDP rearranges its buckets in the second step

Loss = Callable[[], torch.Tensor]


class Training(NamedTuple):
    build: Callable[[Any], tuple[nn.Module, Loss]]  # from a process group
    timed_steps: int


def perceptron() -> tuple[nn.Sequential, torch.Tensor]:
    """The same weights on every rank, and this rank's own batch."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
    return model, torch.randn(dist.get_world_size(), ROWS, WIDTH)[dist.get_rank()]


def replicated_perceptron(group: Any) -> tuple[nn.Module, Loss]:
    plain, batch = perceptron()
    model = DistributedDataParallel(plain, process_group=group)
    return model, lambda: (model(batch) - batch).square().sum()


def sharded_perceptron(group: Any) -> tuple[nn.Module, Loss]:
    (model, batch), mesh = perceptron(), DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, lambda: (model(batch) - batch).square().sum()


def language_model(group: Any) -> tuple[nn.Module, Loss]:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(dist.get_rank())
    plain = AutoModelForCausalLM.from_pretrained(MODEL).train()
    batch = torch.randint(plain.config.vocab_size, (1, TOKENS))
    model = DistributedDataParallel(plain, process_group=group)
    return model, lambda: model(batch, labels=batch).loss


TRAININGS = {
    "perceptron, DDP": Training(replicated_perceptron, 20),
    "perceptron, FSDP2": Training(sharded_perceptron, 20),
    f"{MODEL}, DDP": Training(language_model, 4),
}


def train(training: Training, group: Any) -> tuple[list[float], list[float]]:
    """Each step's loss, and each timed step's microseconds on the slowest rank."""
    model, compute_loss = training.build(group)
    optimizer, losses, times = torch.optim.SGD(model.parameters(), lr=1e-3), [], []
    for _ in range(UNTIMED_STEPS + training.timed_steps):
        dist.barrier(group)
        start = time.monotonic()
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        times.append((time.monotonic() - start) * 1e6)
        losses.append(loss.item())
    slowest = torch.tensor(times[UNTIMED_STEPS:])
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return losses, slowest.tolist()


def compare(name: str, training: Training, ours: Any, theirs: Any) -> dict[str, float]:
    our_times, their_times = [], []
    for _ in range(ROUNDS):
        (our_losses, our_round), (their_losses, their_round) = train(training, ours), train(training, theirs)
        if not np.allclose(our_losses, their_losses, rtol=1e-4):
            sys.exit(f"{name}: the losses are {our_losses}, but Gloo's are {their_losses}")
        our_times += our_round
        their_times += their_round
    our_time, their_time = statistics.median(our_times), statistics.median(their_times)
    return {"ours": our_time, "theirs": their_time, "ratio": their_time / our_time}


def main(job: Job) -> None:
    site.addsitedir(os.environ["BENCH_EAGERMESH_SITE"])  # this is the peer's Python
    importlib.import_module("eagermesh.torch")
    dist.init_process_group("eagermesh")
    ours, theirs = dist.group.WORLD, dist.new_group(backend="gloo")
    figures = {name: compare(name, training, ours, theirs) for name, training in TRAININGS.items()}
    if dist.get_rank() == 0:
        job.answer(figures)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Job.from_command_line())
