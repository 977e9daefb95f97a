"""Losses on held-out rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, is_traced
from jaxshrink.errors import InputError
from jaxshrink.fitting.results import mean_response
from jaxshrink.inputs import checks
from jaxshrink.inputs.problem import Problem, round_up
from jaxshrink.inputs.storage import is_sharded
from jaxshrink.objectives import Likelihood
from jaxshrink.tuning.folds import Folds

Loss = str | Callable[[Any, Any], Any]


def _errors(likelihood: Likelihood, eta: Array, y: Array) -> Array:
    return (jnp.arange(len(eta)) == y if likelihood.eta_shape else y) - likelihood.mean(eta)


def _misclassification(likelihood: Likelihood, eta: Array, y: Array) -> Array:
    if likelihood.eta_shape:
        return (jnp.argmax(eta) != y).astype(eta.dtype)
    return jnp.where(likelihood.mean(eta) > 0.5, 1 - y, y)


BY_ROW: dict[str, Callable[[Likelihood, Array, Array], Array]] = {
    "deviance": lambda likelihood, eta, y: likelihood.deviance(eta, y),
    "mse": lambda *row: jnp.sum(_errors(*row) ** 2),
    "mae": lambda *row: jnp.sum(jnp.abs(_errors(*row))),
    "misclassification": _misclassification,
}


def check(loss: Loss, problem: Problem, folds: Folds | None) -> None:
    """Refuse a loss that does not suit the likelihood, before any work is done."""
    if callable(loss):
        return
    checks.one_of("loss", loss, [*BY_ROW, "auc"])
    likelihood, kind = problem.likelihood, type(problem.likelihood).__name__
    if loss in ("misclassification", "auc") and not likelihood.classifies:
        raise InputError(f"loss={loss!r} needs classes, which {kind} does not have. Use 'deviance'.")
    if loss == "auc" and likelihood.eta_shape:
        raise InputError("loss='auc' needs two classes under Binomial. Use 'deviance' or 'misclassification'.")
    if loss in ("mse", "mae") and not likelihood.defines("mean"):
        raise InputError(f"loss={loss!r} needs {kind} to define mean(self, eta). Define it, or use 'deviance'.")
    if loss == "auc" and folds is None:
        raise InputError("loss='auc' ranks the rows of a fold, so it needs folds. Use cross_validate.")
    if loss == "auc" and folds is not None and not is_traced(problem.y, problem.weights):
        both = np.minimum(*(np.bincount(folds.index, problem.weights * y) for y in (problem.y, 1 - problem.y)))
        if not both.all():
            fold = folds.labels[np.argmin(both)]
            raise InputError(
                f"loss='auc' needs both classes in every fold, but fold {fold!r} has one. Use fewer folds."
            )


def name(loss: Loss, problem: Problem) -> str:
    """What to call the loss in tables and plots."""
    if loss == "deviance" and problem.likelihood.least_squares:
        return "mse"
    return "loss" if callable(loss) else "1 - auc" if loss == "auc" else loss


def defined(losses: np.ndarray) -> np.ndarray:
    """Visible ``losses``, once they are known not to be NaN."""
    if np.isnan(losses).any():
        raise InputError("loss gave NaN on held-out rows. Check that it is defined for every prediction.")
    return losses


def score(loss: Loss, likelihood: Likelihood, eta: Any, y: Any, weights: Any) -> Any:
    """The weighted mean loss (R, L) of responses ``y`` (R, n) under the linear predictors ``eta`` (R, L, n, [K])."""
    traced = is_traced(likelihood, eta, y, weights)
    if callable(loss):
        one = partial(_by_function, loss, likelihood, weights)
        return jax.vmap(one)(eta, y) if traced else np.stack(list(map(one, eta, y)))
    if traced or is_sharded(eta):
        return fetched(_by_name(loss, likelihood, eta, y, weights))
    if loss == "deviance" and likelihood.least_squares:  # sooner done than handed to JAX
        return np.where(weights > 0, y[:, None] - eta, 0) ** 2 @ weights / _nonzero(weights.sum())
    extra = round_up(len(weights), 64) - len(weights)  # so that folds of all sizes share compiled code
    index = np.pad(np.arange(len(weights)), (0, extra))
    return np.asarray(
        _by_name(loss, likelihood, np.asarray(eta)[:, :, index], y[:, index], np.pad(weights, (0, extra)))
    )


@partial(jax.jit, static_argnums=0)
def _by_name(loss: str, likelihood: Likelihood, eta: Array, y: Array, weights: Array) -> Array:
    if loss == "auc":
        return 1 - lax.map(lambda eta: _auc(eta, weights * y[0], weights * (1 - y[0])), eta[0])[None]
    absent = (weights == 0).reshape(-1, *[1] * (eta.ndim - 3))
    eta = jnp.where(absent & ~(jnp.abs(eta) < 30), 0, eta)
    losses = jax.vmap(jax.vmap(jax.vmap(partial(BY_ROW[loss], likelihood)), (0, None)))(eta, y)
    return jnp.where(absent.ravel() & ~jnp.isfinite(losses), 0, losses) @ weights / _nonzero(weights.sum())


def _auc(eta: Array, successes: Array, failures: Array) -> Array:
    """The chance that a success is ranked above a failure, with ties counting half."""
    order = jnp.argsort(eta)
    below = jnp.pad(jnp.cumsum(failures[order]), (1, 0))
    beaten = sum(below[jnp.searchsorted(eta[order], eta, side=side)] for side in ("left", "right")) / 2
    return successes @ beaten / (successes.sum() * failures.sum())


def _by_function(loss: Callable[[Any, Any], Any], likelihood: Likelihood, weights: Any, eta: Any, y: Any) -> Any:
    predictions = mean_response(likelihood, eta) if likelihood.defines("mean") else eta
    if is_traced(predictions, y, weights):
        losses = jax.vmap(lambda prediction: loss(y, prediction))(predictions)
    else:
        y, predictions, weights = y[weights > 0], fetched(predictions)[:, weights > 0], weights[weights > 0]
        losses = np.array([loss(y.copy(), prediction.copy()) for prediction in predictions], weights.dtype)
    if losses.shape == (len(eta), len(y)):
        return losses @ weights / _nonzero(weights.sum())
    if losses.ndim == 1 and not is_traced(weights) and np.all(weights == weights[0]):
        return losses
    raise InputError(
        f"loss(y, prediction) must return a value for each of the {len(y)} rows, or one for them all if their weights "
        f"are equal, but returned shape {losses.shape[1:]}."
    )


def _nonzero(total: Any) -> Any:
    return total + (total == 0)
