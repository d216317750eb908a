"""Starts this task's server, finds the other tasks, and forms their group."""

import contextlib
import logging
import socket
import time
from dataclasses import dataclass

from eagermesh.client.environment import Rendezvous, describe_job
from eagermesh.collectives.group import Group
from eagermesh.collectives.links.endpoint import Card
from eagermesh.collectives.mesh import Member, solo_group
from eagermesh.core import settings
from eagermesh.core.addresses import join_address, split_address
from eagermesh.core.cluster import ServerDef, group_tasks, task_name, with_addresses
from eagermesh.core.deadline import Deadline, checked_seconds
from eagermesh.core.errors import ConfigError, DeadlineError
from eagermesh.server import channels
from eagermesh.server.meeting import Meeting
from eagermesh.server.rendezvous import JOB, RendezvousHost, unplaced_tasks
from eagermesh.server.server import Server

log = logging.getLogger("eagermesh")


@dataclass(frozen=True, repr=False)  # a repr would show the token
class Membership:
    """This task's place in a job. With no cluster there is no server, and no ServerDef."""

    group: Group
    server: Server | None = None
    server_def: ServerDef | None = None
    token: str | None = None

    def close(self) -> None:
        try:
            self.group.close()
        finally:
            if self.server:
                self.server.stop()


def join(server_def: ServerDef | None = None, startup_timeout: float | None = None) -> Membership:
    """With no ServerDef, the environment describes the job."""
    seconds = settings.STARTUP_TIMEOUT_SECS if startup_timeout is None else startup_timeout
    deadline = Deadline(checked_seconds(seconds, "startup_timeout"))
    call_timeout = settings.timeout()
    job = describe_job() if server_def is None else server_def
    if job is None:
        return Membership(solo_group(task_name(JOB, 0), call_timeout))

    own_def = _server_def_for(job, deadline) if isinstance(job, Rendezvous) else job
    server = Server(own_def)
    tasks = group_tasks(own_def)
    try:
        if isinstance(job, Rendezvous):
            key, cards = _meet_at_rendezvous(server, job, deadline)
        else:
            key, cards = _meet_at_rank_0(server, own_def, deadline)
        members = [Member(task, card) for task, card in zip(tasks, cards, strict=True)]
        group = server._mesh.form_group(key, members, list(tasks).index(own_def.task), deadline, call_timeout)
        cluster = with_addresses(own_def.cluster, {member.task: member.card.address for member in members})
    except BaseException:
        server.stop()
        raise
    placed = ServerDef(cluster, own_def.job_name, own_def.task_index, own_def.config)
    return Membership(group, server, placed, server._token)


def _meet_at_rank_0(server: Server, server_def: ServerDef, deadline: Deadline) -> tuple[str, list[Card]]:
    tasks = group_tasks(server_def)
    host, address = next(iter(tasks.items()))
    if len(tasks) > 1 and not split_address(address)[1]:
        raise ConfigError(f"{host} has the address {address}, but the others meet there; give it a fixed port")
    _look_up(server_def.address, deadline)
    server.start()
    meeting = Meeting(server, server_def.cluster.tasks, deadline)
    return meeting.host(tasks) if host == server_def.task else meeting.attend(host, address)


def _meet_at_rendezvous(server: Server, job: Rendezvous, deadline: Deadline) -> tuple[str, list[Card]]:
    with contextlib.ExitStack() as hosting:
        if job.hosted_here:
            hosting.callback(RendezvousHost(job.size, server._token, job.address, server._bind).close)
        server.start()
        return Meeting(server, unplaced_tasks(job.size), deadline).attend("the rendezvous", job.address)


def _server_def_for(job: Rendezvous, deadline: Deadline) -> ServerDef:
    ips = _look_up(job.address, deadline)
    own_host = job.own_host or _source_address(ips, job.address)
    return ServerDef({JOB: [join_address(own_host, 0)] * job.size}, JOB, job.rank)


def _source_address(ips: list[str], address: str) -> str:
    """This machine's address on the route to a host. Connecting a datagram socket sends nothing."""
    for ip in ips:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect((ip, split_address(address)[1]))
            return str(sock.getsockname()[0])
    raise ConfigError(f"this machine has no route to {address}; check EAGERMESH_RENDEZVOUS")


def _look_up(address: str, deadline: Deadline) -> list[str]:
    """A scheduler may publish a name, even this task's own, some time after the task starts."""
    host = split_address(address)[0]
    pauses = channels.pauses()
    while True:
        try:
            return channels.resolve(host)
        except OSError as error:
            problem = f"the name in {address} to resolve ({error.strerror})"
        if deadline.expired:
            raise DeadlineError(f"waited {deadline.seconds:g} s for {problem}; check it, or raise startup_timeout")
        if deadline.report_due():
            log.warning("still waiting, after %.0f s, for %s", deadline.elapsed, problem)
        time.sleep(deadline.remaining(next(pauses)))
