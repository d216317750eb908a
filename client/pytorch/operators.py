"""PyTorch's calls in one table: the forms in which each takes its arguments, and the collective that it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from eagermesh.client.pytorch import moving, reducing
from eagermesh.collectives.calls.reduce import barrier
from eagermesh.collectives.group import Group
from eagermesh.core.errors import InvalidArgumentError

Tensors = list[torch.Tensor]
# The tensors that a call writes, and its kind, variant, input and output.
Request = tuple[Tensors, Any, Any, Any, Any]

UNSET = timedelta(milliseconds=-1)


class Options(NamedTuple):
    """Stands in for any of PyTorch's classes of options, and has their names and defaults."""

    reduceOp: Any = ReduceOp.SUM
    rootRank: int = 0
    rootTensor: int = 0
    asyncOp: bool = True
    timeout: timedelta = UNSET


@dataclass(frozen=True, eq=False)
class Operator:
    """A form lists a method's parameters, with `[]` for each level of lists around a tensor.

    The first form gives the *operands*, which are all of its parameters but `opts`.
    """

    name: str  # in `torch.ops.c10d`
    title: str  # in a profile
    methods: tuple[str, ...]  # of `ProcessGroup`
    forms: tuple[str, ...]
    request: Callable[..., Request] | None = None  # of a group, options and operands. A message has none.


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def only(tensors: Tensors) -> torch.Tensor:
    if len(tensors) != 1:
        raise InvalidArgumentError(f"this call takes one tensor on each rank, not a list of {len(tensors)}")
    return tensors[0]


