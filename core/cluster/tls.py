"""TLS credentials. Those in files are read once and checked, since gRPC would refuse a bad one without saying why."""

import contextlib
import functools
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eagermesh.core.cluster import settings
from eagermesh.core.cluster.addresses import as_ip
from eagermesh.core.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_IDENTITY_BYTES = 32 << 10  # a chain or a key must fit in a pipe
TOKEN_NAME = "token.eagermesh.invalid"  # in every certificate that comes from a token

_BLOCK = re.compile(rb"-----BEGIN ([A-Z0-9 ]{1,40})-----((?:[^-]|-(?!----))*+)-----END \1-----")
_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for not yet valid, and expired
_OTHER_NAME = (62, 64)  # and for another host name, and another IP address


@dataclass(frozen=True, repr=False)  # a repr would show the key
class Tls:
    """All in clean PEM. A process that only dials may have no `chain` and `key`."""

    authorities: bytes
    chain: bytes | None
    key: bytes | None
    mutual: bool
    name: str | None = None  # one that all the tasks' certificates share

    @property
    def is_from_token(self) -> bool:
        return self.name == TOKEN_NAME

    def name_for(self, host: str) -> str:
        """The host name or IP address that a dialler must find in the certificate of the task at this host."""
        ip = as_ip(host)
        return self.name if self.name and (ip or self.is_from_token) else str(ip or host)

    def client_context(self) -> ssl.SSLContext:
        """Trusts and presents what gRPC and the data links do."""
        context = _trusting(self.authorities)
        if self.chain and self.key:
            _present(context, self.chain, self.key)
        return context

    def serves(self, host: str) -> bool:
        """Whether peers that dial this host would find what they look for in the certificate."""
        assert self.chain and self.key
        flaw = _flaw(self.chain, self.key, self.name_for(host))
        return not (flaw and flaw.verify_code in _OTHER_NAME)

    def check_serves(self, host: str) -> None:
        if not (self.chain and self.key):
            raise ConfigError("TLS is on, and a process that listens needs a certificate; set EAGERMESH_TLS_CERT")
        if not self.serves(host):
            raise ConfigError(
                f"peers dial this task at {host}, which the certificate in EAGERMESH_TLS_CERT does not name; "
                f"add {self.name_for(host)} to its subject alternative names, or give the task an address that it names"
            )


def configured() -> Tls | None:
    """None unless certificate files are given."""
    if not settings.tls_is_on():
        return None
    authorities, chain, key = map(settings.variable, settings.TLS_FILES)
    if not authorities:
        raise ConfigError("TLS needs EAGERMESH_TLS_CA (--tls-ca), the authority that signed the tasks' certificates")
    if key and not chain:
        raise ConfigError("EAGERMESH_TLS_KEY is set without its certificate; set EAGERMESH_TLS_CERT (--tls-cert)")
    files = _load(authorities, chain, key, settings.tls_is_mutual())
    rendezvous = settings.variable("EAGERMESH_RENDEZVOUS") or ""
    return _at_rendezvous(files, rendezvous.rpartition(":")[0].strip("[]").lower())


@functools.cache
def _at_rendezvous(files: Tls, host: str) -> Tls:
    """Tasks that meet there are dialled by IP address. If certificates name none, the rendezvous's name stands in."""
    from eagermesh.core.cluster.certificate_names import names_an_ip  # its library is slow to import

    stands_in = host and not as_ip(host) and files.chain and not names_an_ip(files.chain)
    return replace(files, name=host) if stands_in else files


@functools.cache
def _load(authorities_path: str, chain_path: str | None, key_path: str | None, mutual: bool) -> Tls:
    from eagermesh.core.cluster.key_types import check_key_types  # its library is slow to import

    trusted = _certificates(authorities_path, "EAGERMESH_TLS_CA")
    presented = _certificates(chain_path, "EAGERMESH_TLS_CERT") if chain_path else []
    check_key_types(trusted, presented)
    authorities, chain = b"".join(trusted), b"".join(presented)
    if not chain_path:
        return Tls(authorities, None, None, mutual)
    key = _key(key_path, "EAGERMESH_TLS_KEY") if key_path else _key(chain_path, "EAGERMESH_TLS_CERT")
    pair = f"the certificate in {chain_path} and the key in {key_path or chain_path}"
    if max(len(chain), len(key)) > MAX_IDENTITY_BYTES:
        raise ConfigError(f"{pair} may each have {MAX_IDENTITY_BYTES} bytes; list only this task's own chain")
    try:
        flaw = _flaw(chain, key, None)
    except OSError:  # for a pipe, the ssl module reports a failed seek in place of the reason
        raise ConfigError(
            f"{pair} do not match, or the key is damaged or too weak; use the key that the certificate was issued for, "
            "and in a chain put that certificate first"
        ) from None
    if flaw and flaw.verify_code in _OUT_OF_DATE:
        raise ConfigError(f"EAGERMESH_TLS_CERT {chain_path}: {flaw.verify_message}; renew it, or check the clock")
    return Tls(authorities, chain, key, mutual)


def _blocks(path: str, variable: str, kind: bytes) -> list[bytes]:
    content = settings.read_small_file(path, variable, MAX_FILE_BYTES)
    blocks = [block[0] for block in _BLOCK.finditer(content) if block[1].endswith(kind)]
    return [b"".join(line.strip() + b"\n" for line in block.splitlines() if line.strip()) for block in blocks]


def _certificates(path: str, variable: str) -> list[bytes]:
    certificates = _blocks(path, variable, b"CERTIFICATE")
    if not certificates:
        raise ConfigError(f"{variable} {path} holds no certificate; it must be PEM, with a BEGIN CERTIFICATE line")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates).decode("ascii"))
    except (ssl.SSLError, UnicodeDecodeError):
        raise ConfigError(f"{variable} {path} holds a damaged certificate; copy it again") from None
    return certificates


def _key(path: str, variable: str) -> bytes:
    keys = _blocks(path, variable, b"PRIVATE KEY")
    if not keys:
        raise ConfigError(f"{variable} {path} holds no private key in PEM; set EAGERMESH_TLS_KEY to a file that does")
    if re.search(rb"BEGIN ENCRYPTED|Proc-Type: *4,ENCRYPTED", keys[0]):
        raise ConfigError(f"the key in {variable} {path} is encrypted; remove its passphrase with `openssl pkey`")
    return keys[0]


def _flaw(chain: bytes, key: bytes, host: str | None) -> ssl.SSLCertVerificationError | None:
    """What a peer that trusted the chain would object to, found by a handshake in memory."""
    serving, dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), _trusting(chain)
    _present(serving, chain, key)
    dialling.check_hostname = host is not None
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = dialling.wrap_bio(back, there, server_hostname=host), serving.wrap_bio(there, back, True)
    try:
        for side in (client, server, client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLCertVerificationError as flaw:
        return flaw
    return None


def _trusting(authorities: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authorities.decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # they need not be roots
    context.hostname_checks_common_name = False
    return context


def _present(context: ssl.SSLContext, chain: bytes, key: bytes) -> None:
    with _as_path(chain) as chain_path, _as_path(key) as key_path:
        context.load_cert_chain(chain_path, key_path, password=b"")  # with none, OpenSSL might prompt


@contextlib.contextmanager
def _as_path(content: bytes) -> Iterator[str]:
    """The ssl module takes a key only by path, and a pipe keeps it off the disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as writer:
            writer.write(content)
        yield f"/dev/fd/{reading}"
