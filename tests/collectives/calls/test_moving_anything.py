"""Objects and arrays of opaque dtypes in the calls that only move values, and their `out=`."""

import numpy as np
import pytest

import eagermesh as em
from eagermesh.collectives.calls import opaque
from eagermesh.core.dtypes import bfloat16
from tests.support.groups import TINY, thread_ranks

PADDED = np.dtype(
    [("id", "u1"), ("at", ">f8", (2,)), (("Title", "inner"), [("t", "M8[ms]"), ("w", bfloat16)])], align=True
)
OPAQUE = [
    np.array([(n, (n / 2, -n), (n, n)) for n in range(12)], PADDED),
    np.array([(n, str(n)) for n in range(12)], "i4,U3")[["f1", "f0"]],
    np.arange(12).astype("M8[s]"),
    np.arange(24).astype("m8[10us]")[::2],
    np.array(["é" * n for n in range(12)]),
    np.array([b"a\0b" * n for n in range(12)]),
]
OBJECTS = [None, "stop", {"a": [1, b"b"], (1, 2): {3}}, 2**100, frozenset({1, 2})]


@pytest.fixture(scope="module", params=[None, TINY], ids=["attached", "streamed"])
def ranks(request):
    with thread_ranks(3, limits=request.param) as ranks:
        yield ranks


def assert_equal(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape) and np.all(got == expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda world, x: world.broadcast(x, out=x),
        lambda world, x: world.scatter([x.copy()] * 3, out=x),
        lambda world, x: world.sendrecv(x, (world.rank + 1) % 3, (world.rank - 1) % 3, out=x),
        lambda world, x: world.background.sendrecv(x, (world.rank + 1) % 3, (world.rank - 1) % 3, out=x).result(),
    ],
)
@pytest.mark.parametrize("length", [2, 200_000])
def test_a_view_of_some_fields_as_out_leaves_the_other_fields_alone(ranks, call, length):
    def run(world):
        particles = np.full(length, world.rank + 1, [("x", "f8"), ("id", "i8"), ("v", "f8")])
        call(world, particles[["x", "v"]])
        assert (particles["id"] == world.rank + 1).all()
        return np.unique([particles["x"], particles["v"]]).tolist()

    assert ranks.each(run) in ([[1], [1], [1]], [[3], [1], [2]])


def test_a_view_of_fields_among_objects_is_refused(ranks):
    view = np.zeros(2, [("x", "f8"), ("note", "O")])[["x"]]
    for call in (lambda: ranks[0].send({"x": view}, 1), lambda: ranks[0].recv(1, out=view)):
        with pytest.raises(em.InvalidArgumentError, match="repack_fields"):
            call()


@pytest.mark.parametrize("x", OPAQUE, ids=lambda x: x.dtype.str)
def test_opaque_arrays_move_unchanged(ranks, x):
    def run(world):
        rank, parts = world.rank, np.split(x, 3)
        assert_equal(world.broadcast(None if rank else x), x)
        assert_equal(world.broadcast_object({"x": x})["x"], x)
        assert_equal(world.all_gather(np.split(x, [1, 5])[rank]), x)
        assert_equal(world.scatter(parts), parts[rank])
        assert world.scatter(x[:3]) == x[rank]
        assert_equal(world.all_to_all(parts)[2], parts[rank])
        if (whole := world.gather(parts[rank], out=np.empty(12, x.dtype))) is not None:
            assert_equal(whole, x)
        for sent in (x, x, x[3]):
            world.send(sent, (rank + 1) % 3)
        source = (rank - 1) % 3
        assert world.probe(source) == (source, 0, x.shape, x.dtype)
        assert_equal(world.recv(source), x)
        assert_equal(world.recv(source, out=np.empty(12, x.dtype)), x)
        assert world.recv(source) == x[3]

    ranks.each(run)


def test_structured_dtypes_are_never_taken_for_each_other(ranks):
    for dtype in ("i4,i4", "i4,i4", "f4,f4"):
        assert ranks.each(lambda world, dtype=dtype: world.all_gather(np.ones(2, dtype)))[0].dtype == dtype
    for error in ranks.errors(lambda world: world.all_gather(np.ones(2, "i4,i4" if world.rank else "f4,f4"))):
        assert isinstance(error, em.MismatchError) and "dtype" in str(error)


@pytest.mark.parametrize("x", [np.zeros(2, "i4,O"), np.zeros(2, object), np.zeros(2, [])], ids=str)
def test_pointers_never_travel(ranks, x):
    with pytest.raises(em.InvalidArgumentError, match="not supported"):
        ranks[0].send(x, 1)


@pytest.mark.parametrize("text", ['"O"', '"T"', '"<f8"', '"i4,O"', '["<U1",[2]]', '{"names":["a"]}', "[", '"S0"', "7"])
def test_a_description_that_no_sender_would_write_is_refused(text):
    with pytest.raises(ValueError):
        opaque.parse(text)


