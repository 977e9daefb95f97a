"""From held-out losses to a curve, and from a curve to a choice of lam. Arrays are NumPy or traced alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshrink.arrays import is_traced
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.results import Fit, Path, responses_last
from jaxshrink.fitting.verbs import joined
from jaxshrink.inputs.call import Call


def pooled(losses: Any, fold_weights: Any) -> tuple[Any, Any]:
    """The mean and standard error (R, L) of the folds' mean ``losses`` (F, R, L)."""
    xp = jnp if is_traced(losses) else np
    shares = (fold_weights / fold_weights.sum())[:, None, None]
    mean = (shares * losses).sum(0)
    with np.errstate(invalid="ignore", over="ignore"):  # a loss may be infinite
        variance = (shares * (losses - mean) ** 2).sum(0) / ((fold_weights > 0).sum() - 1).astype(mean.dtype)
    return mean, xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))


def choose(lams: Any, mean: Any, se: Any, ok: Any) -> tuple[Any, Any]:
    """The indices (R,) of the least ``mean`` (R, L) and of the one-SE rule, among the fits that are ``ok``."""
    xp = jnp if is_traced(mean) else np
    mean = xp.where(ok, mean, np.inf)

    def largest_lam_within(limit: Any) -> Any:
        return xp.argmax(xp.where(mean <= limit, lams, -1), axis=1)

    least = mean.min(1, keepdims=True)
    index_min = largest_lam_within(least)
    return index_min, largest_lam_within(least + xp.take_along_axis(se, index_min[:, None], axis=1))


def chosen(estimates: Estimates, index: Any) -> Estimates:
    """Each response's fit at its own ``index`` (R,), as a path of length 1 whose ``lams`` is (R, 1)."""
    lams = jnp.asarray(estimates.lams) if is_traced(index) else estimates.lams
    at = np.arange(len(index))[:, None], index[:, None]
    return Estimates(lams[at[1]], estimates.sd, *(field[at] for field in estimates[2:]))


def joined_choices(parts: Sequence[Estimates]) -> Estimates:
    """What `chosen` gave for several groups of responses, as one."""
    return joined(list(parts))._replace(lams=np.concatenate([part.lams for part in parts]))


def as_fit(choice: Estimates, call: Call) -> Fit:
    """What `chosen` gave, as a `Fit`."""
    return replace(Path.of(choice, call), lams=responses_last(choice.lams, call.problem, False))[0]


def describe(choices: dict[str, tuple[Any, Fit]], lams: Any, curves: dict[str, Any]) -> dict[str, list[Any]]:
    """The columns of a table with a row for each named choice of an index and its fit, and for each response."""
    rows = []
    for name, (indices, fit) in choices.items():
        coef = np.asarray(fit.coef).reshape(
            fit.schema.n_columns, np.size(indices), np.size(fit.intercept) // np.size(indices)
        )
        for k, index in enumerate(np.ravel(indices)):
            values = {key: float(np.reshape(curve, (len(lams), -1))[index, k]) for key, curve in curves.items()}
            where = {"": f"{name} y{k}" if np.ndim(indices) else name, "index": index, "lam": float(lams[index])}
            rows.append(where | values | {"nonzero": coef[:, k].any(1).sum(), "df": float(np.ravel(fit.df)[k])})
    return {key: [row[key] for row in rows] for key in rows[0]}


def edge_note(lams: Any, index: Any) -> list[str]:
    """A line for the summary if the best lam is the smallest tried."""
    smallest = np.min(lams)
    at_edge = len(lams) > 1 and smallest > 0 and np.any(np.asarray(lams)[np.asarray(index)] == smallest)
    return ["The best lam is the smallest tried, so less shrinkage may do better still."] if at_edge else []
