"""The soak's random problems. Nothing here comes from the package."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, softmax

CLASSES, FOLDS = 3, 3
SIZE, POWER = 1.5, 1.4  # of the negative binomial and of the Tweedie
BINARY = "logit", "probit", "cloglog"
FAMILIES = "gaussian", *BINARY, "multinomial", "poisson", "negative_binomial", "gamma", "tweedie"
L1_RATIOS = {"none": 0.0, "ridge": 0.0, "net": 0.5, "lasso": 1.0, "group": 1.0}

# The least and most rows and columns. Each range is padded to one shape, and so shares compiled code.
SHAPES = {
    "narrow": ((5, 128), (1, 15)),
    "middling": ((5, 128), (32, 63)),
    "wide": ((5, 128), (448, 511)),
    "widest": ((60, 60), (2100, 2100)),
    "tall": ((6000, 6000), (90, 90)),
    "long_wide": ((150, 256), (580, 639)),
    "long_square": ((260, 512), (170, 255)),
}
LAMS = dict.fromkeys(SHAPES, 5) | {"long_wide": 30, "long_square": 30}  # some routes are only for longer grids


class Kind(NamedTuple):
    """All that decides which code is compiled."""

    route: str  # "dense", "sparse", "folds" or "jit"
    shape: str
    prior: str
    family: str
    non_negative: bool = False


def _kinds() -> list[Kind]:
    """One entry for each seed of a round. Compiling is half of the cost, so not every combination is here."""
    usual = "gaussian", "logit", "poisson"
    menu = [  # the number of seeds for each combination, then the choices for each field of a kind
        (11, "dense", "narrow", ("none", "lasso"), FAMILIES),
        (11, "dense", "narrow", ("ridge", "net"), (*usual, "multinomial", "gamma")),
        (6, "dense", "narrow", ("group",), (*usual, "multinomial")),
        (6, "dense", "middling", ("lasso",), (*usual, "cloglog", "tweedie")),
        (6, "dense", "middling", ("none", "net"), ("gaussian", "probit")),
        (2, "dense", "middling", ("group",), ("gaussian",)),
        (3, "dense", "wide", ("lasso", "ridge"), usual),
        (1, "dense", "wide", ("net",), ("gaussian",)),
        (1, "dense", "wide", ("lasso",), ("multinomial",)),
        (1, "dense", "widest", ("group",), ("gaussian",)),
        (1, "dense", "tall", ("lasso",), ("gaussian", "poisson")),
        (1, "dense", "long_wide", ("lasso", "net"), usual),
        (1, "dense", "long_square", ("lasso", "net"), ("logit", "poisson")),
        (1, "folds", "tall", ("lasso", "ridge"), ("logit",)),
        (8, "folds", "narrow", ("lasso", "ridge"), usual),
        (2, "folds", "wide", ("lasso",), ("gaussian", "logit")),
        (8, "sparse", "narrow", ("none", "lasso"), ("gaussian", "logit")),
        (1, "sparse", "wide", ("lasso",), ("logit",)),
        (8, "jit", "narrow", ("none", "lasso"), usual),
        (8, "jit", "narrow", ("ridge",), ("gaussian", "multinomial")),
        (2, "jit", "wide", ("lasso",), ("gaussian", "logit")),
    ]
    kinds = [
        Kind(route, shape, prior, family)
        for count, route, shape, priors, families in menu
        for prior in priors
        for family in families * count
    ]
    return kinds + [Kind("dense", "narrow", "lasso", family, non_negative=True) for family in usual * 8]


KINDS = _kinds()


class Trial(NamedTuple):
    kind: Kind
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    intercept: bool
    groups: np.ndarray  # (p,); each column has its own unless the prior is the group lasso
    factor: np.ndarray  # one for each group
    lams: np.ndarray | None  # None for the default grid
    folds: np.ndarray


def kind_of(seed: int) -> Kind:
    return KINDS[seed * 7919 % len(KINDS)]  # a prime stride, so that a short run has a fair sample


def score(family: str, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The derivative of each row's log-likelihood in ``eta``. Both are (n, K), with K = 1 unless multinomial."""
    match family:
        case "gaussian":
            return y - eta
        case "logit":
            return y / (1 + np.exp(eta)) - (1 - y) / (1 + np.exp(-eta))
        case "probit":
            towards = ((2 * y - 1) * eta).astype(float)
            return (2 * y - 1) * np.exp(-(towards**2) / 2 - log_ndtr(towards)) / np.sqrt(2 * np.pi)
        case "cloglog":
            hazard = np.exp(np.clip(eta, -700, 700))
            return np.where(y == 1, hazard / np.expm1(hazard), -hazard)
        case "multinomial":
            return (y == np.arange(CLASSES)) - softmax(eta, axis=1)
        case "poisson":
            return y - np.exp(eta)
        case "negative_binomial":
            return SIZE * (y - np.exp(eta)) / (SIZE + np.exp(eta))
        case "gamma":
            return y * np.exp(-eta) - 1
        case _:
            return np.where(y > 0, y * np.exp((1 - POWER) * eta), 0) - np.exp((2 - POWER) * eta)


