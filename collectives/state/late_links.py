"""The links that a rank of a large group opens with no help from its peer's program, each on a thread of its own.

A *contact* joins a pair that exchange messages. It is a lane for those, and a socket for notices. The rank that first
sends *calls* the other, whose switchboard then starts the same work there.

When the next rank of the ring goes, this one links to the one after. So notices still reach all who remain, and a rank
that is leaving waits until that is done.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Protocol

from eagermesh.collectives.state.linker import DESCRIPTORS_TO_DIAL, Lanes, Linker
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.relay.graph import next_in_ring
from eagermesh.collectives.state.roster import Ending, aborted
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS
from eagermesh.core.concurrency.shielding import WatchedDeadline
from eagermesh.core.errors import AbortedError, Error, PeerLostError, ResourceExhaustedError, StaleHandleError
from eagermesh.core.system import descriptors
from eagermesh.links.lanes import Lane
from eagermesh.links.link import Link

_READY, _SHORT = b"+", b"-"
# For a link to become the relay's lane. Both ends check first, since the end of a link that a relay holds is a death.
_DESCRIPTORS_TO_RELAY = 1
# A thread that is dialling a silent host cannot be woken. It ends by itself, and closes what it has opened.
_JOIN_SECS = 1.0


class Correspondent(Protocol):
    """What sends and receives the messages."""

    def begin_reading(self, peer: int, lane: Lane) -> None: ...

    def begin_writing(self, peer: int, lane: Lane | None) -> None:
        """None if there will never be a lane."""


class LateLinks:
    def __init__(self, linker: Linker, monitor: Monitor, message_lanes: Lanes) -> None:
        self._linker, self._monitor, self._message_lanes = linker, monitor, message_lanes
        self._roster, self._rank = linker.roster, linker.roster.rank
        self._correspondent: Correspondent | None = None
        self._contacted: set[int] = set()
        self._next = (self._rank + 1) % len(linker.cards)  # in the ring, as far as this rank has mended it
        self._is_mending = self._is_closed = False
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()  # never taken on the program's threads, so Ctrl-C cannot leave it held

    def start(self, correspondent: Correspondent) -> None:
        self._correspondent = correspondent
        self._linker.switchboard.expect(self._label(self._rank), self._answer)
        self._monitor.on_departure = self._mend_if_torn
        self._monitor.post(self._mend_if_torn)

    def contact(self, peer: int) -> None:
        """Returns at once, and may be repeated."""
        self._monitor.post(partial(self._begin_contact, peer))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._linker.switchboard.refuse(f"{self._linker.key}/", b"")
        patience = Deadline(_JOIN_SECS)
        for thread in self._threads:
            thread.join(patience.remaining())
        self._correspondent = None

    def _label(self, callee: int, rest: str = "") -> str:
        return f"{self._linker.key}/call/{callee}/{rest}"

    def _spawn(self, work: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=work, args=arguments, name="eagermesh-link", daemon=True)
        try:
            with self._lock:
                if not self._is_closed:
                    thread.start()
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        except RuntimeError:  # a process that is exiting starts no thread
            work(*arguments)

    def _answer(self, label: str) -> None:
        """On the thread of a link that has just come."""
        purpose, _, caller = label.removeprefix(self._label(self._rank)).partition("/")
        peer = int(caller) if caller.isdecimal() else self._rank
        is_peer = peer != self._rank and peer < len(self._linker.cards)
        if is_peer and purpose == "contact":
            self._begin_contact(peer)
            if peer > self._rank:  # then the call becomes the socket for notices
                return
        if link := self._linker.switchboard.take(label, 0):
            with link, contextlib.suppress(OSError):
                if not (is_peer and purpose == "ring"):
                    link.sendall(_READY)
                elif descriptors.can_open(_DESCRIPTORS_TO_RELAY):
                    link.sendall(_READY)
                    self._monitor.add_watched(peer, link)
                else:
                    link.sendall(_SHORT)

    def _call(self, linker: Linker, peer: int, purpose: str, deadline: Deadline) -> Link:
        link = linker.dial(peer, self._label(peer, f"{purpose}/{self._rank}"), deadline)
        try:
            self._await_ready(linker, peer, link, deadline)
        except BaseException:
            link.close()
            raise
        return link

    @staticmethod
    def _await_ready(linker: Linker, peer: int, link: Link, deadline: Deadline) -> None:
        with linker.blaming(peer):
            linker.await_bytes(peer, link, deadline)
            if (answer := link.recv(1)) == _SHORT:
                raise ResourceExhaustedError(f"{linker.roster.name([peer])} has reached its limit on open files")
            if answer != _READY:
                raise ConnectionResetError("it closed the connection")

    def _linker_for(self, title: str, obstacle: Callable[[], Error | None]) -> tuple[Linker, Deadline]:
        """The work lasts for as long as the peer lives. It is the calls that wait for it that have deadlines."""

        def found(awaited: Collection[int] = ()) -> Error | None:
            return AbortedError("the group is closed") if self._is_closed else obstacle()

        return replace(self._linker, title=title, obstacle=found), WatchedDeadline(Deadline(math.inf), found)

    def _begin_contact(self, peer: int) -> None:
        with self._lock:
            is_new = peer not in self._contacted
            self._contacted.add(peer)
        if is_new and self._correspondent:
            self._spawn(self._make_contact, peer, self._correspondent)

    def _make_contact(self, peer: int, correspondent: Correspondent) -> None:
        title = f"linking rank {self._rank} to rank {peer} for messages"
        obstacle = partial(self._roster.absence, title, [peer])
        linker, deadline = self._linker_for(title, obstacle)
        lane = None
        try:
            with contextlib.ExitStack() as failing:
                notices = failing.enter_context(self._open_notices(linker, peer, deadline))
                lanes = linker.lanes("messages", deadline, [peer])
                self._message_lanes.keep(lanes)
                correspondent.begin_reading(peer, lanes.by_rank[peer])
                # Neither writes until the other can read, or its messages could be overtaken by the news of its going.
                with linker.blaming(peer):
                    notices.sendall(_READY)
                self._await_ready(linker, peer, notices, deadline)
                self._monitor.add_contact(peer, notices)
                failing.pop_all()
                lane = lanes.by_rank[peer]
        except (OSError, Error) as error:
            if not linker.obstacle([peer]):
                self._stop_everyone(linker.explain(error), title)
        finally:
            correspondent.begin_writing(peer, lane)

    def _open_notices(self, linker: Linker, peer: int, deadline: Deadline) -> Link:
        if peer < self._rank:
            return self._call(linker, peer, "contact", deadline)
        label = self._label(self._rank, f"contact/{peer}")
        if not linker.switchboard.has(label):
            self._call(linker, peer, "contact", deadline).close()
        link = linker.accept(peer, label, deadline)
        with contextlib.suppress(OSError):  # the next step finds that
            link.sendall(_READY)
        return link

    def _stop_everyone(self, error: Exception, title: str) -> None:
        """A message that `send` has accepted cannot be delivered, and any rank may be waiting on account of it."""
        if isinstance(error, PeerLostError):
            ending = Ending.of(error, 0)
        elif isinstance(error, Error):
            ending = replace(Ending.of(error, 0), message=f"{title} failed: {error}")
        else:
            ending = aborted(f"{title} failed: {error}")
        self._monitor.post(partial(self._roster.stop, ending))
        self._monitor.tell(ending.notice("aborted"))

    def _mend_if_torn(self) -> None:
        """On the monitor's thread."""
        monitor, size = self._monitor, len(self._linker.cards)
        if self._is_mending or monitor.has_left or monitor.replacement or self._next not in self._roster.departures:
            return
        peer = next_in_ring(size, self._rank, self._roster.departures)
        if peer == self._rank or peer in monitor.watched:
            self._next = peer
            monitor.tell({"type": "mended", "next": peer})
        else:
            self._is_mending = True
            self._spawn(self._link_ring, peer)

    def _link_ring(self, peer: int) -> None:
        roster, title = self._roster, "mending the ring"
        linker, deadline = self._linker_for(
            title, lambda: PeerLostError(f"rank {peer} has gone", [peer]) if peer in roster.departures else None
        )
        try:
            descriptors.require(DESCRIPTORS_TO_DIAL + _DESCRIPTORS_TO_RELAY)
            with self._call(linker, peer, "ring", deadline) as link:
                self._monitor.add_watched(peer, link)
        except (OSError, Error) as error:
            if not isinstance(linker.explain(error), PeerLostError | StaleHandleError):
                time.sleep(0 if self._is_closed else NOTICE_WAIT_SECS)  # and then it is tried again
            elif not linker.obstacle([peer]):
                self._monitor.post(partial(self._monitor.give_up_on, peer, "it cannot be reached", is_death=False))
        finally:
            self._is_mending = False
            self._monitor.post(self._mend_if_torn)
