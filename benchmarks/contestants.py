"""A problem in the hands of jaxshrink, and in those of R's glmnet."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from timing import ENOUGH_SECONDS, MOST_RUNS
from workloads import Problem, targets

import jaxshrink as js


def model(problem: Problem) -> tuple[js.Likelihood, js.Prior]:
    likelihood = getattr(js, problem.family.title())()
    priors: dict[float, js.Prior] = {0: js.GaussianPrior(), 1: js.LaplacePrior()}
    return likelihood, priors.get(problem.l1_ratio, js.ElasticNetPrior(problem.l1_ratio))


def run_jaxshrink(problem: Problem, **options: Any) -> Any:
    """The path on all rows, after cross-validation if the problem has folds."""
    arguments = problem.X, problem.y, *model(problem)
    if problem.folds is None:
        return js.path(*arguments, lams=problem.lams, **options)
    return js.cross_validate(*arguments, lams=problem.lams, folds=problem.folds, **options).path


def run_glmnet(problem: Problem) -> tuple[float, np.ndarray]:
    """Its seconds, and its parameters on all rows (L, 1 + p, K). Needs Rscript on PATH, or named by $RSCRIPT."""
    family, l1_ratio, X, y, lams, folds = problem
    arrays = {"X": X, "y": y, "lams": lams, "folds": folds}
    if scipy.sparse.issparse(X):
        entries = X.tocoo()
        arrays |= {"X": entries.data, "rows": entries.row, "columns": entries.col}
    script = [os.environ.get("RSCRIPT", "Rscript"), str(Path(__file__).resolve().with_name("glmnet.R"))]
    settings = family, l1_ratio, X.shape[1], MOST_RUNS, ENOUGH_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            if values is not None:
                np.asarray(values, float).tofile(Path(folder, name))
        seconds = float(subprocess.check_output([*script, *map(str, settings)], cwd=folder))
        params = np.fromfile(Path(folder, "params"))
    return seconds, params.reshape(targets(family, y).shape[1], -1, 1 + X.shape[1]).transpose(1, 2, 0)
