"""Messages from all peers. One of the threads that wait for a message reads the lanes for them all."""

import logging
import math
import threading
from collections.abc import Callable, Collection, Mapping

from eagermesh.collectives.engines import backend
from eagermesh.collectives.links.wire import Alarm
from eagermesh.collectives.messages import message
from eagermesh.collectives.messages.matching import Matcher, Request
from eagermesh.collectives.messages.message import Envelope
from eagermesh.collectives.messages.reader import Message, Reader
from eagermesh.collectives.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.collectives.roster import Roster
from eagermesh.core.deadline import Deadline
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import AbortedError, DeadlineError, PeerLostError, ResourceExhaustedError

log = logging.getLogger("eagermesh")

_LONE_SOURCE_PATIENCE_SECS = 500e-6


class Inbox:
    def __init__(self, roster: Roster, lanes: Mapping[int, backend.Lane]) -> None:
        self._roster = roster
        self._readers = {rank: Reader(rank, lane) for rank, lane in lanes.items()}
        self._matcher = Matcher()
        self._lock = threading.RLock()  # taken directly, since an interrupt can land inside a condition's `with`
        self._changed = threading.Condition(self._lock)
        self._alarm = Alarm() if lanes else None
        self._leader: object = None
        self._shut = False
        self._claimed: set[int] = set()  # the sources that the lanes' own shortcut must leave alone
        self._cut_off: dict[int, Deadline] = {}
        self._unattended: dict[Request, Callable[[], None]] = {}
        self._attendant: threading.Thread | None = None

    def receive(self, request: Request, once_posted: Callable[[], None] = lambda: None) -> Message:
        try:
            self._post(request)
            once_posted()
            self._serve(lambda: request.outcome is not None, request)
        except BaseException:
            self.abandon(request)
            raise
        return request.result()

    def receive_later(self, request: Request, on_outcome: Callable[[], None]) -> None:
        with self._lock:
            self._post(request)
            self._unattended[request] = on_outcome
            if not self._attendant:
                self._attendant = threading.Thread(target=self._attend, name="eagermesh-inbox", daemon=True)
                self._attendant.start()

    def drain(self, source: int, on_done: Callable[[], None]) -> None:
        """Stores all that a source still sends, so that it can leave."""
        self.receive_later(Request("reading last messages", [source], None, Deadline(math.inf)), on_done)

    def send_to_self(self, envelope: Envelope, values: Array) -> None:
        rank = self._roster.rank
        with self._lock:
            if not self._matcher.admits(rank, envelope):
                raise ResourceExhaustedError(
                    f"a rank may have {message.BUFFER_LIMIT >> 20} MiB on its way to itself; receive some of it first"
                )
            self._matcher.deliver(Message(rank, envelope, values.copy()))
            self._wake()

    def shut(self) -> None:
        with self._lock:
            self._shut = True
            for reader in self._readers.values():
                reader.lane.reading = True
            self._wake()

    def close(self) -> None:
        """Follows `shut`."""
        attendant = self._attendant
        if attendant and attendant is not threading.current_thread():
            attendant.join()
        self._matcher.clear()
        if self._alarm:
            self._alarm.close()

    def _post(self, request: Request) -> None:
        with self._lock:
            self._claim(request.sources)
            self._matcher.post(request)
            if self._leader:
                self._wake()

    def withdraw(self, request: Request) -> bool:
        """Takes back a receive that nobody attends, unless it has its outcome."""
        with self._lock:
            if request.outcome or request not in self._unattended:
                return False
            self._unattended[request] = lambda: None
            self._matcher.withdraw(request, AbortedError("cancelled"))
            self._wake()
            return True

    def fail(self, request: Request, error: Exception) -> None:
        """Ends a receive that is still waiting."""
        with self._lock:
            self._matcher.withdraw(request, error)
            self._wake()

    def abandon(self, request: Request) -> None:
        """Ends a receive whose caller will not get its message, and keeps that for the next."""
        self._resign(request, request.memory)  # in case the interrupt came as it was doing so
        with self._lock:
            self._matcher.withdraw(request, interrupted := AbortedError("interrupted"))
            if isinstance(request.outcome, Message):
                self._matcher.put_back(request.outcome._replace(array=request.outcome.array.copy()))
                self._claim([request.outcome.source])
                request.outcome = interrupted
                self._wake()

    def _claim(self, sources: Collection[int]) -> None:
        for source in self._readers.keys() & sources:
            self._claimed.add(source)
            self._readers[source].lane.reading = True

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._alarm:
            self._alarm.ring()

    def _attend(self) -> None:
        while True:
            self._serve(lambda: any(request.outcome for request in self._unattended), None)
            with self._lock:
                callbacks = [self._unattended.pop(request) for request in list(self._unattended) if request.outcome]
            for callback in callbacks:
                callback()
            with self._lock:
                if not self._unattended:
                    self._attendant = None
                    return

    def _serve(self, satisfied: Callable[[], bool], own: Request | None) -> None:
        """`own` is None for the attendant."""
        candidate, memory = own or self, own.memory if own else None
        try:
            while True:
                with self._lock:
                    while self._leader not in (None, candidate) and not satisfied():
                        self._changed.wait(TICK_SECS)
                    if satisfied():
                        return
                    self._leader = candidate
                    requests = list(self._matcher.waiting)
                self._read_for(requests, own, memory, satisfied)
        finally:
            self._resign(candidate, memory)

    def _resign(self, candidate: object, memory: Array | None) -> None:
        with self._lock:
            if self._leader is candidate:
                for source in self._claimed:
                    self._readers[source].let_go_of(memory)
                self._leader = None
                self._changed.notify_all()
            if not self._leader:
                self._release_lanes()

    def _release_lanes(self) -> None:
        wanted = {source for request in self._matcher.waiting for source in request.sources}
        for source in [] if self._shut else list(self._claimed - wanted):
            reader = self._readers[source]
            if reader.is_between_messages and not reader.ended and not self._matcher.stored_cost[source]:
                self._claimed.remove(source)
                reader.lane.reading = False

    def _read_for(
        self, requests: list[Request], own: Request | None, memory: Array | None, satisfied: Callable[[], bool]
    ) -> None:
        def place(source: int, envelope: Envelope) -> Array | None:
            with self._lock:
                # Only this thread's own buffer is sure to stay lent for as long as this thread reads.
                first = self._matcher.first_to_want(source, envelope.tag)
                if memory is not None and first and first is own and not first.misfit(envelope):
                    return memory
                if not self._matcher.admits(source, envelope):
                    return None
            try:
                return backend.empty(envelope.shape, envelope.dtype)
            except MemoryError:
                self._refuse(source, envelope)
                return None

        # Taken before reading: whatever a rank sent before it departed is then found first.
        gone = set(self._roster.departures) - self._roster.flushing
        readers = [self._readers[source] for source in self._readers.keys() & {s for r in requests for s in r.sources}]
        patience = _LONE_SOURCE_PATIENCE_SECS if len(readers) == 1 else 0
        active = set()
        for reader in [] if self._shut else readers:
            if arrived := reader.advance(place, patience):
                active.add(reader.source)
            if isinstance(arrived, Message):
                with self._lock:
                    reader.next_message()
                    self._matcher.deliver(arrived)
                    self._changed.notify_all()
        with self._lock:
            for request in requests:
                if not request.outcome and (error := self._obstacle(request, gone, active)):
                    self._matcher.withdraw(request, error)
                    self._changed.notify_all()
            if active or satisfied():
                return
            if not self._alarm:
                self._changed.wait(TICK_SECS)
                return
        lanes = tuple(reader.lane for reader in readers if not reader.ended and not reader.held_up)
        seconds = min(request.deadline.remaining(TICK_SECS) for request in requests)
        backend.await_readable(lanes, self._alarm.fileno(), seconds)
        self._alarm.reset()

    def _refuse(self, source: int, envelope: Envelope) -> None:
        """The message stays in its lane, so nothing behind it can be received either."""
        cause = (
            f"there is no memory for the next message from rank {source}, which has tag {envelope.tag!r}, shape "
            f"{envelope.shape} and dtype {envelope.dtype}; free some memory, or receive it with out="
        )
        with self._lock:
            for request in [request for request in self._matcher.waiting if source in request.sources]:
                self.fail(request, ResourceExhaustedError(f"{request.title} failed: {cause}"))

    def _obstacle(self, request: Request, gone: set[int], active: set[int]) -> Exception | None:
        roster, deadline = self._roster, request.deadline
        peers = self._readers.keys() & request.sources
        ended = {rank for rank in peers if self._readers[rank].ended}
        if roster.stopped or active.isdisjoint(peers):
            exhausted = bool(peers) and peers <= gone | (ended & set(roster.departures))
            if roster.stopped or exhausted:
                return roster.absence(request.title, peers)
            if request.tag is not None and (error := roster.unreported_death(request.title)):
                return error
            for rank in ended - set(roster.departures):
                if self._cut_off.setdefault(rank, Deadline(NOTICE_WAIT_SECS)).expired:
                    cause = f"the link to {roster.name([rank])} broke: {self._readers[rank].ended}"
                    return PeerLostError(f"{request.title} failed on rank {roster.rank}: {cause}", [rank])
        if deadline.expired and (deadline.seconds or active.isdisjoint(peers)):
            return DeadlineError(
                f"{request.title} timed out on rank {roster.rank} after {deadline.seconds:g} s, "
                f"{self._describe(request)}; no message is lost, and timeout= waits longer"
            )
        if request.tag is not None and deadline.report_due():
            log.warning(
                "%s has taken %.0f s on rank %d, %s",
                request.title,
                deadline.elapsed,
                roster.rank,
                self._describe(request),
            )
        return None

    def _describe(self, request: Request) -> str:
        text = f"waiting for {self._roster.name(request.sources)}"
        for rank in self._readers.keys() & request.sources:
            if envelope := self._readers[rank].held_up:
                text += (
                    f", but rank {rank}'s next message has tag {envelope.tag!r} and the "
                    f"{message.BUFFER_LIMIT >> 20} MiB buffer for other tags is full, so receive those first"
                )
        return text
