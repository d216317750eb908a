"""Groups too large to start, simulated without sockets, against the formulas under "Large groups" in the manual."""

import json
from collections import Counter

import numpy as np
import pytest

from eagermesh.collectives.algorithms import reducing
from eagermesh.collectives.algorithms.cube import partners_of
from eagermesh.collectives.algorithms.pipeline import Elements
from eagermesh.collectives.algorithms.plan import Plan
from eagermesh.collectives.algorithms.topology import Limits, Topology
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.engines import bundles
from eagermesh.collectives.state.relay.flood import Flood
from eagermesh.collectives.state.relay.graph import children_of, parent_of, watched_by
from eagermesh.native.codes import Framing
from tests.support.reference import assert_same_bits, reduced
from tests.support.simulation import bytes_leaving, open_call, run, traffic

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("n", [4096, 2501])]

D = 12  # levels, for either size
FRAME_BYTES = 20
RANKS_PER_HOST = 8


def topology_of(n, **limits):
    return Topology(tuple(rank - rank % RANKS_PER_HOST for rank in range(n)), limits=Limits(**limits))


def check_each(n, counts, formula, factor=2):
    """Exact for a power of two, and otherwise at most `factor` times as much."""
    assert len(counts) == n
    assert set(counts.values()) == {formula} if n.bit_count() == 1 else max(counts.values()) <= factor * formula


def check_links(n, sent):
    partners = [partners_of(n, rank) for rank in range(n)]
    assert all(peer in partners[rank] for rank, peer in sent)


class Notices:
    """Every rank's `Flood`. A frame takes one round to cross a link."""

    def __init__(self, n):
        self.floods, self.round, self.sent = [Flood(rank, n) for rank in range(n)], 0, Counter()
        self._under_way = []
        for rank, flood in enumerate(self.floods):
            flood.links.update((peer, peer) for peer in watched_by(n, rank))

    def send(self, rank, framing, subject, body):
        self._post(rank, *self.floods[rank].send(framing, subject, body))

    def arrivals(self):
        """Each rank and frame, as the rank hears it, until nothing is under way."""
        while self._under_way:
            arriving, self._under_way, self.round = self._under_way, [], self.round + 1
            for sender, frame, peers in arriving:
                for peer in peers:
                    flood = self.floods[peer]
                    self._post(peer, frame, flood.receive(frame, sender))
                    if flood.heard:
                        yield peer, flood.heard.pop()

    def _post(self, rank, frame, peers):
        if peers:
            self._under_way.append((rank, frame, peers))
            self.sent[rank] += len(peers) * len(frame.encode())


def test_links(n):
    check_each(n, {rank: len(partners_of(n, rank)) for rank in range(n)}, D)
    watched = [watched_by(n, rank) for rank in range(n)]
    for rank, peers in enumerate(watched):
        assert set(partners_of(n, rank)) <= set(peers) and len(peers) <= len(partners_of(n, rank)) + 2
        assert all(rank in watched[peer] for peer in peers)


def test_forming(n):
    notices, hosts = Notices(n), list(topology_of(n).hosts)
    subtrees, formed = [{} for _ in range(n)], {}

    def report_if_ready(rank):
        if len(subtrees[rank]) < len(children := children_of(n, rank)):
            return
        machines = [f"{hosts[rank]:024x}", *(machine for child in children for machine in subtrees[rank][child])]
        if rank:
            notices.send(rank, Framing.ADDRESSED, parent_of(rank), json.dumps({"machines": machines}).encode())
        else:
            assert [int(machine, 16) for machine in machines] == hosts
            notices.send(0, Framing.LASTING, 0, json.dumps({"hosts": hosts}).encode())
            formed[0] = notices.round

    for rank in range(n):
        report_if_ready(rank)
    for rank, frame in notices.arrivals():
        if frame.framing == Framing.ADDRESSED:
            subtrees[rank][frame.origin] = json.loads(frame.body)["machines"]
            report_if_ready(rank)
        else:
            assert rank not in formed
            formed[rank] = notices.round
    assert len(formed) == n and max(formed.values()) <= 2 * D
    for rank in range(n):
        assert notices.sent[rank] <= 14 * n + 6 * n * len(watched_by(n, rank))


