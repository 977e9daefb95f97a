"""Least squares on any of the columns, from one reading of the rows.

A search takes steps that depend on the data's values, so it runs in NumPy and float64, and cannot be traced.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxshrink.errors import ConvergenceError
from jaxshrink.fitting.columns import location_and_spread
from jaxshrink.fitting.engine import Estimates
from jaxshrink.inputs.problem import Problem

EPS = np.finfo(float).eps
MARGIN = 100  # what is within this many rounding errors of 0 is taken to be 0
TOL = 1e-6  # the most that kkt may be


class Residuals(NamedTuple):
    """The response and the columns that could still be added, with the ``chosen`` columns regressed out of them."""

    chosen: tuple[int, ...]
    free: np.ndarray  # (q,), places in X
    columns: np.ndarray  # (q, m)
    noise: np.ndarray  # (q,), the length below which a column is redundant
    target: np.ndarray  # (m,)

    @property
    def rss(self) -> float:
        return self.target @ self.target

    @property
    def lengths(self) -> np.ndarray:
        return np.sqrt(np.einsum("qm,qm->q", self.columns, self.columns))

    def gains(self) -> np.ndarray:
        """How much each free column (q,) would lower the RSS."""
        return (self.columns @ self.target / self.lengths) ** 2

    def among(self, kept: np.ndarray) -> "Residuals":
        """With only those free columns that the mask ``kept`` (q,) marks."""
        return self._replace(free=self.free[kept], columns=self.columns[kept], noise=self.noise[kept])

    def taking(self, column: int) -> "Residuals":
        """With one more column chosen, by a step of Gram-Schmidt. Those that it makes redundant are no longer free."""
        place = np.argmax(self.free == column)
        pivot = self.columns[place]
        dual = pivot / (pivot @ pivot)
        slopes = self.columns @ dual
        columns, noise = self.columns - np.outer(slopes, pivot), np.maximum(self.noise, abs(slopes) * self.noise[place])
        after = Residuals((*self.chosen, column), self.free, columns, noise, self.target - self.target @ dual * pivot)
        return after.among((after.lengths > noise) & (self.free != column))

    def taking_each(self, columns: Iterable[int]) -> "Residuals":
        """With each of ``columns`` chosen in turn, unless it is redundant by then."""
        residuals = self
        for column in columns:
            residuals = residuals.taking(int(column)) if column in residuals.free else residuals
        return residuals


class Regression(NamedTuple):
    """A least-squares problem rotated into at most p + 1 rows, in which the response and each column have length 1.

    A rotation keeps every residual sum of squares, and unlike a Gram matrix does not square the condition number.
    """

    columns: np.ndarray  # (p, m), with 0 for a constant column
    target: np.ndarray  # (m,)
    centre: np.ndarray  # (p + 1,), of each column and lastly of the response, as are the next two
    unit: np.ndarray
    noise: np.ndarray  # the length that rounding alone could account for
    weight: float  # of all rows
    capacity: int  # the most columns that the rows can determine

    @classmethod
    def of(cls, problem: Problem) -> "Regression":
        """For a problem with one response. Under any likelihood, the result tells which columns are redundant."""
        weights = np.asarray(problem.weights, float)
        present = weights > 0
        y = np.asarray(problem.y, float) - (problem.offset if problem.likelihood.least_squares else 0)
        table, shares = np.column_stack([np.asarray(problem.X, float), y])[present], weights[present] / weights.sum()
        centre, (unit, constant) = location_and_spread(table, shares, problem.intercept)
        table = np.where(constant, 0, (table - centre) / unit) * np.sqrt(shares)[:, None]
        rotated = np.ascontiguousarray(np.linalg.qr(table, mode="r").T)
        noise = MARGIN * (8 * EPS + np.finfo(problem.X.dtype).eps * (1 + ~constant * abs(centre) / unit))
        return cls(rotated[:-1], rotated[-1], centre, unit, noise, weights.sum(), len(table) - problem.intercept)

    @property
    def rss_unit(self) -> float:
        """The user's RSS for an RSS of 1 here."""
        return self.weight * self.unit[-1] ** 2

    @property
    def least_rss(self) -> float:
        """The RSS below which a fit is exact, so that only rounding tells it from another."""
        return min(self.noise[-1] ** 2, 1e-12)

    def residuals(self) -> Residuals:
        """Before any column is chosen."""
        everything = Residuals((), np.arange(len(self.columns)), self.columns, self.noise[:-1], self.target)
        return everything.among(everything.lengths > 0)

    def independent(self, columns: Sequence[int]) -> tuple[int, ...]:
        """Those of ``columns`` that add something to the ones before them."""
        start = self.residuals()
        return start.among(np.isin(start.free, columns)).taking_each(columns).chosen[: self.capacity]

    def solve(self, selected: np.ndarray) -> np.ndarray:
        """Standardised coefficients (L, p) for the subsets ``selected`` (L, p), each of independent columns."""
        # With the most used columns first, nested subsets are leading blocks of one triangle.
        order = np.argsort(-selected.sum(0), kind="stable")[: selected.any(0).sum()]
        shared = np.linalg.qr(np.vstack([self.columns[order], self.target]).T, mode="r")
        theta = np.zeros(selected.shape)
        for row, kept in zip(theta, selected[:, order], strict=True):
            k = kept.sum()
            triangle = shared if kept[:k].all() else np.linalg.qr(shared[:, np.append(kept, True)], mode="r")
            row[order[kept]] = solve_triangular(triangle[:k, :k], triangle[:k, -1], check_finite=False)
        return theta

    def estimates(self, theta: np.ndarray, lams: np.ndarray, breaches: np.ndarray) -> Estimates:
        """The fits ``theta`` (L, p) at ``lams`` (L,) in the user's units, once they are certified.

        ``breaches`` (L, p) are the violations of their optimality conditions.
        """
        rss = np.sum((self.target - theta @ self.columns) ** 2, axis=1)
        rounding = MARGIN * EPS * (1 + abs(theta).sum(1)) + self.noise[:-1].max(initial=0) * np.sqrt(rss)
        kkt = abs(breaches).max(1, initial=0) / np.maximum(np.where(lams > 0, lams, np.sqrt(rss)), rounding / TOL)
        if not np.all(kkt <= TOL):
            raise ConvergenceError(f"Rounding left kkt={kkt.max():.1e}. Drop columns that nearly repeat others.")
        coef = theta * self.unit[-1] / self.unit[:-1]
        intercept, status = self.centre[-1] - coef @ self.centre[:-1], np.zeros(len(theta), np.int32)
        fields = coef, intercept, status, kkt, rss * self.rss_unit, np.sum(theta != 0, axis=1, dtype=float)
        return Estimates(lams * self.weight * self.unit[-1], self.unit[:-1], *(field[None] for field in fields))

    def correlations(self, theta: np.ndarray) -> np.ndarray:
        """Each column's inner product (L, p) with the residuals of the fits ``theta`` (L, p)."""
        return (self.target - theta @ self.columns) @ self.columns.T

    def fit(self, selected: np.ndarray) -> Estimates:
        """The least-squares fits on the subsets ``selected`` (L, p)."""
        theta = self.solve(selected)
        estimates = self.estimates(theta, np.zeros(len(theta)), self.correlations(theta) * selected)
        return estimates._replace(df=selected.sum(1, dtype=float)[None])
