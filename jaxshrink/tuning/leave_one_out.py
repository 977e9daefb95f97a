"""Leave-one-out cross-validation from one fit at each lam."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshrink import progress
from jaxshrink.arrays import first, namespace
from jaxshrink.errors import ConvergenceError, InputError, NoSolutionError, Status
from jaxshrink.fitting import engine
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.failures import solve_or_raise
from jaxshrink.fitting.results import responses_last
from jaxshrink.fitting.scaling import centred_rows, in_solver_units, in_user_units, standardized
from jaxshrink.fitting.verbs import GAUSSIAN, response_chunks
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import Likelihood, Prior, ScaledPrior
from jaxshrink.solvers import influence, routes, smoother
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.certificate import Settings
from jaxshrink.solvers.implicit import spoil
from jaxshrink.tuning import curves, scores

HIGH_LEVERAGE = 0.8  # from here one Newton step is no guide to a refit, unless the objective is quadratic


class LeaveOneOut(curves.Curve):
    """The loss of each row when it is left out. K Gaussian responses each have their own curve, on a last axis.

    Attributes:
        lams: (L,).
        mean: (L,), the weighted mean loss.
        gcv: (L,), ``n * deviance / (n - df - 1)**2`` with ``n = sum(weights)``; the 1 is for an intercept.
        status: (L,).
        index_min: Where ``mean`` is least.
        best: The `Fit` on all rows there.
    """

    gcv: Any

    def _curves(self) -> dict[str, Any]:
        return {self.loss: self.mean, "gcv": self.gcv}


class _Part(NamedTuple):
    """What is found for a group of R responses."""

    mean: np.ndarray  # (R, L), as are the next two
    deviance: np.ndarray
    df: np.ndarray
    least: np.ndarray  # (R,), the index of each one's best lam
    best: Estimates


def leave_one_out(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lams: Any = None,
    loss: scores.Loss = "deviance",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    lower: Any = None,
    upper: Any = None,
    missing: str = "raise",
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    max_active: int | None = None,
) -> LeaveOneOut:
    """Choose ``lam`` by leaving out each row, at fixed ``lam`` and scales. Arguments are as in `cross_validate`.

    For Gaussian ridge this is exact, and takes one factorisation. Otherwise each refit is approximated by one Newton
    step on the active set; where values can be seen, rows with a leverage over 0.8 are really refitted.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "lower": lower, "upper": upper}
    solving: Any = {"tol": tol, "max_iter": max_iter, "max_active": max_active}
    with posed(X, y, likelihood, prior, **shared, **solving, missing=missing, others=lams) as call:
        problem, lams = call.problem, call.lams(lams)
        scores.check(loss, problem, None)
        return call.backend.deliver((_traced if call.backend.traced else visible)(call, lams, loss))


def _result(call: Call, loss: scores.Loss, lams: Any, best: Estimates, *by_response: Any) -> LeaveOneOut:
    mean, gcv, status, index = (responses_last(field, call.problem, False) for field in by_response)
    return LeaveOneOut(curves.as_fit(best, call), lams, mean, status, index, scores.name(loss, call.problem), gcv)


def _gcv(problem: Problem, deviance: Any, df: Any) -> Any:
    xp, n = namespace(deviance), problem.weights.sum()
    left = n - df - problem.intercept * (max(problem.likelihood.eta_shape, default=2) - 1)
    return xp.where(left > 0, n * deviance / xp.where(left > 0, left, 1) ** 2, np.inf)


def _approximated(problem: Problem, fits: Estimates, settings: Settings | None = None) -> tuple[Any, Any]:
    """The linear predictors (R, L, n, [K]) of rows left out of ``fits``, and their leverages (R, L, n)."""
    task, coordinates = standardized(problem)
    rows, penalty = task.rows, first(task.lanes.penalty)
    size = len(task.resolution) if settings is None else routes.most_active(rows, penalty, settings)
    thetas = in_solver_units(fits.coef, fits.intercept, coordinates)
    found = influence.left_out(rows, penalty, thetas, fits.lams / coordinates.lam_unit, size)
    if found is None:
        raise InputError(f"leave_one_out needs a Hessian on over {routes.DENSE} coefficients. Use cross_validate.")
    eta, leverage = found
    if problem.likelihood.least_squares:  # the solvers' y was shifted
        eta = eta + (problem.y.T - rows.y)[:, None]
    return eta.swapaxes(2, -1), leverage


