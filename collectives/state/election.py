"""How the survivors of a group agree on who they are: single-decree Paxos. There is no I/O here.

Each member shows the others one *stance*, and only its latest matters, so nothing need be resent. A *leader* picks a
*team* of members that all reach each other, and its *proposal* is decided once that whole team has accepted it.
"""

from functools import lru_cache
from typing import Any, NamedTuple


class Proposal(NamedTuple):
    ballot: tuple[int, ...]  # (round, the leader's rank)
    ranks: tuple[int, ...]  # the next generation
    voters: tuple[int, ...]
    absent: tuple[int, ...]  # neither voters nor proven dead


class Stance(NamedTuple):
    ready: bool = False  # it is in shrink()
    able: bool = False  # its team is large enough, or may yet be
    backs: int | None = None  # the lowest able rank that it hears, itself included
    unreachable: tuple[int, ...] = ()
    dead: tuple[int, ...] = ()
    promised: tuple[int, ...] = ()
    accepted: Proposal | None = None
    decided: Proposal | None = None


_UNHEARD = Stance()


def pack_stance(stance: Stance) -> list[Any]:
    """For a notice, which leaves a decision out. A set of ranks takes a bit for each."""
    accepted = stance.accepted and [stance.accepted.ballot, *map(_pack_ranks, stance.accepted[1:])]
    return [*stance[:3], _pack_ranks(stance.unreachable), _pack_ranks(stance.dead), stance.promised, accepted]


def unpack_stance(packed: list[Any]) -> Stance:
    ready, able, backs, unreachable, dead, promised, accepted = packed
    return Stance(
        bool(ready),
        bool(able),
        None if backs is None else int(backs),
        _unpack_ranks(unreachable),
        _unpack_ranks(dead),
        tuple(map(int, promised)),
        Proposal(tuple(map(int, accepted[0])), *map(_unpack_ranks, accepted[1:])) if accepted else None,
    )


def _pack_ranks(ranks: tuple[int, ...]) -> str:
    return f"{sum(1 << rank for rank in ranks):x}"


@lru_cache(16)  # a leader hears the same sets from every member
def _unpack_ranks(packed: str) -> tuple[int, ...]:
    return tuple(rank for rank, bit in enumerate(reversed(f"{int(packed, 16):b}")) if bit == "1")


class Voter:
    """One member's part. Tell it what is observed, call `step`, and show `stance` to the others."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.stance = Stance()
        self.dead: set[int] = set()  # by proof alone
        self.unreachable: set[int] = set()
        self.heard: dict[int, Stance] = {}
        self.hearings = 0
        self.force = False
        # Members that vote and then die are discounted by those who never heard of the vote, who may thus decide
        # otherwise. They then outnumber the living voters, so those must never again be fewer than the absent were.
        self.least_team = 0

    def enter(self, force: bool) -> None:
        self.force, self.heard, self.unreachable = force, {}, set()
        self.stance = self.stance._replace(ready=True)

    def withdraw(self) -> None:
        """Its promises stand."""
        self.stance = self.stance._replace(ready=False, able=False, backs=None)

    def hear(self, rank: int, stance: Stance) -> None:
        self.heard[rank] = stance
        self.hearings += 1
        self.unreachable.discard(rank)
        self.dead.update(stance.dead)
        if stance.decided:
            self.learn(stance.decided)

    def learn(self, decided: Proposal) -> None:
        self.stance = self.stance._replace(decided=self.stance.decided or decided)

    @property
    def awaited(self) -> list[int]:
        """The members that seem alive, and are not yet known to be in shrink()."""
        return [rank for rank in self._peers() if not self.heard.get(rank, _UNHEARD).ready]

    @property
    def first(self) -> int:
        """The lowest member that seems alive, which will lead unless it is cut off from too many."""
        return next(
            (rank for rank in range(self.rank) if rank not in self.dead and rank not in self.unreachable), self.rank
        )

    @property
    def majority(self) -> int:
        return (self.size - len(self.dead)) // 2 + 1

    def team(self) -> list[int]:
        peers = self._peers()
        cut = {rank: stance.unreachable for rank, stance in self.heard.items() if stance.unreachable}
        if not cut:
            return sorted([self.rank, *peers])
        team, barred = {self.rank}, set[int]()
        for rank in sorted(peers, key=lambda rank: len(cut.get(rank, ()))):
            if rank not in barred and team.isdisjoint(cut.get(rank, ())):
                team.add(rank)
                barred.update(cut.get(rank, ()))
        return sorted(team)

    def step(self) -> None:
        if self.stance.decided or not self.stance.ready:
            return
        contacts = {rank: self.heard[rank] for rank in self._peers() if rank in self.heard}
        team = self.team()
        able = self.force or len(team) >= max(self.majority, self.least_team)
        candidates = [rank for rank, stance in contacts.items() if stance.able] + [self.rank] * able
        self.stance = self.stance._replace(
            able=able,
            backs=min(candidates, default=None),
            unreachable=tuple(sorted(self.unreachable - self.dead)),
            dead=tuple(sorted(self.dead)),
            promised=max(stance.promised for stance in (self.stance, *contacts.values())),
        )
        for stance in contacts.values():
            if (proposal := stance.accepted) and proposal.ballot == self.stance.promised:
                self.stance = self.stance._replace(accepted=proposal)
        # Two majorities share a member, through which their leaders hear of each other.
        backed = [stance.backs for stance in (self.stance, *contacts.values()) if stance.backs is not None]
        if able and min(backed) == self.rank and not self.awaited:
            self._lead(team)
        if (proposal := self.stance.accepted) and all(self._of(rank).accepted == proposal for rank in proposal.voters):
            self.learn(proposal)

    def _lead(self, team: list[int]) -> None:
        ballot, accepted = self.stance.promised, self.stance.accepted
        proposed = accepted if accepted and accepted.ballot == ballot else None
        if not ballot or ballot[1] != self.rank or (proposed and not set(proposed.voters) <= set(team)):
            ballot, proposed = (ballot[0] + 1 if ballot else 0, self.rank), None
            self.stance = self.stance._replace(promised=ballot)
        if not proposed and all(self._of(rank).promised == ballot for rank in team):
            earlier = [stance.accepted for stance in map(self._of, team) if stance.accepted]
            absent = tuple(sorted(set(range(self.size)).difference(team, self.dead)))
            ranks = max(earlier).ranks if earlier else tuple(team)
            self.stance = self.stance._replace(accepted=Proposal(ballot, ranks, tuple(team), absent))

    def _of(self, rank: int) -> Stance:
        return self.stance if rank == self.rank else self.heard.get(rank, _UNHEARD)

    def _peers(self) -> list[int]:
        gone = {self.rank, *self.dead, *self.unreachable}
        return [rank for rank in range(self.size) if rank not in gone]
