"""Send and receive, for all that the lanes' own shortcut leaves to Python."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eagermesh.collectives.calls.values import Destination, checked_rank
from eagermesh.collectives.messages import contents, message
from eagermesh.collectives.messages.inbox import Inbox
from eagermesh.collectives.messages.matching import Receive
from eagermesh.collectives.messages.message import Envelope, checked_tag
from eagermesh.collectives.messages.outbox import Outbox
from eagermesh.collectives.messages.probing import MessageInfo, Rotation, info_of
from eagermesh.collectives.messages.reader import Message
from eagermesh.collectives.state.rank import RankState
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.futures import CallFuture, ReceiveFuture, UnseenFailures
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import AbortedError, DeadlineError, Error, InvalidArgumentError, PeerLostError
from eagermesh.core.telemetry import metrics
from eagermesh.core.telemetry.timeline import Event, end, end_with
from eagermesh.links.lanes import Lane

log = logging.getLogger("eagermesh")

_FLUSH_POLL_SECS = 0.005
_SURELY_BUFFERED = 128 << 10
# A first send waits this long for its link, and is then stored. Opening one needs the receiver's GIL, but not its call.
_LINK_PATIENCE_SECS = 0.25

ANY = object()  # as a source


@dataclass
class _Outgoing:
    title: str
    dst: int
    envelope: Envelope
    values: Array
    deadline: Deadline
    begun: bool = False
    abandoned: bool = False
    wait: Wait | None = None  # once it has had to wait

    def abandon(self, sent: CallFuture) -> None:
        """Stops a send in the background. The values are the caller's again only once a send that began has ended."""
        self.abandoned = True
        if self.begun:
            sent.exception()


