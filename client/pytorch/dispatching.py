"""Calls that must pass through PyTorch's dispatcher: under a dispatch mode, or on a subclass such as a fake tensor.

The dispatcher's kernels end in a C++ `Backend`, which Python cannot supply. So ours are registered just above them, and
pass on the calls of other groups. That slows those calls a little, so a kernel is registered only once it is needed.
"""

import functools
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from eagermesh.client.pytorch.compiling import never_compiled
from eagermesh.client.pytorch.operators import OPERATORS, Operator, Options, tensors_in
from eagermesh.client.pytorch.reducing import code_of
from eagermesh.client.pytorch.work import Work
from eagermesh.core.foreign import is_pending

_c10d, _Key = torch._C._distributed_c10d, torch._C.DispatchKey
_MILLISECOND = timedelta(milliseconds=1)
_OPTIONS = {"reduce_op": "reduceOp", "root_rank": "rootRank", "root_tensor": "rootTensor", "async_op": "asyncOp"}
_NOT_OPERANDS = {*_OPTIONS, "process_group", "timeout", "sparse_indices", "device_ids", "tensor"}

_library = torch.library.Library("c10d", "IMPL")
_functional_library = torch.library.Library("_c10d_functional", "IMPL")
_registering = threading.Lock()
_boxed_ops: dict[int, Any] = {}  # by code
_caller = threading.local()  # `works`, while a method of ours is in the dispatcher

count_modes = torch._C._len_torch_dispatch_stack


class Runner:
    """A group whose calls end in our kernels."""

    def run(self, operator: Operator, operands: Sequence[Any], opts: Options, will_wait: bool = False) -> Work:
        raise NotImplementedError


def is_needed(operands: Sequence[Any]) -> bool:
    tensors, plain = list(tensors_in(operands)), torch.Tensor.__torch_dispatch__
    if any(type(tensor).__torch_dispatch__ is not plain or tensor.is_meta for tensor in tensors):
        return True
    if not count_modes() or torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python):
        return False
    # The dispatcher would hand on a copy of a view with a pending sign, and the result would be lost.
    return not any(map(is_pending, tensors))


def dispatch(group: Any, operator: Operator, operands: Sequence[Any], opts: Options) -> Any:
    op, remaining = serve(operator.name), iter(operands)

    def argument(name: str) -> Any:
        match name:
            case "process_group":
                return group.boxed()
            case "reduce_op":
                return _boxed_op(opts.reduceOp)
            case "timeout":
                return opts.timeout // _MILLISECOND
            case "sparse_indices":
                return None
            case "device_ids":
                return []
            case "tensor":  # a barrier's, which only chooses the device
                return torch.empty(1, dtype=torch.uint8, device="cpu")
        return getattr(opts, _OPTIONS[name]) if name in _OPTIONS else next(remaining)

    outer, works = getattr(_caller, "works", None), list[Work]()
    try:
        _caller.works = works
        result = op(*(argument(each.name) for each in op._schema.arguments))
    finally:
        _caller.works = outer
    # A box holds only the C++ part of a work. There is none of ours if the tensors were fake.
    return works[0] if len(works) == 1 else dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


@functools.cache
def serve_compiled_graphs() -> None:
    """Two functional collectives ask for the C++ backend, where the others look for a method in Python."""
    serve("_allgather_base_")
    _functional_library.impl("batch_p2p_ops", _batch_messages, "BackendSelect", with_keyset=True)


@never_compiled
def _batch_messages(
    keys: Any, calls: list[str], peers: list[int], tags: list[int], tensors: list[torch.Tensor], group: Any
) -> Any:
    ops = torch.ops._c10d_functional
    resolved = _c10d._resolve_process_group(group) if isinstance(group, str) else group
    if not isinstance(resolved, Runner) or keys.has(_Key.Meta):
        return ops.batch_p2p_ops.default.redispatch(keys.remove(_Key.BackendSelect), calls, peers, tags, tensors, group)
    starts = {"isend": ops.isend, "irecv": ops.irecv}
    return [starts[call](*rest, group) for call, *rest in zip(calls, tensors, peers, tags, strict=True)]


def serve(name: str) -> Any:
    """Has that operator of `torch.ops.c10d` take our groups, and returns it."""
    with _registering:
        return _register(name)


@functools.cache
def _register(name: str) -> Any:
    op = getattr(torch.ops.c10d, name).default
    defaults = {each.name: each.default_value for each in op._schema.arguments}

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        values = defaults | dict(zip(defaults, args, strict=False))
        group = dist.ProcessGroup.unbox(values["process_group"])
        if not isinstance(group, Runner) or keys.has(_Key.Meta):
            return op.redispatch(keys.remove(_Key.BackendSelect), *args)
        operands = [value for key, value in values.items() if key not in _NOT_OPERANDS]
        boxed = _boxed(group.run(OPERATORS[name], operands, _options(values)))
        return (operands[0], boxed) if len(op._schema.returns) == 2 else boxed

    _library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return op


def _options(values: dict[str, Any]) -> Options:
    given = {option: values[name] for name, option in _OPTIONS.items() if name in values}
    if "reduceOp" in given:
        given["reduceOp"] = dist.ReduceOp.RedOpType(given["reduceOp"].op())
    return Options(**given, timeout=values.get("timeout", -1) * _MILLISECOND)


class _OpCatcher(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        self.caught = args[2]
        return args[0], _c10d.FakeWork().boxed()


def _boxed_op(op: Any) -> Any:
    """Only C++ can box a `ReduceOp`, so it is caught on its way into the dispatcher."""
    if (code := code_of(op)) not in _boxed_ops:
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(0, device="cpu")
        with _OpCatcher() as catcher:
            dist.ProcessGroup(0, 1).allreduce([tensor], op)
        _boxed_ops[code] = catcher.caught
    return _boxed_ops[code]


def _boxed(work: Work) -> Any:
    if (works := getattr(_caller, "works", None)) is None:
        return _c10d._create_work_from_future(work.future_for_cpp()).boxed()
    works.append(work)
    return _c10d.PythonCallbackWork(lambda timeout: work.wait()).boxed()
