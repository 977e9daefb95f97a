"""The plots draw the results' own numbers, with labels that can be read."""

import importlib
import sys
from dataclasses import replace
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxshrink as js
from jaxshrink import plots

NAMES = [r"$\cost$", "_hidden", "<b>" + "long " * 20, "d"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def data(rng):
    X = pd.DataFrame(rng.normal(size=(40, 4)), columns=NAMES)
    return X, X @ [2, 1, 1, 0] + rng.normal(size=40)


def curves(ax):
    ax.figure.draw_without_rendering()  # markup that is taken for mathematics fails here
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def assert_readable(ax, texts):
    ax.figure.draw_without_rendering()
    boxes = [plt.Text.get_window_extent(text) for text in texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*box.min) and ax.figure.bbox.contains(*box.max) for box in boxes)


@pytest.mark.parametrize(("x", "field"), [("lam", "lams"), ("df", "df"), ("s", "fraction")])
def test_a_path_is_drawn_in_order_of_lam_and_named(data, x, field):
    path, given = js.path(*data, prior=js.GaussianPrior(), lams=[1, 100, 10]), plt.subplots(layout="constrained")[1]
    assert plots.coefficient_path(path, x, ax=given) is given
    assert_allclose(curves(given)[NAMES[0]], np.column_stack([getattr(path, field), path.coef[:, 0]])[[1, 2, 0]])
    assert {NAMES[0], NAMES[1], "d"} < {text.get_text() for text in given.texts}
    assert_readable(given, given.texts)


def test_the_largest_of_many_columns_are_named(data, rng):
    path = js.path(*data, prior=js.GaussianPrior(scale=1), lams=[10, 1, 0])
    coef = np.outer([0, 0.5, 1], rng.standard_cauchy(300))
    ax = plots.coefficient_path(replace(path, coef=coef, schema=replace(path.schema, n_columns=300, names=None)))
    assert {text.get_text() for text in ax.texts} == {f"x{j}" for j in np.argsort(abs(coef[-1]))[-12:]}
    assert ax.get_xscale() == "linear"
    assert_readable(ax, ax.texts)


def test_one_of_several_responses_is_drawn(data):
    X, y = data
    result = js.cross_validate(X, pd.DataFrame({"u": y, "v": y**2}), prior=js.GaussianPrior())
    assert_allclose(curves(plots.coefficient_path(result.path, output="v"))["d"][:, 1], result.path.coef[:, 3, 1])
    assert_allclose(plots.cv_curve(result, output=1).lines[0].get_ydata(), result.mean[::-1, 1])
    with pytest.raises(js.InputError, match="'u', 'v'"):
        plots.cv_curve(result, output="w")


def test_a_curve_has_bars_and_both_choices(data):
    result = js.cross_validate(*data, prior=js.GaussianPrior())
    ax = plots.cv_curve(result)
    ends = np.array(ax.collections[0].get_segments())[::-1, :, 1]
    assert_allclose(ends, np.column_stack([result.mean - result.se, result.mean + result.se]))
    marks = {label.split(":")[0]: points[0, 0] for label, points in curves(ax).items() if ":" in label}
    assert marks == {"least loss": result.best.lam, "one-SE rule": result.best_1se.lam}


def test_other_curves(data):
    result = js.leave_one_out(*data, prior=js.GaussianPrior())
    assert_allclose(curves(plots.cv_curve(result))["GCV"][::-1, 1], result.gcv)
    result = js.cross_validate_subsets(*data)
    assert f"least loss: size {result.index_min}" in curves(plots.cv_curve(result))
    result = js.relax(*data, prior=js.LaplacePrior())
    assert_allclose(curves(plots.cv_curve(result))["gamma 1"][::-1, 1], result.mean[np.argmax(result.gammas)])


def test_subset_criteria(data):
    subsets = js.subsets(*data, force=["d"])
    curve, ring = plots.subset_criteria(subsets, "bic").lines
    assert_allclose(curve.get_xydata(), np.column_stack([[1, 2, 3, 4], subsets.bic]))
    assert ring.get_ydata() == subsets.bic.min()


def test_intervals_and_residuals_are_those_of_least_squares(data):
    X, y = data
    inference = js.infer(X, y, weights=np.arange(40) > 0)
    A, y = np.column_stack([np.ones(39), X[1:]]), y[1:].to_numpy()
    params, (rss,) = np.linalg.lstsq(A, y)[:2]
    reach = stats.t.ppf(0.9, 34) * np.sqrt(rss / 34 * np.diag(np.linalg.inv(A.T @ A)))
    ax = plots.intervals(inference, 0.8)
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert_allclose(ends, np.column_stack([params - reach, params + reach])[1:])
    assert_readable(ax, ax.get_yticklabels())

    fitted, leverage = A @ params, np.diag(A @ np.linalg.pinv(A))
    standard = (y - fitted) / np.sqrt(rss / 34 * (1 - leverage))
    expected = {
        "fitted": (fitted, y - fitted),
        "qq": (stats.norm.ppf((np.arange(39) + 0.5) / 39), np.sort(standard)),
        "scale": (fitted, np.sqrt(abs(standard))),
        "leverage": (leverage, standard),
    }
    for kind, points in expected.items():
        assert_allclose(plots.residuals(inference, kind).lines[0].get_data(), points, atol=1e-10)


@pytest.mark.parametrize(
    "plot", [plots.coefficient_path, plots.cv_curve, plots.subset_criteria, plots.intervals, plots.residuals]
)
def test_the_wrong_result_is_explained(data, plot):
    with pytest.raises(js.InputError, match="not a Fit"):
        plot(js.fit(*data))
    assert not plt.get_fignums()


@pytest.mark.parametrize(("extra", "package"), [("plots", "matplotlib"), ("sklearn", "sklearn")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, extra, package):
    for name in [package, *sys.modules]:
        if name.startswith(f"jaxshrink.{extra}"):
            monkeypatch.delitem(sys.modules, name)
        elif name.split(".")[0] == package:
            monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        importlib.import_module(f"jaxshrink.{extra}")
