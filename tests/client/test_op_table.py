import inspect
import itertools
import operator
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

import eagermesh as em
from eagermesh.core.dtypes import DTYPES
from eagermesh.core.ops import Op
from eagermesh.core.ops_table import OPS
from tests.workers import LOCAL, T1, assert_same, cluster, ctx  # noqa: F401

SCALARS = [True, 3, -2, 0.5, 1 - 2j]
UNARY = [([(2, 3)], {}), ([()], {}), ([(0, 2)], {})]
BINARY = [([(2, 3), (3,)], {}), ([(), ()], {}), ([(2, 3), (2,)], {})]
BINARY += [(pair, {}) for scalar in SCALARS for pair in ([(3,), scalar], [scalar, (3,)])]
REDUCING = [([(2, 3, 4)], {"axis": axis, "keepdims": keep}) for axis in (None, -1, (0, 2), 3) for keep in (False, True)]
REDUCING += [([()], {}), ([(0, 2)], {"axis": 0}), ([(0, 2)], {"axis": 1})]
KEYS = [(1,), (1, -1), (slice(None, None, -2), None), (..., slice(1, 9)), (), (5,), (0, 0, 0)]

# For each op, its operands (a tuple is an array's shape) and attributes. Some are ones that NumPy refuses.
CASES = {
    **dict.fromkeys(["abs", "exp", "identity", "log", "negative", "positive", "sqrt", "tanh"], UNARY),
    **dict.fromkeys(["add", "divide", "maximum", "minimum", "multiply", "pow", "subtract"], BINARY),
    **dict.fromkeys(["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"], BINARY),
    **dict.fromkeys(["argmax", "max", "mean", "min"], REDUCING),
    "sum": [*REDUCING, ([(2, 3)], {"dtype": em.complex128})],
    "where": [([(2, 1), (3,), other], {}) for other in [(2, 3), (2,), *SCALARS]],
    "matmul": [
        (list(shapes), {})
        for shapes in itertools.product([(), (3,), (2, 3), (4, 1, 2, 3), (2, 0)], [(3,), (3, 2), (5, 3, 1), (0, 2)])
    ],
    "astype": [([(2, 3)], {"dtype": dtype}) for dtype in (em.bool, em.int64, em.bfloat16, em.complex64)],
    "reshape": [([(2, 3)], {"shape": shape}) for shape in [(6,), (-1, 2), (1, 6, 1), (4,), (-1, -1)]],
    "permute_dims": [([(2, 3, 4)], {"axes": axes}) for axes in [(2, 0, 1), (0, -1, 1), (0, 0, 1), (0, 1)]],
    "concat": [([(2, 3), other], {"axis": axis}) for other in [(0, 3), (2, 1), (3,)] for axis in (0, -1, None, 2)],
    "getitem": [([(4, 3)], {"key": key}) for key in KEYS],
    "setitem": [([(4, 3), value], {"key": key}) for key in KEYS for value in [(), (3,), 1]],
}


def _setitem(x, value, key):
    x = x.copy()
    x[key] = value
    return x


REFERENCES = {
    "identity": lambda x: x,
    "astype": lambda x, dtype: x.astype(dtype),
    "concat": lambda *xs, axis: np.concat(xs, axis=axis),
    "getitem": lambda x, key: x[key],
    "setitem": _setitem,
}


@pytest.fixture(params=[LOCAL, T1])
def device(request, ctx):  # noqa: F811
    with em.device(request.param), warnings.catch_warnings(action="ignore"):
        yield request.param


def sample(rng, shape, dtype):
    values = rng.permutation(int(np.prod(shape))).reshape(shape)
    if dtype.kind == "b":
        return np.asarray(values % 2 == 0)
    if dtype.kind in "iu":
        return values.astype(dtype)
    return np.asarray(values * (0.75 + 0.5j if dtype.kind == "c" else 0.75) - 1).astype(dtype)


def test_every_op_follows_numpy(device):
    assert CASES.keys() == OPS.keys()
    rng = np.random.default_rng(0)
    dtype_pairs = [*zip(DTYPES, DTYPES, strict=True), (em.int8, em.uint8), (em.int64, em.float32), (em.bool, em.int16)]
    for name, cases in CASES.items():
        results = []
        for (operands, attrs), dtypes in itertools.product(cases, dtype_pairs):
            arrays = [sample(rng, x, dtypes[i % 2]) if type(x) is tuple else x for i, x in enumerate(operands)]
            tensors = [em.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]
            try:
                expected = (REFERENCES.get(name) or getattr(np, name))(*arrays, **attrs)
            except (ValueError, TypeError, IndexError, OverflowError):
                with pytest.raises(em.InvalidArgumentError, match=name):
                    getattr(em.ops, name)(*tensors, **attrs)
            else:
                results.append((getattr(em.ops, name)(*tensors, **attrs), expected))
        assert results
        for result, expected in results:
            assert result.device == device
            assert_same(result, expected)


