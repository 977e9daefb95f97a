"""Problems on which benchmarks/soak.py once found a fault. Those that hang on their exact numbers are kept as files."""

from pathlib import Path

import numpy as np
import pytest
from oracles import violation
from scipy.special import expit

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


def test_a_nearly_saturated_group_lasso_takes_few_steps_at_each_lam(rng):
    X, y, groups = rng.standard_t(1.5, size=(30, 600)), rng.normal(size=30), np.arange(600) // 20
    factor = 1.0 * (np.arange(30) > 0)
    X[:, 2:20] = 0
    path = js.path(X, y, prior=js.GroupLaplacePrior(groups, factor=factor), max_iter=8)
    residual, sd = y - path[-1].predict(X), X[:, 20:].std(0)
    pulls = np.linalg.norm((residual @ X[:, 20:] / sd).reshape(-1, 20), axis=1) / np.sqrt(20) / path.lams[-1]
    active = path[-1].coef[20:].reshape(-1, 20).any(1)
    assert active.sum() > 5 and pulls.max() < 1 + 1e-5
    np.testing.assert_allclose(pulls[active], 1, atol=1e-5)
