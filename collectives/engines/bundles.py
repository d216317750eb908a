"""What ranks tell each other in a large group's opening. native/engine/bundles.c reads and writes the same bytes.

A *bundle* is the body of a record, and holds the signatures and attachments of several ranks, in rank order.
Consecutive ranks with one signature, and attachments of one size, are a *run*, which states the signature once. So
while ranks agree, a bundle is no longer for more of them.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The first rank, the number of ranks, and the sizes of the signature and of each attachment. Then come the signature,
# and the attachments end to end, each of the two padded to 16 bytes.
_RUN = struct.Struct("<IIII")
_MALFORMED = "a peer sent malformed headers"


class Run(NamedTuple):
    ranks: range
    signature: bytes
    attachments: bytes

    @property
    def attachment_size(self) -> int:
        return len(self.attachments) // len(self.ranks)


def padded(size: int) -> int:
    return -(-size // 16) * 16


def encode(runs: Iterable[Run]) -> bytes:
    return b"".join(
        _RUN.pack(run.ranks.start, len(run.ranks), len(run.signature), run.attachment_size)
        + b"".join(data.ljust(padded(len(data)), b"\0") for data in (run.signature, run.attachments))
        for run in runs
    )


def merge(own: Sequence[Run], bundle: bytes, group_size: int) -> list[Run]:
    """What a rank knows once this bundle has come. One that speaks for every rank has the rank's own part in it."""
    theirs = _decode(bundle, group_size)
    if _count_ranks(theirs) == group_size:
        return theirs
    merged: list[Run] = []
    for run in sorted([*own, *theirs], key=lambda run: run.ranks.start):
        last = merged[-1] if merged else None
        if last and run.ranks.start < last.ranks.stop:
            raise ConnectionAbortedError(_MALFORMED)
        is_alike = last and (last.signature, last.attachment_size) == (run.signature, run.attachment_size)
        if last and is_alike and last.ranks.stop == run.ranks.start:
            merged[-1] = Run(range(last.ranks.start, run.ranks.stop), run.signature, last.attachments + run.attachments)
        else:
            merged.append(run)
    return merged


def unpack(runs: Sequence[Run], group_size: int) -> list[tuple[bytes, memoryview]]:
    """Each rank's signature and attachment."""
    if _count_ranks(runs) != group_size:
        raise ConnectionAbortedError("a peer left some ranks' headers out")
    records = []
    for run in runs:
        view, size = memoryview(run.attachments), run.attachment_size
        records += [(run.signature, view[at * size : (at + 1) * size]) for at in range(len(run.ranks))]
    return records


def _count_ranks(runs: Iterable[Run]) -> int:
    return sum(len(run.ranks) for run in runs)


def _decode(bundle: bytes, group_size: int) -> list[Run]:
    runs: list[Run] = []
    offset = next_rank = 0
    while len(bundle) - offset >= _RUN.size:
        first, count, signature_size, attachment_size = _RUN.unpack_from(bundle, offset)
        if not next_rank <= first < first + count <= group_size:
            raise ConnectionAbortedError(_MALFORMED)
        signature_at, attached = offset + _RUN.size, count * attachment_size
        attachments_at = signature_at + padded(signature_size)
        offset, next_rank = attachments_at + padded(attached), first + count
        signature = bundle[signature_at : signature_at + signature_size]
        runs.append(Run(range(first, next_rank), signature, bundle[attachments_at : attachments_at + attached]))
    if offset != len(bundle) or not runs:
        raise ConnectionAbortedError(_MALFORMED)
    return runs
