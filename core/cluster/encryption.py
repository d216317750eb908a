"""Who encrypts, and with which credentials.

A listener decides by the address that it binds. A dialler follows the listener, except that it never accepts plain
text from beyond loopback unless it was told to.
"""

import threading
from dataclasses import dataclass
from typing import Self

from eagermesh.core.cluster import settings, tls
from eagermesh.core.cluster.addresses import is_loopback
from eagermesh.core.cluster.tls import Tls
from eagermesh.core.errors import ConfigError

_derived: dict[str | None, Tls] = {}
_deriving = threading.Lock()  # or threads that dial together would each pay for it


@dataclass(frozen=True, repr=False)  # a repr would show the token
class Encryption:
    """The settings at one moment, so that no later change to the environment can turn encryption off."""

    token: str | None
    files: Tls | None = None
    plaintext: bool = False

    @classmethod
    def configured(cls, token: str | None) -> Self:
        plaintext = settings.plaintext()
        if plaintext and settings.tls_is_on():
            raise ConfigError(
                "EAGERMESH_PLAINTEXT (--plaintext) turns encryption off, but a TLS flag or variable turns it on; "
                "leave one of them out"
            )
        return cls(token, tls.configured(), plaintext)

    def credentials(self) -> Tls | None:
        """For a peer that encrypts; None under --plaintext. The first call for a token is slow."""
        return None if self.plaintext else self.files or token_credentials(self.token)

    def allows_plain(self, ip: str) -> bool:
        """Whether a listener that binds this IP address is plain, and a dialler accepts plain text from it."""
        return self.plaintext or (not self.files and is_loopback(ip))

    def at(self, ip: str) -> Tls | None:
        """What a listener that binds this IP address uses, and what a dialler expects there."""
        return None if self.allows_plain(ip) else self.credentials()

    def is_slow_at(self, ip: str) -> bool:
        """Whether `at` has yet to derive the credentials."""
        return not (self.allows_plain(ip) or self.files or self.token in _derived)


def token_credentials(token: str | None) -> Tls:
    """Those for no token are known to all. They stop whoever only reads the traffic, and prove nothing."""
    if token not in _derived:
        from eagermesh.core.cluster.token_certificates import issue  # its library is slow to import

        with _deriving:
            if token not in _derived:
                _derived[token] = Tls(*issue(token, tls.TOKEN_NAME), mutual=True, name=tls.TOKEN_NAME)
    return _derived[token]