@pytest.mark.parametrize("x", OBJECTS, ids=repr)
def test_objects_pass_through_messages_gather_and_scatter(ranks, x):
    def run(world):
        ring = world.sendrecv(x, (world.rank + 1) % 3, (world.rank - 1) % 3)
        return ring, world.gather(x, root=1), world.scatter([x, world.rank, x] if world.rank == 2 else None, root=2)

    assert ranks.each(run) == [(x, None, x), (x, [x] * 3, 2), (x, None, x)]


def test_one_rank_with_an_object_makes_a_gather_give_a_list(ranks):
    for _ in range(2):
        assert ranks.each(lambda world: world.gather(np.ones(1)))[0].tolist() == [1, 1, 1]
    array, nothing, number = ranks.each(lambda world: world.gather([np.ones(1), None, 2][world.rank]))[0]
    assert (array.tolist(), nothing, number) == ([1], None, 2)
    assert [type(x) for x in ranks.each(lambda world: world.scatter([1, 2.5, True]))] == [int, float, bool]


def test_what_arrived_as_an_array_still_does(ranks):
    assert ranks.each(lambda world: world.gather(b"ab"))[0].tolist() == [97, 98] * 3
    for x in (b"ab", [97, 98]):
        assert ranks[0].sendrecv(x, 0, 0).tolist() == [97, 98]
    words = np.array([["a", "bc" * 20]], np.dtypes.StringDType())
    assert_equal(ranks[0].sendrecv(words, 0, 0), words)


@pytest.mark.parametrize("length", [1, 40])
def test_every_result_may_go_into_an_out(ranks, length):
    def run(world):
        rank, x = world.rank, np.arange(length) + 100 * world.rank
        rows = np.arange(length) + 100 * np.arange(3)[:, None]
        for _ in range(2):  # the engine repeats the second by itself
            out = np.zeros(length, int)
            assert world.reduce(x, root=1, out=out) is (out if rank == 1 else None)
            assert_equal(out, rows.sum(0) * (rank == 1))
            out = np.zeros((3, length), int)
            assert world.gather(x, stack=True, out=out) is (None if rank else out)
            assert_equal(out, rows * (rank == 0))
            for out in (np.zeros(length, int), np.zeros(2 * length, int)[::2], None if rank == 1 else x.copy()):
                assert_equal(world.scatter(None if rank else rows, out=out), x)
            mine = rows + rank
            assert world.all_to_all(mine, out=mine) is mine
            assert_equal(mine, x + np.arange(3)[:, None])
        outs = [np.zeros(length + source, int) for source in range(3)]
        world.all_to_all([np.full(length + rank, rank)] * 3, out=outs)
        assert [each.tolist() for each in outs] == [[source] * (length + source) for source in range(3)]
        assert len(world.scatter(None if rank else [np.ones(length + 1)] * 3)) == length + 1

    ranks.each(run)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x, out: w.gather(x, root=1, out=out), "but out has"),
        (lambda w, x, out: w.gather("text", root=1, out=out), "out cannot hold"),
        (lambda w, x, out: w.gather(x if w.rank else None, root=1, out=out), "out cannot hold"),
        (lambda w, x, out: w.gather(x if w.rank != 1 else print), "cannot travel"),
        (lambda w, x, out: w.scatter([x] * 3, out=out), "but out is"),
        (lambda w, x, out: w.scatter([x] * 3, root=1, out=out), "but out has"),
        (lambda w, x, out: w.scatter(["a", "b", "c"], out=out), "out cannot hold"),
        (lambda w, x, out: w.all_to_all([x] * 3, out=out if out is None else [x.copy(), out, x.copy()]), "from rank 1"),
    ],
)
def test_one_ranks_wrong_argument_fails_the_call_everywhere(ranks, call, message, length):
    errors = ranks.errors(lambda world: call(world, np.ones(length), np.ones(7) if world.rank == 1 else None))
    assert all(
        isinstance(error, em.MismatchError | em.InvalidArgumentError) and message in str(error) for error in errors
    )
    assert ranks.each(lambda world: world.all_reduce(1)) == [3] * 3


def test_a_broadcast_takes_text_in_a_container_and_a_reduction_does_not():
    def run(world):
        own = {"names": [f"é\ud800{world.rank}", ""], "rate": world.rank + 0.5}
        with pytest.raises(em.InvalidArgumentError, match="not str"):
            world.all_reduce(own)
        return [world.broadcast(own, root=1), world.broadcast(own if world.rank else None, root=1)]

    with thread_ranks(2) as ranks:
        assert ranks.each(run) == [[{"names": ["é\ud8001", ""], "rate": 1.5}] * 2] * 2
