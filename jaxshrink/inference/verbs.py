"""`infer`: its checks, and what becomes of a failure on each way in."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshrink.arrays import constant, is_traced, namespace
from jaxshrink.errors import InputError, NoSolutionError, Status
from jaxshrink.fitting.results import Fit
from jaxshrink.fitting.verbs import GAUSSIAN, fit_call
from jaxshrink.inference.analysis import LEVERAGE_POWER, Faults, analyse
from jaxshrink.inference.results import Inference
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import Likelihood, Prior, ScaledPrior
from jaxshrink.solvers.implicit import spoil

MOST_PARAMETERS = 10_000  # whose covariance takes 800 MB


def infer(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lam: Any = None,
    cov: str = "fisher",
    weights: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    init: Any = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
) -> Inference:
    """`fit`, with standard errors, tests and intervals. The arguments not listed here are those of `fit`.

    Under a smooth prior the covariance is the posterior's, ``dispersion * inv(information + lam * precision)``: exact
    for Gaussian data and a Gaussian prior, and otherwise Laplace's approximation.

    Args:
        cov: ``"fisher"`` (the expected information), ``"observed"``, or a sandwich, ``"hc0"`` to ``"hc3"``.
        weight_kind: What a weight is. ``"frequency"``: a count of rows, the default for whole numbers.
            ``"precision"``: the inverse of a row's relative variance, as in R's ``lm``, and the default for the trials
            of proportions. ``"sampling"``: the inverse of its chance of being drawn, which calls for a sandwich, so
            ``cov`` is ``"hc1"`` unless it names another.

    Example:
        >>> infer([0, 1, 2, 3], [1, 3, 2, 6]).se.round(3)
        array([1.212, 0.648])
    """
    checks.one_of("cov", cov, ("fisher", "observed", *LEVERAGE_POWER))
    if weight_kind is not None:
        checks.one_of("weight_kind", weight_kind, ("frequency", "precision", "sampling"))
    if weight_kind == "sampling" and cov not in LEVERAGE_POWER:
        cov = "hc1"
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed(X, y, likelihood, prior, **shared, tol=tol, max_iter=max_iter, others=(lam, init)) as call:
        _check(call, cov, weight_kind)
        # The result keeps the data for its refits, out of reach of the caller's later edits.
        problem = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, call.problem)
        arguments = problem, fit_call(call, lam, init), call.settings.max_iter, cov, weight_kind
        if call.backend.traced:
            return call.backend.deliver(_infer_traced(*arguments))
        inference, faults = (analyse if namespace(arguments) is np else _compiled)(*arguments)
        _raise_for(faults, inference, call)
        return call.backend.deliver(inference)


_compiled = jax.jit(analyse, static_argnums=(3, 4))


def _fractional(weights: Any) -> Any:
    """Which weights (n,) are not whole numbers, to within the rounding of a few operations."""
    return abs(weights - weights.round()) > 8 * np.finfo(weights.dtype).eps * weights


def _check(call: Call, cov: str, weight_kind: str | None) -> None:
    problem, prior, classes = call.problem, call.problem.prior, max(call.problem.likelihood.eta_shape, default=1)
    if isinstance(prior, ScaledPrior) and prior.is_sparse:
        raise InputError(
            f"infer cannot use {type(prior).__name__}: its kink puts coefficients at exactly 0, where the posterior "
            "has no curvature to invert, and tests that ignore the selection are too bold. Use GaussianPrior, or "
            "choose columns on some rows and run infer with no prior on the others."
        )
    if problem.n_responses > 1:
        raise InputError(f"infer takes one response, but y has {problem.n_responses} columns. Pass each in turn.")
    if not 0 < (count := (problem.X.shape[1] + problem.intercept) * classes) <= MOST_PARAMETERS:
        raise InputError(f"infer takes 1 to {MOST_PARAMETERS} parameters, but X calls for {count}. Use fit.")
    if classes > 1 and LEVERAGE_POWER.get(cov):
        raise InputError(f"cov={cov!r} needs one linear predictor for each row, but there are {classes}. Use 'hc1'.")
    if weight_kind is None and not is_traced(problem.weights) and (odd := _fractional(problem.weights)).any():
        raise InputError(
            f"weights such as {problem.weights[odd][0]:g} are not counts of rows, and standard errors depend on what "
            "they are. Pass weight_kind='precision' (inverse variances), 'sampling' or 'frequency'."
        )


def _raise_for(faults: Faults, inference: Inference, call: Call) -> None:
    if faults.dead.any():
        raise NoSolutionError(
            f"No standard error exists for {call.schema.describe(np.flatnonzero(faults.dead))} of X, as a constant "
            "says nothing of its coefficient. Drop what is named; the intercept is added for you."
        )
    if faults.singular:
        raise NoSolutionError(
            "No standard errors exist, as the information at the estimate is singular. Check that log_prob is smooth, "
            "or strengthen the prior, such as prior=js.GaussianPrior() with a larger lam."
        )
    if faults.saturated:
        n = float(inference.n_observations)
        counted = n != np.count_nonzero(call.problem.weights)
        source = "weights, taken as counts of rows, add up to" if counted else "X and y have"
        advice = "Pass weight_kind='precision' if they are not counts." if counted else "Add rows, or drop columns."
        raise InputError(
            f"No residual degrees of freedom are left to estimate the variance: {source} {n:g} observations for "
            f"{n - float(inference.df_residual):.3g} parameters. {advice}"
        )
    if faults.interpolated.any():
        raise InputError(
            f"cov={inference.cov_kind!r} divides by 1 - leverage, but row {faults.interpolated.argmax()} (counted from "
            "0) has leverage 1, as it alone fixes a coefficient. Drop that row and that column, or use cov='hc1'."
        )
    if faults.out_of_range:
        raise InputError(f"The variances are beyond the range of {call.backend.dtype}. Rescale the columns of X, or y.")


@partial(jax.jit, static_argnums=(3, 4))
def _infer_traced(problem: Problem, fit: Fit, max_iter: Any, cov: str, weight_kind: str | None) -> Inference:
    """Where nothing can be raised: a failure sets the status, and is NaN in every value and derivative."""
    faults = analyse(constant(problem), constant(fit), max_iter, cov, weight_kind)[1]
    unusable = faults.saturated | faults.interpolated.any() | faults.out_of_range
    status = jnp.where(faults.singular, int(Status.NO_SOLUTION), int(Status.BAD_INPUT) * unusable)
    status = jnp.where(fit.status == Status.OK, status, fit.status)
    if weight_kind is None:
        status = jnp.where(_fractional(problem.weights).any(), int(Status.BAD_INPUT), status)
    failed, inputs = status != Status.OK, (problem, fit.lam)

    def cut_if_failed(leaf: jax.Array) -> jax.Array:
        # A second pass behind this gate, so that a failure's NaNs cannot flow back into inputs that a batch shares.
        return jnp.where(failed, constant(leaf), leaf)

    def spoiled(result: Any, names: list[str]) -> Any:
        return replace(result, **{name: spoil(getattr(result, name), failed, inputs) for name in names})

    gated = jax.tree.map(cut_if_failed, (problem, fit))
    inference = analyse(gated[0], gated[1], max_iter, cov, weight_kind)[0]
    fit = replace(spoiled(inference.fit, ["coef", "intercept", "deviance", "df"]), status=status.astype(jnp.int32))
    arrays = [field.name for field in fields(inference) if isinstance(getattr(inference, field.name), jax.Array)]
    internals = inference.internals._replace(inner=spoil(inference.internals.inner, failed, inputs))
    return replace(spoiled(inference, arrays), fit=fit, internals=internals)
