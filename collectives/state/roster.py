"""What a rank has heard of its peers, and what that means for its own calls. There is no I/O here."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eagermesh.collectives.calls.signature import name_ranks
from eagermesh.core.errors import AbortedError, Error, PeerLostError, error_from_name, error_name

# A rank may die right after finishing a call, and the others can still finish it among themselves.
DEATH_GRACE_SECS = 0.5

# An error that was made from an ending keeps it here. Peers are told that ending, and each adds its own call's name.
_CAUSE = "_ending"


@dataclass(frozen=True)
class Ending:
    """Why a rank will take part in no more collectives."""

    error: str
    message: str
    lost: Sequence[int] = ()
    finished: int | None = None  # collectives that it completed; unknown if it vanished
    heard: float = field(default_factory=time.monotonic)
    death: bool = False  # whether `lost` vanished, as opposed to leaving in good order
    failed: bool = False  # the rank left because its program raised an exception
    voluntary: bool = False  # the rank called shrink() or rejoin(), and knew of no failure

    @classmethod
    def of(cls, error: Error, finished: int | None) -> "Ending":
        if isinstance(cause := vars(error).get(_CAUSE), Ending):
            return replace(cause, finished=finished, heard=time.monotonic())
        return cls(error_name(error), str(error), error.ranks if isinstance(error, PeerLostError) else (), finished)

    @classmethod
    def from_notice(cls, notice: Mapping[str, Any]) -> "Ending":
        lost, finished = [int(rank) for rank in notice["lost"]], int(notice["finished"])
        flags: dict[str, Any] = {name: bool(notice.get(name)) for name in ("death", "failed", "voluntary")}
        return cls(str(notice["error"]), str(notice["message"]), lost, finished, **flags)

    @property
    def is_settled_death(self) -> bool:
        return self.death and self.finished is None and time.monotonic() - self.heard > DEATH_GRACE_SECS

    def notice(self, kind: str) -> dict[str, Any]:
        fields = ("error", "lost", "finished", "death", "failed", "voluntary")
        return {"type": kind, "message": self.message[:4000], **{name: getattr(self, name) for name in fields}}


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

    def tasks_of(self, ranks: Collection[int]) -> list[str]:
        return [self.tasks[rank] for rank in ranks]

    def vanished(self, rank: int, reason: str, is_death: bool = True) -> None:
        """Without `is_death`, it may have left in good order with nobody near to hear it."""
        if rank not in self.departures or rank in self.flushing:
            self.departed(rank, replace(self.death_of(rank, reason), death=is_death))
            self.flushing.discard(rank)

    def death_of(self, rank: int, reason: str) -> Ending:
        return Ending(PeerLostError.__name__, f"{self.name([rank])} was lost: {reason}", [rank], death=True)

    def deaths(self) -> dict[str, float]:
        """When this rank heard that each task had vanished, at first hand or from a peer."""
        endings = [*list(self.departures.values()), *list(self.endings.values())]
        lost = {rank: ending.heard for ending in endings if ending.death for rank in ending.lost}
        return {task: lost[rank] for rank, task in enumerate(self.tasks) if rank in lost}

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
            endings = self._with_deaths([own]) if own.voluntary else [own]
            return self._error(title, endings, "this group's collectives ended earlier, when ")
        return self._error(title, list(self.endings.values()))

    def obstacle(self, title: str, number: int, awaited: Collection[int]) -> Error | None:
        """Why a collective that is under way cannot succeed."""

        def blocks(rank: int, ending: Ending) -> bool:
            if ending.finished is None:
                return rank in awaited or time.monotonic() - ending.heard > DEATH_GRACE_SECS
            return ending.finished < number

        if self.stopped:
            return self._error(title, [self.stopped])
        blocking = [ending for rank, ending in list(self.endings.items()) if blocks(rank, ending)]
        return self._error(title, self._with_deaths(blocking) if any(each.voluntary for each in blocking) else blocking)

    def withdrawal(self, title: str, number: int, ranks: Collection[int]) -> Error | None:
        """Why those ranks, which have all begun a collective, will not all finish it. Deaths are not considered."""
        if self.stopped:
            return self._error(title, [self.stopped])
        endings = [ending for rank, ending in list(self.endings.items()) if rank in ranks]
        return self._error(title, [each for each in endings if each.finished is not None and each.finished < number])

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
        # A peer's shrink() may be its answer to a death, and be heard of before the death is.
        first = min(endings, key=lambda ending: (ending.voluntary, ending.heard))
        if first.error == PeerLostError.__name__:
            first = self._with_all_lost(first, endings)
        message = f"{title} failed on rank {self.rank}: {preface}{first.message}"
        is_loss = first.error == PeerLostError.__name__
        error = PeerLostError(message, first.lost) if is_loss else error_from_name(first.error, message)
        vars(error)[_CAUSE] = first
        return error

    def _with_deaths(self, endings: Sequence[Ending]) -> list[Ending]:
        return [*endings, *(ending for ending in list(self.endings.values()) if ending.death)]

    def _with_all_lost(self, first: Ending, endings: Sequence[Ending]) -> Ending:
        # Those that left on hearing of a death are not its cause.
        lost = {*first.lost, *(rank for ending in endings if ending.finished is None for rank in ending.lost)}
        self._reported_deaths |= lost
        others = lost - set(first.lost)
        also = f"; also lost: {self.name(others)}" if others else ""
        return replace(first, message=first.message + also, lost=sorted(lost))


def aborted(message: str) -> Ending:
    return Ending.of(AbortedError(message), 0)
