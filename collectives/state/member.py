"""One task of a group, and the proof of its death that a shared machine gives."""

import os
import select
from dataclasses import dataclass
from pathlib import Path

from eagermesh.core.system.process_handles import open_process
from eagermesh.links.link import Card


@dataclass(frozen=True)
class Member:
    task: str
    card: Card
    pid: int | None = None  # if its process was seen on this machine

    def has_exited(self) -> bool:
        """False means only that there is no proof."""
        if self.pid is None:
            return False
        try:
            handle = open_process(self.pid)
        except ProcessLookupError:
            return True
        except OSError:  # an old kernel, or no descriptor to spare
            return _is_gone(self.pid)
        try:
            poller = select.poll()
            poller.register(handle, select.POLLIN)
            return bool(poller.poll(0))
        finally:
            os.close(handle)


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def fingerprint(pid: int) -> str:
    """Equal for two observers only if the pid means the same process to both. Empty if it cannot be seen."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {pid} {started}"
    except OSError:
        return ""


def are_neighbours(first: str, second: str) -> bool:
    """Whether two fingerprints are of one machine and pid namespace, which takes no system call to tell."""
    return bool(first) and first.split()[:2] == second.split()[:2]
