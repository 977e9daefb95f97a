"""Tests of nested models, and the intervals that invert them."""

from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, fdtrc

from jaxshrink.arrays import is_traced, namespace
from jaxshrink.errors import ConvergenceError, InputError, Status
from jaxshrink.fitting.display import is_plain
from jaxshrink.fitting.verbs import fit
from jaxshrink.inference.covariance import with_ones
from jaxshrink.inference.reports import Tests
from jaxshrink.inputs import checks
from jaxshrink.inputs.problem import Problem

if TYPE_CHECKING:
    from jaxshrink.inference.results import Inference

MOST_DOUBLINGS = 20  # of a Wald interval, after which a profile that has not risen enough is taken to be unbounded


def require_values(inference: "Inference", what: str) -> None:
    """Raise unless ``inference`` is one fit that succeeded, and can be seen."""
    if not is_plain(inference.params, 1):
        raise InputError(f"{what} needs the values of one fit. Call it outside jit, vmap and grad, on a single result.")
    if inference.status != Status.OK:
        name = Status(int(inference.status)).name
        raise InputError(f"{what} needs a fit, but this one ended as {name}. Repeat it outside jit to see the cause.")


def _require_likelihood_ratios(inference: "Inference", what: str) -> None:
    require_values(inference, what)
    if inference.fit.prior is not None and inference.fit.lam > 0:
        raise InputError(
            f"{what} needs maximum likelihood, as deviances of shrunken fits have no chi-squared reference. Drop the "
            "prior, or use confint() and test() with method='wald'."
        )
    if inference.weight_kind == "sampling":
        raise InputError(f"{what} needs a likelihood, which sampling weights do not give. Use test(method='wald').")


def _in_float64(values: Any) -> Any:
    """Visible arrays as NumPy, so that a refit is exact, and raises if it fails."""

    def convert(leaf: Any) -> Any:
        return np.asarray(leaf, float) if np.asarray(leaf).dtype.kind == "f" else np.asarray(leaf)

    return jax.tree.map(convert, values)


def _deviance(problem: Problem, columns: Sequence[int], intercept: bool, shift: Any, max_iter: Any) -> Any:
    """The deviance on some ``columns`` with no prior, and with ``shift`` (n,) added to the offset."""
    X = problem.X[:, np.array(columns)] if len(columns) else namespace(problem).zeros_like(problem.weights)
    keywords = {"weights": problem.weights, "offset": problem.offset + shift, "intercept": intercept}
    max_iter = max_iter if is_traced(max_iter) else int(max_iter)
    return fit(X, problem.y, problem.likelihood, **keywords, max_iter=max_iter).deviance


def deviance_with(inference: "Inference", columns: Sequence[int], intercept: bool) -> Any:
    """The deviance of the model on only these ``columns``, with no prior."""
    if inference.params.ndim > 1:
        raise InputError("A refit needs one model, but this is a batch. Read it inside the function given to vmap.")
    return _deviance(inference.internals.problem, columns, intercept, 0, inference.internals.max_iter)


