"""From a fit to its standard errors. Nothing is raised here: what went wrong comes back beside the numbers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxshrink.arrays import constant, fetched, namespace
from jaxshrink.fitting.results import Fit, linear_predictor
from jaxshrink.inference.covariance import Information, information, with_ones
from jaxshrink.inference.distributions import two_sided_p
from jaxshrink.inference.precise import precise_residuals
from jaxshrink.inference.results import Inference, Internals
from jaxshrink.inference.rows import Weights, evaluate, prior_terms
from jaxshrink.inputs.problem import Problem

LEVERAGE_POWER = {"hc0": 0, "hc1": 0, "hc2": 1, "hc3": 2}  # of 1 - leverage, by which a squared score is divided


class Faults(NamedTuple):
    """Reasons why a good fit has no standard errors."""

    singular: Any  # the information is not positive definite
    dead: Any  # (p,), constant columns with no prior
    saturated: Any  # the residuals are needed, but have no degrees of freedom
    interpolated: Any  # (n,), rows of leverage 1, where the covariance divides by 1 - leverage
    out_of_range: Any  # the units are so extreme that a variance overflows or underflows


def analyse(problem: Problem, fit: Fit, max_iter: Any, cov: str, weight_kind: str | None) -> tuple[Inference, Faults]:
    """The inference for a ``fit`` of ``problem``, and the faults that would void it."""
    likelihood, X, y, xp = problem.likelihood, problem.X, problem.y, namespace(problem, fit)
    weights, observed, rounding = Weights.of(problem, weight_kind), cov == "observed", np.finfo(X.dtype).eps ** 0.75
    eta = linear_predictor(X, fit.coef[None], fit.intercept[None], problem.offset)[0]
    rows, fitted, log_likelihood = evaluate(likelihood, eta, y, weights, observed)
    classes, p = rows.score.shape[1], X.shape[1]
    prior_slope, precision = xp.zeros((classes, p), X.dtype), xp.zeros((classes, p, p), X.dtype)
    if fit.prior is not None:
        prior_slope, precision = (fit.lam * term for term in fetched(prior_terms(fit.prior, xp.atleast_2d(fit.coef.T))))
    curvature = information(problem, rows.information, precision)

    residuals = (y[:, None] == np.arange(classes) if likelihood.eta_shape else y) - fitted
    unit_variance = 1 / rows.information[0, 0, 0] if likelihood.least_squares else 1
    if likelihood.least_squares:  # its log_prob depends on y - eta alone, which can be had to more digits than eta
        fit, residuals = _refined(problem, fit, residuals, curvature, unit_variance, prior_slope[0])
        rows, _, log_likelihood = evaluate(likelihood, xp.zeros_like(y), residuals, weights, observed)
    fit = replace(fit, deviance=problem.weights @ rows.deviance)

    params = _params(fit)
    own_leverage = weights.size * xp.einsum("nkl,nlk->n", rows.information, curvature.variances())
    leverage, n = weights.copies * own_leverage, weights.copies.sum()
    n_params = xp.asarray(len(params), X.dtype) if fit.prior is None else leverage.sum()
    df_residual = n - n_params
    remainder = 1 - own_leverage / max(1, classes - 1)  # the share of an observation's variance left in its residual
    interpolated = remainder < rounding
    remainder = xp.where(interpolated, 1, remainder)

    # Sampling weights say nothing of a row's variance, and their scale is arbitrary.
    size, per_unit = (1, n / problem.weights.sum()) if weight_kind == "sampling" else (weights.size, 1)
    dispersion = xp.ones((), X.dtype)
    if likelihood.estimates_dispersion:
        dispersion = per_unit * problem.weights @ (rows.pearson**2).sum(1) / df_residual
    if weight_kind == "sampling":
        log_likelihood = xp.full((), np.nan, X.dtype)

    inner = dispersion * curvature.inverse
    if cov in LEVERAGE_POWER:
        inflation = n / df_residual if cov == "hc1" else remainder ** -LEVERAGE_POWER[cov]
        inner = curvature.sandwich(rows.score, problem.weights * weights.size * inflation)
    loadings = curvature.coordinates.loadings(classes)
    covariance = loadings @ inner @ loadings.T
    se = xp.sqrt(xp.maximum(xp.diagonal(covariance), 0))  # a sandwich can have a variance of 0, less rounding

    stretch = xp.sqrt(xp.where(problem.weights > 0, size, 1) / (dispersion * remainder))
    standardized = xp.where(problem.weights > 0, rows.pearson.T * stretch, 0)
    counted = n_params + likelihood.estimates_dispersion
    inference = Inference(
        fit=fit,
        params=params,
        cov=(covariance + covariance.T) / 2,
        se=se,
        statistic=params / se,
        p_value=two_sided_p(params / se, df_residual if likelihood.estimates_dispersion else None),
        dispersion=dispersion,
        log_likelihood=log_likelihood,
        aic=2 * counted - 2 * log_likelihood,
        bic=xp.log(n) * counted - 2 * log_likelihood,
        n_observations=n,
        df_residual=df_residual,
        fitted=fitted,
        residuals=residuals,
        standardized_residuals=xp.where(interpolated & (problem.weights > 0), np.nan, standardized).T.reshape(
            eta.shape
        ),
        leverage=leverage,
        internals=Internals(problem, curvature.coordinates, inner, dispersion * unit_variance, max_iter),
        cov_kind=cov,
        weight_kind=weight_kind,
    )
    saturated = (df_residual < rounding * n_params) & (likelihood.estimates_dispersion or cov in LEVERAGE_POWER)
    interpolated &= (problem.weights > 0) & (LEVERAGE_POWER.get(cov, 0) > 0)
    underflows = (loadings**2).sum(1) < np.finfo(X.dtype).tiny
    out_of_range = underflows.any() | ~xp.isfinite(covariance).all()
    return inference, Faults(~curvature.exists, curvature.dead, saturated, interpolated, out_of_range)


def _params(fit: Fit) -> Any:
    """The intercept and the coefficients (k,); with several classes, each one's less the first's."""
    xp = namespace(fit)
    params = xp.concatenate([fit.intercept[None], fit.coef]) if fit.schema.has_intercept else fit.coef
    return (params[:, 1:] - params[:, :1]).T.ravel() if params.ndim == 2 else params


def _refined(
    problem: Problem, fit: Fit, residuals: Any, curvature: Information, unit_variance: Any, prior_slope: Any
) -> tuple[Fit, Any]:
    """A least-squares ``fit`` and its ``residuals`` after one Newton step on a gradient of twice the precision.

    The step squares the relative error, and so gives the exact solution, rounded, for all but the worst designs.
    It mends only rounding, so the derivatives stay as they were.
    """
    xp, params, present = namespace(problem, fit), _params(fit), problem.weights > 0
    data, (coordinates, Q, inverse, *_), start = constant((problem, curvature, params))
    first = len(params) - len(fit.coef)
    design, y, offset = (xp.where(present, v.T, 0).T for v in (with_ones(data.X, len(params)), data.y, data.offset))
    rough, rest, pull = precise_residuals(design, start, y, offset, data.weights)

    of_data = pull @ coordinates.to_params() + (data.weights * rest) @ Q
    step = constant(inverse @ (of_data / unit_variance + prior_slope @ coordinates.basis[first:]))
    params = params + coordinates.to_params() @ step
    precise = rough + (rest - Q @ step) + (residuals - constant(residuals))
    fit = replace(fit, coef=params[first:], intercept=params[0] if first else fit.intercept)
    return fit, xp.where(present, precise, residuals)
