"""A group's notices: one socket to each peer, and one thread that listens to them all.

A rank says here that it waits, that it gave up, or that it leaves. A socket that closes without a word is a death.

In a large group a relay holds the sockets to the few peers that the rank watches, and passes notices on to the rest.
The only sockets here are then those to its contacts: see late_links.py.
"""

import contextlib
import json
import os
import queue
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from eagermesh.collectives.state.election import Proposal, Stance, unpack_stance
from eagermesh.collectives.state.linker import unformed_notice
from eagermesh.collectives.state.named_order import NamedOrder
from eagermesh.collectives.state.relay.flood import Frame
from eagermesh.collectives.state.relay.relayed import Relayed
from eagermesh.collectives.state.roster import Ending, Roster
from eagermesh.collectives.state.watches import Watches
from eagermesh.core.concurrency.alarm import Alarm
from eagermesh.core.concurrency.condition import Condition
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.core.errors import AbortedError, Error, PeerLostError, ResourceExhaustedError
from eagermesh.core.system import descriptors
from eagermesh.core.system.process_handles import open_process
from eagermesh.links.link import Card, Link, Liveness
from eagermesh.links.wire import encode_note, read_note
from eagermesh.native import pool
from eagermesh.native.codes import Framing

_NOTICE_SECS = 5.0
_TRIM_SECS = 1.0
# In a large group a peer's farewell may come by a longer way than the news that its server has stopped.
_FAREWELL_GRACE_SECS = 0.25
_MOST_AWAITED_WATCHES = 4  # that one wait adds
_ENDINGS = ("ended", "aborted", "left")  # contacts are told these directly too, so that they get them in order
_CLOSED = "its connection closed without notice, so its process most likely died"
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


