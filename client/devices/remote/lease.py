"""A context's hold on one worker: the open gRPC call that shows both to be alive, and the op stream."""

import _thread
import contextlib
import secrets
import select
from dataclasses import dataclass, field
from typing import Any, cast

import grpc

from eagermesh.client.devices.remote.stream import OpStream
from eagermesh.collectives.state.member import Member
from eagermesh.core.cluster import settings
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import TICK_SECS
from eagermesh.core.concurrency.shielding import Shield
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import ConfigError, DeadlineError, Error, PeerLostError
from eagermesh.core.system import descriptors
from eagermesh.links.connector import Connector
from eagermesh.links.lanes import socket_lane
from eagermesh.links.link import Card
from eagermesh.links.transports import shm
from eagermesh.links.transports.registry import transport_setting
from eagermesh.native.loader import IS_NATIVE
from eagermesh.protos import eager_pb2 as pb
from eagermesh.protos import eager_pb2_grpc
from eagermesh.server.rpc import channels
from eagermesh.server.rpc.client_channels import open_client_channel
from eagermesh.server.rpc.tunnels import Tunnels
from eagermesh.server.worker.protocol import OP_STREAM, Failure, read_frame, widen

KEEP_ALIVE_SECS = 600.0
# A worker that takes longer still frees the context, after its keep-alive time.
CLOSE_SECS = 3.0


@dataclass(frozen=True, repr=False)  # a repr would show the token
class Terms:
    """What a context asks of all the workers of one cluster."""

    token: str | None
    keep_alive_secs: float = KEEP_ALIVE_SECS
    timeout: float = field(default_factory=settings.timeout)
    # New for each cluster, so that a context that reconnects never meets what it left behind.
    context_id: str = field(default_factory=lambda: secrets.token_hex(16))


class Lease:
    """It keeps gRPC off the main thread, where Ctrl-C could leave a lock held on which a finalizer later waits."""

    def __init__(self, task: str, address: str, terms: Terms, deadline: Deadline) -> None:
        """Waits for a worker that is not up yet."""
        self._context_id = terms.context_id
        self._is_gone = False  # from the worker, where a later lease may now hold the same id
        with contextlib.ExitStack() as parts:
            transport = transport_setting()
            try:
                channel, self._token = open_client_channel(address, terms.token, deadline)
            except DeadlineError as error:
                raise DeadlineError(f"cannot connect to {task}: {error}") from None
            parts.enter_context(channel)
            tunnels = parts.enter_context(Tunnels(self._token))
            connector = Connector(self._token, transport, tunnels, Encryption.configured(self._token))
            self._stub: Any = eager_pb2_grpc.EagerStub(channel)
            self._call: Any = self._stub.OpenContext(
                pb.OpenContextRequest(
                    context_id=terms.context_id,
                    task=task,
                    keep_alive_secs=terms.keep_alive_secs,
                    timeout_secs=terms.timeout,
                )
            )
            parts.callback(self._call.cancel)
            opened = self._await_opening(task, address)
            parts.callback(self._free_on_worker)
            self.member = Member(task, Card(address, opened.data_port, opened.incarnation))
            # The worker is up, so a startup deadline that has just run out must not fail the dial.
            self.stream = self._open_stream(connector, Deadline(terms.timeout), IS_NATIVE and opened.is_native)
            self._parts = parts.pop_all()
        cast("grpc.Future[Any]", self._call).add_done_callback(self._on_call_end)

    def close(self, failure: Failure) -> None:
        self.stream.close(failure)
        Shield[None]().run(self._parts.close)

    def announce_cancel(self, number: int) -> None:
        """Does not wait."""

        def announce() -> None:
            with contextlib.suppress(grpc.RpcError, ValueError):  # the second if the channel has closed
                self._stub.AnnounceCancel(pb.AnnounceCancelRequest(context_id=self._context_id, number=number))

        _thread.start_new_thread(announce, ())

    def staleness(self) -> str | None:
        """Why the context is no longer on the worker, if one answers at its address and can tell."""
        found = self._ask_afresh("FindContext", pb.FindContextRequest(context_id=self._context_id))
        self._is_gone |= bool(found and not found.held)
        if found and found.incarnation != self.member.card.incarnation:
            return f"{self.member.task} has restarted, and its tensors are gone"
        if found and not found.held:
            return f"this context expired on {self.member.task} after keep_alive_secs, and its tensors are gone"
        return None

    def give_up(self) -> None:
        """Frees the context on a worker whose connection broke."""
        self._is_gone = True
        self._ask_afresh("CloseContext", pb.CloseContextRequest(context_id=self._context_id))

    def _ask_afresh(self, method: str, request: object) -> Any:
        """One attempt, on a new connection. Gives None if it fails."""

        def ask() -> Any:
            with (
                contextlib.suppress(Error, grpc.RpcError),
                channels.open_channel(self.member.card.address, self._token, Deadline(0)) as channel,
            ):
                return getattr(eager_pb2_grpc.EagerStub(channel), method)(request, timeout=CLOSE_SECS)
            return None

        return Shield[Any]().run(ask)

    def _await_opening(self, task: str, address: str) -> pb.OpenContextResponse:
        try:
            opened: pb.OpenContextResponse = next(self._call)
        except grpc.RpcError as error:
            translated = channels.translate(error, task, address)
            refused = error.code() is grpc.StatusCode.INVALID_ARGUMENT
            raise (ConfigError(str(translated)) if refused else translated) from None
        return opened

    def _open_stream(self, connector: Connector, deadline: Deadline, is_native: bool) -> OpStream:
        task = self.member.task

        def await_worker() -> None:
            wait = Wait("connecting", task, deadline)
            wait.until(lambda seconds: poller.poll(seconds * 1000) or self._call.done(), every=TICK_SECS)

        with contextlib.ExitStack() as failing:
            link = connector.connect(self.member.card, OP_STREAM, deadline, context=self._context_id, shares=is_native)
            widen(failing.enter_context(link))
            if is_native and link.is_local:
                poller = select.poll()
                poller.register(link, select.POLLIN)
                try:
                    link.settimeout(CLOSE_SECS)
                    await_worker()
                    if refusal := read_frame(link)[0]:
                        raise Failure.received(*refusal[1:]).error()
                    lane = shm.lane_over(link, False, connector.transport, await_worker)
                except Error:
                    raise
                except OSError as error:
                    if descriptors.ran_out(error):
                        raise descriptors.exhausted(f"this process, which connects to {task},") from error
                    raise PeerLostError(f"lost {task} while connecting to it: {error}") from None
            else:
                lane = socket_lane(link)
            failing.callback(lane.close)
            stream = OpStream(task, link, lane, deadline.seconds, takes_records=is_native)
            failing.pop_all()
        return stream

    def _on_call_end(self, call: Any) -> None:
        if call.code() is not grpc.StatusCode.OK:  # after a clean end, the op stream says why
            self.stream.lose(channels.reason_for(call))

    def _free_on_worker(self) -> None:
        if not self._is_gone and (not self._call.done() or self._call.code() is grpc.StatusCode.OK):
            with contextlib.suppress(grpc.RpcError):
                self._stub.CloseContext(pb.CloseContextRequest(context_id=self._context_id), timeout=CLOSE_SECS)
