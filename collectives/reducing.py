"""The algorithms of the collectives that reduce."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from eagermesh.collectives.choice import Algorithm, choose
from eagermesh.collectives.pipeline import Elements, Stages, plan_pipeline
from eagermesh.collectives.plan import CACHE_LINE, HERE, INPUT, OUTPUT, Place, Plan, Recipe, Space
from eagermesh.collectives.teams import Merge, Spread, Team, leaf_depths, merge_levels
from eagermesh.collectives.topology import Topology


def all_reduce(topology: Topology, rank: int, elements: Elements) -> Recipe:
    size = elements.length * elements.item_bytes
    algorithm = choose(topology, size)
    if algorithm is Algorithm.ATTACHED:
        return Recipe(_reduce_attached(topology, range(elements.length), elements), attaches=True)
    if topology.window and algorithm is Algorithm.FLAT:
        streamed = _reduce_in_windows(topology, rank, elements)
    else:
        stages = _all_reduce_stages(topology, algorithm)
        streamed = plan_pipeline(rank, stages, elements, topology.chunk_bytes // elements.item_bytes)
    everyone = [rank, *topology.peers_of(rank)]
    direct = _reduce_slice(topology, rank, elements, everyone) if topology.direct else None
    return Recipe(streamed, direct, topology.reaches and size > topology.limits.windowed)


def _reduce_attached(topology: Topology, part: range, elements: Elements) -> Plan:
    plan, offset = Plan(), part.start * elements.item_bytes
    if topology.size == 1:
        plan.copy(OUTPUT, INPUT, len(part) * elements.item_bytes)
    else:
        depths = enumerate(leaf_depths(topology.size))
        plan.reduce([OUTPUT], [Place(Space.ATTACHED, rank, offset, depth=depth) for rank, depth in depths], len(part))
    return plan


def _reduce_in_windows(topology: Topology, rank: int, elements: Elements) -> Plan:
    """Each rank lays out a slice for each peer, who reduces it where it lies. A window's halves take turns."""
    plan, peers, team = Plan(), topology.peers_of(rank), Team(range(topology.size))
    half, item_bytes = min(topology.window // 2, topology.limits.window_piece), elements.item_bytes
    chunk_length = half // item_bytes * topology.size
    repeats = max(0, elements.length // chunk_length - 3) // 2  # of turns 1 and 2, which use both halves
    whole = range(elements.length - 2 * repeats * chunk_length)
    depths = leaf_depths(topology.size)

    def span(chunk: range, owner: int) -> tuple[int, int]:
        part = team.slice_of(owner, len(chunk))
        return (chunk.start + part.start) * item_bytes, len(part) * item_bytes

    previous, starts = range(0), []
    for turn, start in enumerate([*whole[::chunk_length], len(whole)]):
        starts.append(len(plan.steps))
        chunk, here, there = whole[start : start + chunk_length], turn % 2 * half, (turn + 1) % 2 * half
        for peer in peers:
            offset, size = span(chunk, peer)
            plan.copy(Place(Space.OWN_WINDOW, peer, here), INPUT.at(offset), size)
        plan.signal(peers, peers)
        for peer in peers:
            offset, size = span(previous, peer)
            plan.copy(OUTPUT.at(offset), Place(Space.OWN_WINDOW, peer, there), size)
        offset, size = span(chunk, rank)
        places = [INPUT.at(offset) if each == rank else Place(Space.PEER_WINDOW, each, here) for each in team.ranks]
        sources = [place._replace(depth=depth) for place, depth in zip(places, depths, strict=True)]
        plan.reduce([OUTPUT.at(offset), *(places[peer] for peer in peers)], sources, size // item_bytes)
        previous = chunk
        if repeats and turn == 2:
            plan.repeat_since(starts[1], repeats, 2 * chunk_length * item_bytes)
    return plan


def _reduce_slice(topology: Topology, rank: int, elements: Elements, receivers: Sequence[int]) -> Plan:
    """Each rank reduces one slice of everyone's input, and writes it to the receivers' outputs."""
    line = CACHE_LINE // elements.item_bytes  # two ranks that wrote to one cache line would fight over it
    lines = Team(range(topology.size)).slice_of(rank, -(-elements.length // line))
    part = range(elements.length)[lines.start * line : lines.stop * line]
    offset = part.start * elements.item_bytes
    targets = [Place(Space.OUTPUT, 0, offset, HERE if owner == rank else owner) for owner in receivers]
    return _reduce_directly(topology, rank, targets, offset, len(part))


def _reduce_directly(topology: Topology, rank: int, targets: Sequence[Place], offset: int, count: int) -> Plan:
    plan = Plan()
    sources = [
        Place(Space.INPUT, 0, offset, HERE if owner == rank else owner, depth=depth)
        for owner, depth in enumerate(leaf_depths(topology.size))
    ]
    plan.reduce(targets, sources, count)
    plan.part_from(topology.peers_of(rank), topology.peers_of(rank))
    return plan


def _merge_stages(topology: Topology, algorithm: Algorithm) -> list[list[Merge]]:
    def on_one_host(ranks: range) -> bool:
        return not topology.one_host and len(set(topology.hosts[ranks.start : ranks.stop])) == 1

    def up_to(size: int) -> Callable[[range], bool]:
        return lambda ranks: len(ranks) <= size or on_one_host(ranks)

    powers = {Algorithm.FLAT: 0, Algorithm.BY_HOST: 1, Algorithm.DOUBLING: topology.size.bit_length()}[algorithm]
    return merge_levels(topology.size, [up_to(1 << power) for power in range(powers)])


@lru_cache(maxsize=64)
def _all_reduce_stages(topology: Topology, algorithm: Algorithm) -> Stages:
    merges = _merge_stages(topology, algorithm)
    if algorithm is not Algorithm.BY_HOST:
        spreads = [[Spread(merge.union, part) for merge in stage for part in merge.parts] for stage in merges[::-1]]
        return Stages(merges, spreads)
    # Results need not follow the tree, so they reach each host once even if its ranks are no subtree.
    everyone = merges[-1][0].union
    hosts = [Team(sorted(ranks, key=everyone.position.__getitem__)) for ranks in topology.ranks_by_host.values()]
    within_hosts = [Spread(host, Team([rank])) for host in hosts for rank in host.ranks]
    return Stages(merges, [[Spread(everyone, host) for host in hosts], within_hosts])
