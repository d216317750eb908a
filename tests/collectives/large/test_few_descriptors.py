"""A rank that runs out of descriptors as a link opens late is never taken for a lost one."""

import contextlib

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives.state.relay.graph import watched_by
from tests.collectives.state.test_open_files import only_spare
from tests.support.processes import run_tasks, wait_until

pytestmark = pytest.mark.slow

SIZE = 8
BEFORE, LEAVER, AFTER = 3, 4, 5
SPARES = (0, 1, 2, 3, 4, 12)


def send(part):
    if part.rank == BEFORE:
        part.send(1, AFTER)
        part.recv(AFTER)
    elif part.rank == AFTER:
        part.send(part.recv(BEFORE), BEFORE)
    part.barrier()


def all_to_all(part):
    pair = {BEFORE, AFTER}
    part.all_to_all([np.zeros(50_000 * ({part.rank, peer} == pair)) for peer in range(SIZE)])
    part.barrier()


def outcome_of(call, part):
    try:
        call(part)
    except em.Error as error:
        return "refused" if "limit on open files, 200" in str(error) else repr(error)
    return "linked"


def link_with_few_descriptors(call, short_rank):
    outcomes = []
    with em.init() as world:
        for spare in SPARES:
            with world.split(0) as part:
                part.timeout = 20
                world.barrier()
                with only_spare(spare) if world.rank == short_rank else contextlib.nullcontext():
                    world.barrier()
                    outcomes.append(outcome_of(call, part))
                    world.barrier()
    return outcomes


@pytest.mark.parametrize(("call", "short_rank", "transport"), [(send, BEFORE, "auto"), (all_to_all, AFTER, "tcp")])
def test_a_call_fails_everywhere_or_nowhere(call, short_rank, transport):
    env = {"EAGERMESH_MESH_RANKS": "1", "EAGERMESH_TRANSPORT": transport}
    outcomes, *others = run_tasks(link_with_few_descriptors, SIZE, call, short_rank, env=env)
    assert set(outcomes) == {"refused", "linked"}
    assert others == [outcomes] * (SIZE - 1)


def mend_with_few_descriptors(short_rank):
    departed = []
    with em.init() as world:
        for spare in range(3):
            with world.split(0) as part:
                monitor = part.state.monitor
                world.barrier()
                with only_spare(spare) if world.rank == short_rank else contextlib.nullcontext():
                    world.barrier()
                    if world.rank == LEAVER:
                        part.close()
                    world.barrier()
                if world.rank == BEFORE:
                    wait_until(lambda monitor=monitor: AFTER in monitor.watched or len(monitor.roster.departures) > 1)
                world.barrier()
                if world.rank != LEAVER:
                    wait_until(lambda monitor=monitor: monitor.roster.departures)
                    departed.append(sorted(monitor.roster.departures))
                world.barrier()
    return departed


@pytest.mark.parametrize("short_rank", [BEFORE, AFTER])
def test_the_ring_is_mended_once_there_are_enough(short_rank):
    assert AFTER not in watched_by(SIZE, BEFORE)
    env = {"EAGERMESH_MESH_RANKS": "1", "EAGERMESH_TRANSPORT": "tcp"}
    departed = run_tasks(mend_with_few_descriptors, SIZE, short_rank, env=env)
    assert departed == [[[LEAVER]] * 3 * (rank != LEAVER) for rank in range(SIZE)]
