"""Runs one context's instructions in order."""

import socket
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eagermesh.core.dtypes import Array
from eagermesh.core.errors import Error, InvalidArgumentError, MismatchError
from eagermesh.core.ops import kernel_error, run
from eagermesh.core.ops_table import OPS
from eagermesh.server.eager_groups import Groups
from eagermesh.server.eager_protocol import Failure, decode_member, decode_scalar, send_frame, send_value
from eagermesh.server.eager_store import Store
from eagermesh.server.eager_transfers import Puller

# The client has compared the components' shapes and dtypes, so these mean that another rank's input was spoiled.
_REFUSALS = (InvalidArgumentError.__name__, MismatchError.__name__)


class Executor:
    """A failure is stored in place of the outputs that it spoils, and is noted for `sync` only where it arose."""

    def __init__(self, task: str, sock: socket.socket, store: Store, puller: Puller, groups: Groups) -> None:
        self._task = task
        self._sock = sock
        self._store = store
        self._puller = puller
        self._groups = groups
        self._unreported: tuple[int, Failure] | None = None
        self._bytes_from_client = 0
        self._bytes_to_client = 0

    def execute(self, instruction: Any, arrays: Iterator[Array | Failure]) -> None:
        """Raises only if the instruction is malformed or the client has gone."""
        match instruction:
            case ["op", name, attrs, operands, outputs]:
                self._run_op(name, attrs, operands, outputs)
            case ["drop", held_id]:
                if not self._store.drop(held_id):
                    self._groups.drop(held_id)
            case ["put", tensor_id] if (value := next(arrays, None)) is not None:
                self._put(tensor_id, value)
            case ["fetch", request, tensor_id]:
                self._bytes_to_client += send_value(self._sock, request, self._store.get(tensor_id))
            case ["mirror", request, tensor_id, peer]:
                self._mirror(tensor_id, peer)
                self._answer(request, None)
            case ["form", group_id, str() as key, members, ranks]:
                self._groups.form(group_id, key, [decode_member(member) for member in members], ranks)
            case ["all_reduce", group_id, reduction, inputs, outputs]:
                self._all_reduce(group_id, reduction, inputs, outputs)
            case ["sync", request]:
                self._answer(request, self._unreported)
                self._unreported = None
            case ["stats", request]:
                self._answer(request, self._stats())
            case _:
                raise InvalidArgumentError("there is no such instruction, or it lacks an argument")

    def _run_op(self, name: str, attrs: str, operands: Sequence[Any], outputs: Sequence[int]) -> None:
        values: list[Any] = []
        for operand in operands:
            value = self._store.get(operand) if type(operand) is int else decode_scalar(operand)
            if type(value) is Failure:
                for output in outputs:
                    self._store.put(output, value)
                return
            values.append(value)
        try:
            if name not in OPS:
                raise LookupError("this worker has no such op")
            for output, result in zip(outputs, run(OPS[name], np, values, attrs), strict=True):
                self._store.put(output, result)
        except Exception as error:
            for output in outputs:
                self._spoil(output, Failure.of(kernel_error(name, self._task, error)))

    def _put(self, tensor_id: int, value: Array | Failure) -> None:
        if isinstance(value, Failure):
            self._spoil(tensor_id, Failure(value.kind, f"an upload to {self._task} failed: {value.message}"))
        else:
            self._bytes_from_client += value.nbytes
            self._store.put(tensor_id, value)

    def _mirror(self, tensor_id: int, peer: object) -> None:
        member = decode_member(peer)
        try:
            self._store.put(tensor_id, self._puller.pull(member, tensor_id))
        except Error as error:
            self._spoil(tensor_id, Failure.of(error))

    def _all_reduce(self, group_id: int, reduction: str, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        values = [self._store.get(tensor_id) for tensor_id in inputs]
        results = self._groups.all_reduce(group_id, reduction, values)
        for output, value, result in zip(outputs, values, results, strict=True):
            if isinstance(result, Failure) and result is not value and result.kind not in _REFUSALS:
                self._spoil(output, result)
            else:
                self._store.put(output, result)

    def _spoil(self, tensor_id: int, failure: Failure) -> None:
        self._unreported = self._unreported or (tensor_id, failure)
        self._store.put(tensor_id, failure)

    def _stats(self) -> dict[str, Any]:
        return {
            **self._store.usage(),
            "bytes_from_client": self._bytes_from_client,
            "bytes_to_client": self._bytes_to_client,
            "bytes_from_workers": self._puller.bytes_pulled,
            "transports": self._groups.transports,
        }

    def _answer(self, request: int, value: object) -> None:
        send_frame(self._sock, [request, None, value])
