"""K-fold cross-validation along a grid of lams."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxshrink import progress
from jaxshrink.arrays import namespace, stacked, widened
from jaxshrink.errors import ConvergenceError, NoSolutionError, Status
from jaxshrink.fitting import engine, grids, sizes
from jaxshrink.fitting.engine import Estimates, FoldEstimates
from jaxshrink.fitting.failures import mended, refuse_hopeless, solve_or_raise
from jaxshrink.fitting.results import Fit, Path, responses_last
from jaxshrink.fitting.verbs import GAUSSIAN, estimate, joined, response_chunks
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem
from jaxshrink.inputs.storage import is_scattered, on_any_mesh
from jaxshrink.inputs.streaming import condensed
from jaxshrink.objectives import Likelihood, Prior
from jaxshrink.solvers.batching import each, on_threads
from jaxshrink.solvers.certificate import Settings
from jaxshrink.solvers.implicit import spoil
from jaxshrink.tuning import curves, scores
from jaxshrink.tuning.folds import Folds, read_folds

MOST_SHARING = 32  # more folds than this are fitted one by one, which takes no more memory than one
SHARED_ENTRIES = 2**28  # and so are folds whose Gram matrices or paths would have more entries
ALWAYS_KEPT = 2**20  # coefficients are stored up to this many, or the size of the data; more are refitted when read


class CrossValidation(curves.Curve):
    """A held-out loss at each lam. K Gaussian responses each have their own curve and choices, on a last axis.

    Attributes:
        lams: (L,).
        mean: (L,), the weighted mean of the held-out loss.
        se: (L,), its standard error: the weighted sd of the folds' means over ``sqrt(folds - 1)``.
        status: (L,), the worst `Status` among the fits at each lam.
        index_min: Where ``mean`` is least; among ties, at the largest lam.
        index_1se: The largest lam whose ``mean`` is within one ``se`` of that least.
        best: The `Fit` on all rows at ``index_min``.
        best_1se: The same at ``index_1se``.
        folds: (n,), each row's fold, numbered from 0 in the sorted order of any labels given.
    """

    se: Any
    index_1se: Any
    best_1se: Fit
    folds: Any
    stored_path: Path | None
    stored_folds: tuple[Any, Any, Any] | None  # coefficients, intercepts, and the columns (p,) if not all are there
    source: tuple[Call, Any] | None  # a copy of the data and its folds, where that is smaller than what is not stored

    @cached_property
    def path(self) -> Path:
        """The fits on all rows."""
        if self.stored_path is not None:
            return self.stored_path
        assert self.source is not None
        call = self.source[0]
        with call.backend.computing():
            return call.backend.deliver(Path.of(estimate(call, np.asarray(self.lams)), call))

    @property
    def fold_coef(self) -> Any:
        """(folds, L, p) or (folds, L, p, K), the coefficients fitted without each fold."""
        return self._fold_fits[0]

    @property
    def fold_intercept(self) -> Any:
        """(folds, L) or (folds, L, K)."""
        return self._fold_fits[1]

    @cached_property
    def _fold_fits(self) -> tuple[Any, Any]:
        if self.stored_folds is not None:
            coef, intercept, used = self.stored_folds
            return widened(coef, used, axis=2), intercept
        assert self.source is not None
        call, index = self.source[0], np.asarray(self.source[1])
        with call.backend.computing():
            folds = Folds(index, list(range(index.max() + 1)))
            groups = visible_fits(call, np.asarray(self.lams), folds)
            parts = [stacked([(widened(f.coef, f.used), f.intercept) for f in by_fold]) for _, _, by_fold in groups]
            return call.backend.deliver(_laid_out(parts, call.problem))

    def _curves(self) -> dict[str, Any]:
        return {self.loss: self.mean, "se": self.se}

    def _choices(self) -> dict[str, tuple[Any, Fit]]:
        return {"best": (self.index_min, self.best), "best_1se": (self.index_1se, self.best_1se)}


@on_any_mesh
def cross_validate(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lams: Any = None,
    folds: Any = 10,
    loss: scores.Loss = "deviance",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    lower: Any = None,
    upper: Any = None,
    missing: str = "raise",
    seed: int = 0,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    max_active: int | None = None,
    batching: str = "auto",
) -> CrossValidation:
    """Choose ``lam`` by held-out loss. The other arguments are those of `fit` and `path`.

    A fold's fit is `fit` on its training rows, with ``lam`` times their share of the weight, and with a default scale
    worked out from those rows alone.

    Args:
        folds: A count, for shuffled folds that are stratified by class; or (n,), a label for each row.
        loss: ``"deviance"``, ``"mse"``, ``"mae"``, ``"misclassification"``, ``"auc"`` (one minus it, in each fold), or
            a function ``loss(y, prediction)`` of one fold's responses and predicted means that returns each row's loss.
            Classes reach it as their numbers in sorted order.
        seed: For the shuffle.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "lower": lower, "upper": upper}
    solving: Any = {"tol": tol, "max_iter": max_iter, "max_active": max_active, "batching": batching}
    with posed(X, y, likelihood, prior, **shared, **solving, missing=missing, others=lams, as_stored=True) as call:
        lams, dealt = call.lams(lams), read_folds(folds, call, seed)
        scores.check(loss, call.problem, dealt)
        return call.backend.deliver((_traced if call.backend.traced else visible)(call, lams, dealt, loss))


