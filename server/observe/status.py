"""Answers `eagermesh status` for one task."""

import hashlib
import heapq
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import grpc

from eagermesh.collectives.mesh import Mesh
from eagermesh.collectives.sequencing.participant import Participant
from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.cluster.spec import ServerDef, group_tasks
from eagermesh.core.ops.site import Site
from eagermesh.protos import status_pb2 as pb
from eagermesh.protos import status_pb2_grpc
from eagermesh.server.observe.waits import as_utf8, user_threads, wait_reports
from eagermesh.server.rpc.admission import RpcContext
from eagermesh.server.worker.context import WorkerContext
from eagermesh.server.worker.service import EagerService

_LARGEST_SHOWN = 5


class StatusService(status_pb2_grpc.StatusServicer):
    """It reads other threads' state without their locks, since a stuck call may hold one."""

    def __init__(self, server_def: ServerDef, address: str, mesh: Mesh, eager: EagerService, site: Site) -> None:
        self._server_def, self._task, self._address = server_def, server_def.task, address
        self._mesh, self._eager, self._site = mesh, eager, site
        self._started = time.monotonic()

    def add_to(self, server: grpc.aio.Server) -> None:
        status_pb2_grpc.add_StatusServicer_to_server(self, server)

    async def Report(self, request: pb.ReportRequest, call: RpcContext) -> pb.TaskReport:
        uptime = time.monotonic() - self._started
        report = pb.TaskReport(
            task=self._task,
            pid=os.getpid(),
            uptime_secs=uptime,
            memory=_memory(),
            job_tasks=group_tasks(self._server_def),
            published=_published(self._site),
        )
        threads, contexts = user_threads(), dict(self._eager.contexts)
        owners: dict[object, str | None] = {}
        for participant, kind, generation in self._groups(list(contexts.values())):
            report.groups.append(self._describe(participant, kind, generation))
            owners[participant.state.roster] = report.groups[-1].id
        for context_id, context in contexts.items():
            scheduler, usage = context.scheduler, context.store.usage()
            report.contexts.add(
                id=context_id,
                connected=not context.is_halted,
                tensors=usage["tensors"],
                bytes=usage["bytes"],
                blocked_ops=scheduler.unfinished_count if scheduler else 0,
            )
            if scheduler:
                owners[scheduler] = None
        report.waits.extend(wait_reports(owners, threads))
        for thread in threads.values():
            report.threads.add(name=as_utf8(thread.name), source=as_utf8(thread.source), call=thread.call)
        for task, address in self._cluster(report).items():
            report.cluster.add(task=task, address=address)
        return report

    def _groups(self, contexts: list[WorkerContext]) -> Iterator[tuple[Participant, str, int]]:
        """Oldest generation first."""
        of_devices = {group for context in contexts for group in context.groups.formed}
        found: dict[Participant, tuple[str, int]] = {}
        for group in self._mesh.groups:
            participant = group.participant
            kind = "device" if group in of_devices else "part" if "+" in participant.state.key else "job"
            found[participant] = kind, group.generation
            if twin := participant.named.twin:  # whose Group nobody holds
                found[cast(Participant, twin)] = "part", group.generation
        for participant in sorted(found, key=lambda each: (found[each][1], each.state.key, each.state.roster.rank)):
            yield participant, *found[participant]

    def _describe(self, participant: Participant, kind: str, generation: int) -> pb.GroupReport:
        state, roster = participant.state, participant.state.roster
        ending = roster.stopped or next(iter(list(roster.endings.values())), None)
        group = pb.GroupReport(
            id=hashlib.sha256(state.key.encode()).hexdigest()[:12],
            kind=kind,
            generation=generation,
            rank=roster.rank,
            size=len(roster.tasks),
            collectives_begun=participant.channel.begun,
            ended=as_utf8(ending.message) if ending else None,
        )
        transports = state.transports
        for rank in sorted(state.layout.topology.peers_of(roster.rank)):
            departure = roster.departures.get(rank)
            group.peers.add(
                rank=rank,
                task=roster.tasks[rank],
                address=self._mesh.members[roster][rank].card.address,
                transport=transports.get(rank, "no link"),
                gone=as_utf8(departure.message) if departure else None,
            )
        return group

    def _cluster(self, report: pb.TaskReport) -> dict[str, str]:
        tasks = self._server_def.cluster.tasks
        known = {task: address if split_address(address)[1] else "" for task, address in tasks.items()}
        known |= {peer.task: peer.address for group in report.groups for peer in group.peers}
        return known | {self._task: self._address}


def _published(site: Site) -> pb.PublishedReport:
    sizes = {name: thing.nbytes for name, thing in list(site.shared.items())}
    largest = heapq.nlargest(_LARGEST_SHOWN, sizes, key=sizes.__getitem__)
    named = [pb.NameReport(name=as_utf8(name), bytes=sizes[name]) for name in largest]
    return pb.PublishedReport(names=len(sizes), bytes=sum(sizes.values()), largest=named)


def _memory() -> pb.MemoryReport:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return pb.MemoryReport(peak_bytes=peak)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return pb.MemoryReport(resident_bytes=resident, peak_bytes=max(resident, peak * 1024))
