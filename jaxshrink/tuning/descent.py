"""Tuning lam and a prior's settings by gradient descent on held-out loss."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxshrink import printing, progress
from jaxshrink.arrays import fetched
from jaxshrink.errors import ConvergenceError, InputError, Status
from jaxshrink.fitting.results import Fit
from jaxshrink.fitting.verbs import GAUSSIAN, fit_call
from jaxshrink.inputs import checks, models
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import (
    NON_NEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    GroupLaplacePrior,
    Likelihood,
    Prior,
    ScaledPrior,
)
from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.certificate import Settings
from jaxshrink.tuning import cross_validation, curves, leave_one_out, scores
from jaxshrink.tuning.folds import read_folds


class Tuned(curves.Choice):
    """The settings with the least held-out loss that the descent met.

    Attributes:
        prior: The prior with those settings.
        lam: Its weight.
        best: The `Fit` on all rows with both.
        history: (steps + 1,), the held-out loss at the start and after each step. The tuning has seen these rows, so
            its least value flatters ``best``: measure that on fresh ones.
    """

    prior: Prior
    lam: Any
    history: Any
    over: tuple[str, ...] = static()

    def to_frame(self) -> Any:
        """A pandas frame of `history`."""
        return printing.frame({"step": np.arange(len(self.history)), "loss": self.history})

    def _summary(self) -> list[Any]:
        values = [self.lam if name == "lam" else getattr(self.prior, name) for name in self.over]
        ranges = {"least": [float(np.min(v)) for v in values], "most": [float(np.max(v)) for v in values]}
        columns = ranges if any(np.ndim(value) for value in values) else {"value": ranges["least"]}
        loss = f"held-out loss {self.history[0]:.4g} to {np.min(self.history):.4g} in {len(self.history) - 1} steps"
        return [f"Tuned: {self.best.title}", {"": self.over, **columns}, loss, *self.best.schema.notes]


def tune(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    over: str | Sequence[str] | None = None,
    groups: Any = None,
    lam: Any = None,
    folds: Any = 10,
    loss: scores.Loss = "deviance",
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 60,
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
) -> Tuned:
    """Descend the held-out loss in ``lam`` and the prior's settings. Other arguments are as in `cross_validate`.

    Args:
        over: What to tune: ``"lam"`` and names of the prior's fields, which start from their values. ``"scale"`` gives
            each column a scale of its own. By default: ``lam``, settings such as ``l1_ratio`` that are always one
            number, and ``scale`` if there are ``groups``.
        groups: (p,), labels of columns whose scales move together.
        lam: Where ``lam`` starts; by default at the best of the default grid.
        folds: As in `cross_validate`, or ``"loo"`` for `leave_one_out`.
        loss: Any that has a gradient.
        optimizer: From optax; by default Adam with a rate that decays from 0.2. It sees the logarithm of a positive
            setting, the log-odds of a ratio, and the loss over its first value.
        steps: How many steps to take.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "lower": lower, "upper": upper}
    solving: Any = {"tol": tol, "max_iter": max_iter, "max_active": max_active}
    with posed(X, y, likelihood, prior, **shared, **solving, missing=missing, others=lam) as call:
        call.lams(None)
        if call.backend.traced or call.problem.n_responses > 1:
            raise InputError("tune needs one response and visible values. Differentiate cross_validate yourself.")
        if loss in ("misclassification", "auc"):
            raise InputError(f"loss={loss!r} is a step function, with no gradient to follow. Use 'deviance'.")
        is_loo = isinstance(folds, str) and folds == "loo"
        dealt = None if is_loo else read_folds(folds, call, seed)
        scores.check(loss, call.problem, dealt)
        names, steps = _names(over, groups, call.problem.prior), checks.whole("steps", steps, 1)
        if lam is None:
            grid = (
                leave_one_out.visible(call, None, loss)
                if dealt is None
                else cross_validation.visible(call, None, dealt, loss)
            )
            lam = grid.best.lam
        start = fit_call(call, checks.scalar("lam", lam, call.backend.dtype, POSITIVE))
        origin = _Origin.of(call, start, names, groups)

        held_out = None if dealt is None else dealt.held_out()
        objective = _Objective(origin, call.settings, held_out, loss)
        optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.2, steps))
        moves, history = _descend(objective, origin.no_moves(), optimizer, steps)
        problem, lam = fetched(origin.moved(moves))
        best = fit_call(replace(call, problem=problem), lam)
        return call.backend.deliver(Tuned(best, problem.prior, lam, history, names))


