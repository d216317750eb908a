"""Accepts links on every transport, and hands those that prove the token to a service."""

import contextlib
import logging
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from eagermesh.core.cluster.tls import Tls
from eagermesh.core.concurrency.alarm import Alarm
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.core.errors import AbortedError
from eagermesh.core.system import descriptors, forking
from eagermesh.links import handshake
from eagermesh.links.link import Link
from eagermesh.links.securing import Securer
from eagermesh.links.transports import registry
from eagermesh.links.wire import read_note

log = logging.getLogger("eagermesh")

MAX_UNPROVEN = 128
GRACE_SECS = 1.0  # without it, the peers of a large group would push each other out as they connect together

# Runs on the link's own thread, and gets the connector's note. The link is closed when it returns.
Handler: TypeAlias = Callable[[Link, dict[str, Any]], None]


class Listener:
    """Checks each link's token, then hands it to the handler of the service that its note names.

    With `port` None it listens nowhere, and serves only the links that it adopts. With `tls` it encrypts every
    link that is not confidential already.
    """

    def __init__(self, host: str, token: str | None, port: int | None = 0, tls: Tls | None = None) -> None:
        self._securer = Securer(tls) if tls and port is not None else None
        self.incarnation = secrets.token_hex(handshake.INCARNATION_BYTES)
        self._token = token
        self._handlers: dict[str, Handler] = {}
        self._serving: dict[Link, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._unproven = _UnprovenLinks()
        self._sockets: dict[socket.socket, type[Link]] = {}
        with contextlib.ExitStack() as opened:
            for kind in registry.to_listen_on():
                if port is not None and (listening := kind.listening_socket(host, port, self.incarnation)):
                    sock = opened.enter_context(listening)
                    self._sockets[sock] = kind
                    forking.close_in_child(sock).setblocking(False)
            self._alarm = opened.enter_context(contextlib.closing(Alarm()))
            self._reserve = opened.enter_context(contextlib.closing(descriptors.Reserve(1)))
            self._opened = opened.pop_all()
        self.port: int = next((sock.getsockname()[1] for sock in self._sockets if sock.family != socket.AF_UNIX), 0)
        forking.disable_in_child(self)
        self._acceptor = threading.Thread(target=self._accept_forever, name="eagermesh-accept", daemon=True)
        self._acceptor.start()

    def serve(self, service: str, handler: Handler) -> None:
        self._handlers[service] = handler

    def adopt(self, link: Link) -> None:
        """Treats a link that arrived in some other way as if it had been accepted."""
        thread = threading.Thread(target=self._handle, args=(link,), name="eagermesh-connection", daemon=True)
        with self._lock:
            if self._closed:
                link.close()
                raise AbortedError("this task has stopped")
            try:
                thread.start()
            except RuntimeError:  # a large group's peers may dial while this process is exiting
                link.close()
                raise AbortedError("this task can start no thread") from None
            self._serving[link] = thread

    def close(self) -> None:
        if self._closed:
            return
        with self._lock:
            self._closed = True
            serving = dict(self._serving)
        self._alarm.ring()
        self._acceptor.join()
        self._opened.close()
        for link in serving:
            link.hang_up()
        for thread in serving.values():
            thread.join(timeout=1)

    def after_fork(self) -> None:
        self._closed = True

    def _accept_forever(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._alarm, selectors.EVENT_READ)
            for sock in self._sockets:
                selector.register(sock, selectors.EVENT_READ, sock)
            while not self._closed:
                for key, _ in selector.select():
                    if key.data:
                        self._accept(key.data)

    def _accept(self, sock: socket.socket) -> None:
        try:
            link = self._sockets[sock].from_socket(sock.accept()[0])
            if self._securer:
                link = self._securer.take_over(link)
            self._reserve.refill()
            self._unproven.add(link)
            self.adopt(link)
        except (BlockingIOError, ConnectionAbortedError, AbortedError):
            pass
        except OSError as error:
            if descriptors.ran_out(error):
                self._turn_away(sock)
            else:
                log.warning("cannot accept a data connection: %s", error)
                time.sleep(1)  # trying again at once would spin

    def _turn_away(self, sock: socket.socket) -> None:
        """Spends the reserved descriptor on saying why, or the connector would wait for its whole timeout."""
        try:
            with self._reserve.released(), sock.accept()[0] as accepted:
                handshake.refuse_for_want_of_descriptors(accepted)
        except OSError:  # another thread took the descriptor first, or the connector has gone
            time.sleep(TICK_SECS)

    def _handle(self, link: Link) -> None:
        try:
            deadline = Deadline(handshake.HANDSHAKE_SECS)
            if self._securer:
                self._securer.shake_hands(link, deadline)
            if handshake.admit(link, self._token, self.incarnation, deadline):
                self._unproven.remove(link)
                link.settimeout(handshake.HANDSHAKE_SECS)
                note = read_note(link)
                link.settimeout(None)
                if handler := self._handlers.get(str(note.get("service"))):
                    handler(link, note)
        except OSError as error:
            log.debug("a data connection ended: %s", error)
        finally:
            self._unproven.remove(link)
            with self._lock:
                del self._serving[link]
            link.close()


class _UnprovenLinks:
    """Bounds the accepted links that have yet to prove the token.

    When there are too many the oldest is cut, since refusing the newest would let idle strangers lock clients out.
    """

    def __init__(self) -> None:
        self._graces: dict[Link, Deadline] = {}
        self._shrunk = threading.Condition()

    def add(self, link: Link) -> None:
        with self._shrunk:
            while len(self._graces) >= MAX_UNPROVEN:
                oldest, grace = next(iter(self._graces.items()))
                if grace.expired:
                    del self._graces[oldest]
                    oldest.hang_up()
                else:
                    self._shrunk.wait(grace.remaining())
            self._graces[link] = Deadline(GRACE_SECS)

    def remove(self, link: Link) -> None:
        with self._shrunk:
            self._graces.pop(link, None)
            self._shrunk.notify()
