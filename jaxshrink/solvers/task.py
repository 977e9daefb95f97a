"""What the solvers are given: standardised rows, and the fits to make on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxshrink.arrays import fetched, local, namespace, stacked
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.losses import Moments, Rows
from jaxshrink.solvers.penalty import Penalty

ROUNDING = 1e-11  # the share of a squared error that may be lost by working from moments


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

    def by_fold(self, total: Callable[[Rows, slice], Any]) -> list[Any]:
        """A weighted ``total`` over each fold's own rows, or over all rows if there are no folds."""
        rows, columns = self.rows, local(self.rows.columns)
        if not self.folds:
            return [total(rows, slice(None))]

        def own(fold: slice) -> Any:
            return total(rows._replace(columns=columns[:, fold], y=rows.y[:, fold], weights=rows.weights[fold]), fold)

        return fetched(list(on_threads(own, self.folds, columns.size > 2**19)))

    def by_lane(self, totals: list[Any]) -> Any:
        """Every lane's mean, from the ``totals`` `by_fold`: all rows' less its fold's own."""
        if not self.folds:
            return stacked(totals)

        def training(*own: np.ndarray) -> np.ndarray:
            sums = np.stack([np.zeros_like(own[0]), *own])
            np.subtract(sums.sum(0), sums, out=sums)
            return np.divide(sums.T, self.shares, out=sums.T).T

        return jax.tree.map(training, *totals)

    @property
    def shares(self) -> np.ndarray:
        """Each lane's share (F,) of the rows' weight."""
        weights = np.array([0, *(self.rows.weights[fold].sum() for fold in self.folds)], self.rows.weights.dtype)
        return weights.sum() - weights if self.folds else 1 - weights

    def squared_errors(self, moments: list[Moments], thetas: np.ndarray) -> np.ndarray | None:
        """The mean squared errors (F, R, L) of ``thetas`` (F, R, L, m): on all rows, and then on each lane's fold.

        ``moments`` are those rows'. The result is None where the rows would give it sooner, or with more digits.
        """
        y, weights = self.rows.y, self.rows.weights
        if 2 * len(weights) < len(thetas) * thetas.shape[-1]:
            return None

        def of_lane(own: tuple[slice, Moments, np.ndarray]) -> np.ndarray:
            some, (gram, linear, _), theta = own
            squares = (y[:, some] ** 2 @ weights[some])[:, None]
            error = squares + np.vecdot(theta, theta @ gram - 2 * linear[:, None])
            rounding = np.finfo(error.dtype).eps * (squares + (abs(theta) @ np.sqrt(gram.diagonal())) ** 2)
            return np.where(rounding < ROUNDING * error, error, np.nan) / weights[some].sum()

        lanes = list(zip((slice(None), *self.folds), fetched(moments), thetas, strict=True))
        errors = np.stack(list(on_threads(of_lane, lanes, thetas.size > 2**18)))
        return None if np.isnan(errors).any() else errors
