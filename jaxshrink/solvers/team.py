"""Many fits on the same tall rows, stepping together so that all their gradients are one matrix product.

Each of F lanes has S members. A member takes proximal Newton steps at one lam until it is certified, and then takes the
lane's next lam, from where the lane's foremost member stands. Hessians cost far more than gradients, so they are formed
seldom, and all at one fit. There are few safeguards: a lane that struggles is marked as failed, for `newton` to mend.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxshrink import progress
from jaxshrink.arrays import fetched, first, selected, stacked, unstacked
from jaxshrink.errors import Status
from jaxshrink.solvers import hessians, tableaus, tall
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.certificate import (
    Settings,
    Solution,
    aim,
    estimated_change,
    runs_off,
    strict_kkt,
    with_prior,
    yardstick,
)
from jaxshrink.solvers.factored import Factored, damping_for
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.secants import RECOIL, best_mix, stiffened
from jaxshrink.solvers.task import Task

WIDTH = 44  # linear predictors in one product; a CPU takes little longer for these than for a few
ROOM = 2**25  # entries in all members' tableaus, unless each lane has only one
EAGER = 8  # steps at one lam for which a member holds out for its `aim`
PATIENCE = 30  # steps at one lam, after which a lane is better off with Hessians of its own


class _Lane(NamedTuple):
    penalty: Penalty
    hessian: Array  # (M, M), of the objective's smooth part

    def times(self, step: Array) -> Array:
        return step.astype(self.hessian.dtype) @ self.hessian


class _Member(NamedTuple):
    lam: Array  # of its last step
    theta: Array
    point: Point  # of the loss; only the gradient and its terms are kept up
    trail: tuple[Array, Array]  # the last three thetas, latest first, and the loss's gradients there
    stiffness: Array  # the true Hessian over the lane's, as one number
    kkt: Array
    gain: Array  # the digits by which the last step cut kkt


def solve(task: Task, lams: np.ndarray, settings: Settings) -> Solution:
    """The fits (F, 1, L, ...) at descending ``lams`` (L,)."""
    start, length = task.lanes.start[:, 0], len(lams)
    count, classes = len(start), start[0].size // start.shape[-1]
    size = max(1, min(WIDTH // (count * classes), length // 12, ROOM // (count * start[0].size ** 2)))
    rows, weights, penalties = jax.device_put((task.rows.for_response(task.rows.y[0]), *task.lanes[:2]))
    members, step = _begin(rows, weights, start, size), partial(_compiled_step, Partial(tall.at_once, rows, weights))
    if tall.takes_blocks(rows):
        step = partial(_step, tall.in_blocks(task, rows, size * classes))
    latest = np.zeros((count, length, 2, *start.shape[1:]), lams.dtype)  # theta at each lam, and its gradient
    latest[:, 0, 0] = start
    kkts, front = np.full((count, length), np.inf, lams.dtype), np.zeros((count, 1), int)
    place, steps = np.tile(np.arange(size), (count, 1)), np.zeros((count, size), int)
    # New Hessians are due once the old have wasted as many steps as they cost. A member that is stuck wastes them all.
    waste, price, best_gain = np.inf, 2 + start[0].size / (3 * count * size), 1.0
    prominence, precision = hessians.prominence(task), lams.dtype

    for goal in progress.shown(range(length), "lams"):
        while place.min() <= goal:
            busy, own_lams = place < length, lams[np.minimum(place, length - 1)]
            while waste > price:
                fronts, lead = latest[range(count), front[:, 0], 0], np.argmax(busy.any(1) * (1 + front[:, 0]))
                lanes = _Lane(penalties, hessians.of_lanes(task, fronts, int(lead), prominence, precision))
                lanes, models = _factored(lanes, fetched(members.theta), own_lams)
                # Stiffness made up for the old Hessians, except in a member that is recoiling from a bad step.
                stiffness = np.where(fetched(members.gain) > 0, 1, fetched(members.stiffness))
                members = members._replace(stiffness=jax.device_put(stiffness))
                was_too_rough, precision = lanes.hessian.dtype > precision, lanes.hessian.dtype
                waste, best_gain = np.inf if was_too_rough else 0.0, 1.0
            headings = _headings(latest, front, np.minimum(place, length - 1))
            members, models = step(lanes, members, models, own_lams, steps == 0, headings, settings)
            theta, gradient, kkt, gain = fetched((members.theta, members.point.gradient, members.kkt, members.gain))
            latest[np.nonzero(busy)[0], place[busy]] = np.stack([theta, gradient], axis=2)[busy]
            front = np.maximum(front, np.max(busy * place, axis=1, keepdims=True))
            if np.any(refining := busy & (steps > 0)):
                best_gain = max(best_gain, gain[refining].mean())
                waste += 1 - gain[refining].mean() / best_gain + np.any(steps[refining] >= EAGER)

            done = busy & (kkt <= np.where(steps < min(EAGER, settings.max_iter - 1), aim(settings.tol), settings.tol))
            kkts[np.nonzero(done)[0], place[done]] = kkt[done]
            place, steps = np.where(done, place.max(1, keepdims=True) + done.cumsum(1), place), ~done * (steps + 1)
            place[np.any(busy & (steps >= min(PATIENCE, settings.max_iter)), axis=1)] = length
    status = np.where(kkts <= settings.tol, np.int32(Status.OK), np.int32(Status.NOT_CONVERGED))
    return Solution(latest[:, None, :, 0], status[:, None], kkts[:, None])


def _headings(latest: np.ndarray, front: np.ndarray, place: np.ndarray) -> np.ndarray:
    """How theta and its gradient (F, S, 2, ...) should change from the ``front`` to each ``place``, on a parabola."""
    lane, stride = np.arange(len(place))[:, None], np.maximum(place - front, 0)
    last, before, earliest = (latest[lane, np.maximum(front - back * stride, 0)] for back in range(3))
    return 2 * last - 3 * before + earliest


def _for_each_member(function: Callable[..., Any], lanes: _Lane, *of_members: Any) -> Any:
    return jax.vmap(lambda lane, *own: jax.vmap(partial(function, lane))(*own))(lanes, *of_members)


@partial(jax.jit, static_argnums=1)
def _copied(of_lanes: Any, size: int) -> Any:
    return jax.tree.map(lambda part: jnp.repeat(part[:, None], size, 1), of_lanes)


def _no_trail(theta: Array, gradient: Array) -> Any:
    return tuple(jnp.broadcast_to(now, (3, *now.shape)) for now in (theta, gradient))


@partial(jax.jit, static_argnums=3)
def _begin(rows: Rows, weights: Array, start: Array, size: int) -> _Member:
    def begin(weights: Array, theta: Array) -> _Member:
        point, one = rows._replace(weights=weights).at(theta), jnp.ones((), theta.dtype)
        return _Member(one, theta, point, _no_trail(theta, point.gradient), one, one, one)

    return _copied(jax.vmap(begin)(weights, start), size)


def _factored(lanes: _Lane, thetas: np.ndarray, lams: np.ndarray) -> tuple[_Lane, Factored]:
    """The lanes with the prior's Hessian added to the loss's, and a model for each member."""
    foremost = np.arange(len(lams)), np.argmin(lams, axis=1)
    penalties, matrices = fetched((lanes.penalty, _with_priors(lanes, thetas[foremost], lams[foremost])))
    matrices = matrices.astype(tableaus.dtype_for(matrices[0], first(penalties)), copy=False)
    caution = 0.05 if matrices.dtype < lams.dtype and not penalties.centred else 1  # then no pivot is singular

    def factor(own: tuple[Penalty, Any, Any, Any]) -> Factored:
        penalty, hessian, theta, lam = own
        damping = np.broadcast_to(damping_for(penalty, lam, caution, hessian.dtype), theta.shape)
        return Factored(tableaus.swept(hessian, penalty.moving(theta, lam).ravel(), damping.ravel()))

    models = stacked(list(on_threads(factor, unstacked((penalties, matrices, thetas[foremost], lams[foremost])))))
    return lanes._replace(hessian=jax.device_put(matrices)), _copied(models, lams.shape[1])


@jax.jit
@jax.vmap
def _with_priors(lane: _Lane, theta: Array, lam: Array) -> Array:
    return lane.hessian + lane.penalty.smooth_hessian(theta, lam)


def _step(
    gradients: Callable[[Array], tall.Sums],
    lanes: _Lane,
    members: _Member,
    models: Factored,
    lams: Any,
    is_new: Any,
    headings: Any,
    settings: Settings,
) -> tuple[_Member, Factored]:
    members, models, trials = _propose(lanes, members, models, lams, is_new, headings, settings)
    return _judge(settings.tol, lanes, members, trials, *gradients(trials), lams, is_new), models


_compiled_step = jax.jit(_step, donate_argnames="models")


@partial(jax.jit, donate_argnames="models")
def _propose(
    lanes: _Lane,
    members: _Member,
    models: Factored,
    lams: Array,
    is_new: Array,
    headings: Array,
    settings: Settings,
) -> tuple[_Member, Factored, Array]:
    """Every member's next trial. Only those whose active set changes need to pivot."""
    foremost, members = jnp.argmin(members.lam, axis=1), jax.vmap(_relayed)(members, is_new, headings)
    trials, mended, slacks, stays = _for_each_member(partial(_plan, settings.tol), lanes, members, models, lams)
    problems = members, mended, lams, slacks

    def pivot(lane: _Lane, model: Factored, member: _Member, *problem: Array) -> tuple[Factored, Array]:
        return model.minimize(None, lane.penalty, member.theta, *(part / member.stiffness for part in problem))

    def pivot_in_turn(turn: Array, state: tuple[Factored, Array]) -> tuple[Factored, Array]:
        at = jnp.divmod(queue[turn], lams.shape[1])
        lane, own = jax.tree.map(lambda x: x[at[0]], lanes), jax.tree.map(lambda x: x[at], problems)
        # At a new lam the foremost member's tableau is fewer pivots away than its own.
        model = jax.tree.map(lambda x: x[at[0], jnp.where(is_new[at], foremost[at[0]], at[1])], state[0])
        return jax.tree.map(lambda x, new: x.at[at].set(new), state, pivot(lane, model, *own))

    if lanes.penalty.has_corners and settings.side_by_side:
        models, trials = _for_each_member(pivot, lanes, models, *problems)
    elif lanes.penalty.has_corners:
        queue = jnp.argsort((stays & ~is_new).ravel())
        models, trials = lax.fori_loop(0, jnp.sum(is_new | ~stays), pivot_in_turn, (models, trials))
    return members, models, trials


