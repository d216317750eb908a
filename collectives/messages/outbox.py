"""Messages to one peer. What the lane does not take in good time is copied, and a thread sends it on."""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from eagermesh.collectives.engines import backend
from eagermesh.collectives.futures import Errands
from eagermesh.collectives.messages import message
from eagermesh.collectives.messages.message import Transfer
from eagermesh.collectives.pacing import TICK_SECS
from eagermesh.core.dtypes import Array

_LEAST_PATIENCE_SECS = 100e-6
_COPY_BYTES_PER_SEC = 2e9


def _patience(size: int) -> float:
    """A send waits for its receiver about as long as the copy that it may then save."""
    return min(TICK_SECS, _LEAST_PATIENCE_SECS + size / _COPY_BYTES_PER_SEC)


class Outbox:
    def __init__(self, lane: backend.Lane) -> None:
        self.used = False
        self._lane = lane
        self._backlog: deque[Transfer] = deque()
        self._backlog_cost = 0
        self._lock = threading.RLock()  # taken directly, since an interrupt can land inside a condition's `with`
        self._changed = threading.Condition(self._lock)
        self._written_by_caller: Transfer | None = None
        self._queued = 0  # background sends that have not ended
        self._ended = 0
        self._errands = Errands("send")
        self._shut = False
        self._thread: threading.Thread | None = None

    @property
    def is_empty(self) -> bool:
        return not self._backlog

    def send(self, header: Array, values: Array, check: Callable[[], None]) -> None:
        """`check` raises if the wait must end. A send that fails part of the way is never delivered."""
        transfer = Transfer(header, values, message.WHOLE)
        rest = None
        try:
            if not self._take_lane(transfer, values.nbytes, check):
                return
            while not self._lane.write(transfer.parts, transfer.done, _patience(before := transfer.left)):
                # With only its ending left, the receiver may have the message already.
                if transfer.left == len(message.WHOLE) or transfer.left == before <= message.BUFFER_LIMIT:
                    rest = _copy_of(transfer)
                    break
                check()
        except BaseException:
            if 0 < transfer.left < transfer.size:
                header, values, ending = transfer.remainder()
                # As one part, since a receiver takes an offer of exactly the values without waiting for the ending.
                rest = Transfer(header, np.zeros(len(values) + len(ending), np.uint8))
            raise
        finally:
            with self._lock:
                if self._written_by_caller is transfer:
                    self._written_by_caller = None
                if rest:
                    self._store(rest, at_front=True)
                self._settle()

    def send_later(self, job: Callable[[], None]) -> None:
        """Runs a job that sends, after the earlier ones."""

        def run() -> None:
            try:
                job()
            finally:
                with self._lock:
                    self._queued -= 1
                    self._ended += 1
                    self._settle()

        with self._lock:
            self._queued += 1
            self._settle()
            self._errands.add(run)

    def await_earlier(self, check: Callable[[], None]) -> None:
        """Keeps a blocking send behind the background ones that were made before it."""
        with self._lock:
            mark = self._ended + self._queued
            while self._ended < mark and not self._errands.is_current:
                self._changed.wait(TICK_SECS)
                check()

    def say_farewell(self) -> None:
        """After this the owner calls `flush`, since a process that is exiting may be unable to start a thread."""
        with self._lock:
            self._shut = self._lane.writing = True
            self._backlog.append(Transfer(message.FAREWELL))

    def flush(self) -> None:
        with self._lock:
            if self._backlog and not self._thread and not self._written_by_caller:
                self._write_backlog(0)

    def shut(self) -> None:
        with self._lock:
            self._shut = self._lane.writing = True

    def close(self) -> None:
        self._lane.close()
        self._errands.close()
        if thread := self._thread:
            thread.join()

    def _take_lane(self, transfer: Transfer, size: int, check: Callable[[], None]) -> bool:
        """Returns whether the caller may write, or else has put the message behind the backlog."""
        with self._lock:
            self.used = True
            patience = _patience(size)
            while not self._changed.wait_for(lambda: not self._backlog and not self._written_by_caller, patience):
                if not self._written_by_caller and self._backlog_cost + message.cost_of(size) <= message.BUFFER_LIMIT:
                    self._store(_copy_of(transfer))
                    return False
                check()
                patience = TICK_SECS
            self._written_by_caller, self._lane.writing = transfer, True
            return True

    def _store(self, transfer: Transfer, at_front: bool = False) -> None:
        self._backlog.insert(0 if at_front else len(self._backlog), transfer)
        self._backlog_cost += message.cost_of(transfer.size)
        if not self._thread:
            self._thread = threading.Thread(target=self._send_backlog, name="eagermesh-outbox", daemon=True)
            self._thread.start()

    def _settle(self) -> None:
        self._lane.writing = bool(self._shut or self._written_by_caller or self._backlog or self._queued)
        self._changed.notify_all()

    def _send_backlog(self) -> None:
        while True:
            self._write_backlog(TICK_SECS)
            with self._lock:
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
        with self._lock:
            self._backlog_cost -= message.cost_of(self._backlog.popleft().size)
            self._settle()


def _copy_of(transfer: Transfer) -> Transfer:
    return Transfer(np.concatenate(transfer.remainder(), out=backend.empty((transfer.left,), np.dtype(np.uint8))))
