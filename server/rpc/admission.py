"""The token check of the control plane, in which the token itself never travels.

A challenge is tied to one connection, so the credential that answers it is useless on any other.
"""

import hmac
import logging
import secrets
from typing import Any, TypeAlias

import grpc

from eagermesh.core.errors import AuthError
from eagermesh.protos import admission_pb2 as pb
from eagermesh.protos import admission_pb2_grpc

log = logging.getLogger("eagermesh")

Metadata: TypeAlias = tuple[tuple[str, bytes], ...]
RpcContext: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# The trailer of a call that is refused because its credential was issued on another connection, as after a restart.
STALE_CREDENTIAL = ("eagermesh-credential", "stale")

_CREDENTIAL = "eagermesh-credential-bin"
OPEN_METHODS = ("/grpc.health.v1.Health/", "/grpc.reflection.", "/eagermesh.v1.Admission/Challenge")


class NoTokenError(AuthError):
    """The dialler holds a token, and the listener was started without one."""


def different_token(address: str) -> AuthError:
    return AuthError(
        f"the task at {address} holds a different token; give every task the same EAGERMESH_TOKEN, "
        "or run them all as one user with the same ~/.config/eagermesh/token"
    )


def no_token(address: str) -> NoTokenError:
    return NoTokenError(
        f"the task at {address} holds a different token: none at all; "
        "start it without --insecure and with the same EAGERMESH_TOKEN, or give this process no token"
    )


def _proof(token: str | None, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest((token or "").encode(), b"eagermesh-control/1 " + role + challenges, "sha256")


class Introduction:
    """The dialler's side: its answer to a listener's challenge, and a challenge in return."""

    def __init__(self, token: str | None, reply: pb.ChallengeReply) -> None:
        self.metadata: Metadata = ((_CREDENTIAL, reply.challenge + _proof(token, b"dialler", reply.challenge)),)
        self.request = pb.ProveRequest(challenge=secrets.token_bytes(32))
        self._token = token
        self._challenges = reply.challenge + self.request.challenge

    def verify(self, reply: pb.ProveReply, address: str) -> None:
        if hmac.compare_digest(reply.proof, _proof(self._token, b"listener", self._challenges)):
            return
        if reply.proof == _proof(None, b"listener", self._challenges):
            raise no_token(address)
        raise different_token(address)


class Admission(admission_pb2_grpc.AdmissionServicer):
    """The listener's side."""

    def __init__(self, token: str | None) -> None:
        self._token = token
        self._secret = secrets.token_bytes(32)
        self._has_warned = False

    async def Challenge(self, request: pb.ChallengeRequest, context: RpcContext) -> pb.ChallengeReply:
        return pb.ChallengeReply(challenge=self._challenge(context))

    async def Prove(self, request: pb.ProveRequest, context: RpcContext) -> pb.ProveReply:
        return pb.ProveReply(proof=_proof(self._token, b"listener", self._challenge(context) + request.challenge))

    def objection(self, method: str, context: RpcContext) -> str | None:
        """Why a call is refused, if it is."""
        if method.startswith(OPEN_METHODS):
            return None
        credential = next((value for key, value in context.invocation_metadata() or () if key == _CREDENTIAL), None)
        if not isinstance(credential, bytes):
            return None if self._token is None else "this call needs proof of the token"
        challenge = self._challenge(context)
        if not credential.startswith(challenge):
            context.set_trailing_metadata((STALE_CREDENTIAL,))
            return "the credential was issued on another connection"
        if self._token is None:  # a dialler that holds one learns from our proof that we do not
            return None
        if hmac.compare_digest(credential, challenge + _proof(self._token, b"dialler", challenge)):
            return None
        level = logging.DEBUG if self._has_warned else logging.WARNING  # a stranger must not fill the log
        log.log(level, "refused %s, which holds a different token; see EAGERMESH_TOKEN", context.peer())
        self._has_warned = True
        return "the token differs"

    def _challenge(self, context: RpcContext) -> bytes:
        return hmac.digest(self._secret, context.peer().encode(), "sha256")
