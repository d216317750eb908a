"""The algorithms of the collectives that reduce."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from eagermesh.collectives.algorithms import halving
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.algorithms.pipeline import Elements, Stages, plan_pipeline
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan, Recipe
from eagermesh.collectives.algorithms.slices import Span, end_to_end, even_slices, turns
from eagermesh.collectives.algorithms.teams import Merge, Spread, Team, as_swap, leaf_depths, merge_levels
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.collectives.algorithms.windows import reduce_in_one_round, reduce_in_windows, suits_one_round
from eagermesh.native.codes import HERE, Space


def all_reduce(topology: Topology, rank: int, elements: Elements) -> Recipe:
    return _reduce_to(topology, rank, elements, None)


def reduce(topology: Topology, rank: int, elements: Elements, root: int) -> Recipe:
    """Only the root has an output. Sizes that call for DOUBLING are an all-reduce's job."""
    return _reduce_to(topology, rank, elements, root)


def reduce_scatter(topology: Topology, rank: int, elements: Elements, lengths: Sequence[int]) -> Recipe:
    """Sizes that call for DOUBLING are an all-reduce's job."""
    algorithm = choose(topology, elements.size)
    slices = end_to_end(length * elements.item_bytes for length in lengths)
    if suits_one_round(topology, elements.size):
        return Recipe(reduce_in_one_round(topology, rank, slices, elements.item_bytes))
    if algorithm is Algorithm.ATTACHED:
        return Recipe(_reduce_attached(topology, slices[rank], elements), attaches=True)
    if algorithm is Algorithm.CUBE:
        return Recipe(halving.reduce_scatter(topology, rank, elements, slices))
    if topology.window:
        streamed = reduce_in_windows(topology, rank, slices, elements.item_bytes, None)
    else:
        streamed = _scatter_by_relays(topology, rank, slices, elements, _merge_stages(topology, algorithm))
    return _with_direct(topology, rank, elements, streamed, [OUTPUT], slices[rank])


def _reduce_to(topology: Topology, rank: int, elements: Elements, root: int | None) -> Recipe:
    algorithm = choose(topology, elements.size)
    if algorithm is Algorithm.CUBE:
        return Recipe(halving.reduce_to(topology, rank, elements, root))
    receivers = [rank, *topology.peers_of(rank)] if root is None else [root]
    wanted = [Span(0, elements.size if root in (None, each) else 0) for each in range(topology.size)]
    if suits_one_round(topology, elements.size):
        return Recipe(reduce_in_one_round(topology, rank, wanted, elements.item_bytes))
    if algorithm is Algorithm.ATTACHED:
        return Recipe(_reduce_attached(topology, wanted[rank], elements), attaches=True)
    slices = even_slices(elements.size, topology.size) if topology.one_host else []
    if topology.window and algorithm is Algorithm.FLAT:
        streamed = reduce_in_windows(topology, rank, slices, elements.item_bytes, set(receivers))
    else:
        if algorithm is Algorithm.FLAT and root is None and _four_ranks_should_double(topology, elements):
            algorithm = Algorithm.DOUBLING
        stages = _stages(topology, algorithm, root, elements.has_wide_partials)
        chunk_length = topology.chunk_bytes // elements.item_bytes
        streamed = plan_pipeline(rank, stages, elements, chunk_length, has_output=rank in receivers)
    if not topology.direct:
        return Recipe(streamed)
    targets = [Place(Space.OUTPUT, 0, slices[rank].offset, HERE if owner == rank else owner) for owner in receivers]
    return _with_direct(topology, rank, elements, streamed, targets, slices[rank])


def _four_ranks_should_double(topology: Topology, elements: Elements) -> bool:
    """With its swap, doubling takes one round more than flat, but each rank sends 3 messages instead of 6."""
    return topology.size == 4 and elements.size <= topology.limits.doubled_by_four and not elements.has_wide_partials


