"""The kernel's tableau from visible values. NumPy works at the active set's own size, and has nothing to compile."""

from typing import Any

import numpy as np
from scipy.linalg import get_lapack_funcs

from jaxshrink.arrays import aligned
from jaxshrink.solvers.designs import gram
from jaxshrink.solvers.factored import damping_for
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.pivoting import Tableau
from jaxshrink.solvers.updates import Updated

PANEL = 128  # columns that are swept together
FIRM = 3e-3  # the least eigenvalue, on a unit diagonal, beside which float32's damping is small
DAMPED = 0.05  # the share of a parameter's step that float32's damping may take away


def dtype_for(hessian: np.ndarray, penalty: Penalty) -> Any:
    """float32 where it would steer Newton's steps as well, as it halves the cost of reading a tableau."""
    classes, diagonal = len(hessian) // len(penalty.lower), hessian.diagonal()
    free, limits = np.flatnonzero(np.tile(~penalty.pinned, classes)), np.finfo(np.float32)
    if not len(free) or not np.all((diagonal[free] > limits.tiny**0.5) & (diagonal[free] < limits.max**0.5)):
        return hessian.dtype
    matrix = hessian - np.diag(FIRM * diagonal)
    if penalty.centred and penalty.precision is None:  # a shift of all classes is flat, and the damping holds it
        matrix += np.kron(np.ones((classes, classes)), np.diag(diagonal.reshape(classes, -1).mean(0)))
    return hessian.dtype if np.isnan(inverse_cholesky(matrix[free][:, free])).any() else np.float32


def formed(columns: np.ndarray, curvatures: np.ndarray, penalty: Penalty, theta: Any, lam: Any, dtype: Any) -> Any:
    """The tableau of ``columns`` (m, n), `swept` on what moves at ``theta``.

    It is in ``dtype``, or in the columns' own if the damping would hold back some parameter.
    """
    count = _count(penalty)
    hessian = gram(columns[:count].astype(dtype, copy=False), curvatures.astype(dtype))
    hessian[np.diag_indices(count)] += lam * penalty.diagonal()[:count]
    tableau = swept(hessian, penalty.moving(theta, lam), damping_for(penalty, lam, dtype=dtype))
    held_back = (2 - tableau.matrix.base.diagonal()) * tableau.damping * tableau.swept
    if dtype != columns.dtype and not held_back.max() < DAMPED:
        return formed(columns, curvatures, penalty, theta, lam, columns.dtype)
    return tableau


def swept(hessian: np.ndarray, chosen: Any, damping: Any) -> Any:
    """As `pivoting.swept_on`, from the ``hessian`` of the first parameters. The rest of the M must never enter."""
    count, scale = len(hessian), np.ones_like(damping)
    np.sqrt(abs(hessian.diagonal()), out=scale[:count], where=hessian.diagonal() != 0)
    shrink = (1 / scale[:count]).astype(hessian.dtype)
    matrix = hessian * shrink
    matrix *= shrink[:, None]
    matrix[np.diag_indices(count)] += damping[:count]
    for start in range(0, chosen.sum(), PANEL):
        panel = np.flatnonzero(chosen)[start : start + PANEL]
        rows = matrix[panel]
        whitener = inverse_cholesky(rows[:, panel])
        rows[range(len(panel)), panel] -= 1  # so that one update serves the panel's own rows too
        rows = whitener @ rows
        matrix -= rows.T @ rows
    return Tableau(_padded(matrix, len(chosen)), chosen, scale, damping)


def inverse_cholesky(matrix: np.ndarray) -> np.ndarray:
    """The inverse of the lower Cholesky factor, or NaN if there is none."""
    factor, invert = get_lapack_funcs(("potrf", "trtri"), [matrix])
    root, failed = factor(matrix.T, lower=True)  # which LAPACK need not transpose
    return np.full_like(matrix, np.nan) if failed else invert(root, lower=True, overwrite_c=True)[0]


def moved(old: Any, places: np.ndarray, columns: np.ndarray, curvatures: np.ndarray, penalty: Penalty, lam: Any) -> Any:
    """The ``old`` tableau on other ``columns``, whose ``places`` (m,) in it are -1 if new. None swept may be gone."""
    is_kept, new = places >= 0, np.flatnonzero((places < 0) & ~penalty.pinned)
    count, (base, saved, weights, used) = _count(penalty), old.matrix
    chosen, scale, damping = old.swept[places] & is_kept, old.scale[places], damping_for(penalty, lam, dtype=base.dtype)
    matrix, saved = base[places[:count]].take(places[:count], 1), saved[:used].take(places[:count], 1)
    matrix -= saved.T * weights[:used] @ saved

    hessian, own = (columns[new] * curvatures) @ columns[:count].T, (range(len(new)), new)
    diagonal = hessian[own] + lam * penalty.diagonal()[new]
    scale[new] = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    hessian /= scale[:count] * scale[new, None]
    hessian[own] = (diagonal > 0) + damping[new]

    # Their rows as if they had been there for the sweep.
    hessian = hessian.astype(base.dtype, copy=False)
    across = hessian * chosen[:count]
    rows = hessian + across - across @ matrix
    rows[:, new] = hessian[:, new] - rows @ across.T
    matrix[new], matrix[:, new] = rows, rows.T
    return Tableau(_padded(matrix, len(chosen)), chosen, scale, damping)


def _padded(matrix: np.ndarray, size: int) -> Updated:
    whole, count = aligned((size, size), matrix.dtype), len(matrix)
    whole[:count, :count], whole[:count, count:], whole[count:] = matrix, 0, 0
    return Updated.of(whole)


def _count(penalty: Penalty) -> int:
    """How many parameters come before those at the end that are pinned, which cost nothing."""
    return 1 + int(np.flatnonzero(~penalty.pinned).max(initial=0))
