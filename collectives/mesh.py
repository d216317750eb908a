"""Forms groups among tasks that know each other's cards."""

import contextlib
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from eagermesh.collectives.algorithms.cube import partners_of
from eagermesh.collectives.algorithms.topology import Limits, Topology
from eagermesh.collectives.generations.succession import Elections
from eagermesh.collectives.group import Group
from eagermesh.collectives.state.late_links import LateLinks
from eagermesh.collectives.state.layout import Layout, agree_on_layout
from eagermesh.collectives.state.linker import DESCRIPTORS_TO_DIAL, TITLE, Lanes, Linker
from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.rank import PartFormer, RankState
from eagermesh.collectives.state.relay.graph import watched_by
from eagermesh.collectives.state.roster import Ending, Roster, aborted
from eagermesh.collectives.store.job import Job, SoloJob
from eagermesh.core.cluster import settings
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import Error, PeerLostError
from eagermesh.core.system import descriptors
from eagermesh.core.telemetry import events
from eagermesh.core.telemetry.events import Hook
from eagermesh.links.arena import Arena
from eagermesh.links.connector import Connector
from eagermesh.links.link import Card, Liveness
from eagermesh.links.listener import Listener
from eagermesh.links.switchboard import Switchboard
from eagermesh.native.loader import IS_NATIVE

# A group opens two for its inbox once it has formed, when it is too late to fail on every rank.
_LAST_DESCRIPTORS = 2


