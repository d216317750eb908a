"""The exchange that opens every collective, after which each rank holds every rank's record.

Its shape depends on the group alone, so ranks that disagree about a call still meet in it.
"""

from typing import NamedTuple

from eagermesh.collectives.algorithms.topology import Topology


class Leg(NamedTuple):
    sends: bool
    peer: int
    ranks: tuple[int, ...]  # whose records travel
    ends_round: bool = False


class Record(NamedTuple):
    signature: bytes
    attachment: bytes


def is_flat(topology: Topology) -> bool:
    return topology.size <= (topology.limits.flat_ranks if topology.one_host else 3)


def legs_of(topology: Topology, rank: int) -> tuple[Leg, ...]:
    size = topology.size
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
