import re

import numpy as np

import eagermesh as em

X = np.array([0.5, -1.25, 3.0])


@em.register_op(rule=lambda x, note: (x.shape, x.dtype))
def noted_for_rendering(x, note):
    return x


def graphs_of(python):
    with em.collect_graphs() as metadata:
        em.function(python)(em.asarray(X))
    (run,) = metadata.runs
    return run


def test_each_call_in_the_block_is_collected():
    @em.function
    def f(x):
        em.cos(x)
        return em.sin(x)

    x = em.asarray(X)
    f(x)
    with em.collect_graphs() as outer:
        f(x)
        with em.collect_graphs() as inner:
            f(x)
    f(x)
    assert (len(outer.runs), len(inner.runs)) == (2, 1)
    (run,) = inner.runs
    (part,) = run.partitions
    ops = [[node.op for node in graph.nodes[1:]] for graph in (run.before, run.after, part)]
    assert (run.name, ops) == ("f", [["cos", "sin"], ["sin"], ["sin"]])
    assert str(x.device).startswith(part.name)


def test_the_debug_string():
    def scaled(x):
        return em.flip(x * 2.0, axis=0)

    text = graphs_of(scaled).before.debug_string()
    assert "test_rendering.py:" in text
    assert re.sub(r"  #.*", "", text).replace(str(em.asarray(X).device), "here").splitlines() == [
        "scaled(",
        "    placeholder_0: float64[3] on here,",
        ") {",
        "  multiply_0 = multiply(placeholder_0, 2.0) -> float64[3] on here",
        "  flip_0 = flip(multiply_0, axis=0) -> float64[3] on here",
        "  return flip_0",
        "}",
    ]


def test_control_edges_and_bodies_are_shown():
    v = em.Variable(X)
    graph = graphs_of(lambda x: [v.assign(x), v.assign(em.cond(x[0] > 0, lambda: em.sin(x), lambda: x))]).before
    assert re.search(r"then\(.*sin_0 = .*else\(.*after variable_update_0", graph.debug_string(), re.DOTALL)
    dot = graph.to_graphviz()
    assert dot.count("style=dashed") == sum(len(node.after) for node in graph.nodes) > 0
    assert 'label="cond_0: then"' in dot


def test_users_text_stays_text():
    def f(x):
        return em.ops.noted_for_rendering(x, note='"]; wrong -> wrong [label="')

    f.__name__ = 'wrong "name" &lt; C:\\New\n\udcff\\'
    graph = graphs_of(f).after
    dot = graph.to_graphviz()
    assert r'label="wrong \"name\" &amp;lt; C:\\New\\n\\udcff\\";' in dot
    unquoted = re.sub(r'"(\\.|[^"\\])*"', "", dot)
    assert "wrong" not in unquoted and '"' not in unquoted
    assert graph.debug_string().splitlines()[0] == 'wrong "name" &lt; C:\\New\\n\\udcff\\('
