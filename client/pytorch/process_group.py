"""A group as PyTorch's `ProcessGroup`. The methods' names and arguments are PyTorch's."""

import concurrent.futures
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from eagermesh.client.pytorch import dispatching, messages, profiling, reducing, uneven_inputs
from eagermesh.client.pytorch.compiling import never_compiled
from eagermesh.client.pytorch.device_backend import DeviceBackend
from eagermesh.client.pytorch.errors import for_torch, users_line
from eagermesh.client.pytorch.memory import borrowed
from eagermesh.client.pytorch.operators import OPERATORS, UNSET, Operator, Options, only
from eagermesh.client.pytorch.overloads import bind, bind_ordinary
from eagermesh.client.pytorch.pending_views import has_pending, through_copies
from eagermesh.client.pytorch.work import Work, all_of
from eagermesh.collectives.calls.reduce import all_reduce
from eagermesh.collectives.group import Group
from eagermesh.collectives.sequencing import callbacks
from eagermesh.core.concurrency.futures import CallFuture
from eagermesh.core.errors import Error, InvalidArgumentError

NAME = "eagermesh"

_c10d = torch._C._distributed_c10d
_graphs_may_wait = _c10d._allow_inflight_collective_as_graph_input
_ALLREDUCE = OPERATORS["allreduce_"]
_DIST_ALL_REDUCE = inspect.unwrap(dist.all_reduce).__code__


class Factory(Protocol):
    """Forms further groups."""

    def part_of(self, parent: Group, ranks: list[int], store: Any, seconds: float) -> "ProcessGroup": ...

    def through(self, store: Any, rank: int, size: int, seconds: float) -> "ProcessGroup": ...


