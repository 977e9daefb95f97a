"""The quick routes for long paths on larger data. Each must finish by itself, since a retry would hide its faults."""

import jax
import numpy as np
import pytest
from oracles import spread, violation
from scipy.linalg import null_space
from scipy.sparse import csr_array
from scipy.special import expit, softmax
from sklearn.linear_model import lars_path

import jaxshrink as js
from jaxshrink.fitting import failures
from jaxshrink.inputs import storage
from jaxshrink.solvers import hasty, hessians, screening, tableaus, tall, working_sets
from jaxshrink.solvers.certificate import Settings
from jaxshrink.solvers.factored import Factored
from jaxshrink.solvers.jagged import Jagged
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane, Task
from jaxshrink.tuning import cross_validation

MODELS = {
    "gaussian": (js.Gaussian(), lambda eta: eta, lambda rng, mean: rng.normal(mean)),
    "binomial": (js.Binomial(), expit, lambda rng, mean: rng.binomial(1, mean)),
    "poisson": (js.Poisson(), np.exp, lambda rng, mean: rng.poisson(mean)),
}


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr(failures, "_with_care", None)
    monkeypatch.setattr(working_sets, "_walk", None)
    monkeypatch.setattr(cross_validation, "_fits_without", None)


def drawn(rng, family, n, p):
    """Correlated columns in any units, the response, and the lam at which the first column enters."""
    X = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1))
    _, mean, draw = MODELS[family]
    y = 1.0 * draw(rng, mean(X[:, :20] @ rng.normal(size=20) / 5))
    X *= rng.uniform(0.1, 10, p)
    return X, y, np.abs((y - y.mean()) @ X / X.std(0)).max()


def assert_optimal_in_every_fold(result, X, y, mean, l1_ratio=1):
    paths = (result.path.coef, *result.fold_coef), (result.path.intercept, *result.fold_intercept)
    for fold, (coefs, intercepts) in enumerate(zip(*paths, strict=True), -1):
        kept = result.folds != fold
        training = X[kept], y[kept]
        for lam, coef, intercept in zip(result.lams * kept.mean(), coefs, intercepts, strict=True):
            penalties = {"l1": lam * l1_ratio, "l2": lam * (1 - l1_ratio)}
            assert violation(*training, coef, intercept, **penalties, mean=mean) < 2.1e-6


@pytest.mark.parametrize(
    ("family", "n", "p", "l1_ratio"),
    [
        ("gaussian", 300, 900, 1),  # a tableau that is handed on, and columns screened in float32
        ("gaussian", 300, 900, 0.5),
        ("poisson", 500, 300, 1),  # a stale tableau
        ("binomial", 500, 300, 0.5),
        ("binomial", 2_000, 270, 0),  # a team
    ],
)
def test_long_paths_are_optimal_in_every_fold(rng, no_retries, family, n, p, l1_ratio):
    (X, y, top), (likelihood, mean, _) = drawn(rng, family, n, p), MODELS[family]
    prior = {1: js.LaplacePrior(), 0: js.GaussianPrior()}.get(l1_ratio) or js.ElasticNetPrior(l1_ratio)
    lams, folds = top * np.geomspace(1, 0.005, 40), np.arange(n) % 4
    result = js.cross_validate(X, y, likelihood, prior, lams=lams, folds=folds)
    assert np.count_nonzero(result.path.coef[-1]) > 150
    assert_optimal_in_every_fold(result, X, y, mean, l1_ratio)


def test_columns_that_are_fixed_count_wherever_they_stand_in_a_set(rng, no_retries):
    (X, y, top), fixed = drawn(rng, "poisson", 150, 600), np.arange(600) >= 500
    model = {"likelihood": js.Poisson(), "prior": js.LaplacePrior(), "lams": top * np.geomspace(3, 0.8, 20)}
    path = js.path(X, y, **model, lower=np.where(fixed, 1e-4, -np.inf), upper=np.where(fixed, 1e-4, np.inf))
    rest = {"mean": np.exp, "offset": 1e-4 * X[:, fixed].sum(1)}
    for fit in path:
        assert violation(X[:, ~fixed], y, fit.coef[~fixed], fit.intercept, l1=fit.lam, **rest) < 2e-6


