"""What the tests of frames and of formulas share."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxshrink as js
from jaxshrink.inputs.call import posed

N = 24


def to_polars(frame):
    """Without pyarrow, which the package must not need."""
    return pl.DataFrame(frame.astype(object).where(frame.notna(), None).to_dict("list"))


libraries = pytest.mark.parametrize("library", [lambda frame: frame, to_polars], ids=["pandas", "polars"])


def small_frame(rng):
    columns = {"x": rng.normal(size=N), "z": rng.uniform(1, 3, N), "g": list("bac") * 8, "k": [6, 7, 7, 9] * 6}
    return pd.DataFrame(columns | {"y": rng.normal(size=N)}, index=[f"r{i}" for i in range(N)])


def least_squares(y, *columns, intercept=True):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y))] * intercept + list(columns)).astype(float), y)[0]


def assert_fits(fit, y, *columns):
    assert_allclose([fit.intercept, *fit.coef], least_squares(y, *columns), atol=1e-9)


def call_of(X, y, prior=None, **options):
    with posed(X, y, js.Gaussian(), prior, **options) as call:
        return call


def refused(*words):
    return pytest.raises(js.InputError, check=lambda error: all(word in str(error) for word in words))