def _names(over: Any, groups: Any, prior: Any) -> tuple[str, ...]:
    if over is None:
        single = [name for name, declaration in models.declared(prior).items() if declaration["per"] is None]
        over = ["lam", *single, *["scale"] * (groups is not None)]
    names = tuple(dict.fromkeys([over] if isinstance(over, str) else over))
    tunable = [f.name for f in fields(prior) if not f.metadata.get("static") and f.metadata.get("per") != "pair"]
    for name in names or [None]:
        checks.one_of("over", name, ["lam", *tunable])
    if groups is not None and "scale" not in names:
        raise InputError("groups ties the scales of columns together, so over must include 'scale'.")
    return names


class _Origin(PyTree):
    """The starting settings, and how unconstrained moves from them are made."""

    problem: Problem
    lam: Any
    groups: Any  # (p,), numbered from 0
    names: tuple[str, ...] = static()

    @classmethod
    def of(cls, call: Call, start: Fit, names: tuple[str, ...], groups: Any) -> "_Origin":
        problem, p = call.problem, call.schema.n_columns
        index = np.arange(p)
        if groups is not None:
            grouping: Any = models.read("groups", GroupLaplacePrior(groups), Prior, call.schema, call.backend.dtype)
            index = grouping.group_index
        if "scale" in names and isinstance(start.prior, ScaledPrior):
            if start.prior.setting("scale") is None:
                raise InputError("A prior with cov has no scale to tune. Leave cov out, or scale out of over.")
            problem = replace(problem, prior=start.prior)
        return cls(problem, start.lam, index, names)

    def no_moves(self) -> dict[str, np.ndarray]:
        shapes = {"lam": (), "scale": (self.groups.max() + 1,)}
        sized = {name: shapes.get(name, np.shape(getattr(self.problem.prior, name, 0))) for name in self.names}
        return {name: np.zeros(shape, self.lam.dtype) for name, shape in sized.items()}

    @jax.jit
    def moved(self, moves: dict[str, Array]) -> tuple[Problem, Array]:
        prior: Any = self.problem.prior
        declared, settings = models.declared(prior), {}
        for name in moves.keys() - {"lam"}:
            value, domain = getattr(prior, name), declared.get(name, {}).get("domain")
            move = moves[name][self.groups] if name == "scale" else moves[name]
            if domain is UNIT_INTERVAL:
                settings[name] = jax.nn.sigmoid(jax.scipy.special.logit(jnp.clip(value, 0.01, 0.99)) + move)
            else:
                settings[name] = value * jnp.exp(move) if domain in (POSITIVE, NON_NEGATIVE) else value + move
        return replace(self.problem, prior=replace(prior, **settings)), self.lam * jnp.exp(moves.get("lam", 0.0))


class _Objective(PyTree):
    """The held-out loss as a function of the moves. It is infinite where a fit fails."""

    origin: _Origin
    settings: Settings
    held_out: Any  # from `Folds.held_out`, or None to leave one out
    loss: scores.Loss = static()

    def __call__(self, moves: dict[str, Array]) -> Array:
        (problem, lam), settings, loss = self.origin.moved(moves), self.settings, self.loss
        fits: Any
        if self.held_out is None:
            fits, mean = leave_one_out.traced_curve(problem, lam[None], settings, loss)
        else:
            fits, losses, weights = cross_validation.traced_folds(problem, lam[None], settings, *self.held_out, loss)
            mean = curves.pooled(losses, weights)[0]
        return jnp.where(jnp.all(fits.status == Status.OK), mean[0, 0], jnp.inf)

    @jax.jit
    def value_and_grad(self, moves: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        return jax.value_and_grad(self)(moves)


def _descend(objective: _Objective, moves: Any, optimizer: Any, steps: int) -> tuple[Any, np.ndarray]:
    """The best moves met in ``steps`` steps, and the objective along the way. A failed fit halves the last step."""
    optimizer, evaluate = optax.with_extra_args_support(optimizer), objective.value_and_grad
    value, gradient = evaluate(moves)
    if not np.isfinite(value):
        raise ConvergenceError("The held-out loss is not finite where tune starts. Start from a larger lam.")
    unit, state, history, best = abs(float(value)) or 1.0, optimizer.init(moves), [fetched(value)], moves

    @jax.jit
    def update(objective: _Objective, moves: Any, state: Any, value: Array, gradient: Any) -> tuple[Any, Any]:
        gradient = jax.tree.map(lambda slope: slope / unit, gradient)
        extras = {"value": value / unit, "grad": gradient, "value_fn": lambda moves: objective(moves) / unit}
        return optimizer.update(gradient, state, moves, **extras)

    for _ in progress.shown(range(steps), "steps"):
        change, state = fetched(update(objective, moves, state, value, gradient))
        for share in 0.5 ** np.arange(10):
            trial = jax.tree.map(lambda move, step: move + float(share) * step, moves, change)  # noqa: B023
            outcome = fetched(evaluate(trial))
            if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome)):
                moves, (value, gradient) = trial, outcome
                break
        best = moves if value < min(history) else best
        history.append(fetched(value))
    return best, np.array(history)
