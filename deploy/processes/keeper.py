"""Runs one command, and ends all its descendants when it exits or when its owner lets go.

The owner is the process that started this one. It holds the other end of the lifeline, a socket that the kernel
closes however the owner dies. The owner writes signal numbers to it, one byte each, to be passed to the command.
The keeper writes the command's return code to it.

This file is run as a script, with the standard library alone: keeper.py LIFELINE_FD OWNER_PID COMMAND...
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import time

SWEEP_GRACE_SECS = 1.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _prepare_command(owner: int) -> None:
    """Runs in the command's process, and both settings outlast its exec."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Yama lets only a process's ancestors use process_vm_readv on it. This adds the owner's other descendants.
    _prctl(_PR_SET_PTRACER, owner)


def _leave_job_control() -> None:
    """A background group is stopped if it reads its controlling terminal, but may read any other."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def _children() -> set[int]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(pid))
    return found


def _reap() -> dict[int, int]:
    """One exited child's return code, by process id. Raises ChildProcessError when no child is left."""
    pid, status = os.waitpid(-1, os.WNOHANG)
    return {pid: os.waitstatus_to_exitcode(status)} if pid else {}


def _serve(lifeline: int, exits: int, pid: int) -> None:
    """Passes signals on until the command exits or the owner lets go."""
    events = select.poll()
    events.register(lifeline, select.POLLIN)
    events.register(exits, select.POLLIN)
    while True:
        while reaped := _reap():
            if pid in reaped:
                os.write(lifeline, b"%d" % reaped[pid])
                return
        if lifeline not in dict(events.poll()):
            os.read(exits, 4096)
        elif not (request := os.read(lifeline, 1)):
            return
        elif request[0] in (signal.SIGTSTP, signal.SIGCONT):
            os.killpg(0, request[0])  # as a terminal does, so that the command's children pause with it
        else:
            os.kill(pid, request[0])


def _sweep() -> None:
    """Ends children until there are none. Each one's orphans become ours, whatever session they moved to."""
    kill_at = time.monotonic() + SWEEP_GRACE_SECS
    asked: set[int] = set()
    with contextlib.suppress(ChildProcessError):
        while True:
            if _reap():
                continue
            late = time.monotonic() >= kill_at
            for child in _children() - (set() if late else asked):
                os.kill(child, signal.SIGKILL if late else signal.SIGTERM)
                asked.add(child)
            time.sleep(0.01)


def main(lifeline: int, owner: int, command: list[str]) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _leave_job_control()
    exits, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # A scheduler may signal every process of a job, and the keeper must be the last to go.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTSTP, lambda *_: None)  # It must stay awake, to resume the command or to end it.
    os.set_inheritable(lifeline, False)
    child = subprocess.Popen(command, close_fds=False, preexec_fn=lambda: _prepare_command(owner))
    try:
        with contextlib.suppress(ConnectionError):
            _serve(lifeline, exits, child.pid)
        if sys.platform == "linux":
            _sweep()
    finally:
        os.killpg(0, signal.SIGKILL)  # Where orphans cannot be adopted, the process group is all there is to go by.


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
