"""One end of a TLS connection, as OpenSSL holds it, and its handshake."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Callable
from functools import partial

from eagermesh.core.cluster.tls import Tls
from eagermesh.core.system import forking
from eagermesh.links.tls import openssl
from eagermesh.links.tls.openssl import ffi, lib

MAX_HANDSHAKE_BYTES = 64 << 10
_PIECE_BYTES = 16 << 10
_REFUSAL = re.compile("alert .*(certificate|unknown ca|decrypt error)")  # the last stands for a false signature


class HandshakeError(ConnectionAbortedError):
    """TLS itself has failed, and not the connection."""

    def __init__(self, reason: str, *, is_untrusted: bool = False) -> None:
        super().__init__(reason)
        self.is_untrusted = is_untrusted  # this end has refused the other's certificate
        self.is_refused = bool(_REFUSAL.search(reason))  # the other end has refused this one's


class Endpoint:
    """OpenSSL reads records from `incoming` and writes them to `outgoing`, which are both in memory."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self.ssl = ffi.gc(openssl.allocated(lib.SSL_new(openssl.context_for(tls))), lib.SSL_free)
        self.incoming, self.outgoing = (openssl.allocated(lib.BIO_new(lib.BIO_s_mem())) for _ in range(2))
        lib.SSL_set_bio(self.ssl, self.incoming, self.outgoing)
        self._received = 0
        forking.disable_in_child(self)

    def addresses(self) -> bytes:
        """All that the native session needs."""
        return openssl.packed(self.ssl, self.incoming, self.outgoing) + openssl.FUNCTIONS

    def after_fork(self) -> None:
        ffi.gc(self.ssl, None)  # it is never freed, since another thread may have been inside OpenSSL

    def accept(self, sock: socket.socket, before_reading: Callable[[], None]) -> None:
        if self._tls.mutual:
            lib.SSL_set_verify(self.ssl, lib.SSL_VERIFY_PEER | lib.SSL_VERIFY_FAIL_IF_NO_PEER_CERT, ffi.NULL)
        lib.SSL_set_accept_state(self.ssl)
        self._drive(partial(lib.SSL_do_handshake, self.ssl), sock, before_reading)

    def connect(self, sock: socket.socket, name: str, before_reading: Callable[[], None]) -> None:
        """A listener judges the dialler's certificate last, so this also awaits its first data, which stays unread."""
        self._expect(name)
        lib.SSL_set_verify(self.ssl, lib.SSL_VERIFY_PEER, ffi.NULL)
        lib.SSL_set_connect_state(self.ssl)
        self._drive(partial(lib.SSL_do_handshake, self.ssl), sock, before_reading)
        self._drive(partial(lib.SSL_peek, self.ssl, ffi.new("char[1]"), 1), sock, before_reading)

    def _expect(self, name: str) -> None:
        checks = lib.SSL_get0_param(self.ssl)
        lib.X509_VERIFY_PARAM_set_hostflags(checks, lib.X509_CHECK_FLAG_NEVER_CHECK_SUBJECT)  # defaults differ
        try:
            address = ipaddress.ip_address(name).packed
        except ValueError:
            host = name.removesuffix(".").encode()
            # To OpenSSL an empty name means that any will do, and one that begins with a dot that any below it will.
            is_set = host[:1] not in b"." and lib.X509_VERIFY_PARAM_set1_host(checks, host, len(host))
        else:
            is_set = lib.X509_VERIFY_PARAM_set1_ip(checks, address, len(address))
        if not is_set:
            lib.ERR_clear_error()
            raise HandshakeError(f"no certificate can name {name!r}", is_untrusted=True)

    def _drive(self, step: Callable[[], int], sock: socket.socket, before_reading: Callable[[], None]) -> None:
        while True:
            lib.ERR_clear_error()
            if (outcome := step()) > 0:
                return self._send(sock)
            if lib.SSL_get_error(self.ssl, outcome) != lib.SSL_ERROR_WANT_READ:
                error = self._failure()
                with contextlib.suppress(OSError):
                    self._send(sock)  # the alert that tells the other end why
                raise error
            self._send(sock)
            before_reading()
            self._receive(sock)

    def _failure(self) -> HandshakeError:
        reason = openssl.take_reason()
        if verdict := lib.SSL_get_verify_result(self.ssl):
            return HandshakeError(ffi.string(lib.X509_verify_cert_error_string(verdict)).decode(), is_untrusted=True)
        return HandshakeError(reason)

    def _send(self, sock: socket.socket) -> None:
        piece = ffi.new("char[]", _PIECE_BYTES)
        while (size := lib.BIO_read(self.outgoing, piece, _PIECE_BYTES)) > 0:
            sock.sendall(ffi.buffer(piece, size))

    def _receive(self, sock: socket.socket) -> None:
        if not (allowed := MAX_HANDSHAKE_BYTES - self._received):
            raise HandshakeError(f"its handshake is longer than {MAX_HANDSHAKE_BYTES} bytes")
        if not (piece := sock.recv(min(allowed, _PIECE_BYTES))):
            raise ConnectionResetError("the other end closed the connection")
        self._received += len(piece)
        lib.BIO_write(self.incoming, piece, len(piece))
