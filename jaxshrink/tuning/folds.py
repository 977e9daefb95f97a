"""Dealing rows into folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxshrink.arrays import is_traced
from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import Call
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import Domain

MOST_VISITS = 10**10  # folds times rows


@dataclass(frozen=True)
class Folds:
    index: np.ndarray  # (n,), each row's fold, numbered from 0
    labels: list[Any]  # what the user calls each fold

    def __post_init__(self) -> None:
        if len(self.labels) * len(self.index) > MOST_VISITS:
            raise InputError(
                f"{len(self.labels)} folds of {len(self.index)} rows would take too long, since each is fitted anew. "
                "Use fewer folds, or leave_one_out."
            )

    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each fold's rows (F, size), filled up with repeats, and which entries (F, size) are not repeats."""
        counts = np.bincount(self.index)
        rows = np.stack([np.resize(np.flatnonzero(self.index == fold), counts.max()) for fold in range(len(counts))])
        return rows, np.arange(counts.max()) < counts[:, None]


def read_folds(folds: Any, call: Call, seed: int) -> Folds:
    """Folds from a count or from a label for each row. Rows of weight 0 do not affect where the others go."""
    if is_traced(folds):
        raise InputError("folds sets the shapes of arrays, so it cannot be traced. Close over it, or make it static.")
    problem, n = call.problem, len(call.problem.weights)
    present = np.ones(n, bool) if is_traced(problem.weights) else problem.weights > 0
    if np.ndim(folds) == 0 and not isinstance(folds, str):
        count = checks.whole("folds", np.asarray(folds).item(), 2)
        if count > present.sum():
            raise InputError(f"folds is {count}, but there are only {present.sum()} rows. Ask for fewer folds.")
        return Folds(_dealt(count, problem, present, checks.whole("seed", seed, 0)), list(range(count)))

    given = call.per_row("folds", folds)
    if given.dtype.kind == "f":
        checks.require("folds", given, Domain("whole numbers", lambda x: x % 1 == 0))
    try:
        labels = np.unique(given[present])
        index = np.where(present, np.searchsorted(labels, given), np.arange(n) % len(labels))
    except TypeError:
        raise InputError("folds must hold labels of one kind, with none missing.") from None
    if len(labels) < 2:
        raise InputError("folds must have at least two different labels among the rows that have weight.")
    return Folds(index, labels.tolist())


def _dealt(count: int, problem: Problem, present: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle the rows and deal them out, class by class where the classes can be seen."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(present))
    if problem.likelihood.classifies and not is_traced(problem.y):
        order = order[np.argsort(problem.y[order], kind="stable")]
    index = np.empty(len(present), int)
    index[np.concatenate([order, np.flatnonzero(~present)])] = np.arange(len(present)) % count
    return index
