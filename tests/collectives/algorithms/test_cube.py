"""A large group's plans and opening, run without sockets: their results, and the peers that they use."""

import dataclasses

import numpy as np
import pytest

from eagermesh.collectives.algorithms import broadcasting, exchanging, reducing, scanning
from eagermesh.collectives.algorithms.cube import partners_of
from eagermesh.collectives.algorithms.pipeline import Elements
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.collectives.engines import bundles
from eagermesh.native.codes import Action
from tests.support.groups import TINY_AND_LARGE
from tests.support.reference import assert_same_bits, awkward_values, reduced
from tests.support.simulation import bytes_leaving, open_call, run, traffic

F2 = np.dtype("f2")
SIZES = [2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 17, 22, 31]


def topology_of(size, **limits):
    return Topology(tuple(range(size)), limits=dataclasses.replace(TINY_AND_LARGE, attached_in_large=0, **limits))


def peers_in(plan):
    return {step.peer for step in plan.steps if step.action in (Action.SEND, Action.RECEIVE)}


def check(plans, inputs, expected, **options):
    for rank, plan in enumerate(plans):
        assert peers_in(plan) <= set(partners_of(len(plans), rank))
    lengths = [list(map(len, each)) if isinstance(each, list) else len(each) for each in expected]
    for result, value in zip(run(plans, inputs, lengths, **options), expected, strict=True):
        assert_same_bits(*(np.concatenate(each) if isinstance(each, list) else each for each in (result, value)))


def plans_of(algorithm, topology, *arguments):
    return [algorithm(topology, rank, *arguments).streamed for rank in range(topology.size)]


def test_partners_are_mutual_and_few():
    for size in range(2, 140):
        partners, levels = [partners_of(size, rank) for rank in range(size)], (size - 1).bit_length()
        assert all(rank in partners[peer] for rank in range(size) for peer in partners[rank])
        assert max(map(len, partners)) <= (levels if size.bit_count() == 1 else 2 * levels - 2)


@pytest.mark.parametrize("size", SIZES)
def test_reductions_have_the_bits_of_the_tree(size):
    rng = np.random.default_rng(size)
    # From no split to a split at every level, and from part of a chunk to enough of them for the plan to loop.
    for length, shortest_half in [(3, 8), (20, 8), (100, 1), (1500 if size < 10 else 300, int(rng.choice([1, 64])))]:
        topology, op = topology_of(size, shortest_half=shortest_half), str(rng.choice(["sum", "mean"]))
        xs, elements = [awkward_values(rng, F2, length) for _ in range(size)], Elements(length, 2, 4)
        total = reduced(xs, op)
        check(plans_of(reducing.all_reduce, topology, elements), xs, [total] * size, op=op, in_place=length != 20)
        for root in (int(rng.integers(size)), size - 1):
            expected = [total[: length * (rank == root)] for rank in range(size)]
            check(plans_of(reducing.reduce, topology, elements, root), xs, expected, op=op)
        pieces = np.array_split(total, size)
        check(plans_of(reducing.reduce_scatter, topology, elements, list(map(len, pieces))), xs, pieces, op=op)


@pytest.mark.parametrize("size", SIZES)
def test_arrays_reach_their_ranks(size):
    rng = np.random.default_rng(size)
    for longest, root in [(3, size - 1), (40, int(rng.integers(size))), (400, int(rng.integers(size)))]:
        topology = topology_of(size, shortest_half=int(rng.choice([1, 8])))
        xs = [awkward_values(rng, F2, rng.integers(longest) * (rng.random() < 0.8)) for _ in range(size)]
        xs[root] = awkward_values(rng, F2, longest)
        sizes, whole = [x.nbytes for x in xs], np.concatenate(xs)
        only_root = [[xs[root]] * (rank == root) for rank in range(size)]
        check(plans_of(broadcasting.broadcast, topology, root, sizes[root]), only_root, [xs[root]] * size)
        check(plans_of(exchanging.all_gather, topology, sizes), xs, [whole] * size)
        expected = [whole[: len(whole) * (rank == root)] for rank in range(size)]
        check(plans_of(exchanging.gather, topology, sizes, root), xs, expected)
        check(plans_of(exchanging.scatter, topology, sizes, root), [xs * (rank == root) for rank in range(size)], xs)


