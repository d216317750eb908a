"""Losses and elections in groups that link lazily, among real processes."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives.generations import canvass
from eagermesh.collectives.mesh import Mesh
from eagermesh.collectives.state.linker import Linker
from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.relay.graph import watched_by
from eagermesh.links.switchboard import Switchboard
from eagermesh.server.membership.elections import ElectionService
from tests.support.hosts import separate_hosts
from tests.support.processes import run_tasks, start_tasks, wait_until
from tests.support.reference import assert_same_bits, awkward_values, reduced

pytestmark = pytest.mark.slow

SIZE = 8
STRANGER = 5  # to rank 0
LARGE = {"EAGERMESH_MESH_RANKS": "1", "EAGERMESH_TRANSPORT": "tcp", "EAGERMESH_HEARTBEAT_TIMEOUT": "inf"}
HASTY = LARGE | {"EAGERMESH_HEARTBEAT_TIMEOUT": "4"}


def own_rank():
    return int(os.environ["EAGERMESH_RANK"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def members_of(world):
    return world.all_gather(own_rank()).tolist()


def all_but(*ranks, size=SIZE):
    return [rank for rank in range(size) if rank not in ranks]


def hold_the_gil_around_a_death(folder):
    world = em.init()
    world.barrier()
    if world.rank == 0:
        print("waiting")
        with pytest.raises(em.PeerLostError, match=r"as rank \d found") as caught:
            world.recv(STRANGER)
        return caught.value.ranks
    # Opening a FIFO blocks until the test opens the other end, and this call keeps the GIL meanwhile.
    print("holding")
    return ctypes.PyDLL(None).open(os.fsencode(folder / "fifo"), os.O_RDONLY) >= 0


@pytest.mark.native
def test_word_of_a_death_passes_through_ranks_that_hold_the_gil(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with start_tasks(hold_the_gil_around_a_death, SIZE, tmp_path, env=LARGE) as tasks:
        for rank in range(SIZE):
            tasks.wait_for_output(rank, "holding" if rank else "waiting")
        os.kill(tasks.pids[STRANGER], signal.SIGKILL)
        assert tasks.result(0) == (STRANGER,)
        with (tmp_path / "fifo").open("w"):
            assert all(tasks.result(rank) for rank in all_but(0, STRANGER))


def lose_and_shrink(victims, blow):
    followed, follow = set(), ElectionService._follow
    ElectionService._follow = lambda self, election, rank, news: (
        followed.add(rank),
        follow(self, election, rank, news),
    )[1]
    canvass.STALL_SECS = 20  # so that a busy machine does not make it follow more
    with em.init() as world:
        with contextlib.suppress(em.PeerLostError):  # a victim may finish it first
            world.barrier()
        if world.rank in victims:
            os.kill(os.getpid(), blow)
            with pytest.raises(em.AbortedError, match="was left out"):
                world.shrink()
            return None
        with pytest.raises(em.PeerLostError) as caught:
            world.barrier()
        assert set(caught.value.ranks) <= set(victims)
        return members_of(world.shrink()), followed <= set(victims)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_survivors_elect_through_their_relays(transport):
    env = LARGE | {"EAGERMESH_TRANSPORT": transport}
    with start_tasks(lose_and_shrink, SIZE, [0], signal.SIGKILL, env=env) as tasks:
        assert [tasks.result(rank) for rank in all_but(0)] == [(all_but(0), True)] * (SIZE - 1)


def test_a_rank_that_loses_all_its_watchers_is_kept():
    victims = watched_by(SIZE, 0)
    with start_tasks(lose_and_shrink, SIZE, victims, signal.SIGKILL, env=LARGE) as tasks:
        assert [tasks.result(rank)[0] for rank in all_but(*victims)] == [all_but(*victims)] * (SIZE - len(victims))


def test_a_frozen_rank_is_left_out_and_learns_so_when_everyone_else_has_gone():
    with start_tasks(lose_and_shrink, SIZE, [STRANGER], signal.SIGSTOP, env=HASTY) as tasks:
        assert [tasks.result(rank)[0] for rank in all_but(STRANGER)] == [all_but(STRANGER)] * (SIZE - 1)
        os.kill(tasks.pids[STRANGER], signal.SIGCONT)
        assert tasks.result(STRANGER) is None


def shrink_after_a_false_report():
    canvass.HEARSAY_SECS = 30
    with em.init() as world:
        if world.rank == 4:
            world.state.monitor._relayed.tell_of_loss(STRANGER, "it fell silent", True)
        elif world.rank != STRANGER:
            wait_until(lambda: STRANGER in world.state.roster.departures)
        return members_of(world.shrink())


def test_a_rank_that_is_lost_only_by_hearsay_is_kept_if_it_answers():
    assert run_tasks(shrink_after_a_false_report, SIZE, env=LARGE) == [all_but()] * SIZE


def shrink_with_no_relayed_votes():
    canvass.STALL_SECS = 0.2
    with em.init() as world:
        world.barrier()
        world.state.monitor.tell_one = lambda rank, notice: None
        return members_of(world.shrink())


def test_an_election_whose_notices_are_lost_turns_to_the_servers():
    assert run_tasks(shrink_with_no_relayed_votes, 5, env=LARGE) == [all_but(size=5)] * 5


def die_while_shrinking(victim, stage):
    with em.init() as world:
        world.barrier()
        if world.rank == victim and stage == "voting":
            tell = Monitor.tell
            Monitor.tell = lambda self, notice, *ranks: (
                tell(self, notice, *ranks),
                notice["type"] == "stance" and notice["stance"][-1] and die(),
            )
        elif world.rank == victim:
            Mesh.form_group = lambda *args: die()
        return members_of(world.shrink())


@pytest.mark.parametrize(("victim", "stage"), [(0, "voting"), (0, "forming"), (STRANGER, "forming")])
def test_a_death_during_a_shrink(victim, stage):
    with start_tasks(die_while_shrinking, SIZE, victim, stage, env=LARGE) as tasks:
        assert [tasks.result(rank) for rank in all_but(victim)] == [all_but(victim)] * (SIZE - 1)


def die_while_forming(stage):
    def sockets(linker, purpose, *args, **options):
        return die() if purpose == stage else open_sockets(linker, purpose, *args, **options)

    if own_rank() == STRANGER:
        open_sockets, Linker.sockets = Linker.sockets, sockets
    with pytest.raises(em.PeerLostError) as caught:
        em.init()
    return caught.value.ranks


@pytest.mark.parametrize("stage", ["notices", "collectives"])
def test_a_death_while_the_group_forms_is_named_by_ranks_that_do_not_watch_it(stage):
    with start_tasks(die_while_forming, SIZE, stage, env=HASTY) as tasks:
        assert [tasks.result(rank) for rank in all_but(STRANGER)] == [(STRANGER,)] * (SIZE - 1)


def interrupt_the_opening_of_a_link():
    def hold(self, sock, note):
        if note["label"].endswith("/collectives/3/0") and not interrupted:
            interrupted.append(type(sock).from_socket(sock))
            os.kill(os.getpid(), signal.SIGINT)
        else:
            hold_at_once(self, sock, note)

    interrupted, hold_at_once, Switchboard._hold = [], Switchboard._hold, hold
    parts = [np.ones(100_000)] * 4
    with em.init() as world:
        with pytest.raises(em.AbortedError if world.rank else KeyboardInterrupt) as caught:
            world.all_to_all(parts)
            world.barrier()
        assert world.rank == 0 or "rank 0 was interrupted inside a collective" in str(caught.value)
        return len(world.shrink().all_to_all(parts))


def test_ctrl_c_while_a_collective_opens_a_link():
    assert run_tasks(interrupt_the_opening_of_a_link, 4, env=LARGE) == [4] * 4


def shrink_in_a_partition():
    Member.has_exited = lambda self: False
    with em.init() as world:
        with pytest.raises(em.PeerLostError):
            while True:
                world.barrier()
                print("working")
                time.sleep(0.05)
        try:
            world = world.shrink()
            print("went on with", members_of(world))
        except em.PeerLostError as error:
            print(error)
        return members_of(world.rejoin())


def test_only_the_majority_of_a_partition_goes_on_and_all_rejoin_when_it_heals():
    placement = [0, 0, 0, 0, 0, 1, 1, 1]
    with separate_hosts(2) as hosts, hosts.start(shrink_in_a_partition, placement, env=lambda rank: HASTY) as tasks:
        tasks.wait_for_output(0, "working")
        hosts.partition([0])
        for rank, host in enumerate(placement):
            tasks.wait_for_output(rank, "short of a majority" if host else "went on with [0, 1, 2, 3, 4]")
        assert hosts.heal()
        assert tasks.results() == [all_but()] * SIZE


def join_in_vain():
    with pytest.raises(em.ConfigError) as caught:
        em.init()
    return str(caught.value)


def test_tasks_that_differ_on_the_threshold_are_refused():
    for message in run_tasks(join_in_vain, 2, env=lambda rank: {"EAGERMESH_MESH_RANKS": "1" * rank}):
        assert "EAGERMESH_MESH_RANKS is 24 for" in message and "but 1 for" in message


def work_at_scale(victim):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with em.init() as world:
        xs = [awkward_values(np.random.default_rng(rank), "f4", 3000) for rank in range(world.size)]
        assert_same_bits(world.all_reduce(xs[world.rank]), reduced(xs))
        with world.split(world.rank % 2) as half:
            assert_same_bits(half.all_reduce(xs[world.rank]), reduced(xs[world.rank % 2 :: 2]))
            descriptors = len(list(Path("/proc/self/fd").iterdir()))
            world.barrier()
        with pytest.raises(em.PeerLostError) as caught:
            world.barrier()
            if world.rank == victim:
                die()
            world.barrier()
        x = xs[world.rank]
        del xs[victim]
        world = world.shrink()
        assert_same_bits(world.all_reduce(x), reduced(xs))
        return caught.value.ranks, world.size, descriptors


@pytest.mark.crowd
@pytest.mark.timeout(900)
def test_128_processes_form_reduce_lose_a_rank_and_shrink():
    env = {"EAGERMESH_TRANSPORT": "tcp", "EAGERMESH_HEARTBEAT_TIMEOUT": "300"}
    with start_tasks(work_at_scale, 128, 77, env=env, timeout=800) as tasks:
        results = [tasks.result(rank) for rank in all_but(77, size=128)]
    assert {result[:2] for result in results} == {((77,), 127)}
    assert max(descriptors for *_, descriptors in results) <= 100
