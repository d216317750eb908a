"""A graph as users' passes and collected metadata show it. It is public and stays put, while Node may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from eagermesh.client.functions.rendering import debug_string, graphviz
from eagermesh.core.dtypes import DType
from eagermesh.core.graph import Dataflow, Edge, Node
from eagermesh.core.ops import Scalar
from eagermesh.core.ops_attrs import decode_attrs
from eagermesh.core.ops_partial import plain


class Output(NamedTuple):
    """One output of the node with this name."""

    node: str
    number: int


@dataclass(frozen=True, eq=False)
class NodeView:
    """A node as it was when it was listed."""

    name: str
    op: str
    attrs: Mapping[str, Any]
    inputs: tuple[Output | Scalar, ...]
    after: tuple[str, ...]
    device: str | None
    outputs: tuple[Output, ...]
    shapes: tuple[tuple[int | None, ...] | None, ...]
    dtypes: tuple[DType | None, ...]
    bodies: tuple["GraphView", ...]


class GraphView:
    def __init__(self, name: str, flow: Dataflow) -> None:
        self._name, self._flow = name, flow

    @property
    def name(self) -> str:
        return self._name

    @property
    def nodes(self) -> tuple[NodeView, ...]:
        return tuple(map(view_of, self._flow.nodes))

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(map(_output, self._flow.outputs))

    def debug_string(self) -> str:
        return debug_string(self._name, self._flow)

    def to_graphviz(self) -> str:
        return graphviz(self._name, self._flow)

    def __repr__(self) -> str:
        return f"<graph {self._name!r} of {len(self._flow.nodes)} nodes>"


def view_of(node: Node) -> NodeView:
    return NodeView(
        name=node.name,
        op=node.op,
        attrs=MappingProxyType(decode_attrs(node.attrs)),
        inputs=tuple(_output(x) if isinstance(x, Edge) else x for x in node.inputs),
        after=tuple(earlier.name for earlier in node.after),
        device=node.homes[0] if node.homes else None,
        outputs=tuple(map(_output, node.edges)),
        shapes=tuple(plain(spec).shape for spec in node.specs),
        dtypes=tuple(spec.dtype for spec in node.specs),
        bodies=tuple(GraphView(f"{node.name}/{i}", body) for i, body in enumerate(node.bodies)),
    )


def _output(edge: Edge) -> Output:
    return Output(edge.node.name, edge.number)
