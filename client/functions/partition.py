"""Splits a graph into stages: runs of nodes on one task, and the single nodes that the client must issue."""

import dataclasses
from dataclasses import dataclass, field

from eagermesh.client.tracing import task_of
from eagermesh.core.graph import CONSTANT, PLACEHOLDER, Dataflow, Edge, Node

CLIENT = "client"
TRANSFER = "transfer"


@dataclass(eq=False)
class Stage:
    task: str  # or CLIENT
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Edge] = field(default_factory=list)
    outputs: list[Edge] = field(default_factory=list)

    def as_flow(self) -> Dataflow:
        """For people to read: each input from another task is a transfer."""
        standing: dict[Edge, Edge] = {}
        for edge in self.inputs:
            moves = self.task not in (CLIENT, task_of(edge.home))
            name = edge.node.name + (f":{edge.number}" if edge.number else "")
            standing[edge] = Edge(Node(name, TRANSFER if moves else PLACEHOLDER, [], "", [edge.spec], [edge.home]), 0)
        inputs = [edge.node for edge in standing.values()]
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copy = copies[node] = dataclasses.replace(
                node,
                inputs=[standing[x] if isinstance(x, Edge) else x for x in node.inputs],
                after=[copies[earlier] for earlier in node.after if earlier in copies],
            )
            standing.update(zip(node.edges, copy.edges, strict=True))
        return Dataflow([*inputs, *copies.values()], inputs, [standing[edge] for edge in self.outputs])


def partition(flow: Dataflow) -> list[Stage]:
    """Each stage needs only earlier ones, so no two can wait for each other.

    A node joins its task's latest stage, unless it needs a later one.
    """
    stages: list[Stage] = []
    latest: dict[str, int] = {}
    place_of: dict[Node, int] = {}
    for node in flow.nodes:
        needed = max((place_of[source] for source in node.sources), default=-1)
        if node.op in (PLACEHOLDER, CONSTANT):
            place_of[node] = needed
            continue
        task = _task_for(node)
        if task == CLIENT or latest.get(task, -1) < max(needed, 0):
            latest[task] = len(stages)
            stages.append(Stage(task))
        place_of[node] = latest[task]
        stages[latest[task]].nodes.append(node)
    wanted = set(flow.outputs)
    for stage in reversed(stages):
        own = set(stage.nodes)
        used = (x for node in stage.nodes for x in node.inputs if isinstance(x, Edge) and x.node not in own)
        stage.inputs = list(dict.fromkeys(used))
        stage.outputs = [edge for node in stage.nodes for edge in node.edges if edge in wanted]
        wanted.update(stage.inputs)
    return stages


def _task_for(node: Node) -> str:
    working = [node, *(each for body in node.bodies for each in body.walk() if each.op != PLACEHOLDER)]
    tasks = {task_of(home) for home in {home for each in working for home in each.homes}}
    return tasks.pop() if len(tasks) == 1 and not any(each.action for each in working) else CLIENT