class _Constraints:
    """Chi-squared statistics for holding some of a model's parameters at given values."""

    def __init__(self, inference: "Inference") -> None:
        self.internals, self.params = _in_float64((inference.internals, inference.params))
        self.classes = max(inference.fit.likelihood.eta_shape, default=1)
        self.m = len(self.internals.coordinates.basis)
        self.loadings = self.internals.coordinates.loadings(self.classes)
        # A quadratic log-likelihood is its own Wald approximation, so nothing needs refitting.
        self.is_quadratic = inference.fit.likelihood.least_squares and not inference.cov_kind.startswith("hc")
        self.deviance: float | None = float(inference.deviance) if inference.params.dtype == float else None

    def of_columns(self, columns: Sequence[int]) -> np.ndarray:
        """The indices of the parameters of these columns of X, in every class."""
        first = self.m - len(self.internals.coordinates.centre)
        return np.flatnonzero(np.isin(np.arange(len(self.params)) % self.m - first, columns))

    def wald(self, held: np.ndarray, values: Any) -> float:
        """``d' inv(cov) d`` for the distances d to ``values``, without forming an ill-conditioned ``cov``."""
        U, R = np.linalg.qr(self.loadings[held].T)
        distances, cov = np.linalg.solve(R.T, self.params[held] - values), U.T @ self.internals.inner @ U
        if not cov.any():  # a perfect fit
            return np.inf if distances.any() else np.nan
        if np.linalg.matrix_rank(cov, rtol=1e-13, hermitian=True) < len(held):
            raise InputError("The covariance of these parameters is singular. Test fewer, or use cov='fisher'.")
        return float(distances @ np.linalg.solve(cov, distances))

    def likelihood_ratio(self, held: np.ndarray, values: Any) -> float:
        """The rise in the scaled deviance when the other parameters are fitted again."""
        if self.is_quadratic:
            return self.wald(held, values)
        if self.classes > 1 and (np.any(values) or len(held) < (self.classes - 1) * len(set(held % self.m))):
            raise InputError("With several classes, a refit can only hold whole terms at 0. Use method='wald'.")
        if self.deviance is None:
            self.deviance = self._refit(held[:0], 0)
        with np.errstate(all="ignore"):
            rise = (self._refit(held, values) - self.deviance) / self.internals.scale
        if rise < -1e-3:
            raise ConvergenceError("A constrained refit beat the estimate, so that is only a local maximum. Try init=.")
        return max(float(rise), 0.0)

    def _refit(self, held: np.ndarray, values: Any) -> float:
        problem = self.internals.problem
        free = ~np.isin(np.arange(self.m), held % self.m)
        shift = with_ones(problem.X, self.m)[:, held] @ (values + np.zeros(len(held))) if np.any(values) else 0
        columns = np.flatnonzero(free[int(problem.intercept) :]).tolist()
        return _deviance(problem, columns, problem.intercept and bool(free[0]), shift, self.internals.max_iter)


def _tests(inference: "Inference", method: str, names: Any, chi_squared: Any, df: Any, signs: Any) -> Tests:
    """Chi-squared statistics as they stand, or as F where the dispersion was estimated."""
    chi_squared, df = np.asarray(chi_squared, float)[()], np.asarray(df, int)[()]
    signed_root = np.where(df == 1, signs * np.sqrt(chi_squared), np.nan)[()]
    if inference.df_t is None:
        return Tests(chi_squared, df, chdtrc(df, chi_squared), signed_root, None, tuple(names), method)
    df_residual, F = np.float64(inference.df_t), chi_squared / df
    return Tests(F, df, fdtrc(df, df_residual, F), signed_root, df_residual, tuple(names), method)


def drop1(inference: "Inference") -> Tests:
    _require_likelihood_ratios(inference, "drop1")
    constraints, terms = _Constraints(inference), inference.fit.schema.terms
    terms = tuple(term for term in terms if not any(term.variables < other.variables for other in terms))
    held = [constraints.of_columns(term.columns) for term in terms]
    statistics = [constraints.likelihood_ratio(each, 0) for each in held]
    signs = np.sign([constraints.params[each[0]] for each in held])
    return _tests(inference, "lr", [term.name for term in terms], statistics, list(map(len, held)), signs)


def test(inference: "Inference", names: Any, value: Any, method: str) -> Tests:
    (require_values if method == "wald" else _require_likelihood_ratios)(inference, f"test(method={method!r})")
    constraints, known = _Constraints(inference), inference.names
    terms = {term.name: term.columns for term in inference.fit.schema.terms}

    def indices(name: Any) -> list[int]:
        if isinstance(name, Integral) and not isinstance(name, bool) and -len(known) <= int(name) < len(known):
            return [int(name) % len(known)]
        if name in known:
            return [known.index(name)]
        if isinstance(name, str) and name in terms:
            return constraints.of_columns(terms[name]).tolist()
        raise InputError(f"names holds {name!r}, which is no term, nor one of {', '.join(map(repr, known[:20]))}.")

    held = np.array([index for name in (names if np.ndim(names) else [names]) for index in indices(name)], int)
    if not 0 < len(set(held)) == len(held):
        raise InputError("names must list at least one parameter, and none twice.")
    values = np.asarray(checks.one_or_each("value", checks.numbers("value", value, float), len(held), "parameter"))
    values = checks.require("value", values) + np.zeros(len(held))
    statistic = (constraints.wald if method == "wald" else constraints.likelihood_ratio)(held, values)
    label = ", ".join(f"{known[index]} = {each:g}" for index, each in zip(held, values, strict=True))
    return _tests(inference, method, [label], statistic, len(held), np.sign(constraints.params[held] - values)[0])