@pytest.mark.parametrize("size", SIZES)
def test_short_parts_and_scans_are_relayed(size):
    rng, topology = np.random.default_rng(size), topology_of(size, piece=1 << 10)
    parts = [[rng.normal(size=rng.integers(4)).astype(F2) for _ in range(size)] for _ in range(size)]
    parts[0][0] = np.ones(3, F2)
    received = [list(column) for column in zip(*parts, strict=True)]
    plans = [
        exchanging.all_to_all(topology, rank, *([x.nbytes for x in xs] for xs in pair), 6 * size, 6).streamed
        for rank, pair in enumerate(zip(parts, received, strict=True))
    ]
    check(plans, parts, received)

    xs = rng.normal(size=(size, 5)).astype("f4")
    sums = np.cumsum(xs, axis=0)
    check(plans_of(scanning.scan, topology, Elements(5, 4, 4), None), list(xs), list(sums))
    check(plans_of(scanning.scan, topology, Elements(5, 4, 4), bytes(4)), list(xs), [np.zeros(5, "f4"), *sums[:-1]])


def test_long_parts_and_scans_use_only_the_links_that_they_need():
    topology, sizes = Topology(tuple(range(100))), [(1 << 20) * (rank in (3, 77)) for rank in range(100)]
    assert peers_in(exchanging.all_to_all(topology, 40, sizes, sizes, 2 << 20, 1 << 20).streamed) == {3, 77}
    assert peers_in(scanning.scan(topology, 40, Elements(1 << 20, 4, 4), None).streamed) == {39, 41}


def test_data_crosses_the_network_as_little_as_in_a_small_group():
    topology, size = Topology(tuple(rank // 8 * 8 for rank in range(32))), 4 << 20
    elements = Elements(size // 4, 4, 4)

    def leaving(algorithm, *arguments):
        return bytes_leaving(traffic(plans_of(algorithm, topology, *arguments))[1], topology.hosts)

    assert set(leaving(reducing.all_reduce, elements).values()) == {2 * size * 3 // 4}
    assert set(leaving(reducing.reduce_scatter, elements, [elements.length // 32] * 32).values()) == {size * 3 // 4}
    assert set(leaving(exchanging.all_gather, [size] * 32).values()) == {8 * size * 3}
    assert sum(leaving(broadcasting.broadcast, 5, size).values()) == 3 * size


@pytest.mark.parametrize("size", [100, 128])
def test_neither_a_plan_nor_its_scratch_grows_with_the_array(size):
    topology = Topology(tuple(range(size)))
    for algorithm, arguments in ((reducing.all_reduce, ()), (reducing.reduce, (7,))):
        small, large = (algorithm(topology, 39, Elements(1 << bits, 4, 4), *arguments).streamed for bits in (28, 38))
        assert (len(small.steps), small.scratch_bytes) == (len(large.steps), large.scratch_bytes)
        assert large.scratch_bytes <= 5 * topology.chunk_bytes


@pytest.mark.parametrize("size", SIZES)
def test_the_opening_tells_every_rank_what_each_said(size):
    rng = np.random.default_rng(size)
    signatures = [rng.choice(["usual"] * 4 + ["", "odd" * 9]).encode() for _ in range(size)]
    attachments = [rng.bytes(rng.choice([0, 3, 3, 3])) for _ in range(size)]
    known, _, sent = open_call(topology_of(size), signatures, attachments)
    assert all(bundles.unpack(runs, size) == list(zip(signatures, attachments, strict=True)) for runs in known)
    assert all(peer in partners_of(size, rank) for rank, peer in sent)
