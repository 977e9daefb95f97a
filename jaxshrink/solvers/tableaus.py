"""The kernel's tableau for a visible working set, made in NumPy at the set's own size and with nothing to compile."""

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


def formed(columns: np.ndarray, curvatures: np.ndarray, penalty: Penalty, theta: np.ndarray, lam: Any) -> Any:
    """The tableau of ``columns`` (m, n), swept on what moves at ``theta``; or None if that block is singular.

    No work is done on pinned columns at the end, which can never enter.
    """
    count, damping = 1 + np.flatnonzero(~penalty.pinned).max(initial=0), damping_for(penalty, lam)
    matrix, diagonal = gram(columns[:count], curvatures), lam * penalty.diagonal()
    diagonal[:count] += matrix.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    matrix *= 1 / scale[:count]
    matrix *= 1 / scale[:count, None]
    np.fill_diagonal(matrix, ((diagonal > 0) + damping)[:count])

    moving, (factor, invert) = penalty.moving(theta, lam), get_lapack_funcs(("potrf", "trtri"), [matrix])
    for start in range(0, moving.sum(), PANEL):
        panel = np.flatnonzero(moving)[start : start + PANEL]
        rows = matrix[panel]
        root, failed = factor(rows[:, panel], lower=True)
        if failed:
            return None
        # With 1 taken from the pivots, one update serves the panel's own rows too, but for 2 on the diagonal.
        rows[range(len(panel)), panel] -= 1
        rows = invert(root, lower=True)[0] @ rows
        matrix -= rows.T @ rows
        matrix[panel, panel] -= 2
    whole = aligned((len(theta), len(theta)), matrix.dtype)
    whole[:count, :count], whole[:count, count:], whole[count:] = matrix, 0, 0
    return Tableau(Updated.of(whole), moving, scale, damping)  # type: ignore[arg-type]


def moved(old: Any, places: np.ndarray, columns: np.ndarray, curvatures: np.ndarray, penalty: Penalty, lam: Any) -> Any:
    """The ``old`` tableau on other ``columns``, which had these ``places`` (m,) in it, or -1. All it has swept remain."""
    is_kept, new = places >= 0, np.flatnonzero((places < 0) & ~penalty.pinned)
    swept, scale, damping = old.swept[places] & is_kept, old.scale[places], damping_for(penalty, lam)
    base = old.matrix.base[places].take(places, 1, aligned((len(places),) * 2, scale.dtype), "wrap")
    left, right = (saved[:, places] * is_kept for saved in (old.matrix.left, old.matrix.right))

    hessian, own = (columns[new] * curvatures) @ columns.T, (range(len(new)), new)
    diagonal = hessian[own] + lam * penalty.diagonal()[new]
    scale[new] = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    hessian /= scale * scale[new, None]
    hessian[own] = (diagonal > 0) + damping[new]

    across = hessian * swept
    rows = hessian - across - across @ base + across @ left.T @ right
    rows[:, new] = hessian[:, new] - rows @ across.T
    base[new], base[:, new] = rows, rows.T
    return Tableau(Updated(base, left, right, old.matrix.used), swept, scale, damping)
