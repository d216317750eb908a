"""Timeouts, aborts and departures, among ranks that are threads."""

import os
import threading

import numpy as np
import pytest

import eagermesh as em
from tests.support.groups import TINY, thread_ranks
from tests.support.processes import wait_until


def test_a_timeout_names_who_is_missing_and_ends_the_generation(trio, group_limits, caplog):
    trio.each(lambda world: world.all_reduce(np.ones(2), name="loss"))
    patient = trio.submit(trio[1].all_reduce, np.ones(2), name="loss")
    with pytest.raises(em.DeadlineError, match=r"all_reduce #2 'loss' timed out .* waiting for rank 2 \(/job:worker"):
        trio[0].all_reduce(np.ones(2), name="loss", timeout=1.3)
    named = "task:2" if group_limits else "for rank 2"  # the first line may come before rank 1 has said that it waits
    assert any("all_reduce #2 'loss'" in line and named in line for line in caplog.messages)
    assert isinstance(patient.exception(), em.DeadlineError) and "rank 2" in str(patient.exception())
    wait_until(lambda: trio[2].state.roster.endings)
    assert all(isinstance(error, em.DeadlineError) for error in trio.errors(lambda world: world.barrier()))
    trio[0].send(3, 2)
    assert trio[2].recv(0) == 3


def test_a_large_group_names_the_missing_rank_and_not_those_behind_it():
    with thread_ranks(8, limits=TINY) as ranks:
        errors = ranks.errors(lambda world: world.rank == 5 or world.barrier(timeout=1.5))
        assert all("waiting for rank 5 (" in str(error) for rank, error in enumerate(errors) if rank != 5)


def test_the_groups_timeout_is_the_default(pair):
    pair[0].timeout = 0.05
    with pytest.raises(em.DeadlineError, match=r"after 0\.05 s"):
        pair[0].barrier()
    with pytest.raises(em.InvalidArgumentError):
        pair[0].timeout = "long"


def test_abort_wakes_every_waiter(trio):
    waiting = [trio.submit(trio[0].barrier), trio.submit(trio[1].recv, 0), trio.submit(trio[2].recv, 1)]
    trio[2].abort("bad batch")
    for future in waiting:
        assert isinstance(future.exception(), em.AbortedError)
        assert "rank 2 (/job:worker/replica:0/task:2) aborted the group: bad batch" in str(future.exception())


def test_closing_wakes_this_ranks_own_waiters(pair):
    waiting = [pair.submit(pair[0].barrier), pair.submit(pair[0].recv, 1)]
    wait_until(lambda: pair[1].state.roster.waiting)
    pair[0].close()
    assert all(isinstance(future.exception(), em.AbortedError) for future in waiting)
    for call in (
        pair[0].barrier,
        lambda: pair[0].send(np.ones(1), 1),
        lambda: pair[0].recv(1),
        lambda: pair[0].empty(1),
    ):
        with pytest.raises(em.AbortedError, match="closed"):
            call()


def test_leaving_after_ones_last_call_fails_no_peer(transport):
    def reduce_and_leave(world):
        with world:
            return world.all_reduce(np.full(500_000, world.rank))[-1]

    for _ in range(5):
        with thread_ranks(5, transport) as ranks:
            assert ranks.each(reduce_and_leave) == [10] * 5


def test_waiters_learn_that_a_rank_left_early_and_why(trio):
    def loop(world):
        with world:
            for step in range(5):
                if (world.rank, step) == (1, 4):
                    raise ValueError("no more data")
                world.barrier()

    first, _, last = trio.errors(loop)
    for error in (first, last):
        assert isinstance(error, em.PeerLostError) and error.ranks == (1,)
        assert "failed with ValueError: no more data, after 4 collectives" in str(error)


def test_nothing_is_left_behind(transport):
    def census():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), set(threading.enumerate()), maps.read().count("memfd:eagermesh")

    def work(world):
        world.send(np.ones(1_000_000), (world.rank + 1) % 3)
        world.all_reduce(world.empty(100_000))

    before = census()
    with thread_ranks(3, transport) as ranks:
        ranks.each(work)
    assert all(now <= then for now, then in zip(census(), before, strict=True)), (census(), before)
