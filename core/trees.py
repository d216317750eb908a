"""Takes trees apart and puts them together again.

A *tree* is a dict, list or tuple of trees, or else a *leaf*, which is any other value. Its *structure* is what remains
when the leaves are taken out. A *path* is the keys and indices that lead from the root to a node.

`flatten` keeps each container's exact type and order, for a tree that stays in this process. `flatten_sorted`
is for a tree that several processes hold, and must list in one order however each of them built it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.foreign import metadata_of, with_metadata

MAX_DEPTH = 64
MAX_SHARED_DEPTH = 32  # of a tree that is sent to other ranks or saved

# What counts as a container in a tree that is sent or saved.
CONTAINERS = (list, tuple, Mapping)

# None for a leaf. A container has its type, its keys if it is a mapping, and its items' structures. It is hashable.
Structure: TypeAlias = tuple[type, tuple[Any, ...] | None, tuple["Structure", ...]] | None
Path: TypeAlias = tuple[Any, ...]

_NUMBERS = (int, float, complex, np.number, np.bool)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """None is a leaf, and so is any container that `is_leaf` accepts."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, is_leaf, leaves, 0)


def flatten_sorted(tree: Any) -> tuple[list[Any], Structure]:
    """Lists each mapping's leaves in the order of its keys, which must be text or integers.

    A subclass counts as its plain type, unless it is a named tuple. None counts as a container with nothing in it.
    """
    leaves: list[Any] = []
    return leaves, _flatten_sorted(tree, leaves, 0)


def unflatten(structure: Structure, leaves: Iterable[Any], like: Any = None) -> Any:
    """`like` is a tree that `flatten_sorted` took apart. The new dicts get its order of keys, and its metadata."""
    return _unflatten(structure, iter(leaves), like)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """Its leaves in the structure's order, or None if it differs by more than key order, or lists for tuples."""
    if structure is None:
        return None if _is_container(tree) else [tree]
    _, keys, children = structure
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        tree = [tree[key] for key in keys]
    elif keys is not None or not isinstance(tree, list | tuple) or len(tree) != len(children):
        return None
    leaves = []
    for child, item in zip(children, tree, strict=True):
        if (found := leaves_like(child, item)) is None:
            return None
        leaves += found
    return leaves


def nodes(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, Structure]]:
    """Each node of a structure with its path. A container comes before its items."""
    yield path, structure
    if structure is not None:
        _, keys, children = structure
        for key, child in zip(keys or range(len(children)), children, strict=True):
            yield from nodes(child, (*path, key))


def walk(tree: Any, depth: int = 0) -> Iterator[Any]:
    """Each leaf, whatever the keys are. It stops at the limit of nesting, and leaves the refusal to what sends it."""
    if not isinstance(tree, CONTAINERS):
        yield tree
    elif depth <= MAX_SHARED_DEPTH:
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from walk(item, depth + 1)


def _make_container(kind: Any, keys: Sequence[Any] | None, items: list[Any]) -> Any:
    if keys is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    mapping = {}
    with contextlib.suppress(TypeError):  # A subclass whose constructor needs arguments becomes a plain dict.
        mapping = kind()
    for key, item in zip(keys, items, strict=True):
        mapping[key] = item
    return mapping


def is_array_of_numbers(tree: Any) -> bool:
    """Whether it is a number, or rectangular lists or plain tuples of numbers that one dtype holds exactly."""
    level, outer_rows = [tree], set[int]()
    for _ in range(MAX_DEPTH):
        if not level or not set(map(type, level)) <= {list, tuple}:
            break
        if len(set(map(len, level))) > 1 or not outer_rows.isdisjoint(map(id, level)):
            return False
        outer_rows.update(map(id, level))
        level = list(itertools.chain.from_iterable(level))
    kinds = set(map(type, level))
    if not all(issubclass(kind, _NUMBERS) for kind in kinds):
        return False
    if not any(issubclass(kind, int | np.integer) for kind in kinds):
        return True
    array = np.asarray(level)
    return array.dtype.kind in "biu" or all(
        int(number) == held
        for number, held in zip(level, array.tolist(), strict=True)
        if isinstance(number, int | np.integer)
    )


def _is_container(tree: Any) -> bool:
    return isinstance(tree, dict | list) or type(tree) is tuple or (isinstance(tree, tuple) and hasattr(tree, "_make"))


def _too_deep(limit: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"containers are nested past the limit of {limit} levels, or hold themselves")


def _flatten(tree: Any, is_leaf: Callable[[Any], bool] | None, leaves: list[Any], depth: int) -> Structure:
    if not _is_container(tree) or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return None
    if depth == MAX_DEPTH:
        raise _too_deep(MAX_DEPTH)
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    return type(tree), keys, tuple([_flatten(item, is_leaf, leaves, depth + 1) for item in items])


def _flatten_sorted(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if tree is None:
        return NoneType, None, ()
    if not isinstance(tree, CONTAINERS):
        leaves.append(tree)
        return None
    if depth == MAX_SHARED_DEPTH:
        raise _too_deep(MAX_SHARED_DEPTH)
    kind: type
    if isinstance(tree, Mapping):
        kind, keys = dict, _sorted_keys(tree)
        items = [tree[key] for key in keys]
    else:
        kind = list if isinstance(tree, list) else type(tree) if hasattr(tree, "_make") else tuple
        keys, items = None, list(tree)
    if set(map(type, items)) == {np.ndarray}:  # A model's hundreds of gradients are taken without a call for each.
        leaves += items
        return kind, keys, (None,) * len(items)
    return kind, keys, tuple([_flatten_sorted(item, leaves, depth + 1) for item in items])


def _sorted_keys(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    if set(map(type, mapping)) == {str}:
        return tuple(sorted(mapping))
    for key in mapping:
        if not isinstance(key, str | int):
            raise InvalidArgumentError(f"a container's keys must be text or integers, not {key!r:.80}")
    keys = (str.__str__(key) if isinstance(key, str) else int(key) for key in mapping)
    return tuple(sorted(keys, key=lambda key: (isinstance(key, str), key)))


def _unflatten(structure: Structure, leaves: Iterator[Any], like: Any) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    if kind is NoneType:
        return None
    if not any(children):
        items = list(itertools.islice(leaves, len(children)))
    elif like is None:
        items = [_unflatten(child, leaves, None) for child in children]
    else:
        models = like if keys is None else [like[key] for key in keys]
        items = [_unflatten(child, leaves, model) for child, model in zip(children, models, strict=True)]
    container = _make_container(kind, keys, items)
    if like is None or keys is None:
        return container
    ordered = dict.fromkeys(like) | container
    return ordered if type(like) is dict else with_metadata(ordered, metadata_of(like))
