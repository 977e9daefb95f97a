"""How much a fit follows its own data: degrees of freedom, and where each row would be predicted without itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxshrink.arrays import fetched, is_traced, local, stacked
from jaxshrink.solvers import bases
from jaxshrink.solvers.batching import in_turn, on_threads
from jaxshrink.solvers.designs import WORKSPACE, SparseColumns, class_gram, gram
from jaxshrink.solvers.implicit import active_columns
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.routes import DENSE, columns_apart, has_too_many_classes, is_wide_ridge
from jaxshrink.solvers.tableaus import inverse_cholesky

MOST_GROUPED = 512  # active columns of a very wide group lasso, past which its Hessians cost far more than its fits


class _Local(NamedTuple):
    """The objective's quadratic model at one fit, on the M parameters of its active columns."""

    rows: Rows
    eta: Array
    moving: Array  # (M,)
    information: Array  # (M, M), the loss's Hessian on the moving parameters
    root: Array  # (M, M), the Cholesky factor of the objective's


def degrees_of_freedom(rows: Rows, penalty: Penalty, thetas: Any, lams: Any, size: int) -> Any:
    """The effective number (R, L) of coefficients in ``thetas`` (R, L, ...), none of which has over ``size`` active.

    That is the trace of the hat matrix, less the intercept's share; or NaN if the Hessian is too large to form.
    """
    intercepts = ~penalty.pinned[0] * (max(rows.likelihood.eta_shape, default=1) - penalty.centred)
    if penalty.precision is None and penalty.curved is None and penalty.groups is None:
        if not is_traced(thetas) and lams.all():  # wide fits leave most columns on their kinks
            used = np.flatnonzero((thetas != 0).reshape(-1, thetas.shape[-1]).any(0) | (penalty.slopes(1) == 0))
            thetas, penalty = thetas[..., used], penalty.take(used)
        moving = _moving(penalty, thetas, lams)
        # Where all classes move, one shift of them changes nothing.
        trace = moving.sum((2, 3)) - penalty.centred * moving.all(2).sum(2)
    elif penalty.is_diagonal and not is_traced(thetas) and not isinstance(local(rows.columns), Array):
        trace = _traces(rows, penalty, thetas, lams)
    else:
        trace = _at_each_fit(_trace_of_hat, rows, penalty, thetas, lams, size)
    if trace is None:
        return np.full(thetas.shape[:2], np.nan, lams.dtype)
    return (trace - intercepts).clip(0).astype(lams.dtype)  # rounding may leave an empty fit's just below 0


def left_out(rows: Rows, penalty: Penalty, thetas: Any, lams: Any, size: int) -> tuple[Any, Any] | None:
    """Each row's linear predictor (R, L, [K,] n) after one Newton step without it, and its leverage (R, L, n).

    The step keeps the active set, so it is exact for ridge. Returns None if the Hessian is too large to form.
    """
    return _at_each_fit(_step_without, rows, penalty, thetas, lams, size)


def _is_too_large(rows: Rows, penalty: Penalty, columns: int) -> bool:
    """Whether a Hessian on that many ``columns`` is out of reach."""
    if penalty.groups is not None and len(penalty.lower) > DENSE and columns > MOST_GROUPED:
        return True
    return columns * max(rows.likelihood.eta_shape, default=1) > DENSE or has_too_many_classes(rows)


def _moving(penalty: Penalty, thetas: Any, lams: Any) -> Any:
    """`Penalty.moving` (R, L, K, m), with K = 1 where there are no classes."""
    return fetched(penalty.moving(thetas.reshape(*thetas.shape[:2], -1, thetas.shape[-1]), lams[:, None, None]))


@partial(jax.jit, static_argnums=3)
def _in_row_space(rows: Rows, penalty: Penalty, thetas: Array, n_apart: int) -> tuple[Array, Penalty, Array]:
    """Columns, a penalty and thetas that have the Hessians of a wide ridge, given its curvatures."""
    basis = bases.row_space(rows, penalty, jnp.zeros_like(penalty.lower), n_apart)
    return basis.rows.columns, basis.penalty, basis.to_new(thetas)


def _traces(rows: Rows, penalty: Penalty, fits: Any, lams: Any) -> Any:
    """`_trace_of_hat` at each active set's own size, which compiled code cannot take; or None."""
    columns, thetas, eps = local(rows.columns), fits, np.finfo(lams.dtype).eps
    if is_wide_ridge(rows, penalty):
        if _is_too_large(rows, penalty, (n_apart := columns_apart(rows, penalty)) + len(rows.weights)):
            return None
        columns, penalty, thetas = fetched(_in_row_space(rows, penalty, fits, n_apart))
    moving = _moving(penalty, thetas, lams)
    used, most = moving.any((0, 1, 2)), int(moving.any(2).sum(-1).max())
    if _is_too_large(rows, penalty, most):
        return None
    is_shared = rows.likelihood.least_squares and 0 < used.sum() <= DENSE
    shared = gram(columns if used.all() else columns[used], rows.weights) if is_shared else None

    def information(at: tuple[int, ...], active: np.ndarray, among: np.ndarray) -> np.ndarray:
        if shared is None:
            curvatures = rows.for_response(rows.y[at[0]]).visible_curvatures(fits[at])
            matrix = class_gram(columns if active.all() else columns[active], curvatures)
            return matrix if among.all() else matrix[among][:, among]
        return shared[active[used]][:, active[used]]

    def trace(at: tuple[int, ...]) -> Any:
        lam, active, column = lams[at[1]], moving[at].any(0), np.nonzero(moving[at])[1]
        if not active.any():
            return 0
        among = moving[at][:, active].ravel()  # of the active columns' parameters in all classes
        # A tie may leave it singular. So does a shift of all classes, which is held here and then not counted.
        matrix, adrift = information(at, active, among), penalty.adrift(lam)
        held = lam * penalty.diagonal()[column] + 8 * eps * matrix.diagonal()
        matrix[np.diag_indices(len(held))] += held
        if adrift.any():
            matrix += adrift[column] & (column == column[:, None])
        if penalty.groups is None:
            whitener = inverse_cholesky(matrix)
            return len(held) - np.einsum("ij,ij->j", whitener, whitener) @ held - adrift.sum()
        bend = penalty.take(active).rough_hessian(thetas[at][..., active], lam)[among][:, among]
        whitener = inverse_cholesky(matrix + bend)
        return len(held) - np.vdot(whitener.T @ whitener, bend + np.diag(held)) - adrift.sum()

    # SciPy factors on one thread at a time, so threads pay only beside products, and each of those copies the rows.
    has_products = isinstance(columns, np.ndarray) and not is_shared and most * len(rows.weights) < WORKSPACE
    is_worthwhile = most > 64 and (has_products or penalty.groups is not None)
    return np.reshape(list(on_threads(trace, list(np.ndindex(thetas.shape[:2])), is_worthwhile)), thetas.shape[:2])


