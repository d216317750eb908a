"""Asks all of a job's tasks for their reports at once, and says why any gave none."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from eagermesh.core.cluster import tokens
from eagermesh.core.cluster.addresses import checked_address, split_address
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AuthError, ConfigError, Error
from eagermesh.protos import status_pb2 as pb
from eagermesh.protos import status_pb2_grpc
from eagermesh.server.observe.records import JobRecord
from eagermesh.server.rpc import channels
from eagermesh.server.rpc.admission import Metadata, NoTokenError

# gRPC greets a new connection without the GIL. Giving up on the greeting sooner than on the answer therefore tells
# a frozen task from a busy one. gRPC waits a second for it at least, which is why a timeout has a floor.
_GREETING_SHARE = 0.7
SHORTEST_TIMEOUT_SECS = 2.0


@dataclass(frozen=True)
class Answer:
    task: str | None
    address: str | None
    health: str
    reason: str | None = None
    report: pb.TaskReport | None = None


async def ask_cluster(tasks: Mapping[str, str], token: str | None, timeout: float) -> list[Answer]:
    return await asyncio.gather(*(_ask(task, address, token, timeout) for task, address in tasks.items()))


async def ask_job(job: JobRecord, timeout: float) -> list[Answer]:
    async def ask(task: str) -> Answer:
        address, has_started = job.locate(task)
        if address:
            return await _ask(task, address, job.token, timeout)
        if has_started:
            return Answer(task, None, "dead", "its process has ended, or has closed its context")
        return Answer(task, None, "absent", "it has not called init()")

    return await asyncio.gather(*map(ask, job.tasks))


async def ask_from(address: str, token: str | None, timeout: float, only: bool = False) -> list[Answer]:
    """One task, and then, unless `only`, those that it knows of."""
    first = await _ask(None, address, token, timeout)
    if only or not first.report:
        return [first]
    known = {each.task: each.address for each in first.report.cluster}
    others = await ask_cluster({task: at for task, at in known.items() if task != first.task}, token, timeout)
    return _in_order([first, *others], known)


def _in_order(answers: list[Answer], tasks: Iterable[str]) -> list[Answer]:
    places: dict[str | None, int] = {task: place for place, task in enumerate(tasks)}
    return sorted(answers, key=lambda answer: places.get(answer.task, 0))


async def _ask(task: str | None, address: str, token: str | None, timeout: float) -> Answer:
    deadline = Deadline(timeout)
    try:
        if not address or not split_address(checked_address(address, "its address"))[1]:
            return Answer(task, None, "unknown", "its address is not known; ask with a file that lists every port")
        async with (
            asyncio.timeout(timeout),
            _channel(address, token, timeout * _GREETING_SHARE) as (channel, metadata),
        ):
            stub: Any = status_pb2_grpc.StatusStub(channel)
            report = await stub.Report(pb.ReportRequest(), metadata=metadata)
    except (grpc.RpcError, Error, OSError) as error:
        return Answer(task, address, *await _explain(error, address, deadline))
    if task not in (None, report.task):
        return Answer(task, address, "unknown", f"the server there is {report.task}; check the cluster's addresses")
    return Answer(report.task, address, "ok", report=report)


@contextlib.asynccontextmanager
async def _channel(
    address: str, given: str | None, greeting_secs: float
) -> AsyncIterator[tuple[grpc.aio.Channel, Metadata]]:
    """With no token given it uses the user's own, or none for a task that was started with --insecure."""
    token = given
    if not given:
        with contextlib.suppress(ConfigError):  # a task that wants a token then shows as denied
            token = tokens.user_token()
    async with contextlib.AsyncExitStack() as held:
        try:
            opened = await held.enter_async_context(channels.async_channel(address, token, greeting_secs, None))
        except NoTokenError:
            if given:
                raise
            opened = await held.enter_async_context(channels.async_channel(address, None, greeting_secs, None))
        yield opened


async def _explain(error: grpc.RpcError | Error | OSError, address: str, deadline: Deadline) -> tuple[str, str]:
    if isinstance(error, grpc.RpcError):
        if channels.is_unreachable(error):
            if deadline.elapsed > 0.75 * deadline.seconds * _GREETING_SHARE:  # so gRPC gave up, and was not turned away
                return "frozen", "it does not even greet a connection, so it is frozen or cut off"
            if await channels.is_refused(address):
                return "dead", "nothing listens there, so it has ended or has not started"
            return "unknown", channels.reason_for(error)
        error = channels.translate(error, "an eagermesh task", address)
    if isinstance(error, AuthError):
        return "denied", f"{address} holds a different token; put it in the cluster file or in EAGERMESH_TOKEN"
    if isinstance(error, Error):
        return "unknown", str(error)
    if isinstance(error, TimeoutError):
        return "busy", f"it runs, but gave no answer in {deadline.seconds:g} s; a thread most likely holds the GIL"
    return "unknown", channels.reason_for(error)
