"""Accuracy and speed on the accelerator that JAX finds, in float32 and float64, beside this machine's CPU.

    python benchmarks/accelerator.py [--shrink FACTOR] [JOB ...]

The data are on the device before the clock starts. Cross-validation is timed with each way of batching its folds.
Every answer is checked in NumPy in float64, and the exit status is 1 if any fails.
"""

import argparse
import sys
import traceback
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
import workloads
from contestants import run_jaxshrink
from scipy.special import expit
from timing import least, timed
from workloads import WORKLOADS

import jaxshrink as js

TOLERANCES = {"float32": 1e-2, "float64": 2e-6}

Place = Callable[[np.ndarray], jax.Array]  # puts an array on the device, in the precision under test
Trial = tuple[Callable[[], Any], Callable[[Any], float]]  # the call to time, and the error of its result


def cross_validation(name: str, batching: str, place: Place, shrink: float) -> Trial:
    problem = workloads.simulate(WORKLOADS[name].shrunk(shrink), 0)
    placed = problem._replace(X=place(problem.X), y=place(problem.y))  # type: ignore[arg-type]
    return (
        lambda: run_jaxshrink(placed, batching=batching),
        lambda path: workloads.violation(problem, workloads.stacked(path.intercept, path.coef)),
    )


def many_responses(place: Place, shrink: float) -> Trial:
    """Ridge by leave-one-out for 5,000 responses on 2,000 x 500."""
    n, p, count = (max(int(size / shrink), 10) for size in (2_000, 500, 5_000))
    X, Y, lams = workloads.many_responses(n, p, count, np.random.default_rng(0))
    placed = place(X), place(Y)

    def run() -> tuple[Any, Any]:
        result = js.leave_one_out(*placed, prior=js.GaussianPrior(scale=1), lams=lams)
        return result.mean, result.best.coef

    return run, lambda answer: workloads.ridge_error(X, Y, lams, *answer)


def many_fits(place: Place, shrink: float) -> Trial:
    """2,000 logistic fits of 200 x 10 under a Normal prior, in one vmap."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((max(int(2_000 / shrink), 2), 200, 10))
    y = rng.binomial(1, expit(X[..., 0]))
    fit_all = jax.jit(jax.vmap(lambda X, y: js.fit(X, y, js.Binomial(), js.GaussianPrior(scale=1))))

    def error(fits: js.Fit) -> float:
        """The gradient, relative to the size of its terms."""
        params = workloads.stacked(fits.intercept, fits.coef)[..., 0]
        design = np.insert(X, 0, 1, axis=2)
        terms = design * (y - expit(np.einsum("bij,bj->bi", design, params)))[..., None]
        return float(np.max(np.abs(terms.sum(1) - params * (np.arange(11) > 0)) / np.abs(terms).sum(1)))

    return partial(fit_all, place(X), place(y)), error


JOBS: dict[str, Callable[[Place, float], Trial]] = {
    **{
        f"{name}/{batching}": partial(cross_validation, name, batching)
        for name in ("gaussian_tall", "gaussian_wide", "logistic_tall")
        for batching in ("sequential", "vmap")
    },
    **{name: partial(cross_validation, name, "auto") for name in ("elastic_net", "ridge", "poisson", "multinomial")},
    "many_responses": many_responses,
    "many_fits": many_fits,
}


def measure(name: str, device: Any, dtype: str, shrink: float) -> tuple[float, float, float]:
    """The seconds of the first call and of a later one, and the error."""
    with jax.enable_x64(dtype == "float64"), jax.default_device(device):
        run, error = JOBS[name](lambda array: jax.device_put(array.astype(dtype), device), shrink)
        first, answer = timed(lambda: jax.block_until_ready(run()))
        return first, least(lambda: timed(lambda: jax.block_until_ready(run()))[0]), error(answer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this")
    options, failed = parser.parse_args(), False
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    devices = list(dict.fromkeys([jax.devices("cpu")[0], jax.devices()[0]]))
    found = f"found {devices[1].device_kind}" if devices[1:] else "found no accelerator, so this is the CPU alone"
    print(f"JAX {jax.__version__} {found}.\n")
    print("| job | dtype | device | first call, s | later, s | error | |\n|---|---|---|--:|--:|--:|---|")
    for name, dtype, device in product(options.jobs, TOLERANCES, devices):
        try:
            first, seconds, error = measure(name, device, dtype, options.shrink)
        except Exception:  # a device may lack the memory or the precision for one job, and still do the others
            traceback.print_exc(limit=-1)
            first = seconds = error = np.nan
        wrong = not error <= TOLERANCES[dtype]
        cells = f"`{name}`", dtype, device.platform, f"{first:.3g}", f"{seconds:.3g}", f"{error:.0e}", "FAILED" * wrong
        print(f"| {' | '.join(cells)} |", flush=True)
        failed |= wrong
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
