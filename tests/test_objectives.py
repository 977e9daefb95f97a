"""The log densities, against SciPy's and against the formulas of the manual."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from simulated import regression

import jaxshrink as js

pytestmark = pytest.mark.usefixtures("x64")
ETA = np.array([-2.0, -0.3, 0.0, 1.2])


def by_row(method, *rows):
    return jax.jit(jax.vmap(method))(*rows)


@pytest.mark.parametrize(
    ("likelihood", "y", "distribution"),
    [
        (js.Gaussian(), [1, -1, 0, 4], stats.norm(ETA)),
        (js.Gaussian(sigma=2.5), [1, -1, 0, 4], stats.norm(ETA, 2.5)),
        (js.Binomial(), [0, 1, 1, 0], stats.bernoulli(special.expit(ETA))),
        (js.Binomial("probit"), [0, 1, 1, 0], stats.bernoulli(special.ndtr(ETA))),
        (js.Binomial("cloglog"), [1, 0, 1, 1], stats.bernoulli(-np.expm1(-np.exp(ETA)))),
        (js.Poisson(), [0, 1, 5, 2], stats.poisson(np.exp(ETA))),
        (js.NegativeBinomial(3.0), [0, 1, 5, 2], stats.nbinom(3, 3 / (3 + np.exp(ETA)))),
        (js.Gamma(), [0.1, 1, 5, 2], stats.expon(scale=np.exp(ETA))),
    ],
)
def test_density_mean_and_variance(likelihood, y, distribution):
    log_density = getattr(distribution, "logpmf", None) or distribution.logpdf
    assert_allclose(by_row(likelihood.log_prob, ETA, np.array(y, float)), log_density(y), rtol=1e-12)
    assert_allclose(by_row(likelihood.mean, ETA), distribution.mean(), rtol=1e-12)
    assert_allclose(by_row(likelihood.variance, distribution.mean()), distribution.var(), rtol=1e-12)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binomial_is_finite_and_concave_far_in_the_tails(link):
    eta, y = np.tile([-800.0, -40, -12, -1, 0, 1, 7, 40, 800], 2), np.repeat([0.0, 1], 9)
    log_prob = js.Binomial(link).log_prob
    value, slope, curvature = (by_row(f, eta, y) for f in (log_prob, jax.grad(log_prob), jax.hessian(log_prob)))
    assert np.isfinite([value, slope, curvature]).all()
    assert (curvature <= 0).all()
    assert (slope * (2 * y - 1) >= 0).all()


def test_logit_keeps_its_curvature_in_both_tails():
    eta = np.array([-40.0, 0, 40])
    curvature = by_row(jax.hessian(js.Binomial().log_prob), eta, np.ones(3))
    assert_allclose(curvature, -special.expit(eta) * special.expit(-eta), rtol=1e-12)


def test_penalties_are_those_of_the_manual(rng):
    coef, mean, (scale, factor) = *rng.normal(size=(2, 4)), rng.uniform(0.5, 2, (2, 4))
    u, cov = (coef - mean) / scale, np.cov(rng.normal(size=(4, 20)))
    grouped = 3 * np.sqrt(3) * np.linalg.norm((coef / scale)[[0, 2, 3]]) + 2 * abs(coef / scale)[1]
    for prior, penalty in [
        (js.GaussianPrior(mean, scale, factor), factor @ u**2 / 2),
        (js.GaussianPrior(mean, cov=cov), (coef - mean) @ np.linalg.solve(cov, coef - mean) / 2),
        (js.LaplacePrior(mean, scale, factor), factor @ abs(u)),
        (js.ElasticNetPrior(0.3, mean, scale, factor), factor @ (0.3 * abs(u) + 0.7 * u**2 / 2)),
        (js.GroupLaplacePrior(["b", "a", "b", "b"], scale, np.array([2.0, 3])), grouped),
    ]:
        assert_allclose(-jax.jit(type(prior).log_prob)(prior, coef), penalty, rtol=1e-12)


def test_log_posterior_is_the_objective(rng):
    X, y = regression(rng)
    coef, weights, offset = rng.normal(size=6), rng.uniform(size=80), rng.normal(size=80)
    sd = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal())
    expected = weights @ stats.norm.logpdf(y, 0.5 + X @ coef + offset) - 3 * abs(coef) @ sd
    value = js.log_posterior(coef, 0.5, X, y, js.Gaussian(), js.LaplacePrior(), 3, weights=weights, offset=offset)
    assert_allclose(value, expected, rtol=1e-12)


def test_a_new_density_does_not_inherit_the_least_squares_solver():
    class Quartic(js.Gaussian):
        def log_prob(self, eta, y):
            return -((y - eta) ** 4)

    assert not Quartic.least_squares
    with pytest.raises(TypeError, match="subclass Prior"):

        class Bridge(js.LaplacePrior):
            def log_prob(self, coef):
                return -(abs(coef) ** 1.5).sum()


def test_models_with_like_fields_are_told_apart_by_the_caches_of_compiled_code():
    assert jax.tree.structure(js.Gamma()) != jax.tree.structure(js.Poisson())
    assert jax.tree.structure(js.LaplacePrior()) != jax.tree.structure(js.GaussianPrior())
    assert jax.tree.structure(js.LaplacePrior(scale=1)) == jax.tree.structure(js.LaplacePrior(scale=2))
