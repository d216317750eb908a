"""A grpc.aio server on exactly one address, with TLS, the token check, health and reflection."""

import asyncio
import os
import resource
import socket
from collections.abc import Callable, Mapping
from typing import TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2_grpc  # type: ignore[import-untyped]
from grpc_reflection.v1alpha import reflection  # type: ignore[import-untyped]

from eagermesh.core.cluster import tls
from eagermesh.core.cluster.addresses import join_address, split_address
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.errors import ConfigError
from eagermesh.links.handshake import HANDSHAKE_SECS
from eagermesh.protos import admission_pb2_grpc
from eagermesh.server.rpc import event_loop, grpc_forking
from eagermesh.server.rpc.admission import Admission
from eagermesh.server.rpc.channels import FOREVER_MS, resolve
from eagermesh.server.rpc.gate import Gate

# By each service's full name, the function that adds it to a server.
Services: TypeAlias = Mapping[str, Callable[[grpc.aio.Server], None]]

STOP_GRACE_SECS = 1.0
MAX_MESSAGE_BYTES = 4 << 20
MAX_METADATA_BYTES = 16 << 10
MAX_CALLS_OF_A_CONNECTION = 1024

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server on the port would silently take half of the calls
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_max_unrequested_time_in_server", FOREVER_MS // 1000),  # calls outwait a thread that holds the GIL
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.max_concurrent_streams", MAX_CALLS_OF_A_CONNECTION),
)


def own_ip(address: str, bind: str | None = None) -> str:
    """The IP address to bind in order to listen at `address`, if that is allowed and possible."""
    host, port = split_address(address)
    if files := tls.configured():
        files.check_serves(host)
    if bind:
        host, address = bind, f"{join_address(bind, port)} (from EAGERMESH_BIND)"
    try:
        ip = resolve(host)[0]
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror}; use a name of this machine") from error
    try:  # gRPC's own refusal does not say why
        socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET).close()
    except OSError as error:
        raise _cannot_listen(address, os.strerror(error.errno or 0)) from None
    return ip


def _cannot_listen(address: str, reason: str) -> ConfigError:
    return ConfigError(f"cannot listen on {address}: {reason}; use a free port and an address of this machine")


def _connection_limits() -> list[tuple[str, int]]:
    """gRPC cannot tell strangers' connections from clients', so all together leave descriptors for other work."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    connections = min(descriptors * 3 // 4, 1 << 30)
    return [
        ("grpc.max_allowed_incoming_connections", connections),
        ("grpc.server_handshake_timeout_ms", int(HANDSHAKE_SECS * 1000)),
    ]


class RpcServer:
    """Holds its port from construction until `close`."""

    def __init__(self, ip: str, port: int, token: str | None) -> None:
        self.encryption = Encryption.configured(token)
        self.tls = self.encryption.at(ip)
        self._gate = Gate(Admission(token))
        self._server: grpc.aio.Server | None = None
        self._starting: asyncio.Task[None] | None = None
        self.loop = event_loop.acquire()
        try:
            self.port = event_loop.run(self.loop, self._bind, ip, port)
        except BaseException:
            self.close()
            raise

    def serve(self, services: Services) -> None:
        """Adds the services, on the loop, and starts to answer."""
        event_loop.run(self.loop, self._serve, services)

    def close(self) -> None:
        try:
            event_loop.run(self.loop, self._stop)
        finally:
            event_loop.release()
            grpc_forking.release(self)

    async def _bind(self, ip: str, port: int) -> int:
        server = grpc.aio.server(interceptors=[self._gate], options=[*_OPTIONS, *_connection_limits()])
        try:
            port = self._add_port(server, join_address(ip, port))
        except RuntimeError:
            raise _cannot_listen(join_address(ip, port), "another process has just taken the port") from None
        self._server = server
        grpc_forking.hold(self, ip, port)
        return port

    def _add_port(self, server: grpc.aio.Server, address: str) -> int:
        if not self.tls:
            return server.add_insecure_port(address)
        assert self.tls.key and self.tls.chain
        clients = self.tls.authorities if self.tls.mutual else None
        credentials = grpc.ssl_server_credentials([(self.tls.key, self.tls.chain)], clients, self.tls.mutual)
        return server.add_secure_port(address, credentials)

    async def _serve(self, services: Services) -> None:
        assert self._server
        admission_pb2_grpc.add_AdmissionServicer_to_server(self._gate.admission, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self._server)
        for add in services.values():
            add(self._server)
        names = ["eagermesh.v1.Admission", health.SERVICE_NAME, reflection.SERVICE_NAME, *services]
        reflection.enable_server_reflection(names, self._server)
        await self._start(self._server)

    async def _start(self, server: grpc.aio.Server) -> None:
        """gRPC can neither finish nor stop a server whose start was cancelled, as Ctrl-C would have it."""
        self._starting = self._starting or asyncio.create_task(server.start())
        await asyncio.shield(self._starting)

    async def _stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await self._start(server)  # only a server that has started lets go of its port
            await self._gate.end_calls()
            await server.stop(STOP_GRACE_SECS)
