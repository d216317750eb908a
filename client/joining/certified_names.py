"""The host at which a task asks to be dialled, when its certificate cannot name an address that is so new."""

import socket

from eagermesh.core.cluster import tls
from eagermesh.core.cluster.addresses import is_loopback
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait
from eagermesh.server.rpc import channels


def certified_host(ip: str, deadline: Deadline) -> str:
    """`ip`, unless only a name in the certificate would do. If none does, the server says so as it starts."""
    files = tls.configured()
    if not files or not files.chain or files.serves(ip):
        return ip
    from eagermesh.core.cluster.certificate_names import host_names  # its library is slow to import

    own_label = socket.gethostname().partition(".")[0].lower()
    # The longest first, since a short name may be known only to this machine.
    names = sorted((name.replace("*", own_label) for name in host_names(files.chain)), key=len, reverse=True)
    wait = Wait("joining", "", deadline, advice="check EAGERMESH_TLS_CERT and the name, or raise startup_timeout")

    def attempt() -> str | None:
        expected = []
        for name in names:
            found = _addresses(name)
            if ip in found:
                return name
            # A scheduler may publish this machine's name late, or leave an earlier run's address there for a while.
            if name.partition(".")[0] == own_label and not any(map(is_loopback, found)):
                expected.append(name)
        wait.awaited = f"{' or '.join(expected)}, which this task's certificate names, to resolve to {ip}"
        return None if expected else ip

    return wait.poll(attempt)


def _addresses(name: str) -> list[str]:
    try:
        return channels.resolve(name)
    except (OSError, UnicodeError):
        return []
