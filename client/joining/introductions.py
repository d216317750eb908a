"""The meeting place of tasks that know no address beforehand.

One task hosts the meeting on a free port. Its notice tells the others that address, and a token unless the user has
given one. On one machine the notice is an owner-only file. Otherwise it goes through the launcher's exchange, which
others may read, so the token is encrypted for each task.
"""

import contextlib
import hashlib
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagermesh.client.joining.certified_names import certified_host
from eagermesh.client.joining.environment import interface_address
from eagermesh.client.joining.exchanges import Exchange, poll
from eagermesh.client.joining.meeting import Meeting
from eagermesh.collectives.generations.history import History
from eagermesh.collectives.generations.succession import JoinResult
from eagermesh.core.cluster import settings, tokens
from eagermesh.core.cluster.addresses import is_loopback, join_address
from eagermesh.core.cluster.spec import ServerDef
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import ConfigError
from eagermesh.server.membership.rendezvous import JOB, unplaced_tasks
from eagermesh.server.observe.records import notice_posted, private_folder, read_notice
from eagermesh.server.rpc import channels
from eagermesh.server.server import Server

_LOOPBACK = "127.0.0.1"


@dataclass
class Introduced:
    """`channel` is an exchange, or for tasks that are known to share this machine, a name that no other job has."""

    rank: int
    size: int
    channel: Exchange | str
    server: Server | None = None  # made at the first meeting, once its address and token are known

    def meet(self, history: History, deadline: Deadline) -> JoinResult:
        if isinstance(self.channel, str):
            return self._on_this_machine(self.channel, 0, history, deadline)
        own: dict[str, Any] = {
            "name": socket.gethostname(),
            "network": _network(),
            "folder": _folder(),
            "nonce": secrets.token_hex(16),
            "serves": self.server is not None,
        }
        everyone = self.channel.gather("machine", own, deadline)
        # In a rejoin a survivor hosts, since it has the token.
        host = next((rank for rank, task in enumerate(everyone) if task["serves"]), 0)
        elsewhere = [task["name"] for task in everyone if task["network"] != own["network"]]
        if not elsewhere and all(task["folder"] == own["folder"] for task in everyone):
            return self._on_this_machine(everyone[host]["nonce"], host, history, deadline)
        own_host = _LOOPBACK
        if elsewhere:
            own_host = interface_address() or _outward_address([self.channel.master, elsewhere[0], own["name"]])
            own_host = certified_host(own_host, deadline)
        # Under one agent the tasks share a home, so nothing that a stranger writes to the store can reveal the token.
        given = settings.token() or (tokens.user_token() if _under_one_agent(self.size) else None)
        notice = self._exchange_notice(self.channel, host, own_host, given, deadline)
        return self._follow(notice, host, own_host, given, history, deadline)

    def list_waiting(self, deadline: Deadline) -> list[str]:
        raise ConfigError(
            "waiting_tasks() needs a fixed meeting place, and this job's launcher gives none; "
            "set EAGERMESH_RENDEZVOUS, or try rejoin(timeout=...) and fall back to shrink()"
        )

    def close(self) -> None:
        pass

    def _exchange_notice(
        self, exchange: Exchange, host: int, own_host: str, given: str | None, deadline: Deadline
    ) -> dict[str, Any]:
        from eagermesh.client.joining.token_sealing import Recipient, seal  # its library is slow to import

        recipient = None if given or self.server or self.rank == host else Recipient()
        keys = exchange.gather("key", recipient and recipient.public_key, deadline)
        posted = None
        if self.rank == host:
            posted = self._notice(own_host, given)
            if token := posted["token"]:
                posted["token"] = [key and seal(token, key) for key in keys]
        notice: dict[str, Any] = exchange.gather("notice", posted, deadline)[host]
        if recipient and notice["token"]:
            return notice | {"token": recipient.unseal(notice["token"][self.rank])}
        return notice

    def _on_this_machine(self, job: str, host: int, history: History, deadline: Deadline) -> JoinResult:
        given = settings.token()
        if self.rank == host:
            notice = self._notice(_LOOPBACK, given)
            with notice_posted(job, notice):
                return self._follow(notice, host, _LOOPBACK, given, history, deadline)
        awaited = f"rank {host} to post its address in {private_folder()} (the tasks must share TMPDIR)"
        notice = poll(lambda: read_notice(job), lambda: awaited, deadline)
        return self._follow(notice, host, _LOOPBACK, given, history, deadline)

    def _notice(self, own_host: str, given: str | None) -> dict[str, Any]:
        server = self._serve(own_host, given or secrets.token_urlsafe(32))
        return {"address": server.address, "token": None if given else server.token}

    def _follow(
        self, notice: dict[str, Any], host: int, own_host: str, given: str | None, history: History, deadline: Deadline
    ) -> JoinResult:
        if self.server is None and bool(given) == bool(notice["token"]):
            has, lacks = (self.rank, host) if given else (host, self.rank)
            raise ConfigError(
                f"rank {has} was given a token and rank {lacks} was not; "
                "set EAGERMESH_TOKEN or EAGERMESH_TOKEN_FILE in every task, or in none"
            )
        tasks = unplaced_tasks(self.size)
        server = self.server or self._serve(own_host, given or notice["token"])
        meeting = Meeting(server, tasks, list(tasks), history, deadline)
        if self.rank != host:
            return meeting.attend(list(tasks)[host], notice["address"])
        return meeting.host(tasks)

    def _serve(self, own_host: str, token: str) -> Server:
        if self.server is None:
            self.server = Server(ServerDef({JOB: [join_address(own_host, 0)] * self.size}, JOB, self.rank), token=token)
        self.server.start()
        return self.server


def source_address(ips: list[str]) -> str | None:
    """This machine's address on the route to a host. Connecting a datagram socket sends nothing."""
    for ip in ips:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect((ip, 1))
            return str(sock.getsockname()[0])
    return None


def _outward_address(hosts: list[str | None]) -> str:
    for host in filter(None, hosts):
        with contextlib.suppress(OSError):
            if (address := source_address(channels.resolve(host))) and not is_loopback(address):
                return address
    raise ConfigError(
        "the tasks are on several machines, but no address beyond loopback leads to "
        f"{' or '.join(dict.fromkeys(filter(None, hosts)))}; set EAGERMESH_INTERFACE to this task's address"
    )


def _under_one_agent(size: int) -> bool:
    """Whether one torchrun started every task."""
    return bool(settings.variable("TORCHELASTIC_RUN_ID")) and settings.variable("LOCAL_WORLD_SIZE") == str(size)


def _network() -> str:
    """Equal for tasks that have the same loopback, which containers on one machine may not."""
    marks: list[object] = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux only
        marks = [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/net").readlink()]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:32]


def _folder() -> list[int]:
    status = private_folder().stat()
    return [status.st_dev, status.st_ino]
