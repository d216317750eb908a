"""Whose stances a member of an election hears, and how. Any choice is safe, since a stance that is late is still true.

A member *follows* a peer by a connection to its server. In a small group it follows them all. In a large one only the
leader needs every stance, and the others need only the leader's. Those travel through the old generation's relays, and
a member follows just the peers that seem lost. If nothing happens for a while, it follows more.
"""

from collections.abc import Callable
from enum import IntEnum

from eagermesh.collectives.state.election import Stance, Voter, pack_stance
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.core.concurrency.deadline import Deadline

STALL_SECS = 3.0
# A peer that only another rank has lost gets this long to answer, before it counts as unreachable from here too.
HEARSAY_SECS = 0.5
_PROBES = 4  # of the peers that have not called shrink(), and as many again for each that proves unreachable


class Reach(IntEnum):
    RELAYED = 0
    STAR = 1  # the leader follows everyone, and everyone the leader
    EVERYONE = 2


class Canvass:
    """One member's, in one attempt. `monitor` is None if the generation failed to form here."""

    def __init__(self, voter: Voter, is_large: bool, monitor: Monitor | None, is_dead: Callable[[int], bool]) -> None:
        self.followed: set[int] = set()
        self._voter, self._is_dead = voter, is_dead
        self._monitor = monitor if is_large else None
        self._reach = Reach.EVERYONE if not is_large else Reach.RELAYED if monitor else Reach.STAR
        self._doubts: dict[int, Deadline] = {}
        self._told: object = None
        self._news: object = None
        self._stall = Deadline(STALL_SECS)
        self._probed_after: int | None = None  # how many peers were unreachable when it last chose some to probe

    @property
    def absent(self) -> list[int]:
        """The members that seem alive, and are not known to be in shrink()."""
        changing = self._monitor.changing if self._monitor else {}
        awaited = self._voter.awaited
        return [rank for rank in awaited if rank in self._voter.heard or changing.get(rank, {}).get("call") != "shrink"]

    def listen(self, wake: Callable[[], None]) -> None:
        if self._monitor:
            self._monitor.on_vote = wake

    def hear(self) -> None:
        """Tells the voter what the relays have brought. What a peer's own server says counts for more."""
        if not (monitor := self._monitor):
            return
        voter = self._voter
        for rank in monitor.roster.departures.keys() - self.followed - voter.dead:
            voter.heard.pop(rank, None)
            self.followed.add(rank)
        for rank in monitor.hearsay - voter.heard.keys() - voter.unreachable:
            if self._doubts.setdefault(rank, Deadline(HEARSAY_SECS)).expired or self._is_dead(rank):
                voter.unreachable.add(rank)
        for rank, stance in list(monitor.stances.items()):
            if rank not in self.followed and voter.heard.get(rank) is not stance:
                voter.hear(rank, stance)

    def tell(self) -> None:
        """Shows this member's stance through the relays. A decision travels as a notice of its own."""
        voter, monitor = self._voter, self._monitor
        if not monitor or voter.stance.decided:
            return
        leader, stance = voter.first, voter.stance
        # A notice for one rank may be lost with any rank on its way.
        told = (leader, _for_the_leader(stance), leader != voter.rank and len(monitor.roster.departures))
        if told != self._told:
            self._told = told
            notice = {"type": "stance", "stance": pack_stance(stance)}
            monitor.tell(notice) if leader == voter.rank else monitor.tell_one(leader, notice)

    def widen(self) -> None:
        """Adds to `followed`."""
        voter = self._voter
        if self._reach is not Reach.EVERYONE:
            self._probe(self._has_stalled())
        if self._reach is Reach.EVERYONE or (self._reach is Reach.STAR and voter.first == voter.rank):
            self.followed.update(rank for rank in range(voter.size) if rank != voter.rank)
        elif self._reach is Reach.STAR:
            self.followed.add(voter.first)

    def _has_stalled(self) -> bool:
        voter, monitor = self._voter, self._monitor
        news = (voter.stance, voter.hearings, monitor and len(monitor.changing))
        has_stalled = news == self._news and self._stall.expired
        if news != self._news or has_stalled:
            self._news, self._stall = news, Deadline(STALL_SECS)
        return has_stalled

    def _probe(self, has_stalled: bool) -> None:
        """A rank whose watchers have all been lost is watched by nobody, so nobody would report it."""
        voter, monitor = self._voter, self._monitor
        if not has_stalled and self._probed_after in (None, len(voter.unreachable)):
            return
        absent = self.absent
        if has_stalled and not (monitor and absent and self._are_relays_whole(monitor)):
            self._reach = Reach(self._reach + 1)
            return
        self._probed_after = len(voter.unreachable)
        room = _PROBES * (1 + len(voter.unreachable - voter.dead)) - len(self.followed.intersection(absent))
        candidates = sorted(set(absent) - self.followed, key=lambda rank: (rank - voter.rank) % voter.size)
        self.followed.update(candidates[: max(room, 0)])

    def _are_relays_whole(self, monitor: Monitor) -> bool:
        """Not if a peer's server says that it is in shrink(), and no notice has."""
        ready = {rank for rank, stance in self._voter.heard.items() if stance.ready}
        return ready <= monitor.changing.keys() | monitor.roster.departures.keys()


def _for_the_leader(stance: Stance) -> Stance:
    """Whom a member backs changes as it hears of the leader, which the leader need not be told."""
    return stance._replace(backs=None)
