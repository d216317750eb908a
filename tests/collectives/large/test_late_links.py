"""Links that open when a call first needs them, among ranks that are threads."""

import contextlib
import errno
import os
import socket
import threading
import time

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives.algorithms.cube import partners_of
from eagermesh.collectives.algorithms.topology import Limits
from eagermesh.collectives.messages import messenger, outbox
from eagermesh.collectives.state import late_links, monitor
from eagermesh.collectives.state.relay.graph import watched_by
from eagermesh.collectives.state.roster import aborted
from eagermesh.collectives.state.task_states import state_of
from eagermesh.links import handshake
from eagermesh.links.connector import Connector
from eagermesh.links.lanes import Lane
from eagermesh.links.switchboard import Switchboard
from eagermesh.links.transports.tcp import TcpLink
from eagermesh.links.transports.unix import UnixLink
from tests.support.exercises import every_collective
from tests.support.groups import LARGE, TINY_AND_LARGE, thread_ranks
from tests.support.interrupts import interrupted_at
from tests.support.processes import wait_until
from tests.support.servers import server_ranks

SIZE = 8
STRANGER = 5  # to rank 0, which neither watches it nor has it as a partner


@pytest.fixture
def ranks(transport):
    assert STRANGER not in watched_by(SIZE, 0)
    with thread_ranks(SIZE, transport, LARGE) as ranks:
        yield ranks
        ranks.errors(em.Group.close)


def exchange_with_everyone(world, timeout=None):
    parts = world.all_to_all([np.full(50_000, 10 * world.rank + peer) for peer in range(SIZE)], timeout=timeout)
    assert [part[-1] for part in parts] == [10 * peer + world.rank for peer in range(SIZE)]


@pytest.fixture
def delayed_links(monkeypatch):
    """Links whose label has this text are held back from the switchboard until the event is set."""
    gate, hold = threading.Event(), Switchboard._hold

    def delay(text):
        monkeypatch.setattr(
            Switchboard,
            "_hold",
            lambda self, sock, note: (text in note["label"] and gate.wait(), hold(self, sock, note)),
        )
        return gate

    yield delay
    gate.set()


def test_a_rank_has_links_to_its_partners_until_a_plan_needs_more(ranks):
    assert ranks.each(lambda world: world.all_reduce(np.ones(300_000))[-1]) == [SIZE] * SIZE
    assert ranks.each(lambda world: list(world.transports)) == [partners_of(SIZE, rank) for rank in range(SIZE)]
    assert ranks.each(lambda world: (world.local_rank, world.local_size)) == [(rank, SIZE) for rank in range(SIZE)]
    ranks.each(exchange_with_everyone)
    assert ranks.each(lambda world: len(world.transports)) == [SIZE - 1] * SIZE


def test_the_threshold_is_the_largest_group_that_links_every_pair():
    with thread_ranks(5, "tcp", Limits(mesh_ranks=4)) as ranks:
        assert len(ranks[4].transports) < 4
        parts = ranks.each(lambda world: world.split(world.rank < 4))
        assert [len(part.transports) for part in parts] == [3, 3, 3, 3, 0]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "tcp", "tls", "grpc"])
def test_every_call(transport):
    make = server_ranks if transport == "grpc" else thread_ranks
    with make(7, transport, TINY_AND_LARGE, timeout=60) as ranks:
        ranks.each(lambda world: every_collective(world, 300))
        ranks.each(em.Group.close)


def test_calls_that_differ_open_no_link_and_leave_the_group_working(ranks):
    errors = ranks.errors(lambda world: exchange_with_everyone(world) if world.rank else world.barrier())
    assert all(isinstance(error, em.MismatchError) for error in errors)
    assert ranks.each(lambda world: len(world.transports)) == [3] * SIZE
    ranks.each(exchange_with_everyone)


def test_all_pairs_send_first_at_once_and_wildcards_find_every_message(ranks):
    def converse(world):
        waiting = world.background.recv_any("early")
        world.barrier()
        world.send(world.rank, (world.rank + 3) % SIZE, "early")
        for peer in range(SIZE):
            world.send(world.rank * SIZE + peer, peer)
        probed = [world.recv(world.probe_any().src) for _ in range(SIZE)]
        return waiting.result(), sorted(probed)

    for rank, (early, probed) in enumerate(ranks.each(converse)):
        assert early == ((rank - 3) % SIZE,) * 2
        assert probed == list(range(rank, SIZE * SIZE, SIZE))


@pytest.mark.parametrize(("sender", "receiver"), [(0, STRANGER), (STRANGER, 0)])
def test_a_send_does_not_wait_for_its_link_and_close_delivers_it(delayed_links, transport, sender, receiver):
    gate = delayed_links("/call/")
    with thread_ranks(SIZE, transport, LARGE) as ranks:
        for length in (3, 400_000, 5):
            ranks[sender].send(np.arange(length), receiver)
        closing = ranks.submit(ranks[sender].close)
        assert ranks[receiver].probe(sender, wait=False) is None and not closing.done()
        gate.set()
        closing.result()
        assert [ranks[receiver].recv(sender)[-1] for _ in range(3)] == [2, 399_999, 4]
        with pytest.raises(em.PeerLostError, match="left the group"):
            ranks[receiver].recv(sender)
        ranks.each(em.Group.close)


def test_a_lane_that_comes_as_its_outbox_closes_is_not_written_to():
    near, far = socket.socketpair()
    with near, far, contextlib.closing(Lane(near.fileno())) as lane:
        box = outbox.Outbox(None)
        box.close()
        box.open(lane)  # nothing would close this one, so a writer could wait on it for ever
        with pytest.raises(ConnectionError, match="could not be opened"):
            box.send(np.zeros(8, np.uint8), np.zeros(8, np.uint8), lambda: None)


