"""`fit` and `path` on concrete data, on every solver route."""

import pickle

import jax
import numpy as np
import oracles
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from simulated import classification, regression

import jaxshrink as js
from jaxshrink.fitting.engine import solve_visible
from jaxshrink.inputs.call import posed
from jaxshrink.solvers import hasty

A = np.arange(4.0)[:, None], np.array([1.0, 3, 2, 6])


def assert_optimal(path, X, y, l1_ratio=1.0, **model):
    for fit in path:
        penalty = {"l1": l1_ratio * fit.lam, "l2": (1 - l1_ratio) * fit.lam}
        assert oracles.violation(X, y, fit.coef, fit.intercept, **penalty, **model) <= 1.01e-6
    assert (path.kkt <= 1e-6).all()
    assert not path.status.any()


@pytest.mark.parametrize(("n", "p"), [(80, 6), (40, 500)])
@pytest.mark.parametrize("scale", [None, 0.5])
def test_ridge_is_the_svd_formula(rng, n, p, scale):
    X, y = regression(rng, n, p)
    X *= rng.uniform(0.1, 10, p)
    path = js.path(X, y, prior=js.GaussianPrior(scale=scale))
    coef, intercept, df = oracles.ridge_path(X, y, path.lams, scale)
    assert_allclose(path.coef, coef, atol=1e-10 * abs(coef).max())
    assert_allclose(path.intercept, intercept, rtol=1e-9)
    assert_allclose(path.df, df, rtol=1e-8)
    assert_allclose(path.deviance, ((y - path.predict(X)) ** 2).sum(1), rtol=1e-6)
    assert df[0] <= 0.01


def test_lasso_and_elastic_net_soft_threshold_on_an_orthogonal_design(rng):
    X = np.linalg.qr(np.column_stack([np.ones(80), rng.normal(size=(80, 6))]))[0][:, 1:]
    y = X @ [5, -3, 2, 1, 0, 0] + rng.normal(size=80)
    lams = np.array([4, 2.5, 1.5, 0.1])[:, None]
    for ratio, prior in [(1, js.LaplacePrior(scale=1)), (0.4, js.ElasticNetPrior(0.4, scale=1))]:
        expected = oracles.soft_threshold(X.T @ y, ratio * lams) / (1 + (1 - ratio) * lams)
        path = js.path(X, y, prior=prior, lams=lams.ravel())
        assert_allclose(path.coef, expected, atol=1e-6)
        assert_array_equal(path.coef == 0, expected == 0)
        assert_allclose(path.df, (expected != 0).sum(1) / (1 + (1 - ratio) * lams.ravel()))
        assert_allclose(js.fit(X, y, prior=prior, lam=1.5).coef, expected[2], atol=1e-12)


def test_newton_iterates_are_those_of_irls(rng):
    X, y = classification(rng)
    expected = oracles.irls(X, y, np.append(np.log(y.mean() / (1 - y.mean())), np.zeros(6)), steps=4)
    assert abs(np.diff(expected, axis=0)).max(1).min() > 1e-6  # so that each step is told from the next
    for steps, iterate in enumerate(expected, start=1):
        with posed(X, y, js.Binomial(), None, max_iter=steps) as call:
            unfinished, _ = solve_visible(call.problem, np.zeros(1), call.settings)
        assert_allclose(np.append(unfinished.intercept, unfinished.coef), iterate, atol=1e-11)


@pytest.mark.parametrize("seed", range(10))
def test_paths_are_optimal_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(12, 128), rng.integers(3, 16)
    X, y = regression(rng, n, p)
    X = (X + rng.uniform(0, 10) * rng.normal(size=(n, 1))) * 10.0 ** rng.uniform(-3, 3, p)
    model = {"weights": rng.uniform(0.2, 3, n), "offset": rng.normal(size=n)}
    assert_optimal(js.path(X, y, prior=js.LaplacePrior(), **model), X, y, **model)
    assert_optimal(js.path(X, y, prior=js.ElasticNetPrior(0.3), **model), X, y, 0.3, **model)
    labels = (y > np.median(y)).astype(float)
    assert_optimal(js.path(X, labels, js.Binomial(), js.LaplacePrior(), **model), X, labels, mean=expit, **model)


