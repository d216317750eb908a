"""A group through its generations: how each is chosen, and what passes from one to the next."""

import gc
import hashlib
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from eagermesh.collectives.generations.changes import Changes
from eagermesh.collectives.generations.history import NONE, History
from eagermesh.collectives.sequencing.dropped import Keeper
from eagermesh.collectives.sequencing.participant import Participant
from eagermesh.collectives.state.election import Proposal, Voter
from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.roster import Ending, Roster, aborted
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.shielding import Shield, WatchedDeadline, describe_interrupt
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import AbortedError, InvalidArgumentError, PeerLostError, StaleHandleError

LOSSES = (PeerLostError, StaleHandleError)  # how forming a group fails when a member has died

# (key, members, rank, deadline, default timeout) to a Group
Former: TypeAlias = Callable[[str, Sequence[Member], int, Deadline, float], Any]

# Makes the next generation. Its first deadline is for waiting until the peers come, and also ends on an interrupt. The
# second is for forming the group, which is not broken off, since the peers would go on waiting for this rank's links.
_Change: TypeAlias = Callable[[Deadline, Deadline], Any]


class JoinResult(NamedTuple):
    """What a meeting of all the job's tasks settles."""

    key: str
    members: Sequence[Member]
    rank: int
    histories: Sequence[History]  # while their generation forms

    @property
    def history(self) -> History:
        return self.histories[self.rank]

    def form(self, form: Former, deadline: Deadline, timeout: float) -> Any:
        group, generation = form(self.key, self.members, self.rank, deadline, timeout), self.history.admitted
        group.state.generation = generation
        group.state.joined = tuple(rank for rank, history in enumerate(self.histories) if history.held == NONE)
        group.succession.history = History(generation, generation, self.history.held == NONE)
        return group


@dataclass
class Election:
    """The choice of one generation's successor."""

    key: str
    members: Sequence[Member]
    rank: int
    is_large: bool
    monitor: Monitor | None = None  # of the generation, once it has formed here
    elected: bool = False  # it came of a shrink, and not of a meeting
    voter: Voter = field(init=False)

    def __post_init__(self) -> None:
        self.voter = Voter(self.rank, len(self.members))

    @property
    def stranded(self) -> bool:
        """The generation failed to form here, so its other members need not keep trying."""
        return self.monitor is None

    def name(self, ranks: Sequence[int]) -> str:
        return Roster(self.rank, [member.task for member in self.members]).name(ranks)


class Elections(Protocol):
    """Carries elections between tasks. The server supplies it."""

    def hold(self, election: Election, force: bool, observe: Callable[[], None], deadline: Deadline) -> Proposal:
        """Calls `observe` before each step. The voter's stance is served from now until `forget`."""

    def forget(self, key: str) -> None: ...

    def is_dead(self, member: Member) -> bool: ...


