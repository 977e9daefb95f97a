"""Cross-validation, against its definition: a separate fit on each training set."""

import pickle

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from simulated import classification, regression
from sklearn import metrics

import jaxshrink as js
from jaxshrink.fitting import failures, verbs
from jaxshrink.tuning import cross_validation

LASSO, RIDGE = js.LaplacePrior(), js.GaussianPrior()
LAMS = np.array([20, 5, 1, 0.1])
FOLDS = np.arange(80) % 4


def assert_folds_optimal(cv, X, y, **model):
    for fold, (coefs, intercepts) in enumerate(zip(cv.fold_coef, cv.fold_intercept, strict=True)):
        kept = cv.folds != fold
        for lam, coef, intercept in zip(cv.lams * kept.mean(), coefs, intercepts, strict=True):
            assert oracles.violation(X[kept], y[kept], coef, intercept, l1=lam, **model) < 2e-6


@pytest.mark.parametrize("count", [4, 80])
def test_ridge_curve_and_choices(rng, count):
    (X, y), folds = regression(rng), np.arange(80) % count
    lams = rng.permutation(np.geomspace(0.1, 300, 12))
    cv, errors = js.cross_validate(X, y, prior=RIDGE, lams=lams, folds=folds), []
    for fold in range(count):
        kept = folds != fold
        coef, intercept, _ = oracles.ridge_path(X[kept], y[kept], lams * kept.mean())
        errors.append(((y[~kept, None] - X[~kept] @ coef.T - intercept) ** 2).mean(0))
        assert_allclose(cv.fold_coef[fold], coef, atol=1e-11)
    mean, se = np.mean(errors, 0), np.std(errors, 0) / np.sqrt(count - 1)
    assert_allclose([cv.mean, cv.se], [mean, se], rtol=1e-9)
    assert cv.index_min == mean.argmin()
    assert cv.best_1se.lam == lams[cv.index_1se] == lams[mean <= mean.min() + se[mean.argmin()]].max()
    assert_allclose(cv.best.coef, oracles.ridge_path(X, y, [lams[mean.argmin()]])[0][0])


