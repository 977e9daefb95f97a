"""Time and peak memory on large problems, each in a fresh process and beside its target, with the answer checked.

    python benchmarks/scale.py [--shrink FACTOR] [JOB ...]

Memory is the whole process's, the data included. Needs Linux, about 8 GB, 2 GB of temporary disk, and for the sparse
jobs Rscript with glmnet, on PATH or named by $RSCRIPT. The targets are for the full sizes.
"""

import argparse
import resource
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import workloads
from contestants import model, run_glmnet
from timing import in_fresh_process, least, timed
from workloads import WORKLOADS, Problem, posed, stacked, violation

import jaxshrink as js

GB = 1e9
TOLERANCE = 2e-6


class Figure(NamedTuple):
    what: str
    value: float
    most: float | None = None

    @property
    def missed(self) -> bool:
        return self.most is not None and not self.value <= self.most


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GB


def validate(problem: Problem) -> js.CrossValidation:
    return js.cross_validate(problem.X, problem.y, *model(problem), lams=problem.lams, folds=problem.folds)


def audit(problem: Problem, result: js.CrossValidation) -> list[Figure]:
    """Check the whole path on all rows and, at the chosen lam, each fold's fit and the held-out deviance."""
    family, _, X, y, lams, folds = problem
    worst, eta = [violation(problem, stacked(result.path.intercept, result.path.coef))], np.empty(len(y))
    best = [int(result.index_min)]
    for fold in range(workloads.FOLDS):
        held = np.asarray(folds) == fold
        intercept, coef = result.fold_intercept[fold, best], result.fold_coef[fold, best]
        worst.append(violation(problem._replace(lams=lams[best]), stacked(intercept, coef), ~held))
        eta[held] = (intercept + X @ coef[0])[held]
    deviance = (y - eta) ** 2 if family == "gaussian" else 2 * (np.logaddexp(0, eta) - y * eta)
    error = abs(result.mean[best[0]] / deviance.mean() - 1)
    return [Figure("violation", float(np.max(worst)), TOLERANCE), Figure("error of the curve", error, TOLERANCE)]


def tall(n: int, shrink: float) -> list[Figure]:
    problem = workloads.simulate(WORKLOADS["gaussian_tall"]._replace(rows=int(n / shrink)), 0)
    first = timed(lambda: validate(problem))[0]
    seconds, result = timed(lambda: validate(problem))
    if n < 100_000:  # noise in the short run would flatter the ratio
        seconds = least(lambda: timed(lambda: validate(problem))[0])
    memory = Figure("GB", peak_memory(), 2 * problem.X.nbytes / GB + 1)
    return [Figure("seconds", seconds), Figure("first call", first), memory, *audit(problem, result)]


def rows(shrink: float) -> list[Figure]:
    """A cross-validated lasso on 200,000 x 500, against the same on 20,000 rows."""
    (base, *_), many = (in_fresh_process(tall, n, shrink) for n in (20_000, 200_000))
    return [Figure("seconds on a tenth", base.value), Figure("ratio", many[0].value / base.value, 12), *many]


def logistic_rows(shrink: float) -> list[Figure]:
    """A cross-validated logistic lasso on 200,000 x 500, at 10 lams down to 0.1 of the first."""
    rng = np.random.default_rng(0)
    X = workloads.design("correlated", int(200_000 / shrink), 500, rng)
    y = workloads.response("binomial", X @ (-np.exp(-0.1)) ** np.arange(500)[:, None], rng)
    problem = posed("binomial", X, y, 0.1, count=10)
    seconds, result = timed(lambda: validate(problem))
    return [Figure("seconds", seconds), Figure("GB", peak_memory(), 2 * X.nbytes / GB + 1), *audit(problem, result)]


def responses(shrink: float) -> list[Figure]:
    """Ridge by leave-one-out at 20 lams, for 50,000 responses on 2,000 x 1,000."""
    X, Y, lams = workloads.many_responses(2_000, 1_000, int(50_000 / shrink), np.random.default_rng(0))

    def run() -> tuple[Any, Any]:
        result = js.leave_one_out(X, Y, prior=js.GaussianPrior(scale=1), lams=lams)
        return result.mean, result.best.coef

    seconds, answer = timed(run)
    memory = Figure("GB", peak_memory(), 6)
    return [Figure("seconds", seconds), memory, Figure("error", workloads.ridge_error(X, Y, lams, *answer), TOLERANCE)]


