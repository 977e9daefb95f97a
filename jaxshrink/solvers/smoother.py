"""Ridge's fits and leave-one-out errors for any responses, at all lams, from one factorisation."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxshrink.arrays import fetched, local, namespace
from jaxshrink.errors import Status
from jaxshrink.solvers import bases, direct
from jaxshrink.solvers.certificate import Solution, certify
from jaxshrink.solvers.designs import gram
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.penalty import Penalty

FEW = 2**23  # residuals, over all responses and lams, that are simply formed
BLOCK = 2**20  # entries that stay in cache


class Smoother(NamedTuple):
    """Ridge's hat matrices at L lams, as ``directions' diag(gains) directions diag(weights)``."""

    directions: Any  # (m, n), orthogonal under the weights
    gains: Any  # (L, m)
    weights: Any  # (n,)
    leverage: Any  # (L, n)
    primal: Any  # each direction's theta (m, m), the Gram matrix and the penalty; None in the row space

    def scores(self, y: np.ndarray) -> np.ndarray:
        """The product (R, m) of each response ``y`` (R, n) with each direction."""
        return fetched((y * self.weights) @ self.directions.T)

    def residuals(self, y: np.ndarray, scores: np.ndarray, lams: Any = slice(None)) -> np.ndarray:
        """The residuals (R, L, n) at some of the lams."""
        fitted = self.gains[lams] * scores[:, None]
        return y[:, None] - fetched(fitted.reshape(-1, fitted.shape[-1]) @ self.directions).reshape(
            *fitted.shape[:2], -1
        )

    def mean_squares(self, y: np.ndarray, scores: np.ndarray, tol: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean squared error (R, L) of the fits, and of each row when it is left out, to within ``tol``."""
        inflation = 1 / (1 - self.leverage) ** 2
        if tol and len(y) > 8 and len(y) * self.leverage.size > FEW:
            return self._through_few_shapes(y, scores, inflation, tol)
        squares = self.residuals(y, scores) ** 2 * self.weights
        return squares.sum(-1), np.sum(squares * inflation, -1)

    def _through_few_shapes(self, y: np.ndarray, scores: np.ndarray, inflation: np.ndarray, tol: float) -> Any:
        """`mean_squares` for less than a product at each lam.

        Each residual is that of the smallest lam, plus what shrinking adds along each direction. Its sum of squares has
        a closed form, which leaves only the rows' differences in ``inflation`` to be summed. For those, the shrinkage
        is smooth in lam, and so close to a mix of a few shapes, each of which takes one product.
        """
        least = self.gains.sum(1).argmax()
        base, sizes = self.residuals(y, scores, [least])[:, 0], fetched(self.directions**2 @ self.weights)
        lost, energy = (self.gains[least] - self.gains) * sizes, scores**2 / np.where(sizes > 0, sizes, 1)
        rss = (base**2 @ self.weights)[:, None] + energy @ (lost * (lost + 2 - 2 * self.gains[least] * sizes)).T

        floor = inflation.min(1, where=self.weights > 0, initial=np.inf)
        excess = (inflation - floor[:, None]) * (self.weights > 0)
        allowed = rss * (tol / 4 * floor / excess.max(1)) ** 2  # for the mean square of a residual's error
        reach = lost.max(1, keepdims=True) + np.finfo(y.dtype).tiny
        mixes, values, shapes = np.linalg.svd(lost / reach, full_matrices=False)
        mixes, rank = mixes * values * reach, 1
        while rank < len(values) and np.any(energy @ (mixes[:, rank:] @ shapes[rank:]).T ** 2 > allowed):
            rank += 1
        rounding = energy @ (4 * np.finfo(np.float32).eps * reach * (lost / reach).max(0)).T ** 2
        dtype = np.float32 if np.all(rounding <= allowed) else y.dtype

        # In units that float32 can hold.
        unit, root = np.sqrt(rss.max(1, keepdims=True)) + np.finfo(y.dtype).tiny, np.sqrt(np.where(sizes > 0, sizes, 1))
        directions = (self.directions / root[:, None]).astype(dtype)
        scores, base, shapes, mixes, excess = (
            part.astype(dtype)
            for part in (scores / root / unit, base / unit, shapes[:rank], mixes[:, :rank], excess * self.weights)
        )
        xp, count, sums = namespace(directions), max(1, BLOCK // (rank * len(self.weights))), []
        for block in (slice(start, start + count) for start in range(0, len(y), count)):
            moves = (shapes * scores[block, None]).reshape(-1, len(root)) @ directions
            for move, own in zip(moves.reshape(-1, rank, len(self.weights)), base[block], strict=True):
                sums.append(xp.vecdot((mixes @ move + own) ** 2, excess))
        return rss, floor * rss + unit**2 * fetched(xp.stack(sums))

    def fits(self, rows: Rows, scores: np.ndarray, index: np.ndarray, lams: np.ndarray, tol: Any) -> Solution:
        """Each response's fit (R, ...) at its own one of ``lams`` (L,). The ``scores`` are of ``rows``' `targets`."""
        if self.primal is None:
            blank = np.zeros((len(index), len(rows.columns)), lams.dtype)
            return Solution(blank, np.full(len(index), Status.NOT_CONVERGED, np.int32), blank[:, 0] + np.inf)
        basis, gram, penalty = self.primal
        theta = _pinned_values(penalty) + (self.gains[index] * scores) @ basis.T
        pull = rows.weights * rows.y
        kkt = fetched(_certified(theta @ gram - rows.pulled(pull), abs(pull).sum(1), penalty, theta, lams[index], tol))
        # Nothing here is refined, so a fit that is ill-conditioned is left to the solvers.
        is_sharp = (self.gains @ basis.T**2).max(1) < np.finfo(lams.dtype).eps ** -0.3
        status = np.where((kkt <= tol) & is_sharp[index], np.int32(Status.OK), np.int32(Status.NOT_CONVERGED))
        return Solution(theta, status, np.array(kkt))


def targets(rows: Rows, penalty: Penalty) -> Any:
    """What (R, n) is left of the responses for the coefficients that are not pinned."""
    values = _pinned_values(penalty)
    return rows.y - fetched(values @ local(rows.columns)) if values.any() else rows.y


def _pinned_values(penalty: Penalty) -> np.ndarray:
    return np.where(penalty.pinned, penalty.lower, 0)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, 0, 0, None))
