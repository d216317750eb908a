"""Turns stages of merges and spreads into one rank's plan.

The array is cut into chunks. Chunk c passes stage s in round c + s, so all stages work at once, and scratch
memory is that of one chunk however long the array is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan
from eagermesh.collectives.algorithms.teams import Merge, Spread, Team
from eagermesh.native.codes import Space


class Elements(NamedTuple):
    length: int
    item_bytes: int
    partial_item_bytes: int

    @property
    def size(self) -> int:
        return self.length * self.item_bytes

    @property
    def has_wide_partials(self) -> bool:
        return self.partial_item_bytes > self.item_bytes

    def bytes_of(self, partial: bool) -> int:
        return self.partial_item_bytes if partial else self.item_bytes


class Stages(NamedTuple):
    merges: Sequence[Sequence[Merge]]
    spreads: Sequence[Sequence[Spread]]


class Holding(NamedTuple):
    """Where a rank keeps its slice of a chunk: element `first` of the chunk is at `place`."""

    place: Place
    first: int
    item_bytes: int

    def span(self, part: range) -> tuple[Place, int]:
        return self.place.at((part.start - self.first) * self.item_bytes), len(part) * self.item_bytes


def plan_pipeline(rank: int, stages: Stages, elements: Elements, chunk_length: int, has_output: bool = True) -> Plan:
    builder = _Builder(rank, elements, min(chunk_length, elements.length), has_output)
    merges = [next(merge for merge in stage if rank in merge.union.position) for stage in stages.merges]
    spreads = [
        [spread for spread in stage if rank in spread.source.position or rank in spread.target.position]
        for stage in stages.spreads
    ]
    depth = len(merges) + len(spreads)
    # Once every stage is busy, rounds differ only in their offsets. One of them is written, and repeated.
    repeats = max(0, elements.length // chunk_length - depth)
    whole = range(elements.length - repeats * chunk_length)
    chunks = [whole[start : start + chunk_length] for start in whole[::chunk_length]]
    holdings = [Holding(INPUT, -chunk.start, elements.item_bytes) for chunk in chunks]
    for round_number in range(len(chunks) + depth - 1):
        first_step = len(builder.plan.steps)
        # Later stages go first: they read scratch that earlier ones are about to fill with the next chunk.
        for stage in reversed(range(max(0, round_number - len(chunks) + 1), min(depth, round_number + 1))):
            index = round_number - stage
            if stage < len(merges):
                last = stage == len(merges) - 1
                holdings[index] = builder.merge(stage, merges[stage], chunks[index], holdings[index], last)
            else:
                holdings[index] = builder.spread(spreads[stage - len(merges)], chunks[index], holdings[index])
        builder.end_round()
        if repeats and round_number == depth - 1:
            builder.plan.repeat_since(first_step, repeats, chunk_length * elements.item_bytes)
    return builder.plan


class _Builder:
    def __init__(self, rank: int, elements: Elements, longest_chunk: int, has_output: bool) -> None:
        self.plan = Plan()
        self._after_round = Plan()
        self._rank, self._elements, self._longest_chunk, self._has_output = rank, elements, longest_chunk, has_output
        self._scratch: dict[tuple[int, int], Place] = {}

    def end_round(self) -> None:
        self.plan.end_round()
        self.plan.steps += self._after_round.steps
        self._after_round = Plan()

    def merge(self, stage: int, merge: Merge, chunk: range, held: Holding, last: bool) -> Holding:
        rank, count = self._rank, len(chunk)
        mine = merge.union.slice_of(rank, count)
        if len(merge.union.ranks) == 1 and not merge.twin:
            return held
        operands = []
        for number, (team, depth) in enumerate(zip(merge.parts, merge.depths, strict=True)):
            if rank in team.position:
                self._send(team, merge.twin or merge.union, count, held)
            holders = list(team.holders(mine, count))
            operand = held
            if holders != [(rank, mine)]:
                operand = self._buffer((stage, number), merge.union, mine, partial=len(team.ranks) > 1)
                for holder, part in holders:
                    if holder == rank:
                        self._after_round.copy(operand.span(part)[0], *held.span(part))
                    else:
                        self.plan.receive(holder, *operand.span(part))
            operands.append(operand.span(mine)[0]._replace(depth=depth))
        if last and self._has_output:
            result = self._output(chunk)
        else:
            result = self._buffer((stage, len(operands)), merge.union, mine, partial=not last)
        target, size = result.span(mine)
        if len(operands) == 1:
            self._after_round.copy(target, operands[0], size)
        else:
            self._after_round.reduce([target], operands, len(mine))
        return result

    def spread(self, spreads: Sequence[Spread], chunk: range, held: Holding) -> Holding:
        rank, count, output = self._rank, len(chunk), self._output(chunk)
        result = held
        for source, target in spreads:
            if rank in source.position:
                self._send(source, target, count, held)
            if rank not in target.position:
                continue
            result = output
            for holder, part in source.holders(target.slice_of(rank, count), count):
                if holder != rank:
                    self.plan.receive(holder, *output.span(part))
                elif held.place.space != Space.OUTPUT:
                    self._after_round.copy(output.span(part)[0], *held.span(part))
        return result

    def _send(self, source: Team, target: Team, count: int, held: Holding) -> None:
        for receiver, part in target.holders(source.slice_of(self._rank, count), count):
            if receiver != self._rank:
                self.plan.send(receiver, *held.span(part))

    def _output(self, chunk: range) -> Holding:
        return Holding(OUTPUT, -chunk.start, self._elements.item_bytes)

    def _buffer(self, key: tuple[int, int], team: Team, part: range, partial: bool) -> Holding:
        item_bytes = self._elements.bytes_of(partial)
        if key not in self._scratch:
            longest_slice = -(-self._longest_chunk // len(team.ranks))
            self._scratch[key] = self.plan.scratch(longest_slice * item_bytes)._replace(partial=partial)
        return Holding(self._scratch[key], part.start, item_bytes)
