"""A lane moves arrays over a link, or through shared memory, in steps that never lose their place to an interrupt."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from eagermesh.core.dtypes import Array
from eagermesh.core.system import forking
from eagermesh.links.link import Link
from eagermesh.native.loader import IS_NATIVE

if TYPE_CHECKING or IS_NATIVE:
    from eagermesh.native.extension import Lane, await_readable
else:
    from eagermesh.links.portable_lane import Lane, await_readable

__all__ = ["BlockingLane", "Lane", "await_readable", "socket_lane"]


def socket_lane(link: Link) -> Lane:
    """The lane has a descriptor of its own, so the link can be closed. `transports.shm` makes the faster kind."""
    return forking.disable_in_child(Lane(link.fileno(), session=link.session))


class BlockingLane:
    """A lane with a blocking socket's methods, for one thread that Ctrl-C never strikes. They raise once `is_over`."""

    def __init__(self, lane: Lane, is_over: Callable[[], bool]) -> None:
        self.lane, self._is_over = lane, is_over
        # Made once, and not by NumPy, since a worker must be able to answer when its memory limit is reached.
        self._first_byte = np.frombuffer(bytearray(1), np.uint8)
        self._peeked, self._done = (np.frombuffer(bytearray(8), np.int64) for _ in range(2))

    def has_bytes(self) -> bool:
        return self.lane.read((self._first_byte,), self._peeked, 0)

    def sendall(self, data: bytes | memoryview, /) -> None:
        self._move(self.lane.write, data)

    def recv_into(self, buffer: memoryview, size: int, flags: int, /) -> int:
        if self._peeked[0]:
            buffer[0], self._peeked[0] = self._first_byte[0], 0
            return 1
        self._move(self.lane.read, buffer)
        return len(buffer)

    def _move(self, transfer: Callable[[tuple[Array, ...], Array, float], bool], data: bytes | memoryview) -> None:
        parts, self._done[0] = (np.frombuffer(data, np.uint8),), 0
        while not transfer(parts, self._done, 1):
            if self._is_over():
                raise ConnectionAbortedError("this end has stopped")
