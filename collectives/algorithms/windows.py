"""Reductions on one host, through the windows that each pair of ranks shares.

Between calls, no peer uses a rank's own windows. So a rank fills them before the opening, which saves a round.
"""

from collections import deque
from collections.abc import Collection, Sequence

from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan
from eagermesh.collectives.algorithms.slices import Span, turns
from eagermesh.collectives.algorithms.teams import leaf_depths
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.native.codes import Space


def suits_one_round(topology: Topology, size: int) -> bool:
    limits = topology.limits
    return limits.attached_beside_windows < size <= min(topology.window, limits.exchanged // max(topology.size - 1, 1))


def reduce_in_one_round(topology: Topology, rank: int, wanted: Sequence[Span], item_bytes: int) -> Plan:
    """Each rank lays out all that each peer wants of its array, and reduces all that it wants itself."""
    plan, peers = Plan(), topology.peers_of(rank)
    for peer in peers:
        plan.copy(Place(Space.OWN_WINDOW, peer), INPUT.at(wanted[peer].offset), wanted[peer].size)
    plan.signal_with_opening(peers)
    plan.reduce([OUTPUT], _operands(topology, rank, wanted[rank].offset, 0), wanted[rank].size // item_bytes)
    plan.trades_windows = True
    return plan


def reduce_in_windows(
    topology: Topology, rank: int, slices: Sequence[Span], item_bytes: int, receivers: Collection[int] | None
) -> Plan:
    """Each rank lays out a piece of every peer's slice, and the peer reduces it where it lies.

    The receivers get the whole result. With none, each rank gets its own slice. A window's halves take turns.
    """
    plan, peers = Plan(), topology.peers_of(rank)
    half = min(topology.window // 2, topology.limits.window_piece)
    receives = receivers is not None and rank in receivers
    own_output = OUTPUT.at(-slices[rank].offset) if receivers is None else OUTPUT if receives else None
    lent: deque[tuple[int, Sequence[Span]]] = deque()  # the halves whose results this rank has yet to collect

    def collect(peer: int, start: int, pieces: Sequence[Span]) -> None:
        plan.copy(OUTPUT.at(pieces[peer].offset), Place(Space.OWN_WINDOW, peer, start), pieces[peer].size)

    for turn, pieces in enumerate(turns(plan, slices, half, period=2)):
        start, finished = turn % 2 * half, lent.popleft() if len(lent) == 2 else None
        for peer in peers:
            if finished:  # the engine does this copy and the next in one pass, since they meet in the window
                collect(peer, *finished)
            plan.copy(Place(Space.OWN_WINDOW, peer, start), INPUT.at(pieces[peer].offset), pieces[peer].size)
        if turn:
            plan.signal(peers, peers)
        else:
            plan.signal_with_opening(peers)
        offset, size = pieces[rank]
        targets = [Place(Space.PEER_WINDOW, peer, start) for peer in peers if receivers and peer in receivers]
        operands = _operands(topology, rank, offset, start)
        plan.reduce([own_output.at(offset), *targets] if own_output else targets, operands, size // item_bytes)
        if receives:
            lent.append((start, pieces))
    if receivers is None:
        plan.trades_windows = True
        return plan
    plan.signal(peers, peers)
    for finished in lent:
        for peer in peers:
            collect(peer, *finished)
    return plan


def _operands(topology: Topology, rank: int, own_offset: int, window_offset: int) -> list[Place]:
    return [
        (INPUT.at(own_offset) if each == rank else Place(Space.PEER_WINDOW, each, window_offset))._replace(depth=depth)
        for each, depth in enumerate(leaf_depths(topology.size))
    ]
