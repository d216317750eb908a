"""Each of the fault suite's checks fails when it should."""

import contextlib
import mmap
import os
import random
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace as Event

import numpy as np
import pytest

import eagermesh as em
from eagermesh.links.arena import anonymous_file
from tests.chaos import checks, leftovers, sharded_workload, workload
from tests.chaos.faults import FAULTS, Episode
from tests.chaos.job import CLIENT, Layout, running_job
from tests.chaos.schedule import plan
from tests.support.groups import thread_ranks
from tests.support.processes import ROOT


class OneBitOff:
    """A group whose arrays come back with their last bit flipped."""

    def __init__(self, world):
        self._world = world

    def __getattr__(self, name):
        member = getattr(self._world, name)
        if name == "background":
            return OneBitOff(member)
        return (lambda *args, **options: flipped(member(*args, **options))) if callable(member) else member


def flipped(result):
    if isinstance(result, np.ndarray):
        result.view("u1")[-1] ^= 1
    elif isinstance(result, dict | list):
        flipped(result["all"] if isinstance(result, dict) else result[0])
    elif result is not None:
        flipped(result.result())
    return result


@pytest.fixture(scope="module")
def pair():
    with thread_ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("call", dict.fromkeys(workload.CALLS))
def test_every_call_notices_one_wrong_bit(pair, call):
    def run(world):
        step = workload.Step(world, "label")
        step.call, step.length, step.root, step.shared = call, 2000, 0, False
        step.run()

    pair.each(run)
    assert "wrong result" in str(pair.errors(lambda world: run(OneBitOff(world)))[0])


def test_a_client_notices_one_wrong_bit():
    with em.Context({"device_count": 2}) as context:
        table = sharded_workload.Table(context.devices, "label")
        table.work("label")
        table.values = table.values ^ 1
        with pytest.raises(AssertionError, match="wrong result"):
            table.work("label")


def group(key, generation, members, parent=None, time=None):
    """The reports of a group that formed and did some work."""
    time = time or generation
    facts = {"key": key, "generation": generation, "members": members, "parent": parent, "time": time}
    facts |= {"how": "shrink" if parent else "init", "joined": [] if parent else members}
    return [
        Event(kind=kind, task=task, pid=task, rank=rank, **facts)
        for kind in ("formed", "reduced")
        for rank, task in enumerate(members)
    ]


def test_generations_must_be_agreed_and_form_one_line():
    whole, majority = group("a", 0, [0, 1, 2, 3]), group("b", 1, [0, 1, 3], "a")
    deaths = [Event(kind="killed", pid=task, time=0.5) for task in (0, 1)]
    checks.check_generations(whole + majority)
    checks.check_generations(whole + deaths + group("b", 1, [2, 3], "a"))
    for complaint, later in {
        "disagree on members": majority + group("b", 1, [0, 1], "a"),
        "disagree on generation": majority + group("b", 2, [0, 1, 3], "a"),
        "out of order": group("b", 1, [1, 0, 3], "a"),
        "two groups carried on: generations": majority + group("c", 1, [0, 1, 2, 3]),
        "two groups carried on from one": majority + group("c", 2, [1, 2, 3], "a"),
        "a minority": group("b", 1, [2, 3], "a"),
    }.items():
        with pytest.raises(AssertionError, match=complaint):
            checks.check_generations(whole + later)


def test_a_woken_task_may_finish_one_all_reduce_of_its_old_group_and_no_more():
    late = group("b", 1, [0, 1, 2, 3], "a", time=3)
    formed, reduced = late[:4], late[4:]
    moved_on = group("a", 0, [0, 1, 2, 3, 4]) + formed + group("c", 2, [1, 2, 3], "b")
    checks.check_generations(moved_on + reduced[:1])
    for too_much in (reduced[:2], reduced[:1] * 2):  # two tasks, and one task twice
        with pytest.raises(AssertionError, match="two groups carried on: generations"):
            checks.check_generations(moved_on + too_much)


def test_survivors_must_all_notice_name_the_victim_and_go_on():
    def episode(blamed, working, error="died", **facts):
        losses = [Event(kind="lost", task=task, lost=lost, error=error) for task, lost in blamed.items()]
        return Episode("kill", killed=[2], events=[*losses, Event(kind="settled", working=working)], **facts)

    checks.check_episode(episode({0: [2], 1: [2]}, [0, 1]), 3)
    for complaint, wrong in {
        "wrong blame": episode({0: [2], 1: [0, 2]}, [0, 1]),
        r"no PeerLostError on tasks \[1\]": episode({0: [2]}, [0, 1]),
        r"tasks \[\] went on": episode({0: [2], 1: [2]}, []),
        r"tasks \[0, 1\] went on": episode({0: [2], 1: [2]}, [0, 1], can_shrink=False),
    }.items():
        assert not checks.false_alarm(wrong)
        with pytest.raises(AssertionError, match=complaint):
            checks.check_episode(wrong, 3)
    assert checks.false_alarm(episode({0: [1]}, [0], "(/task:1) was lost: it has stopped answering"))
    assert not checks.false_alarm(episode({0: [1, 2]}, [0], "(/task:2) was lost: it has stopped answering"))


