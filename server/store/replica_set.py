"""One task's part in the store for one generation: whom it can reach, and its work when it leads."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.rank import RankState
from eagermesh.collectives.state.task_states import state_of
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.protos import store_pb2 as pb
from eagermesh.server.rpc import channels, event_loop
from eagermesh.server.store.batches import Batches
from eagermesh.server.store.connections import Links
from eagermesh.server.store.replica import Leader, Replica, is_quorum

# A quorum is enough, but a leader waits this long for the others, so that several losses seldom lose anything.
STRAGGLER_SECS = 0.5
POLL_SECS = 0.05


class Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class ReplicaSet:
    """Belongs to the loop."""

    def __init__(
        self,
        generation: int,
        members: Sequence[Member],
        state: RankState,
        replica: Replica,
        links: Links,
        news: Signal,
        is_dead: Callable[[Member], bool],
    ) -> None:
        self.generation, self.members, self.roster = generation, members, state.roster
        self.gone: set[int] = set()  # ranks that will certainly never answer anyone again
        self.failures: dict[int, str] = {}  # why the last request to a rank failed
        self.slow: set[int] = set()  # ranks that have yet to answer an overdue request
        self._replica, self._links, self._news, self._is_dead = replica, links, news, is_dead
        self._ranks = frozenset(range(len(members)))
        self._monitor = state.monitor
        self._was_turned_away = self._closed = False
        self._leader: Leader | None = None
        self._updaters: dict[int, asyncio.Task[None]] = {}
        # Apart, since a SYNC waits for every member, and must not hold up the commands that need only a quorum.
        self._calls, self._syncs = Batches(self._commit), Batches(self._commit)

    @property
    def is_excluded(self) -> bool:
        """Whether a later generation has formed without this task."""
        successor = self._monitor.replacement
        return self._was_turned_away or (successor is not None and self.roster.rank not in successor.ranks)

    @property
    def unreachable(self) -> set[int]:
        lost = {rank for rank in list(self.roster.departures) if state_of(self.roster, rank).state == "lost"}
        return self.gone | lost | set(self.failures)

    @property
    def is_cut_off(self) -> bool:
        return not is_quorum(self._ranks - self.unreachable, len(self._ranks), self.gone)

    def has_member(self, incarnation: str) -> bool:
        return any(member.card.incarnation == incarnation for member in self.members)

    async def ask(self, rank: int, request: pb.StoreRequest) -> pb.StoreReply:
        card = self.members[rank].card
        request.generation, request.receiver = self.generation, card.incarnation
        request.sender = self.members[self.roster.rank].card.incarnation
        try:
            reply = await self._links.ask(card, request)
        except ConnectionError as error:
            self.failures[rank] = str(error)
            # A task answers for a moment after it says that it leaves, and a firewall may refuse for one that lives.
            has_left = state_of(self.roster, rank).state in ("left", "failed")
            if self._is_dead(self.members[rank]) or (has_left and await channels.is_refused(card.address)):
                self.gone.add(rank)
            return pb.StoreReply(status=pb.StoreReply.TRY_AGAIN)
        self.failures.pop(rank, None)
        self.slow.discard(rank)
        if reply.status == pb.StoreReply.RESTARTED:
            self.gone.add(rank)
        self._was_turned_away |= reply.status == pb.StoreReply.EXCLUDED
        return reply

    async def lead(self, command: pb.StoreCommand) -> pb.StoreResult | None:
        """None if the command may or may not have taken effect, and should be tried again."""
        return await (self._syncs if command.kind == pb.StoreCommand.SYNC else self._calls).submit(command)

    def owed(self) -> set[int]:
        """The ranks that this one is still bringing up to date."""
        return {rank for rank, updater in self._updaters.items() if not updater.done()} - self.unreachable

    async def close(self) -> None:
        self._closed = True
        await self._calls.close()
        await self._syncs.close()
        await event_loop.cancel(*self._updaters.values())

    async def _commit(self, commands: Sequence[pb.StoreCommand]) -> Sequence[pb.StoreResult] | None:
        if self._closed or self._replica.promised.generation != self.generation:
            return None
        if self._leader is None or self._leader.is_deposed:
            self._leader = Leader(self._replica, self.roster.rank)
        leader = self._leader
        if not leader.in_office:
            # Any one member may have brought the newest table from the last generation.
            if not await self._confirm(leader, 0, lambda: self._replica.held.generation < self.generation):
                return None
            if not leader.in_office:
                leader.take_office()
        results, tickets = zip(*map(leader.execute, commands), strict=True)
        self._news.ring()
        is_sync = commands[0].kind == pb.StoreCommand.SYNC
        return results if await self._confirm(leader, tickets[-1], lambda: is_sync) else None

    async def _confirm(self, leader: Leader, ticket: int, needs_everyone: Callable[[], bool]) -> bool:
        patience = Deadline(STRAGGLER_SECS)
        while not (leader.is_deposed or self.is_excluded or self._closed):
            confirmers = leader.confirmers(ticket)
            for rank in self._ranks - confirmers - self.gone:
                if rank not in self._updaters or self._updaters[rank].done():
                    self._updaters[rank] = asyncio.create_task(self._bring_up_to_date(rank))
            awaited = self._ranks - confirmers - self.unreachable
            if patience.expired:
                self.slow |= awaited
            if is_quorum(confirmers, len(self._ranks), self.gone):
                if not (awaited if needs_everyone() else awaited - self.slow):
                    return True
            elif patience.expired and self.is_cut_off:
                break
            await self._news.wait(POLL_SECS)
        return False

    async def _bring_up_to_date(self, rank: int) -> None:
        while (leader := self._leader) and (request := leader.request_for(rank)):
            ticket = leader.ticket
            reply = await self.ask(rank, request)
            if reply.status != pb.StoreReply.ANSWERED:
                self._news.ring()
                await asyncio.sleep(POLL_SECS)
                return
            leader.on_reply(rank, request, ticket, reply)
            self._news.ring()