def test_wide_paths_are_optimal_on_working_sets(rng):
    X, y = regression(rng, 40, 500)
    X[:, 100] = X[:, 0]
    path = js.path(X, y, prior=js.LaplacePrior(), lams=np.geomspace(60, 1e-3, 30))
    assert_optimal(path, X, y)
    assert path.df[-1] == 39
    labels = (y > 1).astype(float)
    assert_optimal(js.path(X, labels, js.Binomial(), js.ElasticNetPrior(0.5)), X, labels, 0.5, mean=expit)


def test_wide_logistic_ridge_is_optimal_with_a_free_column(rng):
    X, y = classification(rng, 40, 500)
    factor = np.append(0, np.ones(499))
    fit = js.fit(X, y, js.Binomial(), js.GaussianPrior(factor=factor), lam=30)
    assert oracles.violation(X, y, fit.coef, fit.intercept, l2=30 * factor, mean=expit) < 1e-8
    mean, A = fit.predict(X), np.column_stack([np.ones(40), X])
    information = A.T * mean * (1 - mean) @ A
    hat = np.linalg.solve(information + 30 * np.diag(np.append(0, factor * X.var(0))), information)
    assert_allclose(fit.df, np.trace(hat) - 1, rtol=1e-7)


def test_default_grid_starts_where_the_first_coefficient_enters(rng):
    X, y = classification(rng)
    path = js.path(X, y, js.Binomial(), js.LaplacePrior(factor=[0, 1, 1, 1, 1, 2]), offset=rng.normal(size=80))
    assert path.coef.shape == (100, 6)
    assert path.coef[0, 0] != 0
    assert not path.coef[0, 1:].any()
    assert path.coef[1, 1:].any()


def test_default_grid_sees_weights():
    weighted = js.path(*A, prior=js.LaplacePrior(), weights=[3, 1, 1, 1])
    repeated = js.path(*(part[[0, 0, 0, 1, 2, 3]] for part in A), prior=js.LaplacePrior())
    assert_allclose(weighted.lams, repeated.lams)
    assert_allclose(weighted.coef, repeated.coef, atol=1e-8)
    assert_allclose([weighted.lams[0], js.path(*A, prior=js.LaplacePrior()).lams[0]], [9.5263, 6.2610], atol=5e-5)


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_constant_column_under_fractional_weights_gets_zero(container):
    model = {"prior": js.GaussianPrior(), "weights": [0.1, 0.7, 0.3, 0.9]}
    fit = js.fit(container(np.column_stack([A[0], np.full(4, 0.1)])), A[1], **model)
    assert fit.coef[1] == 0
    assert_allclose(fit.coef[0], js.fit(*A, **model).coef[0])


def test_exposure_as_offset_or_as_weights():
    x, events, exposure = np.array([0, 0, 1, 1]), np.array([1, 2, 3, 12]), np.array([1, 2, 1, 4])
    for y, how in [(events, {"offset": np.log(exposure)}), (events / exposure, {"weights": exposure})]:
        fit = js.fit(x, y, js.Poisson(), **how)
        assert_allclose([fit.intercept, *fit.coef], [0, np.log(3)], atol=1e-9)
        assert_allclose(js.fit(x, y, js.Poisson(), js.LaplacePrior(), lam=1e6, **how).intercept, np.log(18 / 8))


def test_exposure_as_offset_or_as_weights_under_a_prior_of_given_scale():
    x, events, exposure = np.array([0, 0, 1, 1]), np.array([1, 2, 3, 12]), np.array([1, 2, 1, 4])
    counts = js.fit(x, events, js.Poisson(), js.GaussianPrior(scale=1), offset=np.log(exposure))
    rates = js.fit(x, events / exposure, js.Poisson(), js.GaussianPrior(scale=1), weights=exposure)
    assert_allclose([counts.intercept, *counts.coef], [rates.intercept, *rates.coef])


def test_weights_that_sum_to_one_row_still_give_a_fit():
    assert_allclose(js.fit(*A, weights=[0.25] * 4).coef, [1.4])


def test_first_step_that_would_overflow():
    fit = js.fit([0, 0, 1000, 1000], [1, 3, 1e6, 3e6], js.Poisson())
    assert_allclose([fit.intercept, *fit.coef], [np.log(2), np.log(1e6) / 1000], rtol=1e-7)


