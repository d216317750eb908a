"""Plans run without sockets: their results, and their rounds and bytes against the formulas in the manual."""

import math

import numpy as np
import pytest

from eagermesh.collectives.algorithms import broadcasting, exchanging, reducing
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.algorithms.opening import legs_of
from eagermesh.collectives.algorithms.pipeline import Elements
from eagermesh.collectives.algorithms.topology import Limits, Topology
from tests.support.groups import TINY
from tests.support.reference import assert_same_bits, awkward_values, reduced
from tests.support.simulation import bytes_leaving, run, traffic

F2, F4 = np.dtype("f2"), np.dtype("f4")
MESH = Limits(mesh_ranks=64)  # test_cube.py has the plans of large groups


def hosts_of(*counts):
    return tuple(sum(counts[:host]) for host, count in enumerate(counts) for _ in range(count))


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_of_hosts(seed):
    rng = np.random.default_rng(seed)
    size, length, root = int(rng.integers(2, 20)), int(rng.choice([20, 100, 333, 1500])), 0
    labels = rng.integers(0, rng.integers(1, 6), size).tolist()
    labels = labels if seed % 3 == 0 else sorted(labels)
    topology, root = Topology(tuple(map(labels.index, labels)), limits=TINY), int(rng.integers(size))
    xs, elements = [awkward_values(rng, F2, length) for _ in range(size)], Elements(length, 2, 4)
    pieces = np.array_split(reduced(xs), size)
    cases = [
        (reducing.all_reduce, [elements], [reduced(xs)] * size),
        (broadcasting.broadcast, [root, 2 * length], [xs[root]] * size),
        (exchanging.all_gather, [[2 * length] * size], [np.concatenate(xs)] * size),
    ]
    if choose(topology, elements.size) is not Algorithm.DOUBLING:
        cases.append((reducing.reduce_scatter, [elements, list(map(len, pieces))], pieces))
        cases.append((reducing.reduce, [elements, root], [reduced(xs)[: length * (r == root)] for r in range(size)]))
    for algorithm, arguments, expected in cases:
        plans = [algorithm(topology, rank, *arguments).streamed for rank in range(size)]
        for result, value in zip(run(plans, xs, map(len, expected)), expected, strict=True):
            assert_same_bits(result, value, algorithm.__name__)


@pytest.mark.parametrize("size", [23, 16])
def test_the_opening_is_logarithmic_and_brings_every_record_once(size):
    topology = Topology(tuple(range(size)))
    legs = [legs_of(topology, rank) for rank in range(size)]
    for rank in range(size):
        sends, receives = legs[rank][::2], legs[rank][1::2]
        assert len(receives) == sum(leg.ends_round for leg in legs[rank]) == math.ceil(math.log2(size))
        assert sorted([rank, *(each for leg in receives for each in leg.ranks)]) == list(range(size))
        for number, leg in enumerate(sends):
            assert legs[leg.peer][2 * number + 1][:3] == (False, rank, leg.ranks)


