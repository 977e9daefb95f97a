"""Bad input, and problems that have no answer."""

import numpy as np
import pytest
from simulated import classification, regression

import jaxshrink as js

X, Y = regression(np.random.default_rng(0))
RIDGE, LASSO = js.GaussianPrior(), js.LaplacePrior()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"likelihood": js.Binomial}, "likelihood must be"),
        ({"likelihood": LASSO}, "prior="),
        ({"likelihood": js.Gaussian(sigma=0)}, "sigma must be positive"),
        ({"likelihood": js.Tweedie(2.5), "y": abs(Y)}, "power must be"),
        ({"likelihood": js.Poisson(), "y": np.where(np.arange(80) == 17, -1, 1)}, "row 17"),
        ({"likelihood": js.Gamma(), "y": np.arange(80) != 17}, "row 17"),
        ({"likelihood": js.Binomial(), "y": np.arange(80) % 3}, "Multinomial"),
        ({"likelihood": js.Multinomial(), "y": Y}, "class labels"),
        ({"likelihood": js.Poisson(), "y": np.ones((80, 2))}, "several responses"),
        ({"prior": js.LaplacePrior(scale=[1, 2])}, "scale must be one number or one for each of the 6"),
        ({"prior": js.LaplacePrior(factor=-1)}, "factor must be non-negative"),
        ({"prior": js.ElasticNetPrior(1.5)}, "l1_ratio must be between 0 and 1"),
        ({"prior": js.GaussianPrior(scale=1, cov=np.eye(6))}, "cov takes the place"),
        ({"prior": js.GroupLaplacePrior([0, 1])}, "groups"),
        ({"lam": 3}, "there is none"),
        ({"prior": RIDGE, "lam": 1, "df": 2}, "only one"),
        ({"prior": LASSO, "df": 2}, "df needs a GaussianPrior"),
        ({"lower": 1, "upper": 0}, "leave no value"),
        ({"init": np.zeros(5)}, "init must have shape"),
        ({"tol": 0}, "tol must be"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": np.ma.masked_greater(X, 2)}, "missing"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(js.InputError, match=message):
        js.fit(**{"X": X, "y": Y} | arguments)


def test_bad_predictions_are_refused():
    with pytest.raises(js.InputError, match="offset"):
        js.fit(X, Y, offset=Y / 2).predict(X)
    with pytest.raises(js.InputError, match="no classes"):
        js.fit(X, Y).predict(X, kind="class")


def test_partial_separation_needs_a_prior():
    x, y = [0, 0, 0, 1, 1], [0, 1, 0, 1, 1]
    with pytest.raises(js.NoSolutionError, match="separated by column 0"):
        js.fit(x, y, js.Binomial())
    assert 0 < js.fit(x, y, js.Binomial(), RIDGE).coef[0] < 5


def test_separation_by_a_combination_names_just_its_columns():
    with pytest.raises(js.NoSolutionError, match="separated by columns 1, 4 of X"):
        js.fit(X, X[:, 1] > X[:, 4], js.Binomial())


def test_free_columns_must_be_determined_by_the_data():
    factor = [1, 0, 1, 1, 0, 1]
    with pytest.raises(js.NoSolutionError, match="separated by column 4 of X"):
        js.fit(X, X[:, 4] > 0, js.Binomial(), js.LaplacePrior(factor=factor))
    twins = X[:, [0, 1, 2, 3, 1, 5]]
    for prior in (js.LaplacePrior(factor=factor), js.GaussianPrior(factor=factor)):
        with pytest.raises(js.NoSolutionError, match="columns 1, 4 of X are linearly dependent"):
            js.path(twins, Y, prior=prior)


def test_lam_of_zero_on_a_path_needs_an_estimate_too():
    for prior in (LASSO, RIDGE):
        with pytest.raises(js.NoSolutionError, match="columns 1, 4"):
            js.path(X[:, [0, 1, 2, 3, 1, 5]], Y, prior=prior, lams=[1, 0])


def test_an_unconverged_fit_is_never_returned(rng):
    with pytest.raises(js.ConvergenceError, match="max_iter=1 "):
        js.fit(*classification(rng), js.Binomial(), max_iter=1)


def test_a_likelihood_with_a_kink_is_not_blamed_on_the_data():
    class Absolute(js.Likelihood):
        def log_prob(self, eta, y):
            return -abs(y - eta)

    with pytest.raises(js.ConvergenceError, match="smooth"):
        js.fit(X, Y, Absolute(), RIDGE)


def test_a_hopeless_size_is_refused_at_once(rng):
    with pytest.raises(js.NoSolutionError, match="too few rows"):
        js.fit(rng.normal(size=(5, 200_000)), np.arange(5))
