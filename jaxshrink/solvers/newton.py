"""Damped proximal Newton steps down a grid of lams, with the Hessian's factors carried from each lam to the next.

The gradient is always exact, and the Hessian only a model. So the same loop refines away a tableau's drift, follows the
elastic net's changing diagonal and fits a GLM on a stale Hessian: it refactors whenever progress slows. A step that
does not lower the objective is retried with caution: more damping (Levenberg-Marquardt), no rows of negative curvature,
and a line search. That also serves a likelihood that is not concave.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.arrays import selected
from jaxshrink.solvers.certificate import (
    Settings,
    Solution,
    aim,
    descends,
    estimated_change,
    runs_off,
    verdict,
    violations,
    with_prior,
    yardstick,
)
from jaxshrink.solvers.factored import FEW_PARAMETERS, Factored
from jaxshrink.solvers.losses import Loss, Point, Rows
from jaxshrink.solvers.matrix_free import MatrixFree
from jaxshrink.solvers.penalty import Penalty

SLOW = 0.2  # a step that leaves more than this share of the violation calls for a new Hessian
RUNAWAY = 50  # steps after which a fit that has no gradient left, and still moves, never will arrive

Model = Factored | MatrixFree


class _State(NamedTuple):
    theta: Array
    point: Point  # of the loss
    model: Model
    caution: Array  # multiplies the usual damping
    stale: Array
    kkt: Array
    passed: Array  # every test, at least once at this lam
    converged: Array
    exists: Array
    iteration: Array

    @classmethod
    def at(cls, theta: Array, point: Point, model: Model) -> "_State":
        """Before the first step at a lam."""
        one, yes = jnp.ones((), theta.dtype), jnp.array(True)
        return cls(theta, point, model, one, yes, one, passed=~yes, converged=~yes, exists=yes, iteration=jnp.int32(0))


def walk(
    loss: Loss,
    penalty: Penalty,
    lams: Array,
    start: Array,
    settings: Settings,
    method: type[Model] = Factored,
) -> Solution:
    """Solve at each of ``lams`` (L,) in turn, from ``start``. A fit that fails does not pass on its state."""
    tol, eps = settings.tol, jnp.finfo(start.dtype).eps
    is_glm = isinstance(loss, Rows) and not loss.likelihood.least_squares
    wanted = aim(tol) if is_glm else tol
    is_inexact = issubclass(method, MatrixFree)
    always_refactor = is_inexact or (is_glm and start.size <= FEW_PARAMETERS)

    def refactor(state: _State, lam: Array) -> Model:
        return method.at(loss, penalty, state.theta, lam, state.caution)

    def examine(state: _State, model: Model, trial: Array, objective: Point, lam: Array, stationary: Array) -> Any:
        """Whether the ``trial`` is the answer, and whether there can be one. A small gradient proves neither."""
        # A lone intercept is left out: the columns that are collinear with it are the ones to blame.
        unheld = penalty.unpenalized(lam) | (penalty.curved is not None)
        # Those of several classes count, unless none can run off: every column is held and every class has rows.
        is_column = jnp.arange(trial.shape[-1]) > 0
        is_safe = penalty.centred and ~is_column & ~lacks_class & ~unheld[1:].any()
        unheld &= (is_column | penalty.centred) & jnp.logical_not(is_safe)
        loose = model.undetermined(loss, penalty, trial, lam, stationary & unheld)
        passed, exists = stationary & ~loose, state.exists & ~(loose & (state.caution <= 100))
        if is_glm or not penalty.is_diagonal:
            # Where no estimate exists the step stays large, or else all rows come to fit exactly.
            stride = jnp.abs(model.next_step(penalty.steepest(trial, objective.gradient, lam)))
            small = jnp.clip(tol, 10 * jnp.sqrt(eps), 0.01) * (1 + jnp.abs(trial).max())
            is_excused = (penalty.slopes(lam) > 0) | (is_safe & (state.iteration >= RUNAWAY))  # where all but flat
            passed &= jnp.all((stride <= small) | is_excused) & (state.caution <= 1e4)
            # Free coefficients of several classes stall sooner, lost beside the term that centres them.
            exact = jnp.where(penalty.unpenalized(lam)[1:].any(), eps**0.75, eps**1.5) if penalty.centred else eps**1.5
            exists &= state.point.terms + state.point.curvature > exact * origin.curvature
        return passed, exists

    def step(state: _State, lam: Array) -> _State:
        fresh = always_refactor or state.stale
        model = refactor(state, lam) if always_refactor else lax.cond(fresh, refactor, lambda s, _: s.model, state, lam)
        theta, old = state.theta, with_prior(state.point, penalty, state.theta, lam)
        slack = wanted / 8 * yardstick(old, penalty, theta, lam, tol)
        model, trial = model.minimize(loss, penalty, theta, old.gradient, lam, slack)
        share = jnp.ones_like(lam)
        if is_glm or is_inexact or not penalty.is_diagonal:
            share = _line_search(loss, penalty, theta, trial - theta, lam, state.caution > 1)
            trial = jnp.where(share < 1, theta + share * (trial - theta), trial)

        point = loss.at(trial)
        new = with_prior(point, penalty, trial, lam)
        before, kkt = (violations(at, penalty, where, lam, tol).max() for at, where in ((old, theta), (new, trial)))
        change = estimated_change(old, new, penalty, theta, trial, lam)
        accepted = descends(old, new, theta, jnp.where(kkt <= tol, 0, change))
        passed, exists = examine(state, model, trial, new, lam, accepted & (kkt <= tol))
        # One more step costs a lone fit little, and about doubles its correct digits.
        goal = tol**2.5 if len(lams) == 1 else wanted
        polished = (kkt <= goal) | state.passed | (state.iteration + 1 >= settings.max_iter)
        slow = ~passed & ~(kkt < SLOW * before)

        theta, point, kkt = selected(accepted, (trial, point, kkt), (theta, state.point, before))
        caution, stale = (
            _next_caution(state.caution, accepted, fresh, slow, share),
            ~accepted | (state.caution > 1) | slow,
        )
        outcome = passed | state.passed, passed & polished, exists
        return _State(theta, point, model, caution, stale, kkt, *outcome, state.iteration + 1)

    def solve(previous: _State, lam: Array) -> tuple[_State, Solution]:
        def unfinished(state: _State) -> Array:
            return ~state.converged & state.exists & (state.iteration < settings.max_iter)

        end = lax.while_loop(unfinished, lambda state: step(state, lam), previous)
        # With no intercept a lone column can run off, and scaling the Hessian hides that its curvature vanishes.
        runaway = is_glm and ~end.passed & (end.kkt <= 100 * eps) & (end.iteration >= RUNAWAY)
        exists = end.exists & jnp.logical_not(runaway)
        # A second try ends at the first lam with no estimate. Smaller ones have none, and each is slow to prove it.
        ok, is_over = end.converged & end.exists, settings.cautious & ~exists
        theta, point = selected(ok | is_over, (end.theta, end.point), (previous.theta, previous.point))
        carried = _State.at(theta, point, end.model)._replace(stale=end.stale | ~ok, exists=~is_over)
        carried = carried._replace(caution=jnp.where(ok, jnp.maximum(end.caution, 1), 1))
        return carried, Solution(end.theta, verdict(end.converged, exists), end.kkt)

    def solve_ahead(states: tuple[_State, Array], lam: Array) -> tuple[tuple[_State, Array], Solution]:
        """`solve`, from where the last two fits point if that is lower. It pays where steps are inexact."""
        last, earlier = states
        ahead = jnp.clip(2 * last.theta - earlier, penalty.lower, penalty.upper)
        ahead = jnp.where((penalty.slopes(lam) > 0) & (penalty.group_sums(ahead * last.theta) <= 0), 0, ahead)
        starts = last._replace(theta=ahead, point=loss.at(ahead)), last
        there, here = (with_prior(own.point, penalty, own.theta, lam).value for own in starts)
        state, solution = solve(selected(there < here, *starts), lam)
        return (state, last.theta), solution

    origin, lacks_class = loss.at(start), jnp.array(False)
    if isinstance(loss, Rows) and penalty.centred:
        lacks_class = runs_off(origin.gradient, jnp.abs(loss.slopes(loss.eta(start))).sum(-1), penalty)
    state = _State.at(start, origin, method.blank(start))
    if is_inexact and len(lams) > 1:
        return lax.scan(solve_ahead, (state, start), lams)[1]
    return lax.scan(solve, state, lams)[1]


def _next_caution(caution: Array, accepted: Array, fresh: Array | bool, slow: Array, share: Array) -> Array:
    """Up after a fresh Hessian's step was rejected or cut very short, and otherwise back down to 1.

    It goes lower if even a fresh Hessian is slow, as its smallest eigenvalues may be lost under the damping.
    """
    least = jnp.where(share < 0.5, 10, jnp.where(slow & fresh, 1e-5, jnp.minimum(caution, 1)))
    eased = jnp.maximum(caution * jnp.where(share < 0.01, 10, 0.1), least)
    return jnp.where(accepted, eased, caution * jnp.where(fresh, 100, 1))


def _line_search(loss: Loss, penalty: Penalty, theta: Array, step: Array, lam: Array, wanted: Array) -> Array:
    """The share of ``step`` at which the objective stops falling, by bisecting its logarithm; 1 unless ``wanted``."""

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = sum(bracket) / 2
        there = theta + jnp.exp2(middle) * step
        falling = jnp.vdot(loss.gradient(there) + penalty.gradient(there, lam), step) < 0
        return jnp.where(falling, middle, bracket[0]), jnp.where(falling, bracket[1], middle)

    zero = jnp.zeros((), theta.dtype)
    return jnp.exp2(lax.fori_loop(0, 24 * wanted, bisect, (zero - 64, zero))[1])
