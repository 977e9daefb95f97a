"""Frames and names. The truth is least squares in NumPy, on designs built by hand."""

from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from framed import N, assert_fits, call_of, least_squares, libraries, refused, small_frame, to_polars
from numpy.testing import assert_allclose, assert_array_equal

import jaxshrink as js
from jaxshrink import printing


@pytest.fixture
def data(rng):
    return small_frame(rng)


# Encoding


@libraries
def test_text_in_a_plain_frame_is_encoded_as_its_formula_would(data, library):
    plain, formula = js.fit(library(data[["x", "g"]]), data.y.to_numpy()), js.fit("y ~ x + g", library(data))
    for fit in plain, formula:
        assert fit.names == ("x", "g[T.b]", "g[T.c]")
        assert [term[:2] for term in fit.schema.terms] == [("x", (0,)), ("g", (1, 2))]
        assert_fits(fit, data.y, data.x, data.g == "b", data.g == "c")


@pytest.mark.parametrize("ordered", [False, True])
def test_declared_levels_keep_their_order_and_unused_ones_go(data, ordered):
    data["g"] = pd.Categorical(data.g, ["q", "c", "b", "a"], ordered=ordered)
    enum = pl.DataFrame({"g": pl.Series(data.g.tolist(), dtype=pl.Enum(list("qcba")))})
    for fit in js.fit("y ~ g", data), js.fit(data[["g"]], data.y), js.fit(enum, data.y):
        assert fit.names == ("g[T.b]", "g[T.a]")
        assert_fits(fit, data.y, data.g == "b", data.g == "a")


def test_a_level_that_has_no_weight_is_absent(data):
    kept, weights = data[data.g != "a"], 1.0 * (data.g != "a")
    for fit in js.fit("y ~ g + x", data, weights=weights), js.fit(data[["g", "x"]], data.y, weights=weights):
        assert_fits(fit, kept.y, kept.g == "c", kept.x)


def test_every_kind_of_number(data):
    odd = pd.DataFrame(
        {
            "nullable": data.k.astype("Int64"),
            "flag": (data.x > 0).astype("boolean"),
            "decimal": data.z.map(Decimal),
            "sparse": data.x.astype(pd.SparseDtype(float, 0)),
            ("a", 1): (data.g == "a").astype("Float32"),
        }
    )
    assert_fits(js.fit(odd, data.y), data.y, data.k, data.x > 0, data.z, data.x, data.g == "a")


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ([f"{i},5" for i in range(N)], ["numbers as text", "'0,5'"]),
        ([*map(str, range(N - 1)), "n/a"], ["numbers as text", "'n/a'", "row 'r23'"]),
        ([*range(N - 1), "?"], ["'?'", "row 'r23'"]),
        (pd.date_range("2020", periods=N), ["dates"]),
        (pd.period_range("2020", periods=N), ["Period", "row 'r0'"]),
        ([1j] * N, ["real numbers"]),
        (pd.array([1] * (N - 1) + [None], "Int64"), ["row 'r23'", "missing='drop'"]),
        (pd.array([True] * (N - 1) + [None], "boolean"), ["row 'r23'", "missing"]),
        (["a", None] * (N // 2), ["row 'r1'", "missing"]),
    ],
)
def test_a_bad_column_is_named_unless_it_is_unused(data, column, words):
    data["bad"] = column
    for arguments in ("y ~ x + bad", data), (data[["x", "bad"]], data.y):
        with refused("'bad'", *words):
            js.fit(*arguments)
    assert_fits(js.fit("y ~ x", data), data.y, data.x)


def test_numerals_may_be_declared_categories(data):
    data["k"] = data.k.astype(str)
    for fit in js.fit("y ~ C(k)", data), js.fit(data[["k"]].astype("category"), data.y):
        assert_fits(fit, data.y, data.k == "7", data.k == "9")


def test_frames_that_cannot_be_read(data):
    with refused("'id'", "identifiers"):
        js.fit(pd.DataFrame({"id": [f"case {i}" for i in range(99)]}), np.ones(99))
    with refused("'x'"):
        js.fit(data[["x", "x"]], data.y)
    with refused("'g[T.b]'"):
        js.fit(data[["g"]].assign(**{"g[T.b]": data.x}), data.y)
    with refused("lazy"):
        js.fit("y ~ x", to_polars(data).lazy())
    with refused("data frame"):
        js.fit("y ~ x", data.to_numpy())
    with refused("no rows"):
        js.fit("y ~ g", data[:0])
    with refused("'__other'"):
        js.fit("y ~ g", data.replace({"g": {"c": "__other"}}))
    with refused("'C' hides"):
        js.fit("y ~ C + C(g)", data.assign(C=data.x))
    with refused("'1'", "intercept"):
        js.fit("y ~ .", data.rename(columns={"x": 1}))
    with refused("row 1", "'g'"):
        js.fit(pl.DataFrame({"g": ["a", None, "b"]}, {"g": pl.Categorical}), [1, 2, 3])