def _relayed(members: _Member, is_new: Array, headings: Array) -> _Member:
    """One lane's members, with each that has a new lam moved up to the foremost, as if by a step along its heading."""
    ahead = jax.tree.map(lambda part: part[jnp.argmin(members.lam)], members)

    def relay(own: _Member, is_new: Array, heading: Array) -> _Member:
        is_past = jnp.arange(3).reshape(3, *[1] * own.theta.ndim) > 0
        trail = ahead.theta - is_past * heading[0], ahead.point.gradient - is_past * heading[1]
        return selected(is_new, ahead._replace(trail=trail), own)

    return jax.vmap(relay)(members, is_new, headings)


def _plan(tol: Array, lane: _Lane, member: _Member, model: Factored, lam: Array) -> tuple[Array, ...]:
    """Newton's step if the active set stays as it is, the gradient and the slack for it, and whether the set stays."""
    penalty, theta, gradient = lane.penalty, member.theta, _mended_gradient(lane, member, lam)
    slack = aim(tol) / 8 * yardstick(member.point, penalty, theta, lam, tol)
    steepest, moving = penalty.steepest(theta, gradient, lam), penalty.moving(theta, lam)
    trial = theta + model.next_step(steepest) / member.stiffness
    inside = (trial > penalty.lower) & (trial < penalty.upper) & ((penalty.slopes(lam) == 0) | (trial * theta > 0))
    stays = jnp.where(moving, inside, jnp.abs(steepest) <= slack).all() & (model.tableau.swept == moving.ravel()).all()
    return trial, gradient, slack, stays


