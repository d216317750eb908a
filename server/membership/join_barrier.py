"""The host's side of joining: who has come, and whether they describe the same cluster."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import ConfigError, Error, error_name
from eagermesh.protos import coordination_pb2 as pb

MOST_TASKS_NAMED = 8


def difference(ours: pb.Description, theirs: pb.Description) -> str | None:
    """How two descriptions of a cluster differ, if they do."""
    first, second = dict(ours.cluster), dict(theirs.cluster)
    if first == second:
        return None
    if not any(first.values()) and not any(second.values()):
        return f"EAGERMESH_SIZE is {len(first)} for {ours.task} but {len(second)} for {theirs.task}; make them equal"
    task = min(task for task in first.keys() | second.keys() if first.get(task) != second.get(task))

    def entry(cluster: dict[str, str]) -> str:
        return f"has it at {cluster[task] or 'a rendezvous'}" if task in cluster else "does not list it"

    return (
        f"two tasks describe the cluster differently, at {task}: {ours.task} {entry(first)}, "
        f"and {theirs.task} {entry(second)}; give every task the same cluster"
    )


def failure(error: Error) -> pb.JoinReply:
    return pb.JoinReply(failure=pb.Failure(kind=error_name(error), message=str(error)))


@dataclass(eq=False)
class Arrival:
    task: str
    card: pb.Card
    past: pb.Past
    outcome: asyncio.Future[pb.JoinReply]


class JoinBarrier:
    """Gives out a roster each time that all tasks are present, and then starts afresh. Belongs to the loop.

    `tasks` has the group's tasks in rank order, with their addresses where those are known.
    """

    def __init__(self, description: pb.Description, tasks: Mapping[str, str]) -> None:
        self.description = description
        self.tasks = tasks
        self.excuses: dict[str, str] = {}  # the last error in reaching a task that has not come
        self.roster: pb.Roster | None = None  # the latest
        self.holders: dict[str, str] = {}  # the incarnation that last came as each task
        self.dead: list[str] = []  # incarnations, on the launcher's word
        self._waiting: dict[str, Arrival] = {}
        self._absent: list[str] | None = None  # None after any change to those that wait
        self._undelivered: set[Arrival] = set()
        self._failure: pb.JoinReply | None = None

    def arrive(self, request: pb.JoinRequest) -> Arrival:
        arrival = Arrival(
            request.description.task, request.card, request.past, asyncio.get_running_loop().create_future()
        )
        if message := difference(self.description, request.description):
            self.fail(ConfigError(message))
        if self._failure:
            arrival.outcome.set_result(self._failure)
        elif arrival.task not in self.tasks:
            arrival.outcome.set_result(
                failure(ConfigError(f"{arrival.task} is not a task of the group that meets here"))
            )
        else:
            self._admit(arrival)
        return arrival

    def leave(self, arrival: Arrival) -> None:
        self._undelivered.discard(arrival)
        if self._waiting.get(arrival.task) is arrival:
            del self._waiting[arrival.task]
            self._absent = None

    def fail(self, error: Error) -> None:
        """Tells those who are here, and any who come later."""
        self._failure = self._failure or failure(error)
        self._absent = None
        while self._waiting:
            self._waiting.popitem()[1].outcome.set_result(self._failure)

    def is_waiting(self, task: str) -> bool:
        return task in self._waiting

    def is_rejoining(self, task: str) -> bool:
        arrival = self._waiting.get(task)
        return arrival is not None and arrival.past.held >= 0

    async def until_delivered(self, deadline: Deadline) -> None:
        """A host that left before a slow task had read the roster would strand it."""
        while self._undelivered and not deadline.expired:
            await asyncio.sleep(0.005)

    def missing(self) -> str:
        """Every task that waits asks this several times a second, so the list is made once for them all."""
        if (absent := self._absent) is None:
            absent = self._absent = [task for task in self.tasks if task not in self._waiting]
        named = [self._describe(task) for task in absent[:MOST_TASKS_NAMED]]
        return ", ".join(named) + (f" and {len(absent) - len(named)} more" if len(absent) > len(named) else "")

    def _describe(self, task: str) -> str:
        address, excuse = self.tasks[task], self.excuses.get(task)
        return task + (f" at {address}" if address else "") + (f" ({excuse})" if excuse else "")

    def _admit(self, arrival: Arrival) -> None:
        # The newer claim wins: the older may be from a machine that vanished without closing its connection.
        if rival := self._waiting.get(arrival.task):
            message = f"the process at {arrival.card.address} also claims to be {arrival.task}; give each its own rank"
            rival.outcome.set_result(failure(ConfigError(message)))
        self._waiting[arrival.task], self._absent = arrival, None
        self.holders[arrival.task] = arrival.card.incarnation
        if len(self._waiting) == len(self.tasks):
            arrivals = [self._waiting.pop(task) for task in self.tasks]
            self.roster = pb.Roster(
                key=secrets.token_hex(16),
                cards=[arrival.card for arrival in arrivals],
                pasts=[arrival.past for arrival in arrivals],
            )
            self._undelivered.update(arrivals)
            for arrived in arrivals:
                arrived.outcome.set_result(pb.JoinReply(roster=self.roster))
