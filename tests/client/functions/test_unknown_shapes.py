"""Array functions and methods on traced tensors whose lengths or rank are unknown."""

import operator

import numpy as np
import pytest

import eagermesh as em

ROWS = em.TensorSpec((None, 3))


def traced(f, *specs):
    return em.function(f, input_signature=list(specs))


def values(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


@pytest.mark.parametrize(("shape", "facts"), [((None, 3), ((None, 3), 2, None)), (None, (None, None, None))])
def test_what_is_unknown_is_none(shape, facts):
    seen = []
    traced(lambda x: seen.append((x.shape, x.ndim, x.size)) or x, em.TensorSpec(shape))(em.asarray(values(2, 3)))
    assert seen == [facts]


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: xp.zeros_like(x),
        lambda xp, x: xp.ones_like(x, dtype="int8"),
        lambda xp, x: xp.full_like(x, xp.sum(x)),
        lambda xp, x: x.T,
        lambda xp, x: xp.reshape(x, (-1,)),
        lambda xp, x: xp.linalg.trace(x),
        lambda xp, x: xp.unstack(x, axis=1)[2],
        lambda xp, x: xp.stack(xp.meshgrid(x[:, 0], x[0])),
        lambda xp, x: xp.stack(xp.broadcast_arrays(x[:, :1], x[0])),
        lambda xp, x: operator.iadd(x * 2, x[0]),
        lambda xp, x: operator.imul(x + 1, 3),
    ],
)
def test_one_trace_serves_every_length(f):
    function = traced(lambda x: f(em, x), ROWS)
    for rows in (1, 4):
        np.testing.assert_array_equal(
            function(em.asarray(values(rows, 3))).numpy(), f(np, values(rows, 3)), strict=True
        )
    assert function.trace_count == 1


def test_an_operator_in_place_cannot_grow_its_tensor():
    function = traced(lambda x, y: operator.iadd(x, y), ROWS, ROWS)
    with pytest.raises(em.InvalidArgumentError, match="broadcast"):
        function(em.asarray(values(1, 3)), em.asarray(values(4, 3))).numpy()


def test_ensure_shape_checks_when_it_runs():
    function = traced(lambda x: em.ops.ensure_shape(x, shape=(2, None)).T, em.TensorSpec())
    assert function(em.asarray(values(2, 5))).shape == (5, 2)
    with pytest.raises(em.InvalidArgumentError, match=r"\(3, 5\), which does not fit \(2, None\)"):
        function(em.asarray(values(3, 5))).numpy()


@pytest.mark.parametrize(
    ("f", "shape", "words"),
    [
        (len, (None, 3), "length along axis 0"),
        (list, None, "length along axis 0"),
        (lambda x: em.unstack(x, axis=1), (2, None), "length along axis 1"),
        (lambda x: x.T, None, "rank"),
        (lambda x: em.zeros(x.shape), (None, 3), "needs known lengths"),
        (lambda x: em.random.normal(x.shape), None, "needs known lengths"),
        (lambda x: em.arange(x.shape[0]), (None, 3), "needs known lengths"),
        (lambda x: em.reshape(x, (x.shape[0], 3, 1)), (None, 3), "needs known lengths"),
        (lambda x: em.broadcast_to(x[0], x.shape), (None, 3), "needs known lengths"),
    ],
)
def test_what_needs_an_unknown_length_says_so(f, shape, words):
    with pytest.raises(em.InvalidArgumentError, match=words):
        traced(f, em.TensorSpec(shape))(em.asarray(values(2, 3)))


@pytest.mark.parametrize("shape", [(2, 3), (None, 3), None])
@pytest.mark.parametrize(
    "read", [bool, float, operator.index, np.asarray, em.Tensor.numpy, em.Tensor.numpy_async, em.Tensor.debug_info]
)
def test_a_traced_tensor_has_no_value(read, shape):
    with pytest.raises(em.InvalidArgumentError, match="is traced and has no value yet"):
        traced(read, em.TensorSpec(shape))(em.asarray(values(2, 3)))


@pytest.mark.parametrize("shape", [3, "ab", (-1,), (2.0,), (True,), (1,) * 65])
def test_a_tensor_spec_refuses_what_is_no_shape(shape):
    with pytest.raises(em.InvalidArgumentError, match="None if unknown"):
        em.TensorSpec(shape)


def test_tensor_specs_are_values():
    assert {em.TensorSpec([None, np.int64(3)], np.float32), ROWS} == {ROWS}
    assert repr(ROWS) == "TensorSpec(shape=(None, 3), dtype='float32')"


@pytest.mark.filterwarnings("error")
def test_substitutes_for_unknown_lengths_draw_no_warnings():
    spread = em.function(lambda x: em.std(x) + em.mean(x), input_signature=[em.TensorSpec((None, 7), "float64")])
    assert float(spread(np.full((2, 7), 3.0))) == 3
