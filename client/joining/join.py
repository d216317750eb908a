"""Starts this task's server, finds the other tasks, and forms their group."""

import socket
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from eagermesh.client.joining.certified_names import certified_host
from eagermesh.client.joining.environment import Rendezvous, Scheduled, describe_job
from eagermesh.client.joining.exchanges import Exchange, KeyValueStore, StoreExchange
from eagermesh.client.joining.introductions import Introduced, source_address
from eagermesh.client.joining.meeting_places import AtRank0, AtRendezvous, MeetingPlace
from eagermesh.client.joining.pmi import pmi_exchange
from eagermesh.client.joining.schedulers import OneNode, Pmi
from eagermesh.client.joining.torch_store import open_store
from eagermesh.collectives.generations.history import History, admit
from eagermesh.collectives.generations.succession import LOSSES, JoinResult
from eagermesh.collectives.group import Group
from eagermesh.collectives.mesh import solo_group
from eagermesh.collectives.state.member import Member
from eagermesh.core.cluster import settings
from eagermesh.core.cluster.addresses import is_loopback, join_address, split_address
from eagermesh.core.cluster.spec import ServerDef, group_tasks, task_name, with_addresses
from eagermesh.core.concurrency.deadline import Deadline, checked_seconds
from eagermesh.core.concurrency.shielding import Shield
from eagermesh.core.concurrency.waits import Wait
from eagermesh.core.errors import ConfigError
from eagermesh.core.system import descriptors
from eagermesh.server.membership.rendezvous import JOB
from eagermesh.server.rpc import channels
from eagermesh.server.server import Server

memberships: "weakref.WeakValueDictionary[int, Membership]" = weakref.WeakValueDictionary()  # oldest first


@dataclass(frozen=True, repr=False)  # a repr would show the token
class Membership:
    """This task's place in a job. With no cluster there is no server, and no ServerDef."""

    group: Group  # the first generation here
    server: Server | None = None
    server_def: ServerDef | None = None
    token: str | None = None

    def __post_init__(self) -> None:
        memberships[id(self)] = self

    def close(self) -> None:
        try:
            self.group.succession.participant.close()
        finally:
            if self.server:
                Shield[None]().run(self.server.stop)  # or Ctrl-C could leave it half stopped


def join(server_def: ServerDef | None = None, startup_timeout: float | None = None) -> Membership:
    """With no ServerDef, the environment describes the job."""
    seconds = settings.STARTUP_TIMEOUT_SECS if startup_timeout is None else startup_timeout
    deadline = Deadline(checked_seconds(seconds, "startup_timeout"))
    call_timeout = settings.timeout()
    job = describe_job() if server_def is None else server_def
    if job is None:
        return Membership(_alone(call_timeout))
    descriptors.require_enough_to_start()
    if isinstance(job, Scheduled):
        return _join_at(Introduced(job.rank, job.size, _channel(job, deadline)), deadline, call_timeout)

    own_def = _server_def_for(job, deadline) if isinstance(job, Rendezvous) else job
    server = Server(own_def)
    place = AtRendezvous(server, job) if isinstance(job, Rendezvous) else _at_rank_0(server, own_def, deadline)
    return _join_at(place, deadline, call_timeout)


def join_through(store: KeyValueStore, rank: int, size: int, deadline: Deadline) -> Membership:
    """Finds the other tasks through a store such as PyTorch's, which must stay usable for rejoin()."""
    if size == 1:
        return Membership(_alone(settings.timeout()))
    descriptors.require_enough_to_start()
    exchange = StoreExchange(store, rank, size, settings.variable("MASTER_ADDR"))
    return _join_at(Introduced(rank, size, exchange), deadline, settings.timeout())


def placed(server_def: ServerDef, members: Sequence[Member]) -> ServerDef:
    """The same task and cluster, with the addresses that these members really have."""
    cluster = with_addresses(server_def.cluster, {member.task: member.card.address for member in members})
    return ServerDef(cluster, server_def.job_name, server_def.task_index, server_def.config)


