"""One ordered sequence of collectives: whose turn it is, how long a call may wait, and what a failure ends."""

import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from eagermesh.collectives import diversion
from eagermesh.collectives.algorithms import opening
from eagermesh.collectives.calls.session import Kind, Session
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.engines import backend
from eagermesh.collectives.futures import Errands
from eagermesh.collectives.pacing import NOTICE_WAIT_SECS, TICK_SECS
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.standing import Standing
from eagermesh.core import metrics
from eagermesh.core.deadline import Deadline, checked_seconds
from eagermesh.core.errors import AbortedError, DeadlineError, Error, InvalidArgumentError, PeerLostError

log = logging.getLogger("eagermesh")

LONGEST_NAME = 1024

_BUSY_POLL_SECS = 0.0005


class Request(NamedTuple):
    kind: Kind
    variant: Any
    x: Any
    out: Any
    name: Any
    timeout: Any


@dataclass(eq=False)
class Turn:
    thread: int | None = None  # that waits for it or holds it
    errands: Errands | None = None  # that will take it, if the call is in the background


def is_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= LONGEST_NAME


@dataclass
class _Wait:
    """A call that has been waiting for long enough to come to Python's attention."""

    number: int
    title: str
    deadline: Deadline
    announced: bool = False
    broken_since: float | None = None


