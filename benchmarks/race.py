"""Cross-validation by jaxshrink and by R's cv.glmnet on the same data, lams and folds, with the accuracy of both.

    python benchmarks/race.py [--seed N] [--repeats N] [WORKLOAD ...]

Each workload runs in a fresh process, so its first call includes all compilation. After that the two sides take turns,
and each is given its least time. Needs Rscript with glmnet, on PATH or named by $RSCRIPT.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

import jaxshrink as js

FAMILIES = {
    "gaussian": (js.Gaussian(), lambda eta: eta),
    "binomial": (js.Binomial(), expit),
    "poisson": (js.Poisson(), np.exp),
}


class Workload(NamedTuple):
    family: str
    rows: int
    columns: int
    depth: float  # the last lam over the first
    l1_ratio: float = 1.0


WORKLOADS = {
    "gaussian_small": Workload("gaussian", 1_000, 100, 1e-3),
    "gaussian_tall": Workload("gaussian", 20_000, 500, 1e-3),
    "gaussian_wide": Workload("gaussian", 500, 20_000, 1e-2),
    "logistic_tall": Workload("binomial", 20_000, 200, 1e-3),
    "logistic_wide": Workload("binomial", 500, 10_000, 5e-2),
    "gaussian_square": Workload("gaussian", 1_000, 1_000, 1e-3),
    "elastic_net": Workload("gaussian", 10_000, 300, 1e-3, l1_ratio=0.5),
    "ridge": Workload("gaussian", 10_000, 300, 1e-4, l1_ratio=0.0),
    "poisson": Workload("poisson", 10_000, 100, 1e-3),
}


def simulate(workload: Workload, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X with all correlations 0.5, y from effects that alternate in sign and die away, and 100 lams."""
    rng, (family, n, p, depth, l1_ratio) = np.random.default_rng(seed), workload
    X = rng.standard_normal((n, p)) + rng.standard_normal((n, 1))
    eta = X @ (-np.exp(-0.1)) ** np.arange(p)
    eta = (eta - eta.mean()) / eta.std()
    if family == "gaussian":
        y = 3 * eta + rng.standard_normal(n)
        y /= y.std()  # glmnet divides the ridge part of its penalty by this
    else:
        y = rng.binomial(1, expit(3 * eta)) if family == "binomial" else rng.poisson(np.exp(eta))
    entry = np.abs((y - y.mean()) @ X / X.std(0)).max()
    return X, y.astype(float), entry / max(l1_ratio, 0.01) * np.geomspace(1, depth, 100)


def violation(workload: Workload, X: np.ndarray, y: np.ndarray, lams: np.ndarray, params: np.ndarray) -> float:
    """The worst breach of the optimality conditions, over lam, by ``params`` (L, 1 + p) with the intercept first."""
    lams, u = lams[: len(params), None], params[:, 1:] * X.std(0)
    residuals = y - FAMILIES[workload.family][1](params[:, :1] + params[:, 1:] @ X.T)
    pull = residuals @ ((X - X.mean(0)) / X.std(0)) / lams - (1 - workload.l1_ratio) * u
    excess = np.abs(pull - workload.l1_ratio * np.sign(u)) - workload.l1_ratio * (u == 0)
    return max(excess.max(), np.abs(residuals.sum(1, keepdims=True) / lams).max())


def run_glmnet(workload: Workload, **arrays: np.ndarray) -> tuple[float, np.ndarray]:
    """Its seconds, and its fits on all rows."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            values.astype(float).tofile(Path(folder, name))
        script = [os.environ.get("RSCRIPT", "Rscript"), Path(__file__).resolve().with_name("glmnet.R")]
        seconds = subprocess.check_output([*script, workload.family, str(workload.l1_ratio)], cwd=folder)
        return float(seconds), np.fromfile(Path(folder, "params")).reshape(-1, 1 + workload.columns)


def race(name: str, seed: int, repeats: int) -> str:
    """One row of the table."""
    workload = WORKLOADS[name]
    (X, y, lams), folds = simulate(workload, seed), np.arange(workload.rows) % 10
    prior = {0: js.GaussianPrior(), 1: js.LaplacePrior()}.get(workload.l1_ratio, js.ElasticNetPrior(workload.l1_ratio))

    def run_ours() -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        path = js.cross_validate(X, y, FAMILIES[workload.family][0], prior, lams=lams, folds=folds).path
        return time.perf_counter() - start, np.column_stack([path.intercept, path.coef])

    first, _ = run_ours()
    turns = [(run_ours(), run_glmnet(workload, X=X, y=y, lams=lams, folds=folds)) for _ in range(repeats)]
    (ours, our_fits), (theirs, their_fits) = (min(side, key=lambda run: run[0]) for side in zip(*turns, strict=True))
    accuracy = (f"{violation(workload, X, y, lams, fits):.0e}" for fits in (our_fits, their_fits))
    cells = (
        f"`{name}`",
        f"{workload.rows:,} x {workload.columns:,}",
        f"{theirs:.3g}",
        f"{ours:.2g}",
        f"{theirs / ours:.1f}",
    )
    return "| " + " | ".join([*cells, f"{first:.2g}", *accuracy]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    options = parser.parse_args()
    print("| workload | shape | cv.glmnet, s | jaxshrink, s | ratio | first call, s | our violation | glmnet's |")
    print("|---|---|" + "--:|" * 6)
    for name in options.workloads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(race, name, options.seed, options.repeats).result(), flush=True)


if __name__ == "__main__":
    main()
