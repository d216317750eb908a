"""Opens links, over the best transport that works."""

import contextlib
import copy
import logging
import select
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import DeadlineError, Error, PeerLostError
from eagermesh.core.system import descriptors
from eagermesh.links import handshake
from eagermesh.links.link import Card, ControlPlane, Link
from eagermesh.links.securing import secure_dialled
from eagermesh.links.transports import registry
from eagermesh.links.wire import encode_note

log = logging.getLogger("eagermesh")

CONNECT_SECS = 10.0
# The limit when there is another transport to fall back on. It can be short because the peer's kernel answers,
# however busy the peer is, and it is long enough to survive one lost SYN.
PROBE_SECS = 2.0
POLL_SECS = 0.1
MAX_PROBES_AT_ONCE = 256


class Connector:
    """`transport` is the value of EAGERMESH_TRANSPORT. With no `encryption`, it reaches only plain listeners."""

    def __init__(
        self,
        token: str | None,
        transport: str = registry.AUTO,
        control: ControlPlane | None = None,
        encryption: Encryption | None = None,
    ) -> None:
        self._encryption = encryption
        self._token = token
        self.transport = transport
        self._control = control
        self.kinds = registry.to_connect_by(transport)
        # Why a network transport does not reach a peer, so that it is not tried again. None means that it did.
        self._obstacles: dict[tuple[Card, type[Link]], str | None] = {}
        self._reported: set[Card] = set()
        self._lock = threading.Lock()

    def over_the_network(self) -> "Connector":
        """A connector that skips local transports, for peers on this host with which no memory can be shared."""
        connector = copy.copy(self)
        connector.kinds = [kind for kind in self.kinds if not kind.is_local]
        return connector

    def connect(self, peer: Card, service: str, deadline: Deadline, **details: Any) -> Link:
        """A blocking link to the peer's handler for `service`, which gets the details in its note.

        Raises PeerLostError if no transport works, StaleHandleError if the peer has restarted,
        ResourceExhaustedError if either end has reached its limit on open files, and ConfigError or AuthError if the
        two disagree on encryption or credentials.
        """
        failures: dict[type[Link], str] = {}
        for kind in self.kinds:
            if obstacle := self._obstacles.get((peer, kind)):
                failures[kind] = obstacle
                continue
            try:
                link = self._open(kind, peer, deadline)
                link = self._introduce(link, peer, {"service": service, **details}, deadline)
            except Error:
                raise
            except OSError as error:
                if descriptors.ran_out(error):
                    raise descriptors.exhausted(f"this process, which dials the task at {peer.address},") from error
                failures[kind] = kind.describe_failure(peer, error)
                if deadline.expired:
                    break
            else:
                self._note_fallback(peer, kind, failures)
                return link
        reasons = "; ".join(f"{kind.transport}: {reason}" for kind, reason in failures.items())
        raise _unreachable(DeadlineError if deadline.expired else PeerLostError, peer, reasons)

    def forget_obstacles(self) -> None:
        """Tries every transport again, since what blocked one may have been a partition that has healed."""
        self._obstacles.clear()

    def scout(self, peers: Iterable[Card], deadline: Deadline) -> None:
        """Tries a transport that was blocked for one peer on all of these at once, or each would time out in turn."""

        def probe(peer: Card, kind: type[Link]) -> None:
            try:
                self._open(kind, peer, deadline).close()
                self._obstacles[peer, kind] = None
            except OSError as error:
                if not (deadline.expired or descriptors.ran_out(error)):
                    self._obstacles[peer, kind] = kind.describe_failure(peer, error)

        suspects = {kind for _, kind in list(self._obstacles)}
        if unknown := [(peer, kind) for peer in peers for kind in suspects if (peer, kind) not in self._obstacles]:
            with ThreadPoolExecutor(MAX_PROBES_AT_ONCE, "eagermesh-probe") as pool:
                list(pool.map(lambda route: probe(*route), unknown))

    def _open(self, kind: type[Link], peer: Card, deadline: Deadline) -> Link:
        is_probe = self._control and not kind.is_local and kind is not self.kinds[-1]
        return kind.open(peer, _timeout(deadline, PROBE_SECS if is_probe else CONNECT_SECS), self._control)

    def _introduce(self, link: Link, peer: Card, note: dict[str, Any], deadline: Deadline) -> Link:
        await_bytes = partial(self._await_bytes, peer=peer, deadline=deadline)
        try:
            link.settimeout(_timeout(deadline, handshake.HANDSHAKE_SECS))
            link = secure_dialled(link, peer, self._encryption, await_bytes)
            handshake.introduce(link, self._token, peer.incarnation, peer.address, partial(await_bytes, link))
            link.sendall(encode_note(note))
            link.settimeout(None)
        except BaseException as error:
            link.close()
            if isinstance(error, ConnectionResetError) and link.failure:
                raise link.failure from None
            raise
        return link

    def _await_bytes(self, link: Link, peer: Card, deadline: Deadline) -> None:
        """The kernel of a frozen peer still accepts connections, so only liveness can tell it from a busy peer."""
        poller = select.poll()
        poller.register(link, select.POLLIN)
        if poller.poll(POLL_SECS * 1000):
            return
        silences: list[str] = []
        wait = Deadline(handshake.HANDSHAKE_SECS)
        # Anything might listen on a port. Any other link surely leads to the peer, so it waits while that lives.
        waits_while_alive = self._control and link.family == socket.AF_UNIX
        with contextlib.ExitStack() as watching:
            if self._control:
                watching.callback(self._control.watch(peer, silences.append))
            while not poller.poll(POLL_SECS * 1000):
                if silences:
                    raise _unreachable(PeerLostError, peer, silences[0])
                if deadline.expired or (wait.expired and not waits_while_alive):
                    raise TimeoutError(f"it has not answered in {wait.elapsed:.0f} s")
                Wait("connecting", f"the task at {peer.address} to answer", wait).log_if_due()

    def _note_fallback(self, peer: Card, used: type[Link], failures: dict[type[Link], str]) -> None:
        """Only a link that works shows that the faster transports are blocked, rather than that the peer is down."""
        for kind, obstacle in failures.items():
            if kind.is_local:  # it is normal for a peer to be on another host
                continue
            with self._lock:
                self._obstacles[peer, kind] = obstacle
                is_news = peer not in self._reported
                self._reported.add(peer)
            if is_news:
                slower = f"{used.transport}, which is slower than {kind.transport}"
                log.warning("using %s, to the task at %s: %s", slower, peer.address, obstacle)


def _unreachable(kind: type[Error], peer: Card, reason: str) -> Error:
    return kind(f"cannot open a data connection to the task at {peer.address} ({reason})")


def _timeout(deadline: Deadline, at_most: float) -> float:
    return max(deadline.remaining(at_most), 0.001)  # zero would make the socket non-blocking
