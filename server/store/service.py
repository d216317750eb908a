"""A task's end of its job's store: it finds a leader for this task's calls, and answers the other tasks."""

import asyncio
import concurrent.futures
import logging
import random
from collections.abc import Callable, Sequence

import grpc
from google.protobuf.message import DecodeError

from eagermesh.collectives.mesh import Mesh
from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.task_states import TaskState, state_of
from eagermesh.collectives.store.table import WRITES
from eagermesh.core.concurrency.condition import Condition
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.futures import CallFuture
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import AbortedError, DeadlineError, PeerLostError
from eagermesh.protos import store_pb2 as pb
from eagermesh.protos import store_pb2_grpc
from eagermesh.server.rpc import event_loop
from eagermesh.server.rpc.admission import RpcContext
from eagermesh.server.store.connections import Links, read_message, write_message
from eagermesh.server.store.replica import Replica
from eagermesh.server.store.replica_set import POLL_SECS, ReplicaSet, Signal

log = logging.getLogger("eagermesh")

# How long a leader may be silent. It must first connect to every task, so this is for each so many of them.
LEADER_PATIENCE_SECS, PATIENCE_TASKS = 2.0, 16
# With each leader that a call gives up on. Otherwise callers on a busy machine depose one after another for ever.
PATIENCE_GROWTH = 1.5
CUT_OFF_SECS = 2.0  # proof of a death may come a moment after the silence


