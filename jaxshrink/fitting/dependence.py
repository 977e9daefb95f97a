"""Which columns are linearly dependent."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

from jaxshrink.solvers.designs import SparseColumns

MOST_COMPARED = 1024  # columns, if they far outnumber the rows
NEARLY = 1e-4  # conjugate gradients cannot be trusted along a mix of standardised columns that is this small


def dependent(columns: np.ndarray, resolution: Any) -> np.ndarray:
    """Which of the standardised ``columns`` (n, q) take part in a linear dependence, to within their rounding."""
    if columns.shape[1] < 2:
        return np.zeros(columns.shape[1], bool)
    if (extra := columns.shape[1] - max(2 * len(columns), MOST_COMPARED)) > 0:  # the first have dependence enough
        return np.pad(dependent(columns[:, :-extra], resolution[:-extra]), (0, extra))
    _, singular, directions = np.linalg.svd(np.linalg.qr(columns, mode="r"))
    singular = np.pad(singular, (0, len(directions) - len(singular)))
    null = directions[singular < 200 * np.abs(directions) @ resolution]
    return np.linalg.norm(null, axis=0) > np.sqrt(resolution.max())


def nearly_dependent(columns: SparseColumns, weights: Any) -> tuple[Any, bool]:
    """Which sparse ``columns`` (q, n) are `NEARLY` dependent, and whether they are exactly so.

    Ridge recovers random coefficients from their own fitted values, except along such mixes.
    """
    if len(columns) < 2:
        return np.zeros(len(columns), bool), False
    matrix, shift, roots = columns.by_column.in_scipy(columns.shape), np.asarray(columns.shift), np.sqrt(weights)
    design = LinearOperator(
        columns.shape[::-1],
        matvec=lambda coef: roots * (coef @ matrix - coef @ shift),
        rmatvec=lambda values: matrix @ (roots * values) - shift * (roots @ values),
    )
    lost = np.random.default_rng(0).normal(size=len(columns))
    for _ in range(3):
        lost -= lsqr(design, design @ lost, damp=NEARLY, atol=1e-14, btol=1e-14, iter_lim=2000)[0]
    return np.abs(lost) > 1e-6, bool(np.linalg.norm(design @ lost) < 1e-10 * np.linalg.norm(lost))
