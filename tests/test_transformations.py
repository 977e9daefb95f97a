"""The verbs under jit and vmap, and in float32."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from simulated import classification, regression

import jaxshrink as js

LAMS = np.array([3.0, 20, 0.5])


def test_jitted_and_eager_calls_agree_and_trace_once(rng, x64):
    def validate(X, y, prior):
        return js.cross_validate(X, y, js.Binomial(), prior, folds=np.arange(80) % 3, loss="mse", tol=1e-9)

    jitted = jax.jit(chex.assert_max_traces(validate, n=1))
    for ratio in (0.3, 0.9):
        (X, y), prior = classification(rng), js.ElasticNetPrior(ratio)
        traced, eager = jitted(X, 2 * y - 1, prior), validate(X, 2 * y - 1, prior)
        chex.assert_trees_all_close(
            *(
                (cv.lams, cv.mean, cv.se, cv.index_1se, cv.fold_coef, cv.path.df, cv.best.coef)
                for cv in (traced, eager)
            ),
            atol=1e-7,
        )
        assert_array_equal(traced.predict(X, kind="class"), eager.predict(X, kind="class"))


@pytest.mark.parametrize(("batching", "n"), [("sequential", 80), ("sequential", 1_000), ("vmap", 80)])
def test_nested_vmaps_of_tables_and_of_a_value_that_a_model_closes_over(rng, x64, batching, n):
    def fit(power, X, y):
        class Tempered(js.Likelihood):
            def log_prob(self, eta, y):
                return power * (y * eta - jnp.logaddexp(0, eta))

        result = js.path(X, y, Tempered(), js.LaplacePrior(), lams=np.array([9.0, 2]), batching=batching)[1]
        return result.coef, result.intercept

    powers, tables = np.array([0.5, 3]), [classification(rng, n) for _ in range(3)]
    fits = jax.vmap(jax.vmap(fit, (None, 0, 0)), (0, None, None))(powers, *map(np.stack, zip(*tables, strict=True)))
    for i, j in np.ndindex(2, 3):
        assert oracles.violation(*tables[j], *(part[i, j] for part in fits), l1=2 / powers[i], mean=expit) < 1e-6


@pytest.mark.parametrize("count", [0, 601])
def test_any_number_of_tiny_fits_come_back_in_their_order(rng, x64, count):
    x, ys = np.linspace(-1, 1, 20), rng.normal(size=(count, 20))
    slopes = jax.vmap(lambda y: js.fit(x, y, prior=js.LaplacePrior(scale=1), lam=1).coef[0])(ys)
    assert_allclose(slopes, oracles.soft_threshold(ys @ x, 1) / (x @ x), atol=1e-9)


@pytest.mark.parametrize("n", [60_000, 1_000_000])
@pytest.mark.parametrize(("likelihood", "mean"), [(js.Gaussian(), lambda eta: eta), (js.Binomial(), expit)])
def test_float32_sums_hold_up_on_many_sorted_rows_of_few_values(rng, n, likelihood, mean):
    X = 1.0 * (rng.random((n, 3)) < 0.3)
    y = 1.0 * (X @ [0.5, 0.5, 0.3] + rng.logistic(size=n) > 0)
    X, y = X[np.argsort(y, kind="stable")], np.sort(y)
    fit = jax.jit(lambda X, y: js.fit(X, y, likelihood, js.LaplacePrior(), lam=n / 100))(np.float32(X), np.float32(y))
    assert oracles.violation(X, y, np.float64(fit.coef), float(fit.intercept), l1=n / 100, mean=mean) < 5e-4


def test_float32_derivatives_of_long_sums_are_those_of_least_squares(rng):
    X, y = regression(rng, 5_000, 3)
    gradient = jax.grad(lambda y: js.fit(np.float32(X), y).coef[0])(np.float32(y))
    exact = np.linalg.pinv(X - X.mean(0))[0]
    assert_allclose(gradient, exact, atol=1e-4 * np.abs(exact).max())


def test_one_failure_stays_in_its_lane(x64):
    x = np.arange(4.0)
    ys = jnp.array([[0.0, 1, 0, 1], [0, 0, 1, 1], [0, jnp.nan, 0, 1]])

    def slope(x, y):
        fit = js.fit(x, y, js.Binomial())
        return fit.coef[0], fit.status

    (slopes, status), gradients = jax.jit(jax.vmap(jax.value_and_grad(slope, has_aux=True), (None, 0)))(x, ys)
    assert status.tolist() == [js.Status.OK, js.Status.NO_SOLUTION, js.Status.BAD_INPUT]
    assert_allclose(slopes[0], js.fit(x, [0, 1, 0, 1], js.Binomial()).coef[0])
    assert np.isfinite(gradients[0]).all()
    assert np.isnan(slopes[1:]).all()
    assert np.isnan(gradients[1:]).all()


def test_one_failure_leaves_its_neighbours_on_a_path_alone(rng, x64):
    X, y = regression(rng, 30, 4)
    X[:, 3] = X[:, 0]
    path, pull_back = jax.vjp(
        jax.jit(lambda X, lams: js.path(X, y, prior=js.GaussianPrior(), lams=lams).coef), X, np.array([2.0, 0, -1])
    )
    assert_allclose(path[0], oracles.ridge_path(X, y, [2])[0][0])
    assert np.isnan(path[1:]).all()
    assert all(np.isfinite(part).all() for part in pull_back(jnp.zeros((3, 4)).at[0].set(1)))
    assert np.isnan(pull_back(jnp.zeros((3, 4)).at[1].set(1))[0]).all()


def test_wide_path_on_a_fixed_working_set_fails_when_it_overflows(rng, x64):
    X, y = regression(rng, 40, 500)
    eager = js.path(X, y, prior=js.LaplacePrior(), lams=[30, 15, 0.5])
    traced = jax.jit(lambda X: js.path(X, y, prior=js.LaplacePrior(), lams=eager.lams, max_active=20))(X)
    assert eager.df[1] < 20 < eager.df[2]
    assert traced.status.tolist() == [0, 0, js.Status.TOO_MANY_ACTIVE]
    assert_allclose(traced.coef[:2], eager.coef[:2], atol=1e-7)
    assert np.isnan(traced.coef[2]).all()


@pytest.mark.parametrize("enable_x64", [False, True])
def test_float32_in_gives_float32_out(rng, enable_x64):
    X, y = classification(rng)
    with jax.enable_x64(enable_x64):
        cv = js.cross_validate(jnp.asarray(X, jnp.float32), y, js.Binomial(), js.LaplacePrior())
    floats = [leaf for leaf in jax.tree.leaves(cv) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == np.float32 for leaf in floats)
    assert_allclose(cv.mean, js.cross_validate(X, y, js.Binomial(), js.LaplacePrior()).mean, rtol=1e-3)


def test_float32_layer_with_a_dead_unit_and_a_warm_start(rng):
    X, y = classification(rng)
    X[:, 4] = 0

    @jax.jit
    @jax.value_and_grad
    def loss(X, start, max_iter):
        return js.fit(X, y, js.Binomial(), js.LaplacePrior(), lam=2.0, init=start, max_iter=max_iter).deviance

    exact = js.fit(X, y, js.Binomial(), js.LaplacePrior(), lam=2.0)
    live = np.delete(X, 4, axis=1), y, np.delete(exact.coef, 4), exact.intercept
    assert oracles.violation(*live, l1=2, mean=expit) < 1e-6
    value, gradient = loss(X, (exact.coef + 1e-3, exact.intercept), 2)
    assert value.dtype == gradient.dtype == np.float32
    assert_allclose(value, exact.deviance, rtol=1e-5)
    assert np.isfinite(gradient).all()
    assert np.isnan(loss(X, (0 * exact.coef, 0 * exact.intercept), 2)[0])  # too few steps from a cold start


def test_concrete_data_stay_concrete_inside_a_callers_jit(rng):
    X, y = regression(rng)
    seen = []
    jax.jit(lambda: seen.append(js.fit(X, y).coef))()
    assert seen[0].dtype == np.float64
    assert_allclose(seen[0], oracles.ridge_path(X, y, [0])[0][0], rtol=1e-12)


def test_visible_arguments_are_checked_under_a_transformation(rng):
    X, y = regression(rng)
    with pytest.raises(js.InputError, match="weights"):
        jax.grad(lambda lam: js.fit(X, y, prior=js.GaussianPrior(), lam=lam, weights=-abs(y)).deviance)(1.0)
    with pytest.raises(js.InputError, match="n_classes"):
        jax.jit(lambda y: js.fit(X, y, js.Multinomial()))(np.arange(80) % 3)
