"""A lane over a socket in plain Python, for where there is no native module."""

import contextlib
import errno
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.core.dtypes import Array, bytes_of
from eagermesh.core.telemetry import metrics
from eagermesh.links.wire import describe_ending


class Lane:
    def __init__(self, descriptor: int, session: Any = None) -> None:
        self._session = session  # a portable one, if the socket carries TLS
        self._socket = socket.socket(fileno=socket.dup(descriptor))
        self._socket.setblocking(False)
        self.error = 0
        self.reading = self.writing = False
        self._tally = metrics.new_tally()

    def count_into(self, tally: Array) -> None:
        self._tally = tally

    def move(self, view: memoryview, event: int, done: Array | None = None, is_last: bool = True) -> int:
        """Reads (POLLIN) or writes (POLLOUT) what it can without waiting, and adds the count to `done`.

        What a write leaves must be offered again, unchanged. `is_last` is false if more is sure to follow the view.
        """
        if self.error == errno.EBADF:  # a forked child must not take the session's lock
            return 0
        total = [0] if done is None else done
        try:
            if not self._session:
                moved = self._move_plain(view, event, total)
            elif event == select.POLLIN:
                moved = self._session.receive(self._socket, view, total)
            else:
                moved = self._session.send(self._socket, view, total, is_last=is_last)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno is None:  # raised by a signal handler, as a TimeoutError may be
                raise
            self.error = error.errno
            return 0
        if not moved:
            self.error = errno.ECONNRESET
        self._tally[metrics.RECEIVED if event == select.POLLIN else metrics.SENT] += moved
        return moved

    def read(self, parts: Sequence[Array], done: Array, patience: float) -> bool:
        return self._transfer(parts, done, patience, select.POLLIN)

    def write(self, parts: Sequence[Array], done: Array, patience: float) -> bool:
        return self._transfer(parts, done, patience, select.POLLOUT)

    def send_at_once(self, x: object, tag: object, timeout: object) -> bool:
        return False

    def receive_at_once(self, tag: object, out: object, timeout: object) -> Array | None:
        return None

    def __getitem__(self, arguments: tuple[object, object, object]) -> Array | None:
        return None

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self.error = errno.EBADF
        self._socket.close()

    after_fork = close

    def _move_plain(self, view: memoryview, event: int, done: list[int] | Array) -> int:
        counts: list[int] = []
        try:
            # One call into C both moves the bytes and stores their count, so that no interrupt can come between.
            counts.extend(map(self._socket.recv_into if event == select.POLLIN else self._socket.send, [view]))
        finally:
            if counts:
                done[0] += counts[0]
        return counts[0]

    def _transfer(self, parts: Sequence[Array], done: Array, patience: float, event: int) -> bool:
        start, before, end = time.monotonic(), int(done[0]), 0
        total = sum(part.nbytes for part in parts)
        for view in map(bytes_of, parts):
            end += len(view)
            while done[0] < end:
                moved = self.move(view[int(done[0]) - end :], event, done, end == total)
                if not moved and self.error and done[0] == before:
                    raise ConnectionError(describe_ending(self.error))
                if time.monotonic() - start > TICK_SECS:
                    return False
                if not moved and (self.error or not sleep_on([(self, event)], min(patience, TICK_SECS))):
                    return False
        return True


def sleep_on(needs: Sequence[tuple[Lane, int]], seconds: float, alarm: int | None = None) -> bool:
    events = {} if alarm is None else {alarm: select.POLLIN}
    for lane, event in needs:
        if not lane.error:
            events[lane.fileno()] = events.get(lane.fileno(), 0) | event
    poller = select.poll()
    for descriptor, mask in events.items():
        with contextlib.suppress(ValueError):  # closed by another thread just now
            poller.register(descriptor, mask)
    return bool(poller.poll(seconds * 1000))


def await_readable(lanes: Sequence[Lane], alarm: int, seconds: float) -> None:
    sleep_on([(lane, select.POLLIN) for lane in lanes], seconds, alarm)
