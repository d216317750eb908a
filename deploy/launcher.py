"""`eagermesh run`: starts one process for each task, watches them, and says how the job ended."""

import contextlib
import errno
import math
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eagermesh.core.deadline import Deadline
from eagermesh.core.errors import ConfigError
from eagermesh.deploy.first_cause import SLOW_EXIT_SECS, Record, first_cause
from eagermesh.deploy.output import Labeller, Relay
from eagermesh.deploy.processes import KeptProcess, close_all, describe_exit, shared_environment
from eagermesh.deploy.screens import Screen, Terminal, standard_screens
from eagermesh.deploy.signals import StopSignals
from eagermesh.server.rendezvous import RendezvousHost

GRACE_SECS = 5.0
# After a failure, the others get this long to notice it and end in their own way.
_NOTICE_SECS = 1.0
_DRAIN_SECS = 1.0
_POLL_SECS = 0.2


@dataclass(frozen=True)
class _Ending:
    status: int
    reason: str | None = None
    stderr_tail: Sequence[bytes] = ()


def launch(size: int, script: str, args: Sequence[str]) -> int:
    """Runs the job and returns its exit status."""
    if not os.path.exists(script):
        raise ConfigError(f"there is no script {script!r}; give the path of a Python file, without 'python' before it")
    out, err = standard_screens()
    with StopSignals() as signals, contextlib.closing(RendezvousHost(size, secrets.token_urlsafe(32))) as rendezvous:
        with contextlib.closing(_Job(size, rendezvous, signals, out, err)) as job:
            job.start([sys.executable, "--", script, *args])
            interruption = job.watch()
            job.stop()
        if not job.drain():
            return 128 + signals.received[0]
    ending = job.failure() or interruption or job.write_error() or _Ending(0)
    if ending.reason:
        err.add_line(None, b"eagermesh: ", ending.reason.encode())
        for line in ending.stderr_tail:
            err.add_line(None, b"  ", line)
        err.flush()
    return ending.status


class _Job:
    def __init__(self, size: int, rendezvous: RendezvousHost, signals: StopSignals, out: Screen, err: Screen) -> None:
        self._relay = Relay()
        self._rendezvous = rendezvous
        self._signals = signals
        self._out, self._err = out, err
        self._records = [Record(rank) for rank in range(size)]
        self._processes: list[KeptProcess] = []

    def start(self, command: Sequence[str]) -> None:
        shared = {"PYTHONUNBUFFERED": "1", **shared_environment(len(self._records))}
        for record in self._records:
            label = b"[%d] " % record.rank
            env = shared | self._rendezvous.environment(record.rank)
            if isinstance(self._out, Terminal):
                # rich asks standard input for the width first, and that knows nothing of the label.
                env["COLUMNS"] = str(max(1, self._out.size().columns - len(label)))
            stdin = None if record.rank == 0 else subprocess.DEVNULL
            with (
                open(self._relay.open_stream(Labeller(label, self._out)), "wb") as out,
                open(self._relay.open_stream(Labeller(label, self._err, record.note_stderr)), "wb") as err,
            ):
                self._processes.append(KeptProcess(command, env, stdin=stdin, stdout=out.fileno(), stderr=err.fileno()))
        self._relay.start()

    def watch(self) -> _Ending | None:
        """Returns when all tasks have exited or the rest should stop, with the reason if no task's failure is it."""
        self._wait_until(lambda: bool(first_cause(self._records) or self._interruption()))
        if not first_cause(self._records):
            return self._interruption()
        self._wait_until(lambda: bool(self._signals.received), _NOTICE_SECS)
        self._wait_until(lambda: bool(self._signals.received) or self._cause_has_exited(), SLOW_EXIT_SECS)
        return None

    def stop(self) -> None:
        """Passes on the signal that was received, or else sends SIGTERM. A further signal cuts the grace short."""
        received = list(self._signals.received)
        for record, process in self._running():
            record.was_stopped = True
            process.send_signal(received[0] if received else signal.SIGTERM)
        self._wait_until(lambda: len(self._signals.received) > min(1, len(received)), GRACE_SECS)
        for _, process in self._running():
            process.send_signal(signal.SIGKILL)

    def close(self) -> None:
        close_all(self._processes)
        self._relay.finish()

    def drain(self) -> bool:
        """Waits for the last of the output, which a pager may hold up. False if a signal ended the wait."""
        while self._relay.is_alive():
            signalled = bool(self._signals.received)
            self._relay.join(_DRAIN_SECS)
            if signalled and self._relay.is_alive():
                return False
        return True

    def failure(self) -> _Ending | None:
        cause = first_cause(self._records)
        if cause is None:
            return None
        if cause.returncode is None or cause.was_stopped:
            status, how = 1, "raised an exception, and did not exit until it was stopped"
        else:
            status = cause.returncode if cause.returncode > 0 else 128 - cause.returncode
            how = describe_exit(cause.returncode)
        ends = ". Its stderr ends:" if cause.stderr_tail else ""
        return _Ending(status, f"rank {cause.rank} failed first: it {how}{ends}", list(cause.stderr_tail))

    def write_error(self) -> _Ending | None:
        error = self._out.error or self._err.error
        if error is None:
            return None
        if error.errno == errno.EPIPE:
            return _Ending(128 + signal.SIGPIPE)
        return _Ending(1, f"cannot write the tasks' output: {error.strerror}")

    def _interruption(self) -> _Ending | None:
        if received := self._signals.received:
            return _Ending(128 + received[0], f"stopped by {signal.Signals(received[0]).name}")
        if waiting := self._rendezvous.waiting:
            for record in self._records:
                if record.returncode == 0 and record.rank not in waiting:
                    return _Ending(
                        1,
                        f"rank {record.rank} exited without joining, while rank {min(waiting)} waits for it; "
                        "every task must call em.init(), or none",
                    )
        return self.write_error()

    def _cause_has_exited(self) -> bool:
        return any(record.failed_by_itself and record.lost_peer_at == -math.inf for record in self._records)

    def _running(self) -> list[tuple[Record, KeptProcess]]:
        return [pair for pair in zip(self._records, self._processes, strict=True) if pair[0].returncode is None]

    def _wait_until(self, done: Callable[[], bool], seconds: float = math.inf) -> None:
        """Also returns when no task is left."""
        deadline = Deadline(seconds)
        while (running := self._running()) and not done() and not deadline.expired:
            self._signals.wait([process for _, process in running], deadline.remaining(_POLL_SECS))
            for record, process in running:
                if process.returncode is not None:
                    record.returncode, record.exited_at = process.returncode, time.monotonic()
