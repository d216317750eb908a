"""Several devices as one: a tensor on it has a value on each."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from queue import SimpleQueue
from typing import Any

import numpy as np

from eagermesh.client import scopes
from eagermesh.client.array_functions import asarray
from eagermesh.client.devices import Device, Handle, Operand, cannot_leave, next_id
from eagermesh.client.local_device import LocalDevice
from eagermesh.client.remote_device import RemoteDevice
from eagermesh.client.tensor import Tensor, Value
from eagermesh.collectives import arithmetic
from eagermesh.collectives.teams import leaf_depths
from eagermesh.core.dtypes import Array, packed
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import Op, Spec
from eagermesh.server.eager_protocol import encode_member


class ParallelDevice(Device):
    """Its components are all workers or all this process, and may repeat. An op on it runs on each."""

    _attracts_ops = True

    def __init__(self, components: Iterable[scopes.DeviceLike]) -> None:
        listed = isinstance(components, Iterable) and not isinstance(components, str)
        if not listed or not (devices := tuple(map(scopes.find_device, components))):
            raise InvalidArgumentError(f"a parallel device needs a list of one or more devices, not {components!r}")
        if {type(device) for device in devices} not in ({RemoteDevice}, {LocalDevice}):
            raise InvalidArgumentError(
                f"a parallel device's components must all be workers, or all this process; got {list(devices)}"
            )
        owner = reduce(scopes.joint_owner, (device._owner for device in devices))
        self._id = next_id()
        super().__init__(owner, owner.local._name._replace(kind="PARALLEL", number=self._id))
        self._components = devices
        self._ranks: dict[RemoteDevice, list[int]] = defaultdict(list)
        for rank, device in enumerate(devices):
            if isinstance(device, RemoteDevice):
                self._ranks[device].append(rank)
        self._formed = False

    @property
    def components(self) -> tuple[Device, ...]:
        return self._components

    def pack(self, values: Iterable[Value]) -> Tensor:
        """One tensor from a value for each component, all of one shape and dtype. Each moves there if it must."""
        values = list(values)
        if len(values) != len(self._components):
            raise InvalidArgumentError(f"pack needs {len(self._components)} values, one a component; got {len(values)}")
        parts = [asarray(value, device=device)._handle for value, device in zip(values, self._components, strict=True)]
        if len({part.spec for part in parts}) > 1:
            shown = ", ".join(str(part.spec) for part in parts)
            raise InvalidArgumentError(f"pack needs values of one shape and dtype; got {shown}")
        return Tensor(self._join(parts))

    def unpack(self, x: Tensor) -> list[Tensor]:
        """Its value on each component."""
        return list(map(Tensor, self._parts(x, "unpack")))

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        """Gives every component the reduction of all, as `Group.all_reduce` does. Values go from worker to worker."""
        parts = self._parts(x, "all_reduce")
        spec = Spec(x.shape, arithmetic.operand_for(np.empty(0, x.dtype), op)[0].dtype)
        if self._ranks:
            return Tensor(self._join(self._queue_all_reduce(parts, op, spec)))
        result = _reduce_here([Tensor(part)._borrow() for part in parts], op)
        return Tensor(self._put(result, borrowed=False))

    def __repr__(self) -> str:
        return f"ParallelDevice({list(self._components)})"

    def _queue_all_reduce(self, parts: Sequence[Handle], reduction: str, spec: Spec) -> list[Handle]:
        leases = {worker: worker.open() for worker in self._ranks}
        outputs: dict[int, Handle] = {}
        outboxes: list[SimpleQueue[Any]] = []
        instructions: list[tuple[Any, ...]] = []
        with self._owner.lock:
            if not self._formed:
                member_of = {rank: leases[worker].member for worker, ranks in self._ranks.items() for rank in ranks}
                key, members = secrets.token_hex(16), [encode_member(member_of[rank]) for rank in sorted(member_of)]
                for worker, ranks in self._ranks.items():
                    leases[worker].stream.drop_with(self, self._id)
                    outboxes.append(leases[worker].stream.outbox)
                    instructions.append(("form", self._id, key, members, ranks))
            for worker, ranks in self._ranks.items():
                stream = leases[worker].stream
                outputs |= {rank: worker.new_handle(stream, spec) for rank in ranks}
                ids = [parts[rank].id for rank in ranks], [outputs[rank].id for rank in ranks]
                outboxes.append(stream.outbox)
                instructions.append(("collective", self._id, "all_reduce", json.dumps({"op": reduction}), *ids))
            self._formed = True
            # One call into C, so that Ctrl-C cannot leave some workers waiting for the others.
            list(map(SimpleQueue.put, outboxes, instructions))
        return [outputs[rank] for rank in sorted(outputs)]

    def _execute(self, op: Op, attrs: str, operands: Sequence[Operand], specs: Sequence[Spec]) -> list[Handle]:
        outputs = [
            device._execute(
                op,
                attrs,
                [x.components[rank] if isinstance(x, Handle) and x.device is self else x for x in operands],
                specs,
            )
            for rank, device in enumerate(self._components)
        ]
        return [self._join(parts) for parts in zip(*outputs, strict=True)]

    def _put(self, array: Array, *, borrowed: bool) -> Handle:
        return self._join([device._put(array, borrowed=borrowed) for device in self._components])

    def _read(self, handle: Handle) -> Array:
        raise cannot_leave(handle)

    def _join(self, parts: Sequence[Handle]) -> Handle:
        handle = Handle(self, parts[0].spec)
        handle.components = tuple(parts)
        return handle

    def _parts(self, x: Tensor, call: str) -> tuple[Handle, ...]:
        self._owner.check()
        if not isinstance(x, Tensor) or x.device is not self:
            got = f"one on {x.device}" if isinstance(x, Tensor) else f"a value of type {type(x).__name__}"
            raise InvalidArgumentError(f"{call} needs a tensor on this parallel device, not {got}; pack() makes one")
        return x._handle.components


def _reduce_here(arrays: Sequence[Array], op: str) -> Array:
    """The same tree that a group evaluates, and so the same bits."""
    leaves, codes = zip(*(arithmetic.operand_for(packed(array).reshape(-1), op) for array in arrays), strict=True)
    tree = list(zip(leaves, leaf_depths(len(leaves)), strict=True))
    result = arithmetic.reduce(tree, arithmetic.REDUCTIONS[codes[0]], leaves[0].dtype, len(leaves), partial=False)
    return result.reshape(arrays[0].shape)
