"""The algorithms of broadcast."""

from eagermesh.collectives.algorithms import halving
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.algorithms.pipeline import Elements, Stages, plan_pipeline
from eagermesh.collectives.algorithms.plan import CACHE_LINE, INPUT, OUTPUT, Place, Plan, Recipe
from eagermesh.collectives.algorithms.teams import Spread, Team
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.native.codes import Space


def broadcast(topology: Topology, rank: int, root: int, size: int) -> Recipe:
    algorithm = choose(topology, size)
    if algorithm is Algorithm.ATTACHED:
        plan = Plan()
        plan.copy(OUTPUT, INPUT if rank == root else Place(Space.ATTACHED, root), size)
        return Recipe(plan, attaches=rank == root and topology.size > 1)
    if algorithm is Algorithm.CUBE:
        return Recipe(halving.broadcast(topology, rank, root, size))
    spreads = _tree(topology, root) if algorithm is Algorithm.DOUBLING else _scatter_and_share(topology, root)
    streamed = plan_pipeline(rank, Stages((), spreads), Elements(size, 1, 1), topology.chunk_bytes)
    return Recipe(
        streamed,
        _direct(topology, rank, root, size) if topology.direct else None,
        topology.can_access_peer_memory and size > topology.limits.max_ring_bytes,
    )


def _direct(topology: Topology, rank: int, root: int, size: int) -> Plan:
    """The others pull most of the array. The root, which has less to do, pushes the end of it to each."""
    plan, peers = Plan(), topology.peers_of(root)
    pushed = size // (3 * len(peers)) // CACHE_LINE * CACHE_LINE
    pulled = size - pushed
    if rank == root:
        for peer in peers:
            plan.copy(OUTPUT.at(pulled)._replace(owner=peer), INPUT.at(pulled), pushed)
        plan.copy(OUTPUT, INPUT, size)
        plan.finish_direct(peers, peers)
    else:
        plan.copy(OUTPUT, INPUT._replace(owner=root), pulled)
        plan.finish_direct([root], [root])
    return plan


def _tree(topology: Topology, root: int) -> list[list[Spread]]:
    """Everyone who has the array passes it on: among one rank of each host, and then within the hosts."""
    hosts = [sorted(ranks, key=lambda rank: rank != root) for ranks in topology.ranks_by_host.values()]
    leaders = sorted((ranks[0] for ranks in hosts), key=lambda rank: rank != root)
    stages = _doublings([leaders]) + _doublings(hosts)
    stages[0].append(Spread(Team([root]), Team([root])))  # the root copies its own input to its output
    return stages


def _doublings(rank_sets: list[list[int]]) -> list[list[Spread]]:
    return [
        [
            Spread(Team([sender]), Team([receiver]))
            for ranks in rank_sets
            for sender, receiver in zip(ranks[: 1 << power], ranks[1 << power :], strict=False)
        ]
        for power in range((max(map(len, rank_sets)) - 1).bit_length())
    ]


def _scatter_and_share(topology: Topology, root: int) -> list[list[Spread]]:
    """The root sends the array off its host once, in slices, and the other hosts complete each other's."""
    home = topology.hosts[root]
    away = [Team(ranks) for host, ranks in topology.ranks_by_host.items() if host != home]
    first = [Spread(Team([root]), Team([rank])) for rank in topology.ranks_by_host[home]]
    if not away:
        return [first]
    others = Team(rank for host in away for rank in host.ranks)
    return [
        [*first, Spread(Team([root]), others)],
        [Spread(others, host) for host in away],
        [Spread(host, Team([rank])) for host in away for rank in host.ranks],
    ]
