"""The comparison's own logic. None of this needs a peer."""

import re
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import eagermesh as em
from benchmarks import arrays, compare, page, remote_ops, step, timing
from benchmarks.parts import OTHER_CALLS
from benchmarks.workloads import Eagermesh
from tests.support.commands import ROOT, finished
from tests.support.groups import thread_ranks

WORKLOADS = ["all_reduce", "shared_all_reduce", "fresh_all_reduce", "fused", *OTHER_CALLS]
MARKED = re.compile(r"(<!-- begin (\w+) -->)(.*?)(<!-- end \2 -->)", re.DOTALL)


def result(table, ratios, machine="an abacus"):
    rows = [
        {"ranks": ranks, "size": size, "peer": "Open MPI", "ours": 1000, "theirs": 1000 * ratio, "ratio": ratio}
        for ranks, pair in zip((2, 4), ratios, strict=True)
        for size, ratio in zip(("4 B", "1 MiB"), pair, strict=True)
    ]
    return {"machine": machine, "versions": ["openmpi 5"], "tables": {table: rows}}


def blocks(docs):
    return {name: text.strip() for _, name, text, _ in MARKED.findall((docs / "performance.md").read_text())}


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "performance.md").write_text(MARKED.sub(r"\1\n\4", (ROOT / "docs/performance.md").read_text()))
    return tmp_path


def test_a_part_changes_only_its_own_tables_and_every_loss_is_listed(docs):
    prose = (docs / "performance.md").read_text()
    compare.publish(docs, "tcp", result("tcp", [(2, 8), (0.5, 0.999)]))
    before = blocks(docs)
    assert "| 4 B | 1.00 ms | 2.00 ms | 2.00 | 1.00 ms | 500 µs | 0.50 |" in before["tcp"]
    assert before["tcp"].endswith("| geometric mean |  |  | **4.00** |  |  | **0.71** |")

    compare.publish(docs, "calls", result("broadcast", [(1, 0.25), (3, 3)], "a slide rule"))
    after = blocks(docs)
    assert {name for name in after if after[name] != before[name]} == {"broadcast", "hardware", "losses"}
    assert after["losses"].splitlines()[2:] == [
        "| all-reduce over TCP | Open MPI | 4 | 4 B | 0.50 |",
        "| all-reduce over TCP | Open MPI | 4 | 1 MiB | 0.99 |",
        "| `broadcast` | Open MPI | 2 | 1 MiB | 0.25 |",
    ]
    assert "`calls`: measured on a slide rule, openmpi 5." in after["hardware"]
    assert MARKED.sub(r"\1\n\4", (docs / "performance.md").read_text()) == prose


def test_remote_ops_show_each_peer_beside_one_time_of_ours(docs):
    rows = [
        {"ranks": 1, "size": "a fetch", "peer": peer, "ours": 100, "theirs": theirs, "ratio": theirs / 100}
        for peer, theirs in [("TensorFlow", 1500), ("PyTorch RPC", 80)]
    ]
    workers = [{"ranks": 1, "measure": "memory", "value": "7 MB"}]
    for part, tables in [("remote-ops", {"remote_ops": rows}), ("workers", {"workers": workers})]:
        compare.publish(docs, part, {"machine": "an abacus", "versions": [], "tables": tables})
    shown = blocks(docs)
    assert shown["remote_ops"].splitlines()[::2] == [
        "| Measure | eagermesh | TensorFlow | ratio | PyTorch RPC | ratio |",
        "| a fetch | 100 µs | 1.50 ms | 15.00 | 80.0 µs | 0.80 |",
    ]
    assert shown["workers"].endswith("| memory | 7 MB |")
    assert shown["losses"].splitlines()[2:] == ["| remote ops | PyTorch RPC | 1 | a fetch | 0.80 |"]


