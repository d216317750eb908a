"""One of three ranks that check what the backend promises beyond Gloo's answers, and print each check that holds."""

import gc
import inspect
import itertools
import os
import pickle
import signal
import threading
import tracemalloc
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel

import eagermesh as em
import eagermesh.torch
from tests.support.processes import wait_until

dist.init_process_group("eagermesh")
rank = dist.get_rank()


def own(length=4):
    return torch.arange(length, dtype=torch.float32) + rank


def total(length=4):
    return 3 * torch.arange(length, dtype=torch.float32) + 3


def next_line():
    """How an error names the line after the caller's."""
    return rf"\(called at {__file__}:{inspect.currentframe().f_back.f_lineno + 1}\)"


def threads():
    return {thread.name for thread in threading.enumerate()}


def sockets():
    return {link for path in Path("/proc/self/fd").iterdir() if "socket:" in (link := os.path.realpath(path))}


def only_loopback():
    inodes = {link.rpartition("[")[2][:-1] for link in sockets()}
    rows = [line.split() for table in ("tcp", "tcp6") for line in Path("/proc/net", table).read_text().splitlines()]
    hosts = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]
    assert hosts and all(host.endswith("0100007F") for host in hosts), hosts
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(rank), str(rank), "3"]


def no_copy_and_no_thread():
    tensor, each = own(3 << 18).bfloat16().requires_grad_(), [torch.empty(3 << 18).bfloat16() for _ in range(3)]
    joined, before = torch.cat(each), threads()
    tracemalloc.start()
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 1)
    dist.all_gather(each, tensor)
    dist.all_gather_single(joined, tensor)
    dist.all_to_all_single(each[0], tensor)
    dist.reduce_scatter(tensor, each)
    dist.reduce_scatter_single(tensor, joined)
    assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 2
    tracemalloc.stop()
    if rank == 0:
        dist.send(own(), 1)
    elif rank == 1:
        dist.recv(own(), 0)
    assert threads() <= before
    joined.untyped_storage().resize_(0)


def order():
    tensor, each = own(), [torch.zeros(8)[::2] for _ in range(3)]
    first = dist.all_reduce(tensor, async_op=True)
    second = dist.all_gather(each, tensor, async_op=True)
    doubled = second.get_future().then(lambda future: 2 * future.value()[2])
    dist.all_reduce(each[0])
    assert torch.equal(each[0], 3 * total()) and torch.equal(doubled.wait(), 2 * total())
    assert first.is_completed() and first.is_success() and first.result()[0] is tensor


def callbacks():
    """Rank 0 adds its callbacks early. The others add them late, in the opposite order, so they run at once."""

    def follow(work, value):
        def reduce(_):
            dist.all_reduce(tensor := own() * value)
            return tensor

        def reduce_again(done):
            return dist.all_reduce(done.value(), async_op=True).get_future().wait()[0]

        if rank:
            work.get_future().wait()
        return work.get_future().then(reduce).then(reduce_again)

    if rank:
        dist.recv(own(), 0)
    works = {value: dist.barrier(async_op=True) for value in (1, 100)}
    futures = {value: follow(works[value], value) for value in sorted(works, reverse=bool(rank))}
    for peer in () if rank else (1, 2):
        dist.send(own(), peer)
    for value, future in futures.items():
        assert torch.equal(future.wait(), 3 * total() * value)


def power_sgd():
    torch.manual_seed(0)
    net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)])
    model = DistributedDataParallel(net, bucket_cap_mb=0.01)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    torch.manual_seed(rank)
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
        dist.all_gather(replicas := [torch.empty_like(gradient) for _ in range(3)], gradient)
        assert gradient.any() and all(torch.equal(gradient, replica) for replica in replicas)


def pending_views():
    def negated():
        view = torch.complex(own(), own()).conj().imag
        assert view.is_neg()
        return view

    dist.all_reduce(tensor := negated(), ReduceOp.MAX)
    assert torch.equal(tensor, -torch.arange(4.0))
    dist.broadcast(tensor := negated() if rank else own(), 1, async_op=True).wait()
    assert torch.equal(tensor, -torch.arange(4.0) - 1)
    dist.all_gather(each := [negated(), own(), negated()], negated())
    assert torch.equal(sum(each), -total())
    sent = dist.isend(negated(), (rank + 1) % 3)
    dist.recv(tensor := negated(), (rank - 1) % 3)
    assert sent.wait() and torch.equal(tensor, -torch.arange(4.0) - (rank - 1) % 3)

    world = dist.group.WORLD.group
    assert world.all_reduce(negated()).tolist() == (-total()).tolist()
    assert world.all_reduce({"z": torch.tensor([1 + 2j]).conj()})["z"].tolist() == [3 - 6j]
    assert torch.equal(world.all_reduce(own(), out=negated()), total())


