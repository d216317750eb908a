"""The memory that an in-place all-reduce adds, and the CPU that an idle group uses.

eagermesh run -n 4 benchmarks/footprint.py
"""

import time
from pathlib import Path

import numpy as np

import eagermesh as em

IDLE_SECS = 10


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def report(world: em.Group, label: str, value: float, unit: str) -> None:
    worst = world.all_reduce(value, "max")
    if world.rank == 0:
        print(f"{label}: {worst:.2f} {unit}")


with em.init() as world:
    joined = status_mib("VmRSS")
    for mib in (1, 16, 128, 1024):
        x = np.ones(mib << 18, "f4")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        for _ in range(3):
            world.all_reduce(x, out=x)
        if x.min() != x.max() or x[0] != world.size**3:
            raise SystemExit(f"wrong sum at {mib} MiB")
        report(world, f"peak extra memory, {mib} MiB in place", status_mib("VmHWM") - joined - mib, "MiB")
        del x

    start = time.process_time()
    time.sleep(IDLE_SECS)
    report(world, "CPU of an idle rank", (time.process_time() - start) / IDLE_SECS * 100, "%")
