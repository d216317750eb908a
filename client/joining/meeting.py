"""A task's side of joining: it gives its card to the host, and gets everyone's."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import grpc

from eagermesh.collectives.generations.history import History, admit
from eagermesh.collectives.generations.succession import JoinResult
from eagermesh.collectives.state.member import Member, are_neighbours, fingerprint
from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait, retry_pauses
from eagermesh.core.errors import AuthError, ConfigError, DeadlineError, Error, error_from_name
from eagermesh.links.link import Card
from eagermesh.protos import coordination_pb2 as pb
from eagermesh.protos import coordination_pb2_grpc
from eagermesh.server.membership.join_barrier import JoinBarrier, difference
from eagermesh.server.rpc import channels, event_loop
from eagermesh.server.server import Server

POLL_SECS = 0.1
PROBE_SECS = 0.5
LINGER_SECS = 3 * PROBE_SECS


class Meeting:
    """One attempt to join. `cluster` is this task's belief about every task's address, which all must share."""

    def __init__(
        self, server: Server, cluster: Mapping[str, str], tasks: Sequence[str], history: History, deadline: Deadline
    ) -> None:
        self._server = server
        self._description = pb.Description(task=server.task, cluster=cluster)
        self._tasks = tasks  # of the group, in rank order
        self._past = pb.Past(
            **history._asdict(),
            pid=os.getpid(),
            fingerprint=fingerprint(os.getpid()),
            mesh_ranks=server.mesh.mesh_ranks,
        )
        self._deadline = deadline
        self._awaited = "the other tasks"
        self._objection: ConfigError | None = None

    def attend(self, host: str, address: str) -> JoinResult:
        """`host` names the host in messages."""
        return event_loop.run(self._server.loop, self._attend, host, address)

    def host(self, tasks: Mapping[str, str]) -> JoinResult:
        """Attends a barrier on this task's own server."""
        return event_loop.run(self._server.loop, self._host, tasks)

    async def _host(self, tasks: Mapping[str, str]) -> JoinResult:
        service = self._server.coordination
        barrier = service.barrier = JoinBarrier(self._description, tasks)
        probes = [
            asyncio.create_task(self._probe(barrier, task, address))
            for task, address in tasks.items()
            if task != self._server.task and address and split_address(address)[1]
        ]
        try:
            outcome = await self._attend(self._server.task, self._server.address)
            await barrier.until_delivered(self._deadline)
            return outcome
        finally:
            service.barrier = None
            await event_loop.cancel(*probes)

    async def _attend(self, host: str, address: str) -> JoinResult:
        self._server.coordination.compare = self._compare
        asking = asyncio.create_task(self._ask_until_answered(host, address))
        try:
            while not (await asyncio.wait([asking], timeout=self._deadline.remaining(POLL_SECS)))[0]:
                self._check()
            roster = asking.result()
        except (AuthError, ConfigError):
            # Stay up a moment, so that the other side finds the same cause and not a closed port.
            await asyncio.sleep(self._deadline.remaining(LINGER_SECS))
            raise
        finally:
            self._server.coordination.compare = None
            await event_loop.cancel(asking)
        self._require_same_links(roster)
        members = [
            Member(task, Card(card.address, card.data_port, card.incarnation), _visible_pid(past, self._past))
            for task, card, past in zip(self._tasks, roster.cards, roster.pasts, strict=True)
        ]
        histories = admit([History(past.held, past.admitted, past.new) for past in roster.pasts])
        return JoinResult(roster.key, members, self._tasks.index(self._server.task), histories)

    def _require_same_links(self, roster: pb.Roster) -> None:
        first = roster.pasts[0].mesh_ranks
        for task, past in zip(self._tasks, roster.pasts, strict=True):
            if past.mesh_ranks != first:
                raise ConfigError(
                    f"EAGERMESH_MESH_RANKS is {first} for {self._tasks[0]} but {past.mesh_ranks} for {task}; "
                    "make them equal"
                )

    def _check(self) -> None:
        task, deadline = self._server.task, self._deadline
        if self._objection:
            raise self._objection
        if deadline.expired:
            advice = "start every task, or raise startup_timeout"
            if self._past.held >= 0:
                advice = (
                    "every task must be restarted or call rejoin(); call it again, or shrink() to go on without them"
                )
            raise DeadlineError(f"{task} waited {deadline.seconds:g} s for {self._awaited}; {advice}")
        Wait(task, self._awaited, deadline).log_if_due()

    def _compare(self, theirs: pb.Description) -> str | None:
        if message := difference(theirs, self._description):
            self._objection = ConfigError(message)
            if barrier := self._server.coordination.barrier:
                barrier.fail(self._objection)
        return message

    async def _ask_until_answered(self, host: str, address: str) -> pb.Roster:
        request = pb.JoinRequest(
            description=self._description, card=pb.Card(**asdict(self._server.card)), past=self._past
        )
        self._awaited = f"{host} at {address} (it does not answer)"
        missing = ""
        pauses = retry_pauses()
        while True:
            try:
                async with self._channel(address) as (channel, metadata):
                    stub: Any = coordination_pb2_grpc.CoordinationStub(channel)
                    call = stub.Join(request, metadata=metadata)
                    try:
                        while (reply := await call.read()) is not grpc.aio.EOF:
                            if reply.HasField("roster"):
                                return reply.roster  # type: ignore[no-any-return]
                            if reply.HasField("failure"):
                                raise error_from_name(reply.failure.kind, reply.failure.message)
                            self._awaited = missing = reply.missing
                    finally:
                        call.cancel()
            except (grpc.RpcError, OSError) as error:
                self._awaited = f"{host} at {address} ({_excuse(error, host, address)})"
                if missing:
                    self._awaited += f", which was itself waiting for {missing}"
            await asyncio.sleep(next(pauses))

    async def _probe(self, barrier: JoinBarrier, task: str, address: str) -> None:
        """Finds out why a task has not come. It may be down, or hold another token or another cluster."""
        try:
            while True:
                await asyncio.sleep(PROBE_SECS)
                if not barrier.roster and not barrier.is_waiting(task):
                    barrier.excuses.setdefault(task, "it does not answer")
                    barrier.excuses[task] = await self._ask_why(task, address)
        except Error as error:
            barrier.fail(error)

    async def _ask_why(self, task: str, address: str) -> str:
        try:
            async with self._channel(address) as (channel, metadata):
                stub: Any = coordination_pb2_grpc.CoordinationStub(channel)
                reply = await stub.Compare(self._description, metadata=metadata, timeout=channels.ATTEMPT_SECS)
        except (grpc.RpcError, OSError) as error:
            return _excuse(error, task, address)
        if reply.difference:
            raise ConfigError(reply.difference)
        return f"it is in init(), but has not reached {self._server.address}"

    def _channel(self, address: str) -> Any:
        return channels.async_channel(address, self._server.token, self._server.heartbeat_timeout)


