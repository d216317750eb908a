"""The exchange that opens every collective, after which each rank holds every rank's record.

Its shape depends on the group alone, so ranks that disagree about a call still meet in it.
"""

from typing import NamedTuple

from eagermesh.collectives.algorithms.cube import Cube
from eagermesh.collectives.algorithms.topology import Topology


class Leg(NamedTuple):
    sends: bool
    peer: int
    ranks: tuple[int, ...]  # whose records travel; or none, for a bundle of all that the sender knows
    ends_round: bool = False


class Record(NamedTuple):
    signature: bytes
    attachment: bytes


def is_flat(topology: Topology) -> bool:
    return not topology.is_large and topology.size <= (topology.limits.flat_ranks if topology.one_host else 3)


def legs_of(topology: Topology, rank: int) -> tuple[Leg, ...]:
    size = topology.size
    if topology.is_large:
        return _bundled_legs(size, rank)
    if is_flat(topology):
        peers = topology.peers_of(rank)
        sends = [Leg(True, peer, (rank,)) for peer in peers]
        return (*sends, *(Leg(False, peer, (peer,), peer == peers[-1]) for peer in peers))
    legs = []
    for distance in (1 << power for power in range((size - 1).bit_length())):
        if size.bit_count() == 1:  # swapping in pairs lets TCP acknowledge with the data
            to = source = rank ^ distance
            sent, received = (tuple(first ^ step for step in range(distance)) for first in (rank, source))
        else:
            to, source, count = (rank - distance) % size, (rank + distance) % size, min(distance, size - distance)
            sent, received = (tuple((first + step) % size for step in range(count)) for first in (rank, source))
        legs += [Leg(True, to, sent), Leg(False, source, received, True)]
    return tuple(legs)


def _bundled_legs(size: int, rank: int) -> tuple[Leg, ...]:
    """Ranks swap bundles along a whole cube. Those beyond the largest one are spoken for by a partner within it."""
    whole = 1 << size.bit_length() - 1
    if rank >= whole:
        return Leg(True, rank - whole, ()), Leg(False, rank - whole, (), True)
    legs = []
    for level in range(Cube(whole).levels):
        legs += [Leg(True, rank ^ 1 << level, ()), Leg(False, rank ^ 1 << level, (), True)]
    if rank + whole < size:
        return Leg(False, rank + whole, (), True), *legs, Leg(True, rank + whole, (), True)
    return tuple(legs)