def all_reduce_plans(topology, size):
    return [reducing.all_reduce(topology, rank, Elements(size // 4, 4, 4)).streamed for rank in range(topology.size)]


def test_doubling():
    topology, size = Topology(tuple(range(64)), limits=MESH), 8192
    assert choose(topology, 128) is Algorithm.ATTACHED and choose(topology, size) is Algorithm.DOUBLING
    plans = all_reduce_plans(topology, size)
    rounds, sent = traffic(plans)
    assert rounds == 2 * 6 - 1 and set(bytes_leaving(sent, range(64)).values()) == {2 * size * 63 // 64}
    xs = [np.random.default_rng(rank).normal(size=size // 4).astype(F4) for rank in range(64)]
    assert {result.tobytes() for result in run(plans, xs, [size // 4] * 64)} == {reduced(xs).tobytes()}

    rounds, sent = traffic([broadcasting.broadcast(topology, rank, 5, size).streamed for rank in range(64)])
    assert rounds == 6 and sum(sent.values()) == 63 * size
    rounds, sent = traffic([exchanging.all_gather(topology, rank, [size] * 64).streamed for rank in range(11)])
    assert rounds == 6 and sum(sent.values()) == 11 * 63 * size


@pytest.mark.parametrize(("per_host", "algorithm", "depth"), [(1, Algorithm.FLAT, 2), (8, Algorithm.BY_HOST, 4)])
def test_large_arrays(per_host, algorithm, depth):
    hosts, size = 64 // per_host, 32 << 20
    topology = Topology(hosts_of(*[per_host] * hosts), limits=MESH)
    assert choose(topology, size) is algorithm
    for rank in (0, 37, 63):
        plan = reducing.all_reduce(topology, rank, Elements(size // 4, 4, 4)).streamed
        rounds, sent = traffic([plan])
        assert rounds == size // topology.chunk_bytes + depth - 1 and sum(sent.values()) == 2 * size * 63 // 64
        off_host = sum(count for (_, peer), count in sent.items() if topology.hosts[peer] != topology.hosts[rank])
        assert off_host * per_host == 2 * size * (hosts - 1) // hosts
        assert plan.scratch_bytes <= 3 * topology.chunk_bytes


@pytest.mark.parametrize(
    ("hosts", "size", "depth", "depth_of_float16"),
    [
        ((1, 1), 32 << 20, 1, 1),
        ((2, 2), 32 << 20, 3, 4),
        ((4, 4), 32 << 20, 3, 4),
        ((1, 1, 1, 1), 1 << 20, 3, 2),
        ((1, 1, 1, 1), 2 << 20, 2, 2),
    ],
)
def test_rounds_and_bytes_with_and_without_a_swap(hosts, size, depth, depth_of_float16):
    topology = Topology(hosts_of(*hosts))
    further_chunks, ranks = (size - 1) // topology.chunk_bytes, range(topology.size)
    rounds, sent = traffic(all_reduce_plans(topology, size))
    assert rounds == further_chunks + depth
    assert set(bytes_leaving(sent, topology.hosts).values()) == {2 * size * (len(hosts) - 1) // len(hosts)}
    assert set(bytes_leaving(sent, ranks).values()) == {2 * size * (topology.size - 1) // topology.size}
    rounds, _ = traffic([reducing.all_reduce(topology, rank, Elements(size // 2, 2, 4)).streamed for rank in ranks])
    assert rounds == further_chunks + depth_of_float16


@pytest.mark.parametrize("hosts", [(1, 1), (1, 1, 1, 1), (2, 1), (2, 2), (4, 3), (8, 1), (1,) * 9, (1,) * 12], ids=str)
@pytest.mark.parametrize("length", [20, 21, 333, 1500])
def test_both_sides_of_a_swap_get_the_same_bits(hosts, length):
    topology, rng = Topology(hosts_of(*hosts), limits=TINY), np.random.default_rng(length)
    xs = [awkward_values(rng, F4, length) for _ in range(topology.size)]
    for result in run(all_reduce_plans(topology, 4 * length), xs, [length] * topology.size):
        assert_same_bits(result, reduced(xs))


def test_data_crosses_the_network_once_for_each_host():
    topology, size = Topology(hosts_of(4, 4, 4, 4)), 8 << 20
    elements, ranks = Elements(size // 4, 4, 4), range(16)

    def leaving(algorithm, *arguments):
        sent = traffic([algorithm(topology, rank, *arguments).streamed for rank in ranks])[1]
        return bytes_leaving(sent, topology.hosts)

    assert set(leaving(reducing.all_reduce, elements).values()) == {2 * size * 3 // 4}
    assert set(leaving(reducing.reduce_scatter, elements, [elements.length // 16] * 16).values()) == {size * 3 // 4}
    assert set(leaving(exchanging.all_gather, [size] * 16).values()) == {4 * size * 3}
    assert sum(leaving(broadcasting.broadcast, 5, size).values()) == 3 * size


@pytest.mark.parametrize("window", [0, 256 << 10])
def test_a_plan_is_no_longer_for_a_longer_array(window):
    topology = Topology((0,) * 4, window=window, limits=Limits())
    small, large = (reducing.all_reduce(topology, 1, Elements(1 << bits, 4, 4)).streamed for bits in (25, 38))
    assert (len(small.steps), small.scratch_bytes) == (len(large.steps), large.scratch_bytes)
