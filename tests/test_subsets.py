"""Subset searches, against brute force."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard

import jaxshrink as js
from jaxshrink.selection import exhaustive

METHODS = "exhaustive", "forward", "backward"


def regression(rng, n=40, p=6):
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, 2 + X @ (rng.normal(size=p) / 2) + rng.normal(size=n)


def least_squares(X, y, columns):
    """The intercept and coefficients, and the RSS, which is infinite if the columns are dependent."""
    A = np.column_stack([np.ones(len(y)), X[:, list(columns)]])
    params, _, rank, _ = np.linalg.lstsq(A, y, rcond=1e-11)
    return params, np.sum((y - A @ params) ** 2) if rank == A.shape[1] else np.inf


def ranked(X, y, size, forced=()):
    """The RSS and columns of every subset of independent columns, the best first."""
    candidates = (c for c in itertools.combinations(range(X.shape[1]), size) if set(forced) <= set(c))
    return sorted(entry for c in candidates if (entry := (least_squares(X, y, c)[1], c))[0] < np.inf)


def awkward(rng, kind):
    X, y = regression(rng, n=7 if kind == "wide" else 30, p=8)
    if kind == "redundant":
        X[:, 1], X[:, 4], X[:, 6] = X[:, 7], X[:, 0] - 2 * X[:, 2] + 5, 0.1
    elif kind == "nearly parallel":
        X[:, 3], X[:, 5] = X[:, 0] + 1e-6 * (y + X[:, 3]), X[:, 1] + 1e-2 * X[:, 5]
    elif kind == "dummies":
        X = np.hstack([np.eye(4)[rng.permutation(30) % 4] for _ in range(2)])
    elif kind == "powers":
        X = rng.uniform(size=(30, 1)) ** np.arange(1, 9)
    elif kind == "dominant":
        y = y + 1e8 * (X[:, 2] - X[:, 5])
    return X, y


@pytest.mark.parametrize("kind", ["plain", "wide", "redundant", "nearly parallel", "dummies", "powers", "dominant"])
@pytest.mark.parametrize("seed", range(3))
def test_exhaustive_search_finds_the_best_and_the_runners_up(kind, seed):
    X, y = awkward(np.random.default_rng(seed), kind)
    forced = (0,) * (seed == 2)
    truth = [found for size in range(9) if (found := [rss for rss, _ in ranked(X, y, size, forced)])]
    for max_size, extra in itertools.product((1, 2, 3, 4, None), (0, 2)):
        result = js.subsets(X, y, max_size=max_size, runners_up=extra, force=forced)
        expected = truth[: (max_size or 8) + 1 - len(forced)]
        assert_array_equal(result.sizes, np.arange(len(expected)) + len(forced))
        assert_allclose(result.rss, [found[0] for found in expected], rtol=1e-6, atol=1e-15)
        assert_allclose(np.sum((y - result.predict(X)) ** 2, axis=1), result.rss, rtol=1e-6, atol=1e-15)
        assert result.selected[:, forced].all() and not result.coef[~result.selected].any()
        if extra:
            others = [rss for found in expected for rss in found[1 : 1 + extra]]
            assert_allclose(result.runners_up.rss, others, rtol=1e-6, atol=1e-15)


def test_the_bounds_lose_nothing_when_greedy_searches_are_wrong(rng, monkeypatch):
    monkeypatch.setattr(exhaustive, "STACK", 200)
    monkeypatch.setattr(exhaustive, "MOST_PAIRED", 5)
    X = rng.normal(size=(20, 12)).cumsum(1)
    y = rng.normal(size=20)
    truth = [ranked(X, y, size)[0][0] for size in range(13)]
    assert np.any(np.minimum(*(js.subsets(X, y, method).rss for method in METHODS[1:])) > np.multiply(truth, 1.001))
    for max_size in (2, 5, 12):
        assert_allclose(js.subsets(X, y, max_size=max_size).rss, truth[: max_size + 1], rtol=1e-10)


@pytest.mark.parametrize("forced", [(), (4,)])
def test_greedy_searches_take_the_best_step(rng, forced):
    X, y = regression(rng)
    forward, backward = (js.subsets(X, y, method, force=forced, runners_up=1) for method in METHODS[1:])
    for row in range(len(forward) - 1):
        now, above = set(np.flatnonzero(forward.selected[row])), set(np.flatnonzero(backward.selected[row + 1]))
        added = [rss for rss, c in ranked(X, y, len(now) + 1) if now < set(c)]
        dropped = [rss for rss, c in ranked(X, y, len(now), forced) if set(c) < above]
        assert_allclose([forward.rss[row + 1], backward.rss[row]], [added[0], dropped[0]])
        assert_allclose(forward.runners_up.rss[forward.runners_up.sizes == len(now) + 1], added[1:2])
        assert_allclose(backward.runners_up.rss[backward.runners_up.sizes == len(now)], dropped[1:2])


@pytest.mark.parametrize("method", METHODS)
def test_a_copy_of_a_column_changes_nothing(rng, method):
    X, y = regression(rng)
    result = js.subsets(np.column_stack([X, 3 * X[:, 2] + 1, np.ones(40)]), y, method)
    assert_array_equal(result.selected, np.pad(js.subsets(X, y, method).selected, ((0, 0), (0, 2))))
    assert_allclose(result.cp, js.subsets(X, y, method).cp)


@pytest.mark.parametrize("intercept", [True, False])
def test_criteria_are_those_of_statsmodels(rng, intercept):
    X, y = regression(rng)
    result = js.subsets(X, y, intercept=intercept)
    fits = [sm.OLS(y, np.hstack([np.ones((40, int(intercept))), X[:, kept]])).fit() for kept in result.selected[1:]]
    # statsmodels does not count the variance as a parameter.
    assert_allclose(result.aic[1:], [fit.aic + 2 for fit in fits])
    assert_allclose(result.bic[1:], [fit.bic + np.log(40) for fit in fits])
    assert_allclose(result.cp[1:], [fit.ssr / fits[-1].scale - 40 + 2 * len(fit.params) for fit in fits])
    known = js.subsets(X, y, intercept=intercept, sigma=2)
    assert_allclose(known.cp, result.rss / 4 - 40 + 2 * (np.arange(7) + intercept))
    assert_allclose(known.aic - known.cp, 40 * np.log(8 * np.pi) + 40)
    assert_array_equal(result.best("aic").coef, result.coef[np.argmin(result.aic)])


@pytest.mark.parametrize("method", METHODS)
def test_weights_repeat_rows_and_units_do_not_matter(rng, method):
    X, y = regression(rng)
    weights, offset, units = rng.integers(0, 4, 40), rng.normal(size=40), np.geomspace(1e-90, 1e90, 6)
    plain = js.subsets(X.repeat(weights, 0), y.repeat(weights), method)
    X[weights == 0] = 1e100
    result = js.subsets((X + 1e6) * units, 1e-5 * (y + offset), method, weights=weights, offset=1e-5 * offset)
    assert_allclose(result.coef * units * 1e5, plain.coef, rtol=1e-7)
    assert_allclose(result.cp, plain.cp, rtol=1e-7)
    assert_allclose(np.diff(result.bic), np.diff(plain.bic), rtol=1e-7)


def test_ties_and_exact_fits_need_no_long_search(rng):
    X = hadamard(64)[:, 1:41].astype(float)
    assert_allclose(js.subsets(X, X.sum(1), effort=0.05).rss, 64 * np.arange(40, -1, -1), atol=1e-9)
    X = rng.normal(size=(100, 40))
    assert_array_equal(np.flatnonzero(js.subsets(X, X[:, [3, 7]] @ [1, 2], effort=0.05).best().coef), [3, 7])
    assert not js.subsets(X, np.full(100, 0.1), effort=0.05).best().coef.any()


def test_forty_columns_take_little_work(rng, monkeypatch):
    monkeypatch.setattr(exhaustive, "MOST_WORK", 0)
    X, j = rng.normal(size=(500, 40)) + rng.normal(size=(500, 1)), np.arange(40)
    assert len(js.subsets(X, X @ ((-1.0) ** j * np.exp(-j / 10)) + 2 * rng.normal(size=500), effort=0.07)) == 41


def test_more_columns_than_rows(rng):
    X = rng.normal(size=(15, 60))
    y = X[:, 10] - X[:, 50] + 0.01 * rng.normal(size=15)
    assert js.subsets(X, y, max_size=3).members[2] == ("x10", "x50")
    forward = js.subsets(X, y, "forward")
    assert len(forward) == 15 and forward.rss[-1] < 1e-20 and np.isnan(forward.bic[-1])
    assert "sigma" in repr(forward)
    with pytest.raises(js.InputError, match="sigma"):
        forward.best("cp")
    with pytest.raises(js.InputError, match="forward"):
        js.subsets(X, y, "backward")
    with pytest.raises(js.InputError, match=r"max_size.*forward.*effort"):
        js.subsets(X, y, effort=0.01)


@pytest.mark.parametrize("forced", [(), (5,)])
def test_cross_validation_searches_each_training_set(rng, forced):
    X, y = regression(rng, n=30)
    folds, weights, offset = np.arange(30) % 4, rng.integers(1, 4, 30), rng.normal(size=30)
    result = js.cross_validate_subsets(X, y + offset, folds=folds, weights=weights, offset=offset, force=forced)
    X, y, folds = (values.repeat(weights, 0) for values in (X, y, folds))
    errors = np.zeros((4, 7 - len(forced)))
    for fold, row in np.ndindex(errors.shape):
        out = folds == fold
        columns = list(ranked(X[~out], y[~out], row + len(forced), forced)[0][1])
        params, _ = least_squares(X[~out], y[~out], columns)
        errors[fold, row] = np.mean((y[out] - params[0] - X[out][:, columns] @ params[1:]) ** 2)
    mean = np.average(errors, axis=0, weights=np.bincount(folds))
    se = np.sqrt(np.average((errors - mean) ** 2, axis=0, weights=np.bincount(folds)) / 3)
    assert_allclose([result.mean, result.se], [mean, se])
    assert result.index_min == mean.argmin()
    assert result.index_1se == np.argmax(mean <= mean.min() + se[mean.argmin()])
    assert np.count_nonzero(result.best_1se.coef) == result.sizes[result.index_1se]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("force", [None, 0])
def test_a_column_may_be_constant_in_a_training_set(rng, method, force):
    X, y = regression(rng)
    X[:, 0] = np.arange(40) == 0
    result = js.cross_validate_subsets(X, y, method, folds=4, force=force)
    assert result.sizes[-1] == 6 and np.isfinite(result.mean).all()


def test_results_print_pickle_and_make_frames(rng):
    X, y = regression(rng, p=3)
    frame = pd.DataFrame(X, columns=["a", "<b>", "c"])
    found, validated = js.subsets(frame, y, force="<b>", runners_up=1), js.cross_validate_subsets(frame, y, force=[1])
    for result in (found, found.runners_up, validated):
        assert "<b>" in repr(result) and "<b>" not in result._repr_html_()
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert found.to_frame().loc[1, "columns"] == ("<b>",)
    assert list(validated.to_frame().index) == [1, 2, 3]
    assert_array_equal(found[1].predict(frame[["c", "a", "<b>"]]), found[1].predict(frame))
    assert_array_equal(js.subsets(frame, y, force=[False, True, False]).rss, found.rss)


def test_jax_arrays_come_back_but_tracers_are_refused(rng):
    X, y = regression(rng)
    result = js.subsets(jnp.asarray(X, jnp.float32), y)
    assert isinstance(result.coef, jax.Array) and result.coef.dtype == jnp.float32
    assert_allclose(result.rss, js.subsets(X, y).rss, rtol=1e-5)
    for verb in (js.subsets, js.cross_validate_subsets, js.stepwise, js.lars):
        with pytest.raises(js.InputError, match="jit"):
            jax.jit(lambda y, verb=verb: verb(X, y))(y)
        with pytest.raises(js.InputError, match="y has 2 columns"):
            verb(X, X[:, :2])


@pytest.mark.parametrize(
    "bad",
    [{"method": "best"}, {"max_size": -1}, {"max_size": 1, "force": [0, 1]}, {"force": 6}, {"force": "age"},
     {"force": [True]}, {"sigma": 0}, {"runners_up": 0.5}, {"effort": 0}],
    ids=str,
)  # fmt: skip
def test_bad_arguments_are_named(rng, bad):
    with pytest.raises(js.InputError, match=next(iter(bad))):
        js.subsets(*regression(rng), **bad)


def test_redundant_columns_cannot_be_forced(rng):
    X, y = regression(rng)
    with pytest.raises(js.NoSolutionError, match="column 6"):
        js.subsets(np.column_stack([X, X[:, 0]]), y, force=[0, 6])
