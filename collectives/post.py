"""Send and receive, for all that the lanes' own shortcut leaves to Python."""

import logging
from collections.abc import Collection
from functools import partial
from typing import Any

from eagermesh.collectives import message
from eagermesh.collectives.inbox import Inbox
from eagermesh.collectives.matching import Request
from eagermesh.collectives.message import Envelope, checked_tag
from eagermesh.collectives.outbox import Outbox
from eagermesh.collectives.reader import Message
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.standing import Standing
from eagermesh.collectives.values import Destination, checked_rank, take
from eagermesh.core.deadline import Deadline
from eagermesh.core.errors import DeadlineError, Error, PeerLostError

log = logging.getLogger("eagermesh")

_NOTICE_WAIT_SECS = 1.0
_FLUSH_POLL_SECS = 0.005


class Post:
    def __init__(self, seat: Seat, standing: Standing) -> None:
        self._seat, self._roster, self._standing = seat, seat.roster, standing
        self._size = len(seat.roster.tasks)
        self._inbox = Inbox(seat.roster, seat.message_lanes.by_rank)
        self._outboxes = {rank: Outbox(lane) for rank, lane in seat.message_lanes.by_rank.items()}
        self._draining: set[int] = set()

    def send(self, x: Any, dst: Any, tag: Any, timeout: Any) -> None:
        self._standing.require_own_process()
        dst, tag, deadline = checked_rank(dst, self._size, "dst"), checked_tag(tag), self._standing.deadline(timeout)
        value, title = take(x), f"send(dst={dst}, tag={tag!r})"
        envelope = Envelope(tag, value.array.dtype, value.array.shape, value.flavour)
        if error := self._roster.absence(title, [dst]):
            raise error
        if dst == self._roster.rank:
            self._inbox.send_to_self(envelope, value.array)
            return
        try:
            self._outboxes[dst].send(envelope.encode(), value.array, lambda: self._check_send(title, dst, deadline))
        except Error:
            raise
        except ConnectionError as broken:
            raise self._explain_broken_link(title, dst, broken) from None

    def receive(self, src: Any, tag: Any, out: Any, timeout: Any) -> Any:
        src = checked_rank(src, self._size, "src")
        request = self._request(f"recv(src={src}, tag={tag!r})", [src], tag, out, timeout)
        return self._open(request, self._inbox.receive(request))

    def react(self) -> None:
        """Follows the roster."""
        if self._roster.stopped:
            self._inbox.shut()
        for rank, outbox in self._outboxes.items():
            if self._roster.stopped or rank in self._roster.departures:
                outbox.shut()
        for rank in self._roster.flushing - self._draining:
            self._draining.add(rank)
            if self._roster.stopped:
                self._see_off(rank)
            else:
                self._inbox.drain(rank, partial(self._see_off, rank))

    def begin_flush(self) -> set[int]:
        """Returns the peers that must read on before this rank may go. A ring outlives its writer; a socket may not."""
        transports = self._seat.message_lanes.transports
        peers = {
            rank
            for rank, outbox in self._outboxes.items()
            if rank not in self._roster.departures
            and outbox.used
            and (transports[rank] != "shm" or not outbox.is_empty)
        }
        for rank in peers:
            self._outboxes[rank].say_farewell()
        return peers

    def flush(self, peers: Collection[int]) -> None:
        deadline, monitor = self._standing.deadline(None), self._seat.monitor
        while late := monitor.listening.intersection(peers):
            for rank in late:
                self._outboxes[rank].flush()
            if deadline.report_due() or deadline.expired:
                outcome = "drops its last messages to" if deadline.expired else "is closing, and still sends to"
                log.warning("rank %d %s %s", self._roster.rank, outcome, self._roster.name(late))
            if deadline.expired:
                return
            with monitor.changed:
                monitor.changed.wait(_FLUSH_POLL_SECS)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
        self._inbox.close()

    def _see_off(self, rank: int) -> None:
        self._roster.flushing.discard(rank)
        self._seat.monitor.hang_up(rank)

    def _request(self, title: str, sources: Collection[int], tag: Any, out: Any, timeout: Any) -> Request:
        self._standing.require_own_process()
        if error := self._roster.absence(title, ()):
            raise error
        destination = None if out is None else Destination(out)
        return Request(title, sources, checked_tag(tag), self._standing.deadline(timeout), destination)

    def _open(self, request: Request, received: Message) -> Any:
        if request.destination:
            return request.destination.fill(received.array)
        return received.envelope.flavour.restore(received.array, self._standing.make_tensor)

    def _check_send(self, title: str, dst: int, deadline: Deadline) -> None:
        roster = self._roster
        if error := roster.absence(title, [dst]) or roster.unreported_death(title):
            raise error
        reason = f"waiting for {roster.name([dst])} to receive: only {message.BUFFER_LIMIT >> 20} MiB is buffered"
        if deadline.expired:
            raise DeadlineError(f"{title} timed out on rank {roster.rank} after {deadline.seconds:g} s, {reason}")
        if deadline.report_due():
            log.warning("%s has taken %.0f s on rank %d, %s", title, deadline.elapsed, roster.rank, reason)

    def _explain_broken_link(self, title: str, rank: int, error: ConnectionError) -> Error:
        roster, monitor = self._roster, self._seat.monitor
        with monitor.changed:
            known = monitor.changed.wait_for(lambda: roster.absence(title, [rank]), _NOTICE_WAIT_SECS)
        cause = f"the link to {roster.name([rank])} broke: {error}"
        return known or PeerLostError(f"{title} failed on rank {roster.rank}: {cause}", [rank])