def sparse(depth: float, shrink: float) -> list[Figure]:
    """A cross-validated logistic lasso on 20,000 x 100,000 with 2 million non-zeros. One column in 100 matters."""
    rng, (n, p, stored) = np.random.default_rng(0), (int(size / shrink) for size in (20_000, 100_000, 2_000_000))
    X = scipy.sparse.csr_array((rng.standard_normal(stored), divmod(rng.choice(n * p, stored, False), p)), (n, p))
    y = workloads.response("binomial", X[:, : p // 100] @ rng.standard_normal((p // 100, 1)), rng)
    problem = posed("binomial", X, y, depth)
    first = timed(lambda: validate(problem))[0]
    seconds, result = timed(lambda: validate(problem))
    memory, (theirs, params) = Figure("GB", peak_memory(), 3), run_glmnet(problem)
    their_violation = Figure("glmnet's violation", violation(problem, params))
    times = Figure("seconds, against cv.glmnet's", seconds, theirs), Figure("first call", first)
    return [*times, memory, *audit(problem, result), their_violation]


def levels(shrink: float) -> list[Figure]:
    """A cross-validated lasso by formula, on 100,000 rows of a number and a categorical with 5,000 levels."""
    rng, n, count = np.random.default_rng(0), int(100_000 / shrink), int(5_000 / shrink)
    x, codes = rng.standard_normal(n), rng.permutation(n) % count
    y = 0.1 * x + (rng.standard_normal(count) * (rng.random(count) < 0.1))[codes] + rng.standard_normal(n)
    frame = pd.DataFrame({"y": y, "x": x, "g": [f"level {code:04}" for code in codes]})
    X = scipy.sparse.hstack([x[:, None], scipy.sparse.eye_array(count, format="csr")[codes]], format="csr")
    problem = posed("gaussian", X, y, 0.05)
    options: dict[str, Any] = {"prior": js.LaplacePrior(), "lams": problem.lams, "folds": problem.folds}
    seconds, result = timed(lambda: js.cross_validate("y ~ x + onehot(g)", frame, **options))
    memory = Figure("GB, against a dense X", peak_memory(), 8 * n * count / GB)
    return [Figure("seconds", seconds), memory, *audit(problem, result)]


def mapped(shrink: float) -> list[Figure]:
    """A cross-validated lasso on a memory-mapped 500,000 x 500."""
    rng, n, p = np.random.default_rng(0), int(500_000 / shrink), 500
    with tempfile.NamedTemporaryFile() as file:
        for start in range(0, n, 10_000):
            file.write(workloads.design("correlated", min(10_000, n - start), p, rng).tobytes())
        file.flush()
        X = np.memmap(file.name, float, "r", shape=(n, p))
        y = workloads.response("gaussian", np.asarray(X @ (-np.exp(-0.1)) ** np.arange(p)[:, None]), rng)
        problem = posed("gaussian", X, y, 1e-3)
        memory, (seconds, result) = anonymous_peak(lambda: timed(lambda: validate(problem)))
        memory_figure = Figure("anonymous GB, against X", memory, X.nbytes / GB)
        return [Figure("seconds", seconds), memory_figure, *audit(problem, result)]


def anonymous_peak(call: Callable[[], Any]) -> tuple[float, Any]:
    """The most GB that no file backs during ``call``, and its result. The kernel's own peak counts mapped pages."""
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))

    threading.Thread(target=watch).start()
    try:
        result = call()
    finally:
        done.set()
    return max(samples) * 1024 / GB, result


JOBS: dict[str, Callable[[float], list[Figure]]] = {
    "rows": rows,
    "logistic_rows": logistic_rows,
    "responses": responses,
    "sparse_shallow": partial(sparse, 0.3),
    "sparse_deep": partial(sparse, 0.01),
    "levels": levels,
    "mapped": mapped,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this")
    options, failed = parser.parse_args(), False
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    print("| job | figure | measured | at most | |\n|---|---|--:|--:|---|")
    for name in options.jobs:
        try:
            figures = in_fresh_process(JOBS[name], options.shrink)
        except Exception:  # one job's failure, for want of memory perhaps, should not cost the others
            traceback.print_exc()
            figures = [Figure("failures", 1, 0)]
        for figure in figures:
            most = "" if figure.most is None else f"{figure.most:.3g}"
            cells = f"`{name}`", figure.what, f"{figure.value:.3g}", most, "MISSED" * figure.missed
            print(f"| {' | '.join(cells)} |", flush=True)
            failed |= figure.missed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
