"""What the store costs when every rank writes at once, beside the same writes made in turn.

python -m benchmarks.store 64
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import eagermesh as em
from benchmarks import jobs


def measure(ranks: int) -> dict[str, Any]:
    """Seconds on the slowest rank, CPU seconds of all, and the descriptors that the store adds to a rank."""
    print(f"  the store, {ranks} ranks", flush=True)
    environment = {
        "EAGERMESH_SIZE": str(ranks),
        "EAGERMESH_RENDEZVOUS": f"127.0.0.1:{jobs.free_ports(1)[0]}",
        "EAGERMESH_TRANSPORT": "tcp",
    }
    command: list[object] = [sys.executable, "-m", "benchmarks.store"]
    output = jobs.output_of([(command, environment | {"EAGERMESH_RANK": str(rank)}) for rank in range(ranks)])
    [line] = [line for line in output.splitlines() if line.startswith("figures: ")]
    figures = json.loads(line.removeprefix("figures: "))
    for label, each in figures.items():
        print(
            f"    {label}: {each['seconds']:.2f} s, {each['cpu_seconds']:.2f} s of CPU in all, "
            f"{each['most_descriptors']} descriptors on the leader and {each['median_descriptors']} on most ranks"
        )
    return figures


def _count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _time(world: em.Group, write: Callable[[], None], descriptors_before: int) -> dict[str, float]:
    world.barrier()
    began, cpu_began = time.perf_counter(), time.process_time()
    write()
    seconds = time.perf_counter() - began
    world.barrier()  # a rank's copy works for the others until they have finished too
    own = seconds, time.process_time() - cpu_began, _count_descriptors() - descriptors_before
    all_seconds, cpu_seconds, descriptors = zip(*world.all_gather_object(own), strict=True)
    return {
        "seconds": max(all_seconds),
        "cpu_seconds": sum(cpu_seconds),
        "most_descriptors": max(descriptors),
        "median_descriptors": sorted(descriptors)[world.size // 2],
    }


def _be_a_rank() -> None:
    logging.disable(logging.WARNING)
    with em.init() as world:

        def at_once(directory: str) -> Callable[[], None]:
            return lambda: world.store.set(f"{directory}/{world.rank}", world.rank)

        def in_turn() -> None:
            if world.rank:
                world.recv(world.rank - 1)
            world.store.set(f"in turn/{world.rank}", world.rank)
            if world.rank + 1 < world.size:
                world.send(0, world.rank + 1)

        world.sendrecv(0, (world.rank + 1) % world.size, (world.rank - 1) % world.size)  # opens the links of `in_turn`
        world.barrier()
        before = _count_descriptors()
        writes = {"all at once, unconnected": at_once("first"), "all at once": at_once("again"), "in turn": in_turn}
        figures = {label: _time(world, write, before) for label, write in writes.items()}
        expected = {f"{name}/{rank}": rank for name in ("first", "again", "in turn") for rank in range(world.size)}
        if world.store.list() != expected:
            raise SystemExit("the store lost a write")
        world.barrier()
        if world.rank == 0:
            print(f"figures: {json.dumps(figures)}")


if __name__ == "__main__":
    if "EAGERMESH_RANK" in os.environ:
        _be_a_rank()
    else:
        measure(int(sys.argv[1]) if len(sys.argv) > 1 else 64)
