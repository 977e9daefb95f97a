"""From held-out losses to a curve, and from a curve to a choice of lam. Arrays are NumPy or traced alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshrink import printing
from jaxshrink.arrays import is_traced
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.results import Fit, Path, linear_predictor, responses_last
from jaxshrink.fitting.verbs import joined
from jaxshrink.inputs.call import Call
from jaxshrink.inputs.problem import Problem
from jaxshrink.inputs.storage import is_sharded
from jaxshrink.pytrees import PyTree, static
from jaxshrink.tuning import scores


class Choice(PyTree):
    """What all results of tuning share."""

    best: Fit

    def predict(self, X: Any, offset: Any = None, kind: str = "mean") -> Any:
        """The predictions of `best`."""
        return self.best.predict(X, offset, kind)

    def _summary(self) -> list[Any]:
        return [repr(self.best)]

    def __repr__(self) -> str:
        return printing.text(*self._summary())

    def _repr_html_(self) -> str:
        return printing.html(*self._summary())


class Curve(Choice):
    """What the results of cross-validation and of leave-one-out share."""

    lams: Any
    mean: Any
    status: Any
    index_min: Any
    loss: str = static()

    def to_frame(self) -> Any:
        """A pandas frame with a row for each lam, and for each response if there are several."""
        count = self.best.schema.n_responses
        columns = {"lam": np.repeat(self.lams, count)}
        columns |= {"response": np.tile(self.best.schema.response_names, len(self.lams))} if count > 1 else {}
        return printing.frame(columns | {name: np.ravel(values) for name, values in self._curves().items()})

    def _curves(self) -> dict[str, Any]:
        return {self.loss: self.mean}

    def _choices(self) -> dict[str, tuple[Any, Fit]]:
        return {"best": (self.index_min, self.best)}

    def _summary(self) -> list[Any]:
        if is_traced(self) or np.ndim(self.lams) != 1:
            return [f"{type(self).__name__}(lams: {np.shape(self.lams)}, mean: {np.shape(self.mean)})"]
        lams, count, rows = np.asarray(self.lams), self.best.schema.n_responses, []
        for name, (indices, fit) in self._choices().items():
            coef = np.asarray(fit.coef).reshape(fit.schema.n_columns, count, np.size(fit.intercept) // count)
            for k, index in enumerate(np.ravel(indices)):
                row = {
                    "": f"{name} {fit.schema.response_names[k]}" if count > 1 else name,
                    "index": index,
                    "lam": lams[index],
                }
                row |= {key: np.asarray(curve).reshape(-1, count)[index, k] for key, curve in self._curves().items()}
                rows.append(row | {"nonzero": coef[:, k].any(1).sum(), "df": np.ravel(fit.df)[k]})
        table = {key: [row[key] for row in rows] for key in rows[0]}
        at_edge = lams.max() > lams.min() > 0 and np.any(lams[np.asarray(self.index_min)] == lams.min())
        notes = ["The best lam is the smallest tried, so less shrinkage may do better still."] if at_edge else []
        return [f"{type(self).__name__}: {self.best.title}, {len(lams)} lams", table, *notes, *self.best.schema.notes]


def linear_predictors(problem: Problem, rows: Any, coef: Any, intercept: Any, used: Any = None) -> Any:
    """``eta`` (R, L, rows, [K]) on some ``rows``, for fits that are laid out as in `FoldEstimates`."""
    coef, intercept = responses_last(coef, problem, True), responses_last(intercept, problem, False)
    X = problem.X[rows] if used is None else problem.X[rows][:, used]
    eta = linear_predictor(X, coef, intercept, problem.offset[rows])
    return eta[None] if problem.y.ndim == 1 else eta.transpose(2, 0, 1)


def held_out_loss(
    loss: scores.Loss, problem: Problem, rows: Any, real: Any, coef: Any, intercept: Any, used: Any = None
) -> Any:
    """The mean loss (R, L) of those `linear_predictors`. Rows that are not ``real`` are padding."""
    if (is_traced(problem.X) or is_sharded(problem.X)) and loss in scores.BY_ROW:
        # To pick sharded rows would gather them, so the others are given no weight.
        rows, real = slice(None), jnp.zeros_like(problem.weights).at[rows].add(real * 1)
    weights = problem.weights[rows] * real
    y, eta = problem.y[rows], linear_predictors(problem, rows, coef, intercept, used)
    return scores.score(loss, problem.likelihood, eta, y.reshape(len(y), -1).T, weights)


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
