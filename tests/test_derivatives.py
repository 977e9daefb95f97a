"""First and second derivatives, against finite differences of solutions that NumPy finds.

Each test moves every argument along a random direction of its own, by one entry of ``t``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import soft_threshold, spread
from scipy.optimize import brentq
from scipy.special import expit, softmax
from simulated import classification, counts, regression

import jaxshrink as js

pytestmark = pytest.mark.usefixtures("x64")


def assert_derivatives(ours, truth, rng, *arguments):
    """The gradient in each argument's move, and second derivatives along two mixtures of all the moves."""
    directions = [
        rng.uniform(0.5, 1, np.shape(a)) * rng.choice([-1, 1], np.shape(a)) * (0.1 + abs(a)) / 4 for a in arguments
    ]
    count, mixtures = len(arguments), rng.normal(size=(len(arguments), 2)) / len(arguments) ** 0.5

    def moved(function):
        return lambda t: function(*(a + step * d for a, step, d in zip(arguments, t, directions, strict=True)))

    def gradient_twice(t):
        return (jax.grad(moved(ours))(t),) * 2

    hessian, gradient = jax.jit(jax.jacfwd(gradient_twice, has_aux=True))(np.zeros(count))
    expected = [oracles.differences(lambda s, axis=axis: moved(truth)(s * axis), 1)[0][0] for axis in np.eye(count)]
    assert np.abs(expected).min() > 1e-6  # so that each argument is really tested
    assert_allclose(gradient, expected, rtol=1e-5)
    bends = oracles.differences(lambda s: moved(truth)(mixtures @ s), 2)[1]
    assert_allclose(mixtures.T @ hessian @ mixtures, bends, atol=1e-4 * abs(bends).max())


def summary(coef, intercept):
    return (np.cos(np.arange(coef.size)) * coef.ravel()).sum() + (intercept**2).sum()


def test_ridge_in_closed_form():
    def slope(lam):
        return js.fit([0, 1, 2, 3], [1, 3, 2, 6], prior=js.GaussianPrior(scale=1), lam=lam).coef[0]

    assert_allclose([jax.grad(slope)(2.0), jax.jacfwd(slope)(2.0), jax.hessian(slope)(2.0)], [-1 / 7, -1 / 7, 2 / 49])


def test_higher_derivatives_survive_a_scan_of_the_callers_own():
    def slope(lam):  # 7 / (5 + lam)
        return js.fit([0, 1, 2, 3], [1, 3, 2, 6], prior=js.GaussianPrior(scale=1), lam=lam).coef[0]

    def total(shift):
        return jax.lax.map(slope, shift + np.array([2.0, 5])).sum()

    second, third = jax.jit(lambda shift: jax.jvp(jax.grad(jax.grad(total)), (shift,), (1.0,)))(0.0)
    assert_allclose([second, third], [14 / 7**3 + 14 / 10**3, -42 / 7**4 - 42 / 10**4])


def test_elastic_net_at_a_limit_in_every_argument(rng):
    def ours(X, y, weights, offset, lam, sigma, ratio, mean, factor, upper):
        model = js.Gaussian(sigma), js.ElasticNetPrior(ratio, mean, factor=factor)
        fit = js.fit(X, y, *model, lam=lam, weights=weights, offset=offset, upper=upper)
        return summary(fit.coef, fit.intercept)

    def truth(X, y, weights, offset, lam, sigma, ratio, mean, factor, upper):
        sd = spread(X, weights)[1]
        coef, intercept = oracles.proximal_gradient(
            X,
            lambda eta: (y - eta) / sigma**2,
            smooth=lambda b: lam * (1 - ratio) * factor * sd**2 * (b - mean),
            prox=lambda b, step: np.minimum(mean + soft_threshold(b - mean, step * lam * ratio * factor * sd), upper),
            weights=weights,
            offset=offset,
            rate=1,
        )
        assert (coef == upper).any()
        assert (coef == mean).any()
        return summary(coef, intercept)

    rows, columns = (
        (rng.uniform(0.5, 2, 30), rng.normal(size=30) / 4),
        (rng.normal(size=6) / 20, rng.uniform(0.5, 2, 6)),
    )
    assert_derivatives(ours, truth, rng, *regression(rng, 30), *rows, 4.0, 1.2, 0.7, *columns, np.full(6, 0.6))


def test_negative_binomial_under_a_full_covariance(rng):
    def ours(X, y, size, root):
        fit = js.fit(X, y, js.NegativeBinomial(size), js.GaussianPrior(cov=root @ root.T))
        return summary(fit.coef, fit.intercept)

    def truth(X, y, size, root):
        precision = np.linalg.inv(root @ root.T)
        score = lambda eta: size * (y - np.exp(eta)) / (size + np.exp(eta))  # noqa: E731
        return summary(*oracles.proximal_gradient(X, score, smooth=lambda b: precision @ b))

    X, y = counts(rng, 30, 3)
    assert_derivatives(ours, truth, rng, X, y + 0.5, 3.0, np.eye(3) + rng.normal(size=(3, 3)) / 5)


class Cauchy(js.Likelihood):
    width: float

    def log_prob(self, eta, y):
        return -jnp.log1p(((y - eta) / self.width) ** 2)


class Secant(js.Prior):
    rate: float

    def log_prob(self, coef):
        return -jnp.log(jnp.cosh(self.rate * jnp.cumsum(coef))).sum()


