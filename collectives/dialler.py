"""Opens data connections by the best route that works."""

import copy
import socket
from collections.abc import Callable
from typing import Any

from eagermesh.collectives import handshake
from eagermesh.collectives.endpoint import HANDSHAKE_SECS, HAS_LOCAL_SOCKETS, Card, local_address, send_promptly
from eagermesh.collectives.wire import encode_note
from eagermesh.core import forking
from eagermesh.core.deadline import Deadline
from eagermesh.core.errors import DeadlineError, Error, PeerLostError

CONNECT_SECS = 10.0


class Dialler:
    """`transport` is the value of EAGERMESH_TRANSPORT."""

    def __init__(self, token: str | None, transport: str = "auto") -> None:
        self._token = token
        self.transport = transport
        self._tries_same_host = transport in ("auto", "shm") and HAS_LOCAL_SOCKETS

    def over_the_network(self) -> "Dialler":
        """The same, for peers on this host with which no memory can be shared."""
        dialler = copy.copy(self)
        dialler._tries_same_host = False
        return dialler

    def dial(self, peer: Card, service: str, deadline: Deadline, **details: Any) -> socket.socket:
        """A blocking socket to the peer's handler for `service`, which gets the details in its note.

        Raises PeerLostError if no route works, and StaleHandleError if the peer has restarted.
        """
        failures = []
        for name, connect in self._routes().items():
            try:
                return self._open(connect(peer, deadline), peer, {"service": service, **details}, deadline)
            except Error:
                raise
            except OSError as error:
                failures.append(f"{name}: {error}")
        kind = DeadlineError if deadline.expired else PeerLostError
        raise kind(f"cannot open a data connection to the task at {peer.address} ({'; '.join(failures)})")

    def _routes(self) -> dict[str, Callable[[Card, Deadline], socket.socket]]:
        routes: dict[str, Callable[[Card, Deadline], socket.socket]] = {}
        if self._tries_same_host:
            routes["same host"] = _connect_locally
        routes["tcp"] = _connect_by_tcp
        return routes

    def _open(self, sock: socket.socket, peer: Card, note: dict[str, Any], deadline: Deadline) -> socket.socket:
        try:
            forking.close_in_child(sock).settimeout(_timeout(deadline, HANDSHAKE_SECS))
            send_promptly(sock)
            handshake.introduce(sock, self._token, peer.incarnation, peer.address)
            sock.sendall(encode_note(note))
            sock.settimeout(None)
        except BaseException:
            sock.close()
            raise
        return sock


def _timeout(deadline: Deadline, at_most: float) -> float:
    return max(deadline.remaining(at_most), 0.001)  # zero would make the socket non-blocking


def _connect_locally(peer: Card, deadline: Deadline) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(_timeout(deadline, CONNECT_SECS))
        sock.connect(local_address(peer.incarnation))
    except BaseException:
        sock.close()
        raise
    return sock


def _connect_by_tcp(peer: Card, deadline: Deadline) -> socket.socket:
    return socket.create_connection((peer.host, peer.data_port), _timeout(deadline, CONNECT_SECS))
