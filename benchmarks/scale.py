"""What a rank holds and spends as its group grows: descriptors, and the CPU of forming and of shrinking.

python -m benchmarks.scale [ranks ...]

The ranks use TCP. Descriptors are counted while they are split into two subgroups. `init` includes starting the task's
server, whereas `split` only forms another group of all the ranks. CPU time is the whole process's, in every thread, and
includes what it spends while it waits. No rank begins until all have imported the package.
"""

import fcntl
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import eagermesh as em
import eagermesh.client.contexts.connecting
import eagermesh.client.joining.join  # so that importing does not count as forming
from benchmarks.jobs import output_of

SIZES = (8, 16, 64)
QUANTITIES = {"descriptors": "descriptors", "init": "init, ms", "split": "split, ms", "shrink": "shrink, ms"}

Figures = dict[int, dict[str, dict[str, float]]]


def measure(sizes: Sequence[int] = SIZES) -> Figures:
    """By the number of ranks and the quantity, the mean and the worst rank."""
    figures: Figures = {}
    print("ranks", *(f"{title + ' (worst)':>22}" for title in QUANTITIES.values()))
    for size in sizes:
        ranks = _run_job(size)
        columns = {quantity: [rank[quantity] for rank in ranks] for quantity in QUANTITIES}
        figures[size] = {name: {"mean": statistics.mean(each), "worst": max(each)} for name, each in columns.items()}
        cells = (f"{each['mean']:.0f} ({each['worst']:.0f})" for each in figures[size].values())
        print(f"{size:5}", *(f"{cell:>22}" for cell in cells), flush=True)
    return figures


def _run_job(size: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as pool:
        folder = Path(name)
        launcher = [Path(sys.executable).with_name("eagermesh"), "run", "-n", size, "--on-failure", "continue"]
        with (folder / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            job = pool.submit(output_of, [([*launcher, __file__, "--rank", folder], {"EAGERMESH_TRANSPORT": "tcp"})])
            while not job.done() and len(list(folder.glob("*.ready"))) < size:
                time.sleep(0.2)
        job.result()
        return json.loads((folder / "figures").read_text())


def _be_rank(folder: Path) -> None:
    (folder / f"{os.getpid()}.ready").touch()
    with (folder / "gate").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    figures = {}
    began = time.process_time()
    world = em.init()
    world.barrier()
    figures["init"] = (time.process_time() - began) * 1000

    began = time.process_time()
    with world.split(0):
        world.barrier()
        figures["split"] = (time.process_time() - began) * 1000
        world.barrier()

    with world.split(world.rank % 2) as half:
        for group in (world, half):
            for length in (1, 1 << 18):
                if group.all_reduce(np.ones(length))[-1] != group.size:
                    raise SystemExit("wrong sum")
        world.barrier()
        figures["descriptors"] = len(os.listdir("/proc/self/fd")) - 1  # the listing's own
        world.barrier()
    world.barrier()

    if world.rank == world.size // 2:
        time.sleep(0.5)  # so that the others are waiting for it
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        world.barrier()
    except em.PeerLostError:
        began = time.process_time()
        world = world.shrink()
        world.barrier()
        figures["shrink"] = (time.process_time() - began) * 1000
    everyone = world.all_gather_object(figures)
    if world.rank == 0:
        (folder / "figures").write_text(json.dumps(everyone))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        _be_rank(Path(sys.argv[2]))
    else:
        measure([int(size) for size in sys.argv[1:]] or SIZES)
