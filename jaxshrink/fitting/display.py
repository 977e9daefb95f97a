"""A fit or a path as lines and tables, for `printing` to set out, and as a data frame."""

from dataclasses import fields
from typing import Any

import jax
import numpy as np

from jaxshrink import printing
from jaxshrink.arrays import is_traced
from jaxshrink.errors import InputError, Status

Parts = list[str | printing.Columns]

MOST_COEFFICIENTS = 25  # beyond this, zeros are counted and not shown
MOST_OUTPUTS = 8


def field_shapes(result: Any) -> str:
    """A description for results whose values cannot be laid out: traced, or stacked by ``vmap``."""
    shapes = (
        f"{f.name}: {getattr(result, f.name).shape}"
        for f in fields(result)
        if hasattr(getattr(result, f.name), "shape")
    )
    return f"{type(result).__name__}({', '.join(shapes)})"


def is_plain(values: Any, ndim: int) -> bool:
    """Whether ``values`` is a visible array with ``ndim`` axes."""
    return isinstance(values, np.ndarray | np.generic | jax.Array) and not is_traced(values) and values.ndim == ndim


def fit_parts(fit: Any) -> Parts:
    if not _has_values(fit, 0):
        return [field_shapes(fit)]
    names, values = _parameters(fit, 0)
    shown = values.any(1) | (len(fit.names) <= MOST_COEFFICIENTS)
    shown[: int(fit.schema.has_intercept)] = True
    headings = [str(output) or "''" for output in _outputs(fit)]
    table = {"": names[shown]} | dict(zip(headings[:MOST_OUTPUTS], values[shown].T, strict=False))
    parts: Parts = [f"Fit: {fit.title}" + (f", lam {_span(fit.lam)}" if fit.prior is not None else ""), table]
    if not shown.all():
        parts.append(f"The other {np.sum(~shown)} coefficients are 0.")
    if len(headings) > MOST_OUTPUTS:
        parts.append(f"coef has {len(headings) - MOST_OUTPUTS} more columns.")
    return [*parts, *_notes(fit), f"deviance {_span(fit.deviance)}, df {_span(fit.df)}, {_certificate(fit)}"]


def path_parts(path: Any) -> Parts:
    if not _has_values(path, 1):
        return [field_shapes(path)]
    shown = np.unique(np.linspace(0, len(path) - 1, 10).round().astype(int))
    lams, df, deviance, coef = (np.asarray(x)[shown] for x in (path.lams, path.df, path.deviance, path.coef))
    nonzero = (coef != 0).reshape(len(shown), path.schema.n_columns, len(_outputs(path))).any(2).sum(1)
    table = {"index": shown, "lam": lams, "nonzero": nonzero}
    spans = {"df": list(map(_span, df)), "deviance": list(map(_span, deviance))}
    return [f"Path: {path.title}, {len(path)} lams", table | spans, *_notes(path), _certificate(path)]


def fit_frame(fit: Any) -> Any:
    import pandas as pd

    names, values = _parameters(fit, 0)
    return pd.DataFrame(values, names, _outputs(fit))


def path_frame(path: Any) -> Any:
    import pandas as pd

    names, values = _parameters(path, 1)
    index, outputs = pd.Index(np.array(path.lams), name="lam"), _outputs(path)
    if len(outputs) > 1:
        levels = ["lam", "class" if path.likelihood.eta_shape else "response"]
        index = pd.MultiIndex.from_product([index, outputs], names=levels)
    return pd.DataFrame(values.swapaxes(1, 2).reshape(len(index), len(names)), index, names)


def _has_values(result: Any, leading: int) -> bool:
    return is_plain(result.coef, leading + 1 + (bool(result.likelihood.eta_shape) or result.schema.n_responses > 1))


def _outputs(result: Any) -> list[Any]:
    """A heading for each column of coefficients."""
    if result.likelihood.eta_shape:
        return list(range(*result.likelihood.eta_shape)) if result.classes is None else result.classes.tolist()
    return list(result.schema.response_names) if result.schema.n_responses > 1 else ["coef"]


def _parameters(result: Any, leading: int) -> tuple[np.ndarray, np.ndarray]:
    """The names (m,) and the values ([L,] m, K) of any intercept and then the coefficients."""
    if not _has_values(result, leading):
        raise InputError("A result that is traced, or stacked by vmap, has no single table. Read its fields instead.")
    before, outputs = result.coef.shape[:leading], len(_outputs(result))
    coef = np.asarray(result.coef).reshape(*before, len(result.names), outputs)
    values = np.concatenate([np.asarray(result.intercept).reshape(*before, 1, outputs), coef], axis=-2)
    start = int(not result.schema.has_intercept)
    return np.array(["(intercept)", *result.names], object)[start:], values[..., start:, :]


def _notes(result: Any) -> list[str]:
    classes = result.schema.classes
    needs_saying = classes not in (None, (0, 1)) and not result.likelihood.eta_shape
    return [*([f"The mean is the probability of {classes[1]!r}."] if needs_saying else []), *result.schema.notes]


def _span(values: Any) -> str:
    low, high = printing.number(float(np.min(values))), printing.number(float(np.max(values)))
    return low if low == high else f"{low} to {high}"


def _certificate(result: Any) -> str:
    return f"status {Status(int(np.max(result.status))).name}, kkt {float(np.max(result.kkt)):.0e}"
