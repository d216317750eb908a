"""Pairs the variables of `restore(into=)` with what was saved in their places."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from eagermesh.client.checkpoint.flattening import Path, key_node, label_of, place_of
from eagermesh.client.checkpoint.manifest import Manifest
from eagermesh.client.checkpoint.snapshots import variables_in
from eagermesh.client.distributed.parallel_device import ParallelDevice
from eagermesh.client.state.variable import Variable
from eagermesh.core.errors import InvalidArgumentError, MismatchError

_MAX_NAMES_SHOWN = 8


class Target(NamedTuple):
    variable: Variable
    path: Path
    place: Any  # the node there in the saved tree
    tensor: Any  # the node of its value, of the kind "tensor", "sharded" or "parallel"


def targets_in(into: Any, tree: Any, manifest: Manifest) -> list[Target]:
    """Each variable once. It refuses unless every one has a saved value that fits."""
    if not _has_variables(into):
        raise InvalidArgumentError(
            "into must be a Variable, or hold some in dicts, lists and tuples as the saved tree does, but this "
            f"{type(into).__name__} has none; tensors and arrays cannot be restored into, so take those from "
            "the result's tree"
        )
    targets: dict[int, Target] = {}
    for variable, path, node in _paired(into, tree, (), manifest.step):
        target = Target(variable, path, node, _fitting(variable, path, node, manifest))
        first = targets.setdefault(id(variable), target)
        if first.place is not node:
            raise MismatchError(
                f"into has one variable at {place_of(first.path)} and {place_of(path)}, but step {manifest.step} has "
                "a value for each; leave one place out of into"
            )
    return list(targets.values())


def _has_variables(tree: Any) -> bool:
    return next(variables_in(tree), None) is not None


def _paired(value: Any, node: Any, path: Path, step: int) -> Iterator[tuple[Variable, Path, Any]]:
    """The saved tree bounds the depth, even if `value` holds itself."""
    if isinstance(value, Variable):
        yield value, path, node
        return
    saved: dict[str, Any] = {}
    match node:
        case ["dict", pairs, *_] if isinstance(value, Mapping):
            saved = {label_of(key): item for key, item in pairs}
        case ["list" | "tuple", items] if not isinstance(value, Mapping):
            saved = {str(index): item for index, item in enumerate(items)}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if _has_variables(item):
            label = label_of(key_node(key, path)) if isinstance(value, Mapping) else str(key)
            if label not in saved:
                shown = ", ".join(map(repr, list(saved)[:_MAX_NAMES_SHOWN])) + ", ..." * (len(saved) > _MAX_NAMES_SHOWN)
                raise MismatchError(
                    f"into has {place_of((*path, label))}, which step {step} lacks: {place_of(path)} there holds "
                    f"{shown or 'no such items'}; give into the saved tree's structure, or a part of it"
                )
            yield from _paired(item, saved[label], (*path, label), step)


def _fitting(variable: Variable, path: Path, node: Any, manifest: Manifest) -> Any:
    match node:
        case ["variable", tensor, _]:
            pass
        case ["array" | "torch", name]:
            tensor = ["tensor", name, None]
        case ["tensor" | "sharded" | "parallel", *_]:
            tensor = node
        case _:
            raise MismatchError(
                f"into has a variable at {place_of(path)}, where step {manifest.step} has no array, tensor or "
                "variable; leave it out of into"
            )
    names = set(_names_in(tensor))
    for spec in map(manifest.spec_of, names):
        if spec != variable.spec:
            raise MismatchError(
                f"into has a variable of {variable.spec} at {place_of(path)}, where step {manifest.step} has {spec}; "
                "leave it out of into, and assign() it from the result's tree"
            )
    if isinstance(variable.device, ParallelDevice):
        return tensor
    if len(names) > 1:
        raise MismatchError(
            f"step {manifest.step} has a value for each component of a parallel device at {place_of(path)}, so into "
            f"needs a variable on one, not on {variable.device}"
        )
    return ["tensor", names.pop(), None]


def _names_in(tensor: Any) -> Iterator[str]:
    if tensor[0] == "parallel":
        for part in tensor[1]:
            yield from _names_in(part)
    else:
        yield tensor[1]
