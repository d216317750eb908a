"""PyTorch's collectives that only move data. See `session.Kind` for the form of a call.

Each does all its work in its turn, so it sees the results of earlier asynchronous calls, and a refusal reaches the
peers. Its name is the kind that a refusal reports.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from eagermesh.client.pytorch.memory import apart, array_of, filling, flat_pair, in_place
from eagermesh.collectives.algorithms import exchanging
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.calls import broadcast as broadcast_calls
from eagermesh.collectives.calls import gather as gather_calls
from eagermesh.collectives.calls import scatter as scatter_calls
from eagermesh.collectives.calls.session import OPENING_ONLY, Method, Session
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.calls.values import checked_rank
from eagermesh.core.dtypes import Array, packed
from eagermesh.core.errors import InvalidArgumentError, MismatchError
from eagermesh.native import pool


def alike(arrays: list[Array]) -> list[Array]:
    if len({(array.dtype, array.shape) for array in arrays}) != 1:
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays) or "an empty list"
        raise InvalidArgumentError(f"expected tensors of one dtype and shape, not {found}")
    return arrays


def each_of(session: Session, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The parts of a coalesced call, each of which must make an exchange."""
    if len(inputs) != len(outputs):
        raise InvalidArgumentError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    if len(inputs) != 1:
        session.agree(Signature(kind, f"{len(inputs)} tensors"), OPENING_ONLY)
    for pair in zip(inputs, outputs, strict=True):
        if len(inputs) != 1:
            session.expect_another_exchange()
        yield pair


def broadcast_call(root: int, index: int, tensors: list[torch.Tensor]) -> tuple[Any, Any, Any, Any]:
    """The kind, variant, input and output. Where it can be, it is a call that the engine repeats without Python."""
    with contextlib.suppress(InvalidArgumentError):  # a pending view, or refused in its turn so that the peers hear
        if len(tensors) == 1 and not index:
            array = in_place(tensors[0])
            return broadcast_calls.broadcast, root, array, array
    return broadcast, (root, index), tensors, None


def broadcast(session: Session, source: tuple[int, int], tensors: list[torch.Tensor], _: None) -> None:
    """Every tensor of every rank gets the values of the one at that root and index."""
    root, index = source
    if not 0 <= index < len(tensors):
        raise InvalidArgumentError(f"there is no tensor {index} to broadcast in a list of {len(tensors)}")
    arrays = alike([in_place(tensor) for tensor in tensors])
    array = arrays.pop(index)
    broadcast_calls.broadcast(session, root, array, array)
    for other in arrays:
        other[...] = array


