"""Where values can be seen, a fit that fails is tried again with more care, and then explained."""

import time
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import scipy.sparse

from jaxshrink.arrays import first
from jaxshrink.errors import ConvergenceError, NoSolutionError, Status
from jaxshrink.fitting.dependence import dependent, nearly_dependent
from jaxshrink.fitting.engine import Estimates, default_lams, solve_visible
from jaxshrink.fitting.scaling import standardized
from jaxshrink.fitting.sizes import ADD_A_PRIOR, require_room_for_hessian
from jaxshrink.inputs.call import MAX_ITER
from jaxshrink.inputs.problem import Problem
from jaxshrink.inputs.schema import Schema
from jaxshrink.inputs.storage import can_gather, gathered
from jaxshrink.objectives import ScaledPrior
from jaxshrink.solvers.certificate import Settings
from jaxshrink.solvers.task import Task

APPROACH = 20  # lams on the way to a sparse fit that has failed
SEARCH_SECONDS = 10  # for the columns that separate the classes, after which more than the fewest are named


def solve_or_raise(
    problem: Problem, lams: Any, settings: Settings, schema: Schema, init: Any = None, df: bool = True
) -> Estimates:
    """Fits on all rows, every one of which has met its tolerance."""
    if lams is not None and not lams.any():
        problem = replace(problem, prior=None)
    refuse_hopeless(problem, lams)
    return mended(solve_visible(problem, lams, settings, init, df=df)[0], problem, settings, schema)


def mended(estimates: Estimates, problem: Problem, settings: Settings, schema: Schema) -> Estimates:
    """``estimates`` with each failed fit solved again, alone and without shortcuts. Raises if that fails too."""
    failed = (estimates.status != Status.OK).any(0)
    unpenalized = (estimates.lams == 0) | (problem.prior is None)
    for chosen, retried in ((~unpenalized, problem), (unpenalized, replace(problem, prior=None))):
        if not np.any(chosen := chosen & failed):
            continue
        require_room_for_hessian(retried)
        again = estimates.at(chosen)
        if scipy.sparse.issparse(problem.X):
            retried = _dense_if_need_be(retried, _worst(again), settings, schema)
        if problem.prior is not None or retried.X is not problem.X:
            again = _with_care(retried, again.lams, settings)
        if again.status.any():
            _explain(retried, _worst(again), settings, schema)
        for field, new in zip(estimates[2:], again[2:], strict=True):
            field[:, chosen] = new
    return estimates


def _with_care(problem: Problem, lams: np.ndarray, settings: Settings) -> Estimates:
    """Fits with no shortcuts. A sparse one is approached from the empty model, since long steps are the hard ones."""
    grid = lams
    if getattr(problem.prior, "is_sparse", False) and (top := default_lams(problem, settings)[0]) > lams.max():
        grid = np.concatenate([lams, np.geomspace(top, lams.max(), APPROACH, endpoint=False, dtype=lams.dtype)])
    return solve_visible(problem, grid, replace(settings, cautious=True))[0].at(slice(len(lams)))


def refuse_hopeless(problem: Problem, lams: Any) -> None:
    """Raise before any work, if counting the rows and the free columns is enough."""
    free = replace(problem, prior=None) if lams is not None and not lams.all() else problem
    n, p = int(np.count_nonzero(problem.weights)), problem.X.shape[1]
    factor = getattr(free.prior, "factor", 1) if isinstance(free.prior, ScaledPrior) else free.prior is not None
    if p + problem.intercept > n and problem.lower is None and not np.all(factor):
        count = len(_free_columns(free, 1.0)[1])
        if count + problem.intercept > n:
            raise NoSolutionError(f"X has too few rows ({n}) to determine its columns ({count}) alone: {ADD_A_PRIOR}.")
    require_room_for_hessian(problem)


