"""The file whose arrival commits a step. docs/checkpoint-format.md defines it. Every version must always open."""

import json
import numbers
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eagermesh.core.dtypes import Array, as_dtype
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops.op import Spec
from eagermesh.core.storage.folders import Folder, crc32c
from eagermesh.core.storage.paths import SHARD_PATTERN, StorageError
from eagermesh.core.storage.shards import Entry, Shard, read_joined, read_shard

FORMAT = "eagermesh-checkpoint"
VERSION = 3
_LARGEST = 2**53 - 1  # that any JSON parser reads exactly

_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.manifest\.json")


class Joined(NamedTuple):
    """A sharded tensor. With no axis it was replicated, and its one piece is all of it."""

    name: str
    axis: int | None
    pieces: list[str]  # names of stored tensors


@dataclass(frozen=True)
class Manifest:
    step: int
    attempt: str  # the folder of its shards
    shards: dict[str, Shard]  # by file
    tensors: dict[str, Entry]  # by name
    tree: Any
    per_rank: list[Any] | None
    tied: list[Any]  # pairs of paths: a place in a tree, and the first place that held the same object
    replaces: str | None = None  # the attempt that was this step's committed one before
    saver: tuple[str, int] | None = None  # the job and the rank that committed it, in a job of several ranks
    joined: dict[str, Joined] = field(default_factory=dict)  # by name

    @property
    def names(self) -> list[str]:
        """Those of whole tensors."""
        pieces = {piece for joined in self.joined.values() for piece in joined.pieces}
        return [*(name for name in self.tensors if name not in pieces), *self.joined]

    def pieces_of(self, name: str) -> tuple[int | None, list[tuple[Shard, Entry]]]:
        """The axis along which they join. A tensor that was stored whole has none, and one piece."""
        _, axis, pieces = self.joined.get(name, (name, None, [name]))
        return axis, [(self.shards[entry.file], entry) for entry in map(self.tensors.__getitem__, pieces)]

    def spec_of(self, name: str) -> Spec:
        axis, pieces = self.pieces_of(name)
        shape = list(pieces[0][1].shape)
        if axis is not None:
            shape[axis] = sum(entry.shape[axis] for _, entry in pieces)
        return Spec(tuple(shape), as_dtype(pieces[0][1].dtype))

    def read_tensor(self, folder: Folder, name: str) -> Array:
        axis, pieces = self.pieces_of(name)
        if axis is not None:
            return read_joined(folder, pieces, axis, 0, self.spec_of(name).shape[axis])
        shard, entry = pieces[0]
        return read_shard(folder, shard, [entry])[0]

    def to_bytes(self) -> bytes:
        body = {
            **vars(self),
            "shards": [shard._asdict() for shard in self.shards.values()],
            "tensors": [entry._asdict() for entry in self.tensors.values()],
            "joined": [joined._asdict() for joined in self.joined.values()],
        }
        if not self.joined:
            del body["joined"]
        # The lowest that will do, which the most releases can open.
        version = 3 if any(map(_holds_pytorch, [self.tree, *(self.per_rank or ())])) else 2 if self.joined else 1
        whole = {"format": FORMAT, "version": version, "crc32c": _checksum(body), "body": body}
        return json.dumps(whole, separators=(",", ":")).encode() + b"\n"


def _holds_pytorch(node: Any) -> bool:
    match node:
        case ["torch", _] | ["dict", _, _]:
            return True
        case ["dict", pairs]:
            return any(_holds_pytorch(item) for _, item in pairs)
        case ["list" | "tuple", items]:
            return any(map(_holds_pytorch, items))
    return False


def manifest_name(step: int) -> str:
    return f"step-{step}.manifest.json"


def checked_number(value: object, what: str, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= _LARGEST:
        raise InvalidArgumentError(f"{what} must be a whole number from {lowest} to {_LARGEST}, not {value!r:.80}")
    return int(value)


def steps_among(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)


def read_manifest(folder: Folder, step: int) -> Manifest:
    where, data = folder.where(manifest_name(step)), folder.read(manifest_name(step))
    try:
        whole = json.loads(data)
        if whole["format"] != FORMAT:
            raise ValueError("it is of another format")
        if whole["version"] > VERSION:
            raise StorageError(
                f"{where!r} has format version {whole['version']}, and this eagermesh reads up to version {VERSION}; "
                "upgrade eagermesh"
            )
        if whole["version"] not in range(1, VERSION + 1) or whole["crc32c"] != _checksum(whole["body"]):
            raise ValueError("it fails its checksum")
        return _parsed(whole["body"], step)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else repr(error)
        raise StorageError(f"the manifest {where!r} is damaged: {reason}; restore an earlier step") from error


def _checksum(body: Any) -> int:
    return crc32c(json.dumps(body, separators=(",", ":"), sort_keys=True).encode())


def _parsed(body: Any, step: int) -> Manifest:
    if body["step"] != step:
        raise ValueError(f"it describes step {body['step']!r:.40}")
    shards = [Shard(*(fields[key] for key in Shard._fields)) for fields in body["shards"]]
    entries = [Entry(*(fields[key] for key in Entry._fields)) for fields in body["tensors"]]
    files = {shard.file: shard for shard in shards}
    for shard in shards:
        if not re.fullmatch(SHARD_PATTERN, shard.file):
            raise ValueError(f"{shard.file!r:.200} is not the name of a shard")
    for entry in entries:
        whole_numbers = all(type(number) is int and number >= 0 for number in (entry.offset, *entry.shape))
        if not whole_numbers or entry.offset + entry.nbytes > files[entry.file].size:
            raise ValueError(f"{entry.name!r:.200} does not lie within its shard")
    tensors = {entry.name: entry._replace(shape=tuple(entry.shape)) for entry in entries}
    attempt, replaces, saver = body["attempt"], body.get("replaces"), body.get("saver")
    for name in (attempt, replaces or attempt):  # these name folders that may be removed
        if not re.fullmatch(f"step-{step}-[0-9a-f]{{32}}", name):
            raise ValueError(f"{name!r:.200} is not the name of an attempt at this step")
    tied, saver = body.get("tied", []), tuple(saver) if saver else None
    listed = (Joined(*(fields[key] for key in Joined._fields)) for fields in body.get("joined", []))
    joined = {each.name: _checked_joined(each, tensors) for each in listed}
    return Manifest(step, attempt, files, tensors, body["tree"], body["per_rank"], tied, replaces, saver, joined)


def _checked_joined(joined: Joined, tensors: dict[str, Entry]) -> Joined:
    axis, entries = joined.axis, [tensors[piece] for piece in joined.pieces]
    if axis is None:
        fits = len(entries) == 1
    else:
        fits = type(axis) is int and all(0 <= axis < len(entry.shape) for entry in entries)
        fits = fits and len({(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in entries}) == 1
    if not fits or len(set(joined.pieces)) < len(entries):
        raise ValueError(f"the pieces of {joined.name!r:.200} do not join")
    return joined
