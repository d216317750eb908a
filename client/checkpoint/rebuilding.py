"""Puts a manifest's tree together again, with each tensor read by the device that is to hold it."""

from typing import Any, NamedTuple

from eagermesh.client.checkpoint import workers
from eagermesh.client.checkpoint.flattening import Path
from eagermesh.client.checkpoint.manifest import Manifest, manifest_name
from eagermesh.client.checkpoint.targets import Target, targets_in
from eagermesh.client.checkpoint.ties import with_ties
from eagermesh.client.checkpoint.values import value_of
from eagermesh.client.data.requests import awaited, unobserved
from eagermesh.client.devices import scopes
from eagermesh.client.devices.device import Device
from eagermesh.client.devices.remote.device import RemoteDevice
from eagermesh.client.distributed.parallel_device import ParallelDevice
from eagermesh.client.sharding.device import ShardedDevice
from eagermesh.client.state.variable import Variable
from eagermesh.client.tensors.effects import out_of_turn
from eagermesh.client.tensors.tensor import Tensor
from eagermesh.core.errors import Error, MismatchError
from eagermesh.core.foreign import to_torch
from eagermesh.core.ops.split import Split
from eagermesh.core.storage.folders import Folder
from eagermesh.core.storage.paths import StorageError
from eagermesh.core.storage.shards import read_joined, read_shard


class _Span(NamedTuple):
    """Some places of a tensor, along an axis."""

    axis: int
    start: int
    length: int


class Rebuilt(NamedTuple):
    tree: Any
    per_rank: Any
    assignments: list[tuple[Variable, Tensor]]  # for the variables of `into`, which have not changed yet


def rebuilt(
    folder: Folder, manifest: Manifest, rank: int | None, *, is_local: bool, with_tree: bool = True, into: Any = None
) -> Rebuilt:
    """The tree, and the per-rank state of `rank`. With `is_local`, every tensor comes to this process."""
    rebuilder = _Rebuilder(manifest, is_local)
    with unobserved("checkpoint.restore"):
        try:
            tree, own = _both_trees(manifest, rank)
            node = ["tuple", [tree if with_tree else None, own]]
            targets = [] if into is None else targets_in(into, tree, manifest)
            for target in targets:
                rebuilder.plan_target(target)
            value_of(node, rebuilder.plan)
        except Error:
            raise
        except (ValueError, TypeError, LookupError) as error:
            where = folder.where(manifest_name(manifest.step))
            raise StorageError(f"the manifest {where!r} is damaged: its tree has {error!r:.200}") from error
        rebuilder.read(folder)
        tree, own = value_of(node, rebuilder.build)
        return Rebuilt(tree, own, [(target.variable, rebuilder.build_target(target)) for target in targets])


def _both_trees(manifest: Manifest, rank: int | None) -> tuple[Any, Any]:
    own = manifest.per_rank[rank] if manifest.per_rank and rank is not None else None
    if not manifest.tied:
        return manifest.tree, own
    ties = {tuple(place): tuple(first) for place, first in manifest.tied}
    first_nodes: dict[Path, Any] = {}
    tree = with_ties(manifest.tree, (), ties, first_nodes)
    return tree, None if own is None else with_ties(own, (f"rank:{rank}",), ties, first_nodes)


