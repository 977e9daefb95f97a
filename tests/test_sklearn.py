"""The estimators, against scikit-learn's own checks and its own models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import jaxshrink as js
from jaxshrink.sklearn import ShrinkClassifier, ShrinkClassifierCV, ShrinkRegressor, ShrinkRegressorCV

N = 40


@pytest.fixture
def data(rng):
    X = rng.normal(size=(N, 4))
    return X, X @ [1, -0.5, 0, 0] + rng.normal(size=N), rng.uniform(0.5, 2, N)


@pytest.mark.parametrize("kind", [ShrinkRegressor, ShrinkClassifier, ShrinkRegressorCV, ShrinkClassifierCV])
def test_every_check_passes_at_the_defaults(kind, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # without it, scikit-learn skips a check
    assert {result["status"] for result in check_estimator(kind())} == {"passed"}


def test_feature_names_are_checked():
    check_dataframe_column_names_consistency("ShrinkRegressor", ShrinkRegressor())


def test_regressors_match_scikit_learns(data):
    X, y, weights = data
    Y = np.column_stack([y, y**2])
    lasso = Lasso(alpha=5 / weights.sum(), tol=1e-12)
    for prior, theirs, target in (js.GaussianPrior(scale=1), Ridge(alpha=5), Y), (js.LaplacePrior(scale=1), lasso, y):
        ours = ShrinkRegressor(prior=prior, lam=5).fit(X, target, weights)
        assert_allclose(ours.coef_, theirs.fit(X, target, weights).coef_, atol=1e-8, strict=True)
        assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8, strict=True)
    assert_allclose(ShrinkRegressor(prior=None, fit_intercept=False).fit(X, y).coef_, np.linalg.lstsq(X, y)[0])


@pytest.mark.parametrize("cuts", [[0], [-0.5, 0.5]])
def test_the_classifier_matches_logistic_regression(data, cuts):
    X, y, weights = data
    labels = np.array(["low", "high", "top"])[np.digitize(y, cuts)]
    ours = ShrinkClassifier(prior=js.GaussianPrior(scale=1), lam=2).fit(X, labels, weights)
    theirs = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, labels, weights / 2)
    for name in "coef_", "intercept_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, strict=True)
    for name in "predict_proba", "decision_function":
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-6, strict=True)
    assert ours.predict(X).tolist() == theirs.predict(X).tolist()


def test_a_grid_search_reaches_the_priors_settings(data):
    X, y, _ = data
    prior = js.ElasticNetPrior(0.5)
    pipeline = make_pipeline(StandardScaler(), ShrinkRegressor(prior=prior, lam=10))
    search = GridSearchCV(pipeline, {"shrinkregressor__prior__l1_ratio": [0.2, 0.9]}, cv=2).fit(X, y)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert prior.l1_ratio == pipeline.get_params()["shrinkregressor__prior__l1_ratio"] == 0.5
    best = search.best_estimator_
    assert_allclose(clone(best).fit(X, y).predict(X), pickle.loads(pickle.dumps(best)).predict(X))
    assert ShrinkRegressor().set_params(prior__scale=2, prior="lasso").prior.scale == 2
    with pytest.raises(ValueError, match="no setting 'l1_ratio'"):
        ShrinkRegressor().set_params(prior__l1_ratio=0.1)


def test_settings_go_by_feature_name_and_rows_by_position(data):
    X, y, _ = data
    frame = pd.DataFrame(X, columns=list("abcd"))
    ours = ShrinkRegressor(prior=js.LaplacePrior(factor={"b": 0}), lam=1e6).fit(frame, pd.Series(y, range(N)[::-1]))
    assert_allclose(ours.coef_, [0, np.polyfit(X[:, 1], y, 1)[0], 0, 0])
    assert ours.fit_.names == tuple(ours.feature_names_in_)


@pytest.mark.parametrize(
    "cv",
    [
        KFold(4),
        TimeSeriesSplit(3),
        ShuffleSplit(3, test_size=10, random_state=0),
        ShuffleSplit(1, test_size=10, random_state=0),
        RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    ],
    ids=str,
)
def test_any_splitter_gives_lassocvs_curve(data, cv):
    X, y, _ = data
    alphas = np.geomspace(1, 0.01, 8)
    theirs = LassoCV(alphas=alphas, cv=cv, tol=1e-12).fit(X, y)
    ours = ShrinkRegressorCV(prior=js.LaplacePrior(scale=1), lams=N * alphas, cv=cv).fit(X, y)
    assert_allclose(ours.cv_result_.mean, theirs.mse_path_.reshape(8, -1).mean(1))
    assert_allclose(ours.lam_, N * theirs.alpha_)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    assert "best_1se" in repr(ours.cv_result_)


def test_repeating_the_splits_does_not_shrink_the_standard_error(data):
    X, y, _ = data
    pairs = list(KFold(4).split(X))
    once, often = (ShrinkRegressorCV(lams=[9, 1], cv=pairs * times).fit(X, y).cv_result_.se for times in (1, 5))
    assert_allclose(often / np.sqrt(20 / 19), once / np.sqrt(4 / 3))  # but for the divisor of the variance


def test_groups_weights_and_the_one_se_rule(data):
    X, y, weights = data
    groups = np.arange(N) % 4
    ours = ShrinkRegressorCV(prior="lasso", cv=GroupKFold(4), rule="1se").fit(X, y, weights, groups)
    expected = js.cross_validate(X, y, prior=js.LaplacePrior(), folds=groups, weights=weights).best_1se
    assert_allclose(ours.coef_, expected.coef)


@pytest.mark.parametrize(
    ("estimator", "options", "words"),
    [
        (ShrinkRegressor(prior="net"), {}, "'ridge', 'lasso'"),
        (ShrinkRegressor(js.LaplacePrior()), {}, "prior="),
        (ShrinkRegressor(js.Multinomial()), {}, "ShrinkClassifier"),
        (ShrinkClassifier(js.Poisson()), {}, "ShrinkRegressor"),
        (ShrinkRegressorCV(rule="best"), {}, "rule"),
        (ShrinkRegressorCV(), {"groups": np.arange(N)}, "GroupKFold"),
        (ShrinkRegressorCV(cv=[]), {}, "at least one split"),
        (ShrinkClassifierCV(cv=[([0, 1, 2], [4, 6])], loss="auc"), {}, "both classes"),
    ],
)
def test_bad_settings_are_explained(data, estimator, options, words):
    with pytest.raises(js.InputError, match=words):
        estimator.fit(data[0], np.arange(N) % 2, **options)
