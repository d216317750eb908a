"""A link whose bytes cross its socket as TLS records."""

import errno
import math
import os
import select
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

from eagermesh.core.cluster.tls import Tls
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.links.link import Link
from eagermesh.links.tls.endpoint import Endpoint
from eagermesh.links.wire import describe_ending
from eagermesh.native.loader import IS_NATIVE

if TYPE_CHECKING or IS_NATIVE:
    from eagermesh.native.extension import Session
else:
    from eagermesh.links.tls.portable_session import Session

_LONGEST_POLL_SECS = 3600


class TlsLink(Link):
    """Stands in for a link of any transport that is not confidential, and takes over its socket.

    That socket never blocks, so the timeout is kept here. It can be polled as any other, since the session leaves it
    readable for as long as there is anything to read.
    """

    transport = "tls"
    is_confidential = True

    _timeout: float | None = None
    _is_sending = False  # it stays set after a `sendall` that did not finish

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        super().setblocking(False)
        self._sending = threading.RLock()

    @classmethod
    def from_socket(cls, sock: socket.socket) -> Self:
        link = super().from_socket(sock)
        link.settimeout(sock.gettimeout())
        if isinstance(sock, TlsLink):
            link.session = sock.session
        return link

    def accept_tls(self, tls: Tls, deadline: Deadline) -> None:
        def limit_wait() -> None:  # for the whole handshake, so that a trickle cannot extend it
            if deadline.expired:
                raise TimeoutError("timed out")
            self.settimeout(max(deadline.remaining(), 0.001))

        endpoint = Endpoint(tls)
        endpoint.accept(self, limit_wait)
        self.session = Session(endpoint)

    def connect_tls(self, tls: Tls, host: str, await_peer: Callable[[], None]) -> None:
        """Returns once the listener has sent data, which a poll does not show until some of it has been read."""
        endpoint = Endpoint(tls)
        endpoint.connect(self, tls.name_for(host), await_peer)
        self.session = Session(endpoint)

    def settimeout(self, value: float | None, /) -> None:
        self._timeout = value

    def gettimeout(self) -> float | None:
        return self._timeout

    def setblocking(self, flag: bool, /) -> None:
        self._timeout = None if flag else 0.0

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        buffer = bytearray(size)
        return bytes(buffer[: self.recv_into(buffer, size, flags)])

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer).cast("B")[: nbytes or None]
        return self._move(view, select.POLLIN, flags, fills=bool(flags & socket.MSG_WAITALL))

    def send(self, data: Any, flags: int = 0, /) -> int:
        """What it does not take must be offered again, unchanged."""
        with self._sending:
            self._forget_unfinished()
            return self._move(memoryview(data).cast("B"), select.POLLOUT, flags, fills=False)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        view = memoryview(data).cast("B")
        with self._sending:
            self._forget_unfinished()
            self._is_sending = True
            while view:
                view = view[self._move(view, select.POLLOUT, flags, fills=True) :]
            self._is_sending = False

    def _bypass(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this would bypass the link's encryption")

    dup = sendmsg = sendto = sendfile = recvmsg = recvmsg_into = recvfrom = recvfrom_into = _bypass

    def _forget_unfinished(self) -> None:
        if self._is_sending and self.session:
            self.session.abandon_write()
        self._is_sending = False

    def _move(self, view: memoryview, event: int, flags: int, *, fills: bool) -> int:
        """Waits until some bytes have moved. If it `fills`, it waits a little for the rest, without the GIL."""
        if flags & ~(socket.MSG_DONTWAIT | socket.MSG_WAITALL):
            self._bypass()
        if not view:
            return 0
        timeout = 0.0 if flags & socket.MSG_DONTWAIT else self._timeout
        deadline = Deadline(math.inf if timeout is None else timeout)
        while (moved := self._attempt(view, event, deadline.remaining(TICK_SECS) if fills else 0)) is None:
            if timeout == 0:
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            if deadline.expired:
                raise TimeoutError("timed out")
            poller = select.poll()
            poller.register(self._descriptor(), event)
            poller.poll(deadline.remaining(_LONGEST_POLL_SECS) * 1000)
        return moved

    def _attempt(self, view: memoryview, event: int, seconds: float) -> int | None:
        self._descriptor()  # a forked child must stop here, before it takes a lock of the session
        try:
            if self.session:
                return (self.session.read if event == select.POLLIN else self.session.write)(self, view, seconds)
            return (super().recv_into if event == select.POLLIN else super().send)(view)  # for the handshake
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno == errno.EBADMSG:
                raise ConnectionAbortedError(errno.EBADMSG, describe_ending(errno.EBADMSG)) from None
            raise

    def _descriptor(self) -> int:
        if (descriptor := self.fileno()) < 0:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return descriptor
