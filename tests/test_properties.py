"""What must hold for any data. All problems are padded to one shape, so each model is compiled once."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import spread
from scipy.special import expit, softmax

import jaxshrink as js

# Each model is a likelihood, the derivative of its log in eta, a way to draw y, and the prior's share of L1.
MODELS = {
    "gaussian lasso": (js.Gaussian(), lambda eta, y: y - eta, lambda rng, eta: rng.normal(eta), 1),
    "gaussian ridge": (js.Gaussian(), lambda eta, y: y - eta, lambda rng, eta: rng.normal(eta), 0),
    "logistic lasso": (js.Binomial(), lambda eta, y: y - expit(eta), lambda rng, eta: rng.binomial(1, expit(eta)), 1),
    "poisson net": (js.Poisson(), lambda eta, y: y - np.exp(eta), lambda rng, eta: rng.poisson(np.exp(eta)), 0.5),
    "multinomial ridge": (
        js.Multinomial(3),
        lambda eta, y: np.eye(3)[y] - softmax(eta, axis=1),
        lambda rng, eta: np.digitize(rng.logistic(eta), [-1, 1]),
        0,
    ),
}

for_each_model = pytest.mark.parametrize("model", MODELS)
seeded = settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    factor: np.ndarray
    lam: float

    def rows(self, index):
        return self._replace(**{name: getattr(self, name)[index] for name in ("X", "y", "weights", "offset")})


@st.composite
def cases(draw, model, rows=(4, 40), columns=(1, 15)):
    """Tall or wide, with correlation up to 0.99. The first rows have weight and different responses."""
    n, p = draw(st.integers(*rows)), draw(st.integers(*columns))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    X = rng.normal(size=(n, p)) + draw(st.sampled_from([0, 1, 10])) * rng.normal(size=(n, 1))
    y = MODELS[model][2](rng, 2 * np.tanh(X[:, 0]))
    y[:3] = 0, 1, 2 if "multinomial" in model else 1
    weights = rng.integers(0, draw(st.sampled_from([2, 4])), n) + (np.arange(n) < 4.0)
    offset = rng.normal(size=n) * draw(st.sampled_from([0, 0.5]))
    return Case(X, y, 1.0 * weights, offset, rng.uniform(0.5, 2, p), 10 ** draw(st.floats(-1.5, 1)))


def solved(verb, model, case, **options):
    likelihood, *_, ratio = MODELS[model]
    priors = {0: js.GaussianPrior(factor=case.factor), 1: js.LaplacePrior(factor=case.factor)}
    prior = priors.get(ratio, js.ElasticNetPrior(ratio, factor=case.factor))
    return verb(case.X, case.y, likelihood, prior, weights=case.weights, offset=case.offset, **options)


def fit(model, case):
    return solved(js.fit, model, case, lam=case.lam, tol=1e-10)


def assert_same(one, other):
    assert_allclose(one.coef, other.coef, atol=1e-6)
    assert_allclose(one.intercept, other.intercept, atol=1e-6)
    assert_allclose([one.deviance, one.df], [other.deviance, other.df], atol=1e-6)


@for_each_model
@seeded
@given(data=st.data())
def test_the_optimality_conditions_hold_at_the_default_tolerance(model, data):
    case, (_, score, _, ratio) = data.draw(cases(model)), MODELS[model]
    result, (centre, sd) = solved(js.fit, model, case, lam=case.lam), spread(case.X, case.weights)
    eta = ((case.X @ result.coef + result.intercept).T + case.offset).T
    residual, u, strength = score(eta, case.y).T * case.weights, result.coef.T * sd, case.lam * case.factor
    pull = residual @ (case.X - centre) / sd - (1 - ratio) * strength * u
    breach = np.where(u == 0, np.maximum(abs(pull) - ratio * strength, 0), pull - ratio * strength * np.sign(u))
    assert abs(np.append(breach, residual.sum(-1))).max() <= 1e-6 * (case.lam if ratio else abs(residual).sum())


@for_each_model
@seeded
@given(data=st.data())
def test_the_order_of_rows_and_columns_changes_nothing(model, data):
    case = data.draw(cases(model))
    rows, columns = (data.draw(st.permutations(range(size))) for size in case.X.shape)
    plain = fit(model, case)
    shuffled = fit(model, case._replace(X=case.X[:, columns], factor=case.factor[columns]).rows(rows))
    assert_allclose(shuffled.coef, plain.coef[columns], atol=1e-6)
    assert_allclose(shuffled.intercept, plain.intercept, atol=1e-6)


@for_each_model
@seeded
@given(data=st.data())
def test_the_units_of_columns_and_weights_change_no_prediction(model, data):
    case = data.draw(cases(model))
    p, total = case.X.shape[1], 10 ** data.draw(st.floats(-12, 12))
    units = 10 ** np.array(data.draw(st.lists(st.floats(-12, 12), min_size=p, max_size=p)))
    origins = np.array(data.draw(st.lists(st.floats(-1e4, 1e4), min_size=p, max_size=p)))
    other = case._replace(X=(case.X + origins) * units, weights=case.weights * total, lam=case.lam * total)
    plain, converted = fit(model, case), fit(model, other)
    assert_allclose((converted.coef.T * units).T, plain.coef, atol=1e-6)
    assert_allclose(other.X @ converted.coef + converted.intercept, case.X @ plain.coef + plain.intercept, atol=1e-6)


@for_each_model
@seeded
@given(data=st.data())
def test_whole_weights_are_repeated_rows(model, data):
    case = data.draw(cases(model))
    repeated = case._replace(weights=np.ones(len(case.y))).rows(np.repeat(range(len(case.y)), case.weights.astype(int)))
    assert_same(fit(model, case), fit(model, repeated))


@for_each_model
@seeded
@given(data=st.data())
def test_each_fit_on_a_path_in_any_order_is_the_lone_fit(model, data):
    case = data.draw(cases(model))
    lams = 10 ** np.array(data.draw(st.lists(st.floats(-1.5, 2), min_size=2, max_size=4)))
    for lam, on_path in zip(lams, solved(js.path, model, case, lams=lams, tol=1e-10), strict=True):
        assert_same(on_path, fit(model, case._replace(lam=lam)))


JITTED = jax.jit(fit, static_argnums=0)


@pytest.mark.parametrize("model", ["gaussian ridge", "logistic lasso"])
@seeded
@given(data=st.data())
def test_jitted_and_concrete_calls_agree(model, data):
    case = data.draw(cases(model, rows=(16, 16), columns=(10, 10)))  # as many as half of the rows have no weight
    with jax.enable_x64(True):
        traced = jax.device_get(JITTED(model, case))
    assert_same(traced, fit(model, case))
