"""The collectives that give ranks different arrays, in a large group, along the edges of its `Cube`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eagermesh.collectives.algorithms.cube import Cube
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan
from eagermesh.collectives.algorithms.slices import Span, end_to_end
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.native.codes import Space


class _Branch(NamedTuple):
    """Consecutive ranks that are reached through one neighbour in the tree, or this rank alone."""

    peer: int
    ranks: range


class _Piece(NamedTuple):
    """Some of a branch's bytes, in a block that is relayed."""

    peer: int
    in_branch: int
    in_block: int
    size: int


def all_gather(plan: Plan, topology: Topology, rank: int, spans: Sequence[Span], whole: Place = OUTPUT) -> Plan:
    """Corners swap all that they have at each level.

    From the lowest level up, that is one run of bytes. Long arrays go from the top down instead, each by itself, so
    that they cross to a host before they multiply.
    """
    cube = Cube(topology.size)
    plan.copy(whole.at(spans[rank].offset), INPUT, spans[rank].size)
    are_long = sum(spans[-1]) >= cube.size * topology.limits.shortest_piece
    for level in reversed(range(cube.levels)) if are_long else range(cube.levels):
        for corner, other, peer in cube.edges_of(rank, level):
            for move, giver, taker in ((plan.send, corner, other), (plan.receive, other, corner)):
                if not are_long:
                    runs = [_span_of(spans, cube.ranks_in(giver, level))]
                else:  # a corner with no rank needs nothing, since its player gets the same
                    runs = list(spans[giver % (2 << level) :: 2 << level]) if taker < cube.size else []
                for offset, size in runs:
                    move(peer, whole.at(offset), size)
        plan.end_round()
    return plan


def gather(topology: Topology, rank: int, sizes: Sequence[int], root: int) -> Plan:
    """Each rank passes on its branches' arrays in rank order, receiving one block while it sends the one before."""
    plan, spans = Plan(), end_to_end(sizes)
    upstream, branches = _tree(topology.size, rank, root)
    if rank == root:
        for peer, ranks in branches:
            offset, size = _span_of(spans, ranks)
            plan.receive(peer, OUTPUT.at(offset), size * (peer != rank))
        plan.end_round()
        plan.copy(OUTPUT.at(spans[rank].offset), INPUT, sizes[rank])
    elif len(branches) == 1:
        plan.send(upstream, INPUT, sizes[rank])
    else:
        for buffer, pieces in _blocks(plan, branches, spans, topology.limits.piece):
            for peer, _, in_block, size in pieces:
                plan.receive(peer, buffer.at(in_block), size * (peer != rank))
            plan.end_round()
            for peer, in_branch, in_block, size in pieces:
                plan.copy(buffer.at(in_block), INPUT.at(in_branch), size * (peer == rank))
            plan.send(upstream, buffer, sum(piece.size for piece in pieces))
    plan.end_round()
    return plan


def scatter(topology: Topology, rank: int, sizes: Sequence[int], root: int) -> Plan:
    """The reverse of `gather`."""
    plan, spans = Plan(), end_to_end(sizes)
    upstream, branches = _tree(topology.size, rank, root)
    if rank == root:
        _deal(plan, rank, branches, spans, packs=sum(sizes) <= topology.limits.piece)
    elif len(branches) == 1:
        plan.receive(upstream, OUTPUT, sizes[rank])
    else:
        for buffer, pieces in _blocks(plan, branches, spans, topology.limits.piece):
            plan.receive(upstream, buffer, sum(piece.size for piece in pieces))
            plan.end_round()
            for peer, in_branch, in_block, size in pieces:
                plan.copy(OUTPUT.at(in_branch), buffer.at(in_block), size * (peer == rank))
            for peer, _, in_block, size in pieces:
                plan.send(peer, buffer.at(in_block), size * (peer != rank))
    plan.end_round()
    return plan