def test_a_team_finishes_on_rare_levels(rng, no_retries):
    X = np.hstack([rng.normal(size=(9_000, 30)), rng.random((9_000, 30)) < 0.001])
    y = 1.0 * rng.binomial(1, expit((X - X.mean(0)) / X.std(0) @ rng.normal(size=60) / 6))
    lams = np.abs((y - y.mean()) @ X / X.std(0)).max() * np.geomspace(1, 1e-3, 100)
    result = js.cross_validate(X, y, js.Binomial(), js.LaplacePrior(), lams=lams, folds=np.arange(len(y)) % 4)
    assert_optimal_in_every_fold(result, X, y, expit)


def test_each_lane_has_its_own_curvature_in_a_rare_column(rng, x64):
    n, folds = 8_000, (slice(0, 4_000), slice(4_000, 8_000))
    columns = np.stack([np.ones(n), rng.choice([-1, 1], n), np.sqrt(1_000) * (np.arange(n) % 1_000 == 0)])
    weights = np.array([np.ones(n), 2 * (np.arange(n) >= 4_000), 2 * (np.arange(n) < 4_000)]) / n
    rows = Rows(js.Poisson(), columns, np.ones((1, n)), weights[0], np.zeros(n))
    task, thetas = Task(rows, Lane(weights, None, None), None, folds), np.array([[0, 1, b] for b in (0, -0.1, 0.1)])
    with np.errstate(invalid="ignore"):
        found = hessians.of_lanes(task, thetas, 0, hessians.prominence(task), np.float64)
    np.testing.assert_allclose(found, (weights * np.exp(thetas @ columns))[:, None] * columns @ columns.T, atol=1e-12)


@pytest.mark.parametrize(
    ("correlation", "unit", "dtype"),
    [(0.99, 1, np.float32), (0.999, 1, np.float64), (0, 1e-30, np.float64), (0, 1e30, np.float64)],
)
def test_float32_is_only_for_a_hessian_that_it_can_hold(correlation, unit, dtype):
    hessian = unit * np.array([[1, 10 * correlation, 0], [10 * correlation, 100, 0], [0, 0, 0]])
    limit = np.array([np.inf, np.inf, 0])  # the last is padding
    assert tableaus.dtype_for(hessian, Penalty(-limit, limit)) == dtype


@pytest.mark.parametrize(
    ("noise", "unit", "dtype"), [(1, 1, np.float32), (1e-2, 1, np.float64), (0, 1, np.float64), (1, 1e50, np.float64)]
)
def test_a_sets_tableau_leaves_float32_where_that_would_not_give_newtons_step(rng, x64, noise, unit, dtype):
    columns, curvatures = rng.normal(size=(8, 200)), unit * rng.uniform(0.5, 1, 200)
    columns[1] = columns[0] + noise * columns[1]
    step, limit, hessian = rng.normal(size=8), np.full(8, np.inf), columns * curvatures @ columns.T
    penalty = Penalty(-limit, limit, l1=np.ones(8))
    with np.errstate(all="ignore"):
        tableau = tableaus.formed(columns, curvatures, penalty, np.ones(8), np.float64(1), np.float32)
    assert tableau.matrix.base.dtype == dtype
    np.testing.assert_allclose(tableau.newton_step(-hessian @ step) @ columns, step @ columns, atol=2e-3)


@pytest.mark.parametrize("noise", [0, 1e-2])
def test_a_wide_glm_is_optimal_on_copied_columns(rng, noise):
    X, y, top = drawn(rng, "poisson", 150, 300)
    X = np.hstack([X, X + noise * X.std(0) * rng.normal(size=X.shape)])
    result = js.cross_validate(X, y, js.Poisson(), js.LaplacePrior(), lams=top * np.geomspace(1, 0.02, 40), folds=3)
    assert_optimal_in_every_fold(result, X, y, np.exp)


