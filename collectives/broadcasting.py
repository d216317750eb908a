"""The algorithms of broadcast."""

from eagermesh.collectives.choice import Algorithm, choose
from eagermesh.collectives.pipeline import Elements, Stages, plan_pipeline
from eagermesh.collectives.plan import INPUT, OUTPUT, Place, Plan, Recipe, Space
from eagermesh.collectives.teams import Spread, Team
from eagermesh.collectives.topology import Topology


def broadcast(topology: Topology, rank: int, root: int, size: int) -> Recipe:
    algorithm = choose(topology, size)
    if algorithm is Algorithm.ATTACHED:
        plan = Plan()
        plan.copy(OUTPUT, INPUT if rank == root else Place(Space.ATTACHED, root), size)
        return Recipe(plan, attaches=rank == root and topology.size > 1)
    spreads = _tree(topology, root) if algorithm is Algorithm.DOUBLING else _scatter_and_share(topology, root)
    streamed = plan_pipeline(rank, Stages((), spreads), Elements(size, 1, 1), topology.chunk_bytes)
    return Recipe(
        streamed,
        _direct(topology, rank, root, size) if topology.direct else None,
        topology.reaches and size > topology.limits.ringed,
    )


def _direct(topology: Topology, rank: int, root: int, size: int) -> Plan:
    plan = Plan()
    if rank == root:
        plan.copy(OUTPUT, INPUT, size)
        plan.part_from((), topology.peers_of(root))
    else:
        plan.copy(OUTPUT, INPUT._replace(owner=root), size)
        plan.part_from([root], ())
    return plan


def _tree(topology: Topology, root: int) -> list[list[Spread]]:
    """Everyone who has the array passes it on: among one rank of each host, and then within the hosts."""
    hosts = [sorted(ranks, key=lambda rank: rank != root) for ranks in topology.ranks_by_host.values()]
    leaders = sorted((ranks[0] for ranks in hosts), key=lambda rank: rank != root)
    stages = _doublings([leaders]) + _doublings(hosts)
    stages[0].append(Spread(Team([root]), Team([root])))
    return stages


def _doublings(circles: list[list[int]]) -> list[list[Spread]]:
    return [
        [
            Spread(Team([giver]), Team([taker]))
            for ranks in circles
            for giver, taker in zip(ranks[: 1 << power], ranks[1 << power :], strict=False)
        ]
        for power in range((max(map(len, circles)) - 1).bit_length())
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
