"""A job of real processes, which lives through many faults, and the record of what its tasks report."""

import contextlib
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from eagermesh.server.membership.rendezvous import RendezvousHost
from tests.chaos import leftovers
from tests.support.certificates import Authority
from tests.support.hosts import separate_hosts
from tests.support.processes import ROOT, free_addresses

PATIENCE_SECS = 90
PATIENCE_SECS_PER_TASK = 8  # in a large job, whose tasks share a few cores
CLIENT = -1  # in place of a task's index. It runs on the last task's host


@dataclass(frozen=True)
class Layout:
    transport: str
    size: int
    heartbeat: float
    placement: tuple[int, ...] | None = None  # each task's host; with none, all share this one and have a launcher
    security: str = "default"  # or "plaintext", or "certificates"
    is_driven: bool = False  # by one client, in which case the tasks are its workers

    @property
    def encrypts(self):
        return self.security == "certificates" or (self.security == "default" and bool(self.placement))

    def __str__(self):
        where = f"on hosts {list(self.placement)}" if self.placement else "on one host"
        if self.placement and self.size > 8:
            where = f"on {len(set(self.placement))} hosts"
        return (
            f"{self.size} {'workers of a client' if self.is_driven else 'tasks'} {where}, transport {self.transport}, "
            f"{'encrypted' if self.encrypts else 'plain'}, heartbeat timeout {self.heartbeat:g} s"
        )


class Job:
    """A subclass says what each process runs, and what it is for them to be at work."""

    def __init__(self, layout, seed, folder, cleanup):
        self.layout, self.tasks = layout, range(layout.size)
        self.events = []  # in the order of their arrival
        self.patience = max(PATIENCE_SECS, PATIENCE_SECS_PER_TASK * layout.size)
        self.hosts = None
        self._seed, self._folder = seed, folder
        self._processes, self._unread = {}, b""
        self._reader, self._writer = os.pipe()
        cleanup.callback(os.close, self._reader)
        cleanup.callback(os.close, self._writer)
        self._token = secrets.token_hex(16)
        self._security = {"EAGERMESH_PLAINTEXT": "1"} if layout.security == "plaintext" else {}
        if layout.placement:
            self.hosts = cleanup.enter_context(separate_hosts(max(layout.placement) + 1))
        if layout.security == "certificates":
            self._security = Authority(folder).issue(*(self.hosts.ips if self.hosts else []), mutual=True)
        self._prepare(cleanup)
        cleanup.callback(self._kill_all)

    def start(self, task):
        layout, (program, meeting) = self.layout, self._role_of(task)
        prefix = self.hosts.prefix(layout.placement[task]) if self.hosts else []
        env = {name: value for name, value in os.environ.items() if not name.startswith("EAGERMESH_")} | {
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or most of a restart goes on compiling
            "CHAOS_JOB": str(self._folder),
            "EAGERMESH_TRANSPORT": layout.transport,
            "EAGERMESH_HEARTBEAT_TIMEOUT": str(layout.heartbeat),
            "EAGERMESH_TOKEN": self._token,
            **self._security,
            **meeting,
        }
        command = [sys.executable, "-u", "-X", "faulthandler", "-m", f"tests.chaos.{program}"]
        with open(self._folder / f"{task}.log", "ab") as log:
            self._processes[task] = subprocess.Popen(
                [*prefix, *command, self._folder, self._seed, str(self._writer), str(task)],
                env=env,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[self._writer],
            )

    def kill(self, task):
        process = self._processes.pop(task)
        self.note("killed", task, pid=process.pid)
        process.kill()
        assert process.wait() == -signal.SIGKILL, f"the kill did not fire: task {task} had exited"

    def interrupt(self, task):
        first = len(self.events)
        self.note("signalled", task)
        self._processes[task].send_signal(signal.SIGINT)
        self.wait(lambda: any(event.kind == "interrupted" for event in self.events[first:]), "Ctrl-C to take effect")

    def freeze(self, task):
        self.note("frozen", task)
        process = self._processes[task]
        process.send_signal(signal.SIGSTOP)
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, f"the freeze did not fire: task {task} had exited"

    def wake(self, task):
        self.note("woken", task)
        self._processes[task].send_signal(signal.SIGCONT)

    def note(self, kind, task=None, **details):
        self.events.append(SimpleNamespace(kind=kind, task=task, time=time.monotonic(), **details))

    def order(self, name, given=True):
        (self._folder / name).touch() if given else (self._folder / name).unlink(missing_ok=True)

    def latest(self, task):
        """What the task's present process last reported."""
        pid = self._processes[task].pid
        return next((event for event in reversed(self.events) if getattr(event, "pid", None) == pid), None)

    def wait(self, condition, what):
        end = time.monotonic() + self.patience
        while not condition():
            if time.monotonic() > end:
                for process in self._processes.values():
                    process.send_signal(signal.SIGUSR2)  # makes it print its stacks
                time.sleep(0.5)
                raise AssertionError(f"hang: waited {self.patience} s for {what}")
            self._listen(0.05)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._listen(min(left, 0.05))

    def finish(self):
        self.order("stop")
        self.wait(lambda: all(process.poll() == 0 for process in self._processes.values()), "the tasks to exit")
        self.wait(
            lambda: all(self.latest(task).kind == "closed" for task in self._processes), "the tasks' last reports"
        )
        assert not (left := leftovers.processes_marked(f"CHAOS_JOB={self._folder}\0")), f"processes left behind: {left}"

    def logs(self):
        """The end of the record, in which a run of all-reduces shows as its last, and of each task's output."""
        lines, seen = [], set()
        for event in reversed(self.events):
            run = (event.pid, getattr(event, "key", None)) if event.kind == "reduced" else id(event)
            if run not in seen and len(lines) < 25 * max(4, self.layout.size):
                seen.add(run)
                details = {name: value for name, value in vars(event).items() if name not in ("time", "kind", "task")}
                lines.append(f"{event.time:.3f} task {event.task} {event.kind} {details}")
        outputs = [
            f"--- task {log.stem}\n{log.read_text(errors='replace')[-8000:]}"
            for log in sorted(self._folder.glob("*.log"))
        ]
        return "\n".join([*reversed(lines), *outputs])

    def _listen(self, seconds):
        if select.select([self._reader], [], [], seconds)[0]:
            *lines, self._unread = (self._unread + os.read(self._reader, 1 << 16)).split(b"\n")
            self.events += [SimpleNamespace(**json.loads(line)) for line in lines]
        for task, process in self._processes.items():
            assert not process.poll(), f"task {task} failed, with exit status {process.returncode}"

    def _kill_all(self):
        for process in self._processes.values():
            process.kill()
            process.wait()


