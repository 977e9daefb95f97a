"""Where values can be seen, a fit that fails is tried again with more care, and then explained."""

import time
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from jaxshrink.arrays import first
from jaxshrink.errors import ConvergenceError, InputError, NoSolutionError, Status
from jaxshrink.fitting.engine import Estimates, default_lams, solve_visible
from jaxshrink.fitting.scaling import standardized
from jaxshrink.inputs.call import MAX_ITER
from jaxshrink.inputs.problem import Problem
from jaxshrink.inputs.schema import Schema
from jaxshrink.solvers.certificate import Settings

MOST_UNPENALIZED = 10_000  # with no prior the Hessian is always formed
APPROACH = 20  # lams on the way to a sparse fit that has failed
SEARCH_SECONDS = 10  # for the columns that separate the classes, after which more than the fewest are named
ADD_A_PRIOR = "give every column a prior, such as prior=js.GaussianPrior(), with lam > 0"


def solve_or_raise(problem: Problem, lams: Any, settings: Settings, schema: Schema, init: Any = None) -> Estimates:
    """Fits on all rows, every one of which has met its tolerance."""
    if lams is not None and not lams.any():
        problem = replace(problem, prior=None)
    _refuse_hopeless(problem)
    return mended(solve_visible(problem, lams, settings, init)[0], problem, settings, schema)


def mended(estimates: Estimates, problem: Problem, settings: Settings, schema: Schema) -> Estimates:
    """``estimates`` with each failed fit solved again, alone and without shortcuts. Raises if that fails too."""
    failed = (estimates.status != Status.OK).any(0)
    unpenalized = (estimates.lams == 0) | (problem.prior is None)
    for chosen, retried in ((~unpenalized, problem), (unpenalized, replace(problem, prior=None))):
        if not np.any(chosen := chosen & failed):
            continue
        _refuse_hopeless(retried)
        again = estimates
        if problem.prior is not None:
            again = _with_care(retried, estimates.lams[chosen], settings)
        if len(still := np.flatnonzero((again.status != Status.OK).any(0))):
            _explain(retried, again.at([still[np.argmax(again.lams[still])]]), settings, schema)
        for field, new in zip(estimates[2:], again[2:], strict=True):
            field[:, chosen] = new
    return estimates


def _with_care(problem: Problem, lams: np.ndarray, settings: Settings) -> Estimates:
    """Fits with no shortcuts. A sparse one is approached from the empty model, since long steps are the hard ones."""
    grid = lams
    if getattr(problem.prior, "is_sparse", False) and (top := default_lams(problem, settings)[0]) > lams.max():
        grid = np.concatenate([lams, np.geomspace(top, lams.max(), APPROACH, endpoint=False, dtype=lams.dtype)])
    return solve_visible(problem, grid, replace(settings, cautious=True))[0].at(slice(len(lams)))


def _refuse_hopeless(problem: Problem) -> None:
    p = problem.X.shape[1]
    if problem.prior is not None or problem.lower is not None:
        return
    n = int(np.count_nonzero(problem.weights))
    if p + problem.intercept > n:
        X = np.asarray(problem.X)[problem.weights > 0]
        varying = int(np.sum((X[0] * problem.intercept != X).any(0)))
        if varying + problem.intercept > n:
            raise NoSolutionError(
                f"X has too few rows ({n}) to determine its columns ({varying}) alone: {ADD_A_PRIOR}."
            )
    if p * np.prod(problem.likelihood.eta_shape) > MOST_UNPENALIZED:
        raise InputError(
            f"X has {p} columns, but a fit with no prior may have {MOST_UNPENALIZED} coefficients: {ADD_A_PRIOR}."
        )


