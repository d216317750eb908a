"""The first bytes on every link: each end proves the token without sending it.

listener:  greeting, incarnation, challenge
connector: challenge, proof
listener:  verdict, proof

A listener that encrypts first says so, and all of this then goes inside TLS.
"""

import hmac
import secrets
import socket
from collections.abc import Callable

from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AuthError, StaleHandleError
from eagermesh.core.system import descriptors
from eagermesh.links.wire import read_exactly

HANDSHAKE_SECS = 30.0
INCARNATION_BYTES = 16

_GREETING = b"eagermesh-data/1"
# Sent in place of the greeting by a task that has no descriptor for the link. Its limit follows, in digits.
_OUT_OF_DESCRIPTORS = b"eagermesh-full/1 "
_TLS_FOLLOWS = b"eagermesh-tls/1\n"
_CHALLENGE_BYTES = 16
_PROOF_BYTES = 32
_ACCEPTED, _REFUSED = b"+", b"-"


def _proof(token: str | None, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest((token or "").encode(), role + transcript, "sha256")


def announce_tls(sock: socket.socket) -> None:
    """Or a connector that expects plain text would wait for a greeting, while the listener waited for TLS to begin."""
    sock.sendall(_TLS_FOLLOWS)


def admit(sock: socket.socket, token: str | None, incarnation: str, deadline: Deadline) -> bool:
    """The listener's side. Returns whether the connector holds the token."""
    sock.settimeout(HANDSHAKE_SECS)
    opening = _GREETING + bytes.fromhex(incarnation) + secrets.token_bytes(_CHALLENGE_BYTES)
    sock.sendall(opening)
    answer = b""
    while missing := _CHALLENGE_BYTES + _PROOF_BYTES - len(answer):
        sock.settimeout(max(deadline.remaining(), 0.001))  # for the whole answer, so that a trickle cannot extend it
        if not (piece := sock.recv(missing)):
            return False
        answer += piece
    transcript = opening + answer[:_CHALLENGE_BYTES]
    if not hmac.compare_digest(answer[_CHALLENGE_BYTES:], _proof(token, b"dialler", transcript)):
        sock.sendall(_REFUSED + bytes(_PROOF_BYTES))
        return False
    sock.sendall(_ACCEPTED + _proof(token, b"listener", transcript))
    return True


def refuse_for_want_of_descriptors(sock: socket.socket) -> None:
    sock.send(b"%s%d" % (_OUT_OF_DESCRIPTORS, descriptors.own_limit()))


def announces_tls(sock: socket.socket, address: str) -> bool:
    """Looks at a listener's first bytes, which have arrived. It takes them only if they say that TLS follows."""
    first_bytes = sock.recv(len(_OUT_OF_DESCRIPTORS) + 20, socket.MSG_PEEK)
    limit = first_bytes.removeprefix(_OUT_OF_DESCRIPTORS)
    if first_bytes.startswith(_OUT_OF_DESCRIPTORS) and limit.isdigit():
        raise descriptors.exhausted(f"the task at {address}", int(limit))
    return first_bytes.startswith(_TLS_FOLLOWS) and bool(read_exactly(sock, len(_TLS_FOLLOWS)))


def read_opening(sock: socket.socket) -> bytes:
    opening = read_exactly(sock, len(_GREETING) + INCARNATION_BYTES + _CHALLENGE_BYTES)
    if not opening.startswith(_GREETING):
        raise ConnectionRefusedError("what listens there is not an eagermesh data port")
    return opening


def introduce(
    sock: socket.socket, token: str | None, incarnation: str, address: str, await_peer: Callable[[], None]
) -> None:
    """The connector's side, once the listener has spoken. `await_peer` waits until the socket is readable."""
    opening = read_opening(sock)
    if not opening.startswith(bytes.fromhex(incarnation), len(_GREETING)):
        raise StaleHandleError(f"the task at {address} has restarted")
    challenge = secrets.token_bytes(_CHALLENGE_BYTES)
    sock.sendall(challenge + _proof(token, b"dialler", opening + challenge))
    await_peer()
    verdict = read_exactly(sock, len(_ACCEPTED) + _PROOF_BYTES)
    if not hmac.compare_digest(verdict, _ACCEPTED + _proof(token, b"listener", opening + challenge)):
        raise AuthError(f"the task at {address} holds a different token; give every task the same EAGERMESH_TOKEN")
