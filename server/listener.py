"""A grpc.aio server on exactly one address, with the token check, health and reflection."""

import asyncio
import contextlib
import inspect
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2_grpc  # type: ignore[import-untyped]
from grpc_reflection.v1alpha import reflection  # type: ignore[import-untyped]

from eagermesh.core.addresses import join_address, split_address
from eagermesh.core.errors import ConfigError
from eagermesh.protos import admission_pb2_grpc
from eagermesh.server import event_loop, grpc_forking
from eagermesh.server.admission import Admission, Call
from eagermesh.server.channels import FOREVER_MS, resolve

# By each service's full name, the function that adds it to a server.
Services: TypeAlias = Mapping[str, Callable[[grpc.aio.Server], None]]

STOP_GRACE_SECS = 1.0

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server on the port would silently take half of the calls
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_max_unrequested_time_in_server", FOREVER_MS // 1000),  # calls outwait a thread that holds the GIL
)
_HANDLER_KINDS: dict[str, Callable[..., Any]] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


def own_ip(address: str, token: str | None, insecure: bool = False, bind: str | None = None) -> str:
    """The IP address to bind in order to listen at `address`, if that is allowed and possible."""
    host, port = split_address(address)
    if bind:
        host, address = bind, f"{join_address(bind, port)} (from EAGERMESH_BIND)"
    try:
        ip = resolve(host)[0]
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror}; use a name of this machine") from error
    if not (token or insecure or ipaddress.ip_address(ip).is_loopback):
        raise ConfigError(
            f"other machines can reach {address}, so it needs a token: give every task the same EAGERMESH_TOKEN. "
            "On a network that you trust, a worker can do without: pass --insecure, or insecure=True to Server"
        )
    try:  # gRPC's own refusal does not say why
        socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET).close()
    except OSError as error:
        raise _cannot_listen(address, os.strerror(error.errno or 0)) from None
    return ip


def _cannot_listen(address: str, reason: str) -> ConfigError:
    return ConfigError(f"cannot listen on {address}: {reason}; use a free port and an address of this machine")


class Listener:
    """Holds its port from construction until `close`."""

    def __init__(self, ip: str, port: int, token: str | None) -> None:
        self._gate = _Gate(Admission(token))
        self._server: grpc.aio.Server | None = None
        self.loop = event_loop.acquire()
        try:
            self.port = event_loop.run(self.loop, self._bind(ip, port))
        except BaseException:
            self.close()
            raise

    def serve(self, services: Services) -> None:
        """Adds the services, on the loop, and starts to answer."""
        event_loop.run(self.loop, self._serve(services))

    def close(self) -> None:
        try:
            event_loop.run(self.loop, self._stop())
        finally:
            event_loop.release()
            grpc_forking.release(self)

    async def _bind(self, ip: str, port: int) -> int:
        server = grpc.aio.server(interceptors=[self._gate], options=_OPTIONS)
        try:
            port = server.add_insecure_port(join_address(ip, port))
        except RuntimeError:
            raise _cannot_listen(join_address(ip, port), "another process has just taken the port") from None
        self._server = server
        grpc_forking.hold(self, ip, port)
        return port

    async def _serve(self, services: Services) -> None:
        assert self._server
        admission_pb2_grpc.add_AdmissionServicer_to_server(self._gate.admission, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self._server)
        for add in services.values():
            add(self._server)
        names = ["eagermesh.v1.Admission", health.SERVICE_NAME, reflection.SERVICE_NAME, *services]
        reflection.enable_server_reflection(names, self._server)
        await self._server.start()

    async def _stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.start()  # only a server that has started lets go of its port
            await self._gate.end_calls()
            await server.stop(STOP_GRACE_SECS)


class _Gate(grpc.aio.ServerInterceptor):
    """Refuses calls that do not prove the token, and ends the others when the server stops."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self._running: set[asyncio.Task[Any]] = set()
        self._stopping = False

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None:
            return None
        kind = next(kind for kind in _HANDLER_KINDS if getattr(handler, kind))

        async def guarded(request: Any, context: Call) -> Any:
            if objection := self.admission.objection(details.method, context):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, objection)
            return await self._run(getattr(handler, kind), request, context)

        return _HANDLER_KINDS[kind](guarded, handler.request_deserializer, handler.response_serializer)

    async def end_calls(self) -> None:
        """With no call left, gRPC says goodbye at once, and without an error that clients would print."""
        self._stopping = True
        await event_loop.cancel(*self._running)

    async def _run(self, behaviour: Callable[[Any, Call], Any], request: Any, context: Call) -> Any:
        task = asyncio.current_task()
        assert task
        self._running.add(task)
        try:
            if not self._stopping:
                return await _respond(behaviour(request, context), context)
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        finally:
            self._running.discard(task)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "its server has stopped")


async def _respond(outcome: Any, context: Call) -> Any:
    if not inspect.isasyncgen(outcome):
        return await outcome
    async with contextlib.aclosing(outcome):
        async for reply in outcome:
            await context.write(reply)