class GroupJob(Job):
    """Every task runs the same script."""

    def start_all(self):
        for task in self.tasks:
            self.start(task)

    def kill(self, task):
        super().kill(task)
        if self._rendezvous:
            self._rendezvous.declare_dead(task)

    def is_working(self, tasks, since):
        """Whether just these tasks are a group, and each has finished an all-reduce in it since that time."""
        latest = [self.latest(task) for task in tasks]
        if not all(event and event.kind == "reduced" and event.time > since for event in latest):
            return False
        formed = next(event for event in reversed(self.events) if event.kind == "formed" and event.key == latest[0].key)
        return all(event.key == formed.key for event in latest) and formed.members == sorted(tasks)

    def _prepare(self, cleanup):
        self._rendezvous = None
        if not self.hosts:
            self._rendezvous = cleanup.enter_context(contextlib.closing(RendezvousHost(self.layout.size, self._token)))

    def _role_of(self, task):
        if self._rendezvous:
            return "task", self._rendezvous.environment(task)
        return "task", {
            "EAGERMESH_RENDEZVOUS": self.hosts.meeting_point(self.layout.placement[0]),
            "EAGERMESH_RANK": str(task),
            "EAGERMESH_SIZE": str(self.layout.size),
        }


class DrivenJob(Job):
    """One client drives the tasks."""

    def start_all(self):
        for task in (*self.tasks, CLIENT):
            self.start(task)

    def is_working(self, tasks, since):
        """Whether the client has finished a step on just these workers since that time."""
        event = self.latest(CLIENT)
        return bool(event and event.kind == "reduced" and event.time > since and event.members == sorted(tasks))

    def finish(self):
        self.order("stop")
        self.wait(lambda: self._processes[CLIENT].poll() == 0, "the client to exit")
        self.order("stop workers")
        super().finish()

    def _prepare(self, cleanup):
        if self.hosts:
            addresses = [f"{self.hosts.ips[host]}:{7000 + task}" for task, host in enumerate(self.layout.placement)]
        else:
            addresses = free_addresses(self.layout.size)
        (self._folder / "cluster.json").write_text(json.dumps({"cluster": {"worker": addresses}}))

    def _role_of(self, task):
        return "client" if task == CLIENT else "worker", {}


@contextlib.contextmanager
def running_job(layout, seed):
    """A failed check leaves the block with the job's logs attached."""
    with tempfile.TemporaryDirectory(prefix="eagermesh-chaos-") as folder, contextlib.ExitStack() as cleanup:
        job = (DrivenJob if layout.is_driven else GroupJob)(layout, seed, Path(folder), cleanup)
        try:
            job.start_all()
            job.wait(lambda: job.is_working(job.tasks, 0), "the job to start")
            yield job
        except AssertionError as failure:
            failure.add_note(f"in a job of {layout}\n{job.logs()}")
            raise
