"""Carries the stances of an election between tasks, and gathers proofs of death."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import grpc

from eagermesh.collectives.generations.canvass import Canvass
from eagermesh.collectives.generations.succession import Election
from eagermesh.collectives.state.election import Proposal, Stance, Voter
from eagermesh.collectives.state.member import Member
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait, retry_pauses
from eagermesh.core.errors import DeadlineError, Error, PeerLostError
from eagermesh.protos import coordination_pb2 as pb
from eagermesh.protos import coordination_pb2_grpc
from eagermesh.server.rpc import channels, event_loop
from eagermesh.server.rpc.admission import RpcContext

TICK_SECS = 0.02  # for what the group's own thread observes; a stance is acted on at once
LARGE_TICK_SECS = 0.1  # a large group's monitor says when it has news


class ElectionService(coordination_pb2_grpc.ElectionServicer):
    """A task's `Elections`. Its state belongs to the loop."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        incarnation: str,
        token: str | None,
        heartbeat_timeout: float,
        stop_forming: Callable[[str], None],
    ) -> None:
        self.launcher: str | None = None  # its address
        self._loop, self._incarnation, self._token = loop, incarnation, token
        self._heartbeat_timeout = heartbeat_timeout
        self._stop_forming = stop_forming
        self._stances: dict[str, Stance] = {}
        self._dead: set[str] = set()  # incarnations
        self._followers: set[asyncio.Event] = set()

    def add_to(self, server: grpc.aio.Server) -> None:
        coordination_pb2_grpc.add_ElectionServicer_to_server(self, server)

    def hold(self, election: Election, force: bool, observe: Callable[[], None], deadline: Deadline) -> Proposal:
        return event_loop.run(self._loop, self._hold, election, force, observe, deadline)

    def forget(self, key: str) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped, and its loop with it
            self._loop.call_soon_threadsafe(self._stances.pop, key, None)

    def is_dead(self, member: Member) -> bool:
        return member.card.incarnation in self._dead or member.has_exited()

    async def Follow(self, request: pb.FollowRequest, context: RpcContext) -> AsyncIterator[pb.Stance]:
        if request.incarnation != self._incarnation:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has restarted")
        told, changed = None, asyncio.Event()
        self._followers.add(changed)
        try:
            while True:
                changed.clear()
                if (stance := self._stances.get(request.key, Stance())) != told:
                    told = stance
                    yield _encode(stance)
                if request.stranded:
                    self._stop_forming(request.key)
                await _wait(changed, TICK_SECS if request.stranded else None)
        finally:
            self._followers.remove(changed)

    async def _hold(self, election: Election, force: bool, observe: Callable[[], None], deadline: Deadline) -> Proposal:
        voter, news = election.voter, asyncio.Event()
        voter.enter(force)
        canvass = Canvass(voter, election.is_large, election.monitor, lambda rank: self.is_dead(election.members[rank]))
        canvass.listen(partial(self._wake, news))
        tasks: dict[int, asyncio.Task[None]] = {}
        if self.launcher:
            tasks[voter.rank] = asyncio.create_task(self._ask_launcher(self.launcher, voter))
        patience = Deadline(self._heartbeat_timeout)  # for a proof of death to come, or a partition to heal
        try:
            while True:
                news.clear()
                canvass.hear()
                observe()
                voter.step()
                self._show(election)
                if voter.stance.decided:
                    return voter.stance.decided
                canvass.tell()
                canvass.widen()
                for rank in canvass.followed - tasks.keys():
                    tasks[rank] = asyncio.create_task(self._follow(election, rank, news))
                if voter.stance.able:
                    patience = Deadline(self._heartbeat_timeout)
                _check(election, canvass, deadline, patience)
                await _wait(news, LARGE_TICK_SECS if election.is_large else TICK_SECS)
        finally:
            canvass.listen(lambda: None)
            voter.withdraw()
            self._show(election)
            canvass.tell()
            await event_loop.cancel(*tasks.values())

    def _wake(self, news: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped, and its loop with it
            self._loop.call_soon_threadsafe(news.set)

    def _show(self, election: Election) -> None:
        if self._stances.get(election.key) != election.voter.stance:
            self._stances[election.key] = election.voter.stance
            for changed in self._followers:
                changed.set()

    async def _follow(self, election: Election, rank: int, news: asyncio.Event) -> None:
        voter, card = election.voter, election.members[rank].card
        request = pb.FollowRequest(key=election.key, incarnation=card.incarnation, stranded=election.stranded)
        pauses = retry_pauses()
        while rank not in voter.dead:
            try:
                async with self._channel(card.address) as (channel, metadata):
                    stub: Any = coordination_pb2_grpc.ElectionStub(channel)
                    call = stub.Follow(request, metadata=metadata)
                    try:
                        while (stance := await call.read()) is not grpc.aio.EOF:
                            voter.hear(rank, _decode(stance))
                            news.set()
                    finally:
                        call.cancel()
            except (grpc.RpcError, OSError, Error) as error:
                if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.NOT_FOUND:
                    self._dead.add(card.incarnation)
            voter.unreachable.add(rank)
            news.set()
            await asyncio.sleep(next(pauses))

    async def _ask_launcher(self, address: str, voter: Voter) -> None:
        for pause in retry_pauses():
            await asyncio.sleep(max(pause, 5 * TICK_SECS))  # most elections are over sooner
            if voter.unreachable <= voter.dead:
                continue
            with contextlib.suppress(grpc.RpcError, OSError, Error):
                async with self._channel(address) as (channel, metadata):
                    stub: Any = coordination_pb2_grpc.CoordinationStub(channel)
                    self._dead.update((await stub.ListDead(pb.ListDeadRequest(), metadata=metadata)).incarnations)

    def _channel(self, address: str) -> Any:
        # No deadline: a peer that holds the GIL is late to reply, and keepalive already covers a frozen one.
        return channels.async_channel(address, self._token, self._heartbeat_timeout, timeout=None)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _check(election: Election, canvass: Canvass, deadline: Deadline, patience: Deadline) -> None:
    voter = election.voter
    if not voter.stance.able and (deadline.expired or patience.expired):
        raise PeerLostError(
            f"shrink failed on rank {voter.rank}, {_describe(election, canvass)}; call shrink() again or rejoin(), "
            "or pass force=True if you know that the others have stopped",
            _outsiders(election),
        )
    if deadline.expired:
        raise DeadlineError(
            f"shrink timed out on rank {voter.rank} after {deadline.seconds:g} s, {_describe(election, canvass)}; "
            "call it on every survivor, or pass timeout= to wait longer"
        )
    Wait(
        "shrink", lambda: f"the survivors to agree, {_describe(election, canvass)}", deadline, rank=voter.rank
    ).log_if_due()


def _outsiders(election: Election) -> list[int]:
    return sorted(set(range(election.voter.size)) - set(election.voter.team()) - election.voter.dead)


def _describe(election: Election, canvass: Canvass) -> str:
    voter = election.voter
    if voter.stance.able:
        absent = canvass.absent
        return f"waiting for {election.name(absent)} to call it" if absent else "while the ranks voted"
    if len(voter.team()) >= voter.majority:
        return f"outnumbered by {voter.least_team} tasks that an earlier shrink left out, which may be carrying on"
    return (
        f"short of a majority: it has {len(voter.team())} of the {voter.majority} ranks that it needs, and "
        f"{election.name(_outsiders(election))} cannot be reached but may be alive"
    )


def _encode(stance: Stance) -> pb.Stance:
    fields: dict[str, Any] = {
        name: value._asdict() if isinstance(value, Proposal) else value for name, value in stance._asdict().items()
    }
    return pb.Stance(**fields)


def _decode(stance: pb.Stance) -> Stance:
    def proposal(message: pb.Proposal) -> Proposal | None:
        return Proposal(*(tuple(getattr(message, name)) for name in Proposal._fields)) if message.ballot else None

    return Stance(
        stance.ready,
        stance.able,
        stance.backs if stance.HasField("backs") else None,
        tuple(stance.unreachable),
        tuple(stance.dead),
        tuple(stance.promised),
        proposal(stance.accepted),
        proposal(stance.decided),
    )