def all_gather_call(size: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> tuple[Any, Any, Any, Any]:
    """As `broadcast_call`, for outputs that each take all the ranks' values."""
    if len(inputs) == len(outputs) == 1 and (pair := flat_pair(inputs[0], outputs[0])):
        source, target = pair
        if target.size == source.size * size:
            return gather_calls.all_gather, 1, source, target.reshape(size, source.size)
    return all_gather, None, inputs, outputs


def all_gather(session: Session, _: None, inputs: list[torch.Tensor], outputs: list[Any]) -> None:
    """An output is one tensor for all the ranks' values, or a list with a tensor for each rank."""
    for tensor, output in each_of(session, "all_gather", inputs, outputs):
        source = array_of(tensor)
        if isinstance(output, torch.Tensor):
            _gather_into_one(session, source, array_of(output))
        else:
            targets = _one_for_each(session, output)
            _route(session, Signature("all_gather"), [packed(apart(source, targets))] * session.size, targets)


def gather(session: Session, root: int, tensor: torch.Tensor, outputs: list[torch.Tensor]) -> None:
    root, source = checked_rank(root, session.size, "dst"), array_of(tensor)
    targets = _one_for_each(session, outputs) if session.rank == root else _only_at(session, None, source)
    _route(session, Signature("gather", root=root), _only_at(session, root, apart(source, targets)), targets)


def scatter(session: Session, root: int, inputs: list[torch.Tensor], output: torch.Tensor) -> None:
    root, target = checked_rank(root, session.size, "src"), array_of(output)
    sources = _one_for_each(session, inputs) if session.rank == root else _only_at(session, None, target)
    sources = [apart(source, [target]) for source in sources]
    _route(session, Signature("scatter", root=root), sources, _only_at(session, root, target))


def all_to_all(session: Session, splits: tuple[list[int], list[int]] | None, given: Any, output: Any) -> None:
    """With `splits` for the input and the output, each is one tensor, and without them a list."""
    if splits is None:
        targets = _one_for_each(session, output)
        sources = [apart(source, targets) for source in _one_for_each(session, given)]
    else:
        target = array_of(output)
        sources = _split(session, apart(array_of(given), [target]), splits[0], "input")
        targets = _split(session, target, splits[1], "output")
    _route(session, Signature("all_to_all"), sources, targets)


def _one_for_each(session: Session, tensors: Sequence[torch.Tensor]) -> list[Array]:
    if len(tensors) != session.size:
        raise InvalidArgumentError(f"expected a tensor for each of {session.size} ranks, not {len(tensors)}")
    return [array_of(tensor) for tensor in tensors]


def _only_at(session: Session, root: int | None, array: Array) -> list[Array]:
    return [array if rank == root else np.empty(0, array.dtype) for rank in range(session.size)]


def _split(session: Session, array: Array, lengths: Sequence[int], role: str) -> list[Array]:
    if not array.ndim:
        raise InvalidArgumentError(f"the {role} is split along its first axis, and a scalar has none")
    parts = lengths or [len(array) // session.size] * session.size
    if len(parts) != session.size or min(parts) < 0 or sum(parts) != len(array):
        raise InvalidArgumentError(
            f"the {role}'s {len(array)} rows do not split {f'as {lengths}' if lengths else 'evenly'} among "
            f"{session.size} ranks; give {role}_split_sizes with a length for each rank, and that sum"
        )
    return [array[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(parts)])]


def _gather_into_one(session: Session, source: Array, target: Array) -> None:
    if target.size != source.size * session.size or target.dtype != source.dtype:
        raise InvalidArgumentError(
            f"the output must have {session.size} times the input's {source.size} elements of {source.dtype}, "
            f"not {target.size} of {target.dtype}"
        )
    with filling([target]) as [flat]:
        gather_calls.all_gather(session, 1, apart(source, [flat]).reshape(-1), flat.reshape(session.size, source.size))


def _route(session: Session, signature: Signature, sources: list[Array], targets: list[Array]) -> None:
    """Moves `sources[i]` straight into rank i's `targets[this rank]`. No source may overlap a target."""
    if len(dtypes := {array.dtype for array in (*sources, *targets)}) > 1:
        raise InvalidArgumentError(f"the tensors must have one dtype, not {' and '.join(sorted(map(str, dtypes)))}")
    signature, sources = signature._replace(dtype=sources[0].dtype), [packed(source) for source in sources]
    sent, expected = tuple(source.size for source in sources), tuple(target.size for target in targets)
    itemsize = sources[0].itemsize

    def method(most: int, longest: int) -> Method:
        sizes = (tuple(count * itemsize for count in counts) for counts in (sent, expected))
        return Method(exchanging.all_to_all, (*sizes, most * itemsize, longest * itemsize))

    is_relayed = session.topology.is_large and signature.kind != "all_to_all"
    with filling(targets) as flats:
        if len({*sent, *expected}) > 1:
            statements = session.exchange(signature._replace(shapes=(sent, expected)), OPENING_ONLY)
        elif is_relayed:
            statements = session.exchange(signature._replace(shape=sent[:1]), OPENING_ONLY)
        else:
            statements = session.exchange(
                signature._replace(shape=sent[:1]), method(sum(sent), sent[0]), sources, flats
            )
            if not statements:
                return
        own = signature._replace(shapes=(sent, expected))
        said = [each.signature for each in statements] if statements else [own] * session.size
        session.compare([each._replace(shape=None) for each in said])
        most, longest = _most_sent(said)
        session.expect_another_exchange()
        if is_relayed:
            _relay(session, signature, said, sources, flats)
        elif choose(session.topology, most * itemsize) is Algorithm.ATTACHED:  # whose plan needs equal sizes
            for flat, part in zip(flats, scatter_calls.all_to_all(session, None, sources, None), strict=True):
                flat[:] = part.reshape(-1)
        else:
            session.agree(signature, method(most, longest), sources, flats)


def _relay(
    session: Session, signature: Signature, said: Sequence[Signature], sources: list[Array], flats: list[Array]
) -> None:
    """With the call's own plan, which costs a copy. That of an all_to_all would link a large group's every pair."""
    root, dtype = signature.root, sources[0].dtype
    sent, expected = _counts_in(said[root or 0], session.size)
    sizes = tuple(count * dtype.itemsize for count in (sent if signature.kind == "scatter" else expected))
    if root is None:
        method = Method(exchanging.all_gather, (sizes,))
    elif signature.kind == "gather":
        method = Method(exchanging.gather, (sizes, root))
    else:
        inputs = sources if session.rank == root else []
        session.agree(signature, Method(exchanging.scatter, (sizes, root)), inputs, [flats[root]])
        return
    joined = pool.empty((sum(flat.size for flat in flats),), dtype)
    session.agree(signature, method, [sources[root or 0]], [joined])
    for flat, end in zip(flats, itertools.accumulate(flat.size for flat in flats), strict=True):
        flat[:] = joined[end - flat.size : end]


def _counts_in(signature: Signature, size: int) -> tuple[tuple[int, ...], ...]:
    """The elements that a rank sends to each rank, and those that it expects from each."""
    return signature.shapes or ((signature.shape or ()) * size,) * 2


def _most_sent(signatures: Sequence[Signature]) -> tuple[int, int]:
    """The most elements that any rank sends in all and in one part, provided that each expects what it is sent."""
    size = len(signatures)
    sent, expected = zip(*(_counts_in(each, size) for each in signatures), strict=True)
    for source, target in itertools.product(range(size), repeat=2):
        if sent[source][target] != expected[target][source]:
            raise MismatchError(
                f"{signatures[0].kind} differs between ranks: rank {source} sends {sent[source][target]} elements "
                f"to rank {target}, whose tensor for them holds {expected[target][source]}"
            )
    return int(max(map(sum, sent))), int(max(map(max, sent)))