class _Rebuilder:
    """Where a device is expected, None stands for a plain array."""

    def __init__(self, manifest: Manifest, is_local: bool) -> None:
        self._manifest, self._is_local = manifest, is_local
        self._existing: dict[int, Variable] = {}  # by the id of the node in whose place each stands
        scope = scopes.scope.get()
        self._wanted = scope if isinstance(scope, ParallelDevice) else None
        self._scope = None if is_local or self._wanted else scope  # where sharded tensors go
        devices = scope.device_set if isinstance(scope, ParallelDevice | ShardedDevice) else scopes.default_devices()
        devices.check()
        self._local = devices.local
        # A worker that the context opened without is as good as gone.
        absent = [worker for worker in devices.workers.values() if not worker.lease and not worker.is_usable]
        present = [] if is_local else [each for each in devices.all() if getattr(each, "primary", None) not in absent]
        self._workers = [] if is_local else [worker for worker in devices.workers.values() if worker not in absent]
        self._present = {str(device): device for device in present}
        self._homes: dict[str, Device] = dict(self._present)
        self._strays = 0
        self._parallels: dict[tuple[Device, ...], ParallelDevice] = {}
        self._meshes: dict[tuple[Device, ...], ShardedDevice] = {}
        self._spans: dict[tuple[Device, str, _Span], Any] = {}  # by device, name and span; None until it is read
        self._reads: dict[tuple[Device | None, str], dict[str, None]] = {}  # names, by device and shard
        self._values: dict[tuple[Device | None, str], Any] = {}  # by device and name

    def plan_target(self, target: Target) -> None:
        self._existing.setdefault(id(target.place), target.variable)
        self._plan_on(self._reader_for(target.variable), target.tensor)

    def build_target(self, target: Target) -> Tensor:
        return self._build_on(self._reader_for(target.variable), target.tensor)

    def plan(self, node: Any) -> None:
        """Notes what must be read for a leaf."""
        if id(node) in self._existing:
            return
        match node:
            case ["array" | "torch", name]:
                self._want(None, name)
            case ["variable", tensor, bool()]:
                self._plan_on(self._home(tensor), tensor)
            case _:
                self._plan_on(self._home(node), node)

    def read(self, folder: Folder) -> None:
        manifest = self._manifest
        with out_of_turn(), awaited() as outputs:
            # Workers first, so that they read while this process does.
            for key in self._spans:
                if isinstance(key[0], RemoteDevice):
                    self._spans[key] = workers.start_joined_read(folder, manifest.pieces_of(key[1])[1], key[0], *key[2])
                    outputs.append(self._spans[key])
            for device, file in sorted(self._reads, key=lambda key: not isinstance(key[0], RemoteDevice)):
                for names in workers.batches(list(self._reads[device, file])):
                    shard, entries = manifest.shards[file], [manifest.tensors[name] for name in names]
                    values: list[Any]
                    if isinstance(device, RemoteDevice):
                        handles = workers.start_read(folder, shard, device, entries)
                        outputs.append(handles[0])
                        values = list(handles)
                    else:
                        arrays = read_shard(folder, shard, entries)
                        values = [device.put_array(array, borrowed=False) if device else array for array in arrays]
                    self._values.update(zip([(device, name) for name in names], values, strict=True))
            for key in self._spans:
                if not isinstance(key[0], RemoteDevice):
                    array = read_joined(folder, manifest.pieces_of(key[1])[1], *key[2])
                    self._spans[key] = key[0].put_array(array, borrowed=False)

    def build(self, node: Any) -> Any:
        if id(node) in self._existing:
            return self._existing[id(node)]
        match node:
            case ["array", name]:
                return self._values[None, name]
            case ["torch", name]:
                return to_torch(self._values[None, name])
            case ["variable", tensor, trainable]:
                value = self.build(tensor)
                return Variable(value, device=value.device, trainable=trainable)
        return self._build_on(self._home(node), node)

    def _reader_for(self, variable: Variable) -> Device:
        device = variable.device
        reads_for_itself = isinstance(device, ParallelDevice) or (
            isinstance(device, RemoteDevice | ShardedDevice) and not self._is_local
        )
        return device if reads_for_itself else device.device_set.local

    def _want(self, device: Device | None, name: str) -> None:
        self._reads.setdefault((device, self._manifest.tensors[name].file), {})[name] = None

    def _plan_on(self, device: Device, node: Any) -> None:
        if isinstance(device, ParallelDevice):
            for component, part in zip(device.components, _parts(node, device), strict=True):
                self._plan_on(component, part)
        elif node[0] in ("tensor", "sharded"):
            for reader, name, span in self._shares(device, node[1]):
                if span:
                    self._spans[reader, name, span] = None
                else:
                    self._want(reader, name)
        else:
            raise MismatchError(f"a part saved from a nested parallel device cannot be restored on {device}")

    def _build_on(self, device: Device, node: Any) -> Tensor:
        if isinstance(device, ParallelDevice):
            return device.wrap(map(self._build_on, device.components, _parts(node, device)))
        shares = self._shares(device, node[1])
        parts = [
            Tensor(self._spans[each, name, span] if span else self._values[each, name]) for each, name, span in shares
        ]
        if isinstance(device, ShardedDevice):
            return device.from_shards(parts, span.axis if (span := shares[0][2]) else None)
        return parts[0]

    def _shares(self, device: Device, name: str) -> list[tuple[Device, str, _Span | None]]:
        """Who reads what of a tensor: a span of it, or else all of the stored tensor that has the name given here."""
        axis, pieces = self._manifest.pieces_of(name)
        readers = device.components if isinstance(device, ShardedDevice) else (device,)
        shape, count = self._manifest.spec_of(name).shape, len(readers)
        if axis is None:  # what was stored whole is split as a new tensor would be, unless it was replicated
            is_new = isinstance(device, ShardedDevice) and name not in self._manifest.joined
            split = Split.default(shape, count) if is_new else None
        elif count == len(pieces):  # the same pieces, so that sums over them keep their bits
            split = Split(axis, tuple(entry.shape[axis] for _, entry in pieces))
        else:
            split = Split.even(axis, shape[axis], count)
        if split is None:
            return [(reader, pieces[0][1].name, None) for reader in readers]
        spans = (_Span(split.axis, start, stop - start) for start, stop in split.bounds)
        return [(reader, name, span) for reader, span in zip(readers, spans, strict=True)]

    def _home(self, node: Any) -> Device:
        if self._scope is not None and node[0] == "sharded":
            wanted = scopes.resolve(self._scope, self._local.device_set)
            return wanted if isinstance(wanted, ShardedDevice) or not wanted.attracts_ops else self._local
        return self._wanted if self._wanted and node[0] == "parallel" else self._former_home(node)

    def _former_home(self, node: Any) -> Device:
        """The device that it was saved from. Devices that are gone are shared out among the workers."""
        match node:
            case ["tensor", _, None]:
                return self._local
            case ["tensor", _, str() as name]:
                if name not in self._homes:
                    self._homes[name] = (
                        self._workers[self._strays % len(self._workers)] if self._workers else self._local
                    )
                    self._strays += 1
                return self._homes[name]
            case ["sharded", _, names]:
                return self._mesh_for(names)
            case ["parallel", parts]:
                components = tuple(map(self._former_home, parts))
                if components not in self._parallels:
                    self._parallels[components] = ParallelDevice(components)
                return self._parallels[components]
        raise ValueError(f"an unknown node, {node!r:.100}")

    def _mesh_for(self, names: list[str | None]) -> Device:
        """One of the same devices, or of all the workers if any of those is gone."""
        if self._is_local or (any(names) and not self._workers):
            return self._local
        found = [self._local if name is None else self._present.get(name) for name in names]
        usable = tuple(device for device in found if device and device.is_usable)
        components = usable if len(usable) == len(names) else tuple(each for each in self._workers if each.is_usable)
        if components and components not in self._meshes:
            self._meshes[components] = ShardedDevice(components)
        return self._meshes.get(components, self._local)


def _parts(node: Any, device: ParallelDevice) -> list[Any]:
    """A node for each component. A value that was the same on all fits any number of them."""
    parts: list[Any] = node[1] if node[0] == "parallel" else [node]
    size = len(device.components)
    if len(parts) == size:
        return parts
    if all(part[0] != "parallel" and part[1] == parts[0][1] for part in parts):
        return parts[:1] * size
    raise MismatchError(
        f"a saved tensor has its own value on each of {len(parts)} components ({parts[0][1]!r:.200} is the first), "
        f"so it cannot be restored on a parallel device of {size}; restore it outside that device's scope"
    )
