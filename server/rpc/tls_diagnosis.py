"""Finds out whether TLS is why a gRPC connection failed. gRPC often says only that the socket closed.

It shakes hands again with the ssl module, and sends nothing further. No answer here leads to a connection without TLS.
"""

import socket
import ssl

import grpc

from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.cluster.encryption import Encryption, token_credentials
from eagermesh.core.cluster.tls import TOKEN_NAME, Tls
from eagermesh.core.errors import ConfigError, Error
from eagermesh.server.rpc import admission

PROBE_SECS = 2.0

_NEVER_CONNECTED = ("Failed to connect to remote host", "timeout", "timed out", "before receiving SETTINGS")


def may_be_tls(error: grpc.RpcError) -> bool:
    """It only spares the functions below a useless dial. Should gRPC change its words, that dial finds nothing."""
    details = error.details() or ""
    return error.code() is grpc.StatusCode.UNAVAILABLE and not any(sign in details for sign in _NEVER_CONNECTED)


def second_try(encryption: Encryption, used: Tls | None, ip: str, address: str) -> Tls | None:
    """After a dial with `used` has failed, the credentials for another, if that would help.

    It does where loopback leads to a task that encrypts: one that binds every address, or a forwarded port.
    Raises if the two ends can never agree. A task that is merely starting or stopping passes.
    """
    if used:
        if objection := _objection(used, ip, address, encryption.allows_plain(ip)):
            raise objection from None
        return None
    try:
        _certificate_at(ip, address)
    except TimeoutError:  # it hung up on plain text at once, so it lives, and is busy
        return encryption.credentials()
    except OSError:
        return None
    if encryption.plaintext:
        raise ConfigError(
            f"the task at {address} encrypts, and this process has --plaintext or EAGERMESH_PLAINTEXT=1; "
            "set that on both sides, or on neither"
        ) from None
    return encryption.credentials()


def _objection(tls: Tls, ip: str, address: str, allows_plain: bool) -> Error | None:
    try:
        if not (_hangs_up(tls, ip, address) and _hangs_up(tls, ip, address)):  # a task that stops does so only once
            return None
    except ssl.SSLCertVerificationError as flaw:
        try:
            return _distrust(tls, flaw, ip, address)
        except OSError:
            return None
    except OSError as error:
        is_plain = isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
        # A plain task on loopback is dialled with TLS if it was taken for a busy one that encrypts, as it restarted.
        return _plain_listener(tls, address) if is_plain and not allows_plain else None
    if tls.is_from_token:  # it has our authority, so our certificate is not why it hangs up
        return None
    if tls.chain:
        return ConfigError(
            f"the task at {address} refused this process's certificate; EAGERMESH_TLS_CERT must be in date, "
            "allow client authentication, and be signed by an authority in that task's EAGERMESH_TLS_CA"
        )
    return ConfigError(
        f"the task at {address} requires a client certificate; set EAGERMESH_TLS_CERT (--tls-cert) and its key"
    )


def _plain_listener(tls: Tls, address: str) -> ConfigError:
    if tls.is_from_token:
        return ConfigError(
            f"this process encrypts, and the task at {address} does not: it has --plaintext or EAGERMESH_PLAINTEXT=1, "
            "or listens on loopback behind a proxy; set that on both sides, or on neither"
        )
    return ConfigError(
        f"this process uses TLS, and the task at {address} does not; set EAGERMESH_TLS_CERT and _CA there, "
        "and leave out --plaintext"
    )


def _distrust(tls: Tls, flaw: ssl.SSLCertVerificationError, ip: str, address: str) -> Error:
    """Why the listener's certificate was refused."""
    theirs_is_from_token = TOKEN_NAME.encode() in _certificate_at(ip, address)
    if tls.is_from_token and theirs_is_from_token:
        try:
            _shake_hands_as(token_credentials(None), ip, address).close()
        except ssl.SSLCertVerificationError:
            return admission.different_token(address)
        return admission.no_token(address)
    if tls.is_from_token:
        return ConfigError(
            f"the task at {address} uses TLS with certificate files, and this process does not; "
            "set EAGERMESH_TLS_CA (--tls-ca)"
        )
    if theirs_is_from_token:
        return ConfigError(
            f"this process uses TLS with certificate files, and the task at {address} does not, but encrypts with its "
            "token; set EAGERMESH_TLS_CERT and _CA there, or unset them here"
        )
    name = tls.name_for(split_address(address)[0])
    return ConfigError(
        f"the certificate of the task at {address} is refused: {flaw.verify_message.rstrip('.')}; "
        f"it must be in date, name {name}, and be signed by an authority in EAGERMESH_TLS_CA"
    )


def _certificate_at(ip: str, address: str) -> bytes:
    """In DER, and unverified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with _shake_hands(context, ip, split_address(address)[1], None) as sock:
        return sock.getpeercert(binary_form=True) or b""


def _hangs_up(tls: Tls, ip: str, address: str) -> bool:
    """In TLS 1.3 a server judges the client after the handshake. If it accepts the client, it sends data first."""
    with _shake_hands_as(tls, ip, address) as sock:
        try:
            return not sock.recv(1)
        except (ssl.SSLError, ConnectionError):
            return True


def _shake_hands_as(tls: Tls, ip: str, address: str) -> ssl.SSLSocket:
    host, port = split_address(address)
    return _shake_hands(tls.client_context(), ip, port, tls.name_for(host))


def _shake_hands(context: ssl.SSLContext, ip: str, port: int, name: str | None) -> ssl.SSLSocket:
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((ip, port), PROBE_SECS) as sock:
        return context.wrap_socket(sock, server_hostname=name)
