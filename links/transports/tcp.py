"""TCP, to a task's data port. If that task encrypts, a `TlsLink` takes the link over."""

import contextlib
import socket
from typing import Self

from eagermesh.core.errors import ConfigError
from eagermesh.links.link import Card, ControlPlane, Link


class TcpLink(Link):
    transport = setting = "tcp"

    @classmethod
    def listening_socket(cls, host: str, port: int, incarnation: str) -> socket.socket:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::")
        except OSError as error:
            raise ConfigError(f"cannot listen for data on {host} port {port}: {error}") from error

    @classmethod
    def open(cls, peer: Card, seconds: float, control: ControlPlane | None) -> Self:
        if not peer.data_port:
            raise ConnectionRefusedError("it has EAGERMESH_TRANSPORT=grpc, and so no data port")
        return cls.from_socket(socket.create_connection((peer.host, peer.data_port), seconds))

    @classmethod
    def from_socket(cls, sock: socket.socket) -> Self:
        with contextlib.suppress(OSError):  # the peer has hung up already, which the first read will show
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return super().from_socket(sock)

    @classmethod
    def describe_failure(cls, peer: Card, error: OSError) -> str:
        if not peer.data_port:
            return str(error)
        return f"its data port {peer.data_port} cannot be reached ({error.strerror or error})"
