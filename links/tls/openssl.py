"""The OpenSSL inside the `cryptography` package, through the binding that it keeps for pyOpenSSL.

The `ssl` module cannot serve: C could not reach its sessions, it cannot prefer AES-128 in TLS 1.3, and a system's
library is often too old to use the widest AES instructions. Neither it nor this binding offers SSL_key_update, so a
link keeps its keys for life; docs/security.md states what follows.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any

from cryptography.hazmat.bindings.openssl.binding import Binding

from eagermesh.core.cluster.tls import Tls
from eagermesh.core.errors import ConfigError

ffi: Any = Binding.ffi
lib: Any = Binding().lib

_MODE_NO_AUTO_CHAIN = 0x8  # or each handshake would verify this end's own chain, and add the authority to it

# In the order of `OpenSsl`, in native/lane/session.c.
_CALLED_FROM_C = "SSL_read SSL_write SSL_pending SSL_get_error BIO_read BIO_write BIO_get_mem_data ERR_clear_error"


def packed(*pointers: Any) -> bytes:
    return struct.pack(f"{len(pointers)}P", *(int(ffi.cast("uintptr_t", pointer)) for pointer in pointers))


FUNCTIONS = packed(*(getattr(lib, name) for name in _CALLED_FROM_C.split()))


def take_reason() -> str:
    """Why this thread's last call failed."""
    text = lib.ERR_reason_error_string(lib.ERR_get_error())
    lib.ERR_clear_error()
    return str(ffi.string(text).decode()) if text else "no reason given"


def allocated(pointer: Any) -> Any:
    if not pointer:
        raise MemoryError(f"OpenSSL cannot allocate: {take_reason()}")
    return pointer


@functools.lru_cache(maxsize=16)
def context_for(tls: Tls) -> Any:
    """An SSL_CTX that serves both for dialling and for listening."""
    context = ffi.gc(allocated(lib.SSL_CTX_new(lib.TLS_method())), lib.SSL_CTX_free)
    _require(lib.SSL_CTX_set_min_proto_version(context, lib.TLS1_3_VERSION))
    _require(lib.SSL_CTX_set_ciphersuites(context, b"TLS_AES_128_GCM_SHA256"))
    # No session is ever resumed, so each link checks the certificates anew.
    lib.SSL_CTX_set_options(context, lib.SSL_OP_NO_TICKET)
    lib.SSL_CTX_set_session_cache_mode(context, lib.SSL_SESS_CACHE_OFF)
    lib.SSL_CTX_set_mode(context, _MODE_NO_AUTO_CHAIN)
    trusted = lib.SSL_CTX_get_cert_store(context)
    _require(lib.X509_STORE_set_flags(trusted, lib.X509_V_FLAG_PARTIAL_CHAIN))  # as for gRPC, they need not be roots
    for authority in _certificates(tls.authorities):
        _require(lib.X509_STORE_add_cert(trusted, authority))
    if tls.chain and tls.key:
        own, *intermediates = _certificates(tls.chain)
        _require(lib.SSL_CTX_use_certificate(context, own))
        for intermediate in intermediates:
            _require(lib.SSL_CTX_add_extra_chain_cert(context, allocated(lib.X509_dup(intermediate))))
        key = lib.PEM_read_bio_PrivateKey(_reader(tls.key), ffi.NULL, ffi.NULL, ffi.new("char[]", b""))
        _require(bool(key) and lib.SSL_CTX_use_PrivateKey(context, ffi.gc(key, lib.EVP_PKEY_free)))
    return context


def _require(outcome: int) -> None:
    if outcome != 1:
        raise ConfigError(f"the TLS credentials cannot be used for data links: {take_reason()}")


def _reader(pem: bytes) -> Any:
    reader = ffi.gc(allocated(lib.BIO_new(lib.BIO_s_mem())), lib.BIO_free)
    lib.BIO_write(reader, pem, len(pem))
    return reader


def _certificates(pem: bytes) -> Iterator[Any]:
    reader = _reader(pem)
    for _ in range(pem.count(b"-----BEGIN ")):
        certificate = lib.PEM_read_bio_X509(reader, ffi.NULL, ffi.NULL, ffi.NULL)
        _require(bool(certificate))
        yield ffi.gc(certificate, lib.X509_free)
