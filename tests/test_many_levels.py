"""Categoricals with many levels are encoded sparsely. The truth is pandas' and formulaic's dense output."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from framed import refused
from numpy.testing import assert_allclose, assert_array_equal

from jaxshrink.inputs import blocks, formulas, frames, indicators


def frame_of(rng, n, levels):
    k = rng.permutation(n) % levels
    numbers = {"x": rng.normal(size=n), "z": rng.poisson(1, n), "y": rng.normal(size=n), "k": k}
    return pd.DataFrame(numbers | {"g": [f"g{i}" for i in k], "h": rng.choice(list("abc"), n)})


def encoded(terms, data, new):
    """The design of ``data``, that of ``new`` rows, and the names; by a formula's terms or by a list of columns."""
    frame = frames.Frame.of(data)
    formula = formulas.parse(f"y ~ {terms}", frame.labels, (), True) if isinstance(terms, str) else None
    columns = frames.read(frame, formula.inputs if formula else terms)
    frames.require_categories(frame, columns, (), None)
    later = frames.conformed(frames.read(frames.Frame.of(new), columns.names), columns.levels, None)
    if formula:
        X, schema, _ = formulas.learn(formula, columns, None)
        return X, formulas.encode(later, schema.encoding, None), schema.names
    schema = indicators.learn(columns, intercept=True)
    return indicators.encode(columns, schema), indicators.encode(later, schema), schema.names


def assert_sparse(X, expected):
    assert isinstance(X, scipy.sparse.csr_array)
    assert X.dtype == np.float64
    assert X.has_canonical_format
    assert_allclose(X.toarray(), expected, atol=1e-13)


@pytest.fixture
def data(rng, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1000)
    return frame_of(rng, 300, 60)


def test_a_plain_frame(data):
    expected = np.column_stack([data.x, pd.get_dummies(data[["g", "h"]], drop_first=True), data.z])
    X, later, _ = encoded(["x", "g", "h", "z"], data, data[40:10:-1])
    assert_sparse(X, expected)
    assert_sparse(later, expected[40:10:-1])


@pytest.mark.parametrize(
    "terms",
    [
        "x + g + h",
        "g - 1",
        "g * h",
        "z:C(k):center(x)",
        "2:h:g:x + x:z",
        "C(g, contr.treatment('g7')) * poly(x, 2)",
        "bs(x, df=4):C(g, contr.SAS)",
        "C(g, contr.sum) + C(g, contr.sum):z",
        "g * C(h, contr.poly) + C(h, contr.helmert):x + C(h, contr.diff):z",
        "g * C(h, [[1, 2], [0, -1], [3, 0]])",
    ],
)
def test_a_formula(data, terms):
    expected = formulaic.model_matrix(terms, data).drop(columns="Intercept", errors="ignore")
    X, later, names = encoded(terms, data, data[40:10:-1])
    assert names == tuple(expected.columns)
    assert_sparse(X, expected)
    assert_sparse(later, expected[40:10:-1])


def test_onehot(data):
    assert_sparse(encoded("onehot(k)", data, data)[0], pd.get_dummies(data.k))


@pytest.mark.parametrize("terms", ["g", ["g"]])
def test_a_few_new_rows_are_dense(data, terms):
    assert_array_equal(
        encoded(terms, data, data[:2])[1], pd.get_dummies(data.g, drop_first=True)[:2] * 1.0, strict=True
    )


@pytest.mark.parametrize("terms", ["x + z + h", "C(g, contr.helmert)", ["x", "z", "h"]])
def test_a_full_design_is_dense(data, terms):
    X = encoded(terms, data, data)[0]
    assert isinstance(X, np.ndarray)
    assert X.size > blocks.BLOCK


def test_zero_times_infinity_is_not_lost(data):
    formula = formulas.parse("y ~ g:z:log(z)", data.columns, (), True)
    with np.errstate(all="ignore"):
        X = formulas.learn(formula, frames.read(frames.Frame.of(data), formula.inputs), None)[0]
    assert_array_equal(np.isnan(X.sum(axis=1)), data.z == 0)


def test_mistakes_are_still_refused(data):
    with refused("all the rows"):
        encoded("g:I(x - x.mean())", data, data)
    with refused("C(k)", "999", "row 0"):
        encoded("C(k)", data, data.assign(k=999))


@pytest.mark.parametrize(("terms", "width"), [(["x", "g"], 5_000), ("x * C(k) + h", 10_001)])
def test_memory_does_not_grow_with_rows_times_levels(rng, terms, width):
    data = frame_of(rng, 50_000, 5_000)
    tracemalloc.start()
    try:
        X, later, _ = encoded(terms, data, data[:2_000])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (X.shape, later.shape) == ((50_000, width), (2_000, width))
    assert peak < 50e6  # rows by levels would take 250 MB as booleans, and levels by levels 200 MB as floats
