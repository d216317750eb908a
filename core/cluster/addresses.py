"""The host:port form in which tasks are named."""

import ipaddress
import re

from eagermesh.core.errors import ConfigError

_HOST_NAME = re.compile(r"(?=.{1,253}$)(?![0-9.]+$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?")
_PORT = re.compile(r"[0-9]{1,5}")


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The host, without brackets, and the port of an address that has been checked."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Judged by its spelling alone."""
    ip = as_ip(host)
    ip = getattr(ip, "ipv4_mapped", None) or ip  # Pythons differ over ::ffff:127.0.0.1
    return ip.is_loopback if ip else host.rstrip(".") == "localhost"


def checked_address(value: object, field: str) -> str:
    """One spelling for each address, so that equal clusters compare equal."""

    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{field} is {value!r:.300}, which {problem}")

    if not isinstance(value, str):
        raise refuse('is not text; write "host:port"')
    text = value.strip()
    if "://" in text:
        raise refuse(f"is a URL; write {text.partition('://')[2].rstrip('/')!r}")
    if "@" in text:
        raise refuse(f"has a user name; write {text.rpartition('@')[2]!r}")
    if "," in text:
        raise refuse("holds several addresses; make each an item of its own")
    host, colon, port = text.rpartition(":")
    if ":" in host and as_ip(host):
        raise refuse(f"is an IPv6 address without brackets; write {join_address(host, port)!r}")
    if not colon or not port or text.endswith("]") or as_ip(text):
        example = join_address(text.removesuffix(":").strip("[]") or "host", 2222)
        raise refuse(f"has no port; write it like {example!r}")
    if not _PORT.fullmatch(port) or int(port) > 65535:
        raise refuse("has a bad port; use a number from 0 to 65535")
    return join_address(checked_host(host, f"the host in {field}"), int(port))


def checked_host(host: str, field: str) -> str:
    ip = as_ip(host[1:-1] if host.startswith("[") and host.endswith("]") else host)
    if ip is None and not _HOST_NAME.fullmatch(host.lower()):
        raise ConfigError(f"{field} is {host!r:.300}, which is neither a host name nor an IP address")
    if ip is not None and ip.is_unspecified:
        raise ConfigError(f"{field} is {host!r}, which no peer can dial; use a name or an address of that machine")
    return str(ip or host.lower())