@pytest.mark.parametrize("ends", [[50], [3_001], [3, 20, 50], [1_000, 1_001, 2_990]])
@pytest.mark.parametrize("used", [slice(None), [0, 5]])
def test_gradients_by_blocks_count_each_row_once_in_each_lane_that_keeps_it(rng, x64, ends, used):
    n, folds = ends[-1], tuple(map(slice, [0, *ends], ends)) if len(ends) > 1 else ()
    columns, y, offset = rng.normal(size=(9, n)), rng.integers(3, size=n), rng.normal(size=(3, n))
    weights, thetas = np.tile(rng.random(n), (1 + len(folds), 1)), np.zeros((1 + len(folds), 4, 3, 9))
    thetas[..., used] = rng.normal(size=thetas[..., used].shape)
    for training, fold in zip(weights[1:], folds, strict=True):
        training[fold] = 0
    weights /= weights.sum(1, keepdims=True)
    rows = Rows(js.Multinomial(3), columns, 1.0 * y, weights[0], offset)
    found, terms = tall.in_blocks(Task(rows, None, None, folds), rows, thetas[0, ..., 0].size)(thetas)
    slopes = weights[:, None, None] * (softmax(thetas @ columns + offset, axis=2) - np.eye(3)[:, y])
    np.testing.assert_allclose(found, slopes @ columns.T, atol=1e-13)
    np.testing.assert_allclose(terms, np.abs(slopes).sum(-1))


def test_a_team_on_blocks_of_rows_keeps_their_weights_and_offsets(rng, no_retries, monkeypatch):
    monkeypatch.setattr(tall, "LARGE", 0)
    X, y, top = drawn(rng, "poisson", 20_011, 30)
    weights, offset, folds = rng.integers(3, size=len(y)), rng.normal(size=len(y)) / 4, rng.binomial(2, 0.4, len(y))
    lams = top * np.geomspace(1, 1e-3, 30)
    result = js.cross_validate(
        X, y, js.Poisson(), js.LaplacePrior(), lams=lams, folds=folds, weights=weights, offset=offset
    )
    paths = (result.path.coef, *result.fold_coef), (result.path.intercept, *result.fold_intercept)
    for fold, coefs, intercepts in zip(range(-1, 3), *paths, strict=True):
        rows = {"weights": weights * (folds != fold), "offset": offset}
        for lam, coef, intercept in zip(lams * rows["weights"].sum() / weights.sum(), coefs, intercepts, strict=True):
            assert violation(X, y, coef, intercept, l1=lam, mean=np.exp, **rows) < 2e-6


@pytest.mark.parametrize(("n", "p"), [(200, 50), (100, 110), (500, 450)])
@pytest.mark.parametrize("lower", [None, 0])
def test_a_least_squares_path_is_the_one_that_lars_finds(rng, no_retries, n, p, lower):
    X, y, top = drawn(rng, "gaussian", n, p)
    path = js.path(X, y, prior=js.LaplacePrior(), lams=top * np.geomspace(2, 1e-3, 30), lower=lower)
    standard = (X - X.mean(0)) / X.std(0)
    knots, _, coefs = lars_path(standard, y - y.mean(), method="lasso", positive=lower == 0, max_iter=9999)
    known = path.lams > n * knots[-2]  # under a limit, its last leg stops short
    expected = np.array([np.interp(-path.lams[known], -n * knots, coef) for coef in coefs]).T
    assert known.sum() > 10
    np.testing.assert_allclose(path.coef[known] * X.std(0), expected, atol=1e-8)
    np.testing.assert_array_equal(path.coef[known] != 0, abs(expected) > 1e-12)


def test_a_least_squares_path_passes_ties_and_copies(rng, no_retries):
    X = rng.integers(0, 2, (40, 30))[:, rng.integers(0, 30, 60)].astype(float)
    y = X[:, :4].sum(1) + rng.integers(0, 2, 40)
    for fit in js.path(X, y, prior=js.LaplacePrior()):
        assert violation(X, y, fit.coef, fit.intercept, l1=fit.lam) < 1e-6


