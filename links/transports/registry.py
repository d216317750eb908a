"""The list of transports, and which of them the settings allow."""

from eagermesh.core.cluster import settings
from eagermesh.core.errors import ConfigError
from eagermesh.links.link import Link
from eagermesh.links.transports import tcp, tunnel, unix

# Fastest first, which is the order in which they are tried.
TRANSPORTS: tuple[type[Link], ...] = (unix.UnixLink, tcp.TcpLink, tunnel.TunnelLink)

AUTO = "auto"


def transport_setting() -> str:
    """The value of EAGERMESH_TRANSPORT, once checked."""
    text = settings.variable("EAGERMESH_TRANSPORT") or AUTO
    kinds = [kind.setting for kind in TRANSPORTS]
    if (setting := text.lower()) != AUTO and setting not in kinds:
        raise ConfigError(f"EAGERMESH_TRANSPORT is {text!r}; use one of {', '.join([AUTO, *kinds])}")
    return setting


def to_listen_on() -> list[type[Link]]:
    """Those that this platform has."""
    return [kind for kind in TRANSPORTS if kind.is_available]


def to_connect_by(setting: str) -> list[type[Link]]:
    """Those to try, in order. Only `auto` falls back from one network transport to another."""
    if setting == AUTO:
        return to_listen_on()
    first = [kind.setting for kind in TRANSPORTS].index(setting)
    kinds = [kind for kind in to_listen_on() if kind in TRANSPORTS[first:]]
    return [kind for kind in kinds if kind.is_local] + [kind for kind in kinds if not kind.is_local][:1]
