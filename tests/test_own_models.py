"""Users' own likelihoods and priors, and the solver that never forms a Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from simulated import classification, regression

import jaxshrink as js


class Huber(js.Likelihood):
    delta: float = 1.0

    def log_prob(self, eta, y):
        size = jnp.abs(y - eta)
        return -jnp.where(size < self.delta, (y - eta) ** 2 / 2, self.delta * (size - self.delta / 2))


class StudentT(js.Likelihood):
    df: float = 3.0

    def log_prob(self, eta, y):
        return -(self.df + 1) / 2 * jnp.log1p((y - eta) ** 2 / self.df)


class SoftFusion(js.Prior):
    """Neither separable nor quadratic."""

    width: float = 0.5

    def log_prob(self, coef):
        return -jnp.sum(jnp.sqrt(jnp.diff(coef) ** 2 + self.width**2)) - coef @ coef / 2

    def gradient(self, coef):
        pull = np.diff(coef) / np.sqrt(np.diff(coef) ** 2 + self.width**2)
        return coef - np.diff(pull, prepend=0, append=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("likelihood", "score"), [(Huber(), lambda r: np.clip(r, -1, 1)), (StudentT(), lambda r: 4 * r / (3 + r**2))]
)
def test_robust_paths_are_stationary_and_ignore_outliers(seed, likelihood, score):
    X, y = regression(np.random.default_rng(seed))
    y[:5] += 100
    cv = js.cross_validate(X, y, likelihood, js.LaplacePrior(), folds=4)
    for fit in cv.path:
        assert oracles.violation(X, y, fit.coef, fit.intercept, l1=fit.lam, mean=lambda eta: y - score(y - eta)) < 2e-6
    assert_allclose(cv.path.coef[-1], [1.5, -1, 0.5, 0, 0, 0], atol=0.5)
    eta = cv.best.predict(X, kind="link")
    assert_allclose(cv.best.deviance, -2 * jax.jit(likelihood.log_prob)(eta, y).sum(), rtol=1e-5)
    with pytest.raises(js.InputError, match="kind='link'"):
        cv.best.predict(X)


def test_huber_far_into_its_linear_zone(rng):
    X, y = regression(rng)
    y = 1e3 * y
    fit = js.path(X, y, Huber(), js.LaplacePrior(), lams=[5, 0.5])[1]
    assert oracles.violation(X, y, fit.coef, fit.intercept, l1=0.5, mean=lambda eta: y - np.clip(y - eta, -1, 1)) < 2e-6


def test_smooth_prior_of_ones_own(rng):
    (X, y), prior = classification(rng), SoftFusion()
    cv = js.cross_validate(X, y, js.Binomial(), prior, folds=3)
    for fit in cv.path[40::20]:
        smooth = lambda coef, lam=fit.lam: lam * prior.gradient(coef)  # noqa: E731
        coef, _ = oracles.proximal_gradient(X, lambda eta: y - expit(eta), smooth=smooth, rate=0.05)
        assert_allclose(fit.coef, coef, atol=1e-5)


def test_smooth_problem_too_large_for_a_hessian(rng):
    (X, y), prior = classification(rng, 20, 50_000), SoftFusion()
    fit = js.fit(X, y, js.Binomial(), prior, lam=500)
    residual = y - expit(X @ fit.coef + fit.intercept)
    assert abs(residual @ X - 500 * prior.gradient(fit.coef)).max() < 1e-6 * abs(residual).sum()
    assert np.isnan(fit.df)


@pytest.mark.parametrize("seed", range(5))
def test_group_lasso_meets_its_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    (X, y), groups = classification(rng, 80, 9), np.array([0, 1, 0, 1, 2, 2, 2, 3, 1])
    X = (X + seed * rng.normal(size=(80, 1))) * 10.0 ** rng.uniform(-2, 2, 9)
    path = js.path(X, y, js.Binomial(), js.GroupLaplacePrior(groups))
    assert not path.coef[0].any()
    assert path.coef[1].any()
    for fit in path:
        pull, u = (y - fit.predict(X)) @ (X - X.mean(0)) / X.std(0) / fit.lam, fit.coef * X.std(0)
        for members in groups == np.arange(4)[:, None]:
            if u[members].any():
                direction = u[members] / np.linalg.norm(u[members])
                assert_allclose(pull[members], np.sqrt(members.sum()) * direction, atol=2e-6)
            else:
                assert np.linalg.norm(pull[members]) <= np.sqrt(members.sum()) * (1 + 2e-6)


def test_group_lasso_agrees_with_skglm(rng, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # compiling would take far longer than solving
    import skglm

    X, y = regression(rng)
    sizes = np.array([1, 2, 3])
    peer = skglm.GroupLasso(sizes.tolist(), alpha=15 / 80, weights=np.sqrt(sizes), tol=1e-12).fit(X, y)
    fit = js.fit(X, y, prior=js.GroupLaplacePrior(np.repeat([0, 1, 2], sizes), scale=1), lam=15)
    assert 0 < np.count_nonzero(fit.coef) < 6
    assert_allclose(fit.coef, peer.coef_, atol=1e-8)
