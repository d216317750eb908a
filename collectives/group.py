"""The public face of a group."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from types import TracebackType
from typing import Any, Self, SupportsIndex

import numpy as np
import numpy.typing as npt

from eagermesh.collectives.background import Background
from eagermesh.collectives.generations.succession import Elections, Former, Succession
from eagermesh.collectives.interface import Collectives
from eagermesh.collectives.messages.message import checked_tag
from eagermesh.collectives.messages.messenger import ANY
from eagermesh.collectives.messages.probing import MessageInfo, peek_at_once, read_info
from eagermesh.collectives.sequencing.channel import Request
from eagermesh.collectives.sequencing.participant import Participant
from eagermesh.collectives.state.member import Member
from eagermesh.collectives.state.rank import RankState
from eagermesh.collectives.state.task_states import TaskState
from eagermesh.collectives.state.tensor_support import active_trace, refuse_in_trace
from eagermesh.collectives.store.interface import Store
from eagermesh.collectives.store.job import Job
from eagermesh.core.concurrency.deadline import checked_seconds
from eagermesh.core.dtypes import DTYPES, Array, as_dtype
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.telemetry.events import hook

_tracing = active_trace.get


class Group(Collectives):
    """Ranks that call collectives together and send each other messages. `eagermesh.init()` gives one.

    Every call takes `timeout` in seconds, and every collective an optional `name` that all ranks must agree on.
    """

    def __init__(
        self, state: RankState, job: Job, members: Sequence[Member], form: Former, elections: Elections | None
    ) -> None:
        participant = Participant(state)
        super().__init__(participant, participant.channel.call)
        participant.channel.group = weakref.ref(self)
        self.succession = Succession(participant, members, form, elections)
        self.keeper = None
        self._job, self._lanes = job, state.message_lanes.by_rank
        state.joined = range(self.size)

    @property
    def rank(self) -> int:
        return self.state.roster.rank

    @property
    def size(self) -> int:
        return len(self.state.roster.tasks)

    @property
    def local_rank(self) -> int:
        """This rank's place among those on its machine."""
        return self.state.layout.local_ranks.index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self.state.layout.local_ranks)

    @property
    def tasks(self) -> list[str]:
        """Each rank's task name."""
        return list(self.state.roster.tasks)

    @property
    def generation(self) -> int:
        """0 at first, and higher after each `shrink` or `rejoin`."""
        return self.state.generation

    @property
    def joined(self) -> list[int]:
        """The ranks that are new in this generation, and so hold no current state."""
        return list(self.state.joined)

    @property
    def transports(self) -> dict[int, str]:
        """How data reaches each peer. A large group lists those to which it has opened a link so far."""
        return self.state.transports

    @property
    def timeout(self) -> float:
        """The seconds that a call may take if it states no timeout."""
        return self.state.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.state.timeout = checked_seconds(seconds, "timeout")

    @property  # not cached, since a cycle would keep a dropped subgroup open
    def background(self) -> Background:
        """The same calls, each returning a future at once."""
        return Background(self, self.participant)

    @cached_property
    def store(self) -> Store:
        """The job's keys and values, which are the same from every group and generation."""
        return Store(self._job, self.state)

    def task_states(self) -> dict[str, TaskState]:
        """By task name, whether each task of the job is connected, left, failed or is lost, as this rank has heard."""
        return self._job.task_states()

    def waiting_tasks(self, *, timeout: float = 1.0) -> list[str]:
        """The names of the tasks that this group lacks, and that now wait for it to `rejoin`.

        It asks at the job's meeting place, and gives none if no answer comes in time. Ranks may get different answers.
        """
        if _tracing():
            refuse_in_trace("waiting_tasks")
        self.state.require_own_process()
        return self.succession.waiting_tasks(self.participant, checked_seconds(timeout, "timeout"))

    def send(self, x: Any, dst: int | None, tag: int | str = 0, *, timeout: float | None = None) -> None:
        """Does not wait for the receiver, up to a buffer's limit. `x` may be changed once it returns."""
        if _tracing():
            self._trace_message("send", x, None, dst=dst, tag=tag, timeout=timeout)
        elif hook.timeline or not (
            type(dst) is int and dst in self._lanes and self._lanes[dst].send_at_once(x, tag, timeout)
        ):
            if dst is not None:
                self.state.tensors.refuse_watched(x, "a group's send")
            self.messenger.send(x, dst, tag, timeout)

    def recv(self, src: int | None, tag: int | str | None = 0, *, out: Any = None, timeout: float | None = None) -> Any:
        """The oldest message from `src` with this tag, or with any if that is None. With no `src`, it gives None."""
        if _tracing():
            return self._trace_message("recv", None, out, src=src, tag=tag, timeout=timeout)
        if type(src) is int and src in self._lanes and not hook.timeline:
            received = self._lanes[src][tag, out, timeout]  # receive_at_once, spelled so that Ctrl-C cannot drop it
            if received is not None:
                return received
        return self.messenger.receive(src, tag, out, timeout)

    def recv_any(self, tag: int | str | None = 0, *, out: Any = None, timeout: float | None = None) -> tuple[int, Any]:
        """A message with this tag from whichever rank has sent one, as (src, x)."""
        if _tracing():
            refuse_in_trace("recv_any")
        received: tuple[int, Any] = self.messenger.receive(ANY, tag, out, timeout)
        return received

    def probe(
        self, src: int | None, tag: int | str | None = 0, *, wait: bool = True, timeout: float | None = None
    ) -> MessageInfo | None:
        """The src, tag, shape and dtype of the message that `recv` would take. With `wait=False`, it may give None."""
        if _tracing():
            refuse_in_trace("probe")
        if type(src) is int and src in self._lanes and not hook.timeline:
            header = peek_at_once(self._lanes[src], tag, timeout, wait)
            if header and (info := read_info(src, header)):
                return info
            if header is False and not self.state.roster.departures:
                return None
        return self.messenger.probe(src, tag, wait, timeout)

    def probe_any(
        self, tag: int | str | None = 0, *, wait: bool = True, timeout: float | None = None
    ) -> MessageInfo | None:
        """Like `probe`, for a message from any rank. Receive it with `recv(info.src, info.tag)`."""
        if _tracing():
            refuse_in_trace("probe_any")
        return self.messenger.probe(ANY, tag, wait, timeout)

    def sendrecv(
        self,
        x: Any,
        dst: int | None,
        src: int | None,
        *,
        tag: int | str | tuple[int | str, int | str | None] = 0,
        out: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Sends to `dst` while receiving from `src`. A peer that is None is skipped. `tag` may be a pair of both."""
        if _tracing():
            return self._trace_message("sendrecv", x, out, dst=dst, src=src, tag=tag, timeout=timeout)
        if type(dst) is int and type(src) is int and dst in self._lanes and src in self._lanes and not hook.timeline:
            out_is_usable = out is None or (type(out) is np.ndarray and out.flags.writeable and out.dtype in DTYPES)
            sent: Any = tag
            received: Any = tag
            if type(tag) is tuple and len(tag) == 2:
                sent, received = tag[0], None if tag[1] is None else checked_tag(tag[1])
            if out_is_usable and self._lanes[dst].send_at_once(x, sent, timeout):
                return self.recv(src, received, out=out, timeout=timeout)
        if dst is not None:
            self.state.tensors.refuse_watched(x, "a group's sendrecv")
        return self.messenger.exchange(x, dst, src, tag, out, timeout)

    def empty(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: npt.DTypeLike = np.float64) -> Array:
        """An array that this group's ranks on this host can use in place, which makes collectives on it fastest."""
        self.state.require_own_process()
        if error := self.state.roster.absence("empty", ()):
            raise error
        lengths, kind = _checked_shape(shape), as_dtype(dtype)
        return self.state.arena.empty(lengths, kind) if self.state.arena and all(lengths) else np.empty(lengths, kind)

    def shrink(self, *, force: bool = False, timeout: float | None = None) -> "Group":
        """The group of the survivors, renumbered in order, which replaces this one. Every survivor calls it.

        It needs a strict majority of the members that are not proven dead. With `force` it does not, and a partition
        may then leave two groups carrying on.
        """
        if _tracing():
            refuse_in_trace("shrink")
        if not isinstance(force, bool):
            raise InvalidArgumentError(f"force must be True or False, not {force!r:.80}")
        group: Group = self.succession.shrink(self.participant, force, timeout)
        return group

    def rejoin(self, *, timeout: float | None = None) -> "Group":
        """The group of all the job's tasks, at their original ranks, which replaces this one.

        Every running task calls it, and every restarted one calls `eagermesh.init()`.
        """
        if _tracing():
            refuse_in_trace("rejoin")
        group: Group = self.succession.rejoin(self.participant, timeout)
        return group

    def abort(self, reason: str = "") -> None:
        """Makes every call on this group, waiting or yet to come, raise AbortedError on every rank."""
        self.participant.abort(str(reason))

    def close(self) -> None:
        """Delivers what was sent, and leaves the group. Exiting does the same. Does nothing once it is replaced."""
        self.participant.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.succession.participant.close(error)  # the newest generation's

    def __repr__(self) -> str:
        return f"<eagermesh.Group: rank {self.rank} of {self.size}>"

    def _trace(self, *arguments: Any) -> Any:
        return self.state.tensors.trace(self, Request(*arguments))

    def _trace_message(self, call: str, x: Any, out: Any, **options: Any) -> Any:
        return self.state.tensors.trace_message(self, call, x, out, options)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if all(length >= 0 for length in lengths):
            return lengths
    except TypeError:
        pass
    raise InvalidArgumentError(f"a shape is made of whole numbers from zero up, not {shape!r}")
