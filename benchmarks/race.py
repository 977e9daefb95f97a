"""jaxshrink against glmnet, adelie, skglm and scikit-learn on the same data, lams and folds, with each one's accuracy.

    python benchmarks/race.py                                     # everything
    python benchmarks/race.py ridge poisson --sides jaxshrink     # time these again, and reuse the rest
    python benchmarks/race.py --sides                             # only print the table and draw the chart

Results are kept in build/, and the chart is docs/performance.png. jaxshrink runs each workload in a fresh process, so
its first call includes all compilation. A peer is stopped once it is slower than glmnet or than another peer.

Needs the `benchmarks` extra; Rscript with glmnet, on PATH or named by $RSCRIPT; and an interpreter that has adelie,
named by $ADELIE_PYTHON.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np
import report
from contestants import run_glmnet, run_jaxshrink
from peers import PEERS, run_peer
from timing import in_fresh_process, least, timed
from workloads import FOLDS, WORKLOADS, Problem, Workload, simulate, stacked, violation

ROOT = Path(__file__).resolve().parents[1]
SIDES = ["jaxshrink", "glmnet", *PEERS]


def matmul_rate() -> float:
    """Floating-point operations a second in a large float64 product."""
    A, B = np.random.default_rng(0).standard_normal((2, 2_000, 2_000))
    return 2 * len(A) ** 3 / least(lambda: timed(lambda: A @ B)[0])


def unavoidable_flops(problem: Problem, params: np.ndarray) -> float:
    """Those of the matrix products that certifying every fit takes, however the fits are found.

    Tall Gaussian problems need one symmetric Gram matrix, and its product with each fit. Any other needs, for each
    fit, the linear predictor from its non-zero coefficients and one full gradient.
    """
    (n, p), coef = problem.X.shape, params[:, 1:]
    paths = 1 if problem.folds is None else 1 + FOLDS
    if problem.family == "gaussian" and n >= p:
        return n * p**2 + paths * 2 * p * coef.size
    return paths * 2 * n * (int(np.count_nonzero(coef)) + coef.size)


def time_jaxshrink(workload: Workload, seed: int) -> dict[str, float]:
    problem = simulate(workload, seed)
    first, path = timed(lambda: run_jaxshrink(problem))
    seconds = least(lambda: timed(lambda: run_jaxshrink(problem))[0])
    params, (rows, columns) = stacked(path.intercept, path.coef), problem.X.shape
    sizes = {"rows": rows, "columns": columns, "flops": unavoidable_flops(problem, params)}
    return {"seconds": seconds, "first": first, "violation": violation(problem, params)} | sizes


def time_glmnet(workload: Workload, seed: int) -> dict[str, float]:
    problem = simulate(workload, seed)
    seconds, params = run_glmnet(problem)
    return {"seconds": seconds, "violation": violation(problem, params)}


def time_to_beat(row: report.Row, peer: str) -> float:
    return min(result["seconds"] for side, result in row.items() if side not in ("jaxshrink", peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="those to time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this, and chart to build/")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")

    file = ROOT / "build" / f"race_seed{options.seed}_shrink{options.shrink:g}.json"
    file.parent.mkdir(exist_ok=True)
    rows: dict[str, report.Row] = {name: {} for name in WORKLOADS}
    rows |= json.loads(file.read_text()) if file.exists() else {}

    def record(name: str, side: str, result: dict[str, float]) -> None:
        rows[name][side] = result
        file.write_text(json.dumps(rows, indent=1))

    chosen = {name: WORKLOADS[name].shrunk(options.shrink) for name in options.workloads}
    peers = [peer for peer in PEERS if peer in options.sides]
    rate = matmul_rate() if "jaxshrink" in options.sides else math.nan
    for name, workload in chosen.items():
        rows[name] = {side: result for side, result in rows[name].items() if side not in options.sides}
        if "jaxshrink" in options.sides:
            record(name, "jaxshrink", in_fresh_process(time_jaxshrink, workload, options.seed) | {"rate": rate})
        if "glmnet" in options.sides or (peers and "glmnet" not in rows[name]):  # it sets the peers' limit
            record(name, "glmnet", time_glmnet(workload, options.seed))
        print(name, {side: round(result["seconds"], 3) for side, result in rows[name].items()}, file=sys.stderr)
    for peer in peers:
        jobs = ((name, simulate(chosen[name], options.seed), time_to_beat(rows[name], peer)) for name in chosen)
        for name, result in run_peer(peer, jobs).items():
            record(name, peer, result)

    if complete := {name: row for name, row in rows.items() if {"jaxshrink", "glmnet"} <= set(row)}:
        print(report.table(complete))
        report.draw(complete, ROOT / "docs/performance.png" if options.shrink == 1 else file.with_suffix(".png"))


if __name__ == "__main__":
    main()