@pytest.mark.parametrize(
    ("loss", "metric"),
    [
        ("deviance", lambda y, p, **weights: 2 * metrics.log_loss(y, p, **weights)),
        ("mse", metrics.mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("misclassification", lambda y, p, **weights: metrics.zero_one_loss(y, p > 0.5, **weights)),
        ("auc", lambda y, p, **weights: 1 - metrics.roc_auc_score(y, p, **weights)),
        (lambda y, p: np.abs(y - p), metrics.mean_absolute_error),
    ],
)
def test_every_loss(rng, loss, metric):
    (X, y), weights = classification(rng), rng.uniform(0.5, 2, 80)
    cv = js.cross_validate(X, y, js.Binomial(), LASSO, lams=LAMS, folds=FOLDS, weights=weights, loss=loss)
    expected = np.zeros(4)
    for fold, i in np.ndindex(4, 4):
        held = fold == FOLDS
        predicted = expit(X[held] @ cv.fold_coef[fold, i] + cv.fold_intercept[fold, i])
        expected[i] += metric(y[held], predicted, sample_weight=weights[held]) * weights[held].sum() / weights.sum()
    assert_allclose(cv.mean, expected)


def test_held_out_loss_is_a_weighted_mean():
    for weights, expected in [([3, 1, 1, 1], 8.0833), (None, 6.5)]:
        cv = js.cross_validate([0, 1, 2, 3], [1, 3, 2, 6], prior=LASSO, lams=[1e6], folds=[0, 0, 1, 1], weights=weights)
        assert_allclose(cv.mean, expected, atol=5e-5)


def test_a_column_that_is_constant_in_one_training_set_gets_zero_there():
    cv = js.cross_validate([0, 0, 0, 0, 0, 1], [1, 3, 2, 6, 4, 9], prior=LASSO, folds=[0, 0, 1, 1, 2, 2])
    assert not cv.fold_coef[2].any()
    assert cv.fold_coef[0].any()
    assert np.isfinite(cv.mean).all()


@pytest.mark.parametrize("wild", ["X", "y"])
def test_a_held_out_outlier_does_not_reach_the_training_fit(rng, wild):
    X, y = regression(rng)
    (X[:, 2] if wild == "X" else y)[0] = 1e12
    cv, kept = js.cross_validate(X, y, prior=LASSO, lams=LAMS, folds=FOLDS), FOLDS != 0
    for lam, coef, intercept in zip(0.75 * LAMS, cv.fold_coef[0], cv.fold_intercept[0], strict=True):
        assert oracles.violation(X[kept], y[kept], coef, intercept, l1=lam) < 1e-6


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(cross_validation, "solve_or_raise", None)
    monkeypatch.setattr(failures, "_with_care", None)


def test_tall_folds_that_step_as_a_team_are_each_optimal(rng, no_second_try):
    X, y = classification(rng, 14_000, 40)
    cv = js.cross_validate(X, y, js.Binomial(), LASSO, lams=np.geomspace(2000, 20, 60), folds=3)
    assert_folds_optimal(cv, X, y, mean=expit)


def test_a_team_takes_long_steps_on_counts_with_a_free_column(rng, no_second_try):
    (X, signal), factor = regression(rng, 14_000, 40), 1.0 * (np.arange(40) > 0)
    y = rng.poisson(np.exp(signal / 2))
    cv = js.cross_validate(X, y, js.Poisson(), js.LaplacePrior(factor=factor), lams=np.geomspace(2e4, 2, 6), folds=3)
    for fold, place in np.ndindex(3, 6):
        kept, fit = cv.folds != fold, (cv.fold_coef[fold, place], cv.fold_intercept[fold, place])
        assert oracles.violation(X[kept], y[kept], *fit, l1=cv.lams[place] * kept.mean() * factor, mean=np.exp) < 2e-6


def test_a_team_does_not_hide_a_fold_with_no_estimate(rng):
    (X, y), folds = classification(rng, 14_000, 40), np.arange(14_000) % 3
    model = {"likelihood": js.Binomial(), "lams": np.geomspace(2000, 20, 60), "folds": folds}
    X[:, 0], y[:30] = np.arange(14_000) < 30, folds[:30] != 1
    with pytest.raises(js.NoSolutionError, match=r"fold 1 held out.*column 0 of"):
        js.cross_validate(X, y, prior=js.LaplacePrior(factor=np.arange(40) > 0), **model)
    with pytest.raises(js.NoSolutionError, match=r"fold 2 held out.*one class"):
        js.cross_validate(X, y * (folds == 2), prior=LASSO, **model)


def test_a_large_tableau_with_most_columns_active_stays_exact(rng, no_second_try):
    X, y = regression(rng, 500, 310)
    assert_folds_optimal(js.cross_validate(X, y, prior=LASSO, lams=np.geomspace(500, 0.05, 30), folds=3), X, y)


def test_wide_folds_are_each_optimal(rng):
    X, y = regression(rng, 40, 500)
    assert_folds_optimal(js.cross_validate(X, y, prior=LASSO, lams=np.geomspace(60, 1, 12), folds=3), X, y)


@pytest.mark.parametrize(
    ("data", "shape", "likelihood"),
    [
        (regression, (80, 6), js.Gaussian()),
        (classification, (80, 6), js.Binomial()),
        (regression, (40, 500), js.Gaussian()),
    ],
)
def test_side_by_side_gives_the_same_answers(rng, data, shape, likelihood):
    X, y = data(rng, *shape)
    options = {"lams": np.geomspace(20, 1, 12), "folds": 3, "tol": 1e-9}
    a, b = (js.cross_validate(X, y, likelihood, LASSO, **options, batching=how) for how in ("vmap", "sequential"))
    assert_allclose(a.fold_coef, b.fold_coef, atol=1e-6)
    assert_allclose(a.mean, b.mean, rtol=1e-6)
    assert_array_equal(a.path.coef == 0, b.path.coef == 0)


def test_many_responses_in_chunks_with_large_fields_left_until_read(rng, monkeypatch):
    monkeypatch.setattr(verbs, "CHUNK_ENTRIES", 2 * 400 * 80)
    monkeypatch.setattr(cross_validation, "ALWAYS_KEPT", 0)
    X, y = regression(rng)
    Y = y[:, None] + rng.normal(size=(80, 4)) * [0, 1, 3, 10]
    cv = js.cross_validate(X, Y, prior=LASSO, folds=FOLDS)
    assert len(pickle.dumps(cv)) < 4 * 100 * 6 * 4 * 8 / 2
    alone = [js.cross_validate(X, column, prior=LASSO, folds=FOLDS, lams=cv.lams) for column in Y.T]
    X[:] = 0  # what is refitted later must not depend on the caller's arrays
    assert len(set(cv.index_min)) > 1
    for k, own in enumerate(alone):
        assert_allclose(cv.mean[:, k], own.mean)
        assert cv.best.lam[k] == own.best.lam
        assert_allclose(cv.best_1se.coef[:, k], own.best_1se.coef)
        assert_allclose(cv.path.coef[..., k], own.path.coef, atol=1e-8)
        assert_allclose(cv.fold_coef[..., k], own.fold_coef, atol=1e-8)


def test_default_folds_are_even_stratified_and_repeatable(rng):
    X, y = classification(rng)
    first, again, other = (js.cross_validate(X, y, js.Binomial(), LASSO, lams=LAMS, seed=s).folds for s in (0, 0, 1))
    assert_array_equal(first, again)
    assert (first != other).any()
    assert np.ptp(np.bincount(first)) == 0
    assert np.ptp(np.bincount(first, y)) <= 1


def test_a_training_set_without_a_class_is_named():
    labels = [0, 0, 1, 1, 2, 2]
    with pytest.raises(js.NoSolutionError, match=r"fold 0 held out.*no row of class 0"):
        js.cross_validate([1, 4, 2, 5, 3, 6], labels, js.Multinomial(), LASSO, lams=LAMS, folds=labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": None}, "needs a prior"),
        ({"loss": "r2"}, "loss must be one of"),
        ({"loss": "auc"}, "needs classes"),
        ({"loss": lambda y, p: y * np.nan}, "NaN"),
        ({"folds": 2.5}, "folds must be a whole number"),
        ({"folds": FOLDS[1:]}, "folds has 79 rows"),
        ({"lams": []}, "lams must be a list"),
    ],
)
def test_bad_arguments_are_named(rng, arguments, message):
    with pytest.raises(js.InputError, match=message):
        js.cross_validate(*regression(rng), **{"prior": LASSO} | arguments)
