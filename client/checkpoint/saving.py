"""`save`: agree on the tree, write the shards in parallel, and commit the manifest last."""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from eagermesh.client.checkpoint import directory, workers
from eagermesh.client.checkpoint.agreement import Ranks
from eagermesh.client.checkpoint.flattening import Flattener
from eagermesh.client.checkpoint.manifest import Manifest, checked_number
from eagermesh.client.devices import Device
from eagermesh.client.effects import out_of_turn
from eagermesh.collectives.group import Group
from eagermesh.core.checkpoint_paths import MissingFileError, PathLike
from eagermesh.core.checkpoint_shards import Entry, Shard, checksum_of, write_shard
from eagermesh.core.checkpoint_storage import Folder
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import Error, MismatchError

log = logging.getLogger("eagermesh")


def save(
    dir: PathLike,
    tree: Any,
    *,
    step: int,
    group: Group | None = None,
    per_rank: Any = None,
    keep: int | None = None,
) -> None:
    """Saves a tree of arrays, tensors, variables and plain values as that step, wholly or not at all.

    With `group`, every rank calls this with the same `tree`, and with what is its own as `per_rank`.
    `keep` then removes all but that many of the highest steps, and never the one just saved.
    """
    _Save(group).run(dir, tree, step, per_rank, keep)


class _Save:
    def __init__(self, group: Group | None) -> None:
        self._ranks = Ranks(group, "save")
        self._flat = Flattener(fetch=group is not None)

    def run(self, dir: PathLike, tree: Any, step: int, per_rank: Any, keep: int | None) -> None:
        ranks = self._ranks
        prepared = ranks.each("prepare", lambda: self._prepare(dir, tree, step, per_rank, keep))
        if len({digest for digest, _ in prepared}) > 1:
            raise _mismatch(ranks.each("compare", lambda: self._facts))
        attempt = prepared[0][1]
        try:
            ranks.first("begin", lambda: directory.begin(self._folder, attempt))
            parts = ranks.each("write", lambda: (self._write(attempt), self._own))
            ranks.first("commit", lambda: self._commit(attempt, parts))
        except BaseException:
            if ranks.rank == 0:
                with contextlib.suppress(Error):  # the next save tries again
                    directory.discard(self._folder, attempt, self._step)
            raise

    def _prepare(self, dir: PathLike, tree: Any, step: int, per_rank: Any, keep: int | None) -> tuple[str, str]:
        """Gives the digest of all that ranks must agree on, and a name for the attempt."""
        flat, (rank, size) = self._flat, (self._ranks.rank, self._ranks.size)
        self._folder = Folder(dir)
        self._step = checked_number(step, "step", 0)
        self._keep = None if keep is None else checked_number(keep, "keep", 1)
        with workers.unobserved("save"):
            self._tree = flat.node(tree)
            shared = dict(flat.arrays)
            self._facts = [("step", str(self._step)), ("keep", str(self._keep))]
            if size > 1:
                self._facts += [(place, json.dumps(node)) for place, node in flat.facts]
                self._facts += [(repr(name), _described(array)) for name, array in shared.items()]
            # As text, since nodes nest deeper than a gathered object may.
            self._own = json.dumps(flat.node(per_rank, (f"rank:{rank}",)))
        writers = _writers(shared, size)
        self._arrays = {name: array for name, array in flat.arrays.items() if writers.get(name, rank) == rank}
        return hashlib.sha256(json.dumps(self._facts).encode()).hexdigest(), directory.new_attempt(self._step)

    def _write(self, attempt: str) -> list[tuple[Shard, list[Entry]]]:
        folder, remote = self._folder, self._flat.remote
        files = (directory.shard_file(attempt, n) for n in itertools.count(self._ranks.rank, self._ranks.size))
        names_on: dict[Device, list[str]] = {}
        for name, handle in remote.items():
            names_on.setdefault(handle.device, []).append(name)
        try:
            with workers.unobserved("save"), out_of_turn(), workers.awaited() as receipts:
                for device, names in names_on.items():
                    for handles in _in_batches(remote, names):
                        receipts.append(workers.start_write(folder, next(files), device, handles))
                shards = [write_shard(folder, next(files), some) for some in _in_batches(self._arrays, self._arrays)]
        except MissingFileError as error:
            raise directory.unshared(error) from error
        return [*shards, *map(workers.written, receipts)]

    def _commit(self, attempt: str, parts: list[Any]) -> None:
        written = [shard for shards, _ in parts for shard in shards]
        shards = [Shard(*shard) for shard, _ in written]
        entries = [Entry(*entry) for _, entries in written for entry in entries]
        own = [json.loads(text) for _, text in parts]
        manifest = Manifest(
            self._step,
            attempt,
            {shard.file: shard for shard in shards},
            {entry.name: entry for entry in entries},
            self._tree,
            own if any(node is not None for node in own) else None,
        )
        directory.commit(self._folder, manifest)
        try:
            if self._keep:
                directory.drop_old_steps(self._folder, self._keep, self._step)
            directory.sweep(self._folder)
        except Error as error:
            log.warning("step %d is saved, but older files remain: %s", self._step, error)


def _in_batches(values: Mapping[str, Any], names: Iterable[str]) -> Iterator[dict[str, Any]]:
    return ({name: values[name] for name in batch} for batch in workers.batches(list(names)))


def _described(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)} with checksum {checksum_of(array):08x}"


def _writers(arrays: Mapping[str, Array], size: int) -> dict[str, int]:
    """The largest array first, each to the rank that has least to write."""
    loads, writers = [0] * size, {}
    for name in sorted(arrays, key=lambda name: -arrays[name].nbytes):
        rank = writers[name] = loads.index(min(loads))
        loads[rank] += arrays[name].nbytes
    return writers


def _mismatch(facts: list[list[tuple[str, str]]]) -> MismatchError:
    """Before the first difference the trees have one structure, so every rank's fact there is of one place."""
    row = next(row for row in zip(*facts, strict=False) if len({text for _, text in row}) > 1)
    rank = next(rank for rank, fact in enumerate(row) if fact[1] != row[0][1])
    return MismatchError(
        f"checkpoint.save differs between ranks in {row[0][0]}: {row[0][1]:.200} on rank 0, {row[rank][1]:.200} on "
        f"rank {rank}. Pass the same arguments on every rank, and what is a rank's own as per_rank"
    )
