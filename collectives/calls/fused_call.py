"""Runs a collective on every leaf of a container, a bucket at a time."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagermesh.collectives.calls import fusion
from eagermesh.collectives.calls.session import Session
from eagermesh.collectives.calls.signature import skeleton_of
from eagermesh.collectives.calls.values import Destination, Value, take
from eagermesh.core import trees
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.native import pool


class Leaves:
    """A container, taken apart."""

    def __init__(self, container: Any, take_leaf: Callable[[Any], Value] = take) -> None:
        self.container = container
        self.arrays, self.structure = trees.flatten_sorted(container)
        self.skeleton = skeleton_of(self.structure)
        self.values: list[Value] | None = None  # unless all leaves were packed arrays already
        forms = fusion.describe(self.arrays, False)
        if forms is None:
            self.values = [take_leaf(leaf) for leaf in self.arrays]
            self.arrays = [value.array for value in self.values]
            forms = fusion.encode_forms((array.dtype, array.shape) for array in self.arrays)
        self.forms: bytes = forms

    def like(self, results: list[Array]) -> Any:
        leaves = map(Value.like, self.values, results) if self.values else iter(results)
        return trees.unflatten(self.structure, leaves, like=self.container)


class Results:
    """Where the leaves' results go: new arrays, or those of `out`."""

    def __init__(self, forms: bytes, source: Leaves | None = None, out: Any = None) -> None:
        self._out = out
        self._destinations: list[Destination] = []
        if source and out is not None:
            leaves, structure = trees.flatten_sorted(out)
            if skeleton_of(structure) != source.skeleton:
                raise InvalidArgumentError("out must be a container of the same structure as x")
            # A later bucket must not read what an earlier one wrote, as it would if an array stood there twice.
            safe = len(fusion.buckets_of(source.forms)) == 1 < len(leaves) or not _crossed(source.arrays, leaves)
            if fusion.describe(leaves, True) == forms and safe:
                self.arrays: list[Array] = leaves
                return
            self._destinations = [Destination(leaf) for leaf in leaves]
            for destination, (dtype, shape) in zip(self._destinations, fusion.decode_forms(forms), strict=True):
                if misfit := destination.misfit(shape, dtype):
                    raise InvalidArgumentError(f"a leaf of the result has {misfit}")
            memories = [memory for each in self._destinations if (memory := each.memory) is not None]
            if len(memories) == len(leaves) and not _crossed(source.arrays, memories):
                self.arrays = memories
                return
        self.arrays = fusion.allocate(forms)

    def finish(self, restore: Callable[[list[Array]], Any]) -> Any:
        for destination, array in zip(self._destinations, self.arrays, strict=False):
            destination.fill(array)
        return restore(self.arrays) if self._out is None else self._out


def _crossed(inputs: list[Array], outputs: list[Any]) -> bool:
    """Whether any two of the arrays overlap, other than a leaf and its own result in place."""
    spans = sorted(
        bounds
        for pair in zip(inputs, outputs, strict=True)
        for bounds in {np.lib.array_utils.byte_bounds(each) for each in pair if type(each) is np.ndarray and each.size}
    )
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))


class Transfer(NamedTuple):
    """One bucket's flat arrays, each None on a rank that has none."""

    source: Array | None
    target: Array | None


def run_buckets(
    session: Session,
    forms: bytes,
    sources: list[Array] | None,
    targets: list[Array] | None,
    exchange: Callable[[Transfer], None],
) -> None:
    buckets = fusion.buckets_of(forms)
    for number, (positions, dtype, length) in enumerate(buckets):
        if number:
            session.expect_another_exchange()
        ins, outs = (
            each if each is None or len(buckets) == 1 else [each[at] for at in positions] for each in (sources, targets)
        )
        source = target = None
        if len(positions) == 1:
            source, target = (each[0].reshape(-1) if each else None for each in (ins, outs))
        else:
            if ins is not None:
                fusion.pack(ins, source := pool.empty((length,), dtype))
            if outs is not None:
                kind = outs[0].dtype if outs else dtype
                target = source if source is not None and kind == dtype else pool.empty((length,), kind)
        exchange(Transfer(source, target))
        if len(positions) > 1 and outs and target is not None:
            fusion.unpack(target, outs)
