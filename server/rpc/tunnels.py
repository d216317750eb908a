"""The gRPC transport: data connections that go through a task's gRPC port."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self

import grpc

from eagermesh.core.cluster import settings
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import AbortedError, Error
from eagermesh.core.system import forking
from eagermesh.links.link import Card
from eagermesh.links.listener import Listener
from eagermesh.links.transports.tunnel import TunnelLink
from eagermesh.protos import tunnel_pb2_grpc
from eagermesh.server.rpc import channels, event_loop
from eagermesh.server.rpc.admission import RpcContext
from eagermesh.server.rpc.liveness import Watcher
from eagermesh.server.rpc.pump import Pump

log = logging.getLogger("eagermesh")

CLIENT_FLUSH_SECS = 1.0  # a client would only be told that the worker stops
FLUSH_POLL_SECS = 0.005
_CALLER = "eagermesh-incarnation"


class _Peer(NamedTuple):
    address: str
    incarnation: str  # empty for a client


class Tunnels:
    """All the tunnels of one server or client, which is a Connector's `ControlPlane`. It holds nothing until used."""

    def __init__(self, token: str | None, incarnation: str = "") -> None:
        self._token = token
        self._incarnation = incarnation
        self._encryption = Encryption.configured(token)
        self._heartbeat_timeout = settings.heartbeat_timeout()
        self._lock = threading.Lock()
        self._watcher: Watcher | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._pumps: dict[Pump, _Peer] = {}  # this and what follows belong to the loop
        self._silent: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        forking.disable_in_child(self)

    def tunnel(self, peer: Card) -> TunnelLink:
        with self._lock:
            loop, _ = self._start()
            near, pump = _pumped_socket()
            loop.call_soon_threadsafe(self._run, pump, _Peer(peer.address, peer.incarnation))
            loop.call_soon_threadsafe(lambda: self._spawn(self._call(peer, near, pump)))
        return near

    def watch(self, peer: Card, on_silence: Callable[[str], None]) -> Callable[[], None]:
        def note_silence(reason: str) -> None:
            self._silent.add(peer.incarnation)
            on_silence(reason)

        with self._lock:
            return self._start()[1].watch(peer, note_silence)

    async def accept(self, listener: Listener, context: RpcContext) -> None:
        near, pump = _pumped_socket()
        caller = next((value for key, value in context.invocation_metadata() or () if key == _CALLER), "")
        self._run(pump, _Peer(context.peer(), str(caller)))
        with contextlib.suppress(AbortedError):  # it has closed the socket, which tells the caller
            listener.adopt(near)
        await pump.carry(context)

    def start(self) -> None:
        """A server calls this first, since `close` ends only what has started."""
        with self._lock:
            self._start()

    def close(self, *, flush: bool = False) -> None:
        """With `flush`, live peers first get up to the heartbeat timeout to take what was written."""
        if self._closed:
            return
        with self._lock:
            self._closed = True
            loop, self._loop = self._loop, None
        if loop:
            try:
                if flush:
                    event_loop.run(loop, self._flush)
            finally:
                event_loop.run(loop, self._cancel)
                event_loop.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> tuple[asyncio.AbstractEventLoop, Watcher]:
        if self._closed:
            raise AbortedError("this task has stopped")
        if not (self._loop and self._watcher):
            self._loop = event_loop.acquire()
            self._watcher = Watcher(self._loop, self._token, self._heartbeat_timeout)
        return self._loop, self._watcher

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _run(self, pump: Pump, peer: _Peer) -> None:
        self._pumps[pump] = peer
        self._spawn(pump.run()).add_done_callback(lambda _: self._pumps.pop(pump))

    async def _call(self, peer: Card, near: TunnelLink, pump: Pump) -> None:
        # A tunnel outlasts the heartbeat timeout, so that a freeze is reported as one and not as a closed connection.
        opening = channels.async_channel(peer.address, self._token, 2 * self._heartbeat_timeout, None, self._encryption)
        try:
            async with opening as (channel, metadata):
                stub: Any = tunnel_pb2_grpc.TunnelStub(channel)
                await pump.carry(stub.Carry(metadata=(*metadata, (_CALLER, self._incarnation))))
        except Error as error:
            near.failure = error
        except (grpc.RpcError, OSError) as error:
            if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNAUTHENTICATED:
                near.failure = channels.translate(error, "the task", peer.address)
            else:
                near.failure = ConnectionError(channels.reason_for(error))
        finally:
            pump.disconnect()

    async def _flush(self) -> None:
        deadline = Deadline(self._heartbeat_timeout)
        for pump in self._pumps:
            pump.finish()
        while late := {
            peer.address
            for pump, peer in self._pumps.items()
            if not pump.flushed and peer.incarnation not in self._silent
            if peer.incarnation or deadline.elapsed < CLIENT_FLUSH_SECS
        }:
            wait = Wait(
                "closing",
                f"{', '.join(sorted(late))} to take this task's last bytes",
                deadline,
                advice="EAGERMESH_HEARTBEAT_TIMEOUT sets how long",
            )
            if deadline.expired:
                log.warning("%s", wait.timed_out())
                return
            wait.log_if_due()
            await asyncio.sleep(FLUSH_POLL_SECS)

    async def _cancel(self) -> None:
        assert self._watcher
        await self._watcher.close()
        await event_loop.cancel(*self._tasks)

    def after_fork(self) -> None:
        self._closed = True


class TunnelService(tunnel_pb2_grpc.TunnelServicer):
    def __init__(self, tunnels: Tunnels, listener: Listener) -> None:
        self._tunnels, self._listener = tunnels, listener

    def add_to(self, server: grpc.aio.Server) -> None:
        tunnel_pb2_grpc.add_TunnelServicer_to_server(self, server)

    async def Carry(self, segments: object, context: RpcContext) -> None:  # type: ignore[override]
        await self._tunnels.accept(self._listener, context)


def _pumped_socket() -> tuple[TunnelLink, Pump]:
    outer, inner = socket.socketpair()
    return TunnelLink.from_socket(outer), Pump(forking.close_in_child(inner))
