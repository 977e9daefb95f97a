"""Stepwise selection, against the same rules applied to statsmodels' fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxshrink as js

N, P = 90, 5
FAMILIES = {
    "gaussian": (js.Gaussian(), sm.families.Gaussian(), lambda rng, eta: rng.normal(eta)),
    "poisson": (js.Poisson(), sm.families.Poisson(), lambda rng, eta: rng.poisson(np.exp(eta))),
    "gamma": (js.Gamma(), sm.families.Gamma(sm.families.links.Log()), lambda rng, eta: rng.gamma(2, np.exp(eta))),
}


def simulated(rng, family="gaussian"):
    X, offset = rng.normal(size=(N, P)) + rng.normal(size=(N, 1)) / 2, rng.normal(size=N) / 3
    return X, FAMILIES[family][2](rng, X @ [0.5, 0, -0.3, 0, 0.15] + offset).astype(float), offset


def reference(X, y, offset, family, direction, criterion):
    """The columns moved at each step, and the criterion after it."""
    scaled = family != "poisson"

    def fit(kept):
        A = np.column_stack([np.ones(len(y)), X[:, sorted(kept)]])
        return sm.GLM(y, A, FAMILIES[family][1], offset=offset).fit(tol=1e-12)

    def value(old, new):
        if criterion != "test":
            llf = new.family.loglike(y, new.mu, scale=new.deviance / len(y) if scaled else 1)
            return -2 * llf + (2 if criterion == "aic" else np.log(len(y))) * (len(new.params) + scaled)
        larger, change = max(old, new, key=lambda fit: len(fit.params)), abs(old.deviance - new.deviance)
        return stats.f.sf(change / larger.scale, 1, larger.df_resid) if scaled else stats.chi2.sf(change, 1)

    kept, steps = set() if direction == "forward" else set(range(P)), []
    while True:
        now = fit(kept)
        movable = [j for j in range(P) if direction != ("forward" if j in kept else "backward")]
        values = {j: value(now, fit(kept ^ {j})) for j in movable}
        if criterion == "test":
            good = sorted((j for j in values if j in kept and values[j] > 0.05), key=values.get, reverse=True)
            good += sorted((j for j in values if j not in kept and values[j] < 0.05), key=values.get)
        else:
            good = sorted((j for j in values if values[j] < value(now, now)), key=values.get)
        if not good:
            return steps, now
        kept ^= {good[0]}
        steps.append((f"x{good[0]}", values[good[0]]))


@pytest.mark.parametrize("criterion", ["aic", "bic", "test"])
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_is_the_best_move(rng, family, direction, criterion):
    X, y, offset = simulated(rng, family)
    weights = rng.integers(0, 3, N)
    result = js.stepwise(X, y, FAMILIES[family][0], direction, criterion, offset=offset, weights=weights)
    steps, last = reference(*(values.repeat(weights, 0) for values in (X, y, offset)), family, direction, criterion)
    assert [step.term for step in result.steps[1:]] == [term for term, _ in steps]
    assert_allclose([step.value for step in result.steps[1:]], [value for _, value in steps], rtol=1e-4)
    assert_allclose(result.predict(X, offset).repeat(weights), last.mu, rtol=1e-5)
    assert_array_equal(result.selected, result.fit.coef != 0)


def test_a_dropped_column_can_come_back():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(20, P)).cumsum(1), rng.normal(size=20)
        y += X[:, 1] / 2
        result = js.stepwise(X, y)
        if any(step.action == "add" for step in result.steps):
            steps, _ = reference(X, y, np.zeros(20), "gaussian", "both", "aic")
            assert [step.term for step in result.steps[1:]] == [term for term, _ in steps]
            return
    pytest.fail("no data set led to an addition")


def test_each_class_beyond_the_first_costs_a_coefficient(rng):
    X = rng.normal(size=(N, 3))
    y = np.argmax(X[:, :1] * [-1, 0, 1] + rng.gumbel(size=(N, 3)), axis=1)
    result = js.stepwise(X, y, js.Multinomial(), criterion="bic")
    assert result.terms == ("x0",) and result.steps[-1].df == 2
    assert_allclose(result.steps[-1].value, sm.MNLogit(y, sm.add_constant(X[:, 0])).fit(disp=0).bic)


def test_a_known_sigma_is_used(rng):
    X, y, _ = simulated(rng)
    result = js.stepwise(X, y, js.Gaussian(sigma=2))
    misfit = -2 * stats.norm.logpdf(y, result.predict(X), 2).sum()
    assert_allclose(result.steps[-1].value, misfit + 2 * (result.selected.sum() + 1))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("direction", ["forward", "both"])
def test_units_and_redundant_columns_change_nothing(rng, family, direction):
    X, y, _ = simulated(rng, family)
    plain = js.stepwise(X, y, FAMILIES[family][0], direction)
    moved = np.column_stack([(X + 1e5) * np.geomspace(1e-30, 1e30, P), X[:, 0], np.full(N, 0.1)])
    result = js.stepwise(moved, y, FAMILIES[family][0], direction)
    assert result.terms == plain.terms
    assert_allclose(result.steps[-1].value, plain.steps[-1].value)


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_factors_move_whole_and_interactions_hold_their_main_effects(rng, direction):
    frame = pd.DataFrame(rng.normal(size=(N, 3)), columns=["a", "b", "noise"])
    frame["g"], frame["h"] = rng.choice(list("pqr"), N), rng.choice(list("uvw"), N)
    frame["y"] = 2 * frame.a * frame.b + 3 * (frame.g == "r") + rng.normal(size=N) / 3
    result = js.stepwise("y ~ a * b + noise + C(g) + C(h)", frame, direction=direction, criterion="bic")
    assert [step.df for step in result.steps if step.term.startswith("C(")] == [2]
    assert result.predict(frame).shape == (N,)
    if direction == "forward":
        assert "a:b" not in result.terms or {"a", "b"} < set(result.terms)
        result = js.stepwise(
            "y ~ a * b + noise + C(g) + C(h)", frame, direction=direction, criterion="bic", force="a:b"
        )
    assert set(result.terms) == {"a", "b", "a:b", "C(g)"} and result.selected.sum() == 5


def test_forced_terms_stay_and_steps_can_be_limited(rng):
    X, y, _ = simulated(rng)
    for direction in ("forward", "both"):
        assert js.stepwise(X, y, direction=direction, criterion="bic", force=[1, 3]).selected[[1, 3]].all()
    assert js.stepwise(X, y, direction="forward", max_steps=1).selected.sum() == 1


@pytest.mark.parametrize("criterion", ["aic", "test"])
def test_an_exact_fit_stops_at_its_own_columns(rng, criterion):
    X = rng.normal(size=(N, P))
    for direction in ("forward", "both"):
        assert js.stepwise(X, X[:, 1] - X[:, 3], direction=direction, criterion=criterion).terms == ("x1", "x3")
        assert js.stepwise(X, np.ones(N), direction=direction, criterion=criterion).terms == ()


def test_more_columns_than_rows(rng):
    X, y = rng.normal(size=(8, 20)), rng.normal(size=8)
    assert js.stepwise(X, y, direction="forward").selected.sum() <= 6
    with pytest.raises(js.InputError, match="forward"):
        js.stepwise(X, y)


def test_a_candidate_with_no_estimate_is_named(rng):
    X, y, _ = simulated(rng, "poisson")
    X[:, 3] = y == 0
    with pytest.raises(js.NoSolutionError, match=r"column 3.*max_steps=0"):
        js.stepwise(X, y, js.Poisson(), "forward")


def test_the_result_prints_pickles_and_makes_a_frame(rng):
    X, y, _ = simulated(rng)
    frame = pd.DataFrame(X, columns=["<a>", *"bcde"])
    result = js.stepwise(frame, y, criterion="test")
    assert "<a>" in repr(result) and "<a>" not in result._repr_html_()
    assert_array_equal(pickle.loads(pickle.dumps(result)).predict(frame), result.predict(frame))
    assert list(result.to_frame()) == ["action", "term", "df", "deviance", "p_value"]


@pytest.mark.parametrize(
    "bad",
    [{"direction": "up"}, {"criterion": "cp"}, {"alpha": 5}, {"max_steps": -1}, {"weights": np.full(N, 1 / N)}],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_arguments_are_named(rng, bad):
    with pytest.raises(js.InputError, match=next(iter(bad))):
        js.stepwise(*simulated(rng)[:2], **bad)