@pytest.mark.slow
def test_training_in_pytorch_is_shown_in_steps_a_second(docs):
    row = {"ranks": 2, "size": "a model", "peer": "Gloo", "ours": 400_000, "theirs": 500_000, "ratio": 1.25}
    compare.publish(docs, "torch-steps", {"machine": "an abacus", "versions": [], "tables": {"torch_steps": [row]}})
    assert blocks(docs)["torch_steps"].endswith("| a model | 2.50 | 2.00 | 1.25 |")


def test_the_step_is_timed_only_if_it_gives_numpys_losses(monkeypatch):
    monkeypatch.setattr(remote_ops, "MEASURE_SECS", 0)
    assert list(step.figures(em, em.asarray, em.mean)) == ["eager step", "traced step"]
    with pytest.raises(RuntimeError, match="wrong result"):
        step.figures(em, em.asarray, lambda x: em.mean(x) * 1.01)


def test_the_array_cases_are_timed_only_if_they_give_numpys_results(monkeypatch):
    monkeypatch.setattr(remote_ops, "MEASURE_SECS", 0)
    assert len(arrays.figures((em, em.asarray), shrink=256)) == 5
    with pytest.raises(RuntimeError, match="wrong result in k_means"):
        arrays.figures((np, np.negative), shrink=256)


def test_the_array_cases_have_a_mean_for_each_peer():
    rows = [
        {"size": size, "peer": peer, "ours": 1, "theirs": ratio, "ratio": ratio}
        for peer, ratios in [("Dask", (2, 50)), ("NumPy", (1, 4))]
        for size, ratio in zip("ab", ratios, strict=True)
    ]
    assert page.render("arrays", rows).endswith("| geometric mean |  |  | **10.00** |  | **2.00** |")


def test_the_chart_has_a_point_for_each_ratio_on_a_logarithmic_scale(docs):
    compare.publish(docs, "tcp", result("tcp", [(0.25, 1), (4, 16)]))
    heights = [float(point.get("cy")) for point in ElementTree.parse(docs / "performance.svg").findall("{*}circle")]
    rise = heights[0] - heights[1]
    assert rise > 0
    assert heights == pytest.approx([heights[0] - rise * index for index in range(4)], abs=0.3)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_passes_its_check_and_fails_it_on_the_wrong_data(workload):
    def check(world, error):
        library = Eagermesh(world)
        library.scale += error
        case = getattr(library, workload)(2000)
        return case.is_right() & case.is_right()

    with thread_ranks(4) as ranks:
        assert all(ranks.each(lambda world: check(world, 0)))
        assert not all(ranks.each(lambda world: check(world, 1)))


def test_a_wrong_result_on_one_rank_stops_them_all():
    def run(world):
        with pytest.raises(SystemExit, match="wrong result"):
            timing.take_turns("sum", timing.Case(world.barrier, lambda: world.rank == 0, Eagermesh(world).maximum))

    with thread_ranks(2) as ranks:
        ranks.each(run)


def test_a_batch_lasts_until_the_last_rank_has_finished():
    def run(world):
        case = timing.Case(lambda: time.sleep(0.02 * world.rank), lambda: True, Eagermesh(world).maximum)
        return timing.take_turns("sleep", case)[0]

    with thread_ranks(2) as ranks:
        assert min(ranks.each(run)[0]) >= 20_000


@pytest.mark.slow
def test_the_seccomp_filter_refuses_both_calls():
    script = """
import ctypes
from benchmarks.seccomp import refuse_process_vm_calls
libc = ctypes.CDLL(None)
def copy_nothing():
    return [call(0, None, None, None, None, None) for call in (libc.process_vm_readv, libc.process_vm_writev)]
print(copy_nothing(), refuse_process_vm_calls() or copy_nothing())
"""
    assert finished(sys.executable, "-c", script, cwd=ROOT, text=True).stdout == "[0, 0] [-1, -1]\n"


@pytest.mark.slow
def test_a_part_runs_from_the_command_line():
    run = finished(sys.executable, "-m", "benchmarks.compare", "--quick", "fresh", cwd=ROOT, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(r"^\| 1 MiB( \| [\d.]+( .s)?){6} \|$", run.stdout, re.MULTILINE)