class StoreService(store_pb2_grpc.StoreServicer):
    """The `Job` of a task with a server. Its coroutines, and the replica, belong to the loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, mesh: Mesh, incarnation: str, token: str | None, heartbeat_timeout: float
    ) -> None:
        self._loop, self._mesh, self._incarnation = loop, mesh, incarnation
        self._heartbeat_timeout = heartbeat_timeout
        self._links = Links(token, heartbeat_timeout)
        self._replica = Replica()
        self._replicas: ReplicaSet | None = None
        self._earlier_states: dict[str, TaskState] = {}
        self._news = Signal()
        self._writing = asyncio.Lock()
        self._serial = 0
        self._on_word: dict[Callable[[], None], int] = {}  # what to call when a leader of that rank is heard from
        self._changed = Condition()
        self._calls: set[CallFuture] = set()
        self._closed = False

    def add_to(self, server: grpc.aio.Server) -> None:
        store_pb2_grpc.add_StoreServicer_to_server(self, server)

    def adopt(self, key: str, members: Sequence[Member], rank: int, deadline: Deadline) -> None:
        """Moves the store to a new generation, whose group has formed under this key, and copies it to every member."""
        assert self._mesh.elections
        group = self._mesh.group_of(key)
        replicas = ReplicaSet(
            group.generation,
            members,
            group.state,
            self._replica,
            self._links,
            self._news,
            self._mesh.elections.is_dead,
        )
        is_newcomer = replicas.generation > 0 and self._replicas is None
        self._earlier_states = {
            task: TaskState("lost", f"the job went on without {task}") if known.state == "connected" else known
            for task, known in self.task_states().items()
        }
        if event_loop.run(self._loop, self._enter, replicas) or is_newcomer:
            try:
                self.perform(pb.StoreCommand(), f"copying the store to rank {rank}'s new group", deadline)
            except (DeadlineError, PeerLostError) as error:  # the group's own calls will report the loss
                log.warning("%s", error)

    def perform(self, command: pb.StoreCommand, title: str, deadline: Deadline) -> pb.StoreResult:
        doubt = "; it may yet take effect" if command.kind in WRITES else ""

        def late() -> DeadlineError:
            return DeadlineError(f"{title} waited {deadline.seconds:g} s for {self._awaited()}{doubt}")

        call = CallFuture()
        call.withdraw = lambda: True
        try:
            self._start(command, call, title)
            Wait(title, self._awaited, deadline, error=late).until(call.wait, every=POLL_SECS)
            result: pb.StoreResult = call.result()
            return result
        except concurrent.futures.CancelledError:
            raise _stopped(title) from None
        except PeerLostError as error:
            raise PeerLostError(f"{title} failed: {error}{doubt}", error.ranks) from None
        finally:
            call.cancel()
            self._calls.discard(call)

    def wait_for(self, key: str, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or key in self._replica.table.values, seconds)

    def task_states(self) -> dict[str, TaskState]:
        states = dict(self._earlier_states)
        if replicas := self._replicas:
            states.update((task, state_of(replicas.roster, rank)) for rank, task in enumerate(replicas.roster.tasks))
        return states

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for call in list(self._calls):
            call.cancel()
        if self._replicas:
            try:
                event_loop.run(self._loop, self._hand_over, self._replicas)
            finally:
                event_loop.run(self._loop, self._replicas.close)
                event_loop.run(self._loop, self._links.close)

    async def Ask(self, pieces: object, context: RpcContext) -> None:  # type: ignore[override]
        try:
            request = pb.StoreRequest.FromString(await read_message(context))
        except (ConnectionError, DecodeError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if not self._has_possible_term(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no member of this generation can lead that term")
        reply = await self._answer(request)
        self._wake()
        await write_message(context, reply)

    def _has_possible_term(self, request: pb.StoreRequest) -> bool:
        """A promise to any other would outlast the request, and spoil this task's own calls."""
        replicas, kind = self._replicas, request.WhichOneof("body")
        if not replicas or request.generation != replicas.generation or kind not in ("claim", "update"):
            return True
        term = request.claim.term if kind == "claim" else request.update.version
        return term.generation == replicas.generation and term.leader < len(replicas.members)

    async def _answer(self, request: pb.StoreRequest) -> pb.StoreReply:
        replicas = self._replicas
        if request.receiver != self._incarnation:
            return pb.StoreReply(status=pb.StoreReply.RESTARTED)
        if replicas and request.generation == replicas.generation:
            if request.HasField("claim"):
                self._hear_from(request.claim.term.leader)
                return self._replica.on_claim(request.claim)
            if request.HasField("update"):
                self._hear_from(request.update.version.leader)
                return self._replica.on_update(request.update)
            if not self._closed and (result := await replicas.lead(request.command)) is not None:
                return pb.StoreReply(result=result)
        elif replicas and request.generation < replicas.generation and not replicas.has_member(request.sender):
            return pb.StoreReply(status=pb.StoreReply.EXCLUDED)
        return pb.StoreReply(status=pb.StoreReply.TRY_AGAIN)

    def _hear_from(self, leader: int) -> None:
        for wait_anew, rank in self._on_word.items():
            if rank == leader:
                wait_anew()

    def _start(self, command: pb.StoreCommand, call: CallFuture, title: str) -> None:
        """Not with `run_coroutine_threadsafe`, whose future an interrupt can leave locked, and the loop with it."""

        def settle(task: asyncio.Task[pb.StoreResult]) -> None:
            if task.cancelled():
                call.cancel()
            else:
                call.settle(task.result)

        def begin() -> None:
            task = self._loop.create_task(self._submit(command))
            task.add_done_callback(settle)
            call.add_done_callback(lambda _: call.cancelled() and self._loop.call_soon_threadsafe(task.cancel))

        with self._changed:
            if self._closed:
                raise _stopped(title)
            self._calls.add(call)
            self._loop.call_soon_threadsafe(begin)

    async def _enter(self, replicas: ReplicaSet) -> bool:
        """Whether this replica has ever been written to."""
        earlier, self._replicas = self._replicas, replicas
        self._replica.enter(replicas.generation)
        if earlier:
            await earlier.close()
        return self._replica.held.writes > 0

    async def _submit(self, command: pb.StoreCommand) -> pb.StoreResult:
        if command.kind not in WRITES:
            return await self._find_leader(command)
        async with self._writing:
            self._serial += 1
            command.caller, command.serial = self._incarnation, self._serial
            return await self._find_leader(command)

    async def _find_leader(self, command: pb.StoreCommand) -> pb.StoreResult:
        """Asks the last known leader, and then each task from the lowest rank up, to lead."""
        patience, hope = LEADER_PATIENCE_SECS, Deadline(CUT_OFF_SECS)
        tried: set[int] = set()
        while True:
            replicas = self._replicas
            assert replicas
            if replicas.is_excluded:
                raise PeerLostError("the other tasks have formed a group without this one; call rejoin()")
            skipped = tried | replicas.unreachable
            order = (self._replica.promised.leader, *range(len(replicas.members)))
            rank = next((each for each in order if each not in skipped), None)
            if rank is None:
                patience *= 2
                tried.clear()
                continue
            tried.add(rank)
            allowance = Deadline(patience * max(1, len(replicas.members) / PATIENCE_TASKS))
            if (result := await self._try_leader(replicas, rank, command, allowance.seconds)) is not None:
                self._wake()
                return result
            if rank == replicas.roster.rank and replicas is self._replicas and replicas.is_cut_off and hope.expired:
                raise _cut_off(replicas)
            if allowance.expired:
                patience *= PATIENCE_GROWTH
            await asyncio.sleep(random.uniform(0, POLL_SECS))  # so that rival leaders fall out of step

    async def _try_leader(
        self, replicas: ReplicaSet, rank: int, command: pb.StoreCommand, patience: float
    ) -> pb.StoreResult | None:
        """A leader whose updates keep arriving is only busy, and another would be no faster."""

        def wait_anew() -> None:
            if not timeout.expired():
                timeout.reschedule(self._loop.time() + patience)

        try:
            async with asyncio.timeout(patience) as timeout:
                self._on_word[wait_anew] = rank
                if rank == replicas.roster.rank:
                    return await replicas.lead(command)
                reply = await replicas.ask(rank, pb.StoreRequest(command=command))
                return reply.result if reply.status == pb.StoreReply.ANSWERED else None
        except TimeoutError:
            return None
        finally:
            self._on_word.pop(wait_anew, None)

    async def _hand_over(self, replicas: ReplicaSet) -> None:
        """A rank that lags may soon be the only one left."""
        deadline = Deadline(self._heartbeat_timeout)
        while self._replica.held.writes and (owed := replicas.owed()) and not deadline.expired:
            Wait("closing", f"{replicas.roster.name(owed)} to take the store", deadline).log_if_due()
            await self._news.wait(POLL_SECS)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _awaited(self) -> str:
        replicas = self._replicas
        assert replicas
        silent = (replicas.slow | replicas.unreachable) - replicas.gone
        return "a majority of the tasks" + (f", with no answer from {replicas.roster.name(silent)}" if silent else "")


def _stopped(title: str) -> AbortedError:
    return AbortedError(f"{title} failed: this task has left its job; call init() again")


def _cut_off(replicas: ReplicaSet) -> PeerLostError:
    silent = replicas.unreachable - replicas.gone
    return PeerLostError(
        f"the store needs a majority of the tasks, and this one cannot reach {replicas.roster.name(silent)}; "
        "if they have certainly ended, call shrink(force=True)",
        silent,
    )