def _mended_gradient(lane: _Lane, member: _Member, lam: Array) -> Array:
    """The smooth part's gradient, plus the error that the lane's Hessian made in the `best_mix` of the last steps."""
    penalty, theta, (thetas, gradients) = lane.penalty, member.theta, member.trail
    gradients += jax.vmap(jax.grad(penalty.smooth), (0, None))(thetas, lam)
    steps, changes = (jnp.diff(trail.reshape(3, -1), axis=0) for trail in (thetas, gradients))
    residual = jnp.where(penalty.moving(theta, lam), penalty.steepest(theta, gradients[0], lam), 0).ravel()
    mix = best_mix(steps, changes, residual)
    return gradients[0] + (mix @ changes - member.stiffness * lane.times(mix @ steps)).reshape(theta.shape)


@jax.jit
def _judge(tol: Array, lanes: _Lane, *of_members: Any) -> _Member:
    return _for_each_member(partial(_judged, tol), lanes, *of_members)


def _judged(
    tol: Array, lane: _Lane, member: _Member, trial: Array, gradient: Array, terms: Array, lam: Array, is_new: Array
) -> _Member:
    """The member at ``trial`` if the objective is lower there, and otherwise where it was, but stiffer."""
    penalty, theta, step = lane.penalty, member.theta, trial - member.theta
    point = member.point._replace(gradient=gradient, terms=terms.sum())
    old, new = with_prior(member.point, penalty, theta, lam), with_prior(point, penalty, trial, lam)
    before, kkt = (strict_kkt(at, penalty, where, lam, tol) for at, where in ((old, theta), (new, trial)))
    kkt += runs_off(point.gradient, terms, penalty)
    change = estimated_change(old, new, penalty, theta, trial, lam)

    # The first step at a lam follows the path, which is not a typical direction.
    bends = jnp.vdot(new.gradient - old.gradient, step), lane.times(step.ravel()) @ step.ravel()
    stiffness = jnp.where(is_new, member.stiffness, stiffened(member.stiffness, *bends))
    trail = jax.tree.map(
        lambda past, now: jnp.concatenate([now[None], past[:-1]]), member.trail, (trial, point.gradient)
    )
    gain = jnp.nan_to_num(jnp.log10(before / kkt)).clip(0, 3)
    moved = _Member(lam, trial, point, trail, stiffness, kkt, gain)
    forgotten = _no_trail(theta, member.point.gradient)
    stayed = _Member(lam, theta, member.point, forgotten, RECOIL * member.stiffness, 1 + before, 0 * gain)
    return selected((kkt <= tol) | ((change <= 0) & (kkt < jnp.inf)), moved, stayed)
