"""The relaxed lasso: a sparse fit, blended with the unpenalised fit on the columns that it chose."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxshrink import printing
from jaxshrink.arrays import fetched, widened
from jaxshrink.errors import InputError, Status
from jaxshrink.fitting import engine
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.results import Fit
from jaxshrink.fitting.verbs import GAUSSIAN
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem, round_up
from jaxshrink.objectives import UNIT_INTERVAL, Likelihood, Prior, ScaledPrior
from jaxshrink.pytrees import static
from jaxshrink.solvers.certificate import Settings
from jaxshrink.tuning import curves, scores
from jaxshrink.tuning.cross_validation import visible_fits
from jaxshrink.tuning.folds import Folds, read_folds


class Relaxed(curves.Choice):
    """Cross-validation over ``lam`` and ``gamma``, the share of the penalised fit in the blend.

    Attributes:
        lams: (L,).
        gammas: (G,).
        mean: (G, L), the held-out loss. It is infinite where a refit has no estimate, as with too many columns.
        se: (G, L).
        index_min: (2,), the row and column where ``mean`` is least.
        index_1se: (2,), the largest lam, and then the largest gamma, within one ``se`` of that.
        best: The blended `Fit` at ``index_min``. Its ``kkt`` is the worse of its two parts'.
        best_1se: The same at ``index_1se``.
    """

    lams: Any
    gammas: Any
    mean: Any
    se: Any
    index_min: Any
    index_1se: Any
    best_1se: Fit
    loss: str = static()

    @property
    def gamma(self) -> Any:
        """The gamma of `best`."""
        return self.gammas[self.index_min[0]]

    def to_frame(self) -> Any:
        """A pandas frame with a row for each pair of lam and gamma."""
        lams, gammas = map(np.ravel, np.meshgrid(self.lams, self.gammas))
        return printing.frame({"lam": lams, "gamma": gammas, self.loss: self.mean.ravel(), "se": self.se.ravel()})

    def _summary(self) -> list[Any]:
        at = tuple(np.transpose([self.index_min, self.index_1se]))
        lams, gammas, mean, se = fetched((self.lams, self.gammas, self.mean, self.se))
        chosen = {"lam": lams[at[1]], "gamma": gammas[at[0]], self.loss: mean[at], "se": se[at]}
        nonzero = [np.count_nonzero(fit.coef) for fit in (self.best, self.best_1se)]
        heading = f"Relaxed: {self.best.title}, {len(self.lams)} lams, {len(self.gammas)} gammas"
        return [heading, {"": ["best", "best_1se"], **chosen, "nonzero": nonzero}, *self.best.schema.notes]


def relax(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lams: Any = None,
    gammas: Any = (0, 0.25, 0.5, 0.75, 1),
    folds: Any = 10,
    loss: scores.Loss = "deviance",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    seed: int = 0,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
) -> Relaxed:
    """Cross-validate ``gamma * penalised + (1 - gamma) * refitted`` over ``lams`` and ``gammas`` (G,).

    The prior must have an L1 part. Each fold chooses its own columns. Other arguments are as in `cross_validate`.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed(X, y, likelihood, prior, **shared, tol=tol, max_iter=max_iter, others=(lams, gammas)) as call:
        problem, lams = call.problem, call.lams(lams)
        if call.backend.traced or problem.n_responses > 1:
            raise InputError("relax needs one response, and values that can be seen: call it outside any jit or vmap.")
        if not isinstance(problem.prior, ScaledPrior) or not problem.prior.is_sparse:
            raise InputError("relax needs a prior that chooses columns, such as prior=js.LaplacePrior().")
        gammas = np.array(checks.numbers("gammas", gammas, call.backend.dtype)).ravel()
        checks.require("gammas", gammas, UNIT_INTERVAL, columns=range(checks.whole("len(gammas)", len(gammas), 1)))
        dealt = read_folds(folds, call, seed)
        scores.check(loss, problem, dealt)
        return call.backend.deliver(_relaxed(call, lams, gammas, dealt, loss))