def subgroups():
    for _ in range(2):
        pair, alone = dist.new_group([0, 2]), dist.new_group([1])
        group, tensor = alone if rank == 1 else pair, own()
        dist.all_reduce(tensor, group=group)
        assert torch.equal(tensor, own() if rank == 1 else 2 * torch.arange(4.0) + 2)
        assert dist.get_rank(pair) == [0, -1, 1][rank] and dist.get_backend(group) == "eagermesh"
        if rank == 2:
            dist.send(own(), 0, pair)
        elif rank == 0:
            assert dist.recv(tensor, group=pair) == 2 and torch.equal(tensor, own() + 2)
        dist.destroy_process_group(group)


def refusals():
    cases = {
        r"shape \(4,\) on rank 0": lambda: dist.all_reduce(own(4 + rank)),
        r"shape \(2, 3\) on rank 0": lambda: dist.all_reduce(torch.ones((3, 2) if rank else (2, 3))),
        r"shape \(2, 4\) on rank 0": lambda: dist.all_reduce(torch.ones(8 if rank else (2, 4)), async_op=True).wait(),
        r"shape \(2, 5\) on rank 0": lambda: dist.broadcast(torch.ones((5, 2) if rank else (2, 5)), 0),
        r"shape \(2, 6\) on rank 0": lambda: dist.reduce(torch.ones((6, 2) if rank else (2, 6)), 0),
        "AVG is not supported for dtype int64": lambda: dist.all_reduce(own().long(), ReduceOp.AVG),
        "BAND is not supported for dtype float32": lambda: dist.all_reduce(own(), ReduceOp.BAND),
        "PREMUL_SUM is not supported": lambda: dist.all_reduce(own(), dist._make_nccl_premul_sum(2.0)),
        "cannot reduce dtype torch.float8": lambda: dist.all_reduce(own().to(torch.float8_e5m2)),
        "on the CPU": lambda: dist.broadcast(own().to_sparse() if rank else own(), 0),
        "bor.* on rank 0": lambda: dist.all_reduce(own().int(), ReduceOp.BAND if rank else ReduceOp.BOR),
        "rank 1 sends 5 elements": lambda: dist.all_gather([own() for _ in range(3)], own(4 + rank)),
        "do not split evenly": lambda: dist.all_to_all_single(own(), own(), async_op=True).wait(),
    }
    for words, call in cases.items():
        with pytest.raises(RuntimeError, match=words) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), em.MismatchError | em.InvalidArgumentError)
    dist.all_reduce(tensor := own())
    assert torch.equal(tensor, total())


def misfits():
    """A message that is refused changes nothing, and waits for a receive that fits."""
    before = (rank - 1) % 3
    receives = dist.recv, lambda tensor, src: dist.irecv(tensor, src).wait()
    for receive, src in itertools.product(receives, (before, None)):
        sent = dist.isend(own(), (rank + 1) % 3)
        for tensor in torch.zeros(5), torch.zeros(3), torch.zeros(10)[::2], torch.zeros(4).int():
            with pytest.raises(em.MismatchError, match="can still be received"):
                receive(tensor, src)
            assert not tensor.any()
        receive(tensor := torch.zeros(2, 2).T, src)
        assert sent.wait() and torch.equal(tensor.flatten(), torch.arange(4.0) + before)


def lines():
    differs = r"shape \(4,\) on rank 0, \(5,\) on rank 1.*"
    with pytest.raises(em.MismatchError, match=differs + next_line()):
        dist.all_reduce(own(4 + rank))
    line = next_line()
    work = dist.all_reduce(own(4 + rank), async_op=True)
    future = work.get_future()
    for wait in work.wait, future.wait, future.then(lambda done: done.value()).wait:
        with pytest.raises(em.MismatchError, match=differs + line):
            wait()
    remains = weakref.ref(future)
    del work, future, wait
    wait_until(lambda: gc.collect() is not None and not remains())
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        dist.barrier(async_op=True).get_future().then(lambda _: 1 / 0).wait()
    with pytest.raises(TypeError, match=r"broadcast takes .* not \(Tensor, str\)"):
        dist.group.WORLD.broadcast(own(), "first")

    group = dist.new_group()
    line = next_line()
    dist.all_reduce(own(4 + rank), group=group, async_op=True).is_completed()
    wait_until(lambda: not group.group.participant.is_busy)
    with pytest.raises(em.MismatchError, match=differs + line):
        dist.destroy_process_group(group)

    for register in (
        lambda model: None,
        lambda model: model.register_comm_hook(None, default_hooks.fp16_compress_hook),
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS),
    ):
        register(model := DistributedDataParallel(torch.nn.Linear(3 + rank, 1), init_sync=False))
        with pytest.raises(RuntimeError, match=differs + next_line()):
            model(own(3 + rank)).sum().backward()


