"""Authenticated gRPC channels to a task, blocking and async, and what their errors mean."""

import asyncio
import contextlib
import errno
import math
import os
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any, Self, TypeAlias, TypeVar

import grpc

from eagermesh.core import errors
from eagermesh.core.cluster import settings
from eagermesh.core.cluster.addresses import as_ip, join_address, split_address
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.cluster.tls import Tls
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.system import forking
from eagermesh.protos import admission_pb2, admission_pb2_grpc
from eagermesh.server.rpc import admission, grpc_forking, tls_diagnosis

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC prints a line when a peer stops as it is dialled

FOREVER_MS = 2**31 - 1
ATTEMPT_SECS = 10.0
PINGS_PER_HEARTBEAT_TIMEOUT = 8

_T = TypeVar("_T")
_Options: TypeAlias = list[tuple[str, int | str]]

_ERRORS: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.ABORTED: errors.AbortedError,
    grpc.StatusCode.CANCELLED: errors.AbortedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: errors.StaleHandleError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
}


def resolve(host: str) -> list[str]:
    """The system's resolver is used, not gRPC's, so that both planes reach the same machine."""
    return list(dict.fromkeys(str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


def translate(rpc_error: grpc.RpcError, task: str, address: str) -> errors.Error:
    code = rpc_error.code()
    if is_unreachable(rpc_error):
        return errors.PeerLostError(f"lost {task} at {address}: {reason_for(rpc_error)}")
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return admission.different_token(address)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return errors.ConfigError(f"what listens at {address} does not serve as {task}; check the address")
    return _ERRORS.get(code, errors.Error)(f"{task} at {address}: {rpc_error.details()}")


def is_unreachable(rpc_error: grpc.RpcError) -> bool:
    return rpc_error.code() is grpc.StatusCode.UNAVAILABLE or _has_stale_credential(rpc_error)


def _has_stale_credential(rpc_error: grpc.RpcError) -> bool:
    trailers: Any = rpc_error.trailing_metadata() or ()
    return admission.STALE_CREDENTIAL in tuple(trailers)


def reason_for(error: grpc.RpcError | OSError) -> str:
    """Why a task could not be reached, in a few words."""
    if isinstance(error, OSError):
        return f"cannot look up its name ({error.strerror or error})"
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "it does not answer"
    if _has_stale_credential(error):
        return "it has restarted, or the connection to it broke"
    details = error.details() or error.code().name
    if any(sign in details for sign in ("ping timeout", "keepalive", "before receiving SETTINGS")):
        return "it has stopped answering (EAGERMESH_HEARTBEAT_TIMEOUT sets how long it may be silent)"
    return details.rpartition("Failed to connect to remote host: ")[2]


def worth_retrying(error: grpc.RpcError | OSError) -> bool:
    """Whether the failure is one that a task which is starting or restarting causes."""
    passing = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
    return isinstance(error, OSError) or is_unreachable(error) or error.code() in passing


def open_channel(address: str, token: str | None, deadline: Deadline) -> grpc.Channel:
    """A blocking channel whose calls prove the token. Waits for a task that is not up yet."""
    grpc_forking.refuse_if_inherited()
    options = _options(settings.heartbeat_timeout())
    reason = ""

    def attempt() -> grpc.Channel | None:
        nonlocal reason
        try:
            return _open_once(address, token, options, max(deadline.remaining(ATTEMPT_SECS), 0.25))
        except errors.Error:
            raise
        except (grpc.RpcError, OSError) as error:
            if isinstance(error, grpc.RpcError) and not worth_retrying(error):
                raise translate(error, "an eagermesh task", address) from None
            reason = reason_for(error)
            return None

    def late() -> errors.Error:
        return errors.DeadlineError(
            f"no task answered at {address} within {deadline.seconds:g} s: {reason}; check that it is running"
        )

    return Wait("connecting", lambda: f"the task at {address} ({reason})", deadline, error=late).poll(attempt)


@contextlib.asynccontextmanager
async def async_channel(
    address: str,
    token: str | None,
    heartbeat_timeout: float,
    timeout: float | None = ATTEMPT_SECS,
    encryption: Encryption | None = None,
) -> AsyncIterator[tuple[grpc.aio.Channel, admission.Metadata]]:
    """One attempt at a channel on the running loop. Each call on it must carry the metadata.

    `encryption` defaults to the environment's.
    """
    encryption = encryption or Encryption.configured(token)
    host, port = split_address(address)
    ips = [host] if as_ip(host) else await _aside(resolve, host)
    tries: list[tuple[str, Tls | None]] = [(ip, None) for ip in ips]
    while True:
        ip, tls = tries.pop(0)
        tls = tls or (await _aside(encryption.at, ip) if encryption.is_slow_at(ip) else encryption.at(ip))
        async with _connect(grpc.aio, ip, address, tls, _options(heartbeat_timeout)) as channel:
            grpc_forking.hold(channel, ip, port)
            try:
                stub: Any = admission_pb2_grpc.AdmissionStub(channel)
                try:
                    challenge = await stub.Challenge(admission_pb2.ChallengeRequest(), timeout=timeout)
                except grpc.RpcError as error:
                    if tls_diagnosis.may_be_tls(error) and (
                        other := await _aside(tls_diagnosis.second_try, encryption, tls, ip, address)
                    ):
                        tries.insert(0, (ip, other))
                    if not tries:
                        raise
                    continue
                ours = admission.Introduction(token, challenge)
                ours.verify(await stub.Prove(ours.request, metadata=ours.metadata, timeout=timeout), address)
                yield channel, ours.metadata
                return
            finally:
                grpc_forking.release(channel)


async def is_refused(address: str) -> bool:
    """Whether nothing listens there. gRPC tells a refusal from other failures only in words, so this dials again."""

    def dial() -> None:
        socket.create_connection(split_address(address), tls_diagnosis.PROBE_SECS).close()

    try:
        await _aside(dial)
    except OSError as error:
        return error.errno == errno.ECONNREFUSED
    return False


async def _aside(function: Callable[..., _T], *args: object) -> _T:
    """On a daemon thread, since an executor would hold up exit for a slow lookup, and refuse one during exit."""
    found: Future[_T] = Future()

    def work() -> None:
        if found.set_running_or_notify_cancel():
            try:
                found.set_result(function(*args))
            except Exception as error:
                found.set_exception(error)

    threading.Thread(target=work, name="eagermesh-lookup", daemon=True).start()
    return await asyncio.wrap_future(found)


def _open_once(address: str, token: str | None, options: _Options, timeout: float) -> grpc.Channel:
    encryption = Encryption.configured(token)

    def open_at(ip: str, tls: Tls | None = None) -> grpc.Channel:
        tls = tls or encryption.at(ip)
        try:
            return _Channel(ip, address, tls, options).introduce(token, address, timeout)
        except grpc.RpcError as error:
            if tls_diagnosis.may_be_tls(error) and (other := tls_diagnosis.second_try(encryption, tls, ip, address)):
                return open_at(ip, other)
            raise

    *others, last = resolve(split_address(address)[0])
    for ip in others:
        try:
            return open_at(ip)
        except grpc.RpcError as error:
            if not worth_retrying(error):
                raise
    return open_at(last)


def _connect(api: Any, ip: str, address: str, tls: Tls | None, options: _Options) -> Any:
    """`api` is grpc or grpc.aio. The certificate answers for the address's host, not the IP that it resolved to."""
    host, port = split_address(address)
    target = f"ipv{6 if ':' in ip else 4}:{join_address(ip, port)}"
    if not tls:
        return api.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(tls.authorities, tls.key, tls.chain)
    return api.secure_channel(target, credentials, [*options, ("grpc.ssl_target_name_override", tls.name_for(host))])


def _options(heartbeat_timeout: float) -> _Options:
    silence_ms = math.ceil(min(heartbeat_timeout * 1000, FOREVER_MS))
    return [
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's backoff
        ("grpc.client_idle_timeout_ms", FOREVER_MS),  # the credential is good for this connection only
        ("grpc.min_reconnect_backoff_ms", max(silence_ms, 100)),  # in fact the time allowed for connecting
        ("grpc.keepalive_time_ms", max(silence_ms // PINGS_PER_HEARTBEAT_TIMEOUT, 100)),
        ("grpc.keepalive_timeout_ms", silence_ms),
        ("grpc.http2.ping_timeout_ms", silence_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class _Channel(grpc.Channel):
    """Adds the credential to every call."""

    def __init__(self, ip: str, address: str, tls: Tls | None, options: _Options) -> None:
        self._plain: grpc.Channel = _connect(grpc, ip, address, tls, options)
        self._metadata: admission.Metadata = ()
        self._inherited = False
        grpc_forking.hold(self, ip, split_address(address)[1])
        forking.disable_in_child(self)

    def introduce(self, token: str | None, address: str, timeout: float) -> Self:
        try:
            stub = admission_pb2_grpc.AdmissionStub(self)
            ours = admission.Introduction(token, stub.Challenge(admission_pb2.ChallengeRequest(), timeout=timeout))
            self._metadata = ours.metadata
            ours.verify(stub.Prove(ours.request, timeout=timeout), address)
        except BaseException:
            self.close()
            raise
        return self

    def unary_unary(self, *args: Any, **kwargs: Any) -> Any:
        return _Method(self._plain.unary_unary(*args, **kwargs), self)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Any:
        return _Method(self._plain.unary_stream(*args, **kwargs), self)

    def stream_unary(self, *args: Any, **kwargs: Any) -> Any:
        return _Method(self._plain.stream_unary(*args, **kwargs), self)

    def stream_stream(self, *args: Any, **kwargs: Any) -> Any:
        return _Method(self._plain.stream_stream(*args, **kwargs), self)

    def subscribe(self, callback: Callable[[grpc.ChannelConnectivity], None], try_to_connect: bool = False) -> None:
        self._plain.subscribe(callback, try_to_connect)

    def unsubscribe(self, callback: Callable[[grpc.ChannelConnectivity], None]) -> None:
        self._plain.unsubscribe(callback)

    def close(self) -> None:
        if not self._inherited:
            self._plain.close()
            grpc_forking.release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _credential(self) -> admission.Metadata:
        if self._inherited:
            raise forking.inherited_error("connection")
        return self._metadata

    def after_fork(self) -> None:
        self._inherited = True


class _Method:
    def __init__(self, plain: Any, channel: _Channel) -> None:
        self._plain = plain
        self._channel = channel

    def __call__(self, request: Any, timeout: float | None = None) -> Any:
        return self._plain(request, timeout, self._channel._credential())

    def future(self, request: Any, timeout: float | None = None) -> Any:
        return self._plain.future(request, timeout, self._channel._credential())
