"""One ordered sequence of collectives: whose turn it is, how long a call may wait, and what a failure ends."""

import contextlib
import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from eagermesh.collectives import backend, opening
from eagermesh.collectives.linker import Lanes
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.session import Session
from eagermesh.collectives.signature import Signature
from eagermesh.collectives.standing import Standing
from eagermesh.core.deadline import Deadline, checked_seconds
from eagermesh.core.errors import AbortedError, DeadlineError, Error, InvalidArgumentError, PeerLostError

log = logging.getLogger("eagermesh")

Kind: TypeAlias = Callable[[Session, Any, Any, Any], Any]

# A broken lane usually has a cause that a notice is about to give.
_NOTICE_WAIT_SECS = 1.0
_TURN_POLL_SECS = 0.05
_BUSY_POLL_SECS = 0.0005


@dataclass
class _Wait:
    """A call that has been waiting for long enough to come to Python's attention."""

    number: int
    title: str
    deadline: Deadline
    announced: bool = False
    broken_since: float | None = None


class Channel:
    def __init__(self, label: str, seat: Seat, lanes: Lanes, standing: Standing, uses_arena: bool) -> None:
        self._label, self._seat, self._lanes, self._standing = label, seat, lanes, standing
        self._roster, self._topology = seat.roster, seat.survey.topology
        self._turns: deque[object] = deque()
        self._turn_changed = threading.Condition()
        self._deadline: Deadline | None = None
        self._wait: _Wait | None = None
        self._shut = False
        self._engine = backend.Engine(
            self._roster.rank,
            zlib.crc32(f"{seat.key}/{label}".encode()),
            tuple(lanes.by_rank.get(rank) for rank in range(self._topology.size)),
            opening.legs_of(self._topology, self._roster.rank),
            seat.arena.extent if seat.arena and uses_arena else (0, 0),
            self._on_wait,
            self._perform,
            self._fail,
        )
        # call(kind, variant, x, out, name, timeout)
        self.call = self._engine.call
        standing.progress[label] = lambda: self._engine.finished

    def shut(self) -> None:
        """Sends every later call through Python, which knows why it cannot go on."""
        with self._turn_changed:
            self._engine.claims += not self._shut
            self._shut = True
            self._turn_changed.notify_all()

    def close(self) -> None:
        self._engine.stop()

    def _after_fork(self) -> None:
        self._engine.stop()

    def _perform(self, kind: Kind, variant: Any, x: Any, out: Any, name: Any, timeout: Any, records: Any) -> Any:
        self._standing.require_own_process()
        deadline = Deadline(self._standing.timeout)
        with contextlib.suppress(InvalidArgumentError):  # refused in its turn, so that the peers hear of it
            deadline = self._standing.deadline(timeout)
        if records:  # the engine's shortcut holds the turn, and has made the opening
            return self._take_part(kind, variant, x, out, name, timeout, deadline, records)
        turn = self.queue()
        return self.perform_in_turn(turn, kind, variant, x, out, name, timeout, deadline)

    def queue(self) -> object:
        turn = object()
        with self._turn_changed:
            self._engine.claims += 1
            self._turns.append(turn)
        return turn

    def perform_in_turn(
        self, turn: object, kind: Kind, variant: Any, x: Any, out: Any, name: Any, timeout: Any, deadline: Deadline
    ) -> Any:
        try:
            self._await_turn(turn, kind.__name__, deadline)
            return self._take_part(kind, variant, x, out, name, timeout, deadline, None)
        finally:
            with self._turn_changed:
                self._turns.remove(turn)
                self._engine.claims -= 1
                self._turn_changed.notify_all()

    def _await_turn(self, turn: object, title: str, deadline: Deadline) -> None:
        try:
            while True:
                if error := self._roster.refusal(title):
                    raise error
                with self._turn_changed:
                    if self._turns[0] is turn and not self._engine.busy:
                        return
                    self._turn_changed.wait(_BUSY_POLL_SECS if self._turns[0] is turn else _TURN_POLL_SECS)
                if deadline.expired:
                    raise DeadlineError(
                        f"{title} timed out on rank {self._roster.rank} after {deadline.seconds:g} s, "
                        "behind an earlier call on the same group"
                    )
        except BaseException as error:
            self._fail(error)

    def _take_part(
        self, kind: Kind, variant: Any, x: Any, out: Any, name: Any, timeout: Any, deadline: Deadline, records: Any
    ) -> Any:
        session = Session(self._engine, self._topology, self._roster.rank, name, self._standing.make_tensor, records)
        self._deadline = deadline
        try:
            try:
                if not isinstance(name, str | None):
                    raise InvalidArgumentError(f"name must be text, not {name!r}")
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
        self._standing.end(cause)
        if isinstance(error, ConnectionAbortedError):  # the engine's word for a peer that broke the protocol
            raise cause from None
        raise error

    def _on_wait(self, signature: bytes, began: float, timeout: Any, awaited: tuple[int, ...]) -> None:
        number, wait = self._engine.number, self._wait
        if not wait or wait.number != number:
            deadline = self._deadline or Deadline(self._standing.timeout if timeout is None else timeout, began)
            wait = self._wait = _Wait(number, Signature.decode(signature).title(number), deadline)
        if error := self._roster.obstacle(wait.title, self._label, number, awaited):
            raise error
        self._check_lanes(wait, awaited)
        if not wait.announced and wait.deadline.elapsed > min(1.0, wait.deadline.seconds / 4):
            wait.announced = True
            self._seat.monitor.tell({"type": "waiting", "channel": self._label, "number": number})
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
            if time.monotonic() - wait.broken_since > _NOTICE_WAIT_SECS:
                cause = f"the link to {self._roster.name(errors)} broke ({os.strerror(min(errors.values()))})"
                raise PeerLostError(f"{wait.title} failed on rank {self._roster.rank}: {cause}", errors)

    def _describe(self, number: int, awaited: tuple[int, ...]) -> str:
        if not awaited:
            return "while data was still moving"
        roster = self._roster
        # An awaited rank may itself be waiting. Those that have not said so are the ones to look at.
        suspects = awaited if opening.is_flat(self._topology) else self._topology.peers_of(roster.rank)
        silent = [rank for rank in suspects if roster.waiting.get((self._label, rank), 0) < number]
        return f"waiting for {roster.name(silent or awaited)}"
