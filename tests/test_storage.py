"""Sparse and memory-mapped X, against optimality conditions and least squares worked out in NumPy."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

import jaxshrink as js
from jaxshrink.inputs import storage, streaming


@pytest.fixture
def never_dense(monkeypatch):
    """Treats a matrix of any size as too large to make dense."""
    monkeypatch.setattr(storage, "BLOCK", 0)
    monkeypatch.setattr(storage, "MOST_GATHERED", 0)


def sparse_problem(rng, n, p):
    """With a column far from 0, a constant one, an empty one, and units of all sizes."""
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.1)
    signal = 3 * X[:, 3:8].sum(1) + (X[:, 3:8].sum(1) > 0)
    X[:, :3] = np.column_stack([1e6 + rng.normal(size=n), np.full(n, 0.1), np.zeros(n)])
    return X * 2.0 ** rng.integers(-20, 20, p), signal, rng.integers(0, 3, n).astype(float)


def breach(X, residuals, weights, coef, lam, l1_ratio):
    """The worst violation of the elastic net's optimality conditions, over lam."""
    varying = np.ptp(X, axis=0) > 0
    assert not coef[~varying].any()
    centred = (X - np.average(X, axis=0, weights=weights))[:, varying]
    sd = np.sqrt(np.average(centred**2, axis=0, weights=weights))
    u, weighted = coef[varying].T * sd, residuals.T * weights
    pull = weighted @ centred / sd / lam - (1 - l1_ratio) * u
    return max((abs(pull - l1_ratio * np.sign(u)) - l1_ratio * (u == 0)).max(), abs(weighted.sum(-1)).max() / lam)


@pytest.mark.parametrize(
    ("family", "p", "l1_ratio"),
    [("gaussian", 40, 1), ("gaussian", 40, 0), ("gaussian", 1100, 1), ("binomial", 1100, 0.5), ("binomial", 90, 0)],
)
def test_sparse_paths_are_optimal(never_dense, rng, family, p, l1_ratio):
    X, signal, weights = sparse_problem(rng, 300, p)
    y, mean, likelihood = signal + rng.logistic(size=300), lambda eta: eta, js.Gaussian()
    if family == "binomial":
        y, mean, likelihood = 1.0 * (y > 0), expit, js.Binomial()
    prior = {0: js.GaussianPrior(), 1: js.LaplacePrior()}.get(l1_ratio, js.ElasticNetPrior(l1_ratio))
    stored = scipy.sparse.csc_matrix(X)
    path = js.path(stored, y, likelihood, prior, lams=np.geomspace(100, 3, 10), weights=weights)
    assert np.array_equal(stored.toarray(), X)
    for fit in path:
        eta = X @ fit.coef + fit.intercept
        assert breach(X, y - mean(eta), weights, fit.coef, fit.lam, l1_ratio) < 1e-4
        np.testing.assert_allclose(fit.predict(stored, kind="link"), eta, atol=1e-7)
    if not l1_ratio:
        root = np.sqrt(weights * (1 if family == "gaussian" else expit(eta) * expit(-eta)))
        Z = np.delete(X * fit.prior.scale, [1, 2], axis=1)
        singular = np.linalg.svd((Z - np.average(Z, axis=0, weights=root**2)) * root[:, None], compute_uv=False)
        assert fit.df == pytest.approx(np.sum(singular**2 / (singular**2 + 3)))


def test_sparse_multinomial_is_optimal(never_dense, rng):
    X, signal, weights = sparse_problem(rng, 300, 40)
    y = np.digitize(signal + rng.normal(size=300), [-1, 1])
    fit = js.fit(scipy.sparse.coo_array(X), y, js.Multinomial(), js.LaplacePrior(), lam=8, weights=weights)
    chances = softmax(X @ fit.coef + fit.intercept, axis=1)
    assert breach(X, np.eye(3)[y] - chances, weights, fit.coef, 8, 1) < 1e-5
    np.testing.assert_allclose(fit.predict(scipy.sparse.csr_array(X)), chances, atol=1e-8)


def test_sparse_cross_validation_is_the_dense_one(never_dense, rng, monkeypatch):
    monkeypatch.setattr("jaxshrink.tuning.cross_validation.ALWAYS_KEPT", 0)
    X, signal, weights = sparse_problem(rng, 300, 40)
    options = {"prior": js.LaplacePrior(mean=1e-7), "weights": weights, "folds": 3, "intercept": False}
    y = signal + rng.normal(size=300)
    sparse, dense = (js.cross_validate(own[:, 1:], y, **options) for own in (scipy.sparse.csr_array(X), X))
    for field in ("lams", "mean", "se", "fold_coef"):
        np.testing.assert_allclose(getattr(sparse, field), getattr(dense, field), rtol=1e-5, atol=1e-12)


def levels(rng, n, count):
    codes = rng.permutation(np.arange(n) % count)
    return codes, scipy.sparse.csr_array((np.ones(n), (np.arange(n), codes)))[:, 1:]


