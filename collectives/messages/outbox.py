"""Messages to one peer. What the lane does not take in good time is copied, and a thread sends it on."""

import contextlib
from collections import deque
from collections.abc import Callable

import numpy as np

from eagermesh.collectives.messages import message
from eagermesh.collectives.messages.awaited_lane import AwaitedLane
from eagermesh.collectives.messages.message import Transfer
from eagermesh.core.concurrency.condition import Condition
from eagermesh.core.concurrency.futures import SerialExecutor
from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.core.dtypes import Array
from eagermesh.links.lanes import Lane
from eagermesh.native import pool

_LEAST_PATIENCE_SECS = 100e-6
_COPY_BYTES_PER_SEC = 2e9
_BATCH_BYTES = 32 << 10  # short messages in the backlog are joined, so that each costs little more than its bytes


def _patience(size: int) -> float:
    """A send waits for its receiver about as long as the copy that it may then save."""
    return min(TICK_SECS, _LEAST_PATIENCE_SECS + size / _COPY_BYTES_PER_SEC)


class Outbox:
    """Each change of state is one step that Ctrl-C cannot split: see core/concurrency/condition.py."""

    def __init__(self, lane: Lane | None) -> None:
        """With no lane, it stores what is sent until `open` gives it one."""
        self.used = False
        self.awaited = AwaitedLane(lane)
        self._lane = lane or self.awaited
        self._changed = Condition()
        self._written_by_caller: Transfer | None = None
        self._backlog: deque[Transfer] = deque()
        self._backlog_cost = 0
        self._batch = bytearray()  # the newest short messages, which follow the backlog
        self._is_stalled = False  # whether a send has waited for the backlog in vain since it last shrank
        self._writer = SerialExecutor("outbox")
        self._is_writing = False  # whether the writer has the backlog in hand
        self._jobs: deque[Callable[[], None]] = deque()  # the background sends that have not ended
        self._ended = 0
        self._serial = SerialExecutor("send")
        self._shut = False

    @property
    def is_empty(self) -> bool:
        return not self._backlog and not self._batch

    @property
    def is_busy(self) -> bool:
        """Whether a background send has yet to end."""
        return bool(self._jobs)

    def open(self, lane: Lane | None) -> None:
        """None if there will never be one. A lane that comes after that, or after `close`, is not used."""
        with self._changed:
            if lane and not self.awaited.is_settled:
                lane.writing = self._lane.writing
                self._lane = lane
            self.awaited.settle(lane)

    def send(self, header: Array, values: Array, check: Callable[[], None]) -> None:
        """`check` raises if the wait must end. A send that fails part of the way is never delivered."""
        transfer = Transfer(header, values, message.WHOLE)
        try:
            try:
                if self._take_lane(transfer, check):
                    self._write(transfer, check)
            finally:
                self._release_lane(transfer)
        except BaseException:
            self._release_lane(transfer)  # in case an interrupt came as it was doing so
            raise

    def send_later(self, job: Callable[[], None]) -> None:
        """Runs a job that sends, after the earlier ones."""
        with self._changed:
            self._serial.add(self._run_next_job)
            self._lane.writing = True
            self._jobs.append(job)

    def await_earlier(self, check: Callable[[], None]) -> None:
        """Keeps a blocking send behind the background ones that were made before it."""
        with self._changed:
            mark = self._ended + len(self._jobs)
            while self._ended < mark and not self._serial.is_current:
                self._changed.wait(TICK_SECS)
                check()

    def await_all(self) -> None:
        """Waits for the background sends, and for those that their callbacks make."""
        with self._changed:
            while self._jobs and not self._serial.is_current:
                self._changed.wait(TICK_SECS)

    def say_farewell(self) -> None:
        """After this the owner calls `flush`, since a process that is exiting may be unable to start a thread."""
        with self._changed:
            self._shut = self._lane.writing = True
            self._batch += message.FAREWELL.tobytes()

    def flush(self) -> None:
        """Writes what it can of the backlog without waiting, unless the writer is doing so."""
        with self._changed:
            while not (self.is_empty or self._is_writing or self._written_by_caller) and self._write_oldest(0):
                pass

    def shut(self) -> None:
        with self._changed:
            self._shut = self._lane.writing = True

    def close(self) -> None:
        with self._changed:
            self.awaited.close()
        self._serial.close()
        self._writer.close()

    def _take_lane(self, transfer: Transfer, check: Callable[[], None]) -> bool:
        """Returns whether the caller may write, or else has put the message behind the backlog."""
        with self._changed:
            self.used = True
            if not self._is_free() and not self._await_lane(transfer, check):
                self._is_stalled = True
                self._store(transfer)
                return False
            self._written_by_caller, self._lane.writing = transfer, True
            return True

    def _is_free(self) -> bool:
        return not (self._backlog or self._batch or self._written_by_caller)

    def _await_lane(self, transfer: Transfer, check: Callable[[], None]) -> bool:
        """Returns False if the lane stays busy and the backlog has room for the message."""
        self.flush()
        patience = 0.0 if self._is_stalled else _patience(transfer.size)
        while not self._changed.wait_for(self._is_free, patience):
            if not self._written_by_caller and self._has_room_for(transfer):
                return False
            check()
            self.flush()
            patience = TICK_SECS if self._is_writing or self.is_empty else _LEAST_PATIENCE_SECS
        return True

    def _has_room_for(self, transfer: Transfer) -> bool:
        header, values, ending = transfer.parts
        cost = message.cost_of(values.nbytes, header.nbytes + ending.nbytes)
        return self._backlog_cost + len(self._batch) + cost <= message.BUFFER_LIMIT

    def _write(self, transfer: Transfer, check: Callable[[], None]) -> None:
        while not self._lane.write(transfer.parts, transfer.done, _patience(before := transfer.left)):
            # With only its ending left, the receiver may have the message already.
            if transfer.left == len(message.WHOLE) or transfer.left == before <= message.BUFFER_LIMIT:
                self._leave_to_writer(_copy_of(transfer))
                return
            check()

    def _release_lane(self, transfer: Transfer) -> None:
        with self._changed:
            if self._written_by_caller is transfer:
                if transfer.left == len(message.WHOLE):  # an encrypted lane may have sent the ending already
                    self._leave_to_writer(_copy_of(transfer))
                elif 0 < transfer.left < transfer.size:
                    header, values, ending = transfer.remainder()
                    # As one part, since a receiver takes an offer of exactly the values without awaiting the ending.
                    self._leave_to_writer(Transfer(header, np.zeros(len(values) + len(ending), np.uint8)))
                self._written_by_caller = None
            self._settle()

    def _leave_to_writer(self, rest: Transfer) -> None:
        """Gives up the lane. The rest of the caller's message goes before anything else."""
        with self._changed:
            cost = message.cost_of(rest.size)
            self._start_writer()
            self._written_by_caller = None
            self._backlog_cost += cost
            self._backlog.appendleft(rest)

    def _store(self, transfer: Transfer) -> None:
        self._start_writer()
        if len(self._batch) + transfer.size > _BATCH_BYTES:
            self._end_batch()
        if transfer.size <= _BATCH_BYTES:
            self._batch += b"".join([part.tobytes() for part in transfer.parts])
        else:
            self._append(_copy_of(transfer))

    def _end_batch(self) -> None:
        if self._batch:
            empty = bytearray()
            self._append(Transfer(np.frombuffer(bytes(self._batch), np.uint8)))
            self._batch = empty

    def _append(self, transfer: Transfer) -> None:
        self._backlog_cost += message.cost_of(transfer.size)
        self._backlog += (transfer,)

    def _start_writer(self) -> None:
        if not self._is_writing:
            with contextlib.suppress(RuntimeError):  # a process that is exiting starts no thread, and `flush` writes
                self._writer.add(self._write_backlog)
                self._is_writing = True

    def _settle(self) -> None:
        self._lane.writing = bool(self._shut or self._written_by_caller or self._backlog or self._batch or self._jobs)
        self._changed.notify_all()

    def _run_next_job(self) -> None:
        with self._changed:
            if not self._jobs:  # its `send_later` was interrupted
                return
        try:
            self._jobs[0]()
        finally:
            with self._changed:
                self._jobs.popleft()
                self._ended += 1
                self._settle()

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._is_writing = not self.is_empty and not self._written_by_caller
                if not self._is_writing:
                    return
            self._write_oldest(TICK_SECS)

    def _write_oldest(self, patience: float) -> bool:
        """Returns whether all of it went."""
        with self._changed:
            if not self._backlog:
                self._end_batch()
            transfer = self._backlog[0]
        with contextlib.suppress(ConnectionError):  # the peer is gone, and the next send will say so
            if not self._lane.write(transfer.parts, transfer.done, patience):
                return False
        with self._changed:
            self._backlog_cost -= message.cost_of(transfer.size)
            del self._backlog[0]
            self._is_stalled = False
            self._settle()
        return True


def _copy_of(transfer: Transfer) -> Transfer:
    return Transfer(np.concatenate(transfer.remainder(), out=pool.empty((transfer.left,), np.dtype(np.uint8))))
