"""The best columns of each number for least squares, and the choice of that number."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxshrink import printing
from jaxshrink.errors import InputError, NoSolutionError
from jaxshrink.fitting.results import Fit, Path
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import Call
from jaxshrink.objectives import Domain, Gaussian
from jaxshrink.pytrees import PyTree, static
from jaxshrink.selection import exhaustive, greedy
from jaxshrink.selection.common import Report, delivered, forced_columns, listed, posed_visibly
from jaxshrink.selection.leaders import Leaders
from jaxshrink.selection.least_squares import Regression

CRITERIA = "cp", "aic", "bic"


class Subsets(Report, PyTree):
    """A least-squares fit for each size of subset. ``subsets[i]`` is row i as a `Fit`.

    Row k has k columns, unless some are forced in: the rows then start at that number.

    Attributes:
        selected: (L, p), a mask.
        cp: (L,), Mallows' ``rss / sigma**2 - n + 2 * (size + 1)``. NaN if the full model leaves no estimate of sigma.
        aic: (L,), as R's ``AIC`` of ``lm``. NaN for a size that leaves no residual degrees of freedom, as is ``bic``.
        bic: (L,).
        runners_up: The next best subsets, by size and then by RSS, if any were asked for.
    """

    selected: Any
    cp: Any
    aic: Any
    bic: Any
    runners_up: "Subsets | None"
    fits: Path
    method: str = static()

    @property
    def sizes(self) -> Any:
        """(L,), the number of columns, without the intercept."""
        return self.selected.sum(1)

    @property
    def coef(self) -> Any:
        """(L, p), exactly 0 for a column that is left out."""
        return self.fits.coef

    @property
    def intercept(self) -> Any:
        """(L,)."""
        return self.fits.intercept

    @property
    def rss(self) -> Any:
        """(L,), the weighted residual sum of squares."""
        return self.fits.deviance

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all p columns."""
        return self.fits.names

    @property
    def members(self) -> list[tuple[str, ...]]:
        """The names of the columns in each subset."""
        return [tuple(self.names[j] for j in np.flatnonzero(row)) for row in np.asarray(self.selected)]

    def best(self, criterion: str = "bic") -> Fit:
        """The fit with the least ``"cp"``, ``"aic"`` or ``"bic"``."""
        values = np.asarray(getattr(self, checks.one_of("criterion", criterion, CRITERIA)))
        if np.isnan(values).all():
            raise InputError(
                f"{criterion} needs sigma, which too few rows are left to estimate. Pass sigma= to subsets."
            )
        return self[int(np.nanargmin(values))]

    def predict(self, X: Any, offset: Any = None) -> Any:
        """(L, n), the predictions of every subset."""
        return self.fits.predict(X, offset)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each subset, and the names of its columns as a tuple."""
        return printing.frame(self._scores()).assign(columns=self.members)

    def __len__(self) -> int:
        return len(self.selected)

    def __getitem__(self, row: int) -> Fit:
        return self.fits[row]

    def _scores(self) -> dict[str, Any]:
        return {"size": np.asarray(self.sizes)} | {name: np.asarray(getattr(self, name)) for name in ("rss", *CRITERIA)}

    def _parts(self) -> list[str | printing.Columns]:
        scores, members = self._scores(), self.members
        unknown = [name for name in CRITERIA if np.isnan(scores[name]).all()]
        if not len(self):
            return ["Subsets: none"]
        least = [
            f"{name} at size {scores['size'][np.nanargmin(scores[name])]}" for name in CRITERIA if name not in unknown
        ]
        # Long lists of names hide what matters, which is how each subset differs from the one above.
        changes = [
            listed([f"+{name}" for name in now if name not in was] + [f"-{name}" for name in was if name not in now])
            for was, now in zip([(), *members], members, strict=False)
        ]
        table = {name: values for name, values in scores.items() if name not in unknown} | {"change": changes}
        notes = [f"Least {', '.join(least)}."] * bool(least)
        notes += [f"Too few rows to estimate sigma for {', '.join(unknown)}: pass sigma=."] * bool(unknown)
        return [f"Subsets: {self.method} search of {len(self.names)} columns", table, *notes, *self.fits.schema.notes]


class Plan(NamedTuple):
    """How to search."""

    method: str
    max_size: int
    forced: list[int]
    effort: float

    @classmethod
    def read(cls, call: Call, method: Any, max_size: Any, force: Any, effort: Any) -> "Plan":
        checks.one_of("method", method, ("exhaustive", "forward", "backward"))
        forced, p = forced_columns(force, call.schema), call.schema.n_columns
        max_size = p if max_size is None else min(p, checks.whole("max_size", max_size, 0))
        if max_size < len(forced):
            raise InputError(f"max_size is {max_size}, but counts the {len(forced)} columns in force. Raise it.")
        effort = checks.scalar("effort", effort, float, Domain("positive", lambda x: x > 0))
        return cls(method, max_size, forced, float(effort))

    def search(self, regression: Regression, keep: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Masks (L, p) of the ``keep`` best subsets of each size that has independent columns, and their ranks (L,)."""
        start = regression.residuals().taking_each(self.forced)
        max_size = min(self.max_size, regression.capacity)
        leaders = Leaders(len(regression.columns), max_size, keep, regression.least_rss)
        if self.method == "exhaustive":
            exhaustive.Search(start, leaders, self.effort).run()
        elif self.method == "forward":
            greedy.forward(start, leaders)
        elif (count := len(start.chosen) + len(start.free)) > regression.capacity:
            raise InputError(
                f"method='backward' starts from all {count} columns of X, but the rows can determine only "
                f"{regression.capacity}. Use method='forward'."
            )
        else:
            greedy.backward(start, leaders)
        return leaders.table()