@pytest.mark.parametrize("terms", [{}, {"lower": -0.01}, {"mean": 0.001}, {"responses": 2}, {"kind": jax.numpy.array}])
def test_wide_folds_are_those_fitted_alone(rng, x64, terms):
    X, y, top = drawn(rng, "gaussian", 45, 3_000)
    y, folds = np.column_stack([y, y[::-1]]) if "responses" in terms else y, np.arange(45) % 3
    model = {"prior": js.LaplacePrior(mean=terms.get("mean", 0.0)), "lower": terms.get("lower")}
    lams = top * np.geomspace(1, 0.1, 120)
    result, errors = js.cross_validate(terms.get("kind", np.array)(X), y, lams=lams, folds=folds, **model), 0
    for fold in range(3):
        alone = js.path(X[folds != fold], y[folds != fold], lams=lams * 2 / 3, **model)
        np.testing.assert_allclose(result.fold_coef[fold], alone.coef, atol=1e-6)
        errors += ((alone.predict(X[folds == fold]) - y[folds == fold]) ** 2).sum(1)
    np.testing.assert_allclose(result.mean, errors / 45, rtol=1e-5)
    assert (result.source is None) == (set(terms) <= {"kind"})


def test_a_wild_init_is_ignored(rng):
    X, y = rng.normal(size=(20, 40)), rng.normal(size=20)
    fit = js.fit(X, y, prior=js.LaplacePrior(), init=(1e15 * null_space(X)[:, 0], 0.0))
    assert violation(X, y, fit.coef, fit.intercept, l1=fit.lam) < 1e-6


def test_a_wild_start_cannot_hide_behind_its_own_rounding(rng, x64):
    columns, y, limit = np.insert(rng.normal(size=(39, 20)), 0, 1, axis=0), rng.normal(size=20), np.full(40, np.inf)
    rows = Rows(js.Gaussian(), columns, y, np.full(20, 0.05), np.zeros(20))
    penalty, lams = Penalty(-limit, limit, l1=np.sign(np.arange(40.0))), np.array([0.2, 0.1])
    wild = 1e16 * null_space(columns.T)[:, 0]
    outcome = hasty.walk(rows, penalty, lams, wild, Settings(np.float64(1e-6), np.int32(100)), np.arange(40), None)
    assert outcome is None or abs(outcome[0].theta).max() < 10


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_elastic_nets_df_is_the_trace_of_its_hat_matrix(rng, family):
    X, y, top = drawn(rng, family, 120, 100)
    path = js.path(X, y, MODELS[family][0], js.ElasticNetPrior(0.5), lams=top * np.array([3, 0.3, 0.01]))
    for fit in (path[0], path[1], path[2]):
        weights = fit.predict(X) if family == "poisson" else np.ones(len(y))
        active = np.column_stack([np.ones(len(y)), (X / spread(X)[1])[:, fit.coef != 0]])
        information = active.T * weights @ active
        ridge = fit.lam / 2 * np.diag(np.arange(len(information)) > 0)
        np.testing.assert_allclose(fit.df, np.trace(np.linalg.solve(information + ridge, information)) - 1, atol=1e-8)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_group_lassos_df_is_how_far_the_fitted_values_follow_the_responses(rng, x64, wrap):
    X, y, top = drawn(rng, "gaussian", 20, 30)
    prior = js.GroupLaplacePrior(np.arange(30) % 10, rng.uniform(0.5, 2, 30), factor=1.0 * (np.arange(10) > 0))

    def fit(y):
        return js.fit(X, y, prior=prior, lam=top / 20, tol=1e-11)

    moves = [fit(y + nudge).predict(X) - fit(y - nudge).predict(X) for nudge in 1e-5 * np.eye(20)]
    assert 6 < np.count_nonzero(fit(y).coef) < 30
    np.testing.assert_allclose(wrap(lambda y: fit(y).df)(y), np.trace(moves) / 2e-5 - 1, atol=1e-4)


