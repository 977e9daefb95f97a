"""The Hessians of many lanes on the same tall rows, for little more than the cost of one.

Lanes fit most rows alike, and small differences average out, so one lane's curvatures serve all. That fails for a row
that has much of some column to itself, as in a rare level or a long tail. There each lane takes its own.
"""

from collections.abc import Iterable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from jaxshrink.arrays import local
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.designs import class_gram, product
from jaxshrink.solvers.task import Task

SWAY = 2e-3  # the share of a column's curvature by which lanes may disagree on one row
MOST_APART = 0.15  # the share of the rows that may be taken lane by lane


def prominence(task: Task) -> Any:
    """Each row's (n,) largest share of a column's sum of squares; or None where no row can be taken apart."""
    columns = local(task.rows.columns)
    if not task.folds or not isinstance(columns, np.ndarray):
        return None
    return np.maximum(columns.max(0), -columns.min(0)) ** 2 * task.rows.weights


def of_lanes(task: Task, thetas: np.ndarray, lead: int, prominent: Any, precision: Any) -> Any:
    """The loss's Hessians (F, M, M) near ``thetas`` (F, [K,] m), with most curvatures from the ``lead`` lane.

    They need only be as good as the dtype ``precision``.
    """
    rows, lanes = task.rows.for_response(task.rows.y[0]), range(len(thetas))
    products = cache(partial(product, thetas, rows.columns))  # only if some row could sway a column

    def curvatures(lane: int) -> np.ndarray:
        return _convex(rows._replace(weights=task.lanes.data[lane]).curvatures_given(products()[lane]))

    shared, apart = _convex(rows.visible_curvatures(thetas[lead])), np.zeros(0, int)
    if prominent is not None:
        sizes = (_sizes(curvatures(lane), task.lanes.data[lane]) for lane in lanes)
        apart = _disputed(prominent, _sizes(shared, rows.weights), sizes, rows.weights)
    shared = np.where(np.bincount(apart, minlength=shared.shape[-1]), 0, shared)
    hessians = task.by_lane(task.by_fold(lambda rows, some: class_gram(rows.columns, shared[..., some], precision)))
    if len(apart):
        columns = local(rows.columns)[:, apart]
        hessians += list(on_threads(lambda lane: class_gram(columns, curvatures(lane)[..., apart]), lanes))
    return hessians


def _convex(curvatures: np.ndarray) -> np.ndarray:
    return np.maximum(curvatures, 0) if curvatures.ndim == 1 else curvatures


def _sizes(curvatures: np.ndarray, weights: Any) -> np.ndarray:
    """Each row's curvature (n,) as one number, without its weight; NaN if it has none."""
    return (curvatures if curvatures.ndim == 1 else np.trace(curvatures)) / weights


def _disputed(prominent: np.ndarray, shared: np.ndarray, owns: Iterable[np.ndarray], weights: Any) -> np.ndarray:
    """The rows where the `_sizes` that are ``shared`` would mislead some lane, the worst first."""
    sway = prominent * np.fmax(1, shared / np.nansum(weights * shared))
    if np.any(sway > SWAY):
        sway *= 1 - reduce(np.fmin, (np.minimum(own / shared, shared / own) for own in owns))
    rows = np.flatnonzero(sway > SWAY)
    return rows[np.argsort(-sway[rows])[: int(MOST_APART * len(sway))]]