def test_known_sigma_rescales_lam(rng):
    X, y = regression(rng)
    fit = js.fit(X, y, js.Gaussian(sigma=3), js.GaussianPrior(scale=0.5))
    assert_allclose(fit.coef, oracles.ridge_path(X, y, [9], 0.5)[0][0], rtol=1e-10)


def test_several_responses_are_separate_fits(rng):
    X, y = regression(rng)
    Y = np.column_stack([y, 100 * rng.normal(size=80)])
    path = js.path(X, Y, prior=js.LaplacePrior())
    assert path.coef.shape == (100, 6, 2)
    assert path.predict(X).shape == (100, 80, 2)
    for k in range(2):
        assert_allclose(path.coef[..., k], js.path(X, Y[:, k], prior=js.LaplacePrior(), lams=path.lams).coef)


def test_bound_and_df_are_met(rng):
    X, y = classification(rng)
    lasso = js.fit(X, y, js.Binomial(), js.LaplacePrior(), bound=0.8)
    assert_allclose(abs(lasso.coef) @ X.std(0), 0.8, rtol=1e-8)
    assert oracles.violation(X, y, lasso.coef, lasso.intercept, l1=lasso.lam, mean=expit) < 1e-6
    assert not js.fit(X, y, prior=js.LaplacePrior(), bound=0).coef.any()
    slack = js.fit(X, y, prior=js.GaussianPrior(), bound=1e3)
    assert slack.lam == 0
    assert_allclose(slack.coef, oracles.ridge_path(X, y, [0])[0][0])
    for df in (1e-4, 2.5, 6):
        assert_allclose(oracles.ridge_path(X, y, [js.fit(X, y, prior=js.GaussianPrior(), df=df).lam])[2], df, rtol=1e-7)
    with pytest.raises(js.InputError, match="df=7 is out of reach: the nearest is 6"):
        js.fit(X, y, prior=js.GaussianPrior(), df=7)


def test_predictions_of_each_kind(rng):
    X, y = classification(rng)
    fit = js.fit(X, np.where(y, "yes", "no"), js.Binomial())
    eta = X @ fit.coef + fit.intercept
    assert_allclose(fit.predict(X, kind="link"), eta)
    assert_allclose(fit.predict(X), expit(eta))
    assert_array_equal(fit.predict(X, kind="class"), np.where(eta > 0, "yes", "no"))
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))


def test_results_print_their_numbers_and_fill_in_the_scale():
    fit = js.fit(*A, prior=js.GaussianPrior(), lam=4)
    assert_allclose(fit.prior.scale, 1 / A[0].std(0))
    assert "x0            0.7" in repr(fit)
    assert len(repr(js.path(*A, prior=js.LaplacePrior())).splitlines()) < 15


def test_global_configuration_is_left_alone():
    before = dict(jax.config.values)
    assert js.fit(*A).coef.dtype == np.float64
    assert dict(jax.config.values) == before
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("count", "gives_up"), [(40, False), (3, True)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_wide_paths_are_optimal_whether_or_not_the_hasty_steps_suffice(rng, monkeypatch, count, gives_up, l1_ratio):
    outcomes, walk = [], hasty.walk
    monkeypatch.setattr(hasty, "walk", lambda *arguments: outcomes.append(walk(*arguments)) or outcomes[-1])
    monkeypatch.setattr(hasty, "HESSIANS", 1 if gives_up else hasty.HESSIANS)
    X = rng.normal(size=(80, 600))
    y = rng.poisson(np.exp(X[:, :3].sum(1)))
    top = np.abs((y - y.mean()) @ X / X.std(0)).max() / l1_ratio
    prior = js.LaplacePrior() if l1_ratio == 1 else js.ElasticNetPrior(l1_ratio)
    path = js.path(X, y, js.Poisson(), prior, lams=top * np.geomspace(1, 0.001 if gives_up else 0.05, count))
    assert outcomes and any(outcome is None for outcome in outcomes) == gives_up
    for fit in path:
        l1, l2 = fit.lam * l1_ratio, fit.lam * (1 - l1_ratio)
        assert oracles.violation(X, y, fit.coef, fit.intercept, l1=l1, l2=l2, mean=np.exp) < 3e-6
