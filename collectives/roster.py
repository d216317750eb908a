"""What a rank has heard of its peers, and what that means for its own calls. There is no I/O here."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from eagermesh.collectives.calls.signature import name_ranks
from eagermesh.core.errors import AbortedError, Error, PeerLostError, error_from_name, error_name

# A rank may die right after finishing a call, and the others can still finish it among themselves.
DEATH_GRACE_SECS = 0.5


@dataclass(frozen=True)
class Ending:
    """Why a rank will take part in no more collectives."""

    error: str
    message: str
    lost: Sequence[int] = ()
    finished: int | None = None  # collectives that it completed; unknown if it vanished
    heard: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, error: Error, finished: int | None) -> "Ending":
        return cls(error_name(error), str(error), error.ranks if isinstance(error, PeerLostError) else (), finished)

    @classmethod
    def from_notice(cls, notice: Mapping[str, Any]) -> "Ending":
        finished = int(notice["finished"])
        return cls(str(notice["error"]), str(notice["message"]), [int(rank) for rank in notice["lost"]], finished)

    @property
    def is_settled_death(self) -> bool:
        return self.finished is None and time.monotonic() - self.heard > DEATH_GRACE_SECS

    def notice(self) -> dict[str, Any]:
        return {"error": self.error, "message": self.message[:4000], "lost": self.lost, "finished": self.finished}


class Roster:
    """One thread adds to it, and any may read."""

    def __init__(self, rank: int, tasks: Sequence[str]) -> None:
        self.rank, self.tasks = rank, tuple(tasks)
        self.endings: dict[int, Ending] = {}  # each rank's first, this rank's included
        self.departures: dict[int, Ending] = {}  # ranks that left or vanished
        self.flushing: set[int] = set()  # ranks that left, and whose last messages are still on their way
        self.stopped: Ending | None = None  # an abort or our own close, which ends sends and receives too
        self.waiting: dict[int, int] = {}  # the call that a rank last said it was waiting in
        self._reported_deaths: set[int] = set()

    def name(self, ranks: Collection[int]) -> str:
        tasks = [self.tasks[rank] for rank in sorted(set(ranks))]
        return f"{name_ranks(ranks)} ({', '.join(tasks)})" if len(tasks) <= 3 else name_ranks(ranks)

    def vanished(self, rank: int, reason: str) -> None:
        if rank not in self.departures or rank in self.flushing:
            self.departed(rank, Ending(PeerLostError.__name__, f"{self.name([rank])} was lost: {reason}", [rank]))
            self.flushing.discard(rank)

    def departed(self, rank: int, ending: Ending) -> None:
        self.endings.setdefault(rank, ending)
        self.departures[rank] = ending

    def stop(self, ending: Ending) -> None:
        self.stopped = self.stopped or ending

    def refusal(self, title: str) -> Error | None:
        """Why a collective that has not begun cannot succeed."""
        if self.stopped:
            return self._error(title, [self.stopped])
        if own := self.endings.get(self.rank):
            return self._error(title, [own], "this group's collectives ended earlier, when ")
        return self._error(title, list(self.endings.values()))

    def obstacle(self, title: str, number: int, awaited: Collection[int]) -> Error | None:
        """Why a collective that is under way cannot succeed."""

        def blocks(rank: int, ending: Ending) -> bool:
            if ending.finished is None:
                return rank in awaited or ending.is_settled_death
            return ending.finished < number

        if self.stopped:
            return self._error(title, [self.stopped])
        return self._error(title, [ending for rank, ending in list(self.endings.items()) if blocks(rank, ending)])

    def absence(self, title: str, ranks: Collection[int]) -> Error | None:
        """Why no message can pass between this rank and those."""
        if self.stopped:
            return self._error(title, [self.stopped])
        return self._error(title, [self.departures[rank] for rank in ranks if rank in self.departures])

    def unreported_death(self, title: str) -> Error | None:
        """A rank that a message waits for may itself be waiting for a dead one, so each death ends one wait."""
        unreported = [self.departures[rank] for rank in set(self.departures) - self._reported_deaths]
        return self._error(title, [ending for ending in unreported if ending.is_settled_death])

    def _error(self, title: str, endings: Sequence[Ending], preface: str = "") -> Error | None:
        if not endings:
            return None
        first = min(endings, key=lambda ending: ending.heard)
        message = f"{title} failed on rank {self.rank}: {preface}{first.message}"
        if first.error != PeerLostError.__name__:
            return error_from_name(first.error, message)
        # Those that left on hearing of a death are not its cause.
        lost = {*first.lost, *(rank for ending in endings if ending.finished is None for rank in ending.lost)}
        self._reported_deaths |= lost
        others = lost - set(first.lost)
        return PeerLostError(message + (f"; also lost: {self.name(others)}" if others else ""), lost)


def aborted(message: str) -> Ending:
    return Ending.of(AbortedError(message), 0)