# Rows


@pytest.mark.parametrize("argument", ["y", "weights", "offset"])
def test_a_series_in_another_order_is_refused(data, argument):
    with refused(f"{argument}.loc[X.index]", "'r23'", "'r0'"):
        js.fit(data[["x"]], **{"y": data.y, argument: data.z[::-1]})


def test_other_series_in_another_order_are_refused(data):
    with refused("index"):
        js.fit(data.x.to_numpy(), data.y, weights=data.z[::-1])
    with refused("offset.loc"):
        js.fit("y ~ x", data, offset="z").predict(data, offset=data.z[::-1])
    with refused("folds.loc"):
        call_of("y ~ x", data).per_row("folds", data.k[::-1])


@libraries
def test_rows_are_dropped_on_request_and_counted(data, library):
    for row, column in enumerate(["x", "g", "y", "z"]):
        data.loc[f"r{row}", column] = None
    data.loc["r0", "g"] = "only here"
    before = data.copy()
    frame, kept = library(data.assign(unused=np.nan)), data[4:]
    fits = (
        js.fit("y ~ x + g", frame, offset="z", missing="drop"),
        js.fit(frame[["x", "g"]], frame["y"], offset=frame["z"], missing="drop"),
    )
    for fit in fits:
        assert_fits(fit, kept.y - kept.z, kept.x, kept.g == "b", kept.g == "c")
        assert "4 rows were dropped" in repr(fit)
    assert_array_equal(call_of("y ~ x + g", frame, offset="z", missing="drop").per_row("folds", "k"), kept.k)
    pd.testing.assert_frame_equal(data, before)


def test_rows_of_arrays_are_dropped_and_keep_their_numbers():
    x, y = [0, np.nan, 2, 3, 4], [1, 3, 2, None, 6]
    assert_fits(js.fit(x, y, missing="drop"), [1, 2, 6], [0, 2, 4])
    with refused("row 4"):
        js.fit([*x[:4], np.inf], y, missing="drop")
    with refused("leaves none"):
        js.fit(x, [None] * 5, missing="drop")
    with refused("y is missing at row 1"):
        js.fit([0, 1, 2], ["a", np.nan, "b"], js.Multinomial())
    with refused("traced"):
        jax.jit(lambda y: js.fit(x, y, missing="drop"))(np.ones(5))


def test_rows_are_never_dropped_in_silence():
    frame = pd.DataFrame({"x": [0, np.nan, 2, 3, 4], "y": [1, 3, 2, np.nan, 6]})
    with refused("'x'", "row 1"):
        js.fit("y ~ x", frame)
    with refused("y", "row 3"):
        js.fit("y ~ 1", frame)


def test_columns_named_by_arguments(data):
    with refused("'w'", "lacks"):
        js.fit("y ~ x", data, weights="w")
    with refused("beside a formula"):
        js.fit(data[["x", "z"]], data.y, weights="z")
    with refused(". - k"):
        call_of("y ~ .", data).per_row("folds", "k")


# Prediction


@libraries
@pytest.mark.parametrize("formula", ["y ~ center(x) + g + C(k)", None])
def test_prediction_reuses_the_encoding(data, library, formula):
    data["k"] = data.k if formula else data.k.astype("category")
    fit = js.fit(formula, data) if formula else js.fit(data[["x", "g", "k"]], data.y)
    design = np.column_stack([np.ones(N), data.x, data.g == "b", data.g == "c", data.k == 7, data.k == 9])
    expected = design @ np.linalg.lstsq(design, data.y)[0]
    new = data[["k", "z", "g", "x"]].astype({"k": float})
    assert_allclose(fit.predict(library(new)), expected)
    assert_allclose(fit.predict(library(new[2:3])), expected[2:3])
    assert fit.predict(library(new[:0])).shape == (0,)


@pytest.mark.parametrize("formula", ["y ~ x + g + C(k)", None])
def test_new_rows_that_cannot_be_encoded_are_named(data, formula):
    X = data[["x", "g", "k"]]
    fit = js.fit(formula, data) if formula else js.fit(X.astype({"k": "category"}), data.y)
    for column, value in ("g", "d"), ("k", 8), ("x", np.nan), ("g", None):
        new = X.copy()
        new.loc["r5", column] = value
        with refused(column, "row 'r5'", "missing" if pd.isna(value) else repr(value)):
            fit.predict(new)
    with refused("lacks column 'g'"):
        fit.predict(X.drop(columns="g"))
    with refused("'x'", "held numbers"):
        fit.predict(X.astype({"x": str}))
    with refused("data frame"):
        fit.predict(np.ones((2, 5)))