class Mesh:
    """One task's end of all its groups."""

    def __init__(
        self, listener: Listener, connector: Connector, liveness: Liveness, limits: Limits | None = None
    ) -> None:
        self._switchboard = Switchboard(listener)
        self._reserve = descriptors.Reserve(DESCRIPTORS_TO_DIAL)
        self._connector, self.liveness = connector, liveness
        self._limits = limits or Limits(mesh_ranks=settings.mesh_ranks(Limits.mesh_ranks))
        self._groups: set[weakref.ref[Group]] = set()
        self._forming: dict[Roster, str] = {}  # with their keys
        self._unformable: deque[tuple[str, Ending]] = deque(maxlen=64)  # keys on which a peer has given up
        self.elections: Elections | None = None
        self.job: Job | None = None  # the server supplies it
        self.members: weakref.WeakKeyDictionary[Roster, Sequence[Member]] = weakref.WeakKeyDictionary()

    @property
    def groups(self) -> list[Group]:
        """Those that are open. Any thread may ask."""
        return [group for each in self._groups.copy() if (group := each()) and not group.participant.closed]

    @property
    def mesh_ranks(self) -> int:
        return self._limits.mesh_ranks

    def form_group(
        self,
        key: str,
        members: Sequence[Member],
        rank: int,
        deadline: Deadline,
        timeout: float,
        hook: Hook = events.hook,
    ) -> Group:
        """Every member calls this with the same key, which no other group has."""
        roster = Roster(rank, [member.task for member in members])
        cards = [member.card for member in members]
        everyone = [peer for peer in range(len(cards)) if peer != rank]
        linker = Linker(
            key,
            cards,
            roster,
            self._connector,
            self._switchboard,
            self._reserve,
            on_shortage=partial(self._give_up_on, key),
            peers=watched_by(len(cards), rank) if len(cards) > self._limits.mesh_ranks else everyone,
            obstacle=lambda awaited: roster.refusal(TITLE),
        )
        self._reserve.refill()
        self.members[roster] = members
        self._forming[roster] = key
        self._stop_unformable()
        try:
            state = self._connect(linker, deadline, partial(self._form_part, key, members, rank, hook), timeout)
        finally:
            del self._forming[roster]
        state.hook = hook
        group = Group(state, self.job or SoloJob(roster.tasks[rank]), members, self._form_next, self.elections)
        self._groups.add(weakref.ref(group, self._groups.discard))
        return group

    def group_of(self, key: str) -> Group:
        return next(group for group in self.groups if group.state.key == key)

    def stop_forming(self, key: str) -> None:
        for roster, its_key in list(self._forming.items()):
            if its_key == key:
                roster.stop(Ending.of(PeerLostError("another rank could not connect to all of the group"), 0))

    def close(self) -> None:
        for roster in list(self._forming):
            roster.stop(aborted("this task has stopped"))
        for group in self.groups:
            group.participant.abandon()
        self._switchboard.close()
        self._reserve.close()

    def _give_up_on(self, key: str, error: Error) -> None:
        """Tells peers through the groups that exist, which takes no new descriptor."""
        for group in self.groups:
            group.state.monitor.tell({**Ending.of(error, 0).notice("unformable"), "key": key})

    def _hear_unformable(self, key: str, ending: Ending) -> None:
        self._unformable.append((key, ending))  # this task may not have begun to form it yet
        self._stop_unformable()

    def _stop_unformable(self) -> None:
        endings = dict(self._unformable.copy())
        for roster, key in list(self._forming.items()):
            if key in endings:
                roster.stop(endings[key])

    def _form_next(self, key: str, members: Sequence[Member], rank: int, deadline: Deadline, timeout: float) -> Group:
        self._connector.forget_obstacles()
        return self.form_group(key, members, rank, deadline, timeout)

    def _form_part(
        self,
        key: str,
        members: Sequence[Member],
        rank: int,
        hook: Hook,
        label: str,
        ranks: Sequence[int],
        deadline: Deadline,
        timeout: float,
    ) -> Group:
        return self.form_group(
            f"{key}+{label}", [members[each] for each in ranks], ranks.index(rank), deadline, timeout, hook
        )

    def _connect(self, linker: Linker, deadline: Deadline, form_part: PartFormer, timeout: float) -> RankState:
        roster, size = linker.roster, len(linker.cards)
        is_large = size > self._limits.mesh_ranks
        with contextlib.ExitStack() as resources:
            resources.callback(self._switchboard.drop, f"{linker.key}/")
            monitor = Monitor(roster)
            monitor.on_unformable = self._hear_unformable
            resources.callback(monitor.close)
            monitor.watch(self.liveness, linker.cards, linker.peers)
            notices = linker.sockets("notices", deadline, linker.peers)
            try:
                monitor.start(notices, relays=is_large)
                arena = self._open_arena(monitor.has_neighbours)
                if arena:
                    resources.callback(arena.close)
                partners = partners_of(size, roster.rank) if is_large else linker.peers
                lanes = linker.lanes("collectives", deadline, partners, arena)
                resources.callback(lanes.close)
                message_lanes = linker.lanes("messages", deadline, () if is_large else linker.peers)
                resources.callback(message_lanes.close)
                descriptors.require(_LAST_DESCRIPTORS)
                layout = agree_on_layout(linker, monitor, lanes, self._limits, deadline)
            except (OSError, Error) as error:
                if isinstance(cause := linker.explain(error), Error):
                    monitor.give_up_forming(cause)
                if isinstance(cause, PeerLostError):
                    linker.leave_parting_notes(monitor.unread - {*roster.endings, *cause.ranks}, cause)
                if cause is error:
                    raise
                raise cause from error
            held = resources.pop_all()
        state = RankState(linker.key, roster, monitor, layout, lanes, message_lanes, arena, held, form_part, timeout)
        if is_large:
            # The group can now tell its own peers of a shortage.
            state.linker = replace(linker, on_shortage=lambda error: None, watch=monitor.watch_awaited)
            state.late_links = LateLinks(state.linker, monitor, message_lanes)
            held.callback(state.late_links.close)
        return state

    @staticmethod
    def _open_arena(has_neighbours: bool) -> Arena | None:
        if IS_NATIVE and has_neighbours:
            try:
                return Arena()
            except OSError as error:  # `empty` then gives ordinary arrays
                if descriptors.ran_out(error):
                    raise
        return None


def solo_group(task: str, timeout: float, job: Job | None = None) -> Group:
    job = job or SoloJob(task)
    roster = Roster(0, [task])
    layout = Layout(Topology((0,)), [0])
    resources = contextlib.ExitStack()

    def form_part(label: str, ranks: Sequence[int], deadline: Deadline, timeout: float) -> Group:
        return solo_group(task, timeout, job)

    def form_next(key: str, members: Sequence[Member], rank: int, deadline: Deadline, timeout: float) -> Group:
        return solo_group(task, timeout, job)

    state = RankState(task, roster, Monitor(roster), layout, Lanes(), Lanes(), None, resources, form_part, timeout)
    return Group(state, job, [Member(task, Card("", 0, ""))], form_next, None)