def _joined(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _allreduce(group: Group, opts: Options, tensors: Tensors) -> Request:
    return tensors, *reducing.all_reduce_call(reducing.code_of(opts.reduceOp), tensors)


def _allreduce_coalesced(group: Group, opts: Options, tensors: Tensors) -> Request:
    return tensors, reducing.all_reduce, (reducing.code_of(opts.reduceOp), True), tensors, None


def _reduce(group: Group, opts: Options, tensors: Tensors) -> Request:
    return tensors, reducing.reduce, (reducing.code_of(opts.reduceOp), opts.rootRank), only(tensors), None


def _reduce_scatter(group: Group, opts: Options, outputs: Tensors, inputs: list[Any]) -> Request:
    return outputs, *reducing.reduce_scatter_call(group.size, reducing.code_of(opts.reduceOp), inputs, outputs)


def _broadcast(group: Group, opts: Options, tensors: Tensors) -> Request:
    return tensors, *moving.broadcast_call(opts.rootRank, opts.rootTensor, tensors)


def _allgather(group: Group, opts: Options, outputs: list[Tensors], inputs: Tensors) -> Request:
    """With several inputs, each list of outputs gets all of rank 0's, then all of rank 1's, and so on."""
    parts = [each[first :: len(inputs)] for each in outputs for first in range(len(inputs))]
    return _joined(outputs), moving.all_gather, None, inputs * len(outputs), parts


def _allgather_coalesced(group: Group, opts: Options, outputs_by_rank: list[Tensors], inputs: Tensors) -> Request:
    if any(len(outputs) != len(inputs) for outputs in outputs_by_rank):
        raise InvalidArgumentError(f"each rank's list of outputs must have {len(inputs)} tensors")
    return _joined(outputs_by_rank), moving.all_gather, None, inputs, [*map(list, zip(*outputs_by_rank, strict=True))]


def _allgather_into_tensors(group: Group, opts: Options, outputs: Tensors, inputs: Tensors) -> Request:
    return outputs, *moving.all_gather_call(group.size, inputs, outputs)


def _gather(group: Group, opts: Options, outputs: list[Tensors], inputs: Tensors) -> Request:
    return _joined(outputs), moving.gather, opts.rootRank, only(inputs), _joined(outputs)


def _scatter(group: Group, opts: Options, outputs: Tensors, inputs: list[Tensors]) -> Request:
    return outputs, moving.scatter, opts.rootRank, _joined(inputs), only(outputs)


def _alltoall(group: Group, opts: Options, outputs: Tensors, inputs: Tensors) -> Request:
    return outputs, moving.all_to_all, None, inputs, outputs


def _alltoall_base(
    group: Group,
    opts: Options,
    output: torch.Tensor,
    given: torch.Tensor,
    output_splits: list[int],
    input_splits: list[int],
) -> Request:
    return [output], moving.all_to_all, ([*map(int, input_splits)], [*map(int, output_splits)]), given, output


def _of_one(request: Callable[[Group, Options, Tensors, Tensors], Request]) -> Callable[..., Request]:
    return lambda group, opts, output, given: request(group, opts, [output], [given])


_SPLIT = "output input output_split_sizes input_split_sizes"

OPERATORS = {
    operator.name: operator
    for operator in (
        Operator(
            "allreduce_",
            "all_reduce",
            ("allreduce",),
            ("tensors[] opts", "tensors[] op timeout", "tensor op timeout"),
            _allreduce,
        ),
        Operator(
            "allreduce_coalesced_", "all_reduce", ("allreduce_coalesced",), ("tensors[] opts",), _allreduce_coalesced
        ),
        Operator("reduce_", "reduce", ("reduce",), ("tensors[] opts", "tensor root op timeout"), _reduce),
        Operator(
            "reduce_scatter_",
            "reduce_scatter",
            ("reduce_scatter",),
            ("output_tensors[] input_tensors[][] opts", "output input[] op timeout"),
            _reduce_scatter,
        ),
        Operator(
            "_reduce_scatter_base_",
            "reduce_scatter",
            ("reduce_scatter_single", "_reduce_scatter_base"),
            ("outputTensor inputTensor opts",),
            _of_one(_reduce_scatter),
        ),
        Operator(
            "reduce_scatter_tensor_coalesced_",
            "reduce_scatter",
            ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
            ("outputs[] inputs[] opts",),
            _reduce_scatter,
        ),
        Operator("broadcast_", "broadcast", ("broadcast",), ("tensors[] opts", "tensor root timeout"), _broadcast),
        Operator(
            "allgather_",
            "all_gather",
            ("allgather",),
            ("output_tensors[][] input_tensors[] opts", "output_tensors[] input_tensor timeout"),
            _allgather,
        ),
        Operator(
            "allgather_coalesced_",
            "all_gather",
            ("allgather_coalesced",),
            ("output_lists[][] input_list[] opts",),
            _allgather_coalesced,
        ),
        Operator(
            "_allgather_base_",
            "all_gather",
            ("all_gather_single", "_allgather_base"),
            ("output input opts",),
            _of_one(_allgather_into_tensors),
        ),
        Operator(
            "allgather_into_tensor_coalesced_",
            "all_gather",
            ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
            ("outputs[] inputs[] opts",),
            _allgather_into_tensors,
        ),
        Operator(
            "gather_",
            "gather",
            ("gather",),
            ("output_tensors[][] input_tensors[] opts", "output_tensors[] input_tensor root timeout"),
            _gather,
        ),
        Operator(
            "scatter_",
            "scatter",
            ("scatter",),
            ("output_tensors[] input_tensors[][] opts", "output_tensor input_tensors[] root timeout"),
            _scatter,
        ),
        Operator("alltoall_", "all_to_all", ("alltoall",), ("output_tensors[] input_tensors[] opts",), _alltoall),
        Operator(
            "alltoall_base_",
            "all_to_all",
            ("all_to_all_single", "alltoall_base"),
            (f"{_SPLIT} opts", f"{_SPLIT} timeout"),
            _alltoall_base,
        ),
        Operator("barrier", "barrier", ("barrier",), ("opts", "timeout"), lambda *_: ([], barrier, None, None, None)),
        Operator("send", "send", ("send",), ("tensors[] dstRank tag",)),
        Operator("recv_", "recv", ("recv",), ("tensors[] srcRank tag",)),
        Operator("recv_any_source_", "recvAnySource", ("recv_anysource",), ("tensors[] tag",)),
    )
}
