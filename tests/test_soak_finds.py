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
    varying = np.ptp(X, axis=0) > 0
    for fit in (path[-1], js.fit(X, y, likelihood, prior, lam=path.lams[-1] / 10, **data)):
        l1 = fit.lam * factor[varying]
        assert violation(X[:, varying], y, fit.coef[varying], fit.intercept, l1=l1, mean=mean, **data) < 1e-6
