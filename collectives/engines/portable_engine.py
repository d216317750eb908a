"""Runs openings and plans in plain Python, over sockets. It speaks the same bytes as native/engine/engine.c."""

import select
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagermesh.collectives.algorithms import arithmetic
from eagermesh.collectives.algorithms.opening import Leg
from eagermesh.collectives.algorithms.plan import Place, Recipe, Step
from eagermesh.collectives.engines import bundles
from eagermesh.collectives.engines.bundles import padded
from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.core.dtypes import DTYPES, Array, bytes_of
from eagermesh.core.telemetry import metrics
from eagermesh.links.portable_lane import Lane, sleep_on
from eagermesh.native.codes import REDUCTIONS, Action, Space

_HEADER = struct.Struct("<IIII")  # sizes of the record and its signature, call number, group
_LONGEST_RECORD = 64 << 20
_LONGEST_BUNDLE = 1 << 30

# The buffers still to fill or send, for each (peer, direction). The next is asked for when the last is done.
_Flows = dict[tuple[int, int], Iterator[memoryview]]


class PreparedCall(NamedTuple):
    signature: bytes
    recipe: Recipe
    dtype: int
    reduction: int


class Engine:
    def __init__(
        self,
        rank: int,
        group: int,
        lanes: Sequence[Any],
        legs: Sequence[Leg],
        arena: tuple[int, int],
        on_wait: Callable[[bytes, float, object, tuple[int, ...]], None],
        on_miss: Callable[..., Any],
        on_failure: Callable[[BaseException], Any],
        on_unlinked: Callable[[bytes, float, object, set[int]], dict[int, Lane]] | None = None,
    ) -> None:
        self._rank, self._group, self._legs, self._on_wait, self._on_miss = rank, group, legs, on_wait, on_miss
        self._lanes: list[Lane] = list(lanes)
        self._unlinked = {peer for peer, lane in enumerate(lanes) if lane is None and peer != rank}
        self._on_unlinked = on_unlinked
        self.number = self.finished = self.claims = self.caller = 0
        # Only the native engine repeats calls without Python, which is what these describe and control.
        self.busy = self.overlapped = False
        self.busy_thread, self.busy_name, self.callback = 0, None, None
        self._signature, self._began, self._next_tick = b"", 0.0, 0.0
        self._tally = metrics.new_tally()

    def count_into(self, tally: Array) -> None:
        self._tally = tally

    def call(self, *arguments: object) -> Any:
        return self._on_miss(*arguments, None)

    def remember(self, *call: object) -> None:
        """There is no shorter way to run a call here."""

    def stop(self) -> None:
        """Nothing is kept between calls."""

    def run(
        self, call: PreparedCall, inputs: Sequence[Array], outputs: Sequence[Array], continues: bool
    ) -> list[tuple[bytes, bytes]] | None:
        self.number += not continues
        self.finished = self.number - 1
        self._signature, self._began = call.signature, time.monotonic()
        self._next_tick = self._began
        records = self._open(call, inputs)
        if any(signature != call.signature for signature, _ in records):
            return [(signature, bytes(attachment)) for signature, attachment in records]
        memory = {
            Space.INPUT: [bytes_of(array) for array in inputs],
            Space.OUTPUT: [bytes_of(array) for array in outputs],
            Space.SCRATCH: [np.empty(call.recipe.streamed.scratch_bytes, np.uint8).data],
            Space.ATTACHED: [attachment for _, attachment in records],
        }
        if self._unlinked:
            self._link_peers(call)
        self._run_steps(call, memory)
        return None

    def _link_peers(self, call: PreparedCall) -> None:
        """The ranks have agreed on the call by now, so each of those peers is asking for the same link."""
        transfers = (step for step in call.recipe.streamed.steps if step.action in (Action.SEND, Action.RECEIVE))
        if self._on_unlinked and (peers := self._unlinked.intersection(step.peer for step in transfers)):
            for peer, lane in self._on_unlinked(self._signature, self._began, None, peers).items():
                self._lanes[peer] = lane
            self._unlinked -= peers

    def _open(self, call: PreparedCall, inputs: Sequence[Array]) -> list[tuple[bytes, memoryview]]:
        attachment = b"".join(map(bytes_of, inputs)) if call.recipe.attaches else b""
        if self._legs and not self._legs[0].ranks:
            return self._swap_bundles(bundles.Run(range(self._rank, self._rank + 1), call.signature, attachment))
        records = {self._rank: self._record(call.signature, attachment)}
        flows: _Flows = {}
        for leg in self._legs:
            if leg.sends:
                flows[leg.peer, select.POLLOUT] = iter([memoryview(b"".join(records[rank] for rank in leg.ranks))])
            else:
                flows[leg.peer, select.POLLIN] = self._receive_records(leg.ranks, records, _LONGEST_RECORD)
            if leg.ends_round:
                self._run_round(flows)
        return [self._split(records[rank]) for rank in range(len(self._lanes))]

    def _swap_bundles(self, own: bundles.Run) -> list[tuple[bytes, memoryview]]:
        runs, size = [own], len(self._lanes)
        arrivals: dict[int, bytearray] = {}
        flows: _Flows = {}
        for leg in self._legs:
            if leg.sends:
                flows[leg.peer, select.POLLOUT] = iter([memoryview(self._record(b"", bundles.encode(runs)))])
            else:
                flows[leg.peer, select.POLLIN] = self._receive_records([leg.peer], arrivals, _LONGEST_BUNDLE)
            if leg.ends_round:
                self._run_round(flows)
                while arrivals:
                    runs = bundles.merge(runs, bytes(arrivals.popitem()[1][_HEADER.size :]), size)
        return bundles.unpack(runs, size)

    def _record(self, signature: bytes, attachment: bytes) -> bytearray:
        body = signature.ljust(padded(len(signature)), b"\0") + attachment
        return bytearray(
            _HEADER.pack(_HEADER.size + len(body), len(signature), self.number % (1 << 32), self._group) + body
        )

    def _receive_records(
        self, ranks: Iterable[int], records: dict[int, bytearray], longest: int
    ) -> Iterator[memoryview]:
        for rank in ranks:
            header = bytearray(_HEADER.size)
            yield memoryview(header)
            size, signature_size, number, group = _HEADER.unpack(header)
            if (number, group) != (self.number % (1 << 32), self._group):
                raise ConnectionAbortedError("a peer sent the header of another group or call")
            if not _HEADER.size + padded(signature_size) <= size <= longest:
                raise ConnectionAbortedError("a peer sent a header with impossible sizes")
            records[rank] = header.ljust(size, b"\0")
            yield memoryview(records[rank])[_HEADER.size :]

    @staticmethod
    def _split(record: bytearray) -> tuple[bytes, memoryview]:
        body, size = memoryview(record)[_HEADER.size :], _HEADER.unpack_from(record)[1]
        return bytes(body[:size]), body[padded(size) :]

    def _run_round(self, flows: _Flows) -> None:
        left = {key: memoryview(b"") for key in flows}
        while left:
            moved = 0
            for key in list(left):
                peer, event = key
                if left[key]:
                    count = self._lanes[peer].move(left[key], event)
                    left[key], moved = left[key][count:], moved + count
                if not left[key]:
                    moved += 1
                    if (following := next(flows[key], None)) is None:
                        del left[key]
                    else:
                        left[key] = following
            if not moved:
                began = time.monotonic_ns()
                sleep_on([(self._lanes[peer], event) for peer, event in left], TICK_SECS)
                waited = time.monotonic_ns() - began
                self._tally[metrics.NANOSECONDS_WAITED] += waited
            if left and time.monotonic() - self._next_tick >= TICK_SECS:
                self._on_wait(self._signature, self._began, None, () if moved else tuple(peer for peer, _ in left))
                self._next_tick = time.monotonic()
        flows.clear()

    def _run_steps(self, call: PreparedCall, memory: dict[Space, list[memoryview]]) -> None:
        def view(place: Place, size: int) -> memoryview:
            found = memory[place.space][place.which][place.offset : place.offset + size]
            if len(found) != size:
                raise ConnectionAbortedError("a step lies outside the memory that this rank or a peer supplied")
            return found

        queues: dict[tuple[int, int], deque[memoryview]] = {}
        for step in call.recipe.streamed.unrolled():
            match step.action:
                case Action.SEND | Action.RECEIVE:
                    event = select.POLLOUT if step.action is Action.SEND else select.POLLIN
                    [place] = [*step.targets, *step.sources]
                    queues.setdefault((step.peer, event), deque()).append(view(place, step.length))
                case Action.AWAIT:
                    self._run_round({key: iter(queue) for key, queue in queues.items()})
                    queues.clear()
                case Action.COPY:
                    view(step.targets[0], step.length)[:] = view(step.sources[0], step.length)
                case Action.FILL:
                    np.frombuffer(view(step.targets[0], step.length), np.uint8).fill(step.peer)
                case Action.REDUCE:
                    self._reduce(call, step, view)

    def _reduce(self, call: PreparedCall, step: Step, view: Callable[[Place, int], memoryview]) -> None:
        dtype = DTYPES[call.dtype]

        def values(place: Place) -> Array:
            kind = arithmetic.partial_dtype(dtype) if place.partial else dtype
            return np.frombuffer(view(place, step.length * kind.itemsize), kind)

        [target] = step.targets
        operands = [(values(place), place.depth) for place in step.sources]
        reduction = REDUCTIONS[call.reduction]
        values(target)[:] = arithmetic.reduce(operands, reduction, dtype, len(self._lanes), target.partial)
