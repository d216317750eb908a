"""The algorithms of all_gather, gather, scatter and all_to_all."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from eagermesh.collectives.algorithms import relaying
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.algorithms.opening import legs_of
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan, Recipe
from eagermesh.collectives.algorithms.slices import Span, end_to_end
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.native.codes import Space


class _Part(NamedTuple):
    """Bytes that one rank has for another."""

    which: int  # of the sender's inputs
    size: int
    target: Place = OUTPUT
    attached_at: int = 0


def all_gather(topology: Topology, rank: int, sizes: Sequence[int]) -> Recipe:
    algorithm, spans = choose(topology, max(sizes)), end_to_end(sizes)
    if algorithm is Algorithm.CUBE:
        return Recipe(relaying.all_gather(Plan(), topology, rank, spans))
    incoming = {source: _Part(0, size, OUTPUT.at(offset)) for source, (offset, size) in enumerate(spans)}
    recipe = _exchange(topology, rank, dict.fromkeys(incoming, incoming[rank]), incoming, max(sizes), max(sizes))
    if algorithm is Algorithm.DOUBLING:
        return recipe._replace(streamed=_gather_by_doubling(topology, rank, spans))
    if algorithm is Algorithm.BY_HOST:
        return recipe._replace(streamed=_gather_by_host(topology, rank, spans))
    return recipe


def gather(topology: Topology, rank: int, sizes: Sequence[int], root: int) -> Recipe:
    if choose(topology, max(sizes)) is Algorithm.CUBE:
        return Recipe(relaying.gather(topology, rank, sizes, root))
    parts = {source: _Part(0, size, OUTPUT.at(offset)) for source, (offset, size) in enumerate(end_to_end(sizes))}
    return _exchange(topology, rank, {root: parts[rank]}, parts if rank == root else {}, max(sizes), max(sizes))


def scatter(topology: Topology, rank: int, sizes: Sequence[int], root: int) -> Recipe:
    if choose(topology, sum(sizes)) is Algorithm.CUBE:
        return Recipe(relaying.scatter(topology, rank, sizes, root))
    parts = {to: _Part(to, size, OUTPUT, offset) for to, (offset, size) in enumerate(end_to_end(sizes))}
    return _exchange(topology, rank, parts if rank == root else {}, {root: parts[rank]}, sum(sizes), max(sizes))


def all_to_all(
    topology: Topology, rank: int, sent: Sequence[int], received: Sequence[int], most: int, longest: int
) -> Recipe:
    """`most` is the largest total that any rank sends. If that is small, every rank sends the same sizes.

    `longest` is the longest part that any rank sends. Relaying multiplies the bytes, so it is only for short ones.
    """
    if choose(topology, most) is Algorithm.CUBE and longest * topology.size <= topology.limits.piece:
        return Recipe(relaying.all_to_all(topology, rank, sent, received, longest))
    outgoing = {to: _Part(to, size) for to, size in enumerate(sent)}
    offset = sum(sent[:rank])
    incoming = {source: _Part(rank, size, Place(Space.OUTPUT, source), offset) for source, size in enumerate(received)}
    return _exchange(topology, rank, outgoing, incoming, most, most // topology.size)


def _exchange(
    topology: Topology,
    rank: int,
    outgoing: Mapping[int, _Part],
    incoming: Mapping[int, _Part],
    contribution: int,
    part_size: int,
) -> Recipe:
    """Each part goes straight to its rank. The last two arguments are the same on every rank."""
    streamed, direct = Plan(), Plan()
    attached = choose(topology, contribution) is Algorithm.ATTACHED
    takers = [peer for peer in topology.peers_of(rank) if peer in outgoing and outgoing[peer].size]
    givers = [peer for peer in topology.peers_of(rank) if peer in incoming and incoming[peer].size]
    for peer in [] if attached else takers:
        streamed.send(peer, Place(Space.INPUT, outgoing[peer].which), outgoing[peer].size)
    for peer in givers:
        which, size, target, attached_at = incoming[peer]
        if attached:
            streamed.copy(target, Place(Space.ATTACHED, peer, attached_at), size)
        else:
            streamed.receive(peer, target, size)
            direct.copy(target, Place(Space.INPUT, which, owner=peer), size)
    streamed.end_round()
    for plan in (streamed, direct) if rank in incoming else ():
        plan.copy(incoming[rank].target, Place(Space.INPUT, incoming[rank].which), incoming[rank].size)
    if attached or not topology.direct:
        return Recipe(streamed, attaches=attached)
    direct.finish_direct(givers, takers)
    return Recipe(streamed, direct, topology.can_access_peer_memory and part_size > topology.limits.max_ring_bytes)


def _joined(spans: Iterable[Span]) -> list[Span]:
    runs: list[Span] = []
    for offset, size in sorted(spans):
        if runs and sum(runs[-1]) == offset:
            runs[-1] = Span(runs[-1].offset, runs[-1].size + size)
        else:
            runs.append(Span(offset, size))
    return runs


def _gather_by_doubling(topology: Topology, rank: int, spans: Sequence[Span]) -> Plan:
    """The opening's own pattern, with arrays in place of records."""
    plan = Plan()
    plan.copy(OUTPUT.at(spans[rank].offset), INPUT, spans[rank].size)
    for leg in legs_of(topology, rank):
        for offset, size in _joined(spans[each] for each in leg.ranks):
            (plan.send if leg.sends else plan.receive)(leg.peer, OUTPUT.at(offset), size)
        if leg.ends_round:
            plan.end_round()
    return plan


def _gather_by_host(topology: Topology, rank: int, spans: Sequence[Span]) -> Plan:
    """Each array goes to one rank of every other host, which passes it on there."""
    plan, home = Plan(), topology.hosts[rank]
    neighbours = topology.ranks_by_host[home]
    others = [neighbour for neighbour in neighbours if neighbour != rank]
    relays = [
        source if host == home else neighbours[source % len(neighbours)] for source, host in enumerate(topology.hosts)
    ]
    plan.copy(OUTPUT.at(spans[rank].offset), INPUT, spans[rank].size)
    for host, ranks in topology.ranks_by_host.items():
        if host != home:
            plan.send(ranks[rank % len(ranks)], INPUT, spans[rank].size)
    for source, (offset, size) in enumerate(spans):
        if relays[source] == rank != source:
            plan.receive(source, OUTPUT.at(offset), size)
    plan.end_round()
    for relay, (offset, size) in zip(relays, spans, strict=True):
        for neighbour in others if relay == rank else ():
            plan.send(neighbour, OUTPUT.at(offset), size)
        if relay != rank:
            plan.receive(relay, OUTPUT.at(offset), size)
    plan.end_round()
    return plan
