"""Measures eagermesh beside its peers, and writes the figures into docs/performance.md and its chart."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import time
from pathlib import Path
from typing import Any

from benchmarks import chart, jobs, network, page
from benchmarks.parts import PARTS, Part
from benchmarks.peers import PEERS
from benchmarks.timing import SIZES

_WATCH_SECS = 0.3


def machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / (1 << 30)
    kernel = ".".join(platform.release().split(".")[:2])
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} with {memory:.0f} GiB, "
        f"under Linux {kernel}, Python {platform.python_version()}"
    )


def warn_if_busy() -> None:
    """An MPI spins while it waits, so sharing a core costs it far more than it costs eagermesh."""

    def idle_seconds() -> float:
        return float(Path("/proc/uptime").read_text().split()[1])

    before = idle_seconds()
    time.sleep(_WATCH_SECS)
    busy_cores = os.cpu_count() - (idle_seconds() - before) / _WATCH_SECS
    if busy_cores > 0.3:
        print(f"  warning: other programs keep {busy_cores:.1f} cores busy, which can flatter eagermesh greatly")


def measure(part: Part, sizes: dict[str, int]) -> dict[str, Any]:
    runs = [part.measure(part.peers, ranks, sizes) for ranks in part.ranks]
    return {
        "machine": machine(),
        "versions": [f"numpy {importlib.metadata.version('numpy')}", *(PEERS[peer].version() for peer in part.peers)],
        "tables": {name: [row for run in runs for row in run[name]] for name in runs[0]},
    }


def publish(docs: Path, name: str, result: dict[str, Any]) -> None:
    """The other parts keep the figures of their last run."""
    record, document = docs / "performance.json", docs / "performance.md"
    known = (json.loads(record.read_text()) if record.exists() else {}) | {name: result}
    results = {part: known[part] for part in PARTS if part in known}
    document.write_text(page.filled(document.read_text("utf-8"), results), "utf-8")
    record.write_text(json.dumps(results, indent=1) + "\n")
    if chart.SERIES.keys() & result["tables"].keys():
        (docs / "performance.svg").write_text(chart.draw(page.tables_of(results)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all if none is given")
    parser.add_argument("--quick", action="store_true", help="measure less, print the tables and write nothing")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; use any of {', '.join(PARTS)}")
    parts = {name: PARTS[name] for name in args.parts or PARTS}
    sizes = {size: nbytes for size, nbytes in SIZES.items() if not args.quick or nbytes <= SIZES["1 MiB"]}

    for part in parts.values():
        for peer in part.peers:
            PEERS[peer].install()
        part.download()
    if not network.isolate() and (needy := [name for name, part in parts.items() if part.needs_namespace]):
        parser.error(f"the part {needy[0]} runs only in a network namespace of its own; run this as root")
    for name, part in parts.items():
        print(name, flush=True)
        warn_if_busy()
        start = time.monotonic()
        result = measure(part, sizes)
        for table, rows in result["tables"].items():
            print(f"\n{table}:\n{page.render(table, rows)}")
        print(f"\n{name} took {time.monotonic() - start:.0f} s\n", flush=True)
        if not args.quick:
            publish(jobs.ROOT / "docs", name, result)


if __name__ == "__main__":
    main()
