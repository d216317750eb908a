"""Opens one rank's sockets and lanes to the other members of its group. The higher rank of a pair dials."""

import contextlib
import logging
import select
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from eagermesh.collectives.state.roster import Ending, Roster
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import ConfigError, DeadlineError, Error, PeerLostError, ResourceExhaustedError
from eagermesh.core.system import descriptors
from eagermesh.core.telemetry import metrics
from eagermesh.links import handshake, switchboard
from eagermesh.links.arena import Arena
from eagermesh.links.connector import Connector
from eagermesh.links.lanes import Lane, socket_lane
from eagermesh.links.link import Card, Link
from eagermesh.links.transports.shm import Shared, objection_of, share
from eagermesh.links.wire import encode_note, read_note

log = logging.getLogger("eagermesh")

TITLE = "connecting the group"
# A tunnel through gRPC takes the most: a pair of sockets, and a connection.
DESCRIPTORS_TO_DIAL = 3
_TELLING_SECS = 3.0


def unformed_notice(error: Error) -> dict[str, Any]:
    """Says that the group has failed to form on this rank."""
    return {**Ending.of(error, 0).notice("ended"), "unformed": True}


@dataclass
class Lanes:
    """One lane to each peer, or in a large group to each that has been needed."""

    by_rank: dict[int, Lane] = field(default_factory=dict)
    transports: dict[int, str] = field(default_factory=dict)
    shared: dict[int, Shared] = field(default_factory=dict)
    fallbacks: dict[int, str] = field(default_factory=dict)  # why a peer on this host has no shared memory
    _kept: list[Lane] = field(default_factory=list)
    _is_closed: bool = False

    def keep(self, late: "Lanes") -> None:
        """They close with the others, at once if those have. Whoever will use them adds them to `by_rank`."""
        self._kept += late.by_rank.values()
        self.transports.update(late.transports)
        if self._is_closed:
            late.close()

    def close(self) -> None:
        self._is_closed = True
        for lane in [*self.by_rank.values(), *self._kept]:
            lane.close()