@pytest.mark.slow
def test_a_link_that_is_late_for_a_collective_is_named_at_its_deadline(delayed_links):
    delayed_links(f"/collectives/{STRANGER}/0")
    with thread_ranks(SIZE, "tcp", LARGE) as ranks:
        errors = ranks.errors(lambda world: exchange_with_everyone(world, timeout=1.5 if world.rank == 0 else None))
        assert isinstance(errors[0], em.DeadlineError) and "all_to_all #1" in str(errors[0])
        assert isinstance(errors[STRANGER], em.DeadlineError)
        assert all(isinstance(error, em.DeadlineError) for error in ranks.errors(em.Group.barrier))


def refuse(monkeypatch, text, error):
    connect = Connector.connect

    def refusing(self, *args, label):
        if text in label:
            raise error
        return connect(self, *args, label=label)

    monkeypatch.setattr(Connector, "connect", refusing)


REFUSALS = [
    pytest.param(em.PeerLostError("no route"), em.PeerLostError, "no route", marks=pytest.mark.slow),
    (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), em.ResourceExhaustedError, "limit on open files"),
]


@pytest.mark.parametrize(("refusal", "kind", "text"), REFUSALS)
def test_a_link_that_a_collective_cannot_open_fails_every_rank(ranks, monkeypatch, refusal, kind, text):
    refuse(monkeypatch, f"/collectives/{STRANGER}/0", refusal)
    for error in ranks.errors(lambda world: (exchange_with_everyone(world), world.barrier())):
        assert isinstance(error, kind) and text in str(error) and f"rank {STRANGER}" in str(error)


@pytest.mark.parametrize(("refusal", "kind", "text"), REFUSALS)
def test_a_link_that_a_message_cannot_open_fails_every_rank(ranks, monkeypatch, refusal, kind, text):
    refuse(monkeypatch, "/call/0/contact", refusal)
    for error in ranks.errors(lambda world: (world.rank == STRANGER and world.send(1, 0), world.recv_any())):
        assert isinstance(error, kind) and text in str(error) and f"rank {STRANGER} to rank 0" in str(error)


def test_a_handshake_that_times_out_while_the_peer_lives_is_tried_again(ranks, monkeypatch):
    connect, failures = Connector.connect, [em.PeerLostError("it has not answered")]

    def fail_once(self, *args, label):
        if failures:
            time.sleep(handshake.HANDSHAKE_SECS)
            monkeypatch.undo()
            raise failures.pop()
        return connect(self, *args, label=label)

    monkeypatch.setattr(handshake, "HANDSHAKE_SECS", 0.01)
    monkeypatch.setattr(Connector, "connect", fail_once)
    ranks[STRANGER].send(7, 0)
    assert ranks[0].recv(STRANGER) == 7 and not failures


def test_the_next_generation_tries_a_transport_that_was_blocked(monkeypatch):
    def blocked(*args):
        raise TimeoutError("timed out")

    monkeypatch.setattr(UnixLink, "is_available", False)
    with monkeypatch.context() as partition:
        partition.setattr(TcpLink, "open", blocked)
        with server_ranks(2, "auto") as pair:
            partition.undo()
            assert pair.each(lambda world: world.split(0).transports) == [{1: "grpc"}, {0: "grpc"}]
            assert pair.each(lambda world: world.shrink().transports) == [{1: "tcp"}, {0: "tcp"}]


@pytest.mark.parametrize("together", [True, False])
def test_the_last_two_ranks_hear_every_farewell_and_each_other(ranks, together):
    leavers = [ranks[rank] for rank in range(SIZE) if rank not in (0, STRANGER)]
    if together:
        [future.result() for future in [ranks.submit(world.close) for world in leavers]]
    for world in leavers:
        world.close()
    for roster in (ranks[0].state.roster, ranks[STRANGER].state.roster):
        wait_until(lambda roster=roster: len(roster.departures) == len(leavers))
        assert {state_of(roster, world.rank).state for world in leavers} == {"left"}
    ranks[0].abort("enough")
    with pytest.raises(em.AbortedError, match="enough"):
        ranks[STRANGER].recv(0)


def test_a_rank_whose_watchers_all_vanish_is_linked_again(ranks):
    watchers = watched_by(SIZE, 0)
    for rank in watchers:
        ranks[rank].state.monitor.replacement = True  # so that it links to nobody on its way out
    for rank in watchers:
        ranks[rank].participant.retire(aborted("gone"))
    wait_until(lambda: ranks[0].state.roster.departures.keys() == set(watchers))
    ranks[STRANGER].abort("enough")
    wait_until(lambda: ranks[0].state.roster.stopped)
    assert "enough" in ranks[0].state.roster.stopped.message


@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_first_send_leaves_the_pair_working():
    point = 0
    while True:
        with thread_ranks(2, "tcp", LARGE) as pair:
            with interrupted_at(point, messenger, outbox, late_links, monitor) as fired:
                pair[0].send(1, 1)
            pair[0].send(2, 1)
            assert (first := pair[1].recv(0)) == 2 or (first, pair[1].recv(0)) == (1, 2)
            pair.each(em.Group.close)
        if not fired:
            break
        point += 1
    assert point > 20


def test_nothing_is_left_after_closing(transport):
    def holdings():
        threads = sum(thread.name in ("eagermesh-link", "eagermesh-relay") for thread in threading.enumerate())
        return threads, len(os.listdir("/proc/self/fd"))

    before = holdings()
    with thread_ranks(SIZE, transport, LARGE) as ranks:
        ranks.each(exchange_with_everyone)
        ranks.each(lambda world: world.send(1, (world.rank + 3) % SIZE))
        ranks.each(em.Group.close)
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