def test_the_hessian_of_group_norms_keeps_classes_apart(rng, x64):
    limit, groups = np.full(6, np.inf), np.array([0, 1, 2, 1, 2, 2])
    penalty, theta = Penalty(-limit, limit, (groups > 0) * rng.random(6), groups), rng.normal(size=(3, 6))
    theta[1, groups == 2] = 0
    expected = jax.hessian(penalty.rough)(theta, 0.7).reshape(18, 18)
    np.testing.assert_allclose(penalty.rough_hessian(theta, 0.7), expected, atol=1e-12)


@pytest.mark.parametrize(("family", "p"), [("binomial", 390), ("poisson", 900)])
def test_a_glms_ridge_path_on_few_rows_needs_no_factors(rng, no_retries, monkeypatch, family, p):
    monkeypatch.setattr(Factored, "at", None)
    (X, y, _), (likelihood, mean, *_) = drawn(rng, family, 400, p), MODELS[family]
    path = js.path(X, y, likelihood, js.GaussianPrior())
    for lam, coef, intercept in zip(path.lams, path.coef, path.intercept, strict=True):
        assert violation(X, y, coef, intercept, l2=lam, mean=mean) < 2e-6


@pytest.mark.parametrize(("n", "p", "hold"), [(30, 90, np.asarray), (90, 30, csr_array), (30, 90, csr_array)])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_df_of_wide_and_of_sparse_ridge_is_the_trace_of_its_hat_matrix(rng, monkeypatch, n, p, hold, family):
    monkeypatch.setattr(storage, "BLOCK", 0)  # so that a small sparse X stays sparse
    X, y, _ = drawn(rng, family, n, p)
    X *= rng.random(X.shape) < 0.5
    fit = js.fit(hold(X), y, MODELS[family][0], js.GaussianPrior(scale=1), lam=7)
    design = np.insert(X, 0, 1, axis=1)
    information = design.T * (fit.predict(X) if family == "poisson" else 1) @ design
    hat = np.linalg.solve(information + 7 * np.diag(np.arange(p + 1) > 0), information)
    np.testing.assert_allclose(fit.df, np.trace(hat) - 1, atol=1e-8)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5_000), (3_000, 40), (70_000, 3)])
@pytest.mark.parametrize("density", [0, 0.02, 0.9])
def test_a_jagged_matrix_is_the_one_that_it_was_made_from(rng, x64, shape, density):
    dense = rng.normal(size=shape) * (rng.random(shape) < 2 * density * rng.random((shape[0], 1)))
    jagged, vectors = Jagged.of(csr_array(dense)), rng.normal(size=(shape[1], 3))
    np.testing.assert_array_equal(jagged.in_scipy(shape).toarray(), dense)
    product = jax.jit(Jagged.times, static_argnums=2)(jagged, vectors, shape[0])
    np.testing.assert_allclose(product, dense @ vectors, atol=1e-10)


def test_the_df_of_classes_leaves_out_their_common_shift(rng):
    X, y, free = rng.normal(size=(120, 4)), np.arange(120) % 3, np.arange(5) < 2
    fit = js.fit(X, y, js.Multinomial(), js.GaussianPrior(scale=1, factor=~free[1:]), lam=20)
    design, chances = np.insert(X, 0, 1, axis=1), fit.predict(X)
    variances = chances[:, None] * (np.eye(3) - chances[..., None])
    information = np.einsum("nkl,ni,nj->kilj", variances, design, design).reshape(15, 15)
    hat = np.linalg.pinv(information + 20 * np.diag(np.tile(~free, 3)), 1e-10) @ information
    np.testing.assert_allclose(fit.df, np.trace(hat) - 2, atol=1e-8)


