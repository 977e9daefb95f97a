"""Outsized requests, each in a fresh process under a cap on memory and time.

    python benchmarks/limits.py [REQUEST ...]

Each must be answered, or refused at once with one of the package's errors. Needs Linux.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jaxshrink as js

MEMORY = 10 * 2**30  # of address space, of which the libraries take about 2 GB
SECONDS = 90
AT_ONCE = 10
LASSO, RIDGE, LOGISTIC = js.LaplacePrior(), js.GaussianPrior(), js.Binomial()


class Cauchy(js.Prior):
    def log_prob(self, coef: Any) -> Any:
        return -jax.numpy.log1p(coef**2).sum()


def table(n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal columns, and a response of 0 or 1 that the first one helps to predict."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    return X, 1.0 * (X[:, 0] + rng.logistic(size=n) > 0)


def wide() -> tuple[np.ndarray, np.ndarray]:
    return table(30, 1_000_000)


def sparse() -> tuple[Any, np.ndarray]:
    return scipy.sparse.random_array((50_000, 1_000_000), density=1e-5, rng=0), table(50_000, 1)[1]


def jitted(verb: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return jax.block_until_ready(jax.jit(verb)(*arguments, **options))


REQUESTS: dict[str, Callable[[], Any]] = {
    "no_prior": lambda: js.fit(*wide()),
    "ridge": lambda: js.fit(*wide(), prior=RIDGE),
    "logistic_ridge": lambda: js.fit(*wide(), LOGISTIC, RIDGE),
    "lasso": lambda: js.fit(*wide(), LOGISTIC, LASSO, lam=2),
    "lasso_at_0": lambda: js.path(*wide(), prior=LASSO, lams=[5, 0]),
    "all_free": lambda: js.fit(*wide(), prior=js.LaplacePrior(factor=np.arange(1_000_000) == 0)),
    "elastic_net": lambda: js.fit(*wide(), prior=js.ElasticNetPrior(0.01), lam=100),
    "group_lasso": lambda: js.fit(*wide(), prior=js.GroupLaplacePrior(np.arange(1_000_000) // 10), lam=3),
    "own_prior": lambda: js.fit(*wide(), prior=Cauchy()),
    "limits_alone": lambda: js.fit(*wide(), lower=0),
    "cross_validate": lambda: js.cross_validate(*wide(), prior=LASSO),
    "leave_one_out": lambda: js.leave_one_out(*wide(), prior=RIDGE),
    "infer": lambda: js.infer(*wide(), prior=RIDGE),
    "subsets": lambda: js.subsets(*wide()),
    "forward": lambda: js.subsets(*wide(), method="forward"),
    "stepwise": lambda: js.stepwise(*wide(), direction="forward"),
    "lars": lambda: js.lars(*wide()),
    "jit_no_prior": lambda: jitted(js.fit, *wide()),
    "jit_lasso": lambda: jitted(js.fit, *wide(), prior=LASSO, lam=2.0),
    "jit_infer": lambda: jitted(js.infer, *wide(), prior=RIDGE),
    "sparse_ridge": lambda: js.fit(*sparse(), LOGISTIC, RIDGE, lam=1e6),
    "sparse_infer": lambda: js.infer(*sparse(), prior=RIDGE),
    "long_grid": lambda: js.path(*table(30, 100_000), prior=LASSO, lams=np.geomspace(5, 1, 100_000)),
    "many_classes": lambda: js.fit(table(3_000, 50)[0], np.arange(3_000) % 1_000, js.Multinomial(), RIDGE, lam=100),
    "a_fold_a_row": lambda: js.cross_validate(*table(200_000, 20), prior=LASSO, folds=200_000),
    "all_subsets": lambda: js.subsets(*table(500, 200)),
}


def attempt(name: str) -> str | None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    start, outcome = time.perf_counter(), "answered"
    try:
        REQUESTS[name]()
    except (js.InputError, js.NoSolutionError) as error:
        outcome = f"refused: {error}"
    seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name:16}{seconds:5.1f} s {memory:4.1f} GB  {outcome}", flush=True)
    return "the refusal was slow" if outcome != "answered" and seconds > AT_ONCE else None


def main(names: list[str]) -> int:
    failed = False
    for name in names or REQUESTS:
        command = ["timeout", str(SECONDS), sys.executable, __file__, "--here", name]
        if (run := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
            cause = f"over {SECONDS} s" if run.returncode == 124 else run.stderr.strip().rpartition("\n")[2]
            print(f"{name:16}FAILED: {cause}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(attempt(sys.argv[2]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:]))
