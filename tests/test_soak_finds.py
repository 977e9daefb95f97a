"""Problems on which benchmarks/soak.py once found a fault. Those that hang on their exact numbers are kept as files."""

from pathlib import Path

import numpy as np
import pytest
from oracles import spread, violation
from scipy.special import expit, softmax

import jaxshrink as js


def saved(name):
    with np.load(Path(__file__).parent / "soak_finds" / f"{name}.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    ("name", "likelihood", "mean"),
    [("correlated_counts", js.Poisson(), np.exp), ("square_indicators", js.Binomial(), expit)],
)
def test_a_nearly_saturated_lasso_converges_along_the_path_and_from_cold(name, likelihood, mean):
    data = saved(name)
    X, y, factor = data.pop("X"), data.pop("y"), data.pop("factor")
    prior = js.LaplacePrior(factor=factor)
    path = js.path(X, y, likelihood, prior, **data)
    for fit in (path[-1], js.fit(X, y, likelihood, prior, lam=path.lams[-1] / 10, **data)):
        # The terms of each linear predictor cancel, and at so small a lam their rounding shows in the gradient.
        rounding = 8 * np.finfo(float).eps * (data["weights"] @ y) * (abs(fit.coef) @ X.std(0)) / fit.lam
        assert violation(X, y, fit.coef, fit.intercept, l1=fit.lam * factor, mean=mean, **data) < 1e-6 + rounding


@pytest.mark.parametrize("prior", [None, js.LaplacePrior(factor=[0, 1])])
def test_separation_with_no_intercept_by_a_column_that_is_mostly_zero(prior):
    X, y = [[1, 0], [2, 0], [-1, 0], [0, 1], [0, 1], [0, 2]], [1, 1, 0, 0, 1, 1]
    with pytest.raises(js.NoSolutionError, match="separated by column 0 of X"):
        js.fit(X, y, js.Binomial(), prior, intercept=False)


def test_three_classes_that_separate_completely_are_refused():
    with pytest.raises(js.NoSolutionError, match="separated"):
        js.fit(likelihood=js.Multinomial(), **saved("three_classes"))


def test_classes_that_all_but_separate_under_a_prior_on_every_column_are_fitted():
    data = saved("flat_intercepts")
    X, y, weights, factor = data["X"], data["y"], data["weights"], data.pop("factor")
    fit = js.fit(likelihood=js.Multinomial(), prior=js.LaplacePrior(factor=factor), **data)
    centre, sd = spread(X, weights)
    residuals = weights[:, None] * (np.eye(3)[y.astype(int)] - softmax(fit.intercept + X @ fit.coef, axis=1))
    pull = ((X - centre) / sd / factor).T @ residuals / fit.lam
    assert np.where(fit.coef == 0, abs(pull) - 1, abs(pull - np.sign(fit.coef))).max() < 1e-5
    assert abs(residuals.sum(0)).max() < 1e-5 * fit.lam


def test_a_nearly_saturated_group_lasso_takes_few_steps_at_each_lam():
    data = saved("saturated_groups")
    X, y, weights = data["X"], data["y"], data["weights"]
    groups = np.sqrt(2 * np.arange(X.shape[1])).astype(int)
    prior = js.GroupLaplacePrior(groups, factor=1.0 * (np.arange(groups[-1] + 1) > 1))
    top = js.fit(X, y, prior=prior, weights=weights, lam=1e9)

    def pulls(fit):
        pull = weights * (y - fit.predict(X)) @ X / spread(X, weights)[1]
        return np.sqrt(np.bincount(groups, pull**2) / np.bincount(groups))[2:]

    lams = pulls(top).max() * 0.91 ** np.arange(45)
    fit = js.path(X, y, prior=prior, weights=weights, lams=lams, max_iter=8)[-1]
    active = np.bincount(groups, fit.coef != 0)[2:] > 0
    assert active.sum() > 5 and pulls(fit).max() < fit.lam * (1 + 1e-5)
    np.testing.assert_allclose(pulls(fit)[active], fit.lam, rtol=1e-5)
