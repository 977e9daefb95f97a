"""What the solvers are given: standardised rows, and the fits to make on them."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxshrink.arrays import local, namespace, stacked
from jaxshrink.solvers.losses import Moments, Rows
from jaxshrink.solvers.penalty import Penalty


class Lane(NamedTuple):
    """One weighting of the rows: all of them, or a fold's training set."""

    data: Any  # weights (n,) that sum to 1; a solver may put the rows' `Moments` in their place
    penalty: Penalty
    start: Array  # (R, m) or (1, K, m)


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
        """Every lane's moments, from one pass over the rows."""
        rows, columns = self.rows, local(self.rows.columns)
        if not self.folds:
            return stacked([rows.moments()])

        def own(fold: slice) -> Moments:
            return rows._replace(columns=columns[:, fold], y=rows.y[:, fold], weights=rows.weights[fold]).moments()

        shares = _complements(*(rows.weights[fold].sum() for fold in self.folds))
        sums = jax.tree.map(_complements, *map(own, self.folds))
        return jax.tree.map(lambda field: field / shares.reshape(-1, *[1] * (field.ndim - 1)), sums)


def _complements(*own: Any) -> Any:
    """Given the folds' ``own`` sums, the sum over all rows and then over each training set."""
    total = sum(own)
    return namespace(own).stack([total, *(total - part for part in own)])
