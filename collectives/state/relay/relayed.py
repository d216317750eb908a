"""A large group's notices, as one rank sends and hears them through its relay."""

import json
from collections.abc import Iterator
from typing import Any

from eagermesh.collectives.state.relay.backend import Relay
from eagermesh.collectives.state.relay.flood import Frame, take_frames
from eagermesh.collectives.state.relay.graph import is_between
from eagermesh.core.system import forking
from eagermesh.links.lanes import socket_lane
from eagermesh.links.link import Link
from eagermesh.native.codes import Framing

# A link that opens late is sent these again. The others matter only while no rank has gone, or are repeated.
_FRAMINGS = {
    **dict.fromkeys(["ended", "aborted", "changing", "replaced", "stance"], Framing.LASTING),
    "left": Framing.LAST,
}


class Relayed:
    def __init__(self, rank: int, size: int) -> None:
        self.peers: set[int] = set()  # whose links have not ended, and who have not been given up for lost
        self.is_released = False  # the ring has closed behind this rank, so that it may go
        self._rank, self._size = rank, size
        self._relay = forking.disable_in_child(Relay(rank, size))
        self.fileno, self.close = self._relay.fileno, self._relay.close

    def attach(self, peer: int, link: Link) -> None:
        """Closes the link once a lane has taken its place."""
        lane = socket_lane(link)
        link.close()
        self.peers.add(peer)
        self._relay.attach(peer, lane)

    def tell_all(self, notice: dict[str, Any]) -> None:
        self._relay.send(_FRAMINGS.get(notice["type"], Framing.PASSING), 0, json.dumps(notice).encode())

    def tell_one(self, rank: int, notice: dict[str, Any]) -> None:
        """Only this rank's latest such notice is sure to arrive, and only if no rank on its way is lost meanwhile."""
        self._relay.send(Framing.ADDRESSED, rank, json.dumps(notice).encode())

    def tell_of_loss(self, rank: int, reason: str, is_death: bool) -> None:
        self._relay.send(Framing.LOSS, rank, json.dumps({"reason": reason, "death": is_death}).encode())

    def note_mended(self, first: int, second: int) -> None:
        self.is_released |= is_between(first, self._rank, second, self._size)

    def take(self) -> Iterator[Frame]:
        return (frame for frame in take_frames(bytearray(self._relay.take()), self._size) if isinstance(frame, Frame))
