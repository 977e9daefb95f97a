"""The exact, piecewise-linear paths of the lasso and of least angle regression.

While the active columns A and their signs s stay the same, each has correlation ``lam * s`` with the residuals, so

    theta = inv(A'A) A'y - lam * inv(A'A) s

and every other column's correlation is linear in lam too. The next knot is the largest lam at which one of those
correlations reaches lam, or, for the lasso, at which an active coefficient reaches 0.
"""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr_delete, qr_insert, solve_triangular

from jaxshrink import printing
from jaxshrink.errors import ConvergenceError
from jaxshrink.fitting.results import Fit, Path
from jaxshrink.fitting.verbs import GAUSSIAN
from jaxshrink.inputs import checks
from jaxshrink.objectives import NON_NEGATIVE, LaplacePrior
from jaxshrink.pytrees import static
from jaxshrink.selection.common import Report, delivered, listed, posed_visibly
from jaxshrink.selection.least_squares import EPS, MARGIN, Regression

TIE = 1e-11  # knots this close are one knot
MOST_EVENTS = 100  # for each column that can be active at once; a path seldom has more than 3


class LarsPath(Report, Path):
    """A `Path` at its knots. Between two knots the coefficients are linear in lam.

    Attributes:
        active: (L, p), the columns that move between each knot and the next.
        method: ``"lasso"`` or ``"lar"``.
    """

    active: Any
    method: str = static()

    @property
    def order(self) -> np.ndarray:
        """The indices of the columns that ever enter, in the order in which they first do."""
        active = np.asarray(self.active)
        return np.argsort(np.where(active.any(0), active.argmax(0), len(active)), kind="stable")[: active.any(0).sum()]

    @property
    def steps(self) -> list[tuple[str, ...]]:
        """What happens at each knot: ``"+name"`` for a column that enters and ``"-name"`` for one that leaves."""
        changes = np.diff(np.asarray(self.active, int), axis=0, prepend=0)
        return [tuple("-+"[int(row[j] > 0)] + self.names[j] for j in np.flatnonzero(row)) for row in changes]

    def at(self, lam: float) -> Fit:
        """The exact fit at any ``lam``, from the knots on either side."""
        lams = np.asarray(self.lams)
        lam = checks.scalar("lam", lam, lams.dtype, NON_NEGATIVE)[()]
        below = int(np.argmax(lams <= lam))
        low = self[below]
        if below == 0 or lams[below] == lam:
            return replace(low, lam=lam + 0 * low.lam)
        high = self[below - 1]
        share = (lam - low.lam) / (high.lam - low.lam)
        share_of_square = share * (lam + low.lam) / (high.lam + low.lam)  # the RSS is linear in lam**2
        return replace(
            low,
            lam=lam + 0 * low.lam,
            coef=low.coef + share * (high.coef - low.coef),
            intercept=low.intercept + share * (high.intercept - low.intercept),
            deviance=low.deviance + share_of_square * (high.deviance - low.deviance),
            df=self.active[below - 1].sum().astype(lams.dtype),
            kkt=max(low.kkt, high.kkt),
        )

    def _parts(self) -> list[str | printing.Columns]:
        numbers = {"lam": self.lams, "s": self.fraction, "df": self.df, "rss": self.deviance}
        table = {"knot": range(len(self))} | {name: np.asarray(values) for name, values in numbers.items()}
        heading = f"LarsPath: {'lasso' if self.method == 'lasso' else 'least angle regression'}, {len(self)} knots"
        return [heading, table | {"then": [listed(step) if step else "" for step in self.steps]}, *self.schema.notes]


def lars(
    X: Any,
    y: Any,
    method: str = "lasso",
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
) -> LarsPath:
    """The whole least-squares path on standardised columns, as its knots from the empty model down to ``lam=0``.

    The knots are values of ``lam`` for ``LaplacePrior()``. Tied columns enter at one knot, and a column never enters
    while the active ones make it redundant. The other arguments are those of `fit`.

    Args:
        method: ``"lasso"``, or ``"lar"``, in which a coefficient that reaches 0 passes through it and stays active.

    Example:
        >>> lars([[0], [1], [2], [3]], [1, 3, 2, 6]).lams.round(3)
        array([6.261, 0.   ])
    """
    checks.one_of("method", method, ("lasso", "lar"))
    shared = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed_visibly("lars", X, y, GAUSSIAN, LaplacePrior(), **shared) as call:
        regression = Regression.of(call.problem)
        lams, theta = map(np.array, zip(*_knots(regression, method == "lasso"), strict=True))
        correlations = regression.correlations(theta)
        signs = np.sign(theta if method == "lasso" else correlations)
        excess = np.maximum(abs(correlations) - lams[:, None], 0)
        breaches = np.where(theta != 0, correlations - lams[:, None] * signs, excess)
        path = Path.of(regression.estimates(theta, lams, breaches), call)
        own = {field.name: getattr(path, field.name) for field in fields(path)}
        active = (theta != 0) | (np.vstack([theta[1:], theta[-1:]]) != 0)
        return delivered(LarsPath(**own, active=active, method=method), call)


