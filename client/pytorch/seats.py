"""A *seat* is a process's place in a job, behind PyTorch's default group. It outlasts that group in a recovery."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from eagermesh.client.joining.join import Membership
from eagermesh.client.pytorch.stores import LOOPBACK, open_store
from eagermesh.collectives.group import Group
from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AbortedError, Error, PeerLostError

_offered: list["Seat"] = []
_taken: list["Seat"] = []


class Seat:
    def __init__(self, membership: Membership, *, is_launched: bool = False) -> None:
        self.membership, self.is_launched = membership, is_launched
        self.group = membership.group  # the newest generation
        self.excepthook = sys.excepthook  # before `init_process_group` wrapped it
        self._in_use: Group | None = None  # the generation that PyTorch has
        self.subgroups: weakref.WeakSet[Group] = weakref.WeakSet()

    def take(self) -> Group:
        """For a new default group."""
        _taken[:], self._in_use = [self], self.group
        return self.group

    def vacate(self) -> None:
        """The present default group can then be destroyed without leaving the job."""
        self._in_use = None

    def leave(self, group: Group) -> None:
        """Does nothing for a default group that has been replaced."""
        if group is self._in_use:
            self.close()

    def close(self) -> None:
        self.vacate()
        if self in _taken:
            _taken.clear()
        self.membership.close()

    def end_groups(self, reason: str) -> None:
        """Releases the ranks that wait for this one, on whichever group and in whichever call."""
        subgroups = list(self.subgroups)
        for group in (self.group, *subgroups):
            group.abort(reason)
        for group in subgroups:
            with contextlib.suppress(Error):  # of a call that the loss or the abort has failed
                group.close()

    def new_store(self, deadline: Deadline, change: Callable[[Group], Group] | None) -> Any:
        """A store for the newest generation. If that is lost meanwhile, `change` gives the next."""
        server = self.membership.server
        host = split_address(server.address)[0] if server and not self.is_launched else LOOPBACK
        while True:
            try:
                return open_store(self.group, host, deadline.remaining())
            except (PeerLostError, AbortedError):
                if change is None:
                    raise
            self.group = change(self.group)


def current() -> Seat | None:
    """That of the default group, if it is ours."""
    return _taken[0] if _taken else None


@contextlib.contextmanager
def offering(seat: Seat) -> Iterator[None]:
    """Lets the default group that is made in the block `claim` the seat. If it does not, this process leaves."""
    _offered.append(seat)
    try:
        yield
    finally:
        withdraw(seat)


def claim() -> Seat | None:
    return _offered.pop() if _offered else None


def withdraw(seat: Seat) -> None:
    if seat in _offered:
        _offered.clear()
        seat.close()
