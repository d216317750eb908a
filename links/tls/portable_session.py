"""The records of a TLS session in plain Python. native/lane/session.h states the rules, which hold here too.

Ctrl-C may land between any two calls. So each call that moves bytes has its count stored before a handler can run, and
whatever is left half done is finished by the next read or write.
"""

import contextlib
import errno
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from eagermesh.core.dtypes import Array
from eagermesh.links.tls.endpoint import Endpoint
from eagermesh.links.tls.openssl import ffi, lib

_RECORD_BYTES = 16 << 10
_BATCH_BYTES = 4 * _RECORD_BYTES  # OpenSSL's buffers stay as long as the longest batch


def _count(outcomes: Iterator[int], total: list[int] | Array, times: int = 1) -> int:
    """Makes the one call into C that `outcomes` stands for, and adds its result to the total if it is positive."""
    counts: list[int] = []
    try:
        counts.extend(outcomes)
    finally:
        if counts and counts[0] > 0:
            total[0] += times * counts[0]
    return counts[0]


class Session:
    """Its socket must not block. It always keeps that readable while it holds bytes."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.RLock()  # a signal handler may read while its thread writes
        self._error = 0
        self._peeked = [0]  # bytes that OpenSSL has been given, and that are still in the socket
        self._sent = [0]  # bytes that the socket has taken, and that are still in `outgoing`
        self._owed: int | None = None

    def read(self, sock: socket.socket, buffer: memoryview, seconds: float, /) -> int | None:
        return self._move(sock, select.POLLIN, seconds, lambda: self.receive(sock, buffer, [0]))

    def write(self, sock: socket.socket, buffer: memoryview, seconds: float, /) -> int | None:
        return self._move(sock, select.POLLOUT, seconds, lambda: self.send(sock, buffer, [0], is_last=True))

    def abandon_write(self) -> None:
        self._owed = None

    def receive(self, sock: socket.socket, view: memoryview, done: list[int] | Array) -> int:
        """As a socket's `recv_into`, and adds the count to `done`."""
        with self._lock:
            if not (moved := self._unseal(sock, view, done)):
                self._check()
                if not (records := socket.socket.recv(sock, _BATCH_BYTES, socket.MSG_PEEK)):
                    return 0
                if _count(map(lib.BIO_write, [self._endpoint.incoming], [records], [len(records)]), self._peeked) <= 0:
                    self._break_off(sock, errno.ENOMEM)
                moved = self._unseal(sock, view, done)
            if not moved:
                self._check()
                raise BlockingIOError
            return moved

    def send(self, sock: socket.socket, view: memoryview, done: list[int] | Array, *, is_last: bool) -> int:
        """As a socket's `send`, and adds the count to `done`. Unless `is_last`, the writer promises to bring more."""
        with self._lock:
            if self._owed not in (None, view[0]):
                self._break_off(sock, errno.EPROTO)
            self._check()
            self._flush(sock)
            moved = 0
            if self._owed is None:
                moved = self._seal(sock, view[:_BATCH_BYTES], done, is_last and len(view) <= _BATCH_BYTES)
                try:
                    self._flush(sock)
                except OSError as error:
                    if not moved or error.errno is None:  # the second was raised by a signal handler
                        raise
                    return moved
            if self._owed is not None:
                self._owed, moved = None, moved + 1
                done[0] += 1
            return moved

    @staticmethod
    def _move(sock: socket.socket, event: int, seconds: float, attempt: Callable[[], int]) -> int | None:
        with contextlib.suppress(BlockingIOError):
            return attempt()
        if seconds:
            poller = select.poll()
            poller.register(sock, event)
            poller.poll(seconds * 1000)
        return None

    def _unseal(self, sock: socket.socket, view: memoryview, done: list[int] | Array) -> int:
        ssl, moved, start = self._endpoint.ssl, 0, ffi.from_buffer(view, require_writable=True)
        lib.ERR_clear_error()
        while moved < len(view) and not self._error:
            size = min(len(view) - moved, _RECORD_BYTES)
            if (count := _count(map(lib.SSL_read, [ssl], [start + moved], [size]), done)) <= 0:
                if (reason := lib.SSL_get_error(ssl, count)) != lib.SSL_ERROR_WANT_READ:
                    self._break_off(sock, errno.ECONNRESET if reason == lib.SSL_ERROR_ZERO_RETURN else errno.EBADMSG)
                break
            moved += count
        kept = bool(lib.SSL_pending(ssl) or len(_contents(self._endpoint.incoming)))
        while (extra := self._peeked[0] - kept) > 0 and not self._error:
            if not _count(map(socket.socket.recv_into, [sock], [bytearray(extra)]), self._peeked, -1):
                self._break_off(sock, errno.ECONNRESET)
        return moved

    def _seal(self, sock: socket.socket, view: memoryview, done: list[int] | Array, is_last: bool) -> int:
        counts: list[int] = []
        size, owed = len(view), view[-1] if is_last else None
        try:
            counts.extend(map(lib.SSL_write, [self._endpoint.ssl], [ffi.from_buffer(view)], [size]))
        finally:
            if counts == [size]:
                self._owed = owed
                done[0] += size - is_last
        if counts != [size]:
            self._break_off(sock, errno.EPROTO)
            self._check()
        return size - is_last

    def _flush(self, sock: socket.socket) -> None:
        """Raises BlockingIOError unless the socket takes every record."""
        outgoing = self._endpoint.outgoing
        while rest := _contents(outgoing)[self._sent[0] :]:
            _count(map(socket.socket.send, [sock], [rest]), self._sent)
        if size := self._sent[0]:
            _count(map(lib.BIO_read, [outgoing], [ffi.from_buffer(bytearray(size))], [size]), self._sent, -1)

    def _break_off(self, sock: socket.socket, error: int) -> None:
        self._error = self._error or error
        lib.ERR_clear_error()
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def _check(self) -> None:
        if self._error:
            raise OSError(self._error, os.strerror(self._error))


def _contents(bio: Any) -> memoryview:
    start = ffi.new("char **")
    size = lib.BIO_get_mem_data(bio, start)
    return memoryview(ffi.buffer(start[0], size) if size else b"")