class Knot(NamedTuple):
    lam: float
    theta: np.ndarray  # (p,)


class Segment(NamedTuple):
    """A straight piece of the path: ``theta = end - lam * slope``, with correlations ``leftover + lam * drift``."""

    end: np.ndarray  # (p,), as are the rest
    slope: np.ndarray
    leftover: np.ndarray
    drift: np.ndarray


class ActiveSet:
    """The active columns, with a QR factorisation that follows them in and out."""

    def __init__(self, regression: Regression) -> None:
        p, m = regression.columns.shape
        self.regression, self.signs = regression, np.zeros(p)
        self.members: list[int] = []
        self.basis, self.triangle = np.eye(m), np.zeros((m, 0))

    def segment(self) -> Segment:
        columns, k = self.regression.columns, len(self.members)
        rotated, upper = self.regression.target @ self.basis, self.triangle[:k]
        bisector = solve_triangular(upper, self.signs[self.members], trans="T")
        end, slope = np.zeros((2, len(columns)))
        end[self.members], slope[self.members] = solve_triangular(upper, np.column_stack([rotated[:k], bisector])).T
        return Segment(
            end, slope, columns @ (self.basis[:, k:] @ rotated[k:]), columns @ (self.basis[:, :k] @ bisector)
        )

    def spans(self, column: int) -> bool:
        """Whether ``column`` is a mix of the active ones, to within their rounding."""
        rotated, noise, k = self.regression.columns[column] @ self.basis, self.regression.noise, len(self.members)
        mix = solve_triangular(self.triangle[:k], rotated[:k])
        return np.linalg.norm(rotated[k:]) <= np.max(abs(mix) * noise[self.members], initial=noise[column])

    def add(self, column: int, sign: float) -> None:
        values, k = self.regression.columns[column], len(self.members)
        self.basis, self.triangle = qr_insert(self.basis, self.triangle, values, k, "col")
        self.members.append(column)
        self.signs[column] = sign

    def remove(self, column: int) -> None:
        self.basis, self.triangle = qr_delete(self.basis, self.triangle, self.members.index(column), which="col")
        self.members.remove(column)
        self.signs[column] = 0


def _knots(regression: Regression, lasso: bool) -> list[Knot]:
    """Follow the path down from the empty model, one column's entry or exit at a time."""
    active, lam, knots = ActiveSet(regression), 2.0, list[Knot]()  # no correlation exceeds 1
    for _ in range(MOST_EVENTS * (1 + min(regression.columns.shape))):
        segment = active.segment()
        column, event = _next_event(active, segment, lam, lasso)
        if column is None:
            return [*knots, Knot(0.0, _cleaned(segment.end))]
        is_new = event < lam * (1 - TIE) - MARGIN * EPS
        if active.signs[column]:
            active.remove(column)
            # The knot is solved without the column, which may nearly repeat another. Then it hands over its
            # coefficient in next to no change of lam, and that still takes a knot.
            segment, last = active.segment(), abs(knots[-1].theta)
            is_new |= last[column] > np.sqrt(EPS) * last.max()
            if not is_new:
                knots[-1].theta[column] = 0
        else:
            active.add(column, np.sign(segment.leftover[column]))
        if is_new:
            lam = min(event, lam)
            knots.append(Knot(lam, _cleaned(segment.end - lam * segment.slope)))
    raise ConvergenceError(f"The path has too many knots to follow, {len(knots)} so far. Use js.path, on a grid.")


def _next_event(active: ActiveSet, segment: Segment, lam: float, lasso: bool) -> tuple[int | None, float]:
    """The column that next enters or leaves as the path goes down from ``lam``, if any does, and the lam there."""
    end, slope, leftover, drift = segment
    events = np.zeros(len(end))
    # Only a column that is correlated with the residuals at the segment's end can overtake lam before then.
    has_room = len(active.members) < active.regression.capacity
    entering = (active.signs == 0) & (abs(leftover) > 8 * EPS * (1 + abs(end).sum())) & has_room
    events[entering] = (abs(leftover) / np.maximum(1 - np.sign(leftover) * drift, abs(leftover) / lam))[entering]
    leaving = (active.signs * _cleaned(end) < 0) & lasso
    events[leaving] = (abs(end) / np.maximum(-active.signs * slope, abs(end) / lam))[leaving]
    while events.max(initial=0) > MARGIN * EPS:
        # Always taking the first of tied columns is Murty's rule, under which steps of length 0 cannot cycle.
        column = int(np.argmax(events >= events.max() * (1 - TIE) - MARGIN * EPS))
        if leaving[column] or not active.spans(column):
            return column, events.max()
        events[column] = 0
    return None, 0.0


def _cleaned(theta: np.ndarray) -> np.ndarray:
    """``theta`` with exact zeros in place of rounding error."""
    return np.where(abs(theta) > MARGIN * EPS * abs(theta).max(initial=0), theta, 0)
