"""Whether a problem has an answer, and whether a fit is it. Nothing here comes from the package."""

import numpy as np
from scipy.optimize import linprog
from soak_problems import BINARY, CLASSES, L1_RATIOS, Trial, score, standardized

TOLERANCE = 2e-6  # twice the package's default
ROUNDING = 1e-14


def has_estimate(trial: Trial) -> bool | None:
    """Whether the free columns are independent and no direction in them improves the fit for ever; None if moot."""
    (Z, sd), y = standardized(trial.X, trial.weights, trial.intercept), trial.y[trial.weights > 0]
    free = (sd > 0) & (trial.factor[trial.groups] == 0)
    A = np.column_stack([np.ones((len(y), int(trial.intercept))), Z[:, free]]).astype(float)
    if not A.size:
        return True
    # Columns that differ by little more than the rounding of their entries may be called dependent, or not.
    least = np.linalg.svd(A, compute_uv=False)[-1] / np.sqrt(len(A)) * (len(A) >= A.shape[1])
    if least < 1e-12 * np.max(np.abs(trial.X[:, free]).max(0) / sd[free], initial=1):
        return None if trial.kind.non_negative or least > 1e-14 else False
    lows = np.append([-1] * trial.intercept, np.full(free.sum(), 0 if trial.kind.non_negative else -1))
    return not _recedes(trial.kind.family, A, y, lows)


def _recedes(family: str, A: np.ndarray, y: np.ndarray, lows: np.ndarray) -> bool:
    """Whether some direction, no lower than ``lows``, makes a row more likely for ever and none less."""
    if family == "multinomial":
        leads = np.eye(CLASSES)[y][:, None] - np.eye(CLASSES)  # of each row's class over every class
        gains = np.einsum("nkl,nq->nklq", leads, A).reshape(len(A) * CLASSES, -1)
        level, lows = gains[:0], np.tile(lows, CLASSES)
    else:
        side = 2 * y - 1 if family in BINARY else -1.0 * ((y == 0) & (family != "gaussian"))
        gains, level = (A * side[:, None])[side != 0], A[side == 0]
    if not len(gains):
        return False
    bounds = [(low, 1) for low in lows]
    return bool(-linprog(-gains.sum(0), -gains, np.zeros(len(gains)), level, np.zeros(len(level)), bounds).fun > 1e-7)


def are_optimal(trial: Trial, fits: list[tuple[float, np.ndarray, np.ndarray]]) -> bool:
    """Whether each ``(lam, coef, intercept)`` meets the optimality conditions, to the tolerance and rounding."""
    (Z, sd), kept, kind = standardized(trial.X, trial.weights, trial.intercept), trial.weights > 0, trial.kind
    X = trial.X[kept].astype(np.longdouble)
    y, weights, offset = (column[kept, None] for column in (trial.y, trial.weights, trial.offset))
    ratio, groups = L1_RATIOS[kind.prior], trial.groups
    factor = (trial.factor * np.sqrt(np.bincount(groups)))[groups, None]

    def norms(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.add.reduceat(values**2, np.unique(groups, return_index=True)[1]))[groups]

    def is_optimal(lam: float, coef: np.ndarray, intercept: np.ndarray) -> bool:
        coef = coef.reshape(len(sd), -1)
        if (kind.non_negative and (coef < 0).any()) or coef[sd == 0].any() or (not trial.intercept and intercept.any()):
            return False
        eta, u, l1 = intercept + X @ coef + offset, coef * sd[:, None], lam * ratio * factor
        residual = weights * score(kind.family, eta, y)
        pull = Z.T @ residual - lam * (1 - ratio) * factor * u
        at_zero = np.maximum((pull if kind.non_negative else norms(pull)) - l1, 0)
        breach = np.where(norms(u) == 0, at_zero, np.abs(pull - l1 * u / norms(u)))
        worst = np.max([breach.max(), np.abs(residual.sum(0)).max() * trial.intercept])

        # What the rounding of each linear predictor does to its row's score.
        error = ROUNDING * (1 + abs(intercept) + np.abs(X) @ np.abs(coef) + np.abs(u).sum(0) + np.abs(offset))
        nudge = np.eye(1, eta.shape[1]) * 1e-4 * (1 + np.abs(eta) * (kind.family == "gaussian"))
        slope = np.abs(weights * score(kind.family, eta + nudge, y) - residual) / nudge.max(1, keepdims=True)
        terms = np.abs(residual).sum()
        return bool(worst <= TOLERANCE * (min(lam, terms) if l1.any() else terms) + np.sum(slope * error) < np.inf)

    return all(is_optimal(*fit) for fit in fits)
