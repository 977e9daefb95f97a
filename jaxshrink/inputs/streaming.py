"""Least squares on rows that do not fit in memory: one pass turns them into a few rows that have the same fits."""

from dataclasses import replace

import numpy as np
from scipy.linalg import helmert
from scipy.linalg.lapack import dtpqrt

from jaxshrink import progress
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import Call
from jaxshrink.inputs.storage import BLOCK


def condensed(call: Call, folds: np.ndarray | None = None, allowed: bool = True) -> tuple[Call, np.ndarray]:
    """The call with a memory-mapped ``X`` read and checked, and the ``folds`` (n,) of the rows that it then has.

    A least-squares loss depends on a fold's rows only through their weight, mean and scatter. Where that is all that is
    needed, as ``allowed`` says, the fold is replaced by the fewest rows that have the same three.
    """
    problem, (n, p) = call.problem, call.problem.X.shape
    folds = np.broadcast_to(0, n) if folds is None else folds
    if not isinstance(problem.X, np.memmap):
        return call, folds
    count, size = folds.max() + 1, 1 + p + problem.n_responses
    if not (allowed and problem.likelihood.least_squares and n > 2 * count * size):
        return replace(call, problem=replace(problem, X=_block(call, slice(0, n)))), folds

    summaries, step = [_Summary(size) for _ in range(count)], max(BLOCK // size, count * size // 2)
    for start in progress.shown(range(0, n, step), "blocks"):
        rows = slice(start, min(start + step, n))
        table = np.column_stack([_block(call, rows), (problem.y[rows].T - problem.offset[rows].T).T])
        for fold, summary in enumerate(summaries):
            if np.any(own := (folds[rows] == fold) & (problem.weights[rows] > 0)):
                summary.add(table[own], problem.weights[rows][own])

    table, weights = (np.concatenate(field) for field in zip(*(own.rows() for own in summaries), strict=True))
    y = table[:, p:].reshape(-1, *problem.y.shape[1:])
    problem = replace(problem, X=table[:, :p], y=y, weights=weights, offset=np.zeros_like(weights))
    return replace(call, problem=problem), np.repeat(np.arange(count), size)


def _block(call: Call, rows: slice) -> np.ndarray:
    block = checks.numbers("X", call.problem.X[rows], np.float64)
    return checks.require("X", block, rows=range(rows.start, rows.stop))


class _Summary:
    """The triangle of a QR decomposition of the weighted rows ``[1, x, y]`` so far, which keeps all their digits."""

    def __init__(self, size: int) -> None:
        self.triangle, self.origin = np.zeros((size, size), order="F"), np.zeros(size - 1)

    def add(self, table: np.ndarray, weights: np.ndarray) -> None:
        if not self.triangle[0, 0]:  # measured from one of its own values, a constant column stays exactly constant
            self.origin = table[weights.argmax()].copy()
        rooted = np.column_stack([np.ones(len(table)), table - self.origin]) * np.sqrt(weights)[:, None]
        self.triangle = dtpqrt(0, min(32, len(self.triangle)), self.triangle, rooted, overwrite_a=True)[0]

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows (size, size - 1) with equal weights (size,) that have this triangle."""
        size, root = len(self.triangle), self.triangle[0, 0]
        contrasts = np.sqrt(size) * helmert(size, full=True).T
        return self.origin + contrasts @ self.triangle[:, 1:] / root, np.full(size, root**2 / size)
