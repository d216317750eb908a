"""Puts TLS around a link where its listener has credentials, and names the cause if the two ends do not agree.

The listener's announcement is no negotiation: a connector goes on in plain text only where its own settings allow that.
"""

from collections.abc import Callable
from functools import partial

from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.cluster.tls import Tls
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AuthError, ConfigError, Error
from eagermesh.links import handshake
from eagermesh.links.link import Card, Link


class Securer:
    """A listener's side."""

    def __init__(self, tls: Tls) -> None:
        from eagermesh.links.tls import link, openssl  # OpenSSL is slow to load

        openssl.context_for(tls)  # so that unusable credentials are refused now, and not on each link
        self._tls, self._kind = tls, link.TlsLink

    def take_over(self, link: Link) -> Link:
        """Does not block."""
        return link if link.is_confidential else self._kind.from_socket(link)

    def shake_hands(self, link: Link, deadline: Deadline) -> None:
        if isinstance(link, self._kind):
            handshake.announce_tls(link)
            link.accept_tls(self._tls, deadline)


def secure_dialled(link: Link, peer: Card, encryption: Encryption | None, await_bytes: Callable[[Link], None]) -> Link:
    """Gives the link itself, or the one that has taken it over. Either way the listener's greeting is there to read."""
    await_bytes(link)
    if not handshake.announces_tls(link, peer.address):
        if encryption and not link.is_confidential and not encryption.allows_plain(link.getpeername()[0]):
            handshake.read_opening(link)  # another program on that port is no mistake of the user's
            raise _not_encrypted(peer, encryption)
        return link
    if not (tls := encryption.credentials() if encryption else None):
        raise ConfigError(
            f"the task at {peer.address} encrypts its data with TLS, and this process does not; "
            "unset EAGERMESH_PLAINTEXT (--plaintext) here, or set it there too"
        )
    from eagermesh.links.tls.endpoint import HandshakeError
    from eagermesh.links.tls.link import TlsLink

    secured = TlsLink.from_socket(link)
    try:
        secured.connect_tls(tls, peer.host, partial(await_bytes, secured))
    except BaseException as error:
        secured.close()
        if isinstance(error, HandshakeError) and error.is_untrusted:
            raise _untrusted(peer, tls, str(error)) from None
        if isinstance(error, HandshakeError) and error.is_refused:
            raise _refused(peer, tls) from None
        raise
    return secured


def _not_encrypted(peer: Card, encryption: Encryption) -> Error:
    advice = (
        "set EAGERMESH_TLS_CERT and _CA there"
        if encryption.files
        else "unset EAGERMESH_PLAINTEXT (--plaintext) there, or set it here too"
    )
    return ConfigError(f"this process encrypts its data with TLS, and the task at {peer.address} does not; {advice}")


def _untrusted(peer: Card, tls: Tls, reason: str) -> Error:
    if tls.is_from_token:
        return AuthError(
            f"the task at {peer.address} holds a different token; give every task the same EAGERMESH_TOKEN, "
            "and set EAGERMESH_TLS_CA here if it has a certificate of its own"
        )
    return ConfigError(
        f"the certificate of the task at {peer.address} is refused: {reason}; "
        f"it must be in date, name {tls.name_for(peer.host)}, and be signed by an authority in EAGERMESH_TLS_CA"
    )


def _refused(peer: Card, tls: Tls) -> Error:
    if not tls.chain:
        return ConfigError(
            f"the task at {peer.address} requires a client certificate; set EAGERMESH_TLS_CERT (--tls-cert) and its key"
        )
    return ConfigError(
        f"the task at {peer.address} refused this process's certificate; EAGERMESH_TLS_CERT must be in date, "
        "allow client authentication, and be signed by an authority in that task's EAGERMESH_TLS_CA"
    )
