"""Jobs that lose ranks. Every rank runs the function that the command line names."""

import gc
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import eagermesh as em
import eagermesh.torch

TASK = int(os.environ["RANK"])
TIMEOUT = timedelta(seconds=1000)  # longer than the test, so that no timeout releases anyone


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def check_group(tasks):
    """The default group, its store and new subgroups all work among these tasks."""
    rank, size = tasks.index(TASK), len(tasks)
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, size, "eagermesh")
    for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
        seen = [torch.zeros(1) for _ in tasks]
        dist.all_gather(seen, torch.tensor([float(TASK)]), group)
        assert torch.cat(seen).tolist() == tasks
        dist.barrier()


def losing(task):
    """Kills the task once every rank has finished its calls so far."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, TASK)
    victim = gathered.index(task)
    if task != TASK:
        return dist.send(torch.ones(1), victim, tag=99)
    for rank in set(range(len(gathered))) - {victim}:
        dist.recv(torch.ones(1), rank, tag=99)
    die()


def lose(task):
    with pytest.raises(RuntimeError):
        losing(task)
        dist.barrier()


def held():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def down_to_one():
    """Of 5 ranks. Each survivor waits somewhere else when the first dies."""
    dist.init_process_group("eagermesh", timeout=TIMEOUT)
    model = torch.nn.Linear(2, 1, bias=False)
    pair, far = dist.new_group([1, 2]), dist.new_group([1, 3])
    stale = DistributedDataParallel(model, process_group=pair) if TASK in (1, 2) else None
    loss = stale and stale(torch.ones(2)).sum()  # rank 1 never gets to its backward pass
    losing(0)
    with pytest.raises(RuntimeError) as caught:
        if TASK == 1:
            dist.irecv(torch.ones(1), 2), dist.all_reduce(torch.ones(1), async_op=True)  # and nothing waits for them
            dist.recv(torch.ones(1), 0)
        elif TASK == 2:
            loss.backward()
        elif TASK == 3:
            dist.recv(torch.ones(1), 1, far)
        else:
            dist.new_group([1, 4])
    assert ("rank 0" if TASK == 1 else "called eagermesh.torch.shrink() after losing rank 0") in str(caught.value)
    assert eagermesh.torch.shrink() is dist.group.WORLD
    check_group([1, 2, 3, 4])
    wrapped = DistributedDataParallel(model)
    model.zero_grad()
    wrapped(torch.full((2,), float(TASK))).sum().backward()
    assert model.weight.grad.tolist() == [[2.5, 2.5]]
    if stale:
        with pytest.raises(RuntimeError):
            stale(torch.ones(2)).sum().backward()

    # Task 2 dies between the election and the new store, which it would have hosted.
    with pytest.raises(RuntimeError):
        losing(1)
        dist.new_group()
    if TASK == 2:
        dist.TCPStore = lambda *args, **options: die()
    eagermesh.torch.shrink()
    check_group([3, 4])
    with pytest.raises(em.PeerLostError):
        losing(4)
        dist.new_group()
    with pytest.raises(em.DeadlineError, match="rejoin"):
        eagermesh.torch.rejoin(timeout=timedelta(seconds=0.2))
    eagermesh.torch.shrink()
    check_group([3])


def resharding():
    """Of 3 ranks under FSDP2. The survivors load a checkpoint, and must end where one process alone would."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def build(seed, group=None):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 4))
        for module in (model[0], model) if group else ():
            fully_shard(module, mesh=dist.DeviceMesh.from_group(group, "cpu"))
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train(model, optimizer, rows):
        optimizer.zero_grad()
        (model(rows) - rows).square().mean().backward()
        optimizer.step()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    batch, alone = torch.linspace(-1, 1, 24).reshape(6, 4), build(0)
    for _ in range(2):
        train(*alone, batch)
    dist.init_process_group("eagermesh", timeout=TIMEOUT)
    count = torch.compile(lambda: torch.ones(()) * dist.get_world_size(), backend="eager", fullgraph=True)
    assert count() == 3
    train(*(lost := build(0, dist.group.WORLD)), batch[TASK::3])
    dcp.save(state_of(*lost), checkpoint_id="saved")
    with pytest.raises(RuntimeError, match="rank 0"):
        losing(0)
        train(*lost, batch[TASK::3])
    for seed in 1, 2:  # PyTorch takes the two meshes for one, though their groups have different names
        world = eagermesh.torch.shrink()
        model, optimizer = build(seed, dist.new_group() if seed == 1 else world)
        dcp.load(state := state_of(model, optimizer), checkpoint_id="saved")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        train(model, optimizer, batch[dist.get_rank() :: 2])
        for got, expected in zip(model.parameters(), alone[0].parameters(), strict=True):
            torch.testing.assert_close((got + 0).full_tensor(), expected)
        dist.barrier()
    assert count() == 2


