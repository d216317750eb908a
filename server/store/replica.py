"""How the copies of a store agree. There is no I/O here.

Each member of a generation holds a *replica*. Any may lead for a *term*: it claims the promises of a *quorum* to refuse
earlier terms, starts from the newest table among them, and answers a command once a quorum holds its effect. A quorum
is a strict majority of the members that are not proven *gone*, so two living quorums always share a member.
"""

import itertools
from collections import deque
from collections.abc import Collection
from typing import NamedTuple, Self

from eagermesh.collectives.store.table import MAX_TOTAL_BYTES, WRITES, Table
from eagermesh.protos import store_pb2 as pb

# A replica that is further behind than either of these gets the whole table. A batch may have a write from every task.
RECENT_WRITES = 4096
RECENT_BYTES = MAX_TOTAL_BYTES // 4


class Version(NamedTuple):
    generation: int = 0
    round: int = 0
    leader: int = 0
    writes: int = 0

    @classmethod
    def read(cls, message: pb.StoreVersion) -> Self:
        return cls(message.generation, message.round, message.leader, message.writes)

    @property
    def term(self) -> Self:
        return self._replace(writes=0)

    def message(self) -> pb.StoreVersion:
        return pb.StoreVersion(**self._asdict())


def is_quorum(ranks: Collection[int], size: int, gone: Collection[int]) -> bool:
    return 2 * len(set(ranks).difference(gone)) > size - len(gone)


class Replica:
    def __init__(self) -> None:
        self.table = Table()
        self.held = Version()
        self.promised = Version()

    def enter(self, generation: int) -> None:
        """Ends every term of earlier generations."""
        self.promise(Version(generation))

    def promise(self, term: Version) -> bool:
        self.promised = max(self.promised, term)
        return self.promised == term

    def on_claim(self, claim: pb.StoreClaim) -> pb.StoreReply:
        is_wanted = self.promise(Version.read(claim.term)) and self.held > Version.read(claim.held)
        return self._reply(self.table.save() if is_wanted else None)

    def on_update(self, update: pb.StoreUpdate) -> pb.StoreReply:
        version = Version.read(update.version)
        if self.promise(version.term) and version > self.held:
            if update.HasField("table"):
                self.table, self.held = Table(update.table), version
            elif Version.read(update.base) == self.held:
                for command in update.commands:
                    self.table.apply(command)
                self.held = version
        return self._reply(None)

    def _reply(self, table: pb.StoreTable | None) -> pb.StoreReply:
        return pb.StoreReply(promised=self.promised.message(), held=self.held.message(), table=table)


class Leader:
    """One term. Each command gets a *ticket*, and its result stands once a quorum has confirmed that ticket."""

    def __init__(self, replica: Replica, rank: int) -> None:
        self.term = Version(replica.promised.generation, replica.promised.round + 1, rank)
        self.in_office = False
        self.ticket = 0
        self._replica, self._rank = replica, rank
        self._confirmed = {rank: 0}  # ticket 0 stands for the promise
        self._held: dict[int, Version] = {}
        self._recent: deque[pb.StoreCommand] = deque()
        self._recent_bytes = 0
        self._inherited = replica.held
        replica.promise(self.term)

    @property
    def is_deposed(self) -> bool:
        return self._replica.promised != self.term

    def confirmers(self, ticket: int) -> set[int]:
        return {rank for rank, confirmed in self._confirmed.items() if confirmed >= ticket}

    def take_office(self) -> None:
        """Once a quorum has confirmed ticket 0."""
        assert not (self.is_deposed or self.in_office)
        self.in_office, self._inherited = True, self._replica.held
        self._replica.held = self.term._replace(writes=self._inherited.writes)

    def execute(self, command: pb.StoreCommand) -> tuple[pb.StoreResult, int]:
        assert self.in_office
        assert not self.is_deposed
        replica = self._replica
        if command.kind in WRITES:
            self._remember(command)
            replica.held = replica.held._replace(writes=replica.held.writes + 1)
        self.ticket = self._confirmed[self._rank] = self.ticket + 1
        return replica.table.apply(command), self.ticket

    def request_for(self, peer: int) -> pb.StoreRequest | None:
        """What the peer needs in order to confirm the latest ticket, if it has not."""
        if self.is_deposed or self._confirmed.get(peer, -1) >= self.ticket:
            return None
        held = self._replica.held
        if not self.in_office or peer not in self._held:
            return pb.StoreRequest(claim=pb.StoreClaim(term=self.term.message(), held=held.message()))
        base = self._held[peer]
        missed = held.writes - base.writes
        if (base == self._inherited or base.term == self.term) and missed <= len(self._recent):
            commands = list(itertools.islice(reversed(self._recent), missed))[::-1]
            update = pb.StoreUpdate(version=held.message(), base=base.message(), commands=commands)
        else:
            update = pb.StoreUpdate(version=held.message(), table=self._replica.table.save())
        return pb.StoreRequest(update=update)

    def on_reply(self, peer: int, request: pb.StoreRequest, ticket: int, reply: pb.StoreReply) -> None:
        """`ticket` was the latest when the request was made."""
        replica, held = self._replica, Version.read(reply.held)
        replica.promise(Version.read(reply.promised))
        if self.is_deposed:
            return
        self._held[peer] = held
        if request.HasField("claim"):
            if held > replica.held:
                replica.table, replica.held = Table(reply.table), held
            self._confirmed.setdefault(peer, 0)
        elif held >= Version.read(request.update.version):
            self._confirmed[peer] = max(ticket, self._confirmed[peer])

    def _remember(self, write: pb.StoreCommand) -> None:
        self._recent.append(write)
        self._recent_bytes += write.ByteSize()
        while len(self._recent) > RECENT_WRITES or self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= self._recent.popleft().ByteSize()