def profile_intervals(inference: "Inference", critical: Any) -> np.ndarray:
    """The values (k, 2) at which the root of each parameter's likelihood-ratio statistic reaches ``critical``."""
    _require_likelihood_ratios(inference, "confint(method='profile')")
    constraints, critical = _Constraints(inference), float(critical)

    def end(index: int, wald_reach: float) -> float:
        @cache
        def excess(stretch: float) -> float:
            value = constraints.params[index] + stretch * wald_reach
            return (np.sqrt(constraints.likelihood_ratio(np.array([index]), value)) if stretch else 0) - critical

        if constraints.is_quadratic or not wald_reach:
            return constraints.params[index] + wald_reach
        outer = next((2.0**k for k in range(MOST_DOUBLINGS) if excess(2.0**k) > 0), np.inf)
        stretch = brentq(excess, outer // 2, outer, xtol=1e-7) if outer < np.inf else outer
        return constraints.params[index] + stretch * wald_reach

    return np.array([[end(j, side * critical * se) for side in (-1, 1)] for j, se in enumerate(inference.se.tolist())])


def compare(smaller: "Inference", larger: "Inference") -> Tests:
    """The test of a model against a larger one that contains it: F where the dispersion is estimated, else chi-squared.

    The models must share their rows, weights and likelihood. Nesting is judged from the data and not from names: the
    larger model's columns must span the smaller's, and the difference of their offsets.
    """
    for name, inference in {"smaller": smaller, "larger": larger}.items():
        if not hasattr(inference, "internals"):
            raise InputError(f"{name} must be a result of js.infer, not a {type(inference).__name__}.")
        _require_likelihood_ratios(inference, "compare")
    _require_nested(smaller, larger)
    with np.errstate(all="ignore"):
        rise = np.maximum(float(smaller.deviance) - float(larger.deviance), 0) / float(larger.internals.scale)
    df = len(larger.params) - len(smaller.params)
    return _tests(larger, "lr", ["smaller against larger"], rise, df, signs=np.nan)


def _require_nested(smaller: "Inference", larger: "Inference") -> None:
    eps = max(float(np.finfo(each.params.dtype).eps) for each in (smaller, larger))
    small, large = _in_float64((smaller.internals.problem, larger.internals.problem))

    def same(one: Any, other: Any) -> bool:
        layouts: list[Any] = [jax.tree.structure(one), jax.tree.structure(other)]
        pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=False)
        return layouts[0] == layouts[1] and all(a.shape == b.shape and np.allclose(a, b, eps, 0) for a, b in pairs)

    if not same(small.likelihood, large.likelihood):
        raise InputError(
            f"compare needs one likelihood, but the models have {small.likelihood} and {large.likelihood}."
        )
    for what, one, other in [
        ("number", len(small.y), len(large.y)),
        ("y", small.y, large.y),
        ("weights", small.weights, large.weights),
        ("weight_kind", np.float64(smaller.n_observations), np.float64(larger.n_observations)),
    ]:
        if not same(_in_float64(one), _in_float64(other)):
            counts = f" ({len(small.y)} and {len(large.y)})" if what == "number" else ""
            raise InputError(f"compare needs models of the same rows, but these differ in their {what}{counts}.")
    if len(smaller.params) >= len(larger.params):
        raise InputError(
            f"smaller must have fewer parameters than larger, but they have {len(smaller.params)} and "
            f"{len(larger.params)}. Swap them; or if they are not nested, compare their aic."
        )

    present = large.weights > 0
    shifts = (small.offset.T - large.offset.T).T.reshape(len(present), -1)
    targets = np.column_stack([small.X, np.full(len(present), float(small.intercept)), shifts])[present]
    X, rounding = large.X[present], 100 * eps * np.linalg.norm(targets, axis=0)
    if large.intercept:
        X, targets = X - X.mean(0), targets - targets.mean(0)
    Q = np.linalg.qr(with_ones(X, X.shape[1] + large.intercept))[0]
    left = np.linalg.norm(targets - Q @ (Q.T @ targets), axis=0)
    if len(outside := np.flatnonzero(left > eps**0.5 * np.linalg.norm(targets, axis=0) + rounding)):
        p = small.X.shape[1]
        what = {p: "intercept"}.get(outside[0], "offset")
        what = smaller.fit.schema.describe(outside[outside < p]) if outside[0] < p else what
        raise InputError(
            f"The models are not nested: the larger cannot reproduce the smaller's {what}. Compare their aic instead."
        )