def visible(call: Call, lams: Any, folds: Folds, loss: scores.Loss) -> CrossValidation:
    """`cross_validate`, for checked arguments whose values can be seen."""
    is_squared = loss in ("deviance", "mse")  # if the likelihood is least squares
    given, (call, index) = folds, condensed(call, folds.index, allowed=is_squared)
    problem, folds = call.problem, Folds(index, folds.labels)
    fold_weights = np.bincount(folds.index, problem.weights).astype(call.backend.dtype)
    length = grids.LENGTH if lams is None else len(lams)
    path_size = length * sizes.coefficients(problem)
    room = max(ALWAYS_KEPT, problem.X.size + problem.y.size)
    keeps_path = path_size <= room or problem.n_responses == 1

    summaries, wholes, by_folds = [], [], []
    for part, whole, by_fold in visible_fits(call, lams, folds):
        losses, kept = [], []
        for fold, fits in enumerate(by_fold):
            if is_squared and fits.squared_error is not None:
                losses.append(fits.squared_error)
            else:
                rows = np.flatnonzero(index == fold)
                losses.append(curves.held_out_loss(loss, part, rows, 1, fits.coef, fits.intercept, fits.used))
            keeps_folds = fits.coef[0].size * problem.n_responses * len(fold_weights) <= room
            kept += [fits[:2]] * keeps_folds
        summaries.append(_summary(whole, scores.defined(np.stack(losses)), fold_weights))
        wholes += [whole] * keeps_path
        by_folds += [stacked(kept)] if keeps_folds else []

    *curve, best, best_1se = zip(*summaries, strict=True)
    summary = *map(np.concatenate, curve), curves.joined_choices(best), curves.joined_choices(best_1se)
    stored = (
        Path.of(joined(wholes), call) if keeps_path else None,
        (*_laid_out(by_folds, problem), copy(fits.used)) if keeps_folds else None,
    )
    source = None
    if not keeps_folds:
        source = jax.tree.map(copy, replace(call, backend=call.backend._replace(device=None))), index
    return _result(call, whole.lams, summary, given, loss, *stored, source)


def visible_fits(call: Call, lams: Any, folds: Folds) -> Iterator[tuple[Problem, Estimates, Iterable[FoldEstimates]]]:
    """For each group of responses: its problem, its fits on all rows, and its fits on each training set in turn."""
    settings, count, X = call.settings, len(folds.labels), call.problem.X
    length = grids.LENGTH if lams is None else len(lams)
    chunks = response_chunks(call.problem, count * length)
    sizes.require_room_for_path(call.problem.of_responses(chunks[0]), length)
    if len(chunks) > 1 and lams is None:
        lams = engine.default_lams(call.problem, settings)
    for problem in map(call.problem.of_responses, progress.shown(chunks, "responses")):
        refuse_hopeless(problem, lams)
        entries = max(min(X.shape) ** 2, length * sizes.coefficients(problem))
        can_share = count <= MOST_SHARING and count * entries <= SHARED_ENTRIES and not is_scattered(X)
        whole, by_fold = (_together if can_share else _apart)(replace(call, problem=problem), lams, folds)
        yield problem, whole, progress.shown(by_fold, "folds", count)


def _together(call: Call, lams: Any, folds: Folds) -> tuple[Estimates, Iterator[FoldEstimates]]:
    """All fits from one reading of the rows. A training set where any of them failed is fitted again alone."""
    whole, shared = engine.solve_visible(call.problem, lams, call.settings, folds=folds.index)
    by_fold = (
        _fits_without(call, whole.lams, folds, fold) if status.any() else jax.tree.map(itemgetter(fold), shared)
        for fold, status in enumerate(shared.status)
    )
    return mended(whole, call.problem, call.settings, call.schema), by_fold


def _apart(call: Call, lams: Any, folds: Folds) -> tuple[Estimates, Iterator[FoldEstimates]]:
    """All rows and each training set as problems of their own."""
    numbers = range(len(folds.labels))
    solve_whole = partial(solve_or_raise, call.problem, lams, call.settings, call.schema)
    if not scipy.sparse.issparse(call.problem.X):  # a dense product uses all cores, and sharded ones must keep in order
        whole = solve_whole()
        return whole, (_fits_without(call, whole.lams, folds, fold) for fold in numbers)
    grid = engine.default_lams(call.problem, call.settings) if lams is None else lams  # so that no fold has to wait
    jobs = [solve_whole, *(partial(_fits_without, call, grid, folds, fold) for fold in numbers)]
    fits = on_threads(lambda job: job(), jobs)
    return next(fits), fits


