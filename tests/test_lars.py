"""Least-angle paths, against their defining conditions and scikit-learn."""

import pickle

import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard
from sklearn.linear_model import lars_path

import jaxshrink as js


def regression(rng, n=30, p=8):
    X = rng.normal(size=(n, p)).cumsum(1)
    return X, X[:, :3] @ [1, -2, 1.5] + rng.normal(size=n)


def design(rng, kind):
    X, y = regression(rng, *{"wide": (12, 40), "square": (20, 19)}.get(kind, ()))
    if kind == "redundant":
        X = np.column_stack([X, X[:, 0], -X[:, 2], X[:, 1] + X[:, 3], (X / X.std(0))[:, :3].mean(1)])
    elif kind == "ties":  # so few distinct values that columns tie, repeat and span each other
        X, y = rng.integers(0, 2, (8, 20)).astype(float), rng.permutation(8) % 2 * 1.0
        X = X[:, X.std(0) > 0]
    elif kind == "powers":
        X = rng.uniform(size=(30, 1)) ** np.arange(1, 7)
    elif kind == "exact":
        y = X[:, 1] - X[:, 5]
    return X, y


KINDS = "plain", "wide", "square", "redundant", "ties", "powers", "exact"


def correlations(X, y, fit):
    return (y - fit.predict(X)) @ (X - X.mean(0)) / X.std(0)


@pytest.mark.parametrize("method", ["lasso", "lar"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_conditions_hold_at_and_between_knots(kind, method):
    for seed in range(40 if kind == "ties" else 4):
        X, y = design(np.random.default_rng(seed), kind)
        path = js.lars(X, y, method)
        assert np.all(np.diff(path.lams) < 0) and path.lams[-1] == 0 and not path.coef[0].any()
        for lam in [*path.lams, *(0.3 * path.lams[1:] + 0.7 * path.lams[:-1])]:
            fit = path.at(lam)
            pull, moving, slack = correlations(X, y, fit), fit.coef != 0, 1e-9 * path.lams[0]
            signs = np.sign(fit.coef if method == "lasso" else pull)
            assert abs(pull).max() <= lam + slack
            assert_allclose(pull[moving], lam * signs[moving], rtol=0, atol=slack)
            assert_allclose(fit.deviance, np.sum((y - fit.predict(X)) ** 2), rtol=1e-8, atol=1e-16)
            assert fit.df == moving.sum() <= np.linalg.matrix_rank(X - X.mean(0))


@pytest.mark.parametrize("gap", [1e-6, 1e-9, 1e-11, 1e-12, 1e-14])
def test_nearly_equal_columns_trade_places(gap):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(40, 8))
        X[:, 3], y = X[:, 0] + gap * X[:, 3], X[:, :3].sum(1) + rng.normal(size=40)
        path = js.lars(X, y)
        for lam in np.geomspace(path.lams[0], 1e-3, 20):
            fit = path.at(lam)
            assert oracles.violation(X, y, fit.coef, fit.intercept, l1=lam) < 1e-6


def test_lasso_knots_are_those_of_scikit_learn(rng):
    X, y = regression(rng)
    alphas, _, coef = lars_path((X - X.mean(0)) / X.std(0), y - y.mean(), method="lasso")
    path = js.lars(X, y)
    assert any(step.startswith("-") for knot in path.steps for step in knot)
    assert_allclose(path.lams, 30 * alphas, atol=1e-9)
    assert_allclose(path.coef * X.std(0), coef.T, atol=1e-9)
    assert_array_equal(path.order, np.argsort((abs(coef) > 1e-12).argmax(1)))
    assert len(js.lars(X, y, "lar")) == 9


def test_tied_columns_enter_at_one_knot():
    basis, effects = hadamard(16).astype(float), np.array([1, -2, 0, 2, -1])
    path = js.lars(basis[:, 1:6], basis[:, 1:6] @ effects + basis[:, -1])
    assert_allclose(path.lams, [32, 16, 0])
    assert_allclose(path.coef, oracles.soft_threshold(effects, np.array([[2], [1], [0]])), rtol=1e-12)
    assert path.steps == [("+x1", "+x3"), ("+x0", "+x4"), ()]
    assert_array_equal(path.order, [1, 3, 0, 4])
    assert_allclose(path.fraction, [0, 1 / 3, 1])


@pytest.mark.parametrize("intercept", [True, False])
def test_weights_repeat_rows_and_units_do_not_matter(rng, intercept):
    X, y = regression(rng)
    weights, offset, units = rng.integers(0, 4, 30), rng.normal(size=30), np.geomspace(1e-90, 1e90, 8)
    plain = js.lars(X.repeat(weights, 0), y.repeat(weights), intercept=intercept)
    moved = (X + 1e6 * intercept) * units
    path = js.lars(moved, 1e-20 * (y + offset), weights=weights, offset=1e-20 * offset, intercept=intercept)
    assert_allclose(path.lams * 1e20, plain.lams, rtol=1e-6)
    assert_allclose(path.coef * units * 1e20, plain.coef, rtol=1e-6)
    centre, sd = oracles.spread(X, weights, intercept)
    assert_allclose(plain.lams[0], abs((weights * y) @ (X - centre) / sd).max())


def test_nothing_to_explain(rng):
    X, y = regression(rng)
    for path in (js.lars(X, np.full(30, 0.1)), js.lars(np.ones((30, 2)), y), js.lars(X[:1], y[:1])):
        assert_array_equal(path.lams, [0])
        assert not path.coef.any() and not len(path.order)


def test_it_is_a_path_that_prints_and_pickles(rng):
    X, y = regression(rng, p=3)
    frame = pd.DataFrame(X, columns=["a", "<b>", "c"])
    path = js.lars(frame, y)
    assert isinstance(path, js.Path) and isinstance(path[1], js.Fit) and len(path[:2]) == 2
    assert "+<b>" in repr(path) and "<b>" not in path._repr_html_()
    assert len(path.to_frame()) == len(path)
    assert_array_equal(pickle.loads(pickle.dumps(path)).predict(frame), path.predict(frame))
    assert not path.at(1e9).coef.any()
    with pytest.raises(js.InputError, match="lam"):
        path.at(-1)
    with pytest.raises(js.InputError, match="method"):
        js.lars(X, y, "stagewise")