def _free_columns(problem: Problem, lam: Any) -> tuple[Task, np.ndarray]:
    """The solvers' task, and the columns that the data alone must determine."""
    task, _ = standardized(problem)
    penalty = first(task.lanes.penalty)
    return task, np.flatnonzero(np.asarray(penalty.unpenalized(0.0 if penalty.curved is not None else lam))[1:])


def _refuse_dependent(columns: np.ndarray, problem: Problem, schema: Schema, how: str = "linearly dependent") -> None:
    if len(columns):
        also = " (with the intercept, perhaps)" if problem.intercept else ""
        raise NoSolutionError(
            f"No single estimate exists: {schema.describe(columns)} of X are {how}{also}. "
            f"Drop one of them, or {ADD_A_PRIOR}."
        )


def _dense_if_need_be(problem: Problem, failed: Estimates, settings: Settings, schema: Schema) -> Problem:
    """Raise what can be proved of a failed fit on a sparse X. Any other needs the dense solvers, if there is room."""
    task, free = _free_columns(problem, failed.lams[0])
    near, is_exact = nearly_dependent(task.rows.columns[1 + free], task.rows.weights)
    if is_exact or not can_gather(problem.X):
        how = "linearly dependent" if is_exact else "too nearly dependent to tell apart in a sparse X this large"
        _refuse_dependent(free[near], problem, schema, how)
    if Status.NO_SOLUTION in failed.status and not (np.any(near) or problem.likelihood.least_squares):
        _explain_divergence(problem, failed, settings, schema)
    return replace(problem, X=gathered(problem.X)) if can_gather(problem.X) else problem


def _worst(estimates: Estimates) -> Estimates:
    """The failed fit with the largest lam."""
    return estimates.at([np.argmax(np.where((estimates.status != Status.OK).any(0), estimates.lams, -1))])


def _explain(problem: Problem, failed: Estimates, settings: Settings, schema: Schema) -> NoReturn:
    """Raise the error for a fit at one lam."""
    lam, has_no_solution = failed.lams[0], Status.NO_SOLUTION in failed.status
    if has_no_solution and can_gather(problem.X) and not scipy.sparse.issparse(problem.X):
        problem = replace(problem, X=gathered(problem.X))
        task, free = _free_columns(problem, lam)
        weighted = (np.asarray(task.rows.columns)[1 + free] * np.sqrt(task.rows.weights)).T
        _refuse_dependent(free[dependent(weighted, task.resolution[1 + free])], problem, schema)
    if not problem.likelihood.least_squares and (has_no_solution or settings.max_iter >= MAX_ITER):
        _explain_divergence(problem, failed, settings, schema)
    if has_no_solution:
        raise NoSolutionError(
            f"The data and the prior do not determine one finite estimate at lam={lam:.3g}: {ADD_A_PRIOR}."
        )
    raise ConvergenceError(
        f"The fit at lam={lam:.3g} stopped with kkt={failed.kkt.max():.1e} within max_iter={settings.max_iter} steps "
        f"(tol={settings.tol:.1e}). Raise max_iter or lam, and check that each log_prob is smooth and has a maximum."
    )


def _only(X: Any, columns: list[int]) -> Any:
    """``X`` with zeros in all other columns."""
    masked = X * np.isin(np.arange(X.shape[1]), columns)
    return masked.tocsr() if scipy.sparse.issparse(X) else masked


def _explain_divergence(problem: Problem, failed: Estimates, settings: Settings, schema: Schema) -> None:
    """Raise if the likelihood has no maximum over the free columns, naming only sets of them that suffice for that."""
    deadline = time.monotonic() + SEARCH_SECONDS
    X, free = problem.X, _free_columns(problem, failed.lams[0])[1]
    sizes = np.abs(failed.coef * failed.sd).reshape(-1, len(failed.sd)).max(0) if len(free) else free
    suspects = free[np.argsort(-sizes[free])]

    def diverges(columns: list[int]) -> bool:
        alone = replace(problem, X=_only(X, columns), prior=None)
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
