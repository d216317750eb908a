"""The methods that run without a Python frame take their arguments just as the Python methods do."""

import copy
import inspect
import itertools
import pickle
import pydoc
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest

from eagermesh.collectives.interface import Collectives
from eagermesh.collectives.state.tensor_support import active_trace
from eagermesh.native.loader import IS_NATIVE

METHODS = ["all_reduce", "reduce_scatter", "scan", "exscan", "broadcast"]
KEYWORDS = ["x", "op", "root", "out", "name", "timeout", "unknown", "".join(["o", "ut"])]  # the last is not interned


def echoing_group():
    group = Collectives(SimpleNamespace(state=None, messenger=None), lambda *request: ("issued", request))
    group._trace = lambda *request: ("traced", request)
    return group


def outcome(method, *arguments, **options):
    try:
        return method(*arguments, **options)
    except TypeError as error:
        return str(error)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("trace", "route"), [(None, "issued"), (object(), "traced")])
def test_any_spelling(name, trace, route):
    group, in_python = echoing_group(), inspect.unwrap(getattr(Collectives, name))
    token = active_trace.set(trace)
    try:
        assert getattr(group, name)(1)[0] == route
        for count, chosen in itertools.product(range(4), range(4)):
            for keywords in itertools.permutations(KEYWORDS, chosen):
                arguments, options = range(count), {keyword: f"the {keyword}" for keyword in keywords}
                expected = outcome(in_python, group, *arguments, **options)
                assert outcome(getattr(group, name), *arguments, **options) == expected
    finally:
        active_trace.reset(token)


@pytest.mark.parametrize("name", METHODS)
def test_the_usual_spelling_runs_no_frame(name):
    method, entered = getattr(echoing_group(), name), []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name))
    try:
        method(1, out=2, timeout=3)
    finally:
        sys.setprofile(None)
    assert (name not in entered) == IS_NATIVE


def test_the_method_passes_for_a_function():
    group, function = echoing_group(), Collectives.all_reduce
    assert copy.deepcopy(function) is function and pickle.loads(pickle.dumps(function)) is function
    assert weakref.WeakMethod(group.all_reduce)() == group.all_reduce
    assert inspect.getfile(group.all_reduce) == inspect.getfile(Collectives)
    assert inspect.getfullargspec(function).args == ["self", "x", "op"]
    assert repr(function).startswith("<function Collectives.all_reduce")


def test_a_mock_of_the_method_gets_the_group():
    group = echoing_group()
    with mock.patch.object(Collectives, "all_reduce", autospec=True) as mocked:
        group.all_reduce(1, "max")
    mocked.assert_called_once_with(group, 1, "max")


def test_help_shows_the_method():
    method = echoing_group().all_reduce
    assert method.__name__ == "all_reduce"
    assert list(inspect.signature(method).parameters) == ["x", "op", "out", "name", "timeout"]
    for subject in (method, Collectives):
        text = pydoc.plain(pydoc.render_doc(subject))
        assert "all_reduce(" in text and "Reduces `x` over all ranks" in text
