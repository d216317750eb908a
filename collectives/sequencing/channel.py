"""One ordered sequence of collectives: whose turn it is, how long a call may wait, and what a failure ends."""

import errno
import logging
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from eagermesh.collectives.algorithms import opening
from eagermesh.collectives.calls.session import Kind, Session
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.engines import backend
from eagermesh.collectives.sequencing import callbacks
from eagermesh.collectives.sequencing.turns import Turn, Turns
from eagermesh.collectives.state.rank import RankState
from eagermesh.core.concurrency.deadline import Deadline, checked_seconds
from eagermesh.core.concurrency.pacing import NOTICE_WAIT_SECS
from eagermesh.core.concurrency.shielding import Shield, WatchedDeadline, describe_interrupt
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import AbortedError, Error, InvalidArgumentError, PeerLostError
from eagermesh.core.telemetry import events, metrics
from eagermesh.core.telemetry.timeline import BACKGROUND
from eagermesh.links.lanes import Lane
from eagermesh.links.wire import describe_ending

log = logging.getLogger("eagermesh")

LONGEST_NAME = 1024
TIMEOUT_ADVICE = "pass timeout= or set EAGERMESH_TIMEOUT to wait longer"
_AWAITED_TURN = "its turn behind an earlier call on the same group"

# Filled while a profile is on. A deadline is made where the call is, and goes with it to any other thread or group.
_issued: weakref.WeakKeyDictionary[Deadline, events.Issued] = weakref.WeakKeyDictionary()


class Request(NamedTuple):
    kind: Kind
    variant: Any
    x: Any
    out: Any
    name: Any
    timeout: Any


def is_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= LONGEST_NAME


def overlap_error(request: Request, rank: int) -> AbortedError:
    calls = f"calls named {request.name!r}" if is_name(request.name) else "unnamed calls"
    return AbortedError(
        f"two threads of rank {rank} had {calls} under way on one group, the later being {request.kind.__name__}, "
        "and other ranks may have made them in another order; make them as background calls with a different name= "
        "for each thread, or give each thread its own group from split()"
    )