def profiles():
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor := own())
        model(own()).sum().backward()
        if rank:
            dist.recv(own(), 0)
        work = dist.broadcast(own(), 1, async_op=True)
        with torch.profiler.record_function("meanwhile"):
            for peer in () if rank else (1, 2):
                dist.send(own(), peer)
        work.wait()
    events = {event.name: event for event in reversed(profile.events())}
    assert sum(event.name == "eagermesh:all_reduce" for event in profile.events()) == 2
    assert events["c10d::allreduce_"].structured_input_shapes == [[[4]]] and torch.equal(tensor, total())
    assert ("eagermesh:recv" if rank else "eagermesh:send") in events
    assert rank or events["eagermesh:broadcast"].time_range.end > events["meanwhile"].time_range.start


def interrupts():
    if rank == 0:
        future = dist.barrier(async_op=True).get_future()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            future.wait()
        for peer in 1, 2:
            dist.send(own(), peer)
        future.wait()
    else:
        dist.recv(own(), 0)
        dist.barrier()


def coalescing():
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.all_reduce(first := own())
        dist.broadcast(second := own(), 2, async_op=True)
    manager.wait()
    assert torch.equal(first, total()) and torch.equal(second, torch.arange(4.0) + 2)


def splitting_and_merging():
    world = dist.group.WORLD
    part = world.split_group([2, 0], group_name="ends")
    if rank == 1:
        assert part is None
    else:
        part.allreduce(tensor := own()).wait()
        assert torch.equal(tensor, 2 * torch.arange(4.0) + 2) and (part.rank(), part.group_name) == (rank // 2, "ends")
        part.shutdown()
    merged = world.merge_remote_group(dist.PrefixStore("merging", world.get_group_store()), 3)
    merged.allreduce(tensor := own()).wait()
    assert torch.equal(tensor, total())
    merged.shutdown()


def timeouts():
    group = dist.new_group()
    if rank == 0:
        work = dist.irecv(tensor := own(), 1)
        with pytest.raises(em.DeadlineError, match="still going on"):
            work.wait(timedelta(milliseconds=20))
        with pytest.raises(em.DeadlineError, match=r"barrier #1 timed out on rank 0 after 0\.05 s.* a longer timeout"):
            dist.barrier(group, timeout=timedelta(milliseconds=50))
    dist.barrier()
    if rank == 1:
        dist.send(own(), 0)
    elif rank == 0:
        assert work.wait() and torch.equal(tensor, own() + 1)
    brief = dist.new_group([rank], timedelta(milliseconds=50), use_local_synchronization=True)
    with pytest.raises(em.DeadlineError, match=r"after 0\.05 s"):
        brief.recv([own()], 0, 0).wait()
    for change, seconds in (brief.set_timeout, 0.02), (lambda new: _set_pg_timeout(new, brief), 0.03):
        change(timedelta(seconds=seconds))
        with pytest.raises(em.DeadlineError, match=f"after {seconds} s"):
            brief.recv([own()], 0, 0).wait()


def another_init():
    def end():
        work = dist.all_reduce(tensor := own(), async_op=True)
        future = work.get_future()
        dist.destroy_process_group()
        assert torch.equal(future.wait()[0], total()) and torch.equal(tensor, total())
        gc.collect()

    end()
    before = sockets()
    dist.init_process_group("eagermesh")
    dist.new_group()
    end()
    wait_until(lambda: len(sockets()) <= len(before))
    wait_until(lambda: threads() == {"MainThread"})
    dist.init_process_group("eagermesh")


def dead_peer():
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    for _ in range(2):
        model(own()).sum().backward()
    loss = model(own()).sum()
    if rank == 2:
        dist.recv(own(), 0)
        dist.recv(own(), 1)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.send(own(), 2)
    with pytest.raises(RuntimeError, match=r"PeerLostError.*rank 2.*" + next_line()):
        loss.backward()
    with pytest.raises(em.PeerLostError, match=next_line()) as caught:
        dist.all_reduce(own())
    assert 2 in caught.value.ranks
    dist.destroy_process_group()


for check in (
    *(only_loopback, no_copy_and_no_thread, order, callbacks, power_sgd, pending_views),
    *(subgroups, refusals, misfits, lines, profiles, coalescing, splitting_and_merging),
    *(interrupts, timeouts, another_init, dead_peer),
):
    check()
    print("passed", check.__name__, flush=True)
