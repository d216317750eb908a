"""Shared memory on any Python, mapped when it is used and freed when it is dropped."""

import fcntl
import gc
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from eagermesh.core.system import cgroup
from tests.support.groups import thread_ranks
from tests.support.processes import run_tasks, start_tasks

MIB = 1 << 20


def mapped_bytes():
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "eagermesh-arrays" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (row[0].split("-") for row in rows))


@pytest.mark.native
def test_only_living_arrays_are_mapped():
    before = mapped_bytes()
    with thread_ranks(2) as ranks:
        assert mapped_bytes() - before < MIB
        small, large = [ranks[0].empty(1) for _ in range(100)], ranks[0].empty(40 * MIB, "u1")
        assert 40 * MIB < mapped_bytes() - before < 44 * MIB
        del large
        assert mapped_bytes() - before < 2 * MIB
        del small
        assert mapped_bytes() - before < MIB


def test_a_peer_maps_further_as_arrays_are_added():
    def reduce_ever_further_on(world):
        arrays = []
        for length in (300_000, 100_000, 1_000_000):
            arrays.append(world.empty(length, "i8"))
            arrays[-1][:] = np.arange(length) * (world.rank + 1)
            for x in arrays:
                expected = x[5:] // (world.rank + 1) * 3
                total = world.empty(x.size - 5, "i8")
                assert np.array_equal(world.all_reduce(x[5:], out=total), expected)

    with thread_ranks(2) as ranks:
        ranks.each(reduce_ever_further_on)


@pytest.mark.native
def test_the_array_of_a_failed_call_keeps_its_values_and_is_held_once():
    with thread_ranks(2) as ranks:
        world = ranks[0]
        neighbour, x = world.empty(8), world.empty(8 * MIB, "u1")
        neighbour[:], x[:] = 5, 7
        with open(os.dup(world.state.arena.fileno()), "rb") as file:
            with pytest.raises(em.DeadlineError):
                world.all_reduce(x[3:-3], out=x[3:-3], timeout=0.05)
            assert (x == 7).all()
            assert os.fstat(file.fileno()).st_blocks * 512 < 3 * MIB
            os.pwrite(file.fileno(), bytes(4 * MIB), 2 * MIB)  # as a peer might that was frozen during the call
            world.close()
            del x
            gc.collect()
            assert os.fstat(file.fileno()).st_blocks * 512 < 3 * MIB
    assert (neighbour == 5).all()


@pytest.mark.native
def test_an_array_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(cgroup, "memory_left", lambda: 10 * MIB)
    with thread_ranks(2) as ranks:
        with pytest.raises(em.ResourceExhaustedError, match="cgroup leaves only 10 MiB"):
            ranks[0].empty(11 * MIB, "u1")
        assert ranks[0].empty(9 * MIB, "u1").size == 9 * MIB


def reduce_with_no_room_to_map_the_peers_arrays():
    world = em.init()
    if not world.state.layout.topology.can_access_peer_memory:
        return None
    pattern = np.arange(2 * MIB + 3)
    x, total = world.empty(pattern.size, "i8"), pattern * 6
    x[:] = pattern * (world.rank + 1)
    before, limits = mapped_bytes(), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 8 * MIB, limits[1]))
    world.all_reduce(x, out=x)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    return np.array_equal(x, total), mapped_bytes() - before < x.nbytes


@pytest.mark.native
@pytest.mark.slow
def test_shared_arrays_that_cannot_be_mapped_are_reduced_by_system_call():
    # Each further arena of malloc's would reserve 64 MiB of addresses, and might give some back during the call.
    results = run_tasks(reduce_with_no_room_to_map_the_peers_arrays, 3, env={"MALLOC_ARENA_MAX": "1"})
    if None in results:
        pytest.skip("ranks cannot use each other's memory here")
    assert results == [(True, True)] * 3


def shrink_on_a_python_without_recent_system_calls():
    for module, prefixes in ((os, ("memfd_", "pidfd_", "MFD_")), (fcntl, ("F_SEAL", "F_ADD_SEALS", "F_GET_SEALS"))):
        for name in [name for name in dir(module) if name.startswith(prefixes)]:
            delattr(module, name)
    world = em.init()
    transports = set(world.transports.values())
    world.barrier()
    if world.rank == 1:
        os._exit(0)
    with pytest.raises(em.PeerLostError):
        world.barrier()
    return transports, world.shrink().size  # one of two is no majority, so this needs proof of the death


@pytest.mark.native
def test_a_python_like_conda_forges_shares_memory_and_shrinks():
    with start_tasks(shrink_on_a_python_without_recent_system_calls, 2) as tasks:
        assert tasks.result(0) == ({"shm"}, 1)
