"""Ranks fill their windows before they know what their peers are doing, whatever the call before has left there."""

import random
import time

import numpy as np
import pytest

import eagermesh as em
from eagermesh.native.loader import IS_NATIVE
from tests.support.groups import TINY, thread_ranks

pytestmark = pytest.mark.skipif(not IS_NATIVE, reason="windows need the native module")


def make_call(world, number, lengths):
    """All ranks choose the same call, and each chooses alone whether to be late and to use a shared array."""
    common, own = random.Random(number), random.Random(f"{number} {world.rank}")
    length, root = common.choice(lengths), common.randrange(world.size)
    pattern = np.arange(length, dtype="i4") + number
    x = (world.empty if own.random() < 0.3 else np.empty)(length, "i4")
    x[:] = pattern * (world.rank + 1)
    total = pattern * (world.size * (world.size + 1) // 2)
    if own.random() < 0.1:
        time.sleep(0.001)
    match common.randrange(9):
        case 0:
            assert np.array_equal(world.reduce_scatter(x), np.array_split(total, world.size)[world.rank])
        case 1:
            result = world.reduce(x, root=root)
            assert np.array_equal(result, total) if world.rank == root else result is None
        case 2:
            with pytest.raises(em.MismatchError):
                world.all_reduce(x if world.rank == root else np.zeros(length + 1, "i4"))
        case 3:
            got = world.all_reduce({"whole": x, "part": x[::3].astype("i8")})
            assert np.array_equal(got["whole"], total) and np.array_equal(got["part"], total[::3])
        case 4:
            values, ranks = world.all_reduce(x + 1, "minloc")
            assert np.array_equal(values, pattern + 1) and not ranks.any()
        case 5:
            name = common.choice([None, "named"])
            assert np.array_equal(world.background.all_reduce(x, name=name).result(), total)
        case 6:  # fewer rows than ranks, so some slices are empty
            rows = world.reduce_scatter(x.reshape(1, -1))
            assert np.array_equal(rows, np.array_split(total.reshape(1, -1), world.size)[world.rank])
        case _:
            assert np.array_equal(world.all_reduce(x, out=x), total)


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize(
    ("limits", "lengths"),
    [(TINY, [1, 5, 8, 30, 40, 97, 130, 700]), (None, [1, 65, 1000, 6000, 20_001, 70_000, 400_003])],
    ids=["tiny", "default"],
)
def test_any_call_may_follow_any_other(size, limits, lengths):
    with thread_ranks(size, "shm", limits) as ranks:
        ranks.each(lambda world: [make_call(world, number, lengths) for number in range(200)])