# Settings by name


def test_settings_go_by_name(data):
    scale = pd.Series({"g[T.c]": 3.0, "g": 2.0, "x": 1.0})
    prior = js.GaussianPrior(mean={"g[T.b]": 1}, scale=scale, factor={"x": 0})
    X = np.column_stack([data.x, data.g == "b", data.g == "c"])
    X, precision = X - X.mean(0), np.diag([0, 1 / 4, 1 / 9])
    expected = np.linalg.solve(X.T @ X + precision, X.T @ data.y + precision @ [0, 1, 0])
    assert_allclose(js.fit("y ~ x + g", data, prior=prior).coef, expected)
    assert prior.scale is scale


def test_limits_and_covariances_go_by_name(data):
    problem = call_of("y ~ x + g", data, lower={"g": 0}, upper=pd.Series({"x": 2})).problem
    assert_array_equal([problem.lower, problem.upper], [[-np.inf, 0, 0], [2, np.inf, np.inf]])
    assert_array_equal(call_of(np.eye(3), np.ones(3), lower={2: 1, 0: 0}).problem.lower, [0, -np.inf, 1])
    cov = pd.DataFrame([[1, 4], [2, 1]], index=["z", "x"], columns=["x", "z"])
    assert_array_equal(call_of("y ~ x + z", data, js.GaussianPrior(cov=cov)).problem.prior.cov, [[2, 1], [1, 4]])


def test_a_setting_by_name_may_be_traced(data):
    def factors(value):
        return call_of("y ~ x + g", data, js.LaplacePrior(factor={"g": value})).problem.prior.factor

    assert_array_equal(jax.jacfwd(factors)(2.0), [0, 1, 1])


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("terms", ("x", "g", "g", "z")),
        ({"z": "size", "x": "size"}, ("size", "g", "g", "size")),
        ({"size": ["x", "z"]}, ("size", "g", "g", "size")),
        (pd.Series({"z": "a", "g": "g", "x": "b"}), ("b", "g", "g", "a")),
    ],
)
def test_groups_go_by_name(data, groups, expected):
    prior = call_of("y ~ x + g + z", data, js.GroupLaplacePrior(groups, factor={"g": 5})).problem.prior
    assert prior.groups == expected
    assert_allclose(prior.factor[prior.group_index], [1, 5, 5, 1])


@pytest.mark.parametrize(
    ("prior", "words"),
    [
        (js.LaplacePrior(factor={"xx": 0}), ["factor", "Did you mean 'x'"]),
        (js.LaplacePrior(factor=pd.Series([1, 2, 3])), ["by position"]),
        (js.LaplacePrior(factor={"g": -1}), ["'g[T.b]'"]),
        (js.LaplacePrior(factor={"g": [1, 2]}), ["one number"]),
        (js.LaplacePrior(scale={"g": 1}), ["leaves out column 'x'"]),
        (js.GroupLaplacePrior({"a": ["x"], "b": ["x"]}), ["'x' twice"]),
        (js.GroupLaplacePrior("terms", factor={"h": 1}), ["'h'", "not a group"]),
    ],
)
def test_a_bad_name_is_explained(data, prior, words):
    with refused(*words):
        js.fit("y ~ x + g", data, prior=prior)


# Results


def test_results_as_frames(data):
    fit = js.fit("y + z ~ x", data)
    expected = pd.DataFrame(least_squares(data[["y", "z"]], data.x), ["(intercept)", "x"], ["y", "z"])
    pd.testing.assert_frame_equal(fit.to_frame(), expected)
    path = js.path(data[["x"]], data[["y", "z"]], prior=js.GaussianPrior(), lams=[1, 0]).to_frame()
    assert_allclose(path.loc[0, "z"], expected.z)
    assert path.index.names == ["lam", "response"]
    path = js.path("y ~ x - 1", data, prior=js.GaussianPrior(scale=1), lams=[2, 1]).to_frame()
    assert_allclose(path.loc[2], [data.x @ data.y / (data.x @ data.x + 2)])
    assert printing.frame({"": ["a"], "b": [1]}).b["a"] == 1


def test_markup_in_names_stays_text(data):
    X = data[["x"]].rename(columns={"x": "<script>&"})
    fit, path = js.fit(X, data.y), js.path(X, data.y, prior=js.GaussianPrior(), lams=[2, 1])
    assert "<script>&" in repr(fit)
    assert "&lt;script&gt;&amp;" in fit._repr_html_()
    assert "<script>" not in fit._repr_html_() + printing.html("<script>", {"<script>": ["<script>"]})
    assert "<table" in path._repr_html_()
