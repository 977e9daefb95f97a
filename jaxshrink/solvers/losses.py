"""The negative log-likelihood as the solvers see it: row by row, or for least squares through its moments.

Parameters ``theta`` are (m,), or (K, m) for K classes: the intercept, then the standardised columns. The weights sum
to 1, so a loss is a mean and a standardised column has second moment 1. A least-squares likelihood has been made the
unit Gaussian with no offset, and may hold R responses at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import aligned, fetched, local
from jaxshrink.objectives import Likelihood
from jaxshrink.solvers.designs import Columns, SparseColumns, by_strips, class_gram, gram, loses_digits, squares

PROBES = 8  # products with a row's Hessian that stand in for its K^2 entries


class Point(NamedTuple):
    """A loss at one ``theta``."""

    value: Array
    gradient: Array
    terms: Array  # the size of the terms that the gradient sums
    curvature: Array  # the size of the Hessian's entries


class Rows(NamedTuple):
    """The mean of ``-likelihood.log_prob`` over the rows."""

    likelihood: Likelihood
    columns: Columns  # (m, n): transposed, as products and gathers of columns are faster so
    y: Array  # (n,)
    weights: Array  # (n,)
    offset: Array  # (n,) or (K, n)

    def eta(self, theta: Array) -> Array:
        """The linear predictors, (n,) or (K, n)."""
        return theta @ self.columns + self.offset

    def pulled(self, by_row: Array) -> Array:
        """Each column's product (m,) or (K, m) with ``by_row`` (n,) or (K, n)."""
        columns = local(self.columns)
        if loses_digits(columns):
            return by_strips(columns, by_row)
        if by_row.ndim == 2 and not isinstance(columns, SparseColumns) and len(columns) > by_row.shape[1]:
            return by_row @ columns.T  # faster with the long side last
        return (columns @ by_row.T).T

    def take(self, index: Any) -> Self:
        """The same loss on some of the columns. In a dense array, an index past the end takes the last."""
        columns = self.columns
        if isinstance(columns, np.ndarray) and isinstance(index, np.ndarray):
            taken = aligned((len(index), columns.shape[1]), columns.dtype)
            return self._replace(columns=columns.take(index, 0, taken, "clip"))  # any other mode makes a second copy
        return self._replace(columns=columns[index])

    def _by_row(self, function: Callable[[Array, Array], Array], eta: Array) -> Array:
        """The weighted ``-function(eta, y)`` of each row, with the rows on the last axis."""
        values = jax.vmap(function, in_axes=(-1, 0), out_axes=-1)
        # A row of weight 0 may overflow. Replacing its input keeps NaN out of derivatives too.
        lost = (self.weights == 0) & ~(jnp.abs(eta) < 30)
        return -self.weights * values(jnp.where(lost, 0, eta), self.y)

    def losses(self, eta: Array) -> Array:
        """Each row's weighted loss (n,)."""
        return self._by_row(self.likelihood.log_prob, eta)

    def deviances(self, eta: Array) -> Array:
        """Each row's weighted deviance (n,)."""
        return -self._by_row(self.likelihood.deviance, eta)

    def slopes(self, eta: Array) -> Array:
        """The derivative of each row's weighted loss in its ``eta``: (n,) or (K, n)."""
        return self._by_row(jax.grad(self.likelihood.log_prob), eta)

    def curvatures(self, eta: Array) -> Array:
        """The second derivatives, which are the weights of IRLS: (n,) or (K, K, n)."""
        return self._by_row(jax.hessian(self.likelihood.log_prob), eta)

    def visible_curvatures(self, theta: Array) -> Any:
        """`curvatures` at ``theta``, in NumPy. One compiled function serves any number of columns."""
        if self.likelihood.least_squares:
            return fetched(self.weights)
        return self.curvatures_given(theta @ local(self.columns))

    def curvatures_given(self, products: Array) -> Any:
        """The same from the ``products`` of a theta with the columns."""
        return fetched(_curvatures(self._replace(columns=None), products))

    def own_curvatures(self, eta: Array) -> Array:
        """The size of each linear predictor's curvature in itself. Past `PROBES` classes it is only a rough one."""
        if eta.ndim == 1:
            return jnp.abs(self.curvatures(eta))
        marks = jnp.arange(min(len(eta), PROBES))[:, None] == jnp.arange(len(eta)) % PROBES
        probes = marks[..., None] * jnp.ones_like(eta)
        return jnp.abs(sum(probes * jax.vmap(jax.linearize(self.slopes, eta)[1])(probes)))

    def at_eta(self, eta: Array) -> Point:
        """The loss at the linear predictors ``eta``."""
        # Fused into their sums, these would each be evaluated anew and without vector instructions.
        by_row = self.losses(eta), self.slopes(eta), self.own_curvatures(eta)
        losses, slopes, curvatures = lax.optimization_barrier(by_row)
        return Point(losses.sum(), self.pulled(slopes), jnp.abs(slopes).sum(), curvatures.sum())

    def gradient(self, theta: Array) -> Array:
        return self.pulled(self.slopes(self.eta(theta)))

    def at(self, theta: Array) -> Point:
        return self.at_eta(self.eta(theta))

    def hessian_at(self, eta: Array, convex: Array | bool = False) -> Array:
        """``X'WX`` (theta.size, theta.size) at ``eta``; if ``convex``, without the rows of negative curvature."""
        curvatures = self.curvatures(eta)
        if eta.ndim == 1:
            curvatures = jnp.where(convex & (curvatures < 0), 0, curvatures)
        return class_gram(self.columns, curvatures)

    def hessian(self, theta: Array, convex: Array | bool = False) -> Array:
        return self.hessian_at(self.eta(theta), convex)

    def diagonal(self, theta: Array) -> Array:
        """The size of the Hessian's diagonal, shaped as ``theta``."""
        return squares(self.columns, self.own_curvatures(self.eta(theta)))

    def moments(self) -> "Moments":
        """All that a least-squares loss depends on."""
        pull = self.weights * self.y
        return Moments(gram(self.columns, self.weights), self.pulled(pull), abs(pull).sum(-1))

    def condensed(self) -> "Rows | Moments":
        """The form of this loss that is cheapest to evaluate many times."""
        return self.moments() if self.likelihood.least_squares else self

    @property
    def responses(self) -> tuple[Array, ...]:
        """The fields that have a leading axis when there are R responses."""
        return (self.y,)

    def for_response(self, y: Array) -> Self:
        return self._replace(y=y)


@jax.jit
def _curvatures(rows: Rows, products: Array) -> Array:
    return rows.curvatures(products + rows.offset)


class Moments(NamedTuple):
    """The least-squares loss ``theta' gram theta / 2 - linear' theta``. Moments of disjoint rows add."""

    gram: Array  # (m, m)
    linear: Array  # (m,)
    terms: Array

    def gradient(self, theta: Array) -> Array:
        return self.gram @ theta - self.linear

    def at(self, theta: Array) -> Point:
        gradient = self.gradient(theta)
        return Point(theta @ (gradient - self.linear) / 2, gradient, self.terms, jnp.ones_like(self.terms))

    def hessian(self, theta: Array, convex: Array | bool = False) -> Array:
        return self.gram

    def diagonal(self, theta: Array) -> Array:
        return jnp.diagonal(self.gram)

    def take(self, index: Any) -> Self:
        return self._replace(gram=self.gram[index][:, index], linear=self.linear[..., index])

    def condensed(self) -> Self:
        return self

    @property
    def responses(self) -> tuple[Array, ...]:
        return self.linear, self.terms

    def for_response(self, linear: Array, terms: Array) -> Self:
        return self._replace(linear=linear, terms=terms)


Loss = Rows | Moments
