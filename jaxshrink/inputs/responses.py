"""Reading ``y`` as the numbers that a likelihood expects."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.objectives import REAL, Domain, Likelihood

MOST_CLASSES = 1000


class Response(NamedTuple):
    y: Any  # (n,), or (n, R) for R responses; class labels have become their places in `classes`
    likelihood: Likelihood  # with the number of classes filled in
    classes: Any = None  # (K,), in sorted order


def read(
    y: Any, likelihood: Likelihood, weights: Any, dtype: Any, rows: checks.Labels, names: checks.Labels = None
) -> Response:
    """Check ``y`` against the likelihood's support. The labels and values of rows with weight 0 do not count."""
    if y is None:
        raise InputError("y is missing. Pass the response after X.")
    y = checks.as_array("y", y)
    if y.ndim == 2 and y.shape[1] > 1 and not likelihood.least_squares:
        raise InputError(f"y has {y.shape[1]} columns, but only Gaussian takes several responses. Pass one column.")
    y = checks.per_row("y", y, len(weights), matrix_allowed=True)
    present = np.ones(len(y), bool) if isinstance(weights, jax.core.Tracer) else np.asarray(weights) > 0
    classes = None
    if likelihood.classifies:
        y, likelihood, classes = (_many_classes if likelihood.eta_shape else _two_classes)(y, likelihood, present, rows)
    name = f"y ({names[0]!r})" if names and y.ndim == 1 and names[0] != "y" else "y"
    columns = names if y.ndim == 2 else None
    y = checks.require(name, checks.numbers(name, y, dtype, rows, columns), REAL, rows, columns)
    if not isinstance(y, jax.core.Tracer) and likelihood.support is not REAL:
        y = np.where(present | likelihood.support.contains(y), y, y[np.argmax(present)])
        checks.require(f"{name} for {type(likelihood).__name__}", y, likelihood.support, rows)
    return Response(y, likelihood, classes)


def _labels(y: np.ndarray, present: np.ndarray, rows: checks.Labels) -> np.ndarray:
    if y.dtype.kind == "f":
        checks.require("y", y, REAL, rows)
    elif (absent := checks.is_missing(y)).any():
        raise InputError(f"y is missing at row {checks.label(rows, int(absent.argmax()))}. {checks.MISSING}")
    try:
        return np.array(sorted(set(y[present].tolist())))
    except TypeError:
        raise InputError("y mixes text and numbers as labels. Use one kind.") from None


def _two_classes(y: Any, likelihood: Likelihood, present: np.ndarray, rows: checks.Labels) -> Response:
    if isinstance(y, jax.core.Tracer):
        y = y.astype(jnp.result_type(y, 0))
        ends = jnp.stack([y.min(where=present, initial=y.max()), y.max(where=present, initial=y.min())])
        labelled = ((ends[0] < 0) | (ends[1] > 1)) & jnp.all((y == ends[0]) | (y == ends[1]) | ~present)
        return Response(jnp.where(labelled, y == ends[1], y), likelihood, jnp.where(labelled, ends, jnp.arange(2)))
    classes = _labels(y, present, rows)
    is_numeric = classes.dtype.kind in "biuf"
    if is_numeric and classes[0] >= 0 and classes[-1] <= 1:
        return Response(y, likelihood, np.array([0, 1], classes.dtype))
    if len(classes) == 2:
        return Response(y == classes[1], likelihood, classes)
    if is_numeric and len(classes) > 2:
        row = int(np.argmax(present & ((y < 0) | (y > 1))))
        raise InputError(
            f"y for Binomial must hold two labels or proportions, but has {len(classes)} values and is {y[row]} at row "
            f"{checks.label(rows, row)}. For more classes use Multinomial; for counts pass y / trials, weights=trials."
        )
    advice = " For more classes use Multinomial." if len(classes) > 2 else ""
    raise InputError(f"y for Binomial must hold two labels, but has {len(classes)}: {classes[:5].tolist()}.{advice}")


def _many_classes(y: Any, likelihood: Any, present: np.ndarray, rows: checks.Labels) -> Response:
    count = likelihood.n_classes
    if count is not None:
        checks.whole("n_classes", count, 2)
    if isinstance(y, jax.core.Tracer):
        if count is None:
            raise InputError("The classes cannot be counted while y is traced. Pass Multinomial(n_classes=K).")
        return Response(y, likelihood, np.arange(count))
    classes = _labels(y, present, rows)
    if classes.dtype.kind == "f":
        checks.require("y for Multinomial", y, Domain("class labels", lambda y: y % 1 == 0), rows)
    if count is not None and len(classes) != count:
        if not set(classes.tolist()) <= set(range(count)):
            raise InputError(f"y has {len(classes)} classes, but n_classes is {count}. Leave n_classes out.")
        classes = np.arange(count)
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(f"y for Multinomial must hold from 2 to {MOST_CLASSES} classes, but has {len(classes)}.")
    places = {name: place for place, name in enumerate(classes.tolist())}
    codes = np.array([places.get(name, 0) for name in y.tolist()])
    return Response(codes, replace(likelihood, n_classes=len(classes)), classes)