def test_many_columns_of_several_classes_need_no_tableau(rng, monkeypatch):
    monkeypatch.setattr(failures, "_with_care", None)
    X = rng.normal(size=(90, 400))
    y = np.argmax(X[:, :3] + rng.gumbel(size=(90, 3)), axis=1)
    for fit in js.path(X, y, js.Multinomial(), js.LaplacePrior(), lams=np.geomspace(15, 1, 10)):
        pull = ((X - X.mean(0)) / X.std(0)).T @ (np.eye(3)[y] - softmax(fit.intercept + X @ fit.coef, axis=1)) / fit.lam
        assert np.where(fit.coef == 0, abs(pull) - 1, abs(pull - np.sign(fit.coef))).max() < 1.01e-6


@pytest.mark.parametrize("noise", [1, 1e-7])
def test_squared_errors_keep_their_digits_however_good_the_fit(rng, noise):
    X, weights, folds = rng.normal(size=(120, 4)), rng.uniform(0, 2, 120), np.arange(120) % 3
    y = X @ [1, 2, 3, 4] + noise * rng.normal(size=120)
    result = js.cross_validate(X, y, prior=js.LaplacePrior(), lams=[10, noise], folds=folds, weights=weights)
    held_out = y[:, None] - np.einsum("nlp,np->nl", result.fold_coef[folds], X) - result.fold_intercept[folds]
    np.testing.assert_allclose(result.mean, weights @ held_out**2 / weights.sum(), rtol=1e-7)
    residuals = y - result.path.coef @ X.T - result.path.intercept[:, None]
    np.testing.assert_allclose(result.path.deviance, residuals**2 @ weights, rtol=1e-7)


def test_a_moved_tableau_is_the_swept_hessian_of_its_new_columns(rng):
    columns, curvatures = rng.normal(size=(330, 400)), rng.uniform(0.5, 1, 400)
    theta, limit = 1.0 * (np.arange(310) < 200), np.full(310, np.inf)
    penalty = Penalty(-limit, limit, l1=np.ones(310), precision=np.ones(310))
    old = tableaus.formed(columns[:310], curvatures, penalty, theta, np.float64(3), np.float64)
    rows, weights = rng.normal(size=old.matrix.rows.shape), rng.normal(size=old.matrix.weights.shape)
    saved = old.matrix._replace(
        base=old.matrix.base + rows.T * weights @ rows, rows=rows, weights=weights, used=len(rows)
    )
    names = rng.permutation(np.r_[:290, 310:330])
    places = np.where(names < 310, names, -1)
    new = tableaus.moved(old._replace(matrix=saved), places, columns[names], curvatures, penalty, np.float64(3))

    hessian = (columns[names] * curvatures @ columns[names].T + 3 * np.eye(310)) / np.outer(new.scale, new.scale)
    active, rest = names < 200, names >= 200
    inverse, cross = np.linalg.inv(hessian[active][:, active]), hessian[active][:, rest]
    matrix = new.matrix.base - new.matrix.rows.T * new.matrix.weights @ new.matrix.rows - 2 * np.diag(active)
    np.testing.assert_array_equal(new.swept, active)
    np.testing.assert_allclose(matrix[active][:, active], -inverse, atol=1e-6)
    np.testing.assert_allclose(matrix[active][:, rest], inverse @ cross, atol=1e-6)
    np.testing.assert_allclose(matrix[rest][:, rest], hessian[rest][:, rest] - cross.T @ inverse @ cross, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_float32_gradients_are_within_their_stated_doubt(rng, x64, unit):
    weights = rng.lognormal(0, 3, 200)
    weights /= weights.sum()
    columns = rng.standard_cauchy((500, 200))
    columns /= np.sqrt(columns**2 @ weights)[:, None]
    slopes = unit * weights * rng.normal(size=(2, 3, 200))
    rows = Rows(js.Gaussian(), columns.astype(np.float32), weights, weights, weights)
    gradients, doubts = jax.device_get(jax.jit(screening._pulled)(rows, slopes, abs(slopes).sum(-1)))
    errors = abs(gradients - slopes @ columns.T).max(-1)
    assert np.all((errors > 0) & (errors < doubts) & (doubts < 1e-4 * unit))