def nothing_leaks():
    """Of 2 ranks, which lose nobody."""
    with pytest.raises(em.ConfigError, match="there is none"):
        eagermesh.torch.shrink()
    dist.init_process_group("eagermesh", timeout=TIMEOUT)
    with pytest.raises(em.InvalidArgumentError, match="timeout"):
        eagermesh.torch.shrink(timeout=-1)

    def cycle(change):
        change()
        group = dist.new_group()
        DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)(torch.ones(2)).sum().backward()
        dist.barrier()

    cycle(eagermesh.torch.shrink)
    cycle(eagermesh.torch.rejoin)
    before = held()
    for change in [eagermesh.torch.shrink, eagermesh.torch.rejoin] * 2:
        cycle(change)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    sys.excepthook(ValueError, ValueError("one prefix"), None)
    dist.barrier()
    dist.destroy_process_group()
    eventually(lambda: not [each for each in threading.enumerate() if each.name.startswith("eagermesh")])
    eventually(lambda: (gc.collect(), not listening())[1])
    dist.init_process_group("eagermesh")
    check_group([0, 1])


def listening():
    sockets = {os.path.realpath(path).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    return [row[1] for row in rows if row[3] == "0A" and row[9] in sockets]


def restarts():
    """Of 3 ranks, with a group from em.init() too. Task 0 is waited for, and then task 2 is taken back later."""
    mark = Path(f"started-{TASK}")
    is_restarted = mark.exists()
    mark.touch()
    world = em.init()
    dist.init_process_group("eagermesh", timeout=TIMEOUT)
    if not is_restarted:
        lose(0)
        world = world.rejoin()
        eagermesh.torch.rejoin()
    if not (is_restarted and TASK == 2):
        check_group([0, 1, 2])
        lose(2)
        eagermesh.torch.shrink()
        check_group([0, 1])
        world = world.rejoin()
        eventually(lambda: eagermesh.torch.waiting_tasks() == [world.tasks[2]])
        dist.barrier()
        eagermesh.torch.rejoin()
    check_group([0, 1, 2])
    assert world.all_gather(TASK).tolist() == [0, 1, 2]


def both_apis():
    """Of 2 ranks, under either launcher."""
    for is_ours_first in (True, False):
        world = em.init() if is_ours_first else None
        dist.init_process_group("eagermesh", timeout=TIMEOUT)
        world = world or em.init()
        x = torch.tensor([TASK + 1.0])
        work = dist.all_reduce(x, async_op=True)
        assert world.all_reduce(torch.tensor(TASK + 10)).item() == 21
        assert work.wait() and x.item() == 3
        if dist.is_torchelastic_launched():
            with pytest.raises(em.ConfigError, match="eagermesh run"):
                eagermesh.torch.rejoin()
        eagermesh.torch.shrink()
        if is_ours_first:
            world.close()
            check_group([0, 1])
        dist.destroy_process_group()
        if not is_ours_first:
            assert world.all_reduce(1) == 2
            world.close()


globals()[sys.argv[1]]()
if dist.is_initialized():
    dist.destroy_process_group()
print(f"task {TASK} passed\n", end="", flush=True)