@never_compiled
class ProcessGroup(dist.ProcessGroup, dispatching.Runner):  # type: ignore[misc]
    """Besides those here, it has a method for each name in the table of operators."""

    def __init__(self, group: Group, close: Callable[[], None], store: Any, factory: Factory) -> None:
        super().__init__(group.rank, group.size)
        self.group, self._close, self._store, self._factory = group, close, store, factory
        self._name = self._description = ""
        self._calls, self._splits = 0, itertools.count()
        self._owed: set[concurrent.futures.Future[Any]] = set()  # the unfinished calls that peers count on
        self._failed_at: dict[str, str | None] = {}  # the user's lines, by the messages of their calls' errors
        self._coalesced: list[Work] | None = None
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM)

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        """A blocking `dist.all_reduce` goes straight to the engine, since the rest would cost far more than that does.

        That function passes one tensor and no timeout, and needs no `Work` for a call that has finished.
        """
        caller = sys._getframe().f_back
        if caller and caller.f_code is _DIST_ALL_REDUCE:
            [tensor], opts = args
            if (
                not (opts.asyncOp or dispatching.count_modes() or profiling.is_on())
                and not callbacks.running  # a callback's call may outlive an interrupt, and so the borrowed memory
                and (array := borrowed(tensor)) is not None
                and (name := reducing.NAMES[array.dtype.kind].get(reducing.code_of(opts.reduceOp)))
            ):
                self._calls += 1
                try:
                    self.group.issue(all_reduce, name, array, array, None, None)
                except Error as error:
                    raise for_torch(error, users_line()) from None
                return None
        work = self._call(_ALLREDUCE, args, kwargs, will_wait=False)
        if caller:
            uneven_inputs.keep_if_counting(work, caller)
        return work

    def run(self, operator: Operator, operands: Sequence[Any], opts: Options, will_wait: bool = False) -> Work:
        self._calls += 1
        try:
            if operator.request:
                work = self._start_collective(opts, *operator.request(self.group, opts, *operands))
            else:
                work = self._start_message(operator, will_wait, *operands)
        except Error as error:
            raise for_torch(error, users_line()) from None
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it lacks. Here alone, a timeout of zero is a limit."""
        limit = UNSET if timeout is None else max(timeout, timedelta(milliseconds=1))
        self.barrier(Options(asyncOp=False, timeout=limit))

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        ranks, number = sorted(ranks), next(self._splits)
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks[-1] >= self.size():
            problem = InvalidArgumentError(f"a split takes distinct ranks from 0 to {self.size() - 1}, not {ranks}")
            raise for_torch(problem, users_line())
        if self.rank() not in ranks:
            return None
        name, seconds = group_name or f"{self._name}:split:{ranks}", (timeout or self._timeout).total_seconds()
        part = self._factory.part_of(self.group, ranks, dist.PrefixStore(f"{name}/", self._store), seconds)
        part._name, part._description = name, group_desc or f"{self._description}:split:{number}"
        return part

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """Ranks are numbered in the order in which they reach the store."""
        merged = self._factory.through(store, store.add("mergeGroupRank", 1) - 1, size, timeout.total_seconds())
        merged._name = group_name or f"{self._name}:merge"
        merged._description = group_desc or f"{self._description}:merge"
        return merged

    def shutdown(self) -> None:
        try:
            concurrent.futures.wait(self._owed.copy())  # each has a deadline
        finally:
            try:
                self._close()
            except Error as error:  # of an asynchronous call that nothing waited for
                raise for_torch(error, self._failed_at.get(str(error))) from None

    def abort(self) -> None:
        self.group.abort()
        self._close()

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device | str) -> Any:
        device = torch.device(device)
        return DeviceBackend(self) if device.type == "cpu" else super()._get_backend(device)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _has_hooks(self) -> bool:
        return False

    def _start_coalescing(self, device_type: Any = None) -> None:
        self._coalesced = []

    def _end_coalescing(self, device_type: Any = None) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return all_of(works, users_line())

    @property
    def _timeout(self) -> timedelta:
        return timedelta(seconds=self.group.timeout)

    def _call(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], will_wait: bool) -> Any:
        ordinary = bind_ordinary(operator, args, kwargs)
        if ordinary and not (dispatching.count_modes() or profiling.is_on() or _graphs_may_wait()):
            return self.run(operator, *ordinary, will_wait)
        operands, opts = ordinary or bind(operator, args, kwargs)
        if dispatching.is_needed(operands):
            start = partial(dispatching.dispatch, self, operator, operands, opts)
        else:
            start = partial(self.run, operator, operands, opts, will_wait)
        work = profiling.record(NAME, operator, operands, start) if profiling.is_on() else start()
        if _graphs_may_wait() and isinstance(work, Work) and work.call:
            _let_graphs_wait(work)
        return work

    def _start_collective(
        self, opts: Options, results: list[torch.Tensor], kind: Any, variant: Any, x: Any, out: Any
    ) -> Work:
        seconds = opts.timeout.total_seconds()
        timeout = seconds if seconds > 0 else None
        if x is not None and type(x) is not np.ndarray and has_pending([x, out]):
            kind = through_copies(kind, results)
        if opts.asyncOp:
            return self._follow(results, self.group.background.issue(kind, variant, x, out, None, timeout), owed=True)
        self.group.issue(kind, variant, x, out, None, timeout)
        return Work(results)

    def _start_message(self, operator: Operator, will_wait: bool, tensors: list[torch.Tensor], *address: Any) -> Work:
        *peers, tag = map(int, address)
        if operator.name == "send":
            sent = messages.send(self.group, only(tensors), peers[0], tag, will_wait)
            return self._follow(tensors, sent, owed=True) if sent else Work(tensors)
        received = messages.receive(self.group, only(tensors), peers[0] if peers else None, tag, will_wait)
        return Work(tensors, received) if will_wait else self._follow(tensors, received, owed=False)

    def _follow(self, tensors: list[torch.Tensor], call: CallFuture, owed: bool) -> Work:
        line, unfinished, failed_at = users_line(), self._owed, self._failed_at

        def finish(_: object) -> None:
            if error := call.failure():
                failed_at.setdefault(str(error), line)
            unfinished.discard(call)

        if owed:
            unfinished.add(call)
        call.add_done_callback(finish)
        return Work(tensors, call, line)


def _let_graphs_wait(work: Work) -> None:
    """Has `wait_tensor`, in a compiled graph, wait for a call that was started outside it."""
    stand_in = _c10d._create_work_from_future(work.future_for_cpp())
    for tensor in work.tensors:
        _c10d._register_work(tensor, stand_in)
    work.on_wait = [*work.on_wait, stand_in.synchronize]  # which takes it off the register


def _method(operator: Operator) -> Callable[..., Any]:
    @never_compiled
    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return self._call(operator, args, kwargs, not operator.request and messages.caller_will_wait())

    return method


for _operator in OPERATORS.values():
    for _name in _operator.methods if _operator is not _ALLREDUCE else ():
        setattr(ProcessGroup, _name, _method(_operator))
