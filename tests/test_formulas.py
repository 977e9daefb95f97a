"""Formulas. The truth is least squares in NumPy, on designs built by hand."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from framed import N, assert_fits, libraries, refused, small_frame
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

import jaxshrink as js


@pytest.fixture
def data(rng):
    return small_frame(rng)


@libraries
def test_transforms_and_interactions(data, library):
    fit = js.fit("sqrt(z) ~ C(k) + g * x + I(x ** 2)", library(data))
    b, c, x = data.g == "b", data.g == "c", data.x
    assert_fits(fit, np.sqrt(data.z), data.k == 7, data.k == 9, b, c, x, x**2, b * x, c * x)
    assert fit.names[:2] == ("C(k)[T.7]", "C(k)[T.9]")
    variables = {term.name: term.variables for term in fit.schema.terms}
    marginal = [(a, b) for a in variables for b in variables if variables[a] < variables[b]]
    assert marginal == [("g", "g:x"), ("x", "g:x")]


def test_a_spline_keeps_its_training_knots(data):
    knots = [*[data.z.min()] * 4, data.z.median(), *[data.z.max()] * 4]
    basis = BSpline.design_matrix(data.z, knots, 3).toarray()[:, 1:]
    fit = js.fit("y ~ bs(z, df=4)", data)
    assert_fits(fit, data.y, basis)
    assert_allclose(fit.predict(data[3:4]), fit.intercept + basis[3:4] @ fit.coef)
    with refused("bs(z", "extrapolation"):
        fit.predict(data.assign(z=9.0))


def test_with_no_intercept_a_categorical_has_no_baseline(data):
    fits = js.fit("y ~ g - 1", data), js.fit("y ~ g", data, intercept=False), js.fit(data.g, data.y, intercept=False)
    for fit in fits:
        assert fit.names == ("g[a]", "g[b]", "g[c]")
        assert_allclose(fit.coef, data.groupby("g").y.mean())
        assert_allclose(fit.predict(data[:1]), data.y[data.g == "b"].mean())


def test_the_intercept_alone(data):
    assert_allclose(js.fit("y ~ 1", data).predict(data[:2]), [data.y.mean()] * 2)


def test_onehot_keeps_every_level(data):
    fit = js.fit("y ~ onehot(g)", data, prior=js.GaussianPrior(scale=1), lam=2)
    assert_allclose(fit.coef, (data.groupby("g").y.mean() - data.y.mean()) * 8 / (8 + 2))


def test_small_integers_do_not_wrap_around(data):
    assert_fits(js.fit("y ~ I(k ** 3)", data.astype({"k": "int8"})), data.y, data.k**3)


def test_a_boolean_response_models_true():
    frame = pd.DataFrame({"x": [0, 0, 0, 1, 1, 1], "y": [False, False, True, False, True, True]})
    for formula in "y ~ x", "I(y > 0) ~ x":
        fit = js.fit(formula, frame, js.Binomial())
        assert_allclose(fit.coef, [np.log(4)], rtol=1e-6)
        assert fit.predict(frame[2:4], kind="class").tolist() == [False, True]


def test_the_dot_leaves_out_responses_weights_and_offsets(data):
    frame = data.rename(columns={"x": 'it\'s "x" `<b>`', "y": "the y"}).drop(columns="g")
    fit = js.fit("center(`the y`) ~ .", frame, weights="k", offset="z")
    assert fit.names == ('it\'s "x" `<b>`',)
    repeated = data.loc[data.index.repeat(data.k)]
    assert_fits(fit, repeated.y - data.y.mean() - repeated.z, repeated.x)
    assert_allclose(fit.predict(frame, offset="z"), fit.intercept + fit.coef * data.x + data.z)
    with refused("offset"):
        fit.predict(frame)


def test_awkward_names_in_transforms(data):
    frame = data.rename(columns={"x": "Sepal.Length", "z": "a b", "k": "scale"})
    fit = js.fit("y ~ Sepal.Length + center(`a b`) + log(Q('scale'))", frame)
    assert_fits(fit, data.y, data.x, data.z - data.z.mean(), np.log(data.k))
    assert_allclose(fit.predict(frame[5:6]), fit.predict(frame)[5:6])


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ xx", ["'xx'", "Did you mean 'x'"]),
        ("y ~ . - xx", ["'xx'"]),
        ("y ~ log(w)", ["log(w)", "none of your variables"]),
        ("y ~ x + offset(z)", ["offset="]),
        ("y ~ (x", ["cannot be read"]),
        ("y ~ log(x +)", ["cannot be read"]),
        ("x + z", ["y ~ a + b"]),
        ("y ~ x | g", ["|"]),
        ("y:z ~ x", ["left"]),
        ("y ~ log(k - 6)", ["'log(k - 6)'", "row 'r0'"]),
        ("log(k - 6) ~ x", ["'log(k - 6)'", "row 'r0'"]),
        ("g ~ x", ["'g'", "row 'r0'"]),
        ("y ~ C(g, levels=['a', 'b'])", ["'c'", "row 'r2'"]),
    ],
)
def test_a_bad_formula_is_explained(data, formula, words):
    with refused(*words):
        js.fit(formula, data)


def test_a_main_effect_stays_while_its_interaction_is_in(data):
    assert len(js.infer("y ~ g * x + C(k)", data).drop1().statistic) == 2
    data["y"] += 50 * data.x * (data.g == "b")
    assert js.stepwise("y ~ g * x", data).terms == ("g", "x", "g:x")


def test_errors_of_the_fit_use_the_encoded_names(data):
    with pytest.raises(js.NoSolutionError, match=r"'g\[T.b\]', 'twin'"):
        js.fit("y ~ x + g + twin", data.assign(twin=data.g == "b"))


@pytest.mark.parametrize(
    "terms",
    [
        "2:x + z",
        "C(g, contr.treatment('b')) * poly(x, 2)",
        "C(g, contr.sum):z + C(k, contr.poly)",
        "cr(z, df=3, constraints='center') + scale(x)",
        "g:C(k) - 1",
    ],
)
def test_rows_are_predicted_alone_as_they_were_fitted(data, terms):
    fit = js.fit(f"y ~ {terms}", data)
    alone = np.concatenate([fit.predict(data[i : i + 1]) for i in range(N)])
    assert_allclose(np.sum((data.y - alone) ** 2), fit.deviance)


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(z / z.max())", "I(x > x.median())", "x.rank()"])
def test_a_term_that_cannot_be_repeated_fits_but_does_not_predict(data, term):
    with refused("all the rows"):
        js.fit(f"y ~ {term}", data).predict(data[:5])


def test_a_fit_is_a_pytree_with_an_equal_layout_each_time(data):
    first, second = (js.fit("y ~ center(x) + g", data.assign(y=y)) for y in (data.y, data.z))
    assert hash(first.schema) == hash(second.schema)
    total = jax.tree.map(np.add, first, second)
    assert_allclose(jax.jit(lambda fit: fit.predict(data))(total), total.predict(data), rtol=1e-5)


def test_a_new_process_imports_little_and_reads_a_pickle(data, tmp_path):
    fit = js.fit("y ~ center(x) + C(g) + bs(z, df=4)", data)
    (tmp_path / "fit").write_bytes(pickle.dumps(fit))
    (tmp_path / "rows").write_bytes(pickle.dumps((data[:2], fit.predict(data[:2]))))
    script = """
import pickle, sys, jaxshrink
assert not {"pandas", "polars", "formulaic", "matplotlib", "sklearn"} & set(sys.modules)
rows, expected = pickle.load(open("rows", "rb"))
assert (pickle.load(open("fit", "rb")).predict(rows) == expected).all()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