def test_a_small_all_reduce(n):
    topology, xs = topology_of(n), np.random.default_rng(n).normal(size=(n, 1)).astype("f4")
    signature = Signature("all_reduce", op="sum", dtype=xs.dtype, shape=(1,)).encode()
    known, rounds, sent = open_call(topology, [signature] * n, [x.tobytes() for x in xs])
    check_links(n, sent)
    assert D <= rounds <= D + (n.bit_count() > 1)
    padding = 12 + 8  # of the values of one rank, and of two
    check_each(n, bytes_leaving(sent, range(n)), 48 * D + 4 * (n - 1) + padding, factor=3)

    assert all(runs == known[0] for runs in known)  # so a few ranks' results stand for all
    attachments = [attached for _, attached in bundles.unpack(known[0], n)]
    recipes = {rank: reducing.all_reduce(topology, rank, Elements(1, 4, 4)) for rank in (0, 1234, n - 1)}
    assert all(recipe.attaches and traffic([recipe.streamed]) == (0, {}) for recipe in recipes.values())
    plans = [recipes[rank].streamed if rank in recipes else Plan() for rank in range(n)]
    results = run(plans, list(xs), [1] * n, attachments=[attachments] * n)
    for rank in recipes:
        assert_same_bits(results[rank], reduced(list(xs)))


def test_an_opening(n):
    usual, odd = (Signature("all_reduce", op="sum", dtype=np.dtype("f4"), shape=(it,)).encode() for it in (8, 9))
    _, rounds, sent = open_call(topology_of(n), [usual] * n, [b""] * n)
    assert D <= rounds <= D + (n.bit_count() > 1)
    check_each(n, bytes_leaving(sent, range(n)), 48 * D)

    known, _, sent = open_call(topology_of(n), [odd if rank == 777 else usual for rank in range(n)], [b""] * n)
    expected = [(range(777), usual, b""), (range(777, 778), odd, b""), (range(778, n), usual, b"")]
    assert all(runs == expected for runs in known)
    assert max(bytes_leaving(sent, range(n)).values()) <= 3 * 48 * D


def test_a_large_all_reduce(n):
    topology, size, chunks, splits = topology_of(n), 8 << 20, 2, 10
    rounds, sent = traffic(reducing.all_reduce(topology, rank, Elements(size // 4, 4, 4)).streamed for rank in range(n))
    check_links(n, sent)
    assert rounds == chunks + D + splits - 1
    part = size >> splits
    check_each(n, bytes_leaving(sent, range(n)), 2 * (size - part) + (D - splits) * part)
    assert max(bytes_leaving(sent, topology.hosts).values()) <= 2.02 * size * (1 + (n.bit_count() > 1))


def test_the_bits_of_a_large_all_reduce(n):
    """The limits are scaled down, so that an array which fits in memory n times is split as a long one is."""
    topology, length = topology_of(n, shortest_half=4), 1031
    xs = list(np.random.default_rng(n).normal(size=(n, length)).astype("f4"))
    plans = [reducing.all_reduce(topology, rank, Elements(length, 4, 4)).streamed for rank in range(n)]
    assert traffic(plans[:1])[0] == D + 10
    assert {result.tobytes() for result in run(plans, xs, [length] * n)} == {reduced(xs).tobytes()}


@pytest.mark.parametrize("victim", [0, 2047])
def test_a_death(n, victim):
    notices, watchers = Notices(n), watched_by(n, victim)
    for rank in watchers:
        del notices.floods[rank].links[victim]
        notices.send(rank, Framing.LOSS, victim, b"")
    learnt = dict.fromkeys(watchers, 0)
    for rank, frame in notices.arrivals():
        assert (frame.framing, frame.subject) == (Framing.LOSS, victim)
        learnt.setdefault(rank, notices.round)
    assert learnt.keys() == set(range(n)) - {victim} and max(learnt.values()) <= D
    for rank in range(n):
        assert notices.sent[rank] <= FRAME_BYTES * len(watchers) * len(watched_by(n, rank))
