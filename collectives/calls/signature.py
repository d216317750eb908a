"""What a rank says about a call in the opening."""

import hashlib
import itertools
import json
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from eagermesh.collectives.algorithms.arithmetic import EVERY_OP
from eagermesh.collectives.calls import opaque
from eagermesh.collectives.calls.table import COLLECTIVES, name_of
from eagermesh.core import trees
from eagermesh.core.dtypes import DType, dtype_code, dtype_from_code

# A container's structure as it travels: words in place of types, so that a named tuple pairs with a plain one.
Skeleton: TypeAlias = Any

_WORDS = {dict: "a dict", list: "a list", type(None): "None"}
_FIXED = struct.Struct("<bbbbb?H")  # kind, op, dtype, number of axes, flavour, stack, root
_ABSENT, _NO_ROOT = -1, 0xFFFF
_PLAIN_FIELDS = ("name", "shapes", "refusal", "digest")
_LONGEST_WITHOUT_DIGEST = 256


class Signature(NamedTuple):
    kind: str
    name: str | None = None
    op: str | None = None
    root: int | None = None
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    flavour: int = 0  # of the value, for ranks that pass none; not compared
    stack: bool = False
    shapes: tuple[tuple[int, ...], ...] | None = None  # of an array for each rank, if they differ; not compared
    structure: tuple[Skeleton, bytes] | None = None  # of a container, with its leaves' forms
    refusal: str | None = None  # why this rank could not accept its own arguments
    digest: str | None = None  # of the whole signature, for which this one stands

    def encode(self) -> bytes:
        """Short for a plain array, so that a small call fits one cache line."""
        described = opaque.describe(self.dtype) if self.dtype is not None and opaque.is_opaque(self.dtype) else None
        fixed = _FIXED.pack(
            COLLECTIVES[self.kind].code,
            _ABSENT if self.op is None else EVERY_OP.index(self.op),
            _ABSENT if self.dtype is None or described else dtype_code(self.dtype),
            _ABSENT if self.shape is None else len(self.shape),
            self.flavour,
            self.stack,
            _NO_ROOT if self.root is None else self.root,
        )
        shape = self.shape or ()
        rest = {field: value for field in _PLAIN_FIELDS if (value := getattr(self, field)) is not None}
        if described:
            rest["dtype"] = described
        if self.structure:
            rest["structure"] = self.structure[0], self.structure[1].hex()
        return fixed + struct.pack(f"<{len(shape)}q", *shape) + (json.dumps(rest).encode() if rest else b"")

    def abridged(self) -> "Signature":
        """A digest in place of a long one, unless the peers are bound to need its shapes or its refusal."""
        if self.shapes or self.refusal or len(encoded := self.encode()) <= _LONGEST_WITHOUT_DIGEST:
            return self
        return Signature(self.kind, self.name, digest=hashlib.sha256(encoded).hexdigest())

    @classmethod
    def decode(cls, data: bytes) -> "Signature":
        kind, op, dtype, ndim, flavour, stack, root = _FIXED.unpack_from(data)
        shape = struct.unpack_from(f"<{max(ndim, 0)}q", data, _FIXED.size)
        text = data[_FIXED.size + 8 * len(shape) :]
        rest = {field: _with_tuples(value) for field, value in json.loads(text).items()} if text else {}
        if "structure" in rest:
            rest["structure"] = rest["structure"][0], bytes.fromhex(rest["structure"][1])
        if "dtype" in rest:
            rest["dtype"] = opaque.parse(rest["dtype"])
        elif dtype != _ABSENT:
            rest["dtype"] = dtype_from_code(dtype)
        return cls(
            name_of(kind),
            op=None if op == _ABSENT else EVERY_OP[op],
            root=None if root == _NO_ROOT else root,
            shape=None if ndim == _ABSENT else shape,
            flavour=flavour,
            stack=stack,
            **rest,
        )

    def title(self, number: int) -> str:
        return f"{self.kind} #{number}" + ("" if self.name is None else f" {self.name!r}")


def skeleton_of(structure: trees.Structure) -> Skeleton:
    if structure is None:
        return None
    kind, keys, children = structure
    return _WORDS.get(kind, "a tuple"), keys, tuple(map(skeleton_of, children)) if any(children) else children


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {listed}"