def all_to_all(topology: Topology, rank: int, sent: Sequence[int], received: Sequence[int], slot: int) -> Plan:
    """Each part travels in a slot of that many bytes, and crosses every level at which its two ranks differ.

    A corner's slots are ordered by their takers, so that one half of them leaves at each level, from the top down.
    """
    cube, plan = Cube(topology.size), Plan()
    half, corners = cube.half * slot, cube.corners_of(rank)
    held, spare = ({corner: plan.scratch(2 * half) for corner in corners} for _ in range(2))
    arrivals = {corner: plan.scratch(half) for corner in corners}
    for place in held.values():
        plan.fill(place, b"\0", 2 * half)  # so that the slots' unused bytes say nothing of this process
    for taker, size in enumerate(sent):
        plan.copy(held[rank].at(taker * slot), Place(Space.INPUT, taker), size)
    for level in reversed(range(cube.levels)):
        for corner, other, peer in cube.edges_of(rank, level):
            plan.send(peer, held[corner].at((other >> level & 1) * half), half)
            plan.receive(peer, arrivals[corner], half)
        plan.end_round()
        run = half >> level  # what each side has for one taker
        for corner in corners:
            side = corner >> level & 1
            for bit, giver in enumerate((corner & ~(1 << level), corner | 1 << level)):
                source = held[giver].at(side * half) if giver in held else arrivals[corner]
                for taker in range(1 << level):
                    plan.copy(spare[corner].at((2 * taker + bit) * run), source.at(taker * run), run)
        held, spare = spare, held
    for giver, size in enumerate(received):
        plan.copy(Place(Space.OUTPUT, giver), held[rank].at(cube.reversed(giver) * slot), size)
    return plan


def _deal(plan: Plan, root: int, branches: Sequence[_Branch], spans: Sequence[Span], packs: bool) -> None:
    """Short arrays are packed first, which saves a system call for each."""
    plan.copy(OUTPUT, Place(Space.INPUT, root), spans[root].size)
    packed = plan.scratch(sum(spans[-1]) * packs)
    for taker, (offset, size) in enumerate(spans if packs else ()):
        plan.copy(packed.at(offset), Place(Space.INPUT, taker), size)
    for peer, ranks in branches:
        if peer != root and packs:
            offset, size = _span_of(spans, ranks)
            plan.send(peer, packed.at(offset), size)
        elif peer != root:
            for taker in ranks:
                plan.send(peer, Place(Space.INPUT, taker), spans[taker].size)


def _tree(size: int, rank: int, root: int) -> tuple[int, list[_Branch]]:
    """The neighbour on the way to the root, and in rank order the branches that lead away from it.

    The tree is the same for every root: a rank is joined to the one that lacks its lowest set bit.
    """
    width, parent = rank & -rank or size, rank & rank - 1
    children = [rank + (1 << level) for level in range((min(width, size - rank) - 1).bit_length())]
    branches = [
        _Branch(parent, range(rank)),
        _Branch(rank, range(rank, rank + 1)),
        *(_Branch(child, range(child, min(size, 2 * child - rank))) for child in children),
        _Branch(parent, range(rank + width, size)),
    ]
    upstream = next(peer for peer, ranks in branches if root in ranks)
    return upstream, [branch for branch in branches if branch.ranks and (rank == root or branch.peer != upstream)]


def _blocks(
    plan: Plan, branches: Sequence[_Branch], spans: Sequence[Span], longest: int
) -> Iterator[tuple[Place, list[_Piece]]]:
    """Cuts the branches' bytes into blocks, which use two buffers by turns."""
    stream = end_to_end(_span_of(spans, ranks).size for _, ranks in branches)
    total = sum(stream[-1])
    buffers = [plan.scratch(min(longest, total)) for _ in range(2)]
    for number, start in enumerate(range(0, total, longest)):
        pieces = []
        for (peer, _), (offset, size) in zip(branches, stream, strict=True):
            if shared := range(max(start, offset), min(start + longest, offset + size)):
                pieces.append(_Piece(peer, shared.start - offset, shared.start - start, len(shared)))
        yield buffers[number % 2], pieces


def _span_of(spans: Sequence[Span], ranks: range) -> Span:
    return Span(spans[ranks[0]].offset, sum(spans[ranks[-1]]) - spans[ranks[0]].offset) if ranks else Span(0, 0)