class Channel:
    def __init__(self, seat: Seat, standing: Standing) -> None:
        self._seat, self._lanes, self._standing = seat, seat.lanes, standing
        self._roster, self._topology = seat.roster, seat.survey.topology
        self._turns: deque[Turn] = deque()
        self._lock = threading.RLock()  # taken directly, since an interrupt can land inside a condition's `with`
        self._turn_changed = threading.Condition(self._lock)
        self._deadline: Deadline | None = None
        self._wait: _Wait | None = None
        self._shut = False
        self.group: Callable[[], Any] = lambda: None  # a weak reference
        self._key = zlib.crc32(seat.key.encode())
        self._engine = backend.Engine(
            self._roster.rank,
            self._key,
            tuple(seat.lanes.by_rank.get(rank) for rank in range(self._topology.size)),
            opening.legs_of(self._topology, self._roster.rank),
            seat.arena.extent if seat.arena else (0, 0),
            self._on_wait,
            self._perform,
            self._fail,
        )
        # call(kind, variant, x, out, name, timeout)
        self.call = self._engine.call
        standing.finished = lambda: self._engine.finished

    def shut(self) -> None:
        """Sends every later call through Python, which knows why it cannot go on."""
        with self._lock:
            self._engine.claims += not self._shut
            self._shut = True
            self._turn_changed.notify_all()

    def close(self) -> None:
        self._engine.stop()

    def _after_fork(self) -> None:
        self._engine.stop()

    def deadline_of(self, request: Request) -> Deadline:
        self._standing.require_own_process()
        try:
            return self._standing.deadline(request.timeout)
        except InvalidArgumentError:  # refused in its turn, so that the peers hear of it
            return self._standing.deadline(None)

    def _perform(self, *arguments: Any) -> Any:
        *fields, records = arguments
        request = Request(*fields)
        if not records and diversion.diverter and diversion.diverter.is_recording():
            return diversion.diverter.record(self.group(), request)
        deadline, thread = self.deadline_of(request), threading.get_ident()
        if records:  # the engine's shortcut holds the turn, and has made the opening
            return self._take_part(request, deadline, records)
        if self._engine.caller == thread or any(turn.thread == thread for turn in list(self._turns)):
            raise AbortedError(
                f"{request.kind.__name__} was called while this thread is inside another collective on the group; "
                "in a signal handler, set a flag and make the call afterwards"
            )
        if any(turn.errands and turn.errands.is_current for turn in list(self._turns)):
            self._fail(AbortedError("a future's callback made a blocking collective, behind a call that waits for it"))
        return self.perform_in_turn(self.queue(), request, deadline)

    def queue(self, errands: Errands | None = None) -> Turn:
        turn = Turn(errands=errands)
        with self._lock:
            self._engine.claims += 1
            self._turns.append(turn)
        return turn

    def perform_in_turn(self, turn: Turn, request: Request, deadline: Deadline) -> Any:
        try:
            turn.thread = threading.get_ident()
            self._await_turn(turn, request.kind.__name__, deadline)
            return self._take_part(request, deadline, None)
        finally:
            with self._lock:
                self._turns.remove(turn)
                self._engine.claims -= 1
                if self._turns:
                    self._turn_changed.notify_all()

    def _await_turn(self, turn: Turn, title: str, deadline: Deadline) -> None:
        rank, reason = self._roster.rank, "behind an earlier call on the same group"
        try:
            while True:
                if error := self._roster.refusal(title):
                    raise error
                with self._lock:
                    if self._turns[0] is turn and not self._engine.busy:
                        return
                    self._turn_changed.wait(_BUSY_POLL_SECS if self._turns[0] is turn else TICK_SECS)
                if deadline.expired:
                    raise DeadlineError(f"{title} timed out on rank {rank} after {deadline.seconds:g} s, {reason}")
                if deadline.report_due():
                    log.warning("%s has taken %.0f s on rank %d, %s", title, deadline.elapsed, rank, reason)
        except BaseException as error:
            self._fail(error)

    def _take_part(self, request: Request, deadline: Deadline, records: Any) -> Any:
        kind, variant, x, out, name, timeout = request
        rank, make_tensor = self._roster.rank, self._standing.make_tensor
        session = Session(self._engine, self._key, self._topology, rank, name, make_tensor, deadline, records)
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
            session.remember(kind, variant, x, result)
            return result
        except BaseException as error:
            if isinstance(error, Exception) and session.in_step:
                metrics.count_error(error, "collective")
                raise
            self._fail(error)
        finally:
            self._deadline = None
            if session.in_step and not session.owes_opening:
                self._engine.finished = self._engine.number

    def _fail(self, error: BaseException) -> NoReturn:
        """This rank and its peers may now be at different points, so no later collective can be trusted."""
        rank, cause = self._roster.rank, error
        if not isinstance(cause, Error):
            described = type(error).__name__ + (f": {error}" if str(error) else "")
            cause = AbortedError(f"rank {rank} was interrupted inside a collective by {described}")
        metrics.count_error(cause, "collective")
        self._standing.end(cause)
        if isinstance(error, ConnectionAbortedError):  # the engine's word for a peer that broke the protocol
            raise cause from None
        raise error

    def _on_wait(self, signature: bytes, began: float, timeout: Any, awaited: tuple[int, ...]) -> None:
        number, wait = self._engine.number, self._wait
        if not wait or wait.number != number:
            deadline = self._deadline or Deadline(self._standing.timeout if timeout is None else timeout, began)
            wait = self._wait = _Wait(number, Signature.decode(signature).title(number), deadline)
        if error := self._roster.obstacle(wait.title, number, awaited):
            raise error
        self._check_lanes(wait, awaited)
        if not wait.announced and wait.deadline.elapsed > min(1.0, wait.deadline.seconds / 4):
            wait.announced = True
            self._seat.monitor.tell({"type": "waiting", "number": number})
        if wait.deadline.expired:
            raise DeadlineError(
                f"{wait.title} timed out on rank {self._roster.rank} after {wait.deadline.seconds:g} s, "
                f"{self._describe(number, awaited)}; pass timeout= or set EAGERMESH_TIMEOUT to wait longer"
            )
        if wait.deadline.report_due():
            description = self._describe(number, awaited)
            log.warning(
                "%s has taken %.0f s on rank %d, %s", wait.title, wait.deadline.elapsed, self._roster.rank, description
            )

    def _check_lanes(self, wait: _Wait, awaited: tuple[int, ...]) -> None:
        errors = {rank: code for rank in awaited if (code := self._lanes.by_rank[rank].error)}
        if errors:
            wait.broken_since = wait.broken_since or time.monotonic()
            if time.monotonic() - wait.broken_since > NOTICE_WAIT_SECS:
                cause = f"the link to {self._roster.name(errors)} broke ({os.strerror(min(errors.values()))})"
                raise PeerLostError(f"{wait.title} failed on rank {self._roster.rank}: {cause}", errors)

    def _describe(self, number: int, awaited: tuple[int, ...]) -> str:
        if not awaited:
            return "while data was still moving"
        roster = self._roster
        # An awaited rank may itself be waiting. Those that have not said so are the ones to look at.
        suspects = awaited if opening.is_flat(self._topology) else self._topology.peers_of(roster.rank)
        silent = [rank for rank in suspects if roster.waiting.get(rank, 0) < number]
        return f"waiting for {roster.name(silent or awaited)}"
