"""broadcast and broadcast_object. See `session.Kind` for the form of a call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagermesh.collectives.algorithms import broadcasting
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.calls import objects
from eagermesh.collectives.calls.fused_call import Leaves, Results, Transfer, run_buckets
from eagermesh.collectives.calls.session import OPENING_ONLY, Method, Session, Statement
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.calls.table import Collective, Moving, Options, Peers, Takes, define
from eagermesh.collectives.calls.values import Flavour, Result, checked_rank, take_text_too, take_to_move
from eagermesh.core import trees
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops.gradient import Call, Gradients, Namespace, Tensor
from eagermesh.core.ops.op import Spec
from eagermesh.core.ops.partial import NOTHING
from eagermesh.core.trees import CONTAINERS
from eagermesh.native import pool


def broadcast(session: Session, root: int, x: Any, out: Any) -> Any:
    root = checked_rank(root, session.size, "root")
    signature = Signature("broadcast", session.name, root=root)
    if x is None and session.rank == root:
        raise InvalidArgumentError("the root of a broadcast needs a value, not None; broadcast_object takes None")
    x = out if x is None else x
    if x is None:
        return _receive(session, root, session.exchange(signature, OPENING_ONLY))
    if isinstance(x, CONTAINERS):
        return _broadcast_container(session, signature, Leaves(x, take_text_too), out)
    value = take_to_move(x)
    result = Result(value.array.shape, value.array.dtype, out, value.array)
    _broadcast_array(session, signature._replace(flavour=value.flavour), value.array, result.array)
    return result.finish(value.like)


def broadcast_object(session: Session, root: int, x: Any, out: None) -> Any:
    root = checked_rank(root, session.size, "root")
    signature = Signature("broadcast_object", session.name, root=root)
    if session.rank == root:
        data = objects.encode(x)
        _broadcast_array(session, signature, data, np.empty_like(data))
    else:
        data = _receive(session, root, session.exchange(signature, OPENING_ONLY))
    return objects.decode(data, session.make_tensor)


def _method(signature: Signature, size: int) -> Method:
    return Method(broadcasting.broadcast, (signature.root, size))


def _roots_statement(session: Session, root: int | None, statements: Sequence[Statement] | None) -> Statement:
    assert statements and root is not None
    session.compare([statement.signature for statement in statements])
    return statements[root]


def _broadcast_array(session: Session, signature: Signature, array: Array, result: Array) -> None:
    signature = signature._replace(dtype=array.dtype, shape=array.shape)
    if statements := session.exchange(signature, _method(signature, array.nbytes), [array], [result]):
        _complete(session, _roots_statement(session, signature.root, statements), array, result)


def _complete(session: Session, stated: Statement, own: Array | None = None, result: Array | None = None) -> Array:
    """Carries on from an opening in which some ranks had no array to describe."""
    signature, attachment = stated
    assert signature.dtype is not None and signature.shape is not None
    size = math.prod(signature.shape) * signature.dtype.itemsize
    attached = choose(session.topology, size) is Algorithm.ATTACHED
    if not attached:
        session.expect_another_exchange()
    result = pool.empty(signature.shape, signature.dtype) if result is None else result
    if attached:
        result.reshape(-1)[:] = np.frombuffer(attachment, signature.dtype)
    else:
        session.agree(signature, _method(signature, size), [] if own is None else [own], [result])
    return result


def _receive(session: Session, root: int, statements: Sequence[Statement] | None) -> Any:
    stated = _roots_statement(session, root, statements)
    if not stated.signature.structure:
        return Flavour(stated.signature.flavour).restore(_complete(session, stated), session.make_tensor)
    forms, model = stated.signature.structure[1], _share_model(session, root, None)
    flavours, structure = trees.flatten_sorted(model)
    results = Results(forms)
    _broadcast_buckets(session, Signature("broadcast", session.name, root=root), forms, None, results)
    pairs = zip(map(Flavour, flavours), results.arrays, strict=True)
    return trees.unflatten(structure, (each.restore(array, session.make_tensor) for each, array in pairs), like=model)


def _share_model(session: Session, root: int, leaves: Leaves | None) -> Any:
    """Gives ranks that passed None the root's order of keys, and each leaf's flavour in place of the leaf."""
    session.expect_another_exchange()
    model = None
    if leaves and session.rank == root:
        flavours = [value.flavour for value in leaves.values] if leaves.values else [Flavour.ARRAY] * len(leaves.arrays)
        model = trees.unflatten(leaves.structure, flavours, like=leaves.container)
    model = broadcast_object(session, root, model, None)
    session.expect_another_exchange()
    return model


def _broadcast_container(session: Session, signature: Signature, leaves: Leaves, out: Any) -> Any:
    assert signature.root is not None
    results = Results(leaves.forms, leaves, out)
    described = signature._replace(structure=(leaves.skeleton, leaves.forms))
    if statements := session.exchange(described, OPENING_ONLY):
        _roots_statement(session, signature.root, statements)
        _share_model(session, signature.root, leaves)
    session.expect_another_exchange()
    _broadcast_buckets(
        session, signature, leaves.forms, leaves.arrays if session.rank == signature.root else None, results
    )
    return results.finish(leaves.like)


def _broadcast_buckets(
    session: Session, signature: Signature, forms: bytes, sources: list[Array] | None, results: Results
) -> None:
    def exchange(transfer: Transfer) -> None:
        assert transfer.target is not None
        inputs = [] if transfer.source is None else [transfer.source]
        session.agree(signature, _method(signature, transfer.target.nbytes), inputs, [transfer.target])

    run_buckets(session, forms, sources, results.arrays, exchange)


def _foresee(own: Sequence[Spec], rank: int, options: Options) -> Sequence[Spec]:
    return own if own or rank == options["root"] else [NOTHING]


def _gradient(xp: Namespace, peers: Peers, call: Call, options: Options, gs: list[Tensor]) -> Gradients:
    totals = peers.call("all_reduce", gs, op="sum")
    return [peers.only_on(options["root"], total, x) for total, x in zip(totals, call.inputs, strict=True)]


_FROM_ROOT = Moving(lambda rows, options: [rows[options["root"]]] * len(rows), _foresee)

define(
    Collective(
        broadcast,
        code=2,
        takes=Takes.TREE,
        options=("root",),
        only_root_gives=True,
        rules=_FROM_ROOT,
        gradient=_gradient,
    )
)
define(Collective(broadcast_object, code=9, takes=Takes.OBJECT, options=("root",), only_root_gives=True))
