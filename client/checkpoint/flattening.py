"""Takes a tree apart into nodes for the manifest, and named arrays for the shards."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from eagermesh.client.checkpoint.snapshots import Snapshot
from eagermesh.client.checkpoint.values import COLLECTIONS, PLAIN_TYPES, plain_node
from eagermesh.client.devices.device import Handle
from eagermesh.client.devices.remote.device import RemoteDevice
from eagermesh.client.distributed.parallel_device import ParallelDevice
from eagermesh.client.sharding.device import ShardedDevice
from eagermesh.client.state.variable import Variable
from eagermesh.client.tensors.dispatch import dispatch
from eagermesh.client.tensors.tensor import Tensor
from eagermesh.core.catalog.checkpoint import DIGEST
from eagermesh.core.dtypes import Array, dtype_code, is_masked
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.foreign import from_torch, is_pending, is_torch, metadata_of
from eagermesh.core.trees import MAX_SHARED_DEPTH

Path = tuple[str, ...]

METADATA_LABEL = "[metadata]"  # of a state dict's. It is not JSON, so no key has it

_MUTABLE = (Tensor, np.ndarray, Mapping, list, set, bytearray)  # of any other value, a copy is as good
_SPECIAL = re.compile("[%/\ud800-\udfff]")
# How other keys and per-rank names begin, and the name that safetensors keeps for itself.
_RESERVED = re.compile(r"\[|rank:|__metadata__\Z")


class Flattener:
    """Names and facts do not depend on the order of a dict's keys, so ranks with equal trees have equal ones.

    With `fetch`, remote tensors are brought here, and no device is recorded.
    """

    def __init__(self, snapshot: Snapshot, *, fetch: bool) -> None:
        self.arrays: dict[str, Array] = {}
        self.remote: dict[str, Handle] = {}
        self.joined: list[tuple[str, int | None, list[str]]] = []  # as the manifest's `Joined`
        self.facts: list[tuple[str, Any]] = []  # the place and the description of every node
        self.ties: list[tuple[Path, Path]] = []  # a place, and the first place that holds the same object
        self._first_places: dict[Hashable, tuple[Path, Any]] = {}  # with the object, so that no other takes its place
        self._snapshot, self._fetch = snapshot, fetch
        self._load: Counter[str] = Counter()  # the bytes that each device is to write

    def node(self, value: Any, path: Path = ()) -> Any:
        if len(path) > MAX_SHARED_DEPTH:
            raise InvalidArgumentError(f"a tree may nest {MAX_SHARED_DEPTH} deep, and may not hold itself")
        self._note_identity(value, path)
        if isinstance(value, Mapping):
            items = list(value.items())
            pairs = [[key_node(key, path), None] for key, _ in items]
            texts = [json.dumps(key) for key, _ in pairs]
            if len(set(texts)) < len(texts):
                raise InvalidArgumentError(
                    f"two keys in {place_of(path)} would be saved alike, as NaNs are; change one"
                )
            order = sorted(range(len(pairs)), key=texts.__getitem__)
            metadata = [] if metadata_of(value) is None else [metadata_of(value)]
            self._note(path, ["state dict" if metadata else "dict", [pairs[index][0] for index in order]])
            for index in order:
                pairs[index][1] = self.node(items[index][1], (*path, label_of(pairs[index][0])))
            return ["dict", pairs, *(self.node(each, (*path, METADATA_LABEL)) for each in metadata)]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            self._note(path, [kind, len(value)])
            return [kind, [self.node(item, (*path, str(index))) for index, item in enumerate(value)]]
        if isinstance(value, Variable):
            return self._note(path, ["variable", self._tensor(self._snapshot.value_of(value), path), value.trainable])
        if isinstance(value, Tensor):
            return self._note(path, self._tensor(value.valued_handle(), path))
        if isinstance(value, np.ndarray) and not is_masked(value):
            _check_dtype(value, path)
            name = _name(path)
            self.arrays[name] = np.asarray(value)
            return self._note(path, ["array", name])
        if is_torch(value):
            self.arrays[_name(path)] = _array_of_torch(value, path)
            return self._note(path, ["torch", _name(path)])
        return self._note(path, key_node(value, path))

    def _note_identity(self, value: Any, path: Path) -> None:
        first = path
        if isinstance(value, _MUTABLE):
            first = self._first_places.setdefault(id(value), (path, value))[0]
        elif is_torch(value):
            first = self._first_places.setdefault(_identity_of_torch(value, path), (path, value))[0]
        if first != path:
            self.ties.append((path, first))
            self._note(path, ["the same object as", place_of(first)])

    def _note(self, path: Path, node: Any) -> Any:
        self.facts.append((place_of(path), node))
        return node

    def _tensor(self, handle: Handle, path: Path) -> Any:
        if isinstance(handle.device, ShardedDevice):
            return self._sharded(handle.device, Tensor(handle), path)
        if not isinstance(handle.device, ParallelDevice):
            return ["tensor", self._store(handle, path), self._device_of(handle)]
        parts = handle.components
        if not _are_equal(parts):
            return ["parallel", [self._tensor(part, (*path, str(index))) for index, part in enumerate(parts)]]
        name = self._store(min(parts, key=lambda part: self._load[str(part.device)]), path)
        return ["parallel", [["tensor", name, self._device_of(part)] for part in parts]]

    def _sharded(self, mesh: ShardedDevice, x: Tensor, path: Path) -> Any:
        parts = stored = [part.handle for part in mesh.shards(x)]
        if x.split_axis is None:
            stored = [min(parts, key=lambda part: self._load[str(part.device)])]
        pieces = [self._store(part, (*path, str(index))) for index, part in enumerate(stored)]
        self.joined.append((_name(path), x.split_axis, pieces))
        return ["sharded", _name(path), list(map(self._device_of, parts))]

    def _store(self, handle: Handle, path: Path) -> str:
        name = _name(path)
        self._load[str(handle.device)] += handle.spec.nbytes
        if self._device_of(handle):
            self.remote[name] = handle
        else:
            self.arrays[name] = Tensor(handle).borrow_array()
        return name

    def _device_of(self, handle: Handle) -> str | None:
        return str(handle.device) if isinstance(handle.device, RemoteDevice) and not self._fetch else None


def _array_of_torch(tensor: Any, path: Path) -> Array:
    try:
        return from_torch(tensor)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot save {place_of(path)}: {error}") from None


def _identity_of_torch(tensor: Any, path: Path) -> Hashable:
    """A state dict holds a tied weight as several objects, which view the same memory in the same way."""
    if is_pending(tensor) or not (array := _array_of_torch(tensor, path)).size:
        return id(tensor)
    return array.ctypes.data, array.dtype, array.shape, array.strides


def _are_equal(parts: Sequence[Handle]) -> bool:
    """Each part is digested where it lives."""
    if any(part.device.attracts_ops for part in parts) or len({part.settled() for part in parts}) > 1:
        return False
    digests = [Tensor(dispatch(DIGEST, [part], device=part.device)[0]) for part in parts]
    return len({digest.numpy().tobytes() for digest in digests}) == 1


def key_node(value: Any, path: Path, depth: int = 0) -> Any:
    """Of a value that can hold no array: a plain one, a set or a key."""
    if isinstance(value, PLAIN_TYPES):
        if not isinstance(value, str | bytes) and isinstance(value, np.generic):
            _check_dtype(value, path)
        return plain_node(value)
    for kind, collection in COLLECTIONS.items():
        if isinstance(value, collection) and len(path) + depth <= MAX_SHARED_DEPTH:
            nodes = [key_node(item, path, depth + 1) for item in value]
            return [kind, nodes if kind == "tuple" else sorted(nodes, key=json.dumps)]
    raise InvalidArgumentError(
        f"a value of type {type(value).__name__} in {place_of(path)} cannot be saved, since nothing is pickled; use "
        "arrays, tensors, variables, None, bools, numbers, text, bytes, and lists, tuples, sets and dicts of them"
    )


def _check_dtype(value: Array | np.generic, path: Path) -> None:
    try:
        dtype_code(value.dtype)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot save {place_of(path)}: {error}") from None


def label_of(key: Any) -> str:
    """Of a key's node. No two keys have the same, and none holds a slash, so no two paths have one name."""
    if not isinstance(key, str):
        return f"[{_escaped(json.dumps(key, separators=(',', ':')))}]"
    return _in_hex(key[0]) + _escaped(key[1:]) if _RESERVED.match(key) else _escaped(key)


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: _in_hex(match[0]), text)


def _in_hex(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _name(path: Path) -> str:
    return "/".join(path) if path else "tree"


def place_of(path: Path) -> str:
    return repr("/".join(path)) if path else "the tree"