class Channel:
    def __init__(self, state: RankState, submit: Callable[[Request], callbacks.CollectiveFuture]) -> None:
        self._submit = submit
        self._state, self._lanes = state, state.lanes
        self._roster, self._topology = state.roster, state.layout.topology
        self._deadline: Deadline | None = None
        self.wait: Wait | None = None  # of the last call that waited for long enough to come to Python's attention
        self._is_announced = False  # whether the peers have been told of that wait
        self._broken_since: float | None = None
        self.group: Callable[[], Any] = lambda: None  # a weak reference
        self.key = zlib.crc32(state.key.encode())
        self._engine = backend.Engine(
            self._roster.rank,
            self.key,
            tuple(state.lanes.by_rank.get(rank) for rank in range(self._topology.size)),
            opening.legs_of(self._topology, self._roster.rank),
            state.arena.identity if state.arena else (0, 0),
            self._on_wait,
            self._perform,
            self.fail,
            self._link if state.linker else None,
        )
        self._engine.callback = callbacks.running
        self.turns = Turns(self._engine)
        self._overlap: AbortedError | None = None
        # call(kind, variant, x, out, name, timeout)
        self.call = self._engine.call
        state.finished = lambda: self._engine.finished
        state.hook.add_follower(self)

    @property
    def begun(self) -> int:
        """How many collectives have begun."""
        return self._engine.number

    def profile_changed(self) -> None:
        """The engine's shortcut reports nothing, so during a profile every call goes through Python."""
        hook = self._state.hook
        (self.turns.hold if hook.timeline else self.turns.release)(hook)

    def shut(self) -> None:
        """Sends every later call through Python, which knows why it cannot go on."""
        self.turns.hold(self)

    def close(self) -> None:
        self._engine.stop()

    def after_fork(self) -> None:
        self._engine.stop()

    def deadline_of(self, request: Request) -> Deadline:
        self._state.require_own_process()
        try:
            deadline = self._state.deadline(request.timeout)
        except InvalidArgumentError:  # refused in its turn, so that the peers hear of it
            deadline = self._state.deadline(None)
        if self._state.hook.timeline:
            _issued[deadline] = self._state.hook.issued()
        return deadline

    def _perform(self, *arguments: Any) -> Any:
        """The engine calls this with a request's fields, and then `records`.

        That is None, unless its shortcut has already exchanged signatures and found that they differ.
        """
        *fields, records = arguments
        request = Request(*fields)
        if not records and self._state.tensors.is_recording():
            return self._state.tensors.record(self.group(), request)
        if not records and callbacks.current():
            return self._wait_in_callback(request)
        turn = Turn(request.name if is_name(request.name) else None, threading.get_ident(), blocks_caller=True)
        try:
            deadline = self.deadline_of(request)
            if records:  # the engine's shortcut holds the turn, and has made the opening
                return self._take_part(request, deadline, records)
            if self.turns.blocks(threading.get_ident()):
                raise AbortedError(
                    f"{request.kind.__name__} was called while this thread is inside another collective on the "
                    "group; in a signal handler, set a flag and make the call afterwards"
                )
            self.queue(turn, request)
            return self.perform_in_turn(turn, request, deadline)
        except BaseException as error:
            # An interrupt may have landed anywhere above, even in the clean-up after another error.
            was_cut_short = not isinstance(error, Exception) or not (turn.over or isinstance(error, Error))
            self.turns.remove(turn)
            if was_cut_short and not self._state.inherited:
                self.end(error)
            self._state.note_reported()
            raise

    def _wait_in_callback(self, request: Request) -> Any:
        future = self._submit(request)
        try:
            future.exception()
        except BaseException as interrupt:
            self.fail(interrupt)
        return future.result()

    def queue(self, turn: Turn, request: Request) -> None:
        """The turn must be removed in the end, whatever this raises."""
        if self.turns.add(turn):
            self._overlap = overlap_error(request, self._roster.rank)
            self._engine.overlapped = True  # so that a call inside the shortcut returns no result either
            self.end(self._overlap)

    def perform_in_turn(self, turn: Turn, request: Request, deadline: Deadline) -> Any:
        try:
            self._await_turn(turn, request.kind.__name__, deadline)
            turn.number = self._engine.number + 1
            return self._take_part(request, deadline, None)
        finally:
            self.turns.remove(turn)

    def _await_turn(self, turn: Turn, title: str, deadline: Deadline) -> None:
        wait = None  # most calls have their turn at once, and need none
        try:
            while True:
                if error := self._roster.refusal(title):
                    raise error
                if self.turns.wait(turn):
                    return
                wait = wait or Wait(title, _AWAITED_TURN, deadline, rank=self._roster.rank).begin()
                wait.check()
        except BaseException as error:
            self.fail(error)
        finally:
            if wait:
                wait.end()

    def _take_part(self, request: Request, deadline: Deadline, records: Any) -> Any:
        hook, roster = self._state.hook, self._roster
        if not (timeline := hook.timeline):
            return self._run(request, deadline, records)
        issued, number = _issued.pop(deadline, None) or hook.issued(), self._engine.number + (records is None)
        args = {
            "line": issued.line,
            "group": self.key,
            "number": number,
            "rank": roster.rank,
            "size": len(roster.tasks),
        }
        name = request.kind.__name__ + (f" {request.name}" if is_name(request.name) else "")
        track = "" if issued.thread == threading.get_ident() else BACKGROUND
        with events.lasting(timeline.begin("collective", name, args, track, issued.time)):
            return self._run(request, deadline, records)

    def _run(self, request: Request, deadline: Deadline, records: Any) -> Any:
        kind, variant, x, out, name, timeout = request
        make_tensor = self._state.tensors.make_tensor
        session = Session(self._engine, self.key, self._topology, self._roster, name, make_tensor, deadline, records)
        self._deadline = deadline
        try:
            try:
                self._engine.count_into(tally := metrics.collectives[kind.__name__])
                tally[metrics.CALLS] += not records  # or else the shortcut has counted it
                if name is not None and not is_name(name):
                    raise InvalidArgumentError(
                        f"name must be text of up to {LONGEST_NAME} characters, not {name!r:.80}"
                    )
                if timeout is not None:
                    checked_seconds(timeout, "timeout")
                result = kind(session, variant, x, out)
            except Exception as error:
                if session.owes_opening:
                    session.refuse(kind.__name__, error)
                raise
            if self._overlap:
                raise AbortedError(str(self._overlap))
            session.remember(kind, variant, x, result)
            return result
        except BaseException as error:
            if isinstance(error, Exception) and session.in_step:
                metrics.count_error(error, "collective")
                raise
            self.fail(error)
        finally:
            self._deadline = None
            if session.in_step and not session.owes_opening:
                self._engine.finished = self._engine.number

    def end(self, error: BaseException) -> Error:
        """This rank and its peers may now be at different points, so no later collective can be trusted."""
        if not isinstance(error, Error):
            rank = self._roster.rank
            error = AbortedError(f"rank {rank} was interrupted inside a collective by {describe_interrupt(error)}")
        self._state.end(error)
        return error

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the group's collectives, and raises."""
        if self._overlap and isinstance(error, ConnectionAbortedError):
            error = AbortedError(str(self._overlap))
        cause = self.end(error)
        metrics.count_error(cause, "collective")
        if self.turns.blocks(threading.get_ident()):
            self._state.note_reported()
        if isinstance(error, ConnectionAbortedError):  # the engine's word for a peer that broke the protocol
            raise cause from None
        raise error

    def _link(self, signature: bytes, began: float, timeout: Any, peers: set[int]) -> dict[int, Lane]:
        """The engine calls this for the lanes that a plan of a large group lacks. Raising ends the call."""
        assert self._state.linker
        wait, shield = self._wait_of(signature, began, timeout), Shield[dict[int, Lane]]()

        def obstacle(awaited: Collection[int]) -> Error | None:
            try:
                self._on_wait(signature, began, timeout, tuple(awaited))
            except Error as error:
                return error
            return None

        def link() -> dict[int, Lane]:
            try:
                lanes = linker.lanes("collectives", deadline, peers)
            except (OSError, Error) as error:
                cause = linker.explain(error)
                if not isinstance(cause, Error):
                    cause = AbortedError(f"{linker.title} failed: {error}")
                raise cause from error.__cause__
            self._lanes.keep(lanes)
            self._lanes.by_rank.update(lanes.by_rank)
            return lanes.by_rank

        linker = replace(self._state.linker, title=f"opening rank {self._roster.rank}'s links", obstacle=obstacle)
        watched = shield.watch(wait.deadline, f"rank {self._roster.rank}", "a collective")
        deadline = WatchedDeadline(watched, partial(self._roster.obstacle, wait.call, self._engine.number, ()))
        return shield.run(link)

    def _wait_of(self, signature: bytes, began: float, timeout: Any) -> Wait:
        number = self._engine.number
        if self.wait and self.wait.number == number:
            return self.wait
        deadline = self._deadline or Deadline(self._state.timeout if timeout is None else timeout, began)
        return self._begin_wait(Signature.decode(signature).title(number), number, deadline)

    def _on_wait(self, signature: bytes, began: float, timeout: Any, awaited: tuple[int, ...]) -> None:
        """The engine calls this now and then while a call waits. Raising ends the call."""
        number, wait = self._engine.number, self._wait_of(signature, began, timeout)
        if error := self._roster.obstacle(wait.call, number, awaited):
            raise error
        self._check_lanes(wait.call, awaited)
        if not self._is_announced and wait.deadline.elapsed > min(1.0, wait.deadline.seconds / 4):
            self._is_announced = True
            self._state.monitor.tell({"type": "waiting", "number": number})
        if self._is_announced:
            self._state.monitor.watch_awaited(awaited)
        wait.awaited = partial(self._describe, number, awaited)
        wait.check()

    def _begin_wait(self, title: str, number: int, deadline: Deadline) -> Wait:
        roster, engine = self._roster, self._engine
        self._is_announced, self._broken_since = False, None
        self.wait = Wait(
            title,
            "",
            deadline,
            advice=TIMEOUT_ADVICE,
            rank=roster.rank,
            kind="collective",
            owner=roster,
            tasks=lambda: roster.tasks_of(self._silent(self._topology.peers_of(roster.rank), number)),
            number=number,
            is_over=lambda: not engine.caller or engine.number != number,
        )
        return self.wait.begin()

    def _check_lanes(self, title: str, awaited: tuple[int, ...]) -> None:
        lanes = self._lanes.by_rank
        errors = {rank: code for rank in awaited if rank in lanes and (code := lanes[rank].error)}
        if errors:
            self._broken_since = self._broken_since or time.monotonic()
            # A notice usually says why a link broke. But only this end knows of changed bytes, so it raises at once.
            changed = {rank: code for rank, code in errors.items() if code == errno.EBADMSG}
            if changed or time.monotonic() - self._broken_since > NOTICE_WAIT_SECS:
                errors = changed or errors
                cause = f"the link to {self._roster.name(errors)} broke ({describe_ending(min(errors.values()))})"
                raise PeerLostError(f"{title} failed on rank {self._roster.rank}: {cause}", errors)

    def _describe(self, number: int, awaited: tuple[int, ...]) -> str:
        if not awaited:
            return "data that was still moving"
        suspects = awaited if opening.is_flat(self._topology) else self._topology.peers_of(self._roster.rank)
        return self._roster.name(self._silent(suspects, number) or awaited)

    def _silent(self, ranks: Iterable[int], number: int) -> list[int]:
        """An awaited rank may itself be waiting. Those that have not said so are the ones to look at."""
        return [rank for rank in ranks if self._roster.waiting.get(rank, 0) < number]
