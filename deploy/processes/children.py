"""Child processes that cannot outlive their owner, and the share of the cores that each gets."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from eagermesh.core.cluster.config import THREAD_VARIABLES
from eagermesh.core.system.cgroup import usable_cores
from eagermesh.core.system.forking import close_in_child

MAX_PROCESSES = 256

_KEEPER = Path(__file__).with_name("keeper.py")
_KEEPER_LIMIT_SECS = 30.0


class KeptProcess:
    """A command run by a keeper, in a process group of its own, which a terminal's Ctrl-C does not reach.

    On Linux it stays in our session: the scheduler groups by session, and a yield does little across such groups.
    A parent-death signal alone would not do: it fires when the starting thread ends, and misses grandchildren.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._lifeline, theirs = socket.socketpair()
        close_in_child(self._lifeline)
        with close_in_child(theirs):
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(theirs.fileno()), str(os.getpid()), *command],
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=sys.platform != "linux",
                process_group=0 if sys.platform == "linux" else None,
            )
        self._lifeline.setblocking(False)
        self._reports = b""
        self._keeper_gone = False

    def fileno(self) -> int:
        """Readable when `returncode` may have changed."""
        return self._lifeline.fileno()

    @property
    def returncode(self) -> int | None:
        """As in subprocess: None while the command runs, and negative after a signal."""
        with contextlib.suppress(BlockingIOError):
            while not self._keeper_gone:
                try:
                    data = self._lifeline.recv(64)
                except ConnectionResetError:
                    data = b""
                self._reports += data
                self._keeper_gone = not data
        if self._reports:
            return int(self._reports)
        return -signal.SIGKILL if self._keeper_gone else None

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ConnectionError):
            self._lifeline.send(bytes([number]))

    def let_go(self) -> None:
        """Starts to end the command and its descendants: SIGTERM, and SIGKILL a second later."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Returns when the command and its descendants are gone."""
        if self._keeper.returncode is not None:
            return
        self.let_go()
        self._lifeline.settimeout(_KEEPER_LIMIT_SECS)
        with contextlib.suppress(ConnectionResetError, TimeoutError):
            while self._lifeline.recv(64):
                pass
        # Matters if the keeper was killed. Until it is reaped, its group's id cannot name anyone else.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.wait()
        self._lifeline.close()
        self._keeper_gone = True


def close_all(processes: Sequence[KeptProcess]) -> None:
    for process in processes:
        process.let_go()
    for process in processes:
        process.close()


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"


def shared_environment(size: int) -> dict[str, str]:
    """This process's environment, with the cores divided among `size` processes unless the user chose otherwise."""
    # The BLAS libraries rank their own variables above OpenMP's, so a default there would override the user's.
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(max(1, usable_cores() // size))
    return {**os.environ, **{name: os.environ.get(name) or threads for name in THREAD_VARIABLES}}