def _explain(problem: Problem, failed: Estimates, settings: Settings, schema: Schema) -> NoReturn:
    """Raise the error for a fit at one lam."""
    lam = failed.lams[0]
    task, _ = standardized(problem)
    penalty = first(task.lanes.penalty)
    free = np.flatnonzero(np.asarray(penalty.unpenalized(0.0 if penalty.curved is not None else lam))[1:])
    weighted = (np.asarray(task.rows.columns)[1:][free] * np.sqrt(np.asarray(task.rows.weights))).T
    has_no_solution = Status.NO_SOLUTION in failed.status
    if len(dependent := free[_dependent(weighted, np.asarray(task.resolution)[1:][free], has_no_solution)]):
        also = " (with the intercept, perhaps)" if problem.intercept else ""
        raise NoSolutionError(
            f"No single estimate exists: {schema.describe(dependent)} of X are linearly dependent{also}. "
            f"Drop one of them, or {ADD_A_PRIOR}."
        )
    if not problem.likelihood.least_squares and (has_no_solution or settings.max_iter >= MAX_ITER):
        sizes = np.abs(failed.coef * failed.sd).reshape(-1, len(failed.sd)).max(0) if len(free) else free
        _explain_divergence(problem, free[np.argsort(-sizes[free])], settings, schema)
    if has_no_solution:
        raise NoSolutionError(
            f"The data and the prior do not determine one finite estimate at lam={lam:.3g}: {ADD_A_PRIOR}."
        )
    raise ConvergenceError(
        f"The fit at lam={lam:.3g} stopped with kkt={failed.kkt.max():.1e} within max_iter={settings.max_iter} steps "
        f"(tol={settings.tol:.1e}). Raise max_iter or lam, and check that each log_prob is smooth and has a maximum."
    )


def _dependent(columns: np.ndarray, resolution: np.ndarray, surely: bool) -> np.ndarray:
    """Which of the standardised ``columns`` (n, q) take part in a linear dependence, to within their rounding."""
    if columns.shape[1] < 2 or not surely:
        return np.zeros(columns.shape[1], bool)
    _, singular, directions = np.linalg.svd(np.linalg.qr(columns, mode="r"))
    singular = np.pad(singular, (0, len(directions) - len(singular)))
    null = directions[singular < 200 * np.abs(directions) @ resolution]
    return np.linalg.norm(null, axis=0) > np.sqrt(resolution.max())


def _explain_divergence(problem: Problem, suspects: np.ndarray, settings: Settings, schema: Schema) -> None:
    """Raise if the likelihood has no maximum over the ``suspects``, naming only sets of them that suffice for that."""
    deadline = time.monotonic() + SEARCH_SECONDS
    X = np.asarray(problem.X)

    def diverges(columns: list[int]) -> bool:
        alone = replace(problem, X=X * np.isin(np.arange(X.shape[1]), columns), prior=None)
        if X.shape[1] > 4 * len(suspects) + 16:
            limits = [None if limit is None else limit[suspects] for limit in (problem.lower, problem.upper)]
            alone = replace(alone, X=alone.X[:, suspects], lower=limits[0], upper=limits[1])
        fits, _ = solve_visible(alone, np.zeros(1, X.dtype), replace(settings, max_iter=np.int32(MAX_ITER)))
        return Status.NO_SOLUTION in fits.status

    if diverges([]):
        what = "has only one class" if problem.likelihood.classifies else "is all at the edge of its range"
        if problem.likelihood.eta_shape and schema.classes:
            absent = [name for k, name in enumerate(schema.classes) if not problem.weights[problem.y == k].any()]
            what = f"has no row of class {', '.join(map(repr, absent))}"
        raise NoSolutionError(f"No finite estimate exists, because y {what}. No prior on the columns can mend that.")

    remaining, culprits = suspects.tolist(), []
    while remaining and time.monotonic() < deadline and diverges(remaining):
        count = 1
        while count < len(remaining) and not diverges(remaining[:count]):
            count *= 2
        needed = remaining[:count]
        for column in reversed(needed):
            fewer = [other for other in needed if other != column]
            if fewer and time.monotonic() < deadline and diverges(fewer):
                needed = fewer
        culprits += needed
        remaining = [column for column in remaining if column not in needed]
    if culprits:
        how = "the classes are separated by" if problem.likelihood.classifies else "the fit improves without end along"
        raise NoSolutionError(
            f"No finite estimate exists: {how} {schema.describe(sorted(culprits))} of X. "
            f"Drop what is named, or {ADD_A_PRIOR}."
        )
