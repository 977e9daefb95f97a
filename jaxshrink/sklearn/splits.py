"""Cross-validation on a splitter's training and test sets, which need not be folds."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxshrink.errors import ConvergenceError, InputError, NoSolutionError, Status
from jaxshrink.fitting.failures import solve_or_raise
from jaxshrink.fitting.results import Fit, Path, responses_last
from jaxshrink.fitting.verbs import estimate
from jaxshrink.inputs.call import Call
from jaxshrink.tuning import curves, scores
from jaxshrink.tuning.folds import Folds

Splits = list[tuple[np.ndarray, np.ndarray]]


class SplitValidation(curves.Curve):
    """A `CrossValidation` without the fields that only folds have."""

    se: Any
    index_1se: Any
    best_1se: Fit
    path: Path

    def _curves(self) -> dict[str, Any]:
        return {self.loss: self.mean, "se": self.se}

    def _choices(self) -> dict[str, tuple[Any, Fit]]:
        return {"best": (self.index_min, self.best), "best_1se": (self.index_1se, self.best_1se)}


def as_folds(splits: Splits, n: int) -> np.ndarray | None:
    """Each row's fold (n,), if every row is tested once and every training set is the rest of the rows."""

    def covers(parts: Any) -> bool:
        return np.array_equal(np.sort(np.concatenate(parts)), np.arange(n))

    if len(splits) < 2 or not covers([test for _, test in splits]) or not all(map(covers, splits)):
        return None
    folds = np.empty(n, int)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
    return folds


def validate(call: Call, lams: Any, splits: Splits, loss: scores.Loss) -> SplitValidation:
    """`cross_validate` with a path fitted for each split. With a single split, ``se`` is 0."""
    problem, n = call.problem, len(call.problem.weights)
    test_weights = np.array([problem.weights[test].sum() for _, test in splits])
    if not test_weights.any() or not all(problem.weights[train].any() for train, _ in splits):
        raise InputError("cv must give at least one split, with rows of some weight to train on and to test on.")
    tested = np.concatenate([test for _, test in splits])
    tests = Folds(np.repeat(range(len(splits)), [len(test) for _, test in splits]), list(range(len(splits))))
    scores.check(loss, replace(problem, y=problem.y[tested], weights=problem.weights[tested]), tests)

    whole, losses = estimate(call, call.lams(lams)), []
    for index in np.flatnonzero(test_weights):
        train, test = splits[index]
        weights = problem.weights * np.bincount(train, minlength=n)
        share = weights.sum() / problem.weights.sum()
        try:
            fits = solve_or_raise(
                replace(problem, weights=weights), whole.lams * share, call.settings, call.schema, df=False
            )
        except (NoSolutionError, ConvergenceError) as error:
            raise type(error)(f"In split {index} of cv: {error}") from None
        losses.append(curves.held_out_loss(loss, problem, test, 1, fits.coef, fits.intercept))
    mean, se = curves.pooled(scores.defined(np.stack(losses)), test_weights[test_weights > 0])
    # Testing the same rows again says nothing new about other rows.
    se = se * np.sqrt(len(tested) / len(np.unique(tested))) if len(losses) > 1 else np.zeros_like(mean)
    indices = curves.choose(whole.lams, mean, se, whole.status == Status.OK)
    best, best_1se = (curves.as_fit(curves.chosen(whole, index), call) for index in indices)
    mean, se, status, least, within = (responses_last(x, problem, False) for x in (mean, se, whole.status, *indices))
    name = scores.name(loss, problem)
    return SplitValidation(best, whole.lams, mean, status, least, name, se, within, best_1se, Path.of(whole, call))
