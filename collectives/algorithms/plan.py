"""A plan is the list of steps that one rank takes in one collective, once the opening has agreed.

A *place* is where some bytes start: in one of the call's input or output arrays, in scratch memory, or in what a
rank attached to the opening. Sends and receives gather into a *round*, which the next AWAIT completes. Plans name
ranks and places, and know nothing of transports.
"""

import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from eagermesh.native.codes import HERE, Action, Space

CACHE_LINE = 64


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

    def moved(self, offset: int) -> "Step":
        targets, sources = (
            [place.at(offset) if place.space <= Space.OUTPUT else place for place in places]
            for places in (self.targets, self.sources)
        )
        return Step(self.action, self.peer, self.length, targets, sources)


class Loop(NamedTuple):
    """Keeps a plan short for an array of any length. Each repeat moves all later INPUT and OUTPUT places along."""

    start: int = 0  # positions among the steps
    stop: int = 0
    repeats: int = 0
    stride: int = 0


INPUT, OUTPUT = Place(Space.INPUT), Place(Space.OUTPUT)


class Plan:
    """Steps of no length are left out."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        self.loop = Loop()
        self.early_steps = self.steps_to_skip = 0  # see `signal_with_opening`
        # The plan ends while peers may still read this rank's windows, so each pair then trades its two. A rank next
        # writes where it has just read, which its cache already owns.
        self.trades_windows = False
        self._signals: Place | None = None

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

    def fill(self, target: Place, item: bytes, size: int) -> None:
        """Repeats the item over that many bytes."""
        if len(set(item)) == 1:
            self._add(Step(Action.FILL, item[0], size, (target,)))
            return
        for offset, byte in enumerate(item[:size]):
            self._add(Step(Action.FILL, byte, 1, (target.at(offset),)))
        done = len(item)
        while done < size:
            self.copy(target.at(done), target, min(done, size - done))
            done *= 2

    def reduce(self, targets: Sequence[Place], sources: Sequence[Place], count: int) -> None:
        """The sources' depths must make a full binary tree, so each of two has depth 1. See `teams.leaf_depths`."""
        self._add(Step(Action.REDUCE, HERE, count, targets, sources))

    def finish_direct(self, peers_used: Iterable[int], peers_using_ours: Iterable[int]) -> None:
        """Ends a direct plan: tells the peers whose arrays this rank used, and waits for those that use its own."""
        peers_used = list(peers_used)
        self.steps += [Step(Action.CONFIRM, peer) for peer in peers_used]
        self.signal(peers_used, peers_using_ours)

    def signal(self, told: Iterable[int], awaited: Iterable[int]) -> None:
        """A round that only says how far this rank has come."""
        self._signals = self._signals or self.scratch(2)
        for peer in told:
            self.send(peer, self._signals, 1)
        for peer in awaited:
            self.receive(peer, self._signals.at(1), 1)
        self.end_round()

    def signal_with_opening(self, peers: Sequence[int]) -> None:
        """The steps so far only fill this rank's windows. An engine may run them before the opening, and skip this."""
        self.early_steps = len(self.steps)
        self.signal(peers, peers)
        self.steps_to_skip = len(self.steps)

    def repeat_since(self, start: int, repeats: int, stride: int) -> None:
        self.loop = Loop(start, len(self.steps), repeats, stride)

    def unrolled(self) -> Iterator[Step]:
        start, stop, repeats, stride = self.loop
        yield from self.steps[:stop]
        for repeat in range(1, repeats + 1):
            yield from (step.moved(repeat * stride) for step in self.steps[start:stop])
        yield from (step.moved(repeats * stride) for step in self.steps[stop:])

    def encode(self) -> bytes:
        """The form that the native module reads: int64 words."""
        words = array.array("q", [self.scratch_bytes, *self.loop, self.early_steps, self.steps_to_skip])
        words.append(self.trades_windows)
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

    streamed: Plan  # moves bytes through lanes and their windows
    direct: Plan | None = None  # uses the peers' arrays in place, and is preferred if they are all shared arrays
    always_direct: bool = False  # or even if they are not
    attaches: bool = False  # this rank's inputs travel with its record