class Monitor:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.profiles: dict[int, dict[str, Any]] = {}  # what each rank said of its links
        self.named_order = NamedOrder(roster.rank, len(roster.tasks))
        self.listening: set[int] = set()  # the ranks with a socket here, that have not hung up
        self.unformed: set[int] = set()  # the ranks on which the group failed to form
        self.hearsay: set[int] = set()  # the ranks that are lost only on another's word
        self.changing: dict[int, dict[str, Any]] = {}  # each rank's latest word of its shrink() or rejoin()
        self.stances: dict[int, Stance] = {}  # in the election of the next generation, as the relay has brought them
        self.replacement: Proposal | None = None  # the next generation, once it has been announced
        self.has_left = False
        self.changed = Condition()
        self.on_change: Callable[[], None] = lambda: None
        self.on_departure: Callable[[], None] = lambda: None
        self.on_vote: Callable[[], None] = lambda: None  # for any news that an election should act on
        self.on_unformable: Callable[[str, Ending], None] = lambda key, ending: None  # about another group
        # On a worker: the calls for which a peer's input is blocked, by number, until the executor takes them.
        self.blocked_calls: deque[int] = deque()
        self.on_blocked: Callable[[], None] = lambda: None
        self._shortage: str | None = None  # a peer's word that it has run out of descriptors
        self._sockets: dict[int, Link] = {}
        self._relayed: Relayed | None = None
        self._watches: Watches | None = None
        self._own_endings: list[bytes] = []
        self._farewells: set[int] = set()
        self._poller = select.poll()
        self._ranks: dict[int, int] = {}  # for each socket's descriptor
        self._processes: dict[int, int] = {}  # a rank for each pidfd
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._suspects: deque[tuple[Deadline, int, str]] = deque()
        self._has_vote = False
        self._alarm: Alarm | None = None
        self._thread = threading.Thread(target=self._listen, name="eagermesh-monitor", daemon=True)
        self._send_lock = threading.RLock()
        self._closed = False

    @property
    def has_neighbours(self) -> bool:
        return any(link.is_local for link in self._sockets.values())

    @property
    def watched(self) -> set[int]:
        """The relay's peers."""
        return set(self._relayed.peers if self._relayed else ())

    @property
    def unread(self) -> set[int]:
        """The ranks whose last words may be on their way."""
        return self.listening | self.watched

    def watch(self, liveness: Liveness, cards: Sequence[Card], ranks: Iterable[int]) -> None:
        self._watches = Watches(liveness, cards, self.report_silence)
        self._watches.add(ranks)

    def watch_awaited(self, ranks: Iterable[int]) -> None:
        """For a long wait. A rank may be cut off from this one alone, which its own watchers cannot tell."""
        if self._relayed and self._watches:
            chosen = sorted(set(ranks) - {self.roster.rank})[:_MOST_AWAITED_WATCHES]
            if not all(rank in self._watches for rank in chosen):
                self.post(partial(self._watch_more, chosen))

    def start(self, sockets: Mapping[int, Link], relays: bool = False) -> None:
        """The sockets are closed in the end, whatever this raises."""
        self._sockets, self.listening = dict(sockets), set(sockets)
        for rank, sock in sockets.items():
            sock.settimeout(_NOTICE_SECS)
            self._watch_process(rank, sock.peer_pid())
        self._alarm = Alarm()
        self._poller.register(self._alarm, select.POLLIN)
        if relays:
            self._relayed = Relayed(self.roster.rank, len(self.roster.tasks))
            self._poller.register(self._relayed, select.POLLIN)
            for rank, sock in sockets.items():
                self._relayed.attach(rank, sock)
                self.listening.remove(rank)
                del self._sockets[rank]
        for rank in self._sockets:
            self._listen_to(rank)
        self._thread.start()

    def add_watched(self, rank: int, link: Link) -> None:
        """Gives the relay a further link, and closes it here."""
        assert self._relayed
        self._relayed.attach(rank, link)
        self.post(partial(self._watch_more, [rank]))

    def add_contact(self, rank: int, link: Link) -> None:
        link.settimeout(_NOTICE_SECS)
        with self._send_lock:
            if self._closed:
                raise AbortedError("the group is closed")
            self._sockets[rank] = link
            self.listening.add(rank)
            self._send(b"".join(self._own_endings), [rank])
        self.post(partial(self._listen_to, rank))

    def post(self, job: Callable[[], None]) -> None:
        """Runs it on the monitor's thread, unless that has ended."""
        self._jobs.put(job)
        if self._alarm:
            self._alarm.ring()

    def tell(self, notice: dict[str, Any], ranks: Iterable[int] | None = None) -> None:
        """Tells everyone. `ranks` limits whose sockets here are used."""
        with self._send_lock:
            self.has_left |= notice["type"] == "left"
            if self._relayed:
                self._relayed.tell_all(notice)
                if notice["type"] not in _ENDINGS:
                    return
                self._own_endings.append(encode_note(notice))
            self._send(encode_note(notice), list(self.listening) if ranks is None else ranks)

    def tell_one(self, rank: int, notice: dict[str, Any]) -> None:
        assert self._relayed
        self._relayed.tell_one(rank, notice)

    def tell_even_the_lost(self, notice: dict[str, Any]) -> None:
        """A frozen rank reads it when it wakes, even if no survivor is left to tell it. A relay always does this."""
        self.tell(notice, list(self._sockets))

    def announce_replacement(self, decided: Proposal) -> None:
        has_spread = self._relayed and self.replacement
        self.replacement = decided
        if not has_spread:
            self.tell_even_the_lost({"type": "replaced", "by": decided})

    def await_release(self, seconds: float) -> None:
        """Follows this rank's farewell. Until peers have read that, the end of its server looks like a death."""

        def is_needed_as_relay() -> bool:
            is_last = len(self.roster.departures) == len(self.roster.tasks) - 1
            return bool(self._relayed and self._relayed.peers and not (self._relayed.is_released or is_last))

        with self.changed:
            self.changed.wait_for(lambda: not self.listening and not is_needed_as_relay(), seconds)

    def give_up_forming(self, error: Error) -> None:
        """After a loss, waits for the living to find the same cause, which this rank's going would confuse."""
        self.tell(unformed_notice(error))
        if isinstance(error, PeerLostError):
            with self.changed:
                self.changed.wait_for(lambda: self.unread <= set(self.roster.endings), NOTICE_WAIT_SECS)

    def check_descriptors(self, title: str) -> None:
        """For a call that needs new connections. If one rank cannot open any, the call fails on them all."""
        shortage, self._shortage = self._shortage, None
        if not shortage and not descriptors.can_open(1):
            shortage = str(descriptors.exhausted(self.roster.name([self.roster.rank])))
            self.tell({"type": "shortage", "message": shortage})
        if shortage:
            raise ResourceExhaustedError(f"{title} failed on rank {self.roster.rank}: {shortage}")

    def hang_up(self, rank: int) -> None:
        """Lets a rank that is leaving go."""
        with contextlib.suppress(OSError, KeyError):
            self._sockets[rank].shutdown(socket.SHUT_WR)

    def report_silence(self, rank: int, reason: str) -> None:
        if not self._alarm:
            self._lose(rank, reason)
        elif self._relayed:
            self.post(partial(self._suspects.append, (Deadline(_FAREWELL_GRACE_SECS), rank, reason)))
        else:
            self.post(partial(self.give_up_on, rank, reason))

    def give_up_on(self, rank: int, reason: str, is_death: bool = True) -> None:
        """On the monitor's thread."""
        self._read_relayed()
        self._read_last_words(rank)
        self._lose(rank, reason, is_death)

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
        if self._alarm:
            self._alarm.ring()
            if self._thread.ident:
                self._thread.join()
            self._alarm.close()
        if self._watches:
            self._watches.close()
        if self._relayed:
            self._relayed.close()
        for sock in self._sockets.values():
            sock.close()
        while self._processes:
            os.close(self._processes.popitem()[0])

    def _send(self, data: bytes, ranks: Iterable[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(OSError):  # the listener hears of that
                self._sockets[rank].sendall(data)

    def _watch_process(self, rank: int, pid: int | None) -> None:
        """A process handle tells of a death even if a child that our fork hook never saw holds the socket open."""
        if pid and pid != os.getpid():
            with contextlib.suppress(OSError):
                self._processes[handle := open_process(pid)] = rank
                self._poller.register(handle, select.POLLIN)

    def _watch_more(self, ranks: Iterable[int]) -> None:
        assert self._watches
        with contextlib.suppress(AbortedError):  # this task's server has stopped
            self._watches.add(rank for rank in ranks if rank not in self.roster.departures)

    def _listen_to(self, rank: int) -> None:
        self._ranks[self._sockets[rank].fileno()] = rank
        self._poller.register(self._sockets[rank], select.POLLIN)
        if rank in self._farewells and rank not in self.roster.flushing:
            self.hang_up(rank)

    def _listen(self) -> None:
        while not self._closed:
            events = self._poller.poll((TICK_SECS if self._suspects else _TRIM_SECS) * 1000)
            pool.trim()  # on this thread, because it runs even while the program makes no calls
            if not events and not self._suspects and self._jobs.empty():
                continue
            departed = len(self.roster.departures)
            for descriptor, _ in events:
                self._attend(descriptor)
            while not self._jobs.empty():
                self._jobs.get()()
            while self._suspects and self._suspects[0][0].expired:
                self.give_up_on(*self._suspects.popleft()[1:])
            self.on_change()
            with self.changed:
                self.changed.notify_all()
            if has_departure := len(self.roster.departures) > departed:
                self.on_departure()
            if has_departure or self._has_vote:
                self._has_vote = False
                self.on_vote()

    def _attend(self, descriptor: int) -> None:
        assert self._alarm
        if descriptor in self._ranks:
            self._read(self._ranks[descriptor])
            if self._ranks[descriptor] not in self.listening:
                self._poller.unregister(descriptor)
        elif descriptor in self._processes:
            self._poller.unregister(descriptor)
            self.give_up_on(self._processes[descriptor], "its process ended")
        elif descriptor == self._alarm.fileno():
            self._alarm.reset()
        else:
            self._read_relayed()

    def _read_last_words(self, rank: int) -> None:
        if rank in self.listening:
            last_words = select.poll()
            last_words.register(self._sockets[rank], select.POLLIN)
            while rank in self.listening and last_words.poll(0):
                self._read(rank)

    def _lose(self, rank: int, reason: str, is_death: bool = True) -> None:
        """At first hand."""
        if self._relayed and rank not in self.roster.departures:
            self._relayed.tell_of_loss(rank, reason, is_death)
        self._forget(rank, reason, is_death)
        self.hearsay.discard(rank)

    def _forget(self, rank: int, reason: str, is_death: bool = True) -> None:
        self.roster.vanished(rank, reason, is_death)
        self.listening.discard(rank)
        if self._relayed:
            self._relayed.peers.discard(rank)

    def _read(self, rank: int) -> None:
        if rank not in self.listening:
            return
        try:
            self._note(rank, read_note(self._sockets[rank]))
        except OSError:
            self._read_relayed()  # for whatever made it go, if this is a contact
            self._lose(rank, _CLOSED)
        except _MALFORMED:
            self._lose(rank, "it sent a malformed notice")

    def _read_relayed(self) -> None:
        for frame in self._relayed.take() if self._relayed else ():
            try:
                if frame.framing == Framing.LOSS:
                    self._note_loss(frame)
                else:
                    self._note(frame.origin, json.loads(frame.body))
            except _MALFORMED:
                self._lose(frame.origin, "it sent a malformed notice")

    def _note_loss(self, frame: Frame) -> None:
        roster, rank = self.roster, frame.subject
        if frame.origin == roster.rank:  # the relay has told the others
            assert self._relayed
            if rank not in self._farewells:  # or else a contact may still be reading its last messages
                self._forget(rank, _CLOSED)
            self._relayed.peers.discard(rank)
            self.hearsay.discard(rank)
        elif rank != roster.rank and rank not in roster.departures:
            report = json.loads(frame.body) if frame.body else {"reason": _CLOSED, "death": True}
            self.hearsay.add(rank)
            self._forget(rank, f"{report['reason']} (as rank {frame.origin} found)", bool(report["death"]))

    def _note(self, rank: int, notice: dict[str, Any]) -> None:
        roster = self.roster
        match notice["type"]:
            case "profile":
                self.profiles[rank] = notice
            case "waiting":
                roster.waiting[rank] = int(notice["number"])
            case "posted":
                self.named_order.post(rank, str(notice["name"]))
            case "next":
                self.named_order.order.append(str(notice["name"]))
            case "ended":
                if notice.get("unformed"):
                    self.unformed.add(rank)
                roster.endings.setdefault(rank, Ending.from_notice(notice))
            case "aborted":
                roster.stop(Ending.from_notice(notice))
            case "changing":
                self.changing[rank] = notice
            case "blocked":
                self.blocked_calls.append(int(notice["number"]))
                self.on_blocked()
            case "shortage":
                self._shortage = str(notice["message"])
            case "unformable":
                self.on_unformable(str(notice["key"]), Ending.from_notice(notice))
            case "replaced":
                self.replacement = Proposal(*(tuple(map(int, numbers)) for numbers in notice["by"]))
                self._has_vote = True
            case "stance":
                self.stances[rank] = unpack_stance(notice["stance"])
                self._has_vote = True
            case "mended" if self._relayed:
                self._relayed.note_mended(rank, int(notice["next"]))
            case "left" if rank not in self._farewells:  # a contact's comes twice
                self._farewells.add(rank)
                if roster.rank in notice["flushing"]:
                    roster.flushing.add(rank)
                else:
                    self.hang_up(rank)
                roster.departed(rank, Ending.from_notice(notice))
