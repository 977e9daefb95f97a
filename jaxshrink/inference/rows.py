"""What the likelihood and the prior say at the estimate. Autodiff supplies every derivative."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxshrink.arrays import fetched, namespace
from jaxshrink.inputs.problem import SMALL, Problem, round_up
from jaxshrink.objectives import Binomial, Likelihood, Prior


class Weights(NamedTuple):
    """Each weight (n,) is ``copies * size``: the row stands for so many observations, each with that much weight."""

    copies: Any
    size: Any

    @classmethod
    def of(cls, problem: Problem, kind: str | None) -> "Weights":
        """With no ``kind`` weights are counts, except that a proportion is one observation of so many trials."""
        weights, y, xp = problem.weights, problem.y, namespace(problem)
        counted = kind in (None, "frequency")
        if kind is None and isinstance(problem.likelihood, Binomial):
            counted = xp.all((y % 1 == 0) | (weights == 0))
        return cls(xp.where(counted, weights, weights > 0), xp.where(counted, 1, weights))


class RowTerms(NamedTuple):
    """One observation's terms in each row, at dispersion 1. K is 1 unless the likelihood has K classes."""

    score: Any  # (n, K), the slope of log_prob in eta
    information: Any  # (n, K, K)
    pearson: Any  # (n, K), the residual in units of its standard deviation
    deviance: Any  # (n,)


def has_moments(likelihood: Likelihood) -> bool:
    """Whether the likelihood states its mean and variance, as it must if its dispersion is to be estimated."""
    return likelihood.estimates_dispersion or (likelihood.defines("mean") and likelihood.defines("variance"))


def _terms(likelihood: Likelihood, observed: bool, eta: Array, y: Array) -> RowTerms:
    score = jax.grad(likelihood.log_prob)(eta, y).reshape(-1)
    information = -jax.hessian(likelihood.log_prob)(eta, y).reshape(len(score), len(score))
    if likelihood.eta_shape:
        pearson = _divided(score, jnp.diagonal(information))
    elif has_moments(likelihood):
        mean, slope = jax.value_and_grad(likelihood.mean)(eta)
        pearson, root = _divided(jnp.stack([y - mean, slope]), likelihood.variance(mean))[:, None]
        information = information if observed else root[None] ** 2
    else:
        pearson = score  # its spread has to come from all rows
    return RowTerms(score, information, pearson, likelihood.deviance(eta, y))


def _divided(values: Array, variance: Array) -> Array:
    """``values / sqrt(variance)``. A probability that has rounded to 0 or 1 carries no information."""
    return jnp.where(variance > 0, values / jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def _log_likelihood(likelihood: Any, eta: Array, y: Array, weights: Weights, deviances: Array) -> Array:
    """With every constant, and with an unknown dispersion at ``deviance / n``, as in R's AIC."""
    copies, size = weights
    if likelihood.estimates_dispersion and not likelihood.defines("log_prob_at"):
        return jnp.full((), jnp.nan, eta.dtype)
    if likelihood.defines("log_prob_at") and (likelihood.estimates_dispersion or likelihood.least_squares):
        estimate = (copies * size) @ deviances / copies.sum()
        dispersion = estimate if likelihood.estimates_dispersion else likelihood.variance(eta[0])
        total = copies @ jax.vmap(likelihood.log_prob_at)(eta, y, dispersion / jnp.where(size > 0, size, 1))
        return jnp.where(dispersion == 0, jnp.inf, total)
    log_probs = size * jax.vmap(likelihood.log_prob)(eta, y)
    if isinstance(likelihood, Binomial):  # the ways to choose the successes depend on the trials, unseen by log_prob
        log_probs += gammaln(size + 1) - gammaln(size * y + 1) - gammaln(size * (1 - y) + 1)
    return copies @ log_probs


@partial(jax.jit, static_argnums=4)
def _evaluate(likelihood: Likelihood, eta: Array, y: Array, weights: Weights, observed: bool) -> Any:
    fitted = jax.vmap(likelihood.mean)(eta) if likelihood.defines("mean") else eta
    terms_at, weight = jax.vmap(partial(_terms, likelihood, observed)), weights.copies * weights.size
    # A row of weight 0 may overflow, and 0 * inf is NaN. Such a row borrows the values of one that is present.
    sizes = sum(abs(term).reshape(len(y), -1).sum(1) for term in lax.stop_gradient(terms_at(eta, y)))
    kept = (weight > 0) | (sizes < jnp.finfo(eta.dtype).max ** 0.4)
    index = jnp.where(kept, jnp.arange(len(y)), weight.argmax())
    eta, y = eta[index], y[index]
    terms = terms_at(eta, y)
    if not likelihood.eta_shape and not has_moments(likelihood):
        terms = terms._replace(pearson=_divided(terms.score, weight @ terms.score**2 / weights.copies.sum()))
    return terms, fitted, _log_likelihood(likelihood, eta, y, weights, terms.deviance)


def evaluate(likelihood: Likelihood, eta: Any, y: Any, weights: Weights, observed: bool) -> tuple[RowTerms, Any, Any]:
    """The rows' terms at ``eta`` (n, [K]), their means (``eta`` if there are none), and the log-likelihood."""
    if namespace(likelihood, eta, y, weights) is jnp:
        return _evaluate(likelihood, eta, y, weights, observed)
    n = len(y)
    extra = round_up(n, 128) - n if n <= SMALL else 0  # rows of weight 0, so that compiled code is shared
    index, weights = np.pad(np.arange(n), (0, extra)), Weights(*(np.pad(part, (0, extra)) for part in weights))
    results = fetched(_evaluate(likelihood, eta[index], y[index], weights, observed))
    return jax.tree.map(lambda values: np.array(values[:n] if values.ndim else values), results)


@jax.jit
def prior_terms(prior: Prior, coef: Array) -> tuple[Array, Array]:
    """The log-prior's slope (K, p) and the precision (K, p, p), at each class's ``coef`` (K, p)."""

    def log_prior(coef: Array) -> Array:
        return jnp.sum(prior.log_prob(coef))

    return jax.vmap(jax.grad(log_prior))(coef), -jax.vmap(jax.hessian(log_prior))(coef)


@jax.jit
def mean_slopes(likelihood: Likelihood, eta: Array) -> Array:
    """The derivative (n,) of the mean in ``eta`` (n,), for the delta method."""
    return jax.vmap(jax.grad(likelihood.mean))(eta)
