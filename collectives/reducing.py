"""The algorithms of the collectives that reduce."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from eagermesh.collectives.choice import Algorithm, choose
from eagermesh.collectives.pipeline import Elements, Stages, plan_pipeline
from eagermesh.collectives.plan import CACHE_LINE, HERE, INPUT, OUTPUT, Place, Plan, Recipe, Space
from eagermesh.collectives.teams import Merge, Spread, Team, leaf_depths, merge_levels
from eagermesh.collectives.topology import Topology


def all_reduce(topology: Topology, rank: int, elements: Elements) -> Recipe:
    algorithm = choose(topology, elements.length * elements.item_bytes)
    if algorithm is Algorithm.ATTACHED:
        return Recipe(_reduce_attached(topology, range(elements.length), elements), attaches=True)
    stages = _all_reduce_stages(topology, algorithm)
    streamed = plan_pipeline(rank, stages, elements, topology.chunk_bytes // elements.item_bytes)
    everyone = [rank, *topology.peers_of(rank)]
    return Recipe(streamed, _reduce_slice(topology, rank, elements, everyone) if topology.direct else None)


def _reduce_attached(topology: Topology, part: range, elements: Elements) -> Plan:
    plan, offset = Plan(), part.start * elements.item_bytes
    if topology.size == 1:
        plan.copy(OUTPUT, INPUT, len(part) * elements.item_bytes)
    else:
        depths = enumerate(leaf_depths(topology.size))
        plan.reduce([OUTPUT], [Place(Space.ATTACHED, rank, offset, depth=depth) for rank, depth in depths], len(part))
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