def test_settings_of_ones_own_models(rng):
    X, y = regression(rng, 30, 3)

    def ours(y, width, rate):
        fit = js.fit(X, y, Cauchy(width), Secant(rate))
        return summary(fit.coef, fit.intercept)

    def truth(y, width, rate):
        score = lambda eta: 2 * (y - eta) / (width**2 + (y - eta) ** 2)  # noqa: E731
        smooth = lambda coef: rate * np.tanh(rate * coef.cumsum())[::-1].cumsum()[::-1]  # noqa: E731
        return summary(*oracles.proximal_gradient(X, score, smooth=smooth, rate=1))

    assert_derivatives(ours, truth, rng, y, 2.0, 1.5)


def test_tweedie_group_lasso(rng):
    groups, (X, y) = np.array([0, 0, 1, 1, 2, 2]), counts(rng, 30)

    def ours(X, power, scale, factor):
        fit = js.fit(X, y, js.Tweedie(power), js.GroupLaplacePrior(groups, scale, factor), lam=3)
        return summary(fit.coef, fit.intercept)

    def truth(X, power, scale, factor):
        score = lambda eta: (y - np.exp(eta)) * np.exp((1 - power) * eta)  # noqa: E731
        prox = lambda u, step: oracles.shrink_groups(u, groups, step * 3 * factor * np.sqrt(2))  # noqa: E731
        u, intercept = oracles.proximal_gradient(X * scale, score, prox=prox)
        assert 0 < np.count_nonzero(u) < 6
        return summary(u * scale, intercept)

    assert_derivatives(ours, truth, rng, X, 1.4, rng.uniform(0.8, 1.2, 6), np.array([0.5, 1, 4]))


def test_multinomial_ridge(rng):
    X, y = rng.normal(size=(30, 3)), np.arange(30) % 3

    def ours(X, lam):
        fit = js.fit(X, y, js.Multinomial(), js.GaussianPrior(), lam=lam)
        return summary(fit.coef, fit.intercept)

    def truth(X, lam):
        score, smooth = lambda eta: np.eye(3)[y] - softmax(eta, axis=1), lambda b: lam * X.var(0)[:, None] * b
        return summary(*oracles.proximal_gradient(X, score, smooth=smooth, classes=3, rate=1))

    assert_derivatives(ours, truth, rng, X, 2.0)


def test_wide_logistic_lasso_never_forms_a_square_matrix(rng):
    X, y = classification(rng, 20, 150)

    def ours(X, lam):
        fit = js.fit(X, y, js.Binomial(), js.LaplacePrior(), lam=lam, max_active=14)
        return summary(fit.coef, fit.intercept)

    def truth(X, lam):
        prox = lambda b, step: soft_threshold(b, step * lam * X.std(0))  # noqa: E731
        return summary(*oracles.proximal_gradient(X, lambda eta: y - expit(eta), prox=prox, rate=20))

    assert_derivatives(ours, truth, rng, X, 3.5)
    program = str(jax.make_jaxpr(jax.grad(ours))(X, 3.5))
    assert "[16,16]" in program
    assert "[151,151]" not in program


def test_wide_ridge_at_tied_singular_values_with_its_df_and_leave_one_out(rng):
    X, y = np.linalg.qr(rng.normal(size=(30, 8)))[0].T, rng.normal(size=8)

    def ours(X, y, lam):
        result = js.leave_one_out(X, y, prior=js.GaussianPrior(scale=1), lams=lam[None])
        return summary(result.best.coef, result.best.intercept) + result.best.df + result.mean[0]

    def truth(X, y, lam):
        coef, intercept, df = oracles.ridge_path(X, y, [lam], 1)
        refits = [oracles.ridge_path(np.delete(X, i, 0), np.delete(y, i), [lam], 1) for i in range(8)]
        errors = [y[i] - X[i] @ b[0] - b0[0] for i, (b, b0, _) in enumerate(refits)]
        return summary(coef, intercept) + df[0] + np.mean(np.square(errors))

    assert_derivatives(ours, truth, rng, X, y, np.float64(0.7))


def test_cross_validated_loss_and_its_standard_error(rng):
    folds = np.arange(30) % 3

    def ours(X, y, weights, lams):
        cv = js.cross_validate(X, y, prior=js.LaplacePrior(), lams=lams, folds=folds, weights=weights)
        return (cv.mean + cv.se).sum()

    def truth(X, y, weights, lams):
        losses, shares = np.empty((3, 2)), np.bincount(folds, weights) / weights.sum()
        for fold, i in np.ndindex(3, 2):
            kept = weights * (folds != fold)
            by = lams[i] * (1 - shares[fold]) * spread(X, kept)[1]
            prox = lambda b, step, by=by: soft_threshold(b, step * by)  # noqa: E731
            coef, intercept = oracles.proximal_gradient(X, lambda eta: y - eta, prox=prox, weights=kept, rate=1)
            losses[fold, i] = np.average((y - X @ coef - intercept) ** 2, weights=weights - kept)
        return (shares @ losses + np.sqrt(shares @ (losses - shares @ losses) ** 2 / 2)).sum()

    assert_derivatives(ours, truth, rng, *regression(rng, 30, 4), rng.uniform(0.5, 2, 30), np.array([3.0, 12]))


def test_lam_that_is_solved_for(rng):
    X, y = regression(rng, 30, 3)

    def truth(t):
        return brentq(lambda lam: oracles.ridge_path(X, y, [lam])[2][0] - 2 - t[0], 0, 1e3, xtol=1e-13)

    lam, slope = jax.jvp(jax.jit(lambda df: js.fit(X, y, prior=js.GaussianPrior(), df=df).lam), (2.0,), (1.0,))
    assert_allclose([lam, slope], [truth([0]), oracles.differences(truth, 1)[0][0]], rtol=1e-6)
