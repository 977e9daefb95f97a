"""Least squares under a quadratic penalty: one factorisation serves every lam and every response."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxshrink.solvers.certificate import Settings, Solution, certify, verdict
from jaxshrink.solvers.designs import gram
from jaxshrink.solvers.losses import Loss, Moments, Rows
from jaxshrink.solvers.penalty import Penalty

REFINEMENTS = 2
PASSES = 4  # of Cholesky QR; each but the last divides the condition number by about eps ** -0.5


def inverse_root(loss: Loss, pinned: Array, extra: Array | None = None) -> Array:
    """Upper triangular ``B`` (m, m) such that ``B B' = inv(X'WX + extra' extra)``, and the identity where ``pinned``.

    A Gram matrix squares the condition number. Where that matters and the rows are at hand, they are orthogonalised
    again and again (shifted Cholesky QR), which is as accurate as Householder's QR and needs only their products.
    """
    identity = jnp.eye(len(pinned), dtype=loss.responses[0].dtype)
    extra = identity * pinned if extra is None else jnp.concatenate([extra * ~pinned, identity * pinned])
    products = loss.gram if isinstance(loss, Moments) else gram(loss.columns, loss.weights)
    matrix = jnp.where(pinned | pinned[:, None], 0, products) + extra.T @ extra
    eps = jnp.finfo(matrix.dtype).eps

    def whitening(matrix: Array, shift: Array | float = 0.0) -> Array:
        return solve_triangular(jnp.linalg.cholesky(matrix * (1 + shift * identity)).T, identity)

    inverse = whitening(matrix)
    if isinstance(loss, Moments):
        return inverse

    def improve(count: Array, basis: Array) -> Array:
        rotated, rest = (basis.T * ~pinned) @ loss.columns, extra @ basis
        shift = jnp.where(count < PASSES - 1, 16 * len(pinned) * eps, 0)
        return basis @ whitening(gram(rotated, loss.weights) + rest.T @ rest, shift)

    condition = jnp.sum(inverse**2 * jnp.diagonal(matrix)[:, None])
    return lax.cond(condition < eps**-0.4, lambda: inverse, lambda: lax.fori_loop(0, PASSES, improve, identity))


def independent(inflation: Array, resolution: Array, among: Array) -> Array:
    """Whether the columns ``among`` (m,) differ from every mix of the others by more than their rounding error.

    ``inflation`` (m,) is the diagonal of the inverse Gram matrix, and ``resolution`` (m,) that error.
    """
    return jnp.all(~among | (jnp.sqrt(inflation) * resolution < 0.01))


class Spectrum(NamedTuple):
    """A basis in which the Gram matrix G and the precision P are both diagonal.

    ``basis' G basis = diag(1 - prior_share)`` and ``basis' P basis = diag(prior_share) / pivot``. It allows free
    columns, a full precision and any units, which the SVD of a whitened design does not.
    """

    basis: Array  # (m, m)
    prior_share: Array  # (m,)
    pivot: Array  # the lam at which the basis is orthonormal

    def gains(self, lam: Array) -> Array:
        """``d`` (m,) such that ``inv(G + lam P) = basis diag(d) basis'``."""
        total = 1 + (lam / self.pivot - 1) * self.prior_share
        return 1 / jnp.where(total > 64 * jnp.finfo(total.dtype).eps, total, 0)

    def shrinkage(self, lam: Array) -> Array:
        """The share (m,) of each basis direction's least-squares fit that is kept."""
        return (1 - self.prior_share) * self.gains(lam)


def spectrum(loss: Loss, penalty: Penalty, lams: Array) -> Spectrum:
    """The `Spectrum` that is most accurate over ``lams`` (L,)."""
    low, high = jnp.where(lams > 0, lams, jnp.inf).min(), lams.max()
    pivot = jnp.where(high > 0, jnp.sqrt(low) * jnp.sqrt(high), 1)
    if penalty.precision is None:
        return Spectrum(inverse_root(loss, penalty.pinned), jnp.zeros_like(penalty.lower), pivot)
    if penalty.precision.ndim == 1:
        root = jnp.diag(jnp.sqrt(penalty.precision))
    else:
        free = penalty.diagonal() == 0
        root = jnp.linalg.cholesky(penalty.precision + jnp.diag(free)).T * ~free
    root *= jnp.where(high > 0, jnp.sqrt(pivot), 0) * ~penalty.pinned
    basis = inverse_root(loss, penalty.pinned, root)
    whitened = root @ basis
    share, rotation = jnp.linalg.eigh(whitened.T @ whitened)
    # Free directions have no share. Their rounding error would otherwise be multiplied by the largest lam.
    share = jnp.where(jnp.arange(len(share)) < jnp.sum(~root.any(axis=0)), 0, jnp.clip(share, 0, 1))
    return Spectrum(basis @ rotation, share, pivot)


def solve(loss: Loss, penalty: Penalty, lams: Array, resolution: Array, settings: Settings) -> Solution:
    """The fits (R, L, m) of all of the loss's R responses at ``lams`` (L,)."""
    factors = spectrum(loss, penalty, lams)
    basis = factors.basis * ~penalty.pinned[:, None]

    def solve_one(response: tuple[Array, ...], lam: Array) -> Solution:
        own, gains = loss.for_response(*response), factors.gains(lam)

        def refine(_: int, theta: Array) -> Array:
            gradient = own.gradient(theta) + jax.grad(penalty.smooth)(theta, lam)
            return theta - basis @ (gains * (gradient @ basis))

        # Moments hold no more than the factors do, so only rows have much to give to further steps.
        steps = 1 + (REFINEMENTS if isinstance(loss, Rows) else 1)
        theta = lax.fori_loop(0, steps, refine, jnp.where(penalty.pinned, penalty.lower, 0))
        kkt = certify(own.at(theta), penalty, theta, lam, settings.tol)
        inflation = basis**2 @ gains
        converged = kkt <= settings.tol
        if isinstance(loss, Moments):
            converged &= inflation.max() < jnp.finfo(theta.dtype).eps ** -0.4
        exists = independent(inflation, resolution, penalty.unpenalized(lam) & (jnp.arange(len(theta)) > 0))
        df = factors.shrinkage(lam).sum() - penalty.pinned[1:].sum() - 1
        return Solution(theta, verdict(converged, exists), kkt, df)

    return jax.vmap(jax.vmap(solve_one, (None, 0)), (0, None))(loss.responses, lams)
