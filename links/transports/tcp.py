"""TCP, to a task's data port. If that task encrypts, a `TlsLink` takes the link over."""

import contextlib
import socket
import struct
import sys
from typing import Self

from eagermesh.core.errors import ConfigError
from eagermesh.links.link import Card, ControlPlane, Link

_NEARBY_MICROSECONDS = 5000
_ROUND_TRIP = struct.Struct("68xI")  # tcpi_rtt, in Linux's tcp_info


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
            _stop_pacing_nearby(sock)
        return super().from_socket(sock)

    @classmethod
    def describe_failure(cls, peer: Card, error: OSError) -> str:
        if not peer.data_port:
            return str(error)
        return f"its data port {peer.data_port} cannot be reached ({error.strerror or error})"


def _stop_pacing_nearby(sock: socket.socket) -> None:
    """BBR spreads packets out at the rate that it has seen, which holds back a collective's bursts in a data centre.

    Reno is the one algorithm that Linux lets everyone choose. Any other default, and BBR on a long path, stays.
    """
    if sys.platform == "linux" and sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        [round_trip] = _ROUND_TRIP.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size))
        if round_trip < _NEARBY_MICROSECONDS:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
