"""One client drives one worker with one library, and prints the microseconds that each measure takes.

python -m benchmarks.remote_ops LIBRARY PORT
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

CHAIN_OPS = 500
MEASURE_SECS = 1.5
FEWEST_CALLS = 5
SMALL = np.array([[1, 2], [3, 4]], "f4")

Figures = dict[str, float]


def timed_calls(call: Callable[[], Any]) -> tuple[list[float], Any]:
    """The seconds that each took, and the last one's result."""
    seconds: list[float] = []
    end = time.perf_counter() + MEASURE_SECS
    while len(seconds) < FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        last = call()
        seconds.append(time.perf_counter() - start)
    return seconds, last


def median_microseconds(call: Callable[[], Any], expected: np.ndarray) -> float:
    """The first and last results are checked, and the first call is not timed."""
    first = call()
    seconds, last = timed_calls(call)
    if not (np.array_equal(first, expected) and np.array_equal(last, expected)):
        raise RuntimeError("the library gave a wrong result")
    return statistics.median(seconds) * 1e6


def figures(
    x: Any,
    add: Callable[[Any, Any], Any],
    fetch: Callable[[Any], Any],
    there_and_back: Callable[[np.ndarray], Any],
    add_and_fetch: Callable[[], Any] | None = None,
) -> Figures:
    """`x` is SMALL, on the worker."""

    def chain() -> Any:
        total = x
        for _ in range(CHAIN_OPS):
            total = add(total, x)
        return fetch(total)

    large = np.arange(16 << 20, dtype="f4")
    return {
        "a small op in a chain": median_microseconds(chain, SMALL * (CHAIN_OPS + 1)) / CHAIN_OPS,
        "one op and its fetch": median_microseconds(add_and_fetch or (lambda: fetch(add(x, x))), SMALL * 2),
        "64 MiB there and back": median_microseconds(lambda: there_and_back(large), large),
    }


@contextlib.contextmanager
def eagermesh_worker() -> Iterator[Any]:
    """Gives the library, whose ops then run on a worker."""
    import eagermesh as em

    with em.LocalCluster(1) as cluster, em.connect(cluster), em.device("/job:worker/task:0"):
        yield em


def with_eagermesh(_: str) -> Figures:
    with eagermesh_worker() as em:
        return figures(em.asarray(SMALL), lambda a, b: a + b, em.Tensor.numpy, lambda a: (+em.asarray(a)).numpy())


def serve_tensorflow(cluster: dict[str, list[str]]) -> None:
    import tensorflow as tf

    tf.distribute.Server(cluster, job_name="worker", task_index=0).join()


@contextlib.contextmanager
def tensorflow_worker(port: str) -> Iterator[Any]:
    cluster = {"worker": [f"127.0.0.1:{port}"]}
    start_worker(serve_tensorflow, cluster)
    import tensorflow as tf

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster), make_master_device_default=False)
    with tf.device("/job:worker/task:0/device:CPU:0"):
        yield tf


def with_tensorflow(port: str) -> Figures:
    with tensorflow_worker(port) as tf:
        return figures(tf.identity(SMALL), lambda a, b: a + b, lambda t: t.numpy(), lambda a: tf.identity(a).numpy())


def add_held(a: Any, b: Any) -> Any:
    return a.local_value() + b.local_value()


def serve_torch() -> None:
    from torch.distributed import rpc

    rpc.init_rpc("worker", rank=1, world_size=2)
    rpc.shutdown()  # serves until the client leaves


def with_torch(port: str) -> Figures:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    start_worker(serve_torch)
    import torch
    from torch.distributed import rpc

    rpc.init_rpc("client", rank=0, world_size=2)
    small = torch.from_numpy(SMALL)
    return figures(
        rpc.remote("worker", torch.clone, (small,)),
        lambda a, b: rpc.remote("worker", add_held, (a, b)),
        lambda held: held.to_here().numpy(),
        lambda a: rpc.rpc_sync("worker", torch.positive, (torch.from_numpy(a),)).numpy(),
        lambda: rpc.rpc_sync("worker", torch.add, (small, small)).numpy(),
    )


def start_worker(serve: Callable[..., None], *arguments: object) -> None:
    multiprocessing.get_context("spawn").Process(target=serve, args=arguments, daemon=True).start()


def report_and_exit(measured: Figures) -> NoReturn:
    print(f"\nfigures: {json.dumps(measured)}", flush=True)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    os._exit(0)  # the peers' own shutdown would wait for that worker


if __name__ == "__main__":
    measure = {"eagermesh": with_eagermesh, "tensorflow": with_tensorflow, "torch-rpc": with_torch}[sys.argv[1]]
    report_and_exit(measure(sys.argv[2]))
