"""What each transport's survivors are told of a peer that dies, freezes, stalls, fails or aborts."""

import ctypes
import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives import mesh
from eagermesh.collectives.messages import message
from eagermesh.collectives.state.linker import Linker
from eagermesh.links import handshake
from eagermesh.links.transports import shm
from tests.support.processes import run_tasks, start_tasks, wait_until

pytestmark = pytest.mark.slow

# Any shorter, and a busy machine would raise false alarms.
SHORT_HEARTBEAT_SECS = 3


@pytest.fixture(params=["shm", "tcp", "grpc", "large"])
def env(request):
    """Nothing is owed to the heartbeat unless a test sets one."""
    links = {"EAGERMESH_MESH_RANKS": "1"} if request.param == "large" else {"EAGERMESH_TRANSPORT": request.param}
    return links | {"EAGERMESH_HEARTBEAT_TIMEOUT": "inf"}


def hasty(env):
    return env | {"EAGERMESH_HEARTBEAT_TIMEOUT": str(SHORT_HEARTBEAT_SECS)}


def strike_while_forming(victim, stage, blow):
    def strike():
        os.kill(os.getpid(), blow)

    def sockets(linker, purpose, *args, **options):
        if purpose == stage:
            strike()
        opened = open_sockets(linker, purpose, *args, **options)
        if f"after {purpose}" == stage:
            strike()
        return opened

    if int(os.environ["EAGERMESH_RANK"]) == victim:
        open_sockets, Linker.sockets = Linker.sockets, sockets
        if stage == "layout":
            mesh.agree_on_layout = lambda *args: strike()
    with pytest.raises(em.PeerLostError) as caught:
        em.init().barrier()
    return caught.value.ranks


@pytest.mark.parametrize(
    ("victim", "stage"), [(0, "notices"), (1, "notices"), (3, "notices"), (0, "after collectives"), (2, "layout")]
)
def test_a_kill_while_the_group_forms_is_named_by_every_survivor(env, victim, stage):
    with start_tasks(strike_while_forming, 4, victim, stage, signal.SIGKILL, env=env) as tasks:
        assert tasks.returncode(victim) == -signal.SIGKILL
        assert [tasks.result(rank) for rank in {0, 1, 2, 3} - {victim}] == [(victim,)] * 3


@pytest.mark.parametrize(("victim", "stage"), [(0, "notices"), (1, "after collectives")])
def test_a_freeze_while_the_group_forms_is_named_by_every_survivor(env, victim, stage):
    with start_tasks(strike_while_forming, 3, victim, stage, signal.SIGSTOP, env=hasty(env)) as tasks:
        assert [tasks.result(rank) for rank in {0, 1, 2} - {victim}] == [(victim,)] * 2


def freeze_halfway_through(exchange):
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(60)  # the signal may go to another thread, and stop this one a moment later

    if os.environ["EAGERMESH_RANK"] == "0":
        if exchange == "handshake":
            handshake.admit = partial(admit_with, freeze, handshake.admit)
        else:
            shm.Offer = lambda *args: freeze()
    began = time.monotonic()
    with pytest.raises(em.PeerLostError) as caught:
        em.init().barrier()
    return caught.value.ranks, time.monotonic() - began < handshake.HANDSHAKE_SECS


def admit_with(freeze, admit, sock, *args):
    return admit(SimpleNamespace(settimeout=sock.settimeout, sendall=sock.sendall, recv=lambda _: freeze()), *args)


@pytest.mark.parametrize("exchange", ["handshake", "offer of memory"])
def test_a_freeze_halfway_through_opening_a_link_is_found_by_the_heartbeat(exchange):
    with start_tasks(freeze_halfway_through, 2, exchange, env=hasty({"EAGERMESH_TRANSPORT": "shm"})) as tasks:
        assert tasks.result(1) == ((0,), True)


def form_late_beside_a_frozen_rank(late_rank, is_reached_first):
    """The punctual rank gives up at a later stage of forming if it reached rank 0 before that froze."""
    rank, punctual_rank = int(os.environ["EAGERMESH_RANK"]), 3 - late_rank

    def connect(self, linker, *args):
        if rank == late_rank:
            time.sleep(SHORT_HEARTBEAT_SECS - 0.5)
        elif rank == 0 and is_reached_first:
            wait_until(lambda: linker.switchboard.has(f"{linker.key}/notices/{punctual_rank}/0"))
        elif rank == punctual_rank and not is_reached_first:
            time.sleep(0.3)
        return connect_at_once(self, linker, *args)

    connect_at_once, mesh.Mesh._connect = mesh.Mesh._connect, connect
    return strike_while_forming(0, "notices", signal.SIGSTOP)


@pytest.mark.parametrize("is_reached_first", [False, True])
@pytest.mark.parametrize("late_rank", [1, 2])
def test_a_rank_that_left_on_finding_a_freeze_is_not_blamed_by_a_slower_one(env, late_rank, is_reached_first):
    with start_tasks(form_late_beside_a_frozen_rank, 3, late_rank, is_reached_first, env=hasty(env)) as tasks:
        assert [tasks.result(rank) for rank in (1, 2)] == [(0,), (0,)]


def reduce_until_lost():
    world, x = em.init(), np.zeros(16_000_000, "f4")
    with pytest.raises(em.PeerLostError) as caught:
        while True:
            world.all_reduce(x, out=x)
            print("reducing")
    return caught.value.ranks, str(caught.value)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_freeze_in_a_large_call_is_named_with_the_setting_that_limits_it(env, victim):
    with start_tasks(reduce_until_lost, 3, env=hasty(env)) as tasks:
        tasks.wait_for_output(victim, "reducing")
        os.kill(tasks.pids[victim], signal.SIGSTOP)
        for rank in {0, 1, 2} - {victim}:
            ranks, text = tasks.result(rank)
            assert ranks == (victim,) and "EAGERMESH_HEARTBEAT_TIMEOUT" in text


