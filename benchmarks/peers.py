"""adelie, skglm and scikit-learn on a race's problems, at their default tolerances.

None of them cross-validates every model on given lams and folds, so each fits a path on all rows and one for each
fold. Only that is timed: standardising and scoring are given to them free. race.py runs this file as a script, since
adelie needs an older NumPy than JAX does, and so an interpreter of its own.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from timing import least, timed
from workloads import Problem, moments, stacked, violation

GRACE = 2.0  # seconds that the path on all rows may take whatever the limit, so that its accuracy is known

Coefficients = tuple[Any, Any]  # the intercepts (L, ...) and the others (L, p, ...)


def adelie(family: str, l1_ratio: float, X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> Coefficients:
    import adelie as ad

    glm = getattr(ad.glm, family)(y)
    state = ad.grpnet(X, glm, alpha=l1_ratio, lmda_path=lams / len(y), early_exit=False, progress_bar=False)
    if len(state.lmdas) < len(lams):  # it keeps any exception to itself, that of the time limit too
        raise TimeoutError
    return state.intercepts, state.betas.toarray()


def skglm(family: str, l1_ratio: float, X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> Coefficients:
    from skglm import datafits, penalties, solvers

    datafit = {"gaussian": datafits.Quadratic, "binomial": datafits.Logistic, "poisson": datafits.Poisson}[family]()
    solver = solvers.AndersonCD() if family == "gaussian" else solvers.ProxNewton()
    y = 2 * y - 1 if family == "binomial" else y
    params, eta, path = np.zeros(X.shape[1] + 1), np.zeros(len(y)), np.empty((len(lams), X.shape[1] + 1))
    for i, lam in enumerate(lams):  # the solver updates params and eta in place, which starts the next lam warm
        path[i] = solver.solve(X, y, datafit, penalties.L1_plus_L2(lam / len(y), l1_ratio), params, eta)[0]
    return path[:, -1], path[:, :-1]


def scikit_learn(family: str, l1_ratio: float, X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> Coefficients:
    from sklearn.linear_model import LogisticRegression, Ridge, enet_path

    if family == "gaussian" and l1_ratio == 0:  # a copy of y for each lam lets them share one Gram matrix
        ridge = Ridge(alpha=lams).fit(X, np.tile(y[:, None], len(lams)))
        return ridge.intercept_, ridge.coef_
    if family == "gaussian":
        coef = enet_path(X, y - y.mean(), l1_ratio=l1_ratio, alphas=lams / len(y))[1]
        return np.full(len(lams), y.mean()), coef.T
    # saga is its one solver for an L1 penalty that leaves the intercept free, and it reads by rows.
    model, X = LogisticRegression(l1_ratio=l1_ratio, solver="saga", warm_start=True), np.ascontiguousarray(X)
    intercepts, coefs = [], []
    for lam in lams:
        model.set_params(C=1 / lam).fit(X, y)
        intercepts.append(model.intercept_.copy())
        coefs.append(model.coef_.T.copy())
    return intercepts, coefs


PEERS = {"adelie": adelie, "skglm": skglm, "scikit-learn": scikit_learn}
# adelie's multinomial penalty groups each column's classes, which is another model.
UNSUPPORTED = {("adelie", "multinomial"), ("skglm", "multinomial"), ("scikit-learn", "poisson")}


def race(peer: str, problem: Problem, limit: float) -> dict[str, float]:
    """Its ``seconds``, infinite if over ``limit``; and its ``violation``, if it finished the path on all rows."""
    family, l1_ratio, X, y, lams, folds = problem
    everything, paths = np.ones(len(y), bool), list[np.ndarray]()

    def run() -> float:
        spent = 0.0
        for rows in [everything, *([] if folds is None else [folds != fold for fold in np.unique(folds)])]:
            mean, sd = moments(X, 1.0 * rows)
            arguments = family, l1_ratio, np.asfortranarray((X[rows] - mean) / sd), y[rows], lams * rows.mean()
            seconds, fits = within(limit - spent if paths else max(limit, GRACE), PEERS[peer], *arguments)
            if fits and not paths:
                paths.append(params := stacked(*fits))
                params[:, 1:] /= sd[:, None]
                params[:, 0] -= mean @ params[:, 1:]
            if (spent := spent + seconds) >= limit:
                return math.inf
        return spent

    mean, sd = moments(X[:, :5], 1.0 * everything)
    PEERS[peer](family, l1_ratio, np.asfortranarray((X[:, :5] - mean) / sd), y, lams[::20])  # loads and compiles
    return {"seconds": least(run)} | ({"violation": violation(problem, paths[0])} if paths else {})


def within(limit: float, function: Any, *arguments: Any) -> tuple[float, Any]:
    """The seconds and the result of a call, or infinity and None if it is stopped at ``limit``."""

    def stop(*_: Any) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, limit)
        return timed(lambda: function(*arguments))
    except (TimeoutError, SystemError):  # Numba passes on an exception from a signal as a SystemError
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            raise
        return math.inf, None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_peer(peer: str, jobs: Iterable[tuple[str, Problem, float]]) -> dict[str, dict[str, float]]:
    """`race` on each named problem with its limit, all in one other process so that skglm compiles only once."""
    python = os.environ.get("ADELIE_PYTHON", sys.executable) if peer == "adelie" else sys.executable
    with tempfile.TemporaryDirectory() as folder:
        for name, problem, limit in jobs:
            if (peer, problem.family) not in UNSUPPORTED:
                given = {field: value for field, value in problem._asdict().items() if value is not None}
                np.savez(Path(folder, name), limit=limit, **given)
        if subprocess.run([python, __file__, peer, folder]).returncode:
            print(f"{peer} failed, so some of its results are left out.", file=sys.stderr)
        return {file.stem: json.loads(file.read_text()) for file in Path(folder).glob("*.json")}


def main(peer: str, folder: str) -> None:
    warnings.simplefilter("ignore")  # the violation tells whether it converged
    logging.disable()
    for file in sorted(Path(folder).glob("*.npz")):
        with np.load(file) as saved:
            family, l1_ratio, limit = (saved[name].item() for name in ("family", "l1_ratio", "limit"))
            problem = Problem(family, l1_ratio, saved["X"], saved["y"], saved["lams"], saved.get("folds"))
        result = race(peer, problem, limit)
        file.with_suffix(".json").write_text(json.dumps(result))
        print(file.stem, peer, result, file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
