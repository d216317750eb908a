import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagermesh as em
from tests.processes import wait_until
from tests.workers import LOCAL, T0, T1, T2, TASKS, assert_same, cluster, counts, ctx, spoiled  # noqa: F401

# ruff: noqa: F811
LAYOUTS = {"workers": [T0, T1, T2], "repeated": [T1, T0, T1], "one worker": [T2] * 3, "in process": [LOCAL] * 3}


@pytest.mark.parametrize("components", LAYOUTS.values(), ids=LAYOUTS)
def test_all_reduce_gives_every_component_the_reduction(ctx, components):
    parallel = em.ParallelDevice(components)
    integers = np.array([[1, -7, 100], [2, 0, 100], [4, 3, 100]], "i1")
    cases = [(integers, op, getattr(np, op)(integers, axis=0)) for op in ("mean", "min", "max")]
    cases += [
        (integers, "sum", np.array([7, -4, 44], "i1")),
        (integers > 1, "any", [True, True, True]),
        (integers > 1, "all", [False, False, True]),
        (np.array([2.0, 3.0, 7.0]), "prod", 42.0),
        (np.array([[1e8, 1], [-1e8, 1e8], [1, -1e8]], "f4"), "sum", np.array([1, 0], "f4")),
        (np.array([256, 1, 1], em.bfloat16), "sum", np.array(258, em.bfloat16)),
        (np.arange(300_000).reshape(3, -1), "sum", np.arange(100_000) * 3 + 300_000),
    ]
    for values, op, expected in cases:
        results = parallel.unpack(parallel.all_reduce(parallel.pack(values), op))
        assert [result.device for result in results] == components
        for result in results:
            assert_same(result, expected)


def test_values_stay_off_the_client_and_stats_name_the_transports(ctx):
    pair = em.ParallelDevice([T1, T2])
    packed = pair.pack([em.asarray([1, 2], device=T1), em.asarray([10, 20], device=T2)])
    packed = pair.all_reduce(pair.all_reduce(packed))
    assert (counts(ctx, "bytes_from_client"), counts(ctx, "bytes_to_client")) == ([0, 16, 16], [0, 0, 0])
    assert counts(ctx, "transports") == [{}, {TASKS[2]: "shm"}, {TASKS[1]: "shm"}]
    assert_same(pair.unpack(packed)[0], [22, 44])


def test_everything_works_over_tcp(monkeypatch):
    monkeypatch.setenv("EAGERMESH_TRANSPORT", "tcp")
    with em.LocalCluster(2) as cluster, em.connect(cluster) as context:
        x = em.asarray(np.arange(500_000), device=T0)
        pair = em.ParallelDevice([T0, T1])
        assert_same(pair.unpack(pair.all_reduce(pair.pack([x, -x * 3])))[1], np.arange(500_000) * -2)
        assert counts(context, "transports") == [{TASKS[1]: "tcp"}, {TASKS[0]: "tcp"}]


def test_an_op_runs_on_each_component(ctx):
    pair = em.ParallelDevice([T1, T2])
    result = pair.pack([1, 2]) * em.asarray([1, 10], device=T0) + 5
    assert result.device is pair
    for part, expected in zip(pair.unpack(result), [[6, 15], [7, 25]], strict=True):
        assert_same(part, expected)


@pytest.mark.parametrize("components", [[T0, T1, T2], [T1, T1, T0]])
def test_a_spoiled_input_fails_every_output_and_the_device_stays_usable(ctx, components):
    parallel = em.ParallelDevice(components)
    packed = parallel.pack([[1, 2], spoiled(T1), [3, 4]])
    with pytest.raises(em.InvalidArgumentError, match="pow failed"):
        ctx.sync()
    for result in parallel.unpack(parallel.all_reduce(packed)):
        with pytest.raises(em.Error, match="pow failed"):
            result.numpy()
    ctx.sync()
    assert_same(parallel.unpack(parallel.all_reduce(parallel.pack([1, 2, 4])))[2], 7)


def test_threads_reduce_at_once(ctx):
    devices = [em.ParallelDevice([T0, T1, T2]), em.ParallelDevice([T2, T1, T0])]

    def work(index):
        parallel = devices[index % 2]
        x = em.asarray(index, device=T1)
        for _ in range(15):
            x = parallel.unpack(parallel.all_reduce(parallel.pack([x, x + 1, x + 2]), "max"))[0]
        return int(x)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [30, 31, 32, 33]


def test_a_dropped_device_frees_its_group(cluster, ctx):
    def descriptors():
        ctx.sync()
        return len(os.listdir(f"/proc/{cluster.pids[0]}/fd"))

    def use():
        pair = em.ParallelDevice([T0, T1])
        assert_same(pair.unpack(pair.all_reduce(pair.pack([1, 2])))[0], 3)
        return pair

    held = [use() for _ in range(5)]
    with_groups = descriptors()
    held.clear()
    gc.collect()
    wait_until(lambda: descriptors() <= with_groups - 5)
    assert counts(ctx) == [0, 0, 0]


def test_misuse_is_refused_at_the_call(ctx):
    pair = em.ParallelDevice([T1, T2])
    packed = pair.pack([1, 2])
    for problem, misuse in {
        "one or more devices": lambda: em.ParallelDevice([]),
        "list of": lambda: em.ParallelDevice(T1),
        "devices, not '/job": lambda: em.ParallelDevice(pair.components[0]),
        "all be workers": lambda: em.ParallelDevice([LOCAL, T1]),
        "needs 2 values": lambda: pair.pack([1]),
        r"int64\[1\], int64\[2\]": lambda: pair.pack([[1], [1, 2]]),
        "cannot go elsewhere": lambda: pair.pack([packed, packed]),
        r"unpack\(\) it": packed.numpy,
        r"pack\(\) makes one": lambda: pair.unpack(em.asarray(1)),
        "median": lambda: pair.all_reduce(packed, "median"),
        "any": lambda: pair.all_reduce(packed > 1),
    }.items():
        with pytest.raises(em.InvalidArgumentError, match=problem):
            misuse()
