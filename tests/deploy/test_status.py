import contextlib
import json
import os
import signal
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import numpy as np
import pytest
from rich.console import Console

import eagermesh as em
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.deploy.status.asking import Answer
from eagermesh.deploy.status.command import show_status
from eagermesh.deploy.status.diagnosis import diagnose, narrow_waits
from eagermesh.deploy.status.views import JobStatus, as_text
from eagermesh.protos import status_pb2 as pb
from tests.support.certificates import Authority, as_flags
from tests.support.commands import EAGERMESH, LIMIT_SECS, finished, has_ended, running, write_script

TASKS = [f"/job:worker/replica:0/task:{index}" for index in range(4)]
PRELUDE = "import ctypes, os, signal, time, numpy as np, eagermesh as em; rank = int(os.environ['EAGERMESH_RANK'])\n"


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """A private place, so that no test finds a job that it did not start."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"eagermesh-{os.geteuid()}"


@pytest.fixture
def look(capsys):
    def look(target=None, until=lambda job: True, timeout=20):
        deadline, job = Deadline(LIMIT_SECS), None
        while not deadline.expired:
            with contextlib.nullcontext() if target else contextlib.suppress(em.ConfigError):
                status = show_status(target and str(target), False, True, timeout)
                (job,) = json.loads(capsys.readouterr().out)["jobs"]
                assert status == (0 if job["all_replied"] else 3)
                if until(job):
                    return job
            threading.Event().wait(0.2)
        pytest.fail(f"the last status was {job}")

    return look


def says(*sentences):
    return lambda job: sorted(line.rpartition(" (")[0] for line in job["diagnosis"]) == sorted(sentences)


def health(job):
    return [task["health"] for task in job["tasks"]]


def ops(job):
    return [wait for wait in job["tasks"][0]["waits"] if wait["kind"] == "op"]


def launched(folder, size, *lines, options=()):
    """The first of the lines is line 2."""
    script = write_script(folder, PRELUDE + "\n".join(lines), "train.py")
    return running(*EAGERMESH, "run", "-n", size, *options, script)


def cluster_file(folder, *addresses, token="secret"):
    return write_script(folder, json.dumps({"cluster": {"worker": addresses}, "token": token}), "cluster.json")


@pytest.fixture
def server():
    with em.Server(em.ServerDef({"worker": ["127.0.0.1:0"]}, "worker", 0), token="secret") as server:
        yield server


def test_a_worker_shows_what_is_published_after_its_client_has_left(server, tmp_path, look, capsys):
    path = cluster_file(tmp_path, server.address)
    with em.connect(path) as context:
        for size in range(4):
            context.publish(f"small {size}", np.zeros(size, np.uint8))
        em.Variable(np.zeros(250), shared_name="weights\udc80")
        em.FIFOQueue(2, shared_name="batches").enqueue(np.zeros(125))
    published = look(path)["tasks"][0]["published"]
    assert (published["names"], published["bytes"]) == (6, 3006)
    assert [each["bytes"] for each in published["largest"]] == [2000, 1000, 3, 2, 1]
    show_status(str(path), False, False, 20)
    assert "published: 6 (3.0 kB): 'weights" in capsys.readouterr().out


def test_a_worker_shows_its_tensors_and_its_blocked_op(server, tmp_path, look):
    path = cluster_file(tmp_path, server.address)
    with em.connect(path) as context, em.device("/job:worker/task:0"):
        held = em.asarray(np.arange(125.0))
        context.sync()
        (task,) = look(path)["tasks"]
        assert task["contexts"] == [{"id": ANY, "connected": True, "tensors": 1, "bytes": 1000, "blocked_ops": 0}]
        assert (task["task"], task["address"], task["pid"]) == (TASKS[0], server.address, os.getpid())
        assert held.size * 8 < task["memory"]["resident_bytes"] <= task["memory"]["peak_bytes"]
        assert list(task) == [
            *("task", "rank", "first_rank", "address", "health", "reason", "pid", "uptime_secs"),
            *("memory", "groups", "contexts", "published", "waits", "threads"),
        ]
        queue = em.FIFOQueue(1)
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: queue.dequeue(timeout=LIMIT_SECS))
            (wait,) = ops(look(path, ops))
            queue.enqueue(held)
        assert (wait["kind"], wait["source"].rpartition(":")[0]) == ("op", __file__)
        assert "dequeue" in wait["call"]
        assert list(wait) == ["kind", "call", "secs", "background", "source", "group", "number", "waits_for"]


def test_a_parallel_devices_group_is_listed_for_each_rank_that_a_worker_holds(server, tmp_path, look):
    path = cluster_file(tmp_path, server.address)
    with em.connect(path):
        pair = em.ParallelDevice(["/job:worker/task:0"] * 2)
        pair.unpack(pair.all_reduce(pair.pack([em.asarray(1.0), em.asarray(2.0)])))[0].numpy()
        (task,) = look(path)["tasks"]
        assert [(group["kind"], group["rank"]) for group in task["groups"]] == [("device", 0), ("device", 1)]
        assert list(task["groups"][0]) == [
            *("id", "kind", "generation", "rank", "size", "collectives_begun", "ended", "peers")
        ]
        assert task["rank"] is None


def test_tasks_that_do_not_reply_are_marked(server, tmp_path, look):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        assert health(look(cluster_file(tmp_path, server.address, nowhere, "127.0.0.1:0"))) == ["ok", "dead", "unknown"]
        assert "task:0; check" in look(cluster_file(tmp_path, nowhere, server.address))["tasks"][1]["reason"]
    (task,) = look(cluster_file(tmp_path, server.address, token="another"))["tasks"]
    assert (task["health"], task["pid"], task["threads"]) == ("denied", None, None)


@pytest.mark.parametrize(
    ("target", "timeout", "message"),
    [
        (None, 3, "found no job"),
        ("missing.json", 3, "cannot read the cluster file"),
        ("localhost:99999", 3, "bad port"),
        ("grpc://localhost:1", 3, "is a URL"),
        (None, 0, "--timeout"),
        (None, float("nan"), "--timeout"),
    ],
)
def test_bad_arguments(target, timeout, message):
    with pytest.raises(em.ConfigError, match=message):
        show_status(target, False, False, timeout)


@pytest.mark.slow
def test_after_a_shrink_tasks_keep_the_launchers_numbers(tmp_path, look):
    lines = [
        "world = em.init(); world.barrier()",
        "if rank == 0: os._exit(1)",
        "try: world.barrier()",
        "except em.PeerLostError: world = world.shrink()",
        "if rank == 1: world.barrier()",
        "time.sleep(600)",
    ]
    with launched(tmp_path, 3, *lines, options=("--on-failure", "continue")):
        job = look(until=lambda job: any("rank 1 waits" in x and "py:6 for rank 2" in x for x in job["diagnosis"]))
    assert [(task["first_rank"], task["rank"]) for task in job["tasks"]] == [(0, None), (1, 0), (2, 1)]


def answer(rank, begun, waits_for=None):
    peers = [pb.PeerReport(rank=peer, task=TASKS[peer]) for peer in range(4) if peer != rank]
    group = pb.GroupReport(id="g", kind="job", rank=rank, size=4, collectives_begun=begun, peers=peers)
    report = pb.TaskReport(
        task=TASKS[rank], job_tasks=TASKS, groups=[group], threads=[pb.ThreadReport(source="/a/t.py:3")]
    )
    if waits_for is not None:
        report.waits.add(kind="collective", call="barrier #7", secs=5, group="g", number=7, waits_for=waits_for)
        report.waits[0].source = "/a/t.py:9"
    return Answer(TASKS[rank], "host:1", "ok", report=report)


def test_a_mute_rank_that_is_known_to_wait_is_not_blamed():
    answers = [answer(0, 7, TASKS[1:3]), answer(1, 6), answer(2, 7, [TASKS[1]]), Answer(TASKS[3], "h:1", "busy", "why")]
    narrow_waits(answers)
    assert diagnose(answers) == [
        "ranks 0, 2 wait in barrier #7 at t.py:9 for rank 1, which is at t.py:3 (5 s)",
        "rank 3 did not reply: why",
    ]


def test_a_tasks_text_stays_text():
    hostile = answer(0, 7, [])
    hostile.report.waits[0].call = "[/red]:smile:\x1b[2J\n\x9b"
    console = Console(force_terminal=True, soft_wrap=True)
    with console.capture() as capture:
        console.print(*as_text([JobStatus([hostile])]), sep="\n")
    assert capture.get().count(r"[/red]:smile:\x1b[2J\n\x9b") == 2


@pytest.mark.slow
def test_a_stuck_job_is_explained_until_it_is_killed(tmp_path, look, records):
    lines = ["world = em.init()", "for _ in range(11): world.all_reduce(np.ones(2))", "if rank == 1: time.sleep(600)"]
    with launched(tmp_path, 3, *lines, "world.all_reduce(np.ones(2))") as launcher:
        stuck = says("ranks 0, 2 wait in all_reduce #12 at train.py:5 for rank 1, which is at train.py:4")
        job = look(until=stuck)
        addresses, pids = ([task[key] for task in job["tasks"]] for key in ("address", "pid"))
        assert job["launcher"]["pid"] == launcher.pid
        assert job["tasks"][0]["groups"][0]["peers"] == [
            {"rank": rank, "task": TASKS[rank], "address": addresses[rank], "transport": "shm", "gone": None}
            for rank in (1, 2)
        ]
        tasks = look(addresses[1], stuck)["tasks"]
        assert [task["pid"] for task in tasks] == pids
        assert [task["threads"][0]["call"] for task in tasks] == ["all_reduce", None, "all_reduce"]
        text = finished(*EAGERMESH, "status", "--timeout", 20)
        assert (text.returncode, text.stderr) == (0, b"")
        assert text.stdout.splitlines()[1].startswith(b"ranks 0, 2 wait in all_reduce #12")
        with running(*EAGERMESH, "status", "--watch", "--json") as watcher:
            assert [json.loads(watcher.stdout.readline())["version"] for _ in range(2)] == [1, 1]
            watcher.send_signal(signal.SIGINT)
            assert b"Traceback" not in watcher.communicate(timeout=LIMIT_SECS)[1]
    assert all(has_ended(pid, LIMIT_SECS) for pid in pids)
    assert list(records.iterdir())
    assert finished(*EAGERMESH, "status").returncode == 1
    assert not list(records.iterdir())


@pytest.mark.slow
def test_messages_background_calls_and_the_store(tmp_path, look):
    with launched(
        tmp_path,
        4,
        "world = em.init()",
        "if rank == 0: world.background.barrier(name='n'); world.recv(1, 'a')",
        "if rank == 1: world.background.all_reduce(1); world.store.get('key')",
        "while rank == 2: world.send(np.zeros(1 << 24), 3)",
        "time.sleep(600)",
    ):
        expected = [
            [("named", "barrier 'n'", TASKS[1:]), ("recv", "recv(src=1, tag='a')", [TASKS[1]])],
            [("collective", "all_reduce #1", [TASKS[0], *TASKS[2:]]), ("other", "store.get('key')", [])],
            [("send", "send(dst=3, tag=0)", [TASKS[3]])],
            [],
        ]

        def waits(job):
            return [[(w["kind"], w["call"], w["waits_for"]) for w in task["waits"] or ()] for task in job["tasks"]]

        job = look(until=lambda job: waits(job) == expected)
        sources = [wait["source"] for task in job["tasks"] for wait in task["waits"]]
        assert [source and source.rpartition(":")[2] for source in sources] == [None, "3", None, "4", "5"]


@pytest.mark.slow
def test_a_call_that_waits_behind_a_background_call_is_named(tmp_path, look):
    lines = ["world = em.init()", "if rank == 1: time.sleep(600)", "world.background.barrier()", "world.all_reduce(1)"]
    with launched(tmp_path, 2, *lines):

        def waits(job):
            return [(wait["kind"], wait["call"]) for task in job["tasks"] for wait in task["waits"] or ()]

        job = look(until=lambda job: waits(job) == [("collective", "barrier #1"), ("other", "all_reduce")])
        assert job["tasks"][0]["threads"][0]["call"] == "all_reduce"


@pytest.mark.slow
def test_init_waits_for_a_task_that_never_calls_it(tmp_path, look):
    with launched(tmp_path, 2, "time.sleep(600 * rank)", "em.init()"):
        sentence = "/job:worker/task:0 waits in init at train.py:3 for /job:worker/task:1, which did not reply: "
        assert health(look(until=says(sentence + "it has not called init()"))) == ["ok", "absent"]


@pytest.mark.slow
def test_a_frozen_task_is_told_from_one_that_holds_the_gil(tmp_path, look):
    lines = ["if rank == 1: ctypes.PyDLL(None).sleep(600)", "if rank == 2: os.kill(os.getpid(), signal.SIGSTOP)"]
    with launched(tmp_path, 3, "world = em.init()", *lines, "world.barrier()"):
        job = look(until=lambda job: health(job) == ["ok", "busy", "frozen"] and job["tasks"][0]["waits"], timeout=2)
        assert job["tasks"][0]["waits"][0]["waits_for"] == TASKS[1:3]


@pytest.mark.slow
def test_several_jobs_are_listed(tmp_path, records):
    with contextlib.ExitStack() as stack:
        ups = [stack.enter_context(running(*EAGERMESH, "up", "-n", 1, "--cluster-file", tmp_path / n)) for n in "ab"]
        assert all(up.stdout.readline() for up in ups)
        jobs = json.loads(finished(*EAGERMESH, "status", "--json", "--timeout", 20).stdout)["jobs"]
        assert {job["launcher"]["pid"]: health(job) for job in jobs} == {up.pid: ["ok"] for up in ups}
        assert [job["tasks"][0]["threads"] for job in jobs] == [[], []]
        for up in ups:
            up.terminate()
            up.wait(LIMIT_SECS)
    assert not list(records.iterdir())


@pytest.mark.slow
def test_a_shrink_and_a_restarted_task_are_followed(tmp_path, look):
    gate = tmp_path / "gate"
    with launched(
        tmp_path,
        3,
        "world = em.init()",
        f"while rank and not world.generation and not os.path.exists({str(gate)!r}): time.sleep(0.05)",
        "if not world.generation: os._exit(1) if rank == 2 else world.shrink().rejoin().recv(2)",
        "time.sleep(600)",
        options=["--on-failure", "restart"],
    ):
        before = look(until=says("rank 0 waits in shrink at train.py:4 for ranks 1-2, which are at train.py:3"))
        gate.touch()
        after = look(
            until=says("ranks 0-1 wait in recv(src=2, tag=0) at train.py:4 for rank 2, which is at train.py:5")
        )
        kept = [old["pid"] == new["pid"] for old, new in zip(before["tasks"], after["tasks"], strict=True)]
        assert kept == [True, True, False]


@pytest.mark.slow
def test_tls_and_watching_on_a_terminal(tmp_path):
    flags, path = as_flags(Authority(tmp_path).issue(mutual=True)), tmp_path / "cluster.json"
    with running(*EAGERMESH, "up", "-n", 1, "--cluster-file", path, *flags) as up:
        assert up.stdout.readline()
        plain = finished(*EAGERMESH, "status", path, "--timeout", 20)
        assert (plain.returncode, b"uses TLS" in plain.stdout) == (3, True)
        ours, theirs = os.openpty()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
        with (
            open(ours, "rb", buffering=0) as screen,
            open(theirs, "wb") as terminal,
            running(*EAGERMESH, "status", "--watch", *flags, stdout=terminal, env=environment) as watcher,
        ):
            shown = b""
            while shown.count(b"every task replied") < 2:
                shown += screen.read(4096)
            watcher.send_signal(signal.SIGINT)
            assert b"Traceback" not in watcher.communicate(timeout=LIMIT_SECS)[1]
