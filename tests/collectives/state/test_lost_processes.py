"""Deaths, freezes, interrupts and forks, among real processes."""

import functools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import eagermesh as em
from tests.support.processes import run_tasks, start_tasks, wait_until

pytestmark = pytest.mark.slow


def reduce_until_it_fails(victim, length):
    world = em.init()
    x = np.zeros(length, "f4")
    try:
        if world.rank == victim and not length:
            os._exit(1)
        while True:
            world.all_reduce(x, out=x)
            print("reducing")
    except em.PeerLostError as error:
        noticed = time.time()
        with pytest.raises(em.PeerLostError):
            world.barrier()
        return error.ranks, noticed


@pytest.mark.parametrize(("victim", "length"), [(0, 16_000_000), (2, 0)])
def test_a_death_reaches_every_survivor(transport, victim, length):
    with start_tasks(reduce_until_it_fails, 4, victim, length, env={"EAGERMESH_TRANSPORT": transport}) as tasks:
        if length:
            tasks.wait_for_output(victim, "reducing")
            os.kill(tasks.pids[victim], signal.SIGKILL)
        tasks.returncode(victim)
        died = time.time()
        for rank in {0, 1, 2, 3} - {victim}:
            ranks, noticed = tasks.result(rank)
            assert ranks == (victim,) and noticed - died < 2


def wait_for_messages_while_a_child_lives_on():
    world = em.init()
    if world.rank == 2 and os.fork() == 0:
        time.sleep(5)
        os._exit(0)
    world.barrier()
    if world.rank == 2:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(em.PeerLostError) as caught:
        world.recv(world.rank + 1)  # rank 0 waits for a rank that is alive
    waited = time.monotonic() - start
    world.send(world.rank, 1 - world.rank, "after") if world.rank == 0 else world.recv(0, "after")
    return caught.value.ranks, waited < 2


def test_a_forked_child_does_not_hide_a_death_from_receivers(transport):
    with start_tasks(wait_for_messages_while_a_child_lives_on, 3, env={"EAGERMESH_TRANSPORT": transport}) as tasks:
        assert tasks.result(0) == tasks.result(1) == ((2,), True)


def fork_and_carry_on():
    world = em.init()
    x = world.empty(100_000, "i8")
    x[:] = world.rank + 1
    world.all_reduce(x)
    if (child := os.fork()) == 0:
        for call in (lambda: world.all_reduce(x), lambda: world.send(x[:1], 0), lambda: world.recv(0)):
            with pytest.raises(em.AbortedError, match="spawn"):
                call()
        x = None
        world.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    return np.unique(world.all_reduce(x, out=x)).tolist()


def test_a_forked_child_can_neither_use_nor_harm_the_group():
    assert run_tasks(fork_and_carry_on, 2) == [[3], [3]]


def be_interrupted():
    world = em.init()
    world.barrier()
    if world.rank == 0:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            world.recv(1)
        world.send(1, 1)
        assert world.recv(1) == 2
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            world.barrier()
        world.send(3, 1)
    else:
        world.send(world.recv(0) + 1, 0)
        world.recv(0)
        wait_until(lambda: world.state.roster.endings)
    with pytest.raises(em.AbortedError) as caught:
        world.barrier()
    return str(caught.value)


def test_ctrl_c_ends_a_collectives_generation_but_not_a_recvs(transport):
    for message in run_tasks(be_interrupted, 2, env={"EAGERMESH_TRANSPORT": transport}):
        assert "rank 0 was interrupted inside a collective by KeyboardInterrupt" in message


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(") ")[2].startswith("T")


def freeze_a_writer(shared):
    """Rank 1 is frozen in the middle of its slice, and woken after rank 0 has given up and reused its array."""
    world = em.init()
    length = 16_000_000
    x = (world.empty if shared else np.empty)(length, "f4")
    pid = world.broadcast(os.getpid(), root=1)
    # In either call, rank 1 writes 2 to the last third of rank 0's array.
    call = functools.partial(world.all_reduce, x, out=x) if shared else functools.partial(world.broadcast, x, 1, out=x)
    if world.rank == 1:
        with pytest.raises(em.Error):
            while True:
                x[:] = 1 if shared else 2
                call()
        world.send(0, 0)
        return None

    def freeze_once_it_writes():
        while x[2 * length // 3 + 1000] != 2:
            pass
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: is_stopped(pid))
        if x[-1] == 2:  # too late this time
            os.kill(pid, signal.SIGCONT)

    with pytest.raises(em.DeadlineError):
        for _ in range(200):
            x[:] = 1
            freezer = threading.Thread(target=freeze_once_it_writes)
            freezer.start()
            call(timeout=1.5)
            freezer.join()
    x[:] = -1
    os.kill(pid, signal.SIGCONT)
    world.recv(1)
    return int((x != -1).sum())


@pytest.mark.parametrize("shared", [False, True])
def test_a_frozen_peer_that_wakes_cannot_write_to_the_callers_array(shared):
    assert run_tasks(freeze_a_writer, 2, shared)[0] == 0


def send_and_exit():
    world = em.init()
    if world.rank == 0:
        world.send(np.arange(4_000_000), 1)
        return None
    wait_until(lambda: world.state.roster.departures)
    return np.array_equal(world.recv(0), np.arange(4_000_000))


def test_exit_without_close_delivers_completed_sends(transport):
    assert run_tasks(send_and_exit, 2, env={"EAGERMESH_TRANSPORT": transport})[1]


def freeze_a_receiver():
    """Rank 1 is frozen while it pulls a message, and woken after the sender has reused its array."""
    world = em.init()
    length, pid = 16_000_000, world.broadcast(os.getpid(), root=1)
    if world.rank == 1:
        out = np.zeros(length, "i8")

        def freeze_once_it_reads():
            while not out[100_000]:
                pass
            os.kill(pid, signal.SIGSTOP)

        threading.Thread(target=freeze_once_it_reads).start()
        world.send(0, 0)
        return np.array_equal(world.recv(0, out=out), np.arange(length))
    x = np.arange(length)
    world.recv(1)
    world.send(x, 1)
    x[:] = -1
    wait_until(lambda: is_stopped(pid))
    os.kill(pid, signal.SIGCONT)
    return None


def test_a_send_returns_though_its_receiver_freezes_and_the_message_stays_whole():
    assert run_tasks(freeze_a_receiver, 2)[1]