def subsets(
    X: Any,
    y: Any,
    method: str = "exhaustive",
    max_size: int | None = None,
    *,
    force: Any = None,
    runners_up: int = 0,
    sigma: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    effort: float = 1,
) -> Subsets:
    """For each number of columns, those that give the least residual sum of squares.

    No subset holds a redundant column, so the sizes stop at the rank of ``X``. The other arguments are those of `fit`.

    Args:
        method: ``"exhaustive"`` finds the best of all subsets. ``"forward"`` adds the best column at each step, and
            ``"backward"`` starts from all and drops the worst.
        max_size: The most columns, with those in ``force`` and without the intercept.
        force: Columns that every subset holds: names, indices or a mask (p,).
        runners_up: How many more subsets of each size to keep. A greedy search has only those it weighed at that step.
        sigma: The errors' standard deviation, if known. Otherwise ``cp`` estimates it from all columns, and ``aic``
            and ``bic`` from each subset.
        effort: An exhaustive search is refused once it looks set to take minutes. This multiplies the work allowed.

    Example:
        >>> subsets([[0, 1], [1, 0], [2, 1], [3, 1]], [1, 3, 4, 6]).selected[1]
        array([ True, False])
    """
    shared = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed_visibly("subsets", X, y, Gaussian(sigma), **shared) as call:
        plan = Plan.read(call, method, max_size, force, effort)
        return delivered(subsets_call(call, plan, checks.whole("runners_up", runners_up, 0)), call)


def subsets_call(call: Call, plan: Plan, runners_up: int = 0) -> Subsets:
    """`subsets`, for arguments that have been through the door."""
    regression = Regression.of(call.problem)
    if redundant := sorted(set(plan.forced) - set(regression.independent(plan.forced))):
        raise NoSolutionError(
            f"No single estimate exists: force holds {call.schema.describe(redundant)}, which the intercept and the "
            "other forced columns make redundant. Force fewer columns."
        )
    selected, rank = plan.search(regression, 1 + runners_up)
    sigma = call.problem.likelihood.sigma  # type: ignore[attr-defined]
    variance = _full_model_variance(regression, call.problem.intercept) if sigma is None else float(sigma) ** 2

    def scored(selected: np.ndarray) -> Subsets:
        fits, n = Path.of(regression.fit(selected), call), regression.weight
        # Exact fits tie, so that the smallest of them wins and not the luckiest in rounding.
        rss, count = (
            np.maximum(fits.deviance, regression.least_rss * regression.rss_unit),
            fits.df + call.problem.intercept,
        )
        cp = rss / variance - n + 2 * count
        if sigma is None:
            misfit, count = np.where(count < n, n * np.log(2 * np.pi * rss / n) + n, np.nan), count + 1
        else:
            misfit = n * np.log(2 * np.pi * variance) + rss / variance
        return Subsets(selected, cp, misfit + 2 * count, misfit + np.log(n) * count, None, fits, plan.method)

    return replace(scored(selected[rank == 0]), runners_up=scored(selected[rank > 0]) if runners_up else None)


def _full_model_variance(regression: Regression, intercept: bool) -> float:
    start = regression.residuals()
    full = start.taking_each(start.free)
    spare = regression.weight - len(full.chosen) - intercept
    return max(full.rss, regression.least_rss) * regression.rss_unit / spare if spare > 0 else np.nan
