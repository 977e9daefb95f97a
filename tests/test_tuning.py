"""Leave-one-out, the relaxed lasso and tuning by gradient, against real refits."""

import numpy as np
import optax
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from simulated import classification, counts, regression
from sklearn.linear_model import Lasso, LinearRegression, RidgeCV
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error

import jaxshrink as js
from jaxshrink.solvers import smoother

LASSO, RIDGE = js.LaplacePrior(), js.GaussianPrior()


def left_out_predictions(X, y, likelihood, prior, lams, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    paths = (
        js.path(X, y, likelihood, prior, lams=lams, weights=weights * kept) for kept in ~np.eye(len(y), dtype=bool)
    )
    return np.array([path.predict(X[[i]])[:, 0] for i, path in enumerate(paths)]).swapaxes(0, 1)


@pytest.mark.parametrize(("n", "p"), [(80, 6), (40, 500)])
def test_ridge_leave_one_out_is_exact_for_each_response(rng, n, p):
    X, y = regression(rng, n, p)
    Y, lams = y[:, None] + rng.normal(size=(n, 3)) * [0, 3, 30], np.geomspace(0.01, 1e4, 7)
    result = js.leave_one_out(X, Y, prior=js.GaussianPrior(scale=1), lams=lams)
    peer = RidgeCV(lams, alpha_per_target=True, store_cv_results=True).fit(X, Y)
    assert_allclose(result.mean, peer.cv_results_.mean(0).T, rtol=1e-7)
    assert_allclose(result.best.lam, peer.alpha_)
    assert_allclose(result.best.coef, peer.coef_.T, atol=1e-9)
    coef, intercept, df = oracles.ridge_path(X, y, lams, 1)
    rss = ((y[:, None] - X @ coef.T - intercept) ** 2).sum(0)
    assert_allclose(result.gcv[:, 0], n * rss / (n - df - 1) ** 2, rtol=1e-6)


@pytest.mark.parametrize(("n", "p"), [(80, 6), (40, 500)])
@pytest.mark.parametrize("tol", [1e-6, 1e-11])
def test_many_responses_are_left_out_to_the_tolerance(rng, monkeypatch, n, p, tol):
    monkeypatch.setattr(smoother, "FEW", 0)
    X, lams = regression(rng, n, p)[0] * np.geomspace(1, 30, p), np.geomspace(10, 1e6, 20)
    Y = (X[:, :6] @ rng.normal(size=(6, 20)) + rng.normal(size=(n, 20)) * np.geomspace(0.01, 100, 20)) * 1e-30
    result = js.leave_one_out(X, Y, prior=js.GaussianPrior(scale=1), lams=lams, tol=tol)
    peer = RidgeCV(lams, alpha_per_target=True, store_cv_results=True, gcv_mode="svd").fit(X, Y)
    assert_allclose(result.mean, peer.cv_results_.mean(0).T, rtol=max(tol, 1e-9))
    assert_allclose(result.best.coef, peer.coef_.T, atol=1e-38)
    assert_allclose(result.best.deviance, ((Y - peer.predict(X)) ** 2).sum(0), rtol=1e-7)


def test_weighted_rows_are_left_out_whole_and_a_leverage_of_one_is_refitted(rng):
    (X, y), weights, lams = regression(rng, 30), rng.integers(0, 4, 30), [0, 1e-9, 5]
    X[:, 5], weights[7] = np.arange(30) == 7, 2
    result = js.leave_one_out(X, y, prior=RIDGE, lams=lams, weights=weights)
    predictions = left_out_predictions(X, y, js.Gaussian(), result.best.prior, lams, weights)
    assert_allclose(result.mean, (y - predictions) ** 2 @ weights / weights.sum(), rtol=1e-8)


def three_classes(rng, n):
    X, signal = regression(rng, n)
    return X, np.digitize(signal + rng.normal(size=n), [0, 2])


@pytest.mark.parametrize(
    ("data", "likelihood", "prior", "metric"),
    [
        (regression, js.Gaussian(), LASSO, mean_squared_error),
        (classification, js.Binomial(), LASSO, lambda y, p: 2 * log_loss(y, p)),
        (counts, js.Poisson(), RIDGE, mean_poisson_deviance),
        (three_classes, js.Multinomial(), RIDGE, lambda y, p: 2 * log_loss(y, p)),
    ],
)
def test_approximate_leave_one_out_is_close_to_real_refits(rng, data, likelihood, prior, metric):
    (X, y), lams = data(rng, 120), [10, 3, 0.3]
    result = js.leave_one_out(X, y, likelihood, prior, lams=lams)
    refitted = np.array([metric(y, p) for p in left_out_predictions(X, y, likelihood, result.best.prior, lams)])
    optimism = refitted - js.path(X, y, likelihood, prior, lams=lams).deviance / 120
    assert (abs(result.mean - refitted) < 0.25 * optimism).all()


def test_saturated_lasso_is_refitted(rng):
    X, y = regression(rng, 12, 15)
    result = js.leave_one_out(X, y, prior=LASSO, lams=[0.01, 0.001])
    predictions = left_out_predictions(X, y, js.Gaussian(), result.best.prior, result.lams)
    assert_allclose(result.mean, ((y - predictions) ** 2).mean(1), rtol=1e-5)


def test_relaxed_lasso_blends_each_folds_own_refit(rng):
    (X, y), folds, lams, gammas = regression(rng), np.arange(80) % 4, np.array([60, 25, 3]), np.array([0, 0.3, 1])
    result = js.relax(X, y, prior=js.LaplacePrior(scale=1), lams=lams, gammas=gammas, folds=folds)

    def blends(kept, lam):
        lasso = Lasso(lam / 80, tol=1e-12).fit(X[kept], y[kept])
        chosen = lasso.coef_ != 0
        refit = LinearRegression().fit(X[kept][:, chosen], y[kept]).predict(X[:, chosen])
        return np.outer(gammas, lasso.predict(X)) + np.outer(1 - gammas, refit)

    for i, lam in enumerate(lams):
        errors = np.hstack([(y - blends(folds != fold, lam))[:, folds == fold] for fold in range(4)])
        assert_allclose(result.mean[:, i], (errors**2).mean(1), rtol=1e-6)
    assert result.mean[tuple(result.index_min)] == result.mean.min()
    for fit, (g, i) in [(result.best, result.index_min), (result.best_1se, result.index_1se)]:
        assert_allclose(fit.predict(X), blends(folds >= 0, lams[i])[g], atol=1e-6)
        assert_allclose(fit.deviance, ((y - fit.predict(X)) ** 2).sum())


def test_relaxed_lasso_never_chooses_a_refit_that_does_not_exist(rng):
    X, _ = regression(rng)
    result = js.relax(X, X[:, 0] > 0, js.Binomial(), LASSO, lams=[10, 3], folds=3)
    assert np.isinf(result.mean[:-1]).all()
    assert result.gamma == 1


def grouped_signal(rng, n):
    X, coef = rng.normal(size=(n, 60)), np.random.default_rng(1).normal(size=60) * np.repeat([1, 0.1, 0], [6, 18, 36])
    return X, X @ coef + rng.normal(size=n)


def test_a_scale_for_each_group_beats_every_single_lam_on_fresh_data(rng):
    (X, y), (new_X, new_y) = grouped_signal(rng, 100), grouped_signal(rng, 5000)
    tuned = js.tune(X, y, prior=RIDGE, groups=np.repeat([0, 1, 2], [6, 18, 36]), folds="loo")
    coef, intercept, _ = oracles.ridge_path(X, y, np.geomspace(0.1, 1e3, 200))
    best_single = ((new_y[:, None] - new_X @ coef.T - intercept) ** 2).mean(0).min()
    assert np.mean((new_y - tuned.predict(new_X)) ** 2) < 0.7 * best_single
    scales = tuned.prior.scale * X.std(0)
    assert scales[0] > 3 * scales[6] > 3 * scales[-1]
    assert_allclose(scales[:6], scales[0])


def test_any_optimiser_finds_the_least_leave_one_out_loss(rng):
    X, y = regression(rng, 30)
    tuned = js.tune(X, y, prior=js.GaussianPrior(scale=1), lam=50, folds="loo", optimizer=optax.lbfgs(), steps=15)
    least = minimize_scalar(
        lambda t: -RidgeCV([np.exp(t)]).fit(X, y).best_score_, bounds=(-5, 5), options={"xatol": 1e-8}
    )
    assert_allclose([tuned.lam, tuned.history.min()], [np.exp(least.x), least.fun], rtol=1e-3)


def test_l1_ratio_is_tuned_on_the_cross_validated_loss(rng):
    X, y = regression(rng, 40, 15)
    tuned = js.tune(X, y, prior=js.ElasticNetPrior(0.1), folds=4)
    assert tuned.prior.l1_ratio > 0.5
    assert tuned.history.min() < tuned.history[0]
    cv = js.cross_validate(X, y, prior=tuned.prior, lams=[tuned.lam], folds=4)
    assert_allclose(cv.mean[0], tuned.history.min(), rtol=1e-6)


@pytest.mark.parametrize(
    ("verb", "arguments", "message"),
    [
        (js.tune, {"over": "l1_ratio"}, "over must be one of"),
        (js.tune, {"loss": "auc"}, "no gradient"),
        (js.relax, {}, "chooses columns"),
        (js.relax, {"prior": LASSO, "gammas": [2]}, "gammas must be between"),
    ],
)
def test_bad_arguments_are_named(rng, verb, arguments, message):
    with pytest.raises(js.InputError, match=message):
        verb(*regression(rng), **{"prior": RIDGE} | arguments)
