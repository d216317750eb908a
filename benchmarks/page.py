"""Writes the figures into the performance page, each table between its pair of markers."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

# By part: "machine", "versions", and "tables", which holds each table's rows.
Results = dict[str, dict[str, Any]]
Row = dict[str, Any]

_TITLES = {
    "ordinary": "all-reduce",
    "shared": "all-reduce of shared arrays",
    "refused": "all-reduce, `process_vm_readv` refused",
    "tcp": "all-reduce over TCP",
    "gloo": "all-reduce over TCP",
    "tensorflow": "all-reduce over TCP",
    "delayed": "all-reduce with 1 ms of delay",
    "fused": "fused all-reduce",
    "ping_pong": "send and recv",
    "remote_ops": "remote ops",
    "step": "training",
    "arrays": "sharded tensors",
    "torch": "all-reduce in PyTorch",
    "torch_steps": "training in PyTorch",
}
# The tables that measure eagermesh against itself, each with the heading of the slower way.
_OWN_VARIANTS = {"fresh": "new array", "encrypted": "encrypted"}


def tables_of(results: Results) -> dict[str, list[Row]]:
    return {name: rows for part in results.values() for name, rows in part["tables"].items()}


def filled(page: str, results: Results) -> str:
    tables = tables_of(results)
    blocks = {name: render(name, rows) for name, rows in tables.items()}
    for name, text in (blocks | {"hardware": _hardware(results), "losses": _losses(tables)}).items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        match = re.search(f"{begin}(.*?){end}", page, re.DOTALL)
        if not match:
            raise SystemExit(f"the page has no place for a table; add the lines {begin} and {end}")
        page = f"{page[: match.start(1)]}\n\n{text}\n\n{page[match.end(1) :]}"
    return page


def render(name: str, rows: list[Row]) -> str:
    if name in ("remote_ops", "step"):
        return _beside_peers(rows)
    if name in ("arrays", "delayed"):
        return _beside_peers(rows, with_means=True)
    if name == "torch_steps":
        return _steps_a_second(rows)
    if name in ("workers", "sharded", "store"):
        return _markdown(["Measure", "Result"], [[row["measure"], row["value"]] for row in rows], text_columns=1)
    by_ranks = defaultdict(list)
    for row in rows:
        by_ranks[row["ranks"]].append(row)
    if name in _OWN_VARIANTS:
        return _beside_itself(by_ranks, _OWN_VARIANTS[name])
    if name in ("footprint", "scale"):
        return _by_measure(by_ranks, "highest" if name == "footprint" else "mean (worst)")
    return _comparison(by_ranks)


def _comparison(by_ranks: dict[int, list[Row]]) -> str:
    peers = {row["peer"] for rows in by_ranks.values() for row in rows}
    peer = next(iter(peers)) if len(peers) == 1 else "fastest MPI"
    columns = {}
    for ranks, rows in by_ranks.items():
        ratios = [row["ratio"] for row in rows]
        columns[ranks] = [
            [_time(row["ours"]), _time(row["theirs"]) + f" ({row['peer']})" * (len(peers) > 1), _ratio(row["ratio"])]
            for row in rows
        ] + [["", "", f"**{_ratio(statistics.geometric_mean(ratios))}**"]] * (len(rows) > 1)
    sizes = [row["size"] for row in next(iter(by_ranks.values()))]
    return _side_by_side("Size", [*sizes, "geometric mean"], ["eagermesh", peer, "ratio"], columns)


def _beside_peers(rows: list[Row], *, with_means: bool = False) -> str:
    lines: dict[str, list[str]] = {}
    for row in rows:
        line = lines.setdefault(row["size"], [row["size"], _time(row["ours"])])
        line += [_time(row["theirs"]), _ratio(row["ratio"])]
    peers = dict.fromkeys(row["peer"] for row in rows)
    if with_means:
        means = [statistics.geometric_mean(row["ratio"] for row in rows if row["peer"] == peer) for peer in peers]
        lines[""] = ["geometric mean", "", *(cell for mean in means for cell in ("", f"**{_ratio(mean)}**"))]
    header = ["Measure", "eagermesh", *(heading for peer in peers for heading in (peer, "ratio"))]
    return _markdown(header, lines.values(), text_columns=1)


def _steps_a_second(rows: list[Row]) -> str:
    lines = [
        [row["size"], f"{1e6 / row['ours']:.2f}", f"{1e6 / row['theirs']:.2f}", _ratio(row["ratio"])] for row in rows
    ]
    return _markdown(["Steps a second", "eagermesh", "Gloo", "ratio"], lines, text_columns=1)


def _beside_itself(by_ranks: dict[int, list[Row]], variant: str) -> str:
    columns = {
        ranks: [[_time(row["ours"]), _time(row["theirs"]), f"{1 / row['ratio']:.2f}"] for row in rows]
        for ranks, rows in by_ranks.items()
    }
    rows = next(iter(by_ranks.values()))
    return _side_by_side("Size", [row["size"] for row in rows], [variant, rows[0]["peer"], "times as long"], columns)


def _by_measure(by_ranks: dict[int, list[Row]], heading: str) -> str:
    columns = {ranks: [[row["value"]] for row in rows] for ranks, rows in by_ranks.items()}
    return _side_by_side("Measure", [row["measure"] for row in next(iter(by_ranks.values()))], [heading], columns)


def _side_by_side(corner: str, labels: list[str], headings: list[str], columns: dict[int, list[list[str]]]) -> str:
    """One group of columns for each number of ranks."""
    first, *rest = headings
    header = [corner, *(heading for ranks in columns for heading in [f"{ranks} ranks: {first}", *rest])]
    groups_by_line = zip(*columns.values(), strict=True)
    lines = [
        [label, *(cell for group in groups for cell in group)]
        for label, groups in zip(labels, groups_by_line, strict=False)
    ]
    return _markdown(header, lines, text_columns=1)


def _losses(tables: dict[str, list[Row]]) -> str:
    lines = [
        [_TITLES.get(name, f"`{name}`"), row["peer"], str(row["ranks"]), row["size"], _ratio(row["ratio"])]
        for name, rows in tables.items()
        for row in rows
        if name not in _OWN_VARIANTS and row.get("ratio", 1) < 1 and not row["peer"].startswith("eagermesh")
    ]
    header = ["Call", "Against", "Ranks", "Size", "Ratio"]
    return _markdown(header, lines, text_columns=2) if lines else "No measured ratio is below 1."


def _hardware(results: Results) -> str:
    parts_by_machine = defaultdict(list)
    for name, part in results.items():
        parts_by_machine[part["machine"]].append(name)
    lines = []
    for machine, names in parts_by_machine.items():
        versions = sorted({version for name in names for version in results[name]["versions"]})
        subject = "Measured" if len(parts_by_machine) == 1 else f"`{'`, `'.join(names)}`: measured"
        lines.append(f"{subject} on {', '.join([machine, *versions])}.")
    return "\n\n".join(lines)


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def _time(microseconds: float) -> str:
    value, unit = (microseconds, "µs") if microseconds < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def _ratio(ratio: float) -> str:
    """A loss never rounds up to a draw."""
    return f"{min(ratio, 0.99) if ratio < 1 else ratio:.2f}"