def test_only_ctrl_c_may_abort_a_group_and_it_must_reach_everyone():
    def episode(interrupted, raised, aborted):
        events = [Event(kind="interrupted", task=task) for task in raised]
        events += [Event(kind="aborted", task=task, error="") for task in aborted]
        return Episode("fault", interrupted=interrupted, events=[*events, Event(kind="settled", working=[0, 1, 2])])

    checks.check_episode(episode([1], [1], [0, 2]), 3)
    for complaint, wrong in {
        "was aborted by": episode([], [], [0, 1, 2]),
        r"no AbortedError on tasks \[2\]": episode([1], [1], [0]),
        r"KeyboardInterrupt on \[1, 1\]": episode([1], [1, 1], [0, 2]),
    }.items():
        with pytest.raises(AssertionError, match=complaint):
            checks.check_episode(wrong, 3)


def test_a_client_must_be_told_of_the_worker_that_it_lost():
    def episode(killed, *errors):
        return Episode("fault", killed, events=[Event(kind="lost", task=CLIENT, error=error) for error in errors])

    checks.check_driven_episode(episode([1], "task:1 was lost"))
    for complaint, wrong in [
        ("no PeerLostError", episode([1])),
        ("wrong blame", episode([1], "task:10 was lost")),
        ("wrong blame", episode([], "task:1 was lost")),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            checks.check_driven_episode(wrong)


def test_a_job_must_use_the_links_that_it_was_meant_to():
    between_hosts = Layout("auto", 3, 1, (0, 0, 1))
    checks.check_transports([Event(kind="linked", transports=["shm", "tls"])], between_hosts)
    for instead in ("tcp", "grpc"):
        with pytest.raises(AssertionError, match="used only"):
            checks.check_transports([Event(kind="linked", transports=["shm", instead])], between_hosts)


def test_leftovers_of_each_kind_are_found():
    before, done = leftovers.holdings(), threading.Event()
    with contextlib.ExitStack() as held:
        held.enter_context(socket.create_server(("127.0.0.1", 0)))
        segment = held.enter_context(anonymous_file("stray", 1))
        held.enter_context(mmap.mmap(segment.fileno(), 1))
        (thread := threading.Thread(target=done.wait, name="stray")).start()
        held.callback(thread.join)
        held.callback(done.set)
        left = leftovers.held_beyond(before, patience=0)
        mark = f"stray-of-{os.getpid()}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = held.enter_context(subprocess.Popen(["/bin/sh", "-c", "echo; read x"], env={"MARK": mark}, **pipes))
        process.stdout.readline()
        assert leftovers.processes_marked(mark) == [process.pid]
    assert {"descriptor socket", "mapped segment", "thread stray"} <= left.keys()
    with pytest.raises(AssertionError, match="task 1 left behind"):
        checks.check_leftovers([Event(kind="closed", task=1, left=left)])


def test_a_plan_has_the_faults_asked_for_and_follows_its_seed():
    for count in (15, 16, 300):
        jobs = list(plan(count, random.Random(1), True))
        assert sum(len(kinds) for _, kinds in jobs) == count
        assert jobs == list(plan(count, random.Random(1), True)) != list(plan(count, random.Random(3), True))
    assert {kind for _, kinds in jobs for kind in kinds} == FAULTS.keys()


@pytest.mark.slow
def test_a_hang_is_reported_with_the_tasks_stacks():
    with pytest.raises(AssertionError, match="hang") as caught, running_job(Layout("shm", 2, 600), "seed") as job:
        job.freeze(1)
        job.patience = 1
        job.finish()
    assert "most recent call first" in caught.value.__notes__[0]


@pytest.mark.slow
def test_a_healthy_worker_that_falls_silent_is_a_false_alarm_and_no_hang():
    with running_job(Layout("auto", 3, 2, is_driven=True), "seed") as job:
        episode = Episode("kill of a worker", events=job.events)
        job.freeze(0)  # as a busy machine would
        FAULTS[episode.kind](job, episode, Event(choice=max))
        assert checks.false_alarm(episode)


_CTRL_C_IN_A_FINALIZER = """
import signal, weakref
from tests.chaos.program import Program

program = Program()
with program.interruptible():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
try:
    with program.interruptible():
        pass
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_ctrl_c_that_a_finalizer_swallowed_comes_again():
    command = [sys.executable, "-c", _CTRL_C_IN_A_FINALIZER, "folder", "seed", "1", "0"]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=30) == "interrupted\n"
