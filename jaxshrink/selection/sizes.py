"""Choosing the size of a subset by cross-validation."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxshrink import printing
from jaxshrink.errors import InputError
from jaxshrink.fitting.results import Fit, linear_predictor
from jaxshrink.fitting.verbs import GAUSSIAN
from jaxshrink.inputs.problem import Problem
from jaxshrink.pytrees import PyTree
from jaxshrink.selection.best_subsets import Plan, Subsets, subsets_call
from jaxshrink.selection.common import Report, delivered, listed, posed_visibly
from jaxshrink.selection.least_squares import Regression
from jaxshrink.tuning import curves
from jaxshrink.tuning.folds import read_folds


class SubsetCrossValidation(Report, PyTree):
    """The held-out squared error at each size of subset.

    Attributes:
        mean: (L,), the weighted mean of the held-out squared error.
        se: (L,), its standard error: the weighted sd of the folds' means over ``sqrt(folds - 1)``.
        index_min: Where ``mean`` is least; among ties, at the smallest size.
        index_1se: The smallest size whose ``mean`` is within one ``se`` of that least.
        subsets: The search on all rows.
        folds: (n,), each row's fold, numbered from 0.
    """

    mean: Any
    se: Any
    index_min: Any
    index_1se: Any
    subsets: Subsets
    folds: Any

    loss = "squared error"

    @property
    def sizes(self) -> Any:
        """(L,), the number of columns."""
        return self.subsets.sizes

    @property
    def best(self) -> Fit:
        """The fit on all rows at ``index_min``."""
        return self.subsets[int(self.index_min)]

    @property
    def best_1se(self) -> Fit:
        """The fit on all rows at ``index_1se``."""
        return self.subsets[int(self.index_1se)]

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The predictions of `best`."""
        return self.best.predict(X, offset)

    def to_frame(self) -> Any:
        """A pandas frame of the curve, by size."""
        return printing.frame(self._curve())

    def _curve(self) -> dict[str, Any]:
        return {"size": np.asarray(self.sizes), "mean": np.asarray(self.mean), "se": np.asarray(self.se)}

    def _parts(self) -> list[str | printing.Columns]:
        heading = f"SubsetCrossValidation: {self.subsets.method} search, {np.max(self.folds) + 1} folds, {self.loss}"
        choices = [
            f"{name}, size {self.sizes[i]}: {listed(self.subsets.members[i])}"
            for name, i in (("best", int(self.index_min)), ("best_1se", int(self.index_1se)))
        ]
        return [heading, self._curve(), *choices, *self.subsets.fits.schema.notes]


def cross_validate_subsets(
    X: Any,
    y: Any,
    method: str = "exhaustive",
    max_size: int | None = None,
    *,
    folds: Any = 10,
    force: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    seed: int = 0,
    missing: str = "raise",
    effort: float = 1,
) -> SubsetCrossValidation:
    """Choose the number of columns by held-out squared error. Arguments are as in `subsets` and `cross_validate`.

    The search is repeated on each training set. Columns chosen on all rows would have seen the held-out ones, and
    would look better than they are. Where a training set's rank is below a size, its largest subset stands in.
    """
    shared = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed_visibly("cross_validate_subsets", X, y, GAUSSIAN, **shared) as call:
        plan, problem = Plan.read(call, method, max_size, force, effort), call.problem
        dealt = read_folds(folds, call, seed)
        whole, losses = subsets_call(call, plan), []
        for fold, label in enumerate(dealt.labels):
            try:
                losses.append(_held_out_error(problem, dealt.index == fold, plan, len(whole)))
            except InputError as error:
                raise InputError(f"With fold {label!r} held out: {error}") from None
        mean, se = curves.pooled(np.array(losses)[:, None], np.bincount(dealt.index, problem.weights))
        # Fewer columns are to a subset what a larger lam is to a prior. Exact fits tie.
        regression = Regression.of(problem)
        exact = regression.least_rss * regression.rss_unit / regression.weight
        choices = curves.choose(np.arange(len(whole))[::-1], np.maximum(mean, exact), se, True)
        return delivered(SubsetCrossValidation(mean[0], se[0], choices[0][0], choices[1][0], whole, dealt.index), call)


def _held_out_error(problem: Problem, held_out: np.ndarray, plan: Plan, length: int) -> np.ndarray:
    """The mean squared error (length,) on the rows ``held_out`` (n,) of the subsets that the other rows choose."""
    training = Regression.of(replace(problem, weights=problem.weights * ~held_out))
    # A forced column may be redundant in these rows. It keeps its place in the count, with coefficient 0.
    forced = list(training.independent(plan.forced))
    plan = plan._replace(forced=forced, max_size=len(forced) + length - 1)
    fits, rows = training.fit(plan.search(training)[0]), held_out & (problem.weights > 0)
    eta = linear_predictor(np.asarray(problem.X)[rows], fits.coef[0], fits.intercept[0], problem.offset[rows])
    errors = np.average((problem.y[rows] - eta) ** 2, axis=1, weights=problem.weights[rows])
    return np.pad(errors, (0, length - len(errors)), mode="edge")
