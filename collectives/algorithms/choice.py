"""Which algorithm a collective uses. Every rank gets the same answer from the same facts."""

from enum import Enum

from eagermesh.collectives.algorithms.topology import Topology


class Algorithm(Enum):
    ATTACHED = "attached"  # the values travel in the opening
    FLAT = "flat"  # straight to each rank that needs them
    DOUBLING = "doubling"  # in a logarithmic number of stages, with one partner in each
    BY_HOST = "by host"  # within each host, and once between hosts
    CUBE = "cube"  # among the few partners that a rank has in a large group


def choose(topology: Topology, size: int) -> Algorithm:
    """`size` is the bytes that a rank contributes.

    On one host, a direct plan stands in for any answer but ATTACHED and CUBE whenever the arrays can be reached.
    """
    limits, ranks = topology.limits, topology.size
    if topology.is_large:
        return Algorithm.ATTACHED if size * (ranks - 1) <= limits.attached_in_large else Algorithm.CUBE
    rounds_are_cheap = topology.window and size > ranks * limits.attached_per_rank
    if size * (ranks - 1) <= limits.attached and not rounds_are_cheap:
        return Algorithm.ATTACHED
    if ranks > limits.flat_ranks and size < ranks * limits.shortest_piece:
        return Algorithm.DOUBLING
    return Algorithm.BY_HOST if 1 < len(topology.ranks_by_host) < ranks else Algorithm.FLAT
