"""The peers whose servers a rank watches, so that it hears when one freezes or is cut off."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from eagermesh.links.link import Card, Liveness


class Watches:
    def __init__(self, liveness: Liveness, cards: Sequence[Card], on_silence: Callable[[int, str], None]) -> None:
        self._liveness, self._cards, self._on_silence = liveness, cards, on_silence
        self._stops: dict[int, Callable[[], None]] = {}

    def __contains__(self, rank: int) -> bool:
        return rank in self._stops

    def add(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self._stops:
                self._stops[rank] = self._liveness.watch(self._cards[rank], partial(self._on_silence, rank))

    def close(self) -> None:
        while self._stops:
            self._stops.popitem()[1]()
