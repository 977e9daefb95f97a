"""`infer` under JAX's transformations, against finite differences of answers in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import irls, spread
from scipy import stats
from scipy.special import expit

import jaxshrink as js

N, P = 24, 2
_rng = np.random.default_rng(3)
X, X_STEP = _rng.normal(size=(2, N, P))
Y, Y_STEP, WEIGHT_STEP = _rng.normal(size=(3, N))
LABELS = _rng.binomial(1, expit(X[:, 0])).astype(float)


def differences(function, h):
    """The first and second derivatives at 0, to fourth order."""
    a, b, c, d, e = (function(k * h) for k in range(-2, 3))
    return (a - 8 * b + 8 * d - e) / (12 * h), (-a + 16 * b - 30 * c + 16 * d - e) / (12 * h**2)


def moved(t):
    """``X``, ``y``, weights, offset and ``lam``, all moving along a line."""
    return X + t * X_STEP, Y + t * Y_STEP, 2 + t * WEIGHT_STEP, t * X_STEP[:, 0], 3 + t


def test_ridge_has_the_right_first_and_second_derivatives(x64):
    def ours(t):
        X, y, weights, offset, lam = moved(t)
        result = js.infer(X, y, prior=js.GaussianPrior(), lam=lam, weights=weights, offset=offset)
        return jnp.hstack([result.params, result.se, result.p_value, result.confint()[:, 1], result.aic])

    def truth(t):
        X, y, weights, offset, lam = moved(t)
        A, n = np.column_stack([np.ones(N), X]), weights.sum()
        gram = A.T * weights @ A
        inverse = np.linalg.inv(gram + lam * np.diag([0, *spread(X, weights)[1] ** 2]))
        params, k = inverse @ A.T @ (weights * (y - offset)), np.trace(inverse @ gram)
        rss = weights @ (y - offset - A @ params) ** 2
        se, t = np.sqrt(np.diag(inverse) * rss / (n - k)), stats.t(n - k)
        aic = n * np.log(2 * np.pi * rss / n) + n + 2 * (k + 1)
        return np.hstack([params, se, 2 * t.sf(abs(params / se)), params + t.isf(0.025) * se, aic])

    def mixed(t):
        values = ours(t)
        return mix @ values, values

    # Forward over reverse, as in `jax.hessian`. One compilation gives each value's slope, and both orders of a mix.
    mix = np.linspace(1, 2, 13)
    (slope, values), (second, slopes) = jax.jit(lambda t: jax.jvp(jax.grad(mixed, has_aux=True), (t,), (1.0,)))(0.0)
    expected = differences(truth, 1e-3)
    assert_allclose(values, truth(0), rtol=1e-10)
    assert_allclose([slope, *slopes], [mix @ expected[0], *expected[0]], rtol=1e-7)
    assert_allclose(second, mix @ expected[1], rtol=1e-6)


def test_float32_and_failures_in_a_batch():
    """The lanes are sound, separated, weighted by fractions, and left with a constant column."""
    design = np.column_stack([X[:, 0], np.arange(N) % 2])
    labels = np.array([LABELS, X[:, 0] > 0, LABELS, LABELS], np.float32)
    weights = np.array([np.ones(N), np.ones(N), np.full(N, 1.5), np.arange(N) % 2], np.float32)

    def batch(X):
        results = jax.vmap(lambda y, w: js.infer(X, y, js.Binomial(), weights=w, cov="hc3"))(labels, weights)
        return results.se[:, 1], results

    def truth(t):
        A = np.column_stack([np.ones(N), design + t * X_STEP])
        mean = expit(A @ irls(A[:, 1:], LABELS, np.zeros(3), 20)[-1])
        influence = A @ np.linalg.inv(A.T * mean * (1 - mean) @ A)
        leverage = mean * (1 - mean) * (influence * A).sum(1)
        return np.linalg.norm(influence[:, 1] * (LABELS - mean) / (1 - leverage))

    slopes, results = jax.jit(jax.jacrev(batch, has_aux=True))(jnp.asarray(design, jnp.float32))
    assert results.status.tolist() == [0, js.Status.NO_SOLUTION, js.Status.BAD_INPUT, js.Status.NO_SOLUTION]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results) if leaf.dtype.kind == "f"} == {"float32"}
    assert_allclose(results.se[0, 1], truth(0), rtol=1e-4)
    assert_allclose(np.sum(np.asarray(slopes)[0] * X_STEP), differences(truth, 1e-3)[0], rtol=1e-3)
    for values in (slopes, results.params, results.cov, results.p_value, results.leverage, results.fit.coef):
        assert np.isfinite(np.asarray(values)[0]).all()
        assert np.isnan(np.asarray(values)[1:]).all()

    sound, failed = (jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], results) for i in (0, 1))
    assert_allclose(sound.drop1().statistic, js.infer(design, LABELS, js.Binomial()).drop1().statistic, rtol=1e-5)
    assert "se: (4, 3)" in repr(results)
    for result, words in [(results, "one fit"), (failed, "NO_SOLUTION")]:
        with pytest.raises(js.InputError, match=words):
            result.summary()


def test_jax_arrays_keep_their_precision():
    ours, truth = js.infer(jnp.asarray(X, jnp.float32), jnp.asarray(Y, jnp.float32)), js.infer(X, Y)
    for name in ("params", "cov", "p_value", "aic", "standardized_residuals"):
        assert isinstance(getattr(ours, name), jax.Array)
        assert getattr(ours, name).dtype == np.float32
        assert_allclose(getattr(ours, name), getattr(truth, name), rtol=1e-4)
