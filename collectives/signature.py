"""What a rank says about a call in the opening, and the words for a disagreement."""

import itertools
import json
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from eagermesh.core.dtypes import DType, dtype_code, dtype_from_code
from eagermesh.core.errors import MismatchError

# Positions are codes on the wire: append only.
KINDS = ("barrier", "all_reduce", "broadcast")
OPS = ("sum", "mean", "prod", "min", "max", "any", "all")

_FIXED = struct.Struct("<bbbbbxH")  # kind, op, dtype, number of axes, flavour, root
_ABSENT, _NO_ROOT = -1, 0xFFFF
_COMPARED = ("name", "op", "root", "dtype", "shape")


class Signature(NamedTuple):
    kind: str
    name: str | None = None
    op: str | None = None
    root: int | None = None
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    flavour: int = 0  # of the value, for ranks that pass none; not compared
    refusal: str | None = None  # why this rank could not accept its own arguments

    def encode(self) -> bytes:
        """Short for a plain array, so that a small call fits one cache line."""
        fixed = _FIXED.pack(
            KINDS.index(self.kind),
            _ABSENT if self.op is None else OPS.index(self.op),
            _ABSENT if self.dtype is None else dtype_code(self.dtype),
            _ABSENT if self.shape is None else len(self.shape),
            self.flavour,
            _NO_ROOT if self.root is None else self.root,
        )
        shape = self.shape or ()
        rest = {field: value for field in ("name", "refusal") if (value := getattr(self, field)) is not None}
        return fixed + struct.pack(f"<{len(shape)}q", *shape) + (json.dumps(rest).encode() if rest else b"")

    @classmethod
    def decode(cls, data: bytes) -> "Signature":
        kind, op, dtype, ndim, flavour, root = _FIXED.unpack_from(data)
        shape = struct.unpack_from(f"<{max(ndim, 0)}q", data, _FIXED.size)
        rest = data[_FIXED.size + 8 * len(shape) :]
        return cls(
            KINDS[kind],
            op=None if op == _ABSENT else OPS[op],
            root=None if root == _NO_ROOT else root,
            dtype=None if dtype == _ABSENT else dtype_from_code(dtype),
            shape=None if ndim == _ABSENT else shape,
            flavour=flavour,
            **(json.loads(rest) if rest else {}),
        )

    def title(self, number: int) -> str:
        return f"{self.kind} #{number}" + ("" if self.name is None else f" {self.name!r}")


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {listed}"


def _by_value(values: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, value in values:
        ranks.setdefault(value, []).append(rank)
    return ranks


def _show(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)


def require_agreement(signatures: Sequence[Signature], number: int) -> None:
    """Raises the same error on every rank. A field that a rank left out is not compared, unless it is the name."""
    kinds = {signature.kind for signature in signatures}
    title = f"{signatures[0].kind if len(kinds) == 1 else 'call'} #{number}"
    refusals = _by_value((rank, each.refusal) for rank, each in enumerate(signatures) if each.refusal is not None)
    if refusals:
        reasons = "; ".join(f"on {name_ranks(ranks)}: {reason}" for reason, ranks in refusals.items())
        raise MismatchError(f"{title} was refused {reasons}")
    differences = []
    for field in _COMPARED if len(kinds) == 1 else ("kind", "name"):
        values = enumerate(getattr(signature, field) for signature in signatures)
        found = _by_value((rank, _show(value)) for rank, value in values if value is not None or field == "name")
        if len(found) > 1:
            differences.append(f"{field} " + ", ".join(f"{value} on {name_ranks(at)}" for value, at in found.items()))
    if differences:
        raise MismatchError(f"{title} differs between ranks: {'; '.join(differences)}")
