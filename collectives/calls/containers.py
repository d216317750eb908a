"""Nested dicts, lists and tuples of values.

A *skeleton* is a container without its leaves, with keys in sorted order, so that leaves pair by key.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from eagermesh.core.errors import InvalidArgumentError

DEEPEST_NESTING = 32

# LEAF, None, or (kind, keys, children), in which the keys of a sequence are ()
Skeleton: TypeAlias = Any
LEAF = 0

CONTAINERS = (list, tuple, Mapping)


def _kind(container: object) -> str:
    return "dict" if isinstance(container, Mapping) else "list" if isinstance(container, list) else "tuple"


def _sorted_keys(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    if set(map(type, mapping)) == {str}:
        return tuple(sorted(mapping))
    for key in mapping:
        if not isinstance(key, str | int):
            raise InvalidArgumentError(f"a container's keys must be text or integers, not {key!r:.80}")
    keys = (str.__str__(key) if isinstance(key, str) else int(key) for key in mapping)
    return tuple(sorted(keys, key=lambda key: (isinstance(key, str), key)))


def flatten(x: Any, leaves: list[Any], depth: int = 0) -> Skeleton:
    """Appends the leaves."""
    if x is None:
        return None
    if not isinstance(x, CONTAINERS):
        leaves.append(x)
        return LEAF
    if depth == DEEPEST_NESTING:
        raise InvalidArgumentError(f"containers may nest {DEEPEST_NESTING} deep, and may not hold themselves")
    keys = _sorted_keys(x) if isinstance(x, Mapping) else ()
    items = [x[key] for key in keys] if isinstance(x, Mapping) else x
    if set(map(type, items)) == {np.ndarray}:
        leaves += items
        return _kind(x), keys, (LEAF,) * len(items)
    return _kind(x), keys, tuple(flatten(item, leaves, depth + 1) for item in items)


def rebuild(model: Any, skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    """A container like the model, in the model's order of keys, with other leaves."""
    if not skeleton:
        return None if skeleton is None else next(leaves)
    kind, keys, children = skeleton
    if children.count(LEAF) == len(children):
        items = list(itertools.islice(leaves, len(children)))
    else:
        models = [model[key] for key in keys] if kind == "dict" else model
        items = [rebuild(its_model, child, leaves) for its_model, child in zip(models, children, strict=True)]
    if kind == "dict":
        return dict.fromkeys(model) | dict(zip(keys, items, strict=True))
    return items if kind == "list" else getattr(type(model), "_make", tuple)(items)


def entries(skeleton: Skeleton, path: str = "x") -> Iterator[tuple[str, str | None]]:
    """Each place in a container, with what is there. A leaf gives None, for the caller to describe."""
    if not skeleton:
        yield path, "None" if skeleton is None else None
        return
    kind, keys, children = skeleton
    yield path, f"a {kind}"
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from entries(child, f"{path}[{key!r}]")
