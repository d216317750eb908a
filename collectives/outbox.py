"""Messages to one peer. What the lane does not take in good time is copied, and a thread sends it on."""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from eagermesh.collectives import backend, message
from eagermesh.collectives.message import Transfer
from eagermesh.core.dtypes import Array

_TICK_SECS = 0.05
_LEAST_PATIENCE_SECS = 100e-6
_COPY_BYTES_PER_SEC = 2e9


def _patience(size: int) -> float:
    """A send waits for its receiver about as long as the copy that it may then save."""
    return min(_TICK_SECS, _LEAST_PATIENCE_SECS + size / _COPY_BYTES_PER_SEC)


class Outbox:
    def __init__(self, lane: backend.Lane) -> None:
        self.used = False
        self._lane = lane
        self._backlog: deque[Transfer] = deque()
        self._backlog_cost = 0
        self._changed = threading.Condition()
        self._caller_writes = self._shut = False
        self._thread: threading.Thread | None = None

    @property
    def is_empty(self) -> bool:
        return not self._backlog

    def send(self, header: Array, values: Array, check: Callable[[], None]) -> None:
        """`check` raises if the wait must end. A send that raises is never delivered."""
        transfer = Transfer(header, values, message.WHOLE)
        if not self._take_lane(transfer, values.nbytes, check):
            return
        rest = None
        try:
            while not self._lane.write(transfer.parts, transfer.done, _patience(before := transfer.left)):
                if transfer.left == before and transfer.left <= message.BUFFER_LIMIT:
                    rest = _copy_of(transfer)
                    break
                check()
        except BaseException:
            if 0 < transfer.left < transfer.size:
                header, *others = transfer.remainder()
                rest = Transfer(header, np.zeros(sum(map(len, others)), np.uint8))
            raise
        finally:
            with self._changed:
                self._caller_writes = False
                if rest:
                    self._store(rest)
                self._settle()

    def say_farewell(self) -> None:
        """After this the owner calls `flush`, since a process that is exiting may be unable to start a thread."""
        with self._changed:
            self._shut = self._lane.writing = True
            self._backlog.append(Transfer(message.FAREWELL))

    def flush(self) -> None:
        with self._changed:
            if self._backlog and not self._thread and not self._caller_writes:
                self._write_backlog(0)

    def shut(self) -> None:
        with self._changed:
            self._shut = self._lane.writing = True

    def close(self) -> None:
        self._lane.close()
        if thread := self._thread:
            thread.join()

    def _take_lane(self, transfer: Transfer, size: int, check: Callable[[], None]) -> bool:
        """Returns whether the caller may write, or else has put the message behind the backlog."""
        with self._changed:
            self.used = True
            patience = _patience(size)
            while not self._changed.wait_for(lambda: not self._backlog and not self._caller_writes, patience):
                if not self._caller_writes and self._backlog_cost + message.cost_of(size) <= message.BUFFER_LIMIT:
                    self._store(_copy_of(transfer))
                    return False
                check()
                patience = _TICK_SECS
            self._caller_writes = self._lane.writing = True
            return True

    def _store(self, transfer: Transfer) -> None:
        self._backlog.append(transfer)
        self._backlog_cost += message.cost_of(transfer.size)
        if not self._thread:
            self._thread = threading.Thread(target=self._send_backlog, name="eagermesh-outbox", daemon=True)
            self._thread.start()

    def _settle(self) -> None:
        self._lane.writing = self._shut or self._caller_writes or bool(self._backlog)
        self._changed.notify_all()

    def _send_backlog(self) -> None:
        while True:
            self._write_backlog(_TICK_SECS)
            with self._changed:
                if not self._backlog:
                    self._thread = None
                    return

    def _write_backlog(self, patience: float) -> None:
        transfer = self._backlog[0]
        try:
            if not self._lane.write(transfer.parts, transfer.done, patience):
                return
        except ConnectionError:  # the peer is gone, and the next send will say so
            pass
        with self._changed:
            self._backlog_cost -= message.cost_of(self._backlog.popleft().size)
            self._settle()


def _copy_of(transfer: Transfer) -> Transfer:
    return Transfer(np.concatenate(transfer.remainder(), out=backend.empty((transfer.left,), np.dtype(np.uint8))))
