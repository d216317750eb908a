"""The algorithms of scan and exscan, which combine the ranks' values from left to right."""

from collections.abc import Sequence

from eagermesh.collectives.algorithms import relaying
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.algorithms.pipeline import Elements
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan, Recipe
from eagermesh.collectives.algorithms.slices import Span, end_to_end, turns
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.native.codes import Space


def scan(topology: Topology, rank: int, elements: Elements, identity: bytes | None) -> Recipe:
    """With an identity, which is one element for rank 0 to repeat, each rank's result leaves its own value out."""
    algorithm, size = choose(topology, elements.size), topology.size
    if algorithm is Algorithm.ATTACHED:
        values = [Place(Space.ATTACHED, each) for each in range(rank + 1)] if size > 1 else [INPUT]
        return Recipe(_combine_all(Plan(), values, elements, identity), attaches=size > 1)
    if algorithm is Algorithm.CUBE and size * elements.size <= topology.limits.piece:
        plan, spans = Plan(), end_to_end([elements.size] * size)
        gathered = plan.scratch(size * elements.size)
        relaying.all_gather(plan, topology, rank, spans, gathered)
        return Recipe(_combine_all(plan, [gathered.at(offset) for offset, _ in spans[: rank + 1]], elements, identity))
    return Recipe(_along_the_ranks(topology, rank, elements, identity))


def _combine_all(plan: Plan, values: Sequence[Place], elements: Elements, identity: bytes | None) -> Plan:
    """The values are those of the ranks up to this one."""
    prefix, count = values[0], len(values) - (identity is not None)
    if identity and not count:
        plan.fill(OUTPUT, identity, elements.size)
    elif count == 1:
        plan.copy(OUTPUT, prefix, elements.size)
    for value in values[1:count]:
        _combine(plan, OUTPUT, prefix, value, elements.size // elements.item_bytes)
        prefix = OUTPUT
    return plan


def _along_the_ranks(topology: Topology, rank: int, elements: Elements, identity: bytes | None) -> Plan:
    """Each rank adds its value to what the one before has sent, a piece at a time, so that all work at once."""
    plan, is_last, limits = Plan(), rank == topology.size - 1, topology.limits
    piece = min(elements.size, limits.window_piece if topology.window else limits.piece)
    piece = max(1, piece // elements.item_bytes) * elements.item_bytes
    prefix, carried = plan.scratch(piece), plan.scratch(piece)
    if identity and not rank:
        plan.fill(prefix, identity, piece)
    for [(offset, size)] in turns(plan, [Span(0, elements.size)], piece):
        own, result = INPUT.at(offset), OUTPUT.at(offset)
        if rank:
            plan.receive(rank - 1, result if identity and is_last else prefix, size)
            plan.end_round()
        if identity and is_last:
            continue
        onward = (carried if identity else result) if rank else own
        if rank:
            _combine(plan, onward, prefix, own, size // elements.item_bytes)
        if not is_last:
            plan.send(rank + 1, onward, size)
            plan.end_round()
        if identity or not rank:
            plan.copy(result, prefix if identity else own, size)
    return plan


def _combine(plan: Plan, target: Place, left: Place, right: Place, count: int) -> None:
    plan.reduce([target], [left._replace(depth=1), right._replace(depth=1)], count)