def test_rates_of_many_levels_and_a_level_with_no_events(never_dense, rng):
    codes, X = levels(rng, 2000, 100)
    y = 1.0 + rng.poisson(2, 2000)
    rates = np.bincount(codes, y) / 20
    np.testing.assert_allclose(js.fit(X, y, js.Poisson()).coef, np.log(rates[1:] / rates[0]), atol=1e-8)
    np.testing.assert_allclose(js.fit(X, y).coef, rates[1:] - rates[0], atol=1e-11)
    with pytest.raises(js.NoSolutionError, match="along column 41 of X"):
        js.fit(X, y * (codes != 42), js.Poisson())


@pytest.mark.parametrize("likelihood", [js.Gaussian(), js.Poisson()])
def test_dependent_sparse_columns_are_named(never_dense, rng, likelihood):
    X = levels(rng, 2000, 99)[1]
    with pytest.raises(js.NoSolutionError, match=r"columns 3, 7, 98 of X are linearly dependent"):
        js.fit(scipy.sparse.hstack([X, X[:, [3]] + X[:, [7]]]), 1.0 + rng.poisson(2, 2000), likelihood)


def test_ill_conditioned_sparse_columns_fall_back_on_the_dense_solvers(rng, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK", 0)
    year = rng.uniform(2000, 2020, 300)
    X, y = np.column_stack([year, year**2, year**3, levels(rng, 300, 5)[1].toarray()]), rng.normal(size=300)
    Q = np.linalg.qr(np.column_stack([np.vander(year - 2010, 4), X[:, 3:]]))[0]
    np.testing.assert_allclose(js.fit(scipy.sparse.csr_array(X), y).predict(X), Q @ (Q.T @ y), atol=1e-6)


def test_sparse_refusals_and_missing_values(never_dense, rng):
    X, y, _ = sparse_problem(rng, 300, 40)
    with pytest.raises(js.InputError, match=r"sparse with shape \(300, 40\).*Use fit"):
        js.infer(scipy.sparse.csr_array(X), y)
    X[17, 5] = np.nan
    with pytest.raises(js.InputError, match="nan at row 17, column 5"):
        js.fit(scipy.sparse.csr_array(X), y)
    dropped = js.fit(scipy.sparse.csr_array(X), y, prior=js.GaussianPrior(), missing="drop")
    kept = np.arange(300) != 17
    assert breach(X[kept], y[kept] - dropped.predict(X[kept]), np.ones(299), dropped.coef, 1, 0) < 1e-5


class Counted(np.memmap):
    reads = 0

    def __getitem__(self, index):
        block = np.array(super().__getitem__(index))
        Counted.reads += block.size
        return block


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 2**12)

    def write(X):
        X.tofile(tmp_path / "X")
        Counted.reads = 0
        return Counted(tmp_path / "X", X.dtype, "r", shape=X.shape)

    return write


def test_a_mapped_matrix_is_read_once_for_weighted_least_squares(mapped, rng):
    X, Y = rng.normal(size=(3000, 6)).astype(np.float32) + 100, rng.normal(size=(3000, 2))
    weights, offset = rng.integers(0, 3, 3000), rng.normal(size=3000)
    fit = js.fit(mapped(X), Y, weights=weights, offset=offset)
    root = np.sqrt(weights)[:, None]
    params, rss, *_ = np.linalg.lstsq(np.column_stack([np.ones(3000), X]) * root, (Y - offset[:, None]) * root)
    np.testing.assert_allclose(np.vstack([fit.intercept, fit.coef]), params, rtol=1e-8)
    np.testing.assert_allclose(fit.deviance, rss)
    assert Counted.reads == X.size


@pytest.mark.parametrize("loss", ["deviance", "mae"])
def test_mapped_cross_validation_is_the_one_in_memory(mapped, rng, loss):
    X, folds = rng.normal(size=(3000, 6)), np.arange(3000) % 3
    X[:, 0] = np.where(folds == 0, X[:, 0], 0.1)  # constant in one training set
    y = X[:, :3].sum(1) + rng.normal(size=3000)
    streamed, held = (
        js.cross_validate(own, y, prior=js.LaplacePrior(), folds=folds, loss=loss) for own in (mapped(X), X)
    )
    for field in ("lams", "mean", "se", "folds", "fold_coef", "fold_intercept"):
        np.testing.assert_allclose(getattr(streamed, field), getattr(held, field), rtol=1e-6, atol=1e-9)
    assert not streamed.fold_coef[0, :, 0].any()
    assert Counted.reads == X.size


@pytest.mark.parametrize("likelihood", [js.Gaussian(), js.Poisson()])
def test_a_bad_value_in_a_mapped_matrix_is_named(mapped, rng, likelihood):
    X = rng.normal(size=(3000, 6))
    X[2500, 4] = np.inf
    with pytest.raises(js.InputError, match="inf at row 2500, column 4"):
        js.fit(mapped(X), np.ones(3000), likelihood)