def _trace_of_hat(local: _Local) -> Array:
    return jnp.trace(cho_solve((local.root, True), local.information))


def _step_without(local: _Local) -> tuple[Array, Array]:
    rows, eta = local.rows, local.eta
    classes, n = eta.size // eta.shape[-1], eta.shape[-1]
    inverse = solve_triangular(local.root, jnp.diag(local.moving).astype(eta.dtype), lower=True)
    whitened = inverse.reshape(len(inverse), classes, -1) @ rows.columns
    variance = jnp.einsum("akn,aln->nkl", whitened, whitened)  # of each row's linear predictors
    hat = rows.curvatures(eta).reshape(classes, classes, n).transpose(2, 0, 1) @ variance
    slopes, rest = rows.slopes(eta).reshape(classes, n).T[..., None], jnp.eye(classes, dtype=eta.dtype) - hat
    step = variance @ (slopes / rest if classes == 1 else jnp.linalg.solve(rest, slopes))
    return eta + step[..., 0].T.reshape(eta.shape), jnp.trace(hat, axis1=1, axis2=2)


def _at_each_fit(
    function: Callable[[_Local], Any], rows: Rows, penalty: Penalty, thetas: Any, lams: Any, size: int
) -> Any:
    n_apart = columns_apart(rows, penalty) if is_wide_ridge(rows, penalty) else 0
    if penalty.l1 is not None and penalty.is_diagonal and not is_traced(thetas):
        by_class = (penalty.norms(thetas) != 0).reshape(*thetas.shape[:2], -1, thetas.shape[-1])
        used = by_class.any(2) | penalty.unpenalized(1.0)
        size = min(size, max(64, 1 << int(used.sum(-1).max()).bit_length()))
        if penalty.groups is not None and _is_too_large(rows, penalty, size):
            return None
        if isinstance(rows.columns, SparseColumns):  # compiled code cannot pick these, so all fits get the same ones
            chosen = np.flatnonzero(used.any((0, 1)) | (np.arange(used.shape[-1]) == 0))
            rows, penalty, thetas, size = rows.take(chosen), penalty.take(chosen), thetas[..., chosen], len(chosen)
    if _is_too_large(rows, penalty, n_apart + len(rows.weights) if n_apart else size):
        return None

    def of_response(own: tuple[Array, Array]) -> Any:
        return _along_path(function, rows.for_response(own[0]), penalty, own[1], lams, size, n_apart)

    if is_traced(thetas):
        return in_turn(of_response, (rows.y, thetas))
    return stacked([fetched(of_response(own)) for own in zip(rows.y, thetas, strict=True)])


@partial(jax.jit, static_argnums=(0, 5, 6))
def _along_path(
    function: Callable[[_Local], Any], rows: Rows, penalty: Penalty, thetas: Array, lams: Array, size: int, n_apart: int
) -> Any:
    etas = rows.eta(thetas)
    if n_apart:
        columns, penalty, thetas = _in_row_space(rows, penalty, thetas, n_apart)
        rows, size = rows._replace(columns=columns), len(penalty.lower)
    m = len(penalty.lower)
    shared = rows.moments().gram if rows.likelihood.least_squares and m <= min(DENSE, 4 * size) else None

    def at_fit(fit: tuple[Array, Array, Array]) -> Any:
        theta, eta, lam = fit
        chosen = active_columns(penalty, theta, size) if size < m else slice(None)
        own, active = (rows.take(chosen), penalty.take(chosen)) if size < m else (rows, penalty)
        theta = theta[..., chosen]
        information = own.hessian_at(eta) if shared is None else shared[chosen][:, chosen]
        precision = active.smooth_hessian(theta, lam)
        if active.groups is not None:
            precision += active.rough_hessian(theta, lam)
        moving = active.moving(theta, lam).ravel()
        information = jnp.where(moving & moving[:, None], information, 0)
        total = information + jnp.where(moving & moving[:, None], precision, jnp.diag(~moving))
        total += jnp.diag(8 * jnp.finfo(total.dtype).eps * jnp.diagonal(total))  # a tie may leave it singular
        return function(_Local(own, eta, moving, information, jnp.linalg.cholesky(total)))

    return in_turn(jax.checkpoint(at_fit), (thetas, etas, lams))