def _channel(job: Scheduled, deadline: Deadline) -> Exchange | str:
    if isinstance(job.route, OneNode):
        return job.route.job
    if isinstance(job.route, Pmi):
        return pmi_exchange(job.route.descriptor, job.rank, job.size)
    store = open_store(job.route, job.rank, deadline)
    # The prefix keeps it apart from a process group that is made through the same store.
    return StoreExchange(store, job.rank, job.size, split_address(job.route.address)[0], "eagermesh-init")


def _join_at(place: MeetingPlace, deadline: Deadline, timeout: float) -> Membership:
    def fellows() -> list[str]:
        server = place.server
        return [task for task in group_tasks(server.server_def) if task != server.task] if server else []

    try:
        with Wait("init", "the other tasks", deadline, kind="join", tasks=fellows):
            group, members = _enter(place, deadline, timeout)
        server = place.server
        assert server
        server.store.adopt(group.state.key, members, group.rank, deadline)
        group.succession.meet, group.succession.list_waiting = place.meet, place.list_waiting
        group.participant.on_close.insert(0, place.close)
        group.succession.job_tasks = list(group_tasks(server.server_def))
        group.succession.on_formed.append(server.store.adopt)
        return Membership(group, server, placed(server.server_def, members), server.token)
    except BaseException:
        if place.server:
            place.server.stop()
        raise


def _enter(place: MeetingPlace, deadline: Deadline, timeout: float) -> tuple[Group, Sequence[Member]]:
    history = History()
    while True:
        joined = place.meet(history, deadline)
        assert place.server
        try:
            return joined.form(place.server.mesh.form_group, deadline, timeout), joined.members
        except LOSSES:
            history = joined.history
            if not history.admitted:  # in any later generation the others are in rejoin(), and meet again
                raise


def _alone(timeout: float) -> Group:
    group = solo_group(task_name(JOB, 0), timeout)
    members = group.succession.members
    group.succession.meet = lambda history, deadline: JoinResult(members[0].task, members, 0, admit([history]))
    return group


def _at_rank_0(server: Server, server_def: ServerDef, deadline: Deadline) -> MeetingPlace:
    tasks = group_tasks(server_def)
    host, address = next(iter(tasks.items()))
    if len(tasks) > 1 and not split_address(address)[1]:
        raise ConfigError(f"{host} has the address {address}, but the others meet there; give it a fixed port")
    _look_up(server_def.address, deadline)
    return AtRank0(server, server_def)


def _server_def_for(job: Rendezvous, deadline: Deadline) -> ServerDef:
    if job.step:
        _check_first_node(split_address(job.address)[0], job.own_host)
    ips = _look_up(job.address, deadline)
    own_host = job.own_host or source_address(ips)
    if own_host is None:
        raise ConfigError(f"this machine has no route to {job.address}; check EAGERMESH_RENDEZVOUS")
    return ServerDef({JOB: [join_address(certified_host(own_host, deadline), 0)] * job.size}, JOB, job.rank)


def _check_first_node(name: str, own_host: str | None) -> None:
    """Slurm's name for a node need not be one at which the others can reach it."""
    instead = "set EAGERMESH_RENDEZVOUS to a free port at that node's IP address, in every task"
    try:
        ip = channels.resolve(name)[0]
    except OSError as error:
        if error.errno == socket.EAI_AGAIN:
            return
        raise ConfigError(f"the step's first node, {name}, does not resolve ({error.strerror}); {instead}") from None
    if is_loopback(ip) and not is_loopback(name) and not (own_host and settings.bind()):
        raise ConfigError(f"the step's first node, {name}, resolves to {ip}, which others cannot reach; {instead}")


def _look_up(address: str, deadline: Deadline) -> list[str]:
    """A scheduler may publish a name, even this task's own, some time after the task starts."""
    wait = Wait("joining", "", deadline, advice="check it, or raise startup_timeout")

    def attempt() -> list[str] | None:
        try:
            return channels.resolve(split_address(address)[0])
        except OSError as error:
            wait.awaited = f"the name in {address} to resolve ({error.strerror})"
            return None

    return wait.poll(attempt)