def test_each_function_runs_its_own_op(device):
    x, y = np.array([[1.5, 2.0], [7.0, 4.0]]), np.array([[3.0, 2.0], [0.5, 6.0]])
    special = {"astype": (x, em.int8), "concat": ([x, y],), "permute_dims": (x, (1, 0)), "reshape": (x, (4,))}
    special["where"] = (x > y, x, y)
    for name in OPS.keys() - {"identity", "getitem", "setitem"}:
        function = getattr(em, name)
        arguments = special.get(name) or ((x, y) if "x2" in inspect.signature(function).parameters else (x,))
        options = {"axis": 1, "keepdims": True} if name in ("argmax", "max", "mean", "min", "sum") else {}
        assert_same(function(*arguments, **options), getattr(np, name)(*arguments, **options))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "lt", "le", "gt", "ge", "eq", "ne"])
def test_operators_take_tensors_arrays_and_scalars_on_either_side(device, name):
    apply = getattr(operator, name)
    x, y = np.array([[1, 2], [7, 4]], "f4"), np.array([[3, 2], [0.5, 6]], "f4")
    assert_same(apply(em.asarray(x), em.asarray(y)), apply(x, y))
    for other in [y, y.tolist()] + ([] if name == "matmul" else [3, 4.0, np.float64(4), np.int8(3)]):
        assert_same(apply(em.asarray(x), other), apply(x, other))
        assert_same(apply(other, em.asarray(x)), apply(other, x))


def test_unary_operators_and_transposes(device):
    x = np.arange(24.0).reshape(2, 3, 4) - 9
    for apply in (operator.neg, operator.pos, abs, lambda a: a.mT, lambda a: a[0].T):
        assert_same(apply(em.asarray(x)), apply(x))


def test_scalars_keep_their_exact_values(device):
    x = np.array([1.0, -3.0])
    for scalar in (0.1, 5e-324, float("inf"), float("nan"), 2**70, complex(0.1, float("-inf"))):
        assert_same(em.asarray(x) * scalar, x * scalar)
    assert np.signbit((em.asarray(x) * -0.0).numpy()).tolist() == [True, False]
    small = em.asarray([1, 2], dtype=em.int8)
    assert_same(small + 100, np.array([101, 102], "i1"))
    with pytest.raises(em.InvalidArgumentError, match="300 out of bounds for int8"):
        small + 300


def test_basic_indexing_follows_numpy(device):
    x = np.arange(60).reshape(3, 4, 5)
    tensor = em.asarray(x)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(np_st.basic_indices(x.shape, allow_newaxis=True), st.integers(-9, -1))
    def check(key, value):
        assert_same(tensor[key], x[key])
        changed = em.asarray(tensor, copy=True)
        changed[key] = value
        assert_same(changed, _setitem(x, value, key))

    check()
    assert_same(tensor[np.int64(1), np.int8(1) :], x[1, 1:])


@pytest.mark.parametrize("key", [[0, 1], ([0], [1]), True, 1.0, "a", np.array([0, 1]), slice(0.5)])
def test_other_indices_are_refused(key):
    with pytest.raises(em.InvalidArgumentError):
        em.asarray(np.eye(2))[key]


def test_errors_name_the_op_and_its_operands():
    x = em.asarray(np.ones((2, 3), "f4"))
    with pytest.raises(em.InvalidArgumentError, match=r"matmul\(float32\[2, 3\], float32\[2, 3\]\).*3 columns.*2 rows"):
        x @ x
    with pytest.raises(IndexError, match="out of bounds"):
        x[2]
    with pytest.raises(em.InvalidArgumentError, match="add"):
        em.ops.add(x, x, x)
    with pytest.raises(AttributeError, match="no op named 'eval'"):
        em.ops.eval(x)


def test_an_op_may_have_several_outputs(monkeypatch):
    op = Op("divmod", lambda xp, x1, x2: xp.divmod(x1, x2), lambda op, operands, attrs: (operands[0], operands[0]))
    monkeypatch.setitem(OPS, "divmod", op)
    server = em.Server(em.ServerDef({"worker": ["127.0.0.1:0"]}, "worker", 0))
    with server, em.connect({"worker": [server.address]}), em.device("/task:0"):
        quotient, remainder = em.ops.divmod(em.asarray([7, 9]), em.asarray([2, 5]))
        assert_same(quotient, [3, 1])
        assert_same(remainder, [1, 4])
