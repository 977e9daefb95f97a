"""Random awkward problems, each judged by checks that share no code with the package.

    python benchmarks/soak.py [--first N] [--count N] [--jobs N]

A fit must meet the optimality conditions, worked out in extended precision. A refusal must be backed by a rank test or
a linear programme that shows that no single estimate exists, and a problem with none must be refused. Under jit, a
failed status counts as a refusal. Faults are printed in capitals, with their seeds.
"""

import argparse
import os
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

# The problems are small and the kinds many, so compiling is worth more than the code that it makes.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import scipy.sparse
from soak_judges import are_optimal, has_estimate
from soak_problems import BINARY, CLASSES, FOLDS, POWER, SIZE, Kind, Trial, draw, kind_of

import jaxshrink as js
from jaxshrink.inputs import storage

storage.BLOCK = 0  # or a sparse X this small would be made dense
PATIENCE = 120  # seconds, after which a problem has hung
LIKELIHOODS = {
    "gaussian": js.Gaussian(),
    **{link: js.Binomial(link) for link in BINARY},
    "multinomial": js.Multinomial(CLASSES),
    "poisson": js.Poisson(),
    "negative_binomial": js.NegativeBinomial(SIZE),
    "gamma": js.Gamma(),
    "tweedie": js.Tweedie(POWER),
}
JITTED = {verb: jax.jit(verb, static_argnames="intercept") for verb in (js.fit, js.path)}


def prior_of(trial: Trial) -> js.Prior | None:
    return {
        "none": None,
        "ridge": js.GaussianPrior(factor=trial.factor),
        "net": js.ElasticNetPrior(0.5, factor=trial.factor),
        "lasso": js.LaplacePrior(factor=trial.factor),
        "group": js.GroupLaplacePrior(trial.groups, factor=trial.factor),
    }[trial.kind.prior]


def called(verb: Any, trial: Trial, **options: Any) -> Any:
    """A verb's result by the trial's route. A failed status raises what the concrete call would."""
    X = scipy.sparse.csr_array(trial.X) if trial.kind.route == "sparse" else trial.X
    arguments = X, trial.y, LIKELIHOODS[trial.kind.family], prior_of(trial)
    options |= {"weights": trial.weights, "offset": trial.offset, "intercept": bool(trial.intercept)}
    if trial.kind.route != "jit":
        return verb(*arguments, **options, lower=0 if trial.kind.non_negative else None)
    with jax.enable_x64(True):
        result = jax.device_get(JITTED[verb](*arguments, **options))
    if np.any(result.status != js.Status.OK):
        raise js.NoSolutionError
    return result


def parts_of(trial: Trial) -> list[Trial]:
    """The problem on all rows, and then on each training set."""
    folds = range(FOLDS * (trial.kind.route == "folds"))
    return [trial, *(trial._replace(weights=trial.weights * (trial.folds != fold)) for fold in folds)]


def fits_of(trial: Trial) -> list[list[tuple[float, np.ndarray, np.ndarray]]]:
    """Some ``(lam, coef, intercept)`` for each of `parts_of`."""
    if trial.kind.prior == "none":
        fits = [called(js.fit, trial)]
    elif trial.kind.route == "folds":
        result = called(js.cross_validate, trial, lams=trial.lams, folds=trial.folds)
        coefs, intercepts = [result.path.coef, *result.fold_coef], [result.path.intercept, *result.fold_intercept]
        lams = [trial.lams * part.weights.sum() / trial.weights.sum() for part in parts_of(trial)]
        return [list(zip(*part, strict=True)) for part in zip(lams, coefs, intercepts, strict=True)]
    else:
        path = called(js.path, trial, lams=trial.lams)
        fits = list(path[::11] if trial.lams is None else path)
        if trial.kind.route != "jit" and trial.kind.shape in ("narrow", "middling"):
            fits.append(called(js.fit, trial, lam=path.lams[-1] / 10))  # from cold, and past the grid's end
    return [[(fit.lam, fit.coef, fit.intercept) for fit in fits]]


def outcome_of(trial: Trial) -> str:
    parts = parts_of(trial)
    with np.errstate(all="ignore"):
        exists = [has_estimate(part) for part in parts]
    try:
        fits = fits_of(trial)
    except js.NoSolutionError:
        return "WRONGLY REFUSED" if all(exists) else "rightly refused"
    except js.ConvergenceError:
        return "NOT CONVERGED"
    except Exception as error:
        return f"RAISED {type(error).__name__.upper()}"
    with np.errstate(all="ignore"):
        return "right" if False not in exists and all(map(are_optimal, parts, fits)) else "WRONG"


def run(seed: int) -> tuple[str, float]:
    """A seed's outcome and seconds. Compiled code cannot be interrupted, so a hang ends the whole soak."""

    def give_up() -> None:
        print(f"seed {seed}: HUNG {tuple(kind_of(seed))}", flush=True)
        os._exit(1)

    watchdog, start = threading.Timer(PATIENCE, give_up), time.perf_counter()
    watchdog.start()
    try:
        outcome = outcome_of(draw(seed))
    finally:
        watchdog.cancel()
    if outcome.isupper():
        print(f"seed {seed}: {outcome} {tuple(kind_of(seed))}", flush=True)
    return outcome, time.perf_counter() - start


def run_batch(seeds: list[int]) -> dict[int, tuple[str, float]]:
    results = {seed: run(seed) for seed in seeds}
    jax.clear_caches()  # a process can map only so many compiled functions
    return results


def report(results: dict[int, tuple[str, float]]) -> None:
    """The outcomes for each route, shape, prior and family, and in all."""
    rows = defaultdict(list)
    for place, field in enumerate(Kind._fields[:4]):
        for seed in sorted(results, key=lambda seed, place=place: kind_of(seed)[place]):
            rows[f"{field} {kind_of(seed)[place]}"].append(results[seed])
    for name, own in (rows | {"all": list(results.values())}).items():
        outcomes, seconds = zip(*own, strict=True)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common())
        print(f"{name:25}{len(own):6} problems{sum(seconds):6.0f} s   {tally}")
    slowest = max(results, key=lambda seed: results[seed][1])
    print(f"The slowest, compiling included, was seed {slowest}: {results[slowest][1]:.1f} s.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options, batches = parser.parse_args(), defaultdict(list)
    for seed in range(options.first, options.first + options.count):
        batches[kind_of(seed).family].append(seed)  # families share little compiled code, so none is compiled twice
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        parts = pool.map(run_batch, sorted(batches.values(), key=len, reverse=True))
        results = {seed: result for part in parts for seed, result in part.items()}
    report(results)
    return any(outcome.isupper() for outcome, _ in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