def _reduce_attached(topology: Topology, part: Span, elements: Elements) -> Plan:
    plan = Plan()
    if topology.size == 1:
        plan.copy(OUTPUT, INPUT, part.size)
    else:
        depths = enumerate(leaf_depths(topology.size))
        sources = [Place(Space.ATTACHED, rank, part.offset, depth=depth) for rank, depth in depths]
        plan.reduce([OUTPUT], sources, part.size // elements.item_bytes)
    return plan


def _with_direct(
    topology: Topology, rank: int, elements: Elements, streamed: Plan, targets: Sequence[Place], part: Span
) -> Recipe:
    """In the direct plan, each rank reduces one slice of everyone's input, and writes it wherever it is wanted.

    It is for shared arrays only. At every size, two copies through a window beat a system call that pins each page.
    """
    if not topology.direct:
        return Recipe(streamed)
    direct = Plan()
    sources = [
        Place(Space.INPUT, 0, part.offset, HERE if owner == rank else owner, depth=depth)
        for owner, depth in enumerate(leaf_depths(topology.size))
    ]
    direct.reduce(targets, sources, part.size // elements.item_bytes)
    direct.finish_direct(topology.peers_of(rank), topology.peers_of(rank))
    return Recipe(streamed, direct)


def _scatter_by_relays(
    topology: Topology, rank: int, slices: Sequence[Span], elements: Elements, merges: Sequence[Sequence[Merge]]
) -> Plan:
    """In each team of the last merge, one member reduces the team's share of a slice, and relays it to the owner."""
    plan, [(teams, depths, *_)] = Plan(), merges[-1]
    members = sorted(next(team for team in teams if rank in team.position).ranks)
    piece = max(1, topology.chunk_bytes // topology.size // elements.item_bytes)

    def relay(team: Sequence[int], owner: int) -> int:
        return owner if min(team) <= owner <= max(team) else min(team) + owner % len(team)

    def buffer(partial: bool) -> Place:
        return plan.scratch(piece * elements.bytes_of(partial))._replace(partial=partial)

    relays = [relay(members, owner) for owner in range(topology.size)]
    served = [owner for owner in range(topology.size) if relays[owner] == rank]
    shares = {(owner, member): buffer(False) for owner in served for member in members if member != rank}
    partials = {owner: buffer(True) for owner in served if len(members) > 1}
    arrivals = {team: buffer(len(team.ranks) > 1) for team in teams if rank not in team.position}
    for pieces in turns(plan, slices, piece * elements.item_bytes):
        counts = [size // elements.item_bytes for _, size in pieces]
        for owner, (offset, size) in enumerate(pieces):
            if relays[owner] != rank:
                plan.send(relays[owner], INPUT.at(offset), size)
        for (owner, member), place in shares.items():
            plan.receive(member, place, pieces[owner].size)
        plan.end_round()
        ready = {owner: partials.get(owner, INPUT.at(pieces[owner].offset)) for owner in served}
        for owner, target in partials.items():
            places = [shares.get((owner, member), INPUT.at(pieces[owner].offset)) for member in members]
            plan.reduce([target], _at_depths(places, leaf_depths(len(members))), counts[owner])
        for owner, place in ready.items():
            if owner != rank:
                plan.send(owner, place, counts[owner] * elements.bytes_of(place.partial))
        for team, place in arrivals.items():
            plan.receive(relay(team.ranks, rank), place, counts[rank] * elements.bytes_of(place.partial))
        plan.end_round()
        operands = _at_depths([arrivals.get(team, ready[rank]) for team in teams], depths)
        plan.reduce([OUTPUT.at(pieces[rank].offset - slices[rank].offset)], operands, counts[rank])
    return plan


def _at_depths(places: Sequence[Place], depths: Sequence[int]) -> list[Place]:
    return [place._replace(depth=depth) for place, depth in zip(places, depths, strict=True)]


@lru_cache(maxsize=64)
def _merge_stages(topology: Topology, algorithm: Algorithm) -> list[list[Merge]]:
    def on_one_host(ranks: range) -> bool:
        return not topology.one_host and len(set(topology.hosts[ranks.start : ranks.stop])) == 1

    def up_to(size: int) -> Callable[[range], bool]:
        return lambda ranks: len(ranks) <= size or on_one_host(ranks)

    powers = {Algorithm.FLAT: 0, Algorithm.BY_HOST: 1, Algorithm.DOUBLING: topology.size.bit_length()}[algorithm]
    return merge_levels(topology.size, [up_to(1 << power) for power in range(powers)])


@lru_cache(maxsize=64)
def _stages(topology: Topology, algorithm: Algorithm, root: int | None, has_wide_partials: bool) -> Stages:
    merges = _merge_stages(topology, algorithm)
    *earlier, [last] = merges
    everyone = last.union
    if root is not None:
        return Stages(merges, [[Spread(everyone, Team([root]))]])
    # After earlier merges, a swap sends partial values where a spread sends finished ones. Wide ones would add bytes.
    if len(last.parts) == 2 and not (earlier and has_wide_partials):
        return Stages([*earlier, as_swap(last)], _spreads_back(earlier))
    if algorithm is not Algorithm.BY_HOST:
        return Stages(merges, _spreads_back(merges))
    # Results need not follow the tree, so they reach each host once even if its ranks are no subtree.
    hosts = [Team(sorted(ranks, key=everyone.position.__getitem__)) for ranks in topology.ranks_by_host.values()]
    within_hosts = [Spread(host, Team([rank])) for host in hosts for rank in host.ranks]
    return Stages(merges, [[Spread(everyone, host) for host in hosts], within_hosts])


def _spreads_back(merges: Sequence[Sequence[Merge]]) -> list[list[Spread]]:
    return [[Spread(merge.union, part) for merge in stage for part in merge.parts] for stage in merges[::-1]]
