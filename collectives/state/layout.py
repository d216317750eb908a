"""The last step in forming a group: ranks describe their links to each other, and so agree on a topology."""

import contextlib
import hashlib
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eagermesh.collectives.algorithms.topology import Limits, Topology
from eagermesh.collectives.calls.signature import name_ranks
from eagermesh.collectives.state.linker import TITLE, Lanes, Linker
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.relay.graph import children_of, parent_of
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.pacing import TICK_SECS

log = logging.getLogger("eagermesh")


class Layout(NamedTuple):
    topology: Topology
    local_ranks: list[int]  # on this machine, whatever their transport


def agree_on_layout(linker: Linker, monitor: Monitor, lanes: Lanes, limits: Limits, deadline: Deadline) -> Layout:
    _report_fallbacks(linker.roster.rank, lanes)
    if len(linker.cards) > limits.mesh_ranks:
        return _gather_layout(linker, monitor, limits, deadline)
    roster, shared = linker.roster, lanes.shared.values()
    shares_with_all = len(shared) == len(linker.peers)
    own = {
        "type": "profile",
        "machine": _machine(),
        "host": min([roster.rank, *lanes.shared]),
        "can_access_peer_memory": shares_with_all and all(each.can_access_peer_memory for each in shared),
        "window": min((each.lane.window_bytes for each in shared), default=0) if shares_with_all else 0,
        "arenas": shares_with_all and all(each.has_arena for each in shared),
    }
    monitor.tell(own)
    _await_profiles(linker, monitor, sorted(linker.peers), deadline)
    profiles = [monitor.profiles.get(rank, own) for rank in range(len(roster.tasks))]
    can_access_peer_memory, arenas = (
        all(profile[power] for profile in profiles) for power in ("can_access_peer_memory", "arenas")
    )
    window = min(profile["window"] for profile in profiles)
    topology = Topology(
        tuple(profile["host"] for profile in profiles),
        can_access_peer_memory or arenas,
        can_access_peer_memory,
        window,
        limits,
    )
    if roster.rank == 0 and shares_with_all and not can_access_peer_memory:
        log.warning(
            "this system does not let ranks use process_vm_readv on each other, so moving large arrays takes an extra "
            "copy through shared memory; arrays from Group.empty need none"
        )
    local_ranks = [rank for rank, profile in enumerate(profiles) if profile["machine"] == own["machine"]]
    return Layout(topology, local_ranks)


def _gather_layout(linker: Linker, monitor: Monitor, limits: Limits, deadline: Deadline) -> Layout:
    """The ranks' machines go up a tree, and rank 0 tells everyone. So no rank has formed until all have their links."""
    rank = linker.roster.rank
    children = children_of(len(linker.cards), rank)
    subtrees = _await_profiles(linker, monitor, children, deadline, needs_everyone=True)
    machines = [_machine(), *(machine for profile in subtrees for machine in profile["machines"])]
    if rank:
        monitor.tell_one(parent_of(rank), {"type": "profile", "machines": machines})
        hosts = _await_profiles(linker, monitor, [0], deadline, needs_everyone=True)[0]["hosts"]
    else:
        firsts: dict[str, int] = {}
        hosts = [firsts.setdefault(machine, each) for each, machine in enumerate(machines)]
        monitor.tell({"type": "profile", "hosts": hosts})
    topology = Topology(tuple(hosts), limits=limits)
    return Layout(topology, topology.ranks_by_host[hosts[rank]])


def _await_profiles(
    linker: Linker, monitor: Monitor, ranks: Sequence[int], deadline: Deadline, needs_everyone: bool = False
) -> list[dict[str, Any]]:
    roster = linker.roster
    with monitor.changed:
        while True:
            ended = set(roster.endings)  # read first: a rank that has finished may leave right after its profile
            if not (late := set(ranks) - set(monitor.profiles)):
                return [monitor.profiles[rank] for rank in ranks]
            is_hopeless = (ended if needs_everyone else ended & late) or roster.stopped
            linker.check(late, deadline, roster.refusal(TITLE) if is_hopeless else None)
            monitor.changed.wait(TICK_SECS)


def _report_fallbacks(rank: int, lanes: Lanes) -> None:
    for reason in set(lanes.fallbacks.values()):
        peers = [peer for peer, its_reason in lanes.fallbacks.items() if its_reason == reason]
        transport = lanes.transports[peers[0]]
        log.warning("rank %d uses %s to %s, not shared memory: %s", rank, transport, name_ranks(peers), reason)


def _machine() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
