"""Reductions and broadcasts in a large group, along the edges of its `Cube`.

At each level, from the lowest up, two corners join the values of their blocks, which evaluates the reduction tree. At
the first levels they also *split* their part of the array, and each keeps half. The halves are joined again at the
end, from the highest such level down. So most bytes cross the lowest levels, whose ranks tend to share a host.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from eagermesh.collectives.algorithms.cube import Cube
from eagermesh.collectives.algorithms.pipeline import Elements, Holding
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan
from eagermesh.collectives.algorithms.slices import Span, turns
from eagermesh.collectives.algorithms.topology import Topology

# The elements of a chunk that a corner looks after once it has passed this many levels.
_Parts: TypeAlias = Callable[[int, int], range]


class _Stage(NamedTuple):
    """What one level does to the first chunk."""

    transfers: Plan
    afterwards: Plan


def reduce_to(topology: Topology, rank: int, elements: Elements, root: int | None) -> Plan:
    """With no root, every rank gets the result."""
    cube, plan = Cube(topology.size), Plan()
    merger, splits = _Merger(cube, rank, elements, plan), _splits(topology, elements.size)
    output = Holding(OUTPUT, 0, elements.item_bytes)

    def is_wanted(corner: int, level: int) -> bool:
        if level < splits:
            return True
        if root is None:
            return level < cube.levels - 1 or corner < cube.size
        return (corner ^ root) % (2 << level) >> splits == 0

    def stages_for(length: int) -> list[_Stage]:
        parts = _halves(length, splits)
        stages = merger.merge(parts, output._replace(place=INPUT), output if root in (None, rank) else None, is_wanted)
        for level in reversed(range(splits)):
            if root is None:
                stages.append(_share(cube, rank, level, parts, output, None))
            else:
                stages.append(merger.collect(level, parts, root))
        return stages

    return _overlapped(plan, stages_for, elements, topology.chunk_bytes)


def broadcast(topology: Topology, rank: int, root: int, size: int) -> Plan:
    """As a reduction in which only the root has a value."""
    cube, splits = Cube(topology.size), _splits(topology, size)
    array = Holding(INPUT if rank == root else OUTPUT, 0, 1)

    def stages_for(length: int) -> list[_Stage]:
        parts, stages = _halves(length, splits), []
        for level in range(cube.levels):
            stages.append(stage := _Stage(Plan(), Plan()))
            for corner, other, peer in cube.edges_of(rank, level):
                if corner >> level == root >> level:
                    stage.transfers.send(peer, *array.span(parts(other, level + 1)))
                elif other >> level == root >> level:
                    stage.transfers.receive(peer, *array.span(parts(corner, level + 1)))
        stages += [_share(cube, rank, level, parts, array, root) for level in reversed(range(splits))]
        if rank == root:
            stages[-1].afterwards.copy(OUTPUT, INPUT, length)
        return stages

    return _overlapped(Plan(), stages_for, Elements(size, 1, 1), topology.chunk_bytes)


def reduce_scatter(topology: Topology, rank: int, elements: Elements, slices: Sequence[Span]) -> Plan:
    """Each turn lays out a piece of every rank's slice, in an order in which every level keeps one run of them."""
    cube, plan, item_bytes = Cube(topology.size), Plan(), elements.item_bytes
    merger, owners = _Merger(cube, rank, elements, plan), [cube.reversed(each) for each in range(2 * cube.half)]
    piece = max(1, topology.chunk_bytes // sum(size > 0 for _, size in slices) // item_bytes) * item_bytes
    laid_out = Holding(plan.scratch(sum(min(piece, size) for _, size in slices)), 0, item_bytes)

    def part(starts: Sequence[int], corner: int, levels: int) -> range:
        position = cube.reversed(corner % (1 << levels))
        return range(starts[position], starts[position + (len(owners) >> levels)])

    for pieces in turns(plan, slices, piece):
        ordered = [pieces[owner] if owner < cube.size else Span(0, 0) for owner in owners]
        starts = list(itertools.accumulate((size // item_bytes for _, size in ordered), initial=0))
        for start, (offset, size) in zip(starts, ordered, strict=False):
            plan.copy(laid_out.place.at(start * item_bytes), INPUT.at(offset), size)
        output = Holding(OUTPUT.at(pieces[rank].offset - slices[rank].offset), starts[owners[rank]], item_bytes)
        for transfers, afterwards in merger.merge(partial(part, starts), laid_out, output, lambda *_: True):
            plan.steps += transfers.steps
            plan.end_round()
            plan.steps += afterwards.steps
    return plan


def _splits(topology: Topology, size: int) -> int:
    """How many levels split. Each costs a further round, which is not worth it for a short part."""
    halves = min(size, topology.chunk_bytes) // topology.limits.shortest_half
    return min(Cube(topology.size).levels, max(0, halves.bit_length() - 1))


def _halves(length: int, splits: int) -> _Parts:
    @cache
    def part(lowest_bits: int, levels: int) -> range:
        if not levels:
            return range(length)
        is_right, lower_bits = divmod(lowest_bits, 1 << levels - 1)
        whole = part(lower_bits, levels - 1)
        return whole[len(whole) // 2 :] if is_right else whole[: len(whole) // 2]

    return lambda corner, levels: part(corner % (1 << min(levels, splits)), min(levels, splits))


def _share(cube: Cube, rank: int, level: int, parts: _Parts, array: Holding, root: int | None) -> _Stage:
    """Joins finished halves. A corner with no rank needs none, since its player gets the same ones.

    Neither does a corner through which the root's whole part has already passed.
    """

    def lacks(corner: int) -> bool:
        return corner < cube.size and (root is None or corner >> level != root >> level)

    stage = _Stage(Plan(), Plan())
    for corner, other, peer in cube.edges_of(rank, level):
        if lacks(other):
            stage.transfers.send(peer, *array.span(parts(corner, level + 1)))
        if lacks(corner):
            stage.transfers.receive(peer, *array.span(parts(other, level + 1)))
    return stage


class _Merger:
    """Follows one chunk through the levels. The longest chunk must come first, since it sizes the buffers.

    A stage leaves its result in a buffer of its own, and fills that only after its round, because during the round the
    next stage is still sending the chunk before from there.
    """

    def __init__(self, cube: Cube, rank: int, elements: Elements, plan: Plan) -> None:
        self._cube, self._rank, self._elements, self._plan = cube, rank, elements, plan
        self._buffers: dict[tuple[str, int, int], Place] = {}
        self._held: dict[int, Holding] = {}  # by corner

    def merge(
        self, parts: _Parts, source: Holding, output: Holding | None, is_wanted: Callable[[int, int], bool]
    ) -> list[_Stage]:
        """`is_wanted(corner, level)` says whether anything needs what that corner would make at that level."""
        cube, stages = self._cube, []
        self._held = {self._rank: source}
        for level in range(cube.levels):
            stages.append(stage := _Stage(Plan(), Plan()))
            for corner, other, peer in cube.edges_of(self._rank, level):
                if cube.ranks_in(corner, level) and is_wanted(other, level):
                    stage.transfers.send(peer, *self._held[corner].span(parts(other, level + 1)))
            self._held = {
                corner: self._join(stage, corner, level, parts(corner, level + 1), output)
                for corner in cube.corners_of(self._rank)
                if is_wanted(corner, level) and cube.ranks_in(corner, level + 1)
            }
        return stages

    def collect(self, level: int, parts: _Parts, root: int) -> _Stage:
        """Joins finished halves at the corner that is nearer to the root."""
        stage, held, self._held = _Stage(Plan(), Plan()), self._held, {}
        for corner, own in held.items():
            other = corner ^ 1 << level
            peer, mine, theirs = self._cube.player(other), parts(corner, level + 1), parts(other, level + 1)
            if corner >> level != root >> level:
                if peer != self._rank:
                    stage.transfers.send(peer, *own.span(mine))
            elif corner == root:
                self._held[corner] = own
                if peer != self._rank:
                    stage.transfers.receive(peer, *own.span(theirs))
            else:
                arrival = held.get(other) or self._receive(stage, ("half", other, level), theirs, False)
                self._held[corner] = whole = self._buffer(("whole", corner, level), parts(corner, level), False)
                for holding, part in ((own, mine), (arrival, theirs)):
                    stage.afterwards.copy(whole.span(part)[0], *holding.span(part))
        return stage

    def _join(self, stage: _Stage, corner: int, level: int, part: range, output: Holding | None) -> Holding:
        cube, is_last = self._cube, level == self._cube.levels - 1
        operands = [
            self._held.get(each) or self._receive(stage, ("operand", each, level), part, len(ranks) > 1)
            for each in (corner & ~(1 << level), corner | 1 << level)
            if (ranks := cube.ranks_in(each, level))
        ]
        if len(operands) == 1 and operands[0].place == INPUT:
            return operands[0]
        is_partial = not is_last and len(cube.ranks_in(corner, level + 1)) > 1
        result = output if is_last and output else self._buffer(("result", corner, level), part, is_partial)
        if len(operands) == 1:
            stage.afterwards.copy(result.span(part)[0], *operands[0].span(part))
        else:
            sources = [operand.span(part)[0]._replace(depth=1) for operand in operands]
            stage.afterwards.reduce([result.span(part)[0]], sources, len(part))
        return result

    def _receive(self, stage: _Stage, key: tuple[str, int, int], part: range, is_partial: bool) -> Holding:
        """The key is a purpose, the corner that sends, and the level."""
        arrival = self._buffer(key, part, is_partial)
        stage.transfers.receive(self._cube.player(key[1]), *arrival.span(part))
        return arrival

    def _buffer(self, key: tuple[str, int, int], part: range, is_partial: bool) -> Holding:
        item_bytes = self._elements.bytes_of(is_partial)
        if key not in self._buffers:
            self._buffers[key] = self._plan.scratch(len(part) * item_bytes)._replace(partial=is_partial)
        return Holding(self._buffers[key], part.start, item_bytes)


def _overlapped(plan: Plan, stages_for: Callable[[int], list[_Stage]], elements: Elements, chunk_bytes: int) -> Plan:
    """Chunk c passes stage s in round c + s, as in `pipeline.py`. `stages_for` takes a chunk's length."""
    stages_for, chunk_length = cache(stages_for), chunk_bytes // elements.item_bytes
    depth = len(stages_for(min(chunk_length, elements.length)))
    repeats = max(0, elements.length // chunk_length - depth)
    whole = range(elements.length - repeats * chunk_length)
    chunks = [whole[start : start + chunk_length] for start in whole[::chunk_length]]
    for round_number in range(len(chunks) + depth - 1):
        first_step, afterwards = len(plan.steps), Plan()
        # Later stages go first: they read buffers that earlier ones are about to fill with the next chunk.
        for index in range(max(0, round_number - depth + 1), min(len(chunks), round_number + 1)):
            offset = chunks[index].start * elements.item_bytes
            stage = stages_for(len(chunks[index]))[round_number - index]
            for target, steps in ((plan, stage.transfers.steps), (afterwards, stage.afterwards.steps)):
                target.steps += [step.moved(offset) for step in steps] if offset else steps
        plan.end_round()
        plan.steps += afterwards.steps
        if repeats and round_number == depth - 1:
            plan.repeat_since(first_step, repeats, chunk_length * elements.item_bytes)
    return plan