def hold_the_gil():
    ctypes.PyDLL(None).sleep(2 * SHORT_HEARTBEAT_SECS)


def straggle(while_forming):
    def sockets(*args, **options):
        Linker.sockets = open_sockets
        hold_the_gil()
        return open_sockets(*args, **options)

    if while_forming and os.environ["EAGERMESH_RANK"] == "0":
        open_sockets, Linker.sockets = Linker.sockets, sockets
    world = em.init()
    if world.rank == 0 and not while_forming:
        hold_the_gil()
    x = np.arange(2_000_000) + world.rank
    passed = world.sendrecv(x, (world.rank + 1) % 3, (world.rank - 1) % 3)
    return int(passed[0]), int(world.all_reduce(x)[-1])


@pytest.mark.parametrize("while_forming", [False, True])
def test_a_rank_that_holds_the_gil_past_the_heartbeat_timeout_is_waited_for(env, while_forming):
    assert run_tasks(straggle, 3, while_forming, env=hasty(env)) == [(2, 6_000_000), (0, 6_000_000), (1, 6_000_000)]


def send_to_all_and_exit():
    world = em.init()
    lengths = [3, 3_000_000, 0, 70_000]
    if world.rank == 0:
        for rank in (1, 2):
            for length in lengths:
                world.send(np.arange(length) + rank, rank)
        return None
    wait_until(lambda: world.state.roster.departures)
    for length in lengths:
        np.testing.assert_array_equal(world.recv(0), np.arange(length) + world.rank)
    time.sleep(1)  # a departure that was taken for a death would by now interrupt the exchange
    return world.sendrecv(world.rank, 3 - world.rank, 3 - world.rank)


def test_a_clean_exit_delivers_its_sends_and_disturbs_no_other_pair(env):
    assert run_tasks(send_to_all_and_exit, 3, env=env) == [None, 2, 1]


def start_every_kind_of_wait(world, absent):
    """Each waits for the absent rank."""
    message.BUFFER_LIMIT = 1 << 20
    later = world.background
    return {
        "collective": later.all_reduce(np.ones(3)),
        "queued collective": later.barrier(),
        "named collective": later.all_reduce(np.ones(3), name="loss"),
        "recv": later.recv(absent),
        "send": later.send(np.ones(8_000_000), absent),
        "sendrecv": later.sendrecv(np.ones(8_000_000), absent, absent, tag=1),
    }


def wait_for_a_rank_that_raises(folder):
    world = em.init()
    world.barrier()
    if world.rank == 0:
        wait_until(lambda: len(list(folder.iterdir())) == 2)
        raise ValueError("no more data")
    waits = start_every_kind_of_wait(world, 0)
    (folder / str(world.rank)).touch()
    return {kind: (future.exception().ranks, str(future.exception())) for kind, future in waits.items()}


def test_an_uncaught_exception_reaches_every_waiter_with_its_rank_and_message(env, tmp_path):
    with start_tasks(wait_for_a_rank_that_raises, 3, tmp_path, env=env) as tasks:
        assert tasks.returncode(0) == 1
        for rank in (1, 2):
            for kind, (ranks, text) in tasks.result(rank).items():
                assert ranks == (0,) and "failed with ValueError: no more data, after 1 collective" in text, kind


def wait_for_a_rank_that_aborts(folder):
    world = em.init()
    if world.rank == 0:
        wait_until(lambda: len(list(folder.iterdir())) == 3)
        world.abort("bad batch")
        wait_until(lambda: not list(folder.iterdir()))  # so that it is not this rank's exit that wakes them
        return []
    waits = [*start_every_kind_of_wait(world, 0).values(), world.background.recv_any("never")]
    blocking = {1: world.barrier, 2: lambda: world.recv(0, "never"), 3: lambda: world.send(np.ones(8_000_000), 0)}
    (folder / str(world.rank)).touch()
    with pytest.raises(em.AbortedError) as caught:
        blocking[world.rank]()
    errors = [caught.value, *(future.exception() for future in waits)]
    (folder / str(world.rank)).unlink()
    return errors


def test_abort_wakes_every_kind_of_waiter(env, tmp_path):
    _, *waiters = run_tasks(wait_for_a_rank_that_aborts, 4, tmp_path, env=env)
    for errors in waiters:
        assert [(type(error), "aborted the group: bad batch" in str(error)) for error in errors] == [
            (em.AbortedError, True)
        ] * 8, errors


def shrink_a_generation_that_formed_on_some_ranks_only():
    def agree_and_fail(*args):
        mesh.agree_on_layout = agree
        agree(*args)
        raise em.PeerLostError("a rank died before its last word to this one", [2])

    world = em.init()
    if world.rank == 1:
        agree, mesh.agree_on_layout = mesh.agree_on_layout, agree_and_fail
    else:
        world = world.rejoin()
        with pytest.raises(em.PeerLostError):
            world.barrier()
        with pytest.raises(em.AbortedError, match=r"rank 1 .*call rejoin\(\)"):
            world.shrink()
    world = world.rejoin()
    return world.generation, world.all_reduce(world.rank)


def test_shrink_does_not_wait_for_a_rank_that_is_still_rejoining():
    assert run_tasks(shrink_a_generation_that_formed_on_some_ranks_only, 3) == [(2, 3)] * 3
