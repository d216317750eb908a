"""A plan is the list of steps that one rank takes in one collective, once the opening has agreed.

A *place* is where some bytes start: in one of the call's input or output arrays, in scratch memory, or in what a
rank attached to the opening. Sends and receives gather into a *round*, which the next AWAIT completes. Plans name
ranks and places, and know nothing of transports.
"""

import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

HERE = -1
CACHE_LINE = 64


class Space(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    ATTACHED = 3  # indexed by rank


class Action(IntEnum):
    SEND = 0
    RECEIVE = 1
    AWAIT = 2
    COPY = 3
    REDUCE = 4
    CONFIRM = 5  # that the peer was still in this call when its memory was read


class Place(NamedTuple):
    space: Space
    which: int = 0
    offset: int = 0
    owner: int = HERE  # a direct plan may name a peer's arrays
    partial: bool = False  # holds an inner value of a reduction: not divided or rounded yet
    depth: int = 0  # of this operand in the reduction's tree, whose leaves come left to right

    def at(self, offset: int) -> "Place":
        return Place(self.space, self.which, self.offset + offset, self.owner, self.partial, self.depth)


class Step(NamedTuple):
    action: Action
    peer: int = HERE
    length: int = 0  # elements for REDUCE, and bytes otherwise
    targets: Sequence[Place] = ()
    sources: Sequence[Place] = ()


INPUT, OUTPUT = Place(Space.INPUT), Place(Space.OUTPUT)


class Plan:
    """Steps of no length are left out."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch_bytes = 0

    def scratch(self, size: int) -> Place:
        place = Place(Space.SCRATCH, offset=self.scratch_bytes)
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        return place

    def send(self, peer: int, source: Place, size: int) -> None:
        self._add(Step(Action.SEND, peer, size, sources=(source,)))

    def receive(self, peer: int, target: Place, size: int) -> None:
        self._add(Step(Action.RECEIVE, peer, size, targets=(target,)))

    def end_round(self) -> None:
        if self.steps and self.steps[-1].action in (Action.SEND, Action.RECEIVE):
            self.steps.append(Step(Action.AWAIT))

    def copy(self, target: Place, source: Place, size: int) -> None:
        self._add(Step(Action.COPY, HERE, size, (target,), (source,)))

    def reduce(self, targets: Sequence[Place], sources: Sequence[Place], count: int) -> None:
        self._add(Step(Action.REDUCE, HERE, count, targets, sources))

    def part_from(self, visited: Iterable[int], visitors: Iterable[int]) -> None:
        """Ends a direct plan: tells the peers whose arrays this rank used, and waits for those that use its own."""
        visited = list(visited)
        self.steps += [Step(Action.CONFIRM, peer) for peer in visited]
        signal = self.scratch(1)
        for peer in visited:
            self.send(peer, signal, 1)
        for peer in visitors:
            self.receive(peer, self.scratch(1), 1)
        self.end_round()

    def encode(self) -> bytes:
        """The form that the native module reads: int64 words."""
        words = array.array("q", [self.scratch_bytes])
        for action, peer, length, targets, sources in self.steps:
            words.extend((action, peer, length, len(targets), len(sources)))
            for place in (*targets, *sources):
                words.extend(place)
        return words.tobytes()

    def _add(self, step: Step) -> None:
        if step.length:
            self.steps.append(step)


class Recipe(NamedTuple):
    """What an algorithm hands to an engine."""

    streamed: Plan  # moves bytes over lanes only
    direct: Plan | None = None  # uses the peers' arrays in place, and is preferred if they can be reached
    attaches: bool = False  # this rank's inputs travel with its record