def _certified(gradient: Array, terms: Array, penalty: Penalty, theta: Array, lam: Array, tol: Array) -> Array:
    return certify(Point(0 * terms, gradient, terms, 1 + 0 * terms), penalty, theta, lam, tol)


def smoother(rows: Rows, penalty: Penalty, lams: np.ndarray, n_apart: int) -> Smoother:
    """The `Smoother` of a least-squares problem, in the `bases.row_space` unless ``n_apart`` is 0."""
    directions, gains, leverage, basis = _factored(rows, penalty, lams, n_apart)
    primal = None if n_apart else (fetched(basis), fetched(gram(rows.columns, rows.weights)), penalty)
    return Smoother(local(directions), fetched(gains), rows.weights, fetched(leverage), primal)


@partial(jax.jit, static_argnums=3)
def _factored(rows: Rows, penalty: Penalty, lams: Array, n_apart: int) -> tuple[Array, ...]:
    if n_apart:
        rows, penalty, *_ = bases.row_space(rows, penalty, jnp.zeros_like(penalty.lower), n_apart)
    factors = direct.spectrum(rows, penalty, lams)
    basis, gains = factors.basis * ~penalty.pinned[:, None], jax.vmap(factors.gains)(lams)
    directions = basis.T @ rows.columns
    return directions, gains, gains @ directions**2 * rows.weights, basis