def _relaxed(call: Call, lams: Any, gammas: np.ndarray, folds: Folds, loss: scores.Loss) -> Relaxed:
    [(problem, whole, by_fold)] = visible_fits(call, lams, folds)
    refit = _refits(problem, whole.coef[0], call.settings)
    usable, losses = refit.status == Status.OK, []
    for fold, fits in enumerate(by_fold):
        rows, coef, intercept = np.flatnonzero(folds.index == fold), widened(fits.coef, fits.used), fits.intercept
        own = _refits(replace(problem, weights=problem.weights * (folds.index != fold)), coef[0], call.settings)
        usable = usable & (own.status == Status.OK)
        blends = ((_blend(gamma, coef, own.coef), _blend(gamma, intercept, own.intercept)) for gamma in gammas)
        losses.append(np.concatenate([curves.held_out_loss(loss, problem, rows, 1, *blend) for blend in blends]))

    usable = usable | (gammas == 1)[:, None]
    if not usable.any():
        raise InputError("No refit has an estimate at these lams. Use larger lams, or include 1 in gammas.")
    mean, se = curves.pooled(np.stack(losses), np.bincount(folds.index, problem.weights).astype(gammas.dtype))
    mean, se = scores.defined(np.where(usable, mean, np.inf)), np.where(usable, se, np.inf)
    # The most shrinkage wins among equals: first by lam, and then by gamma.
    rank = np.argsort(np.lexsort([grid.ravel() for grid in np.broadcast_arrays(gammas[:, None], whole.lams)]))
    indices = [
        np.array(np.unravel_index(at[0], mean.shape))
        for at in curves.choose(rank, mean.reshape(1, -1), se.reshape(1, -1), True)
    ]

    def blended(gamma: Any, at: np.ndarray) -> Fit:
        penalized, free = curves.chosen(whole, at), curves.chosen(refit, at)
        coef, intercept = _blend(gamma, penalized.coef, free.coef), _blend(gamma, penalized.intercept, free.intercept)
        deviance = curves.held_out_loss("deviance", problem, slice(None), 1, coef, intercept) * problem.weights.sum()
        kkt, df = np.maximum(penalized.kkt, free.kkt * (gamma < 1)), _blend(gamma, penalized.df, free.df)
        return curves.as_fit(
            penalized._replace(coef=coef, intercept=intercept, kkt=kkt, deviance=deviance, df=df), call
        )

    best, best_1se = (blended(gammas[index[0]], index[1:]) for index in indices)
    return Relaxed(best, whole.lams, gammas, mean, se, indices[0], indices[1], best_1se, scores.name(loss, problem))


def _blend(gamma: Any, penalized: np.ndarray, refitted: np.ndarray) -> np.ndarray:
    return penalized + (1 - gamma) * (refitted - penalized)


def _refits(problem: Problem, coefs: np.ndarray, settings: Settings) -> Estimates:
    """For each of ``coefs`` (L, [K,] p), the fit with no prior on the columns that have left the prior's mean."""
    X, n = np.asarray(problem.X), np.count_nonzero(problem.weights)
    origin = np.zeros(X.shape[1], X.dtype) + getattr(problem.prior, "mean", 0)
    supports, which = np.unique(
        (coefs != origin).reshape(len(coefs), -1, len(origin)).any(1), axis=0, return_inverse=True
    )
    free, fits = replace(problem, prior=None, offset=(problem.offset.T + X @ origin).T), []
    for support in supports:
        columns = np.flatnonzero(support)[: n + 1]  # more than the rows cannot be determined either way
        chosen = np.pad(X[:, columns], ((0, 0), (0, round_up(len(columns) + 1, 16) - 1 - len(columns))))
        fit, _ = engine.solve_visible(replace(free, X=chosen), np.zeros(1, X.dtype), settings)
        fit = Estimates(*(np.nan_to_num(field, posinf=0, neginf=0) for field in fit))
        coef = np.zeros((1, 1, *coefs.shape[1:]), X.dtype) + origin
        coef[..., columns] += fit.coef[..., : len(columns)]
        fits.append(fit._replace(coef=coef))
    by_lam = (np.concatenate(field, axis=1)[:, which.ravel()] for field in list(zip(*fits, strict=True))[2:])
    return Estimates(np.zeros(len(coefs), X.dtype), None, *by_lam)