@dataclass
class Linker:
    key: str
    cards: Sequence[Card]
    roster: Roster
    connector: Connector
    switchboard: switchboard.Switchboard
    reserve: descriptors.Reserve
    on_shortage: Callable[[Error], None]  # when this rank itself runs out of descriptors
    peers: Collection[int]  # those that it watches, and to which its notices go
    obstacle: Callable[[Collection[int]], Error | None]  # why it is no use to wait for these ranks
    title: str = TITLE
    # Once the group has formed. It starts to watch peers, which are then dialled for as long as they live.
    watch: Callable[[Collection[int]], None] | None = None

    def check(self, awaited: Collection[int], deadline: Deadline, error: Error | None) -> None:
        """Called while waiting for peers."""
        if error:
            raise error
        descriptors.require(1)  # or this rank could not accept the connection that it waits for
        rank, whom = self.roster.rank, self.roster.name(awaited)
        late = f"{self.title} timed out on rank {rank} after {deadline.seconds:g} s: no word from {whom}"
        Wait(self.title, whom, deadline, rank=rank, error=partial(DeadlineError, late)).check()

    def explain(self, error: Exception) -> Exception:
        """Without descriptors even gRPC fails to connect, and then a healthy peer seems to be lost."""
        seems_lost = isinstance(error, PeerLostError | DeadlineError)
        if not (descriptors.ran_out(error) or (seems_lost and not descriptors.can_open(DESCRIPTORS_TO_DIAL))):
            return error
        shortage = descriptors.exhausted(self.roster.name([self.roster.rank]))
        self.on_shortage(shortage)
        return shortage

    def dial(self, peer: int, label: str, deadline: Deadline, local: bool = True) -> Link:
        connector = self.connector if local else self.connector.over_the_network()
        with self.blaming(peer):
            while True:
                attempt = Deadline(handshake.HANDSHAKE_SECS)
                try:
                    return connector.connect(self.cards[peer], switchboard.SERVICE, deadline, label=label)
                except PeerLostError:
                    # A handshake also times out if either program keeps the GIL for that long.
                    if not (self.watch and attempt.expired) or self.obstacle([peer]):
                        raise
                    self.watch([peer])

    def accept(self, peer: int, label: str, deadline: Deadline) -> Link:
        while not (taken := self.switchboard.take(label, TICK_SECS)):
            self.check([peer], deadline, self.obstacle([peer]))
        return taken

    def sockets(self, purpose: str, deadline: Deadline, peers: Collection[int], local: bool = True) -> dict[int, Link]:
        rank = self.roster.rank
        labels = {peer: f"{self.key}/{purpose}/{max(rank, peer)}/{min(rank, peer)}" for peer in peers}
        opened: dict[int, Link] = {}
        with contextlib.ExitStack() as failing:
            try:
                for peer in sorted(peers):
                    if peer < rank:
                        self.connector.scout((self.cards[each] for each in peers if peer <= each < rank), deadline)
                        opened[peer] = failing.enter_context(self.dial(peer, labels[peer], deadline, local))
                    while peer not in opened:
                        if taken := self.switchboard.take(labels[peer], TICK_SECS):
                            opened[peer] = failing.enter_context(taken)
                        elif late := [one for one in labels.keys() - opened if not self.switchboard.has(labels[one])]:
                            self.check(late, deadline, self.obstacle(late))
            except (OSError, Error) as error:
                if isinstance(cause := self.explain(error), ResourceExhaustedError):
                    if purpose == "notices":
                        self._spread_shortage(cause, labels, opened)
                    raise cause from None
                if purpose == "notices" and isinstance(error, PeerLostError):
                    loss = self._corrected_by_parting_notes(error)
                    self._spread(loss, labels, opened)
                    raise loss from error.__cause__
                if purpose == "notices" and isinstance(error, Error):
                    self._withdraw(error, opened)
                raise
            failing.pop_all()
        return opened

    def lanes(self, purpose: str, deadline: Deadline, peers: Collection[int], arena: Arena | None = None) -> Lanes:
        lanes = Lanes()
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as failing:
            failing.callback(lanes.close)
            opened = self.sockets(purpose, deadline, peers)
            sockets = {peer: cleanup.enter_context(sock) for peer, sock in opened.items()}
            neighbours = [peer for peer, sock in sockets.items() if sock.is_local]
            # There is no telling how many more lanes will follow one that opens late.
            sharers = len(self.cards) - 1 if self.watch else len(neighbours)
            for peer in neighbours:  # everyone goes in rank order, so no two wait for each other
                self._share(lanes, peer, sockets.pop(peer), sharers, arena, deadline)
            if self.connector.transport == "shm" and len(lanes.shared) < len(peers):
                reasons = {peer: lanes.fallbacks.get(peer, "it did not connect from this host") for peer in peers}
                peer = min(reasons.keys() - lanes.shared)
                raise ConfigError(f"EAGERMESH_TRANSPORT is shm, but rank {peer} shares no memory: {reasons[peer]}")
            for peer, sock in self.sockets(f"{purpose}/fallback", deadline, lanes.fallbacks, local=False).items():
                sockets[peer] = cleanup.enter_context(sock)
            for peer, sock in sockets.items():
                lanes.by_rank[peer] = socket_lane(sock)
                lanes.transports[peer] = sock.transport
            for peer, lane in lanes.by_rank.items():
                lane.count_into(metrics.lanes.lend(lane, lanes.transports[peer], purpose))
            failing.pop_all()
        return lanes

    def _spread(self, error: PeerLostError, labels: dict[int, str], opened: dict[int, Link]) -> None:
        """Tells the living of a loss and waits for their word, so that none takes this rank's going for another."""
        deadline, note = Deadline(NOTICE_WAIT_SECS), encode_note(Ending.of(error, 0).notice("ended"))
        unanswered = labels.keys() - error.ranks - self.roster.departures.keys()
        with contextlib.ExitStack() as cleanup:
            told = {}
            for peer in sorted(unanswered):
                with contextlib.suppress(OSError, Error):
                    sock = opened.get(peer) or cleanup.enter_context(self._link_late(peer, labels[peer], deadline))
                    sock.sendall(note)
                    told[peer] = sock
            for peer, sock in told.items():
                poller = select.poll()
                poller.register(sock, select.POLLIN)
                if poller.poll(deadline.remaining() * 1000):
                    unanswered.remove(peer)
        self.leave_parting_notes(unanswered, error)

    def leave_parting_notes(self, peers: Collection[int], error: PeerLostError) -> None:
        """A peer that is still dialling a frozen rank reads nothing, so the note waits in its switchboard."""
        deadline, note = Deadline(NOTICE_WAIT_SECS), encode_note(Ending.of(error, 0).notice("ended"))
        for peer in sorted(peers):
            label = f"{self.key}/parting/{self.roster.rank}/{peer}"
            with (
                contextlib.suppress(OSError, Error),
                self.connector.connect(self.cards[peer], switchboard.SERVICE, deadline, label=label) as sock,
            ):
                sock.sendall(note)

    def _corrected_by_parting_notes(self, error: PeerLostError) -> PeerLostError:
        """A peer that seems to have vanished may only have found the real loss sooner, and left."""
        is_corrected = False
        for peer in self.peers:
            if sock := self.switchboard.take(f"{self.key}/parting/{peer}/{self.roster.rank}", 0):
                with sock, contextlib.suppress(OSError, KeyError, TypeError, ValueError):
                    sock.settimeout(NOTICE_WAIT_SECS)
                    self.roster.endings[peer] = self.roster.departures[peer] = Ending.from_notice(read_note(sock))
                    is_corrected = True
        corrected = self.roster.refusal(TITLE) if is_corrected else None
        return corrected if isinstance(corrected, PeerLostError) else error

    def _withdraw(self, error: Error, opened: dict[int, Link]) -> None:
        """Says why this rank hangs up, which its peers would otherwise take for its death."""
        note = encode_note(unformed_notice(error))
        for sock in opened.values():
            with contextlib.suppress(OSError):
                sock.sendall(note)
        self.switchboard.refuse(f"{self.key}/notices/", note)

    def _spread_shortage(self, error: Error, labels: dict[int, str], opened: dict[int, Link]) -> None:
        """Tells every peer that a rank has run out of descriptors, and holds only one connection at a time for it."""
        deadline, note = Deadline(_TELLING_SECS), encode_note(unformed_notice(error))
        for sock in opened.values():
            with sock, contextlib.suppress(OSError):
                sock.sendall(note)
        untold = labels.keys() - opened
        with self.reserve.released():
            while untold and not deadline.expired:
                for peer in sorted(untold):
                    try:
                        if late := self._link_if_ready(peer, labels[peer], deadline):
                            with late:
                                late.sendall(note)
                            untold.remove(peer)
                    except ResourceExhaustedError:  # the peer is about to close its connections too
                        pass
                    except (OSError, Error):
                        untold.discard(peer)
                time.sleep(TICK_SECS if untold else 0)
        self.switchboard.refuse(f"{self.key}/notices/", note)

    def _link_if_ready(self, peer: int, label: str, deadline: Deadline) -> Link | None:
        if peer < self.roster.rank or self.switchboard.has(label):
            return self._link_late(peer, label, deadline)
        return None

    def _link_late(self, peer: int, label: str, deadline: Deadline) -> Link:
        if peer < self.roster.rank:
            return self.connector.connect(self.cards[peer], switchboard.SERVICE, deadline, label=label)
        if taken := self.switchboard.take(label, deadline.remaining()):
            return taken
        raise TimeoutError

    def _share(
        self, lanes: Lanes, peer: int, sock: Link, neighbours: int, arena: Arena | None, deadline: Deadline
    ) -> None:
        rank = self.roster.rank
        objection = objection_of(f"rank {rank}", self.connector.transport)
        await_peer: Callable[[], None] = partial(self.await_bytes, peer, sock, deadline)
        with self.blaming(peer):
            outcome = share(sock, rank < peer, neighbours, arena, objection, await_peer)
        if isinstance(outcome, str):
            lanes.fallbacks[peer] = outcome
        else:
            lanes.shared[peer], lanes.by_rank[peer], lanes.transports[peer] = outcome, outcome.lane, "shm"

    def await_bytes(self, peer: int, sock: Link, deadline: Deadline) -> None:
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        while not poller.poll(TICK_SECS * 1000):
            self.check([peer], deadline, self.obstacle([peer]))

    @contextlib.contextmanager
    def blaming(self, peer: int) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, TimeoutError) as error:
            if isinstance(error, DeadlineError) or (isinstance(error, PeerLostError) and error.ranks):
                raise
            patience = Deadline(NOTICE_WAIT_SECS)  # the peer may have given up on account of another
            while not (self.obstacle([peer]) or patience.expired):
                time.sleep(TICK_SECS)
            lost = PeerLostError(f"{self.title} failed: {self.roster.name([peer])} was lost: {error}", [peer])
            raise self.obstacle([peer]) or lost from error
