"""A large group's opening and plans, in the engines: the same answers and the same errors as in a small group."""

import dataclasses

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives.algorithms.topology import Limits
from eagermesh.core.dtypes import DTYPES
from eagermesh.core.telemetry import metrics
from tests.collectives.calls.test_calls import check_every_call
from tests.collectives.calls.test_mismatch import DISAGREEMENTS, REFUSALS, assert_usable, ones
from tests.support.groups import TINY_AND_LARGE, thread_ranks
from tests.support.reference import OPS, assert_same_bits, awkward_values, reduced

LARGE = Limits(mesh_ranks=1)


@pytest.mark.parametrize(
    ("size", "links"), [(2, "auto"), (3, "tcp"), (5, "auto"), (7, "tcp"), (8, "auto"), (11, "tcp")]
)
def test_every_call(size, links):
    def check(world):
        rng, rank = np.random.default_rng(size), world.rank
        for seed, most_rows in enumerate([0, 1, 12, 90]):
            check_every_call(world, 10 * size + seed, most_rows)
        for dtype in DTYPES:
            op, root, length = rng.choice(OPS[1:]).item(), int(rng.integers(size)), rng.choice([1, 3, 17, 130, 700])
            xs = [awkward_values(rng, dtype, length) for _ in range(size)]
            assert_same_bits(world.all_reduce(xs[rank], op), reduced(xs, op), f"{op} of {length} {dtype}")
            assert_same_bits(world.broadcast(xs[rank], root), xs[root])
            assert_same_bits(world.broadcast(xs[root] if rank == root else None, root), xs[root])
            values = rng.normal(size=(size, length))
            assert_same_bits(world.scan(values[rank]), np.cumsum(values, axis=0)[rank])
        assert world.all_gather_object("x" * rank) == ["x" * each for each in range(size)]
        assert world.all_reduce(abs(rank - 1.0), "minloc") == (0.0, 1)

    with thread_ranks(size, links, TINY_AND_LARGE) as ranks:
        ranks.each(check)


def test_real_sizes():
    def check(world):
        for seed, most_rows in enumerate([100, 5000]):
            check_every_call(world, seed, most_rows)
        x = xs[world.rank].copy()
        assert_same_bits(world.all_reduce(x, out=x), total)

    xs = [np.random.default_rng(rank).random(1_100_003, "f4") for rank in range(5)]
    total = reduced(xs)
    with thread_ranks(5, "auto", LARGE) as ranks:
        ranks.each(check)


def test_errors_are_those_of_a_small_group(transport):
    def odd_one_out(call):
        return lambda world: call(world) if world.rank else world.all_reduce(ones(2))

    with thread_ranks(2, transport) as small, thread_ranks(2, transport, LARGE) as large:
        for call in [*DISAGREEMENTS.values(), *map(odd_one_out, REFUSALS.values())]:
            expected = list(map(repr, small.errors(call)))
            assert list(map(repr, large.errors(call))) == expected and "MismatchError" in expected[0]
        assert_usable(large)


@pytest.mark.parametrize("odd", [0, 3, 5])
def test_a_digest_stands_for_a_long_signature_until_ranks_differ(odd):
    def layers(last):
        return {f"layer {number}": ones(last if number == 199 else 1) for number in range(200)}

    def sent():
        return sum(metrics.lanes.totals(metrics.SENT).values())

    with thread_ranks(6, "tcp", dataclasses.replace(LARGE, attached_in_large=0)) as ranks:
        before = sent()
        assert ranks.each(lambda world: world.all_reduce(layers(1))["layer 7"][0]) == [6] * 6
        values, opening = 16 * 800, 12 * 300
        assert values / 2 < sent() - before < values + opening  # the signature alone takes 7,000 bytes

        others = {0: "ranks 1-5", 3: "ranks 0-2, 4-5", 5: "ranks 0-4"}[odd]
        [message] = set(map(str, ranks.errors(lambda world: world.all_reduce(layers(1 + (world.rank == odd))))))
        assert message.startswith("all_reduce #2 differs between ranks: x['layer 199'] is ")
        assert f"float32 (2,) on rank {odd}" in message and f"float32 (1,) on {others}" in message

        ranks.each(lambda world: [world.all_reduce(ones(2)) for _ in range(2)])  # the engine now repeats this by itself
        errors = ranks.errors(lambda world: world.all_reduce(layers(1) if world.rank == odd else ones(2)))
        assert all(isinstance(error, em.MismatchError) and f"a dict on rank {odd}" in str(error) for error in errors)
        received = ranks.each(lambda world: world.broadcast(layers(3) if world.rank == odd else None, odd))
        assert [len(each["layer 199"]) for each in received] == [3] * 6
