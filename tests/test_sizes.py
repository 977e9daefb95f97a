"""Outsized requests are refused before any work, or take a route that can finish."""

import jax
import numpy as np
import pytest
import scipy.sparse
from oracles import spread
from scipy.special import expit, softmax

import jaxshrink as js

LASSO = js.LaplacePrior()


def test_a_path_too_large_to_hold_is_refused(rng):
    X, y = rng.normal(size=(5, 40_000)), np.arange(5.0)
    for verb in (js.path, js.cross_validate):
        with pytest.raises(js.InputError, match="Pass fewer lams"):
            verb(X, y, prior=LASSO, lams=np.geomspace(5, 1, 40_000), **({"folds": 2} if verb is not js.path else {}))


def test_a_hessian_too_large_to_form_is_refused_under_jit_too():
    X, y = jax.ShapeDtypeStruct((50_000, 20_000), np.float32), jax.ShapeDtypeStruct((50_000,), np.float32)
    with pytest.raises(js.InputError, match=r"20000 columns.*give every column a prior"):
        jax.eval_shape(js.fit, X, y)


def test_a_fold_for_each_of_many_rows_is_refused(rng):
    with pytest.raises(js.InputError, match="fewer folds, or leave_one_out"):
        js.cross_validate(rng.normal(size=(200_000, 1)), rng.normal(size=200_000), prior=LASSO, folds=200_000)


def test_a_stepwise_search_of_too_many_terms_is_refused(rng):
    with pytest.raises(js.InputError, match="Lower max_steps"):
        js.stepwise(rng.normal(size=(10, 20_000)), np.arange(10.0), direction="forward")


def test_limits_alone_on_very_wide_data_are_explained(rng):
    with pytest.raises(js.NoSolutionError, match="linearly dependent"):
        js.fit(rng.normal(size=(8, 5_000)), np.arange(8.0), lower=0)


def test_hundreds_of_classes_need_no_hessian(rng):
    X, y = rng.normal(size=(1_100, 2)), np.arange(1_100) % 550
    fit = js.fit(X, y, js.Multinomial(), js.GaussianPrior(scale=1), lam=2)
    residual = np.eye(550)[y] - softmax(fit.intercept + X @ fit.coef, axis=1)
    np.testing.assert_allclose(X.T @ residual, 2 * fit.coef, atol=1e-6)
    np.testing.assert_allclose(residual.sum(0), 0, atol=1e-6)


@pytest.mark.parametrize("kind", ["gaussian", "binomial", "sparse", "one huge group"])
def test_a_wide_group_lasso_is_optimal_on_all_columns(rng, kind):
    n, p = 60, 2_300
    X = rng.normal(size=(n, p)) * rng.uniform(0.1, 10, p)
    X *= rng.random((n, p)) < (0.3 if kind == "sparse" else 1)
    groups = np.unique(rng.integers(400, size=p), return_inverse=True)[1]
    if kind == "one huge group":
        groups = np.unique(np.maximum(groups, 130), return_inverse=True)[1]
    centre, sd = spread(X)
    signal = ((X - centre) / sd)[:, groups < 3].sum(1)
    signal /= signal.std()
    likelihood, mean = (js.Binomial(), expit) if kind == "binomial" else (js.Gaussian(), lambda eta: eta)
    y = 1.0 * (signal + rng.normal(size=n) > 0)
    factor = rng.uniform(0.5, 2, groups.max() + 1)
    factor[0] = 0.5
    given = scipy.sparse.csr_array(X) if kind == "sparse" else X
    path = js.path(given, y, likelihood, js.GroupLaplacePrior(groups, factor=factor), lams=np.geomspace(12, 0.5, 8))

    def norms(values):
        return np.sqrt(np.bincount(groups, values**2))[groups]

    assert np.count_nonzero(path.coef[-1]) > n and np.isfinite(path.df).all()
    for lam, coef, intercept in zip(path.lams, path.coef, path.intercept, strict=True):
        pull = (y - mean(intercept + X @ coef)) @ (X - centre) / sd
        slopes, size = (lam * factor * np.sqrt(np.bincount(groups)))[groups], norms(coef * sd)
        breach = np.where(size > 0, abs(pull - slopes * coef * sd / np.maximum(size, 1e-300)), norms(pull) - slopes)
        assert breach.max() < 2e-6 * lam
