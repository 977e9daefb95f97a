"""What the solvers are given: standardised rows, and the fits to make on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxshrink.arrays import fetched, local, namespace, stacked
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.designs import class_gram
from jaxshrink.solvers.losses import Moments, Rows
from jaxshrink.solvers.penalty import Penalty


class Lane(NamedTuple):
    """One weighting of the rows: all of them, or a fold's training set."""

    data: Any  # weights (n,) that sum to 1; a solver may put the rows' `Moments` in their place
    penalty: Penalty
    start: Any  # (R, m) or (1, K, m)


class Task(NamedTuple):
    """Fits of R responses in F lanes. The first lane is all the rows, and each other one leaves out a fold."""

    rows: Rows  # y is (R, n)
    lanes: Lane  # with a leading axis F
    resolution: Array  # (m,), the rounding error in each standardised column
    folds: tuple[slice, ...] = ()  # each fold's rows are together

    def starting_at(self, theta: Array) -> "Task":
        """Every lane starts as near to ``theta`` (R, ...) as its limits allow."""
        limits = (
            limit.reshape(len(limit), *[1] * (theta.ndim - 1), -1)
            for limit in (self.lanes.penalty.lower, self.lanes.penalty.upper)
        )
        return self._replace(lanes=self.lanes._replace(start=namespace(theta).clip(theta, *limits)))

    def moments(self) -> Moments:
        """Every lane's moments."""
        return self._by_lane(lambda rows, _: rows.moments())

    def hessians(self, curvatures: np.ndarray) -> Any:
        """Every lane's Hessian (F, M, M), given the `Rows.curvatures` of the first."""
        return fetched(self._by_lane(lambda rows, some: class_gram(rows.columns, curvatures[..., some])))

    def _by_lane(self, total: Callable[[Rows, slice], Any]) -> Any:
        """A weighted ``total`` over some rows, for every lane and from one pass: all rows' less each fold's own."""
        rows, columns = self.rows, local(self.rows.columns)
        if not self.folds:
            return stacked([total(rows, slice(None))])

        def own(fold: slice) -> Any:
            return total(rows._replace(columns=columns[:, fold], y=rows.y[:, fold], weights=rows.weights[fold]), fold)

        def training(*own: np.ndarray) -> np.ndarray:
            sums = np.stack([np.zeros_like(own[0]), *own])
            np.subtract(sums.sum(0), sums, out=sums)
            return np.divide(sums.T, shares, out=sums.T).T

        weights = np.array([0, *(rows.weights[fold].sum() for fold in self.folds)], rows.weights.dtype)
        shares = weights.sum() - weights
        return jax.tree.map(training, *fetched(list((on_threads if columns.size > 2**19 else map)(own, self.folds))))