def _fits_without(call: Call, lams: Any, folds: Folds, fold: int) -> FoldEstimates:
    """One training set's fits."""
    try:
        alone = solve_or_raise(
            *_training(call.problem, lams, folds.index != fold), call.settings, call.schema, df=False
        )
    except (NoSolutionError, ConvergenceError) as error:
        raise type(error)(f"With fold {folds.labels[fold]!r} held out: {error}") from None
    return FoldEstimates(alone.coef, alone.intercept, alone.status)


def _training(problem: Problem, lams: Any, kept: Any) -> tuple[Problem, Any]:
    """The problem and the lams of the rows that are ``kept`` (n,)."""
    weights = problem.weights * kept
    return replace(problem, weights=weights), lams * (weights.sum() / problem.weights.sum())


def _traced(call: Call, lams: Any, folds: Folds, loss: scores.Loss) -> CrossValidation:
    problem, inputs = call.problem, (call.problem, lams)
    whole = engine.solve_traced(problem, lams, call.settings)
    by_fold, losses, fold_weights = traced_folds(problem, whole.lams, call.settings, *folds.held_out(), loss)
    status = jnp.maximum(whole.status, by_fold.status.max(0))
    mean, se, status, index_min, index_1se, *best = _summary(whole._replace(status=status), losses, fold_weights)
    mean, se = (spoil(curve, status != Status.OK, inputs) for curve in (mean, se))
    summary = mean, se, status, index_min, index_1se, *(engine.spoiled(choice, inputs) for choice in best)
    coef, intercept = (spoil(field, by_fold.status != Status.OK, inputs) for field in by_fold[:2])
    stored = Path.of(engine.spoiled(whole, inputs), call), (*_laid_out([(coef, intercept)], problem), None)
    return _result(call, whole.lams, summary, folds, loss, *stored, None)


@partial(jax.jit, static_argnums=5)
def traced_folds(
    problem: Problem, lams: jax.Array, settings: Settings, rows: jax.Array, real: jax.Array, loss: scores.Loss
) -> tuple[FoldEstimates, jax.Array, jax.Array]:
    """Differentiable fits on each training set, their held-out losses (F, R, L), and the folds' weights (F,).

    ``rows`` and ``real`` are from `Folds.held_out`.
    """
    clean, sound = problem.sanitized()

    def one_fold(fold: tuple[jax.Array, jax.Array]) -> tuple[FoldEstimates, jax.Array, jax.Array]:
        kept = jnp.ones(len(clean.weights), bool).at[fold[0]].set(False)
        fits = engine.solve_traced(*_training(clean, lams, kept), settings)
        status = jnp.where(sound, fits.status, int(Status.BAD_INPUT))
        losses = curves.held_out_loss(loss, clean, *fold, fits.coef, fits.intercept)
        return FoldEstimates(fits.coef, fits.intercept, status), losses, jnp.sum(clean.weights * ~kept)

    return each(one_fold, (rows, real), side_by_side=settings.side_by_side)


def _summary(whole: Estimates, losses: Any, fold_weights: Any) -> tuple[Any, ...]:
    """``mean``, ``se`` and ``status`` (R, L), the two indices (R,), and the two chosen `Estimates`."""
    mean, se = curves.pooled(losses, fold_weights)
    indices = curves.choose(whole.lams, mean, se, whole.status == Status.OK)
    return mean, se, whole.status, *indices, *(curves.chosen(whole, index) for index in indices)


def _laid_out(parts: list[tuple[Any, Any]], problem: Problem) -> tuple[Any, Any]:
    """``fold_coef`` and ``fold_intercept``, from the coefficients and intercepts of each group of responses."""
    coef, intercept = jax.tree.map(lambda *fields: namespace(fields).concatenate(fields, axis=1), *parts)
    return responses_last(coef.swapaxes(0, 1), problem, True), responses_last(intercept.swapaxes(0, 1), problem, False)


def _result(call: Call, lams: Any, summary: Any, folds: Folds, loss: scores.Loss, *stored: Any) -> CrossValidation:
    mean, se, status, index_min, index_1se = (responses_last(field, call.problem, False) for field in summary[:5])
    best, best_1se = (curves.as_fit(choice, call) for choice in summary[5:])
    name = scores.name(loss, call.problem)
    return CrossValidation(best, lams, mean, status, index_min, name, se, index_1se, best_1se, folds.index, *stored)