class Succession:
    def __init__(
        self, participant: Participant, members: Sequence[Member], form: Former, elections: Elections | None
    ) -> None:
        self.participant = participant  # of the newest generation that formed here
        self.history = History(0, 0, new=True)
        self._form = form
        self.meet: Callable[[History, Deadline], JoinResult] | None = None  # a subgroup cannot
        self.list_waiting: Callable[[Deadline], Collection[str]] = lambda deadline: ()  # at the place of `meet`
        self.job_tasks: Sequence[str] = ()  # those that `meet` waits for
        self.on_formed: list[Callable[[str, Sequence[Member], int, Deadline], None]] = []  # (key, members, rank, ...)
        self._elections = elections
        self._election = self._new_election(participant.state.key, members, participant.state.roster.rank)
        self._election.monitor = participant.state.monitor
        self._absentees: list[list[Member]] = []  # of each election since the job was last whole
        self._served: set[str] = set()
        self._changing = threading.Lock()
        self._changes = Changes(participant.state)
        self._stand_ins: set[Participant] = set()  # replaced groups whose successor never reached the program
        self._keeper: Callable[[], Keeper | None] = lambda: None  # a weak reference
        participant.on_close.append(self._forget_elections)

    @property
    def members(self) -> Sequence[Member]:
        return self._election.members

    def make_keeper(self) -> Keeper:
        keeper = Keeper(lambda: self.participant)
        self._keeper = weakref.ref(keeper)
        return keeper

    def waiting_tasks(self, caller: Participant, seconds: float) -> list[str]:
        if not self.meet:
            raise InvalidArgumentError("a subgroup cannot rejoin; call waiting_tasks() on the group that init() gave")
        self._require_open("waiting_tasks", caller)
        roster = caller.state.roster
        present = {task for rank, task in enumerate(roster.tasks) if rank not in roster.departures}
        absent = [task for task in self.job_tasks if task not in present]
        waiting = set(self.list_waiting(Deadline(seconds)) if absent else ())
        return [task for task in absent if task in waiting]

    def shrink(self, caller: Participant, force: bool, timeout: Any) -> Any:
        return self._change("shrink", caller, timeout, partial(self._shrink, force))

    def rejoin(self, caller: Participant, timeout: Any) -> Any:
        if not self.meet:
            raise InvalidArgumentError(
                "a subgroup cannot rejoin; rejoin the group that init() gave, and split it again"
            )
        return self._change("rejoin", caller, timeout, self._rejoin)

    def _new_election(self, key: str, members: Sequence[Member], rank: int, elected: bool = False) -> Election:
        is_large = len(members) > self.participant.state.layout.topology.limits.mesh_ranks
        return Election(key, members, rank, is_large, elected=elected)

    def _shrink(self, force: bool, waiting: Deadline, deadline: Deadline) -> Any:
        while True:
            past = self._election
            ranks = self._elect(past, force, waiting)
            key = hashlib.sha256(f"{past.key} {ranks}".encode()).hexdigest()[:32]
            members, rank = [past.members[each] for each in ranks], ranks.index(past.rank)
            self._election = self._new_election(key, members, rank, elected=True)
            generation = self.history.admitted + 1
            self.history = self.history._replace(admitted=generation)
            try:
                group = self._form(key, members, rank, deadline, self.participant.state.timeout)
            except LOSSES as loss:
                # A member that was frozen reads this when it wakes, or it would wait for links that never come.
                notice = {**Ending.of(loss, 0).notice("unformable"), "key": key}
                self.participant.state.monitor.tell_even_the_lost(notice)
                continue
            if self._elections and len(ranks) + len(past.voter.dead - set(ranks)) == len(past.members):
                self._served.remove(past.key)  # nobody is left to ask
                self._elections.forget(past.key)
            group.state.generation, group.state.joined = generation, ()
            return self._pass_to(group, History(generation, generation), "shrink", deadline)

    def _rejoin(self, waiting: Deadline, deadline: Deadline) -> Any:
        assert self.meet
        while True:
            joined = self.meet(self.history, waiting)
            self._forget_elections()
            self._election = self._new_election(joined.key, joined.members, joined.rank)
            self.history, self._absentees = joined.history, []
            try:
                group = joined.form(self._form, deadline, self.participant.state.timeout)
            except LOSSES:
                continue
            return self._pass_to(group, group.succession.history, "rejoin", deadline)

    def _change(self, title: str, caller: Participant, timeout: Any, make: _Change) -> Any:
        caller.state.require_own_process()
        deadline, shield = caller.state.deadline(timeout), Shield[Any](discard=lambda group: discard(group))
        weak = weakref.proxy(shield)  # a cycle would hold the result, and so keep a dropped subgroup open
        watched = shield.watch(deadline, self._election.name([self._election.rank]), f"{title}()")

        def discard(group: Any) -> None:
            """The peers have the new group, and must change again. The program has only the old one to do that with."""
            assert weak.interrupt
            self._stand_ins.add(caller)
            cause = f"rank {group.rank} was interrupted inside {title}() by {describe_interrupt(weak.interrupt)}"
            group.state.end(AbortedError(cause))

        with Wait(title, "the other ranks", deadline, kind="join", tasks=partial(self._awaited_tasks, title)):
            return shield.run(partial(self._change_alone, title, caller, make, watched, deadline))

    def _awaited_tasks(self, title: str) -> list[str]:
        roster = self.participant.state.roster
        present = [task for rank, task in enumerate(roster.tasks) if rank not in roster.departures]
        return [
            task for task in (present if title == "shrink" else self.job_tasks) if task != roster.tasks[roster.rank]
        ]

    def _change_alone(
        self, title: str, caller: Participant, make: _Change, watched: Deadline, deadline: Deadline
    ) -> Any:
        if not self._changing.acquire(blocking=False):
            raise AbortedError(f"{title} was called while this rank is already in shrink() or rejoin()")
        try:
            self._require_open(title, self.participant if self._stands_in(caller) else caller)
            self.participant.state.end(self.participant.state.roster.refusal(title) or self._cause_of(title))
            self.participant.state.note_reported()
            with self._changes.making(title) as conflict:
                group = make(WatchedDeadline(watched, conflict), deadline)
            self._stand_ins.clear()
            return group
        finally:
            self._changing.release()

    def _stands_in(self, caller: Participant) -> bool:
        """Whether a replaced group is all that the program has, since an interrupt kept the new one from it."""
        if caller is self.participant or caller in self._stand_ins:
            return True
        gc.collect()  # the interrupt may have come between the call's return and the assignment
        return self.participant.channel.group() is None

    def _cause_of(self, title: str) -> Ending:
        """Why a generation ends that has itself heard of no failure. Another of this rank's groups may have."""
        participant = self.participant
        roster, deaths = participant.state.roster, participant.tree.deaths()
        for rank, task in enumerate(roster.tasks):
            if rank != roster.rank and deaths.get(task, 0) > participant.formed_at:
                return roster.death_of(rank, f"{roster.name([roster.rank])} lost it in another group")
        message = f"{roster.name([roster.rank])} called {title}(), as every other rank now must"
        return replace(aborted(message), voluntary=True)

    @staticmethod
    def _require_open(title: str, participant: Participant) -> None:
        if participant.closed:
            raise AbortedError(f"{title} failed: {participant.closed.message}")

    def _elect(self, election: Election, force: bool, deadline: Deadline) -> tuple[int, ...]:
        if not self._elections:  # a task on its own has no server
            return (election.rank,)
        self._served.add(election.key)
        decided = self._elections.hold(election, force, self._observe, deadline)
        if election.monitor:
            election.monitor.announce_replacement(decided)
        if election.rank not in decided.ranks:
            raise AbortedError(
                f"{election.name([election.rank])} was left out of generation {self.history.admitted + 1}, since it "
                f"could not be reached, and {election.name(decided.ranks)} went on; call rejoin(), or exit"
            )
        if force:
            self._absentees = []
        elif decided.absent:
            self._absentees.append([election.members[rank] for rank in decided.absent])
        return decided.ranks

    def _observe(self) -> None:
        assert self._elections
        self._require_open("shrink", self.participant)
        self.participant.state.monitor.check_descriptors("shrink")
        election, state, is_dead = self._election, self.participant.state, self._elections.is_dead
        voter, unread = election.voter, set[int]()
        if not election.stranded:
            if self.history.held > 0 and not election.elected and (meeting := sorted(state.monitor.unformed)):
                raise AbortedError(
                    f"shrink failed on rank {election.rank}: a task was lost as this generation formed, and the "
                    f"meeting for the next has been opened by {election.name(meeting)}; call rejoin()"
                )
            # In this order, so that a member's last words count before its death does.
            unread, departures = state.monitor.unread, dict(state.roster.departures)
            if state.monitor.replacement:
                voter.learn(state.monitor.replacement)
            voter.dead.update(rank for rank, ending in departures.items() if ending.finished is not None)
            voter.unreachable.update(departures.keys() - voter.heard.keys() - state.monitor.hearsay)
        voter.dead.update(rank for rank in voter.unreachable - voter.dead - unread if is_dead(election.members[rank]))
        self._absentees = [members for members in self._absentees if not all(map(is_dead, members))]
        voter.least_team = max(map(len, self._absentees), default=0)

    def _pass_to(self, group: Any, history: History, title: str, deadline: Deadline) -> Any:
        old, new, election = self.participant, group.participant, self._election
        try:
            for callback in self.on_formed:
                callback(election.key, election.members, election.rank, deadline)
            self._require_open(title, old)
        except BaseException:
            new.retire(aborted(f"{title} did not finish"))
            raise
        election.monitor, self.history = new.state.monitor, history
        group.succession, group.keeper, self.participant = self, self._keeper(), new
        new.succeed(old)
        self._changes = Changes(new.state)
        old.retire(
            aborted(f"generation {group.generation} has replaced this group; use the one that {title}() returned")
        )
        return group

    def _forget_elections(self) -> None:
        while self._elections and self._served:
            self._elections.forget(self._served.pop())