def list_waiting(server: Server, address: str, deadline: Deadline) -> list[str]:
    """The tasks that wait at a meeting place. None do at one that does not answer."""

    async def ask() -> list[str]:
        try:
            async with (
                asyncio.timeout(deadline.remaining()),
                channels.async_channel(address, server.token, server.heartbeat_timeout) as (channel, metadata),
            ):
                stub: Any = coordination_pb2_grpc.CoordinationStub(channel)
                return list((await stub.ListWaiting(pb.ListWaitingRequest(), metadata=metadata)).tasks)
        except (grpc.RpcError, OSError) as error:
            _excuse(error, "the meeting place", address)
            return []

    return event_loop.run(server.loop, ask)


def _visible_pid(past: pb.Past, own: pb.Past) -> int | None:
    return (
        past.pid
        if are_neighbours(past.fingerprint, own.fingerprint) and past.fingerprint == fingerprint(past.pid)
        else None
    )


def _excuse(error: grpc.RpcError | OSError, task: str, address: str) -> str:
    """Why a task was not reached. Raises if waiting would not help."""
    if isinstance(error, Error):
        raise error
    if isinstance(error, grpc.RpcError) and not channels.worth_retrying(error):
        raise channels.translate(error, task, address) from None
    return channels.reason_for(error)
