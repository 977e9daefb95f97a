"""Forward selection and backward elimination for least squares. Each offers every subset that it weighs."""

import numpy as np
from scipy.linalg import solve_triangular

from jaxshrink.selection.leaders import TIE, Leaders
from jaxshrink.selection.least_squares import Residuals


def forward(start: Residuals, leaders: Leaders) -> None:
    """Keep adding the column that lowers the RSS most: among ties, the first."""
    current = start
    leaders.enter(current.rss, current.chosen)
    while len(current.free) and len(current.chosen) < leaders.max_size:
        gains, chosen, free = current.gains(), current.chosen, current.free
        current = current.taking(free[np.argmax(gains >= gains.max() * (1 - TIE))])

        def with_one(i: int, chosen: tuple[int, ...] = chosen, free: np.ndarray = free) -> tuple[int, ...]:
            return *chosen, free[i]

        # The RSS after a step is exact, where the RSS before less the gain may cancel.
        leaders.enter(current.rss, current.chosen)
        leaders.offer(current.rss + (gains.max() - gains), len(current.chosen), with_one)


def backward(start: Residuals, leaders: Leaders) -> None:
    """Keep dropping the column that raises the RSS least: among ties, the last. Redundant columns go beforehand.

    Dropping a column is regressing its dual vector, a row of the inverse triangular factor, out of the other duals.
    So this is forward selection on the duals, in which a gain is a cost.
    """
    full = start.taking_each(start.free)
    rss, kept = full.rss, start.among(np.isin(start.free, full.chosen))
    basis, triangle = np.linalg.qr(kept.columns.T)
    rows = solve_triangular(triangle, np.eye(len(triangle)))
    duals = Residuals((), kept.free, rows, np.zeros(len(rows)), kept.target @ basis)
    leaders.enter(rss, full.chosen)
    while len(duals.free):
        costs, size = duals.gains(), len(start.chosen) + len(duals.free) - 1
        weakest = np.flatnonzero(costs <= costs.min() * (1 + TIE))[-1]

        def without(i: int, free: np.ndarray = duals.free) -> tuple[int, ...]:
            return *start.chosen, *np.delete(free, i)

        leaders.enter(rss + costs[weakest], without(weakest))
        leaders.offer(rss + costs, size, without)
        rss, duals = rss + costs[weakest], duals.taking(duals.free[weakest])