def standardized(X: np.ndarray, weights: np.ndarray, intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """The columns on the rows that have weight, with 0 for a constant one, and their sds; in extended precision."""
    X, weights = X[weights > 0].astype(np.longdouble), weights[weights > 0].astype(np.longdouble)
    if intercept:
        X -= X[0]
        X -= weights @ X / weights.sum()
    sd = np.sqrt(weights @ X**2 / weights.sum())
    return X / np.where(sd > 0, sd, 1), sd


def _columns(rng: np.random.Generator, n: int, p: int, sparse: bool) -> np.ndarray:
    """Correlated, chained, discrete or heavy-tailed columns, some of them redundant."""
    X = rng.normal(size=(n, p))
    match rng.integers(6):
        case 1:
            X += 10 ** rng.uniform(0, 2) * rng.normal(size=(n, 1))
        case 2:
            X = X.cumsum(axis=1)
        case 3:
            X = (rng.random((n, p)) < rng.uniform(0.03, 0.5)).astype(float)
        case 4:
            X = rng.standard_t(1.5, size=(n, p))
        case 5:
            X = rng.poisson(1, size=(n, p)).astype(float)
    if sparse:
        X *= rng.random((n, p)) < rng.uniform(0.05, 0.5)
    if p > 3 and rng.random() < 0.3:
        a, b, c = rng.choice(p, 3, replace=False)
        X[:, a] = [X[:, b], -2 * X[:, b], X[:, b] + X[:, c], np.full(n, 0.1)][rng.integers(4)]
    return X


def _response(rng: np.random.Generator, family: str, X: np.ndarray) -> np.ndarray:
    """Responses with a signal from faint to overwhelming."""
    n, p = X.shape
    signals = (X - X.mean(0)) @ (rng.normal(size=(p, CLASSES)) * (rng.random((p, 1)) < max(0.3, 1 / p)))
    signals *= 10 ** rng.uniform(-1, 1) / (signals.std() or 1)
    signal = signals[:, 0]
    if family == "gaussian":
        level = 10 ** rng.uniform(0, 6) * (rng.random() < 0.2)
        return (level + signal + rng.normal(size=n) * 10 ** rng.uniform(-4, 0)) * 10 ** rng.uniform(-6, 6)
    if family in BINARY:
        return (signal + rng.normal() + rng.logistic(size=n) > 0).astype(float)
    if family == "multinomial":  # the first rows, which always have weight, show every class
        return np.append(np.arange(CLASSES), np.argmax(signals + rng.gumbel(size=signals.shape), axis=1)[CLASSES:])
    mean = np.exp(np.clip(signal, -20, 5) + rng.uniform(-2, 6))
    if family == "poisson":
        return rng.poisson(mean).astype(float)
    if family == "negative_binomial":
        return rng.poisson(mean * rng.gamma(SIZE, 1 / SIZE, n)).astype(float)
    shape = rng.uniform(0.5, 5) if family == "gamma" else rng.poisson(mean ** (2 - POWER))
    return rng.gamma(shape, mean if family == "gamma" else mean ** (POWER - 1), n) * 10 ** rng.uniform(-4, 4)


def _lams(rng: np.random.Generator, trial: Trial) -> np.ndarray:
    """A grid with uneven steps, from about the empty model to nearly no shrinkage."""
    family, kept = trial.kind.family, trial.weights > 0
    Z, y, weights = standardized(trial.X, trial.weights, trial.intercept)[0], trial.y[kept], trial.weights[kept]
    level = np.average(y, weights=weights) * trial.intercept
    level = level if family == "gaussian" else 0 if family in (*BINARY, "multinomial") else np.log(level or 1)
    if trial.kind.prior == "ridge":
        top, depth = 100 * weights.sum(), 7.0
    else:
        pull = weights[:, None] * score(family, level + trial.offset[kept, None], y[:, None])
        top, depth = float(np.abs(Z.T @ pull).max()) or 1.0, 4 if len(Z) > Z.shape[1] else 2.5
    return top * 10 ** -np.sort(rng.uniform(0, depth, LAMS[trial.kind.shape]))


def draw(seed: int) -> Trial:
    rng, kind = np.random.default_rng(seed), kind_of(seed)
    rows, columns = SHAPES[kind.shape]
    n, p = rng.integers(*rows, endpoint=True), rng.integers(*columns, endpoint=True)
    # Traced and sparse problems, held-out rows and groups are not padded.
    n = min(rows[1], 60) if kind.route != "dense" and kind.shape != "tall" else n
    p = columns[1] if kind.route != "dense" or kind.prior == "group" else p
    intercept = kind.route == "jit" or rng.random() > 0.15

    X = _columns(rng, n, p, kind.route == "sparse")
    y = _response(rng, kind.family, X)
    if rng.random() < 0.25:  # with no intercept, distant means would only make the columns collinear
        X += np.round(10 ** rng.uniform(0, 8 if intercept else 2, p)) * (rng.random(p) < 0.3)
    X *= 2.0 ** rng.integers(-30, 30, p) if rng.random() < 0.5 else 1
    weights = [np.ones(n), rng.integers(0, 4, n) + (np.arange(n) < 3), 10 ** rng.uniform(-2, 2, n)][rng.integers(3)]
    offset = rng.normal(size=n) * (rng.random() < 0.3) * (y.std() if kind.family == "gaussian" else 1)

    groups = np.sqrt(2 * np.arange(p)).astype(int) if kind.prior == "group" else np.arange(p)
    factor = rng.uniform(0.3, 3, groups[-1] + 1) if rng.random() < 0.3 else np.ones(groups[-1] + 1)
    factor[:2] *= rng.random() > 0.15
    weights, factor = weights * 10 ** rng.uniform(-3, 3), factor * (kind.prior != "none")
    trial = Trial(kind, X, y, weights, offset, intercept, groups, factor, None, np.arange(n) % FOLDS)
    has_default_grid = kind.route == "dense" and rng.random() < (0.5 if kind.shape == "narrow" else 0.1)
    return trial if has_default_grid and kind.shape != "tall" else trial._replace(lams=_lams(rng, trial))