def visible(call: Call, lams: Any, loss: scores.Loss) -> LeaveOneOut:
    """`leave_one_out`, for checked arguments whose values can be seen."""
    problem, settings = call.problem, call.settings
    lams = engine.default_lams(problem, settings) if lams is None else lams
    prior = problem.prior
    is_ridge = isinstance(prior, ScaledPrior) and not prior.is_sparse
    is_exact = is_ridge and problem.likelihood.least_squares and problem.lower is None
    parts = list((_exact_parts if is_exact else _approximate_parts)(call, lams, loss))
    *by_response, best = zip(*parts, strict=True)
    mean, deviance, df, index = map(np.concatenate, by_response)
    status = np.zeros(mean.shape, np.int32)  # a failure has raised
    return _result(
        call,
        loss,
        lams,
        _completed(call, curves.joined_choices(best)),
        mean,
        _gcv(problem, deviance, df),
        status,
        index,
    )


def _least(lams: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return curves.choose(lams, scores.defined(mean), np.zeros_like(mean), True)[0]


def _exact_parts(call: Call, lams: np.ndarray, loss: scores.Loss) -> Iterable[_Part]:
    problem, (n, p), tol = call.problem, call.problem.X.shape, call.settings.tol
    if min(n, p) > routes.DENSE:
        raise InputError(f"leave_one_out would factor {min(n, p)} columns, over {routes.DENSE}. Use cross_validate.")
    task, coordinates = standardized(problem.of_responses(slice(1)).padded())
    penalty, working, sd = first(task.lanes.penalty), lams / coordinates.lam_unit, coordinates.sd[:p]
    n_apart = routes.columns_apart(task.rows, penalty) if routes.is_wide_ridge(task.rows, penalty) else 0
    hat = smoother.smoother(task.rows, penalty, working, n_apart)
    leverage, df = hat.leverage[:, :n], hat.leverage.sum(1) - problem.intercept
    doubtful = ~(leverage <= 1 - np.finfo(lams.dtype).eps ** 0.4) & (problem.weights > 0)
    is_plain = loss in ("deviance", "mse") and not doubtful.any()

    def of_responses(chunk: slice) -> _Part:
        part = problem.of_responses(chunk)
        origin = coordinates.origin * coordinates.unit
        rows, baseline = centred_rows(part.padded(), task.rows.columns, task.rows.weights, origin)
        products = hat.scores(y := smoother.targets(rows, penalty))
        fitted, mean = hat.mean_squares(y, products, tol if is_plain else 0)
        if not is_plain:
            eta = np.atleast_2d(part.y.T)[:, None] - hat.residuals(y, products)[..., :n] / (1 - leverage)
            mean = _mean_loss(replace(call, problem=part), sd, lams, doubtful, eta, loss)
        index, deviance = _least(lams, mean), fitted * problem.weights.sum()
        theta, status, kkt, *_ = hat.fits(rows, products, index, working, tol)
        coef, intercept = first(in_user_units(theta[None, :, None], part, coordinates._replace(baseline=baseline)))
        each = lams[index], status, kkt, deviance[range(len(index)), index], df[index]
        lam, *rest = (field[:, None] for field in each)
        best = Estimates(lam, sd, coef[..., :p], intercept, *rest)
        return _Part(mean, deviance, np.broadcast_to(df, mean.shape), index, best)

    chunks = response_chunks(problem, 16 if is_plain else len(lams))
    return progress.shown((on_threads if is_plain else map)(of_responses, chunks), "responses", len(chunks))


def _approximate_parts(call: Call, lams: np.ndarray, loss: scores.Loss) -> Iterable[_Part]:
    n, p = call.problem.X.shape
    for part in map(call.problem.of_responses, progress.shown(response_chunks(call.problem, len(lams)), "responses")):
        padded, fits = part.padded(), solve_or_raise(part, lams, call.settings, call.schema)
        coef = np.pad(fits.coef, [(0, 0)] * (fits.coef.ndim - 1) + [(0, padded.X.shape[1] - p)])
        eta, leverage = _approximated(padded, fits._replace(coef=coef))
        doubtful = ~(leverage[..., :n] <= HIGH_LEVERAGE).all(0) & (part.weights > 0)
        mean = _mean_loss(replace(call, problem=part), fits.sd, lams, doubtful, np.array(eta[:, :, :n]), loss)
        yield _Part(mean, fits.deviance, fits.df, index := _least(lams, mean), curves.chosen(fits, index))


def _mean_loss(
    call: Call, sd: np.ndarray, lams: np.ndarray, doubtful: np.ndarray, eta: np.ndarray, loss: scores.Loss
) -> np.ndarray:
    """The mean loss (R, L) of ``eta``, which is first overwritten by a real refit wherever ``doubtful`` (L, n) says."""
    problem = call.problem
    if isinstance(problem.prior, ScaledPrior):
        problem = replace(problem, prior=problem.prior.scaled(sd))
    for row in progress.shown(np.flatnonzero(doubtful.any(0)), "refits"):
        without, at = replace(problem, weights=problem.weights * (np.arange(len(problem.y)) != row)), doubtful[:, row]
        try:
            # Repeats cost little, and keep the grid's length, so that nothing is compiled anew.
            fits = solve_or_raise(without, np.where(at, lams, lams[at].max()), call.settings, call.schema, df=False)
        except (NoSolutionError, ConvergenceError) as error:
            raise type(error)(f"With the row at position {row} left out: {error}") from None
        eta[:, at, row] = curves.linear_predictors(problem, [row], fits.coef, fits.intercept)[:, at, 0]
    return scores.score(loss, problem.likelihood, eta, np.atleast_2d(problem.y.T), problem.weights)


def _completed(call: Call, best: Estimates) -> Estimates:
    """``best``, laid out as `curves.chosen` does, with each fit that is not yet certified made by the solvers."""
    missing = best.status[:, 0] != Status.OK
    for lam in np.unique(best.lams[missing]):
        own = np.flatnonzero(missing & (best.lams[:, 0] == lam))
        size = min(1 << (len(own) - 1).bit_length(), response_chunks(call.problem, 1)[0].stop)
        for some in np.split(own, range(size, len(own), size)):  # repeats fill it up, to share compiled code
            problem = call.problem.of_responses(np.resize(some, size))
            fits = solve_or_raise(problem, lam[None], call.settings, call.schema)
            for field, new in zip(best[2:], fits[2:], strict=True):
                field[some] = new[: len(some)]
    return best


@partial(jax.jit, static_argnums=3)
def traced_curve(problem: Problem, lams: Any, settings: Settings, loss: scores.Loss) -> tuple[Estimates, jax.Array]:
    """Differentiable fits, and their mean loss (R, L). A leverage of 1 is a failure, as nothing can be refitted."""
    fits, (clean, _) = engine.solve_traced(problem, lams, settings), problem.sanitized()
    ok = (fits.status == Status.OK).all(0)
    eta, leverage = _approximated(clean, fits._replace(lams=jnp.where(ok, fits.lams, clean.weights.sum())), settings)
    saturated = ~(leverage < 1 - jnp.finfo(eta.dtype).eps ** 0.6).all(-1) & (not problem.likelihood.eta_shape)
    status = jnp.where(saturated & (fits.status == Status.OK), int(Status.NO_SOLUTION), fits.status)
    mean = scores.score(loss, clean.likelihood, eta, jnp.atleast_2d(clean.y.T), clean.weights)
    return fits._replace(status=status), mean


def _traced(call: Call, lams: Any, loss: scores.Loss) -> LeaveOneOut:
    inputs, (fits, mean) = (call.problem, lams), traced_curve(call.problem, lams, call.settings, loss)
    failed = fits.status != Status.OK
    index = curves.choose(fits.lams, mean, jnp.zeros_like(mean), ~failed)[0]
    mean, gcv = (spoil(curve, failed, inputs) for curve in (mean, _gcv(call.problem, fits.deviance, fits.df)))
    best = engine.spoiled(curves.chosen(fits, index), inputs)
    return _result(call, loss, fits.lams, best, mean, gcv, fits.status, index)
