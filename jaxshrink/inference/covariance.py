"""The information matrix and the covariances made from it.

Forming ``X'WX`` squares the condition number. So all of this is done on ``Q = [1, X - centre] @ basis``, where a QR
factorisation has chosen the basis to make the information nearly the identity. Centre and basis are only coordinates,
and no derivative flows through them. There are m parameters for each of K classes, and K is usually 1.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxshrink.arrays import constant, namespace
from jaxshrink.fitting.columns import WILD, location_and_spread
from jaxshrink.inputs.problem import Problem


class Coordinates(NamedTuple):
    """The map from the columns of X to those of Q."""

    centre: Any  # (p,)
    basis: Any  # (m, m)

    def columns(self, X: Any) -> Any:
        """Q (n, m) for the rows ``X`` (n, p)."""
        return with_ones(X - self.centre, len(self.basis)) @ self.basis

    def to_params(self) -> Any:
        """The matrix (m, m) that turns coefficients of Q into the intercept and coefficients of X."""
        if len(self.basis) == len(self.centre):
            return self.basis
        return namespace(self).vstack([self.basis[0] - self.centre @ self.basis[1:], self.basis[1:]])

    def loadings(self, classes: int) -> Any:
        """`to_params` for all classes, as differences from the first if there are several: (k, classes * m)."""
        contrasts = np.column_stack([-np.ones(classes - 1), np.eye(classes - 1)]) if classes > 1 else np.eye(1)
        return namespace(self).kron(contrasts.astype(self.basis.dtype), self.to_params())


class Information(NamedTuple):
    """The curvature of the objective at the estimate, in `Coordinates`."""

    coordinates: Coordinates
    Q: Any  # (n, m)
    inverse: Any  # (K * m, K * m)
    exists: Any  # whether the curvature is positive in every direction
    dead: Any  # (p,), the constant columns that no prior holds

    def variances(self) -> Any:
        """``q' inverse q`` (n, K, K) for each row q of Q: the variance of its linear predictor at dispersion 1."""
        (n, m), xp = self.Q.shape, namespace(self)
        blocks = self.inverse.reshape(-1, m, len(self.inverse))
        return xp.stack([xp.einsum("nkm,nm->nk", (self.Q @ block).reshape(n, -1, m), self.Q) for block in blocks], 1)

    def sandwich(self, scores: Any, weights: Any) -> Any:
        """``inverse @ meat @ inverse``, whose meat is the weighted spread of the rows' ``scores`` (n, K)."""
        influence = _outer(scores, self.Q) @ self.inverse
        return (weights[:, None] * influence).T @ influence


def with_ones(X: Any, m: int) -> Any:
    """``X`` (n, p), after a column of ones if there are ``m = 1 + p`` parameters."""
    return namespace(X).pad(X, ((0, 0), (m - X.shape[1], 0)), constant_values=1)


def information(problem: Problem, per_row: Any, precision: Any) -> Information:
    """``X'WX + precision``, from one observation's information ``per_row`` (n, K, K) and the prior's (K, p, p)."""
    X, weights, xp = problem.X, problem.weights, namespace(problem, per_row, precision)
    (classes, p, _), eps = precision.shape, float(np.finfo(X.dtype).eps)
    m = p + problem.intercept
    centre, spread = location_and_spread(constant(X), constant(weights / weights.sum()), problem.intercept)
    X = xp.where((weights > 0)[:, None] | (abs(X - centre) < WILD * spread.sd), X, centre)

    held = constant(abs(xp.einsum("kjj->kj", precision)).mean(0))
    dead, ridge = spread.constant & (held == 0), xp.pad(held, (m - p, 0))
    sizes = constant(abs(xp.einsum("nkk->nk", per_row)).mean(1))
    # Every row gets some say in the basis, so that it exists even where the information is singular.
    sizes = constant(weights) * xp.maximum(sizes, eps**0.5 * xp.where(sizes.any(), sizes.mean(), 1))
    rooted = xp.sqrt(sizes)[:, None] * with_ones(constant(X) - centre, m)
    R = xp.linalg.qr(xp.vstack([rooted, xp.diag(xp.sqrt(ridge + xp.pad(dead, (m - p, 0))))]), mode="r")
    coordinates = Coordinates(centre, xp.linalg.inv(R))

    Q, slopes = coordinates.columns(X), coordinates.basis[m - p :]
    of_data = xp.hstack([_outer(weights[:, None] * per_row[:, k], Q).T @ Q for k in range(classes)])
    of_prior = xp.einsum("kl,kij->kilj", xp.eye(classes, dtype=X.dtype), slopes.T @ precision @ slopes)
    matrix = of_data + of_prior.reshape(of_data.shape)
    if problem.likelihood.shift_invariant:
        # Nothing resists a shift of a free parameter in all classes. Pinning it leaves their differences as they are.
        free = (rooted * (ridge == 0)) @ coordinates.basis
        matrix = matrix + xp.tile(free.T @ free, (classes, classes))

    least = xp.linalg.eigvalsh(xp.nan_to_num(constant(matrix))).min()
    exists = (least > 32 * eps) & xp.isfinite(matrix).all() & ~dead.any()
    inverse = xp.linalg.inv(xp.where(exists, matrix, xp.eye(len(matrix), dtype=X.dtype)))
    return Information(coordinates, Q, inverse, exists, dead)


def _outer(by_class: Any, Q: Any) -> Any:
    """Each row's products (n, K * m) of ``by_class`` (n, K) with ``Q`` (n, m)."""
    return (by_class[:, :, None] * Q[:, None]).reshape(len(Q), -1)
