"""Messages from all peers. One of the threads that wait for a message reads the lanes for them all."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial

from eagermesh.collectives.messages import message
from eagermesh.collectives.messages.matching import NO_TAG, Matcher, Receive, Source
from eagermesh.collectives.messages.message import Envelope
from eagermesh.collectives.messages.reader import Message, Reader, next_arrival
from eagermesh.collectives.state.roster import Roster
from eagermesh.core.concurrency.alarm import Alarm
from eagermesh.core.concurrency.condition import Condition
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.futures import SerialExecutor
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.core.concurrency.waits import Wait, current_thread
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import AbortedError, PeerLostError, ResourceExhaustedError
from eagermesh.links.lanes import Lane, await_readable
from eagermesh.native import pool

log = logging.getLogger("eagermesh")

_LONE_SOURCE_PATIENCE_SECS = 500e-6
_MOST_TAGS_NAMED = 5


class Inbox:
    def __init__(self, roster: Roster, lanes: Mapping[int, Lane], watch: Callable[[Collection[int]], None]) -> None:
        self._roster, self._watch = roster, watch
        self._readers = {rank: Reader(rank, lane) for rank, lane in lanes.items()}
        self._matcher = Matcher()
        self._changed = Condition()
        self._alarm = Alarm() if len(roster.tasks) > 1 else None
        self._leader: object = None
        self._shut = False
        self._claimed: set[int] = set()  # the sources that the lanes' own shortcut must leave alone
        self._cut_off: dict[int, Deadline] = {}
        self._background = SerialExecutor("inbox")  # reads for the receives that no thread waits for
        self._is_attending = False
        self._background_waits: dict[Receive, Wait] = {}  # status sees a wait only while something refers to it

    @property
    def is_busy(self) -> bool:
        """Whether a background receive is waiting, or its callbacks are running."""
        return self._is_attending

    @property
    def has_own_messages(self) -> bool:
        """Whether this rank has sent itself any that it has not received."""
        return bool(self._matcher.stored_cost.get(self._roster.rank))

    def add(self, source: int, lane: Lane) -> None:
        """A lane that has opened late. A receive may already be waiting for it."""
        with self._changed:
            self._readers = {**self._readers, source: Reader(source, lane)}  # the leader reads it without the lock
            self._claim([source])
            self._wake()

    def receive(self, request: Receive, once_posted: Callable[[], object] = lambda: None) -> Message:
        """If this raises, or the caller cannot hand the message on, the caller must `abandon` the request."""
        self._post(request)
        once_posted()
        if not request.outcome:
            with self._wait_of(request):
                self._serve(lambda: request.outcome is not None, request)
        else:
            self._resign(request, None)
        return request.result()

    def receive_later(self, request: Receive) -> None:
        """Another thread calls the request's `on_outcome`."""
        with self._changed:
            if not self._is_attending:
                self._background.add(self._attend)
                self._is_attending = True
            self._post(request)
            if request.tag != NO_TAG:
                self._background_waits[request] = self._wait_of(request).begin()

    def drain(self, source: int, on_done: Callable[[], None]) -> None:
        """Stores all that a source still sends, so that it can leave."""
        self.receive_later(Receive("reading last messages", [source], NO_TAG, Deadline(math.inf), on_outcome=on_done))

    def send_to_self(self, envelope: Envelope, values: Array) -> None:
        rank = self._roster.rank
        with self._changed:
            if not self._matcher.admits(rank, envelope):
                raise ResourceExhaustedError(
                    f"a rank may have {message.BUFFER_LIMIT >> 20} MiB on its way to itself; receive some of it first"
                )
            self._matcher.deliver(Message(rank, envelope, values.copy(), next_arrival()))
            self._wake()

    def shut(self) -> None:
        with self._changed:
            self._shut = True
            for reader in self._readers.values():
                reader.lane.reading = True
            self._wake()

    def close(self) -> None:
        """Follows `shut`."""
        self._background.close()
        self._matcher.clear()
        self._background_waits.clear()
        if self._alarm:
            self._alarm.close()

    def _post(self, request: Receive) -> None:
        with self._changed:
            self._claim(request.sources)
            self._matcher.post(request)
            if self._leader:
                self._wake()

    def fail(self, request: Receive, error: Exception) -> None:
        """Ends a receive that is still waiting."""
        with self._changed:
            self._matcher.withdraw(request, error)
            self._wake()

    def abandon(self, request: Receive) -> None:
        """Ends a receive whose caller will not get its message, and keeps that for the next."""
        self._resign(request, request.memory)  # in case the interrupt came as it was doing so
        with self._changed:
            self._matcher.withdraw(request, interrupted := AbortedError(f"{request.title} was abandoned"))
            if isinstance(request.outcome, Message) and not request.is_probe:
                self._claim([request.outcome.source])
                self._matcher.put_back(request, interrupted)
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
        matcher = self._matcher
        try:
            while True:
                self._serve(lambda: bool(matcher.finished) or not matcher.unattended, None)
                while matcher.finished:
                    request = matcher.finished.popleft()
                    with self._changed:
                        self._background_waits.pop(request, None)
                    on_outcome, request.on_outcome = request.on_outcome, None  # which refers to the request
                    assert on_outcome
                    on_outcome()
                with self._changed:
                    if not matcher.unattended and not matcher.finished:
                        self._is_attending = False
                        return
        except BaseException:  # such as a callback's SystemExit; the other receives still need a background thread
            self._background.add(self._attend)
            raise

    def _serve(self, satisfied: Callable[[], bool], own: Receive | None) -> None:
        """`own` is None for the background thread."""
        candidate, memory = own or self, own.memory if own else None
        try:
            while True:
                with self._changed:
                    while self._leader not in (None, candidate) and not satisfied():
                        self._changed.wait(TICK_SECS)
                    if satisfied():
                        return
                    self._leader = candidate
                    wanted, newest = self._matcher.wanted_sources, self._matcher.posted
                self._read_for(wanted, newest, own, satisfied)
        finally:
            self._resign(candidate, memory)

    def _resign(self, candidate: object, memory: Array | None) -> None:
        with self._changed:
            if self._leader is candidate:
                for source in self._claimed:
                    self._readers[source].let_go_of(memory)
                self._leader = None
                self._changed.notify_all()
            if not self._leader:
                self._release_lanes()

    def _release_lanes(self) -> None:
        wanted = self._matcher.wanted_sources
        for source in () if self._shut or None in wanted else self._claimed.difference(wanted):
            reader = self._readers[source]
            if reader.is_between_messages and not reader.ended and not self._matcher.stored_cost[source]:
                self._claimed.remove(source)
                reader.lane.reading = False

    def _read_for(self, wanted: list[Source], newest: int, own: Receive | None, satisfied: Callable[[], bool]) -> None:
        """Reads each wanted lane once. Only the requests up to the `newest` may then fail for want of a message."""
        memory = own.memory if own else None

        def place(source: int, envelope: Envelope) -> Array | None:
            with self._changed:
                # Only this thread's own buffer is sure to stay lent for as long as this thread reads.
                first = self._matcher.first_to_want(source, envelope.tag)
                if memory is not None and first and first is own and not first.misfit(envelope):
                    return memory
                if not self._matcher.admits(source, envelope):
                    return None
            try:
                return pool.empty(envelope.shape, envelope.dtype)
            except MemoryError:
                self._refuse(source, envelope)
                return None

        # Taken before reading: whatever a rank sent before it departed is then found first.
        gone = set(self._roster.departures) - self._roster.flushing
        known = self._readers
        readers = [known[source] for source in (known if None in wanted else known.keys() & wanted)]
        is_a_glance = own is not None and own.is_probe and not own.deadline.seconds
        patience = _LONE_SOURCE_PATIENCE_SECS if len(readers) == 1 and not is_a_glance else 0
        active = set()
        for reader in [] if self._shut else readers:
            if arrived := reader.advance(place, patience):
                active.add(reader.source)
            if isinstance(arrived, Message):
                with self._changed:
                    self._matcher.deliver(arrived)
                    reader.next_message()
                    self._changed.notify_all()
        with self._changed:
            if not self._matcher.wanted_sources:
                return
            self._fail_hopeless(wanted, newest, gone, active)
            seconds = self._matcher.seconds_to_next_check(TICK_SECS)
            if active or satisfied():
                return
            if not self._alarm:
                self._changed.wait(seconds)
                return
        lanes = tuple(reader.lane for reader in readers if not reader.ended and not reader.held_up)
        await_readable(lanes, self._alarm.fileno(), seconds)
        self._alarm.reset()

    def _refuse(self, source: int, envelope: Envelope) -> None:
        """The message stays in its lane, so nothing behind it can be received either."""
        cause = (
            f"there is no memory for the next message from rank {source}, which has tag {envelope.tag!r}, shape "
            f"{envelope.shape} and dtype {envelope.dtype}; free some memory, or receive it with out="
        )
        with self._changed:
            for request in [request for request in self._matcher.waiting if source in request.sources]:
                self.fail(request, ResourceExhaustedError(f"{request.title} failed: {cause}"))

    def _fail_hopeless(self, wanted: list[Source], newest: int, gone: set[int], active: set[int]) -> None:
        matcher = self._matcher
        for source in wanted:
            # Requests for one source share their fate, so there is no need to look past the first that may wait on.
            while (request := matcher.oldest_for(source)) and request.number <= newest:
                if not (error := self._obstacle(request, gone, active)):
                    break
                self.fail(request, error)
        for request in matcher.due_for_check():
            if request.number <= newest and (error := self._check_deadline(request, active)):
                self.fail(request, error)

    def _obstacle(self, request: Receive, gone: set[int], active: set[int]) -> Exception | None:
        roster = self._roster
        peers = set(request.sources) - {roster.rank}
        ended = {rank for rank in self._readers.keys() & peers if self._readers[rank].ended}
        if roster.stopped or active.isdisjoint(peers):
            exhausted = bool(peers) and peers <= gone | (ended & set(roster.departures))
            if (roster.stopped or exhausted) and (error := roster.absence(request.title, peers)):
                error.args = (f"{error}{self._other_tags(request)}",)
                return error
            if len(peers) == 1 and request.deadline.elapsed > NOTICE_WAIT_SECS:
                self._watch(peers)
            if request.tag != NO_TAG and (error := roster.unreported_death(request.title)):
                return error
            for rank in ended - set(roster.departures):
                if self._cut_off.setdefault(rank, Deadline(NOTICE_WAIT_SECS)).expired:
                    cause = f"the link to {roster.name([rank])} broke: {self._readers[rank].ended}"
                    return PeerLostError(f"{request.title} failed on rank {roster.rank}: {cause}", [rank])
        return None

    def _check_deadline(self, request: Receive, active: set[int]) -> Exception | None:
        wait, deadline = self._wait_of(request), request.deadline
        if deadline.expired and (deadline.seconds or active.isdisjoint(request.sources)):
            return wait.timed_out()
        wait.log_if_due()
        return None

    def _wait_of(self, request: Receive) -> Wait:
        roster = self._roster
        return Wait(
            request.title,
            partial(self._describe, request),
            request.deadline,
            advice="no message is lost, and timeout= waits longer",
            rank=roster.rank,
            kind="recv",
            owner=roster,
            tasks=partial(_senders, roster, request.sources),
            thread=None if request.on_outcome else current_thread(),
        )

    def _describe(self, request: Receive) -> str:
        text = self._roster.name(request.sources)
        for rank in self._readers.keys() & request.sources:
            if envelope := self._readers[rank].held_up:
                text += (
                    f", but rank {rank}'s next message has tag {envelope.tag!r} and the "
                    f"{message.BUFFER_LIMIT >> 20} MiB buffer for other tags is full, so receive those first"
                )
        return text + self._other_tags(request)

    def _other_tags(self, request: Receive) -> str:
        """Names the tags of the messages that nobody has received, since the request's may be mistyped."""
        holders = [rank for rank in request.sources if self._matcher.stored_tags(rank)]
        text = ""
        for rank in holders[:_MOST_TAGS_NAMED]:
            tags = self._matcher.stored_tags(rank)
            named = ", ".join(f"{tag!r:.80}" for tag in itertools.islice(tags, _MOST_TAGS_NAMED))
            others = f" and {len(tags) - _MOST_TAGS_NAMED} more" if len(tags) > _MOST_TAGS_NAMED else ""
            text += f"; messages from rank {rank} are waiting with tag{'s' * (len(tags) > 1)} {named}{others}"
        return text


def _senders(roster: Roster, sources: Collection[int]) -> list[str]:
    return roster.tasks_of([rank for rank in sources if rank != roster.rank] or [roster.rank])
