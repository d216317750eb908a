"""Objects that a tree holds in several places, such as tied weights, which must be restored as one object."""

from collections.abc import Mapping
from typing import Any

from eagermesh.client.checkpoint.flattening import METADATA_LABEL, Path, label_of


def with_ties(node: Any, path: Path, ties: Mapping[Path, Path], first_nodes: dict[Path, Any]) -> Any:
    """A copy of the node at that path, in which places that held one object hold one node.

    `first_nodes` collects the node of each place, and is shared by trees that may be tied to one another.
    """
    first = ties.get(path, path)
    if first not in first_nodes:
        match node:
            case ["dict", pairs, *metadata]:
                pairs = [[key, with_ties(item, (*path, label_of(key)), ties, first_nodes)] for key, item in pairs]
                metadata = [with_ties(each, (*path, METADATA_LABEL), ties, first_nodes) for each in metadata]
                node = ["dict", pairs, *metadata]
            case ["list" | "tuple" as kind, items]:
                node = [kind, [with_ties(item, (*path, str(n)), ties, first_nodes) for n, item in enumerate(items)]]
        first_nodes[first] = node
    return first_nodes[first]