class Messenger:
    def __init__(self, state: RankState) -> None:
        self._state, self._roster, self._hook = state, state.roster, state.hook
        self._size = len(state.roster.tasks)
        self._inbox = Inbox(state.roster, state.message_lanes.by_rank, state.monitor.watch_awaited)
        self._outboxes = {rank: Outbox(lane) for rank, lane in state.message_lanes.by_rank.items()}
        self._draining: set[int] = set()
        self._rotation = Rotation(state.message_lanes.by_rank)
        self.failures = UnseenFailures()

    @property
    def is_busy(self) -> bool:
        """Whether any background call has yet to end."""
        return self._inbox.is_busy or any(outbox.is_busy for outbox in list(self._outboxes.values()))

    @metrics.counting_errors("message")
    def send(self, x: Any, dst: Any, tag: Any, timeout: Any) -> None:
        if dst is None:
            self._skip(checked_tag(tag), timeout)
            return
        outgoing = self._outgoing(x, dst, tag, timeout)
        with self._hook.span("message", outgoing.title):
            self._send(outgoing, after_earlier=True)

    @metrics.counting_errors("message")
    def send_later(self, x: Any, dst: Any, tag: Any, timeout: Any) -> CallFuture:
        if dst is None:
            return self._skip(checked_tag(tag), timeout)
        outgoing = self._outgoing(x, dst, tag, timeout)
        self.failures.watch(future := CallFuture())
        end_with(self._hook.begin("message", outgoing.title), future)
        self._send_later(outgoing, future)
        return future

    # The calls that receive give their message back if they are interrupted at any point up to their `return`. So they
    # count their own errors: a decorator would hold the message where an interrupt could still lose it.

    def receive(self, src: Any, tag: Any, out: Any, timeout: Any) -> Any:
        """With `ANY` as the source, gives the source too."""
        request = None
        try:
            if src is None:
                return self._skip(tag, timeout).result()
            request = self._request(src, tag, out, timeout)
            with self._hook.span("message", request.title):
                received = self._inbox.receive(request)
            return self._open(request, received, src is ANY)
        except BaseException as error:
            self._give_up(request, error)
            raise

    def probe(self, src: Any, tag: Any, wait: Any, timeout: Any) -> MessageInfo | None:
        if not isinstance(wait, bool):
            raise InvalidArgumentError(f"wait must be True or False, not {wait!r:.80}")
        if src is None:
            self._skip(tag, timeout)
            return None
        if src is ANY and not self._hook.timeline and not self._inbox.has_own_messages:
            found = self._rotation.peek(tag, timeout, wait)
            if isinstance(found, MessageInfo):
                return found
            if found is False and not wait and not self._roster.departures:
                return None
        request = None
        try:
            request = self._request(src, tag, None, timeout, is_probe=True)
            if not wait:
                request.deadline = Deadline(0)
            with self._hook.span("message", request.title):
                try:
                    seen = self._inbox.receive(request)
                except DeadlineError:
                    if wait:
                        raise
                    return None
            return info_of(seen.source, seen.envelope)
        except BaseException as error:
            self._give_up(request, error)
            raise

    def receive_later(self, src: Any, tag: Any, out: Any, timeout: Any, is_probe: bool = False) -> CallFuture:
        future = None
        try:
            if src is None:
                return self._skip(tag, timeout)
            request = self._request(src, tag, out, timeout, is_probe)
            future = ReceiveFuture(partial(self._inbox.abandon, request))
            request.on_outcome = partial(future.settle, lambda: self._open(request, request.result(), src is ANY))
            future.add_done_callback(_count_failure)
            self.failures.watch(future, _is_own_failure)
            end_with(self._hook.begin("message", request.title), future)
            self._inbox.receive_later(request)
            return future
        except BaseException as error:
            if future:
                future.discard()
            self._give_up(None, error)
            raise

    def exchange(self, x: Any, dst: Any, src: Any, tag: Any, out: Any, timeout: Any) -> Any:
        """Sends and receives at once, so that a ring of ranks needs no buffer however large the arrays are."""
        outgoing = request = sent = None
        event = self._begin_exchange(dst, src)
        try:
            outgoing, request = self._both(x, dst, src, tag, out, timeout)
            if not outgoing or not request or outgoing.values.nbytes <= _SURELY_BUFFERED:
                if outgoing:
                    self._send(outgoing, after_earlier=True)
                received = request and self._inbox.receive(request)
                end(event)
                return request and received and self._open(request, received)
            sent = CallFuture()
            received = self._inbox.receive(request, partial(self._send_beside, outgoing, request, sent))
            sent.result()
            end(event)
            return self._open(request, received)
        except BaseException as error:
            self._give_up(request, error)
            if outgoing and sent:
                outgoing.abandon(sent)
            end(event, error)
            raise

    def exchange_later(self, x: Any, dst: Any, src: Any, tag: Any, out: Any, timeout: Any) -> CallFuture:
        if src is None and dst is not None:
            return self.send_later(x, dst, _two_tags(tag)[0], timeout)
        outgoing = request = None
        future, sent, received = CallFuture(), CallFuture(), CallFuture()

        def outcome() -> Any:
            assert request
            if error := sent.failure():
                self._inbox.abandon(request)
                raise error
            return self._open(request, request.result())

        try:
            outgoing, request = self._both(x, dst, src, tag, out, timeout)
            end_with(self._begin_exchange(dst, src), future)
            if not request:
                future.set_result(None)
                return future
            request.on_outcome = partial(received.set_result, None)
            self._inbox.receive_later(request)
            if outgoing:
                self._send_beside(outgoing, request, sent)
            else:
                sent.set_result(None)
            future.add_done_callback(_count_failure)
            self.failures.watch(future, lambda error: bool(sent.failure()) or _is_own_failure(error))
            received.add_done_callback(lambda _: sent.add_done_callback(lambda _: future.settle(outcome)))
            return future
        except BaseException as error:
            future.settle(lambda: None)  # nobody will get it, so it must not count as a failure that nobody saw
            self._give_up(request, error)
            if outgoing:
                outgoing.abandon(sent)
            raise

    def begin_reading(self, peer: int, lane: Lane) -> None:
        self._inbox.add(peer, lane)
        self._rotation.add(peer, lane)

    def begin_writing(self, peer: int, lane: Lane | None) -> None:
        outbox = self._outboxes.setdefault(peer, Outbox(None))
        if self._roster.stopped or peer in self._roster.departures:
            outbox.shut()
        outbox.open(lane)
        if lane:
            self._state.message_lanes.by_rank[peer] = lane

    def react(self) -> None:
        """Follows the roster."""
        if self._roster.stopped:
            self._inbox.shut()
        for rank, outbox in list(self._outboxes.items()):
            if self._roster.stopped or rank in self._roster.departures:
                outbox.shut()
        for rank in self._roster.flushing - self._draining:
            self._draining.add(rank)
            if self._roster.stopped:
                self._let_go(rank)
            else:
                self._inbox.drain(rank, partial(self._let_go, rank))

    def finish_sends(self) -> None:
        """Waits for the background sends, each of which has a deadline of its own."""
        for outbox in list(self._outboxes.values()):
            outbox.await_all()

    def begin_flush(self) -> set[int]:
        """Returns the peers that must read on before this rank may go. A ring outlives its writer; a socket may not."""
        self._await_links()
        transports = self._state.message_lanes.transports
        peers = {
            rank
            for rank, outbox in list(self._outboxes.items())
            if rank not in self._roster.departures
            and outbox.used
            and outbox.awaited.lane
            and (transports[rank] != "shm" or not outbox.is_empty)
        }
        for rank in peers:
            self._outboxes[rank].say_farewell()
        return peers

    def flush(self, peers: Collection[int]) -> None:
        deadline, monitor = self._state.deadline(None), self._state.monitor
        while late := monitor.listening.intersection(peers):
            for rank in late:
                self._outboxes[rank].flush()
            if self._gives_up_on(late, deadline):
                return
            with monitor.changed:
                monitor.changed.wait(_FLUSH_POLL_SECS)

    def close(self) -> None:
        for outbox in list(self._outboxes.values()):
            outbox.close()
        self._inbox.close()

    def _await_links(self) -> None:
        deadline, outboxes = self._state.deadline(None), self._outboxes
        while late := [rank for rank, each in list(outboxes.items()) if each.used and not each.awaited.is_settled]:
            if self._gives_up_on(late, deadline):
                return
            outboxes[late[0]].awaited.wait(TICK_SECS)

    def _gives_up_on(self, late: Collection[int], deadline: Deadline) -> bool:
        rank, whom = self._roster.rank, self._roster.name(late)
        Wait("close", f"{whom} to take its last messages", deadline, rank=rank).log_if_due()
        if not deadline.expired:
            return False
        log.warning("rank %d drops its last messages to %s", rank, whom)
        waited = f"rank {rank} waited {deadline.seconds:g} s as it closed"
        self.failures.add(DeadlineError(f"{waited}, and dropped its last messages to {whom}"))
        return True

    def _outbox_for(self, rank: int) -> Outbox:
        if rank not in self._outboxes:
            assert self._state.late_links
            self._state.late_links.contact(rank)  # first, so that no outbox waits for a link that nobody opens
            self._outboxes.setdefault(rank, Outbox(None))
        return self._outboxes[rank]

    def _begin_exchange(self, dst: Any, src: Any) -> Event | None:
        return self._hook.begin("message", f"sendrecv(dst={dst!r}, src={src!r})") if self._hook.timeline else None

    def _let_go(self, rank: int) -> None:
        self._roster.flushing.discard(rank)
        self._state.monitor.hang_up(rank)

    def _outgoing(self, x: Any, dst: Any, tag: Any, timeout: Any) -> _Outgoing:
        self._state.require_own_process()
        dst, tag, deadline = checked_rank(dst, self._size, "dst"), checked_tag(tag), self._state.deadline(timeout)
        values, flavour = contents.pack(x)
        return _Outgoing(
            f"send(dst={dst}, tag={tag!r})", dst, Envelope(tag, values.dtype, values.shape, flavour), values, deadline
        )

    def _skip(self, tag: Any, timeout: Any) -> CallFuture:
        """A call with no peer is done at once. Its arguments are checked, so that it fails on every rank alike."""
        if tag is not None:
            checked_tag(tag)
        self._state.deadline(timeout)
        (future := CallFuture()).set_result(None)
        return future

    def _request(self, src: Any, tag: Any, out: Any, timeout: Any, is_probe: bool = False) -> Receive:
        self._state.require_own_process()
        sources = range(self._size) if src is ANY else [checked_rank(src, self._size, "src")]
        tag, destination = None if tag is None else checked_tag(tag), None if out is None else Destination(out)
        call = "probe" if is_probe else "recv"
        title = f"{call}_any(tag={tag!r})" if src is ANY else f"{call}(src={src}, tag={tag!r})"
        if error := self._roster.absence(title, ()):
            raise error
        return Receive(title, sources, tag, self._state.deadline(timeout), destination, is_probe=is_probe)

    def _both(
        self, x: Any, dst: Any, src: Any, tag: Any, out: Any, timeout: Any
    ) -> tuple[_Outgoing | None, Receive | None]:
        sent_tag, received_tag = _two_tags(tag)
        outgoing = None if dst is None else self._outgoing(x, dst, sent_tag, timeout)
        request = None if src is None else self._request(src, received_tag, out, timeout)
        memory = request.memory if request else None
        if outgoing and memory is not None and np.may_share_memory(outgoing.values, memory):
            outgoing.values = outgoing.values.copy()
        return outgoing, request

    def _open(self, request: Receive, received: Message, with_source: bool = False) -> Any:
        if request.is_probe:
            return info_of(received.source, received.envelope)
        if request.destination:
            value = request.destination.fill(received.array)
        else:
            value = contents.unpack(received.array, received.envelope.flavour, self._state.tensors.make_tensor)
        return (received.source, value) if with_source else value

    def _give_up(self, request: Receive | None, error: BaseException) -> None:
        if request:
            self._inbox.abandon(request)
        if isinstance(error, Error):
            metrics.count_error(error, "message")

    def _send_later(self, outgoing: _Outgoing, future: CallFuture) -> None:
        if outgoing.dst == self._roster.rank:
            future.settle(partial(self._send, outgoing))
            return

        def begin() -> None:
            outgoing.begun = True
            if outgoing.abandoned:
                raise AbortedError(f"{outgoing.title} was abandoned")
            self._send(outgoing)

        self._outbox_for(outgoing.dst).send_later(partial(future.settle, begin))

    def _send_beside(self, outgoing: _Outgoing, request: Receive, sent: CallFuture) -> None:
        """If the send fails, the receive stops waiting."""

        def pass_on(_: object) -> None:
            if isinstance(error := sent.failure(), Exception):
                self._inbox.fail(request, error)

        sent.add_done_callback(pass_on)
        self._send_later(outgoing, sent)

    def _send(self, outgoing: _Outgoing, after_earlier: bool = False) -> None:
        if error := self._roster.absence(outgoing.title, [outgoing.dst]):
            raise error
        if outgoing.dst == self._roster.rank:
            self._inbox.send_to_self(outgoing.envelope, outgoing.values)
            return
        outbox, check = self._outbox_for(outgoing.dst), partial(self._check_send, outgoing)
        if not outbox.used:
            outbox.awaited.wait(outgoing.deadline.remaining(_LINK_PATIENCE_SECS))
        try:
            if after_earlier:
                outbox.await_earlier(check)
            outbox.send(outgoing.envelope.encode(), outgoing.values, check)
        except Error:
            raise
        except ConnectionError as broken:
            raise self._explain_broken_link(outgoing.title, outgoing.dst, broken) from None
        finally:
            if outgoing.wait:
                outgoing.wait.end()

    def _check_send(self, outgoing: _Outgoing) -> None:
        roster, title, deadline = self._roster, outgoing.title, outgoing.deadline
        if outgoing.abandoned:
            raise AbortedError(f"{title} was abandoned")
        if error := roster.absence(title, [outgoing.dst]) or roster.unreported_death(title):
            raise error
        if not outgoing.wait:
            awaited = f"{roster.name([outgoing.dst])} to receive: only {message.BUFFER_LIMIT >> 20} MiB is buffered"
            tasks = partial(roster.tasks_of, [outgoing.dst])
            outgoing.wait = Wait(
                title, awaited, deadline, rank=roster.rank, kind="send", owner=roster, tasks=tasks
            ).begin()
        if deadline.elapsed > NOTICE_WAIT_SECS:
            self._state.monitor.watch_awaited([outgoing.dst])
        outgoing.wait.check()

    def _explain_broken_link(self, title: str, rank: int, error: ConnectionError) -> Error:
        roster, monitor = self._roster, self._state.monitor
        with monitor.changed:
            known = monitor.changed.wait_for(lambda: roster.absence(title, [rank]), NOTICE_WAIT_SECS)
        cause = f"the link to {roster.name([rank])} broke: {error}"
        return known or PeerLostError(f"{title} failed on rank {roster.rank}: {cause}", [rank])


def _two_tags(tag: Any) -> tuple[Any, Any]:
    """Those that `sendrecv` sends and receives with."""
    if not isinstance(tag, tuple | list):
        return tag, tag
    if len(tag) != 2:
        raise InvalidArgumentError(f"sendrecv takes one tag, or a pair (sent, received), not {tag!r:.80}")
    return tag[0], tag[1]


def _count_failure(future: CallFuture) -> None:
    if error := future.failure():
        metrics.count_error(error, "message")


def _is_own_failure(error: BaseException) -> bool:
    """A receive that is still waiting when either end leaves the group has lost nothing."""
    return not isinstance(error, PeerLostError | AbortedError)
