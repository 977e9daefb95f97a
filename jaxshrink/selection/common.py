"""What the searches share at the door and on the way out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np

from jaxshrink import printing
from jaxshrink.errors import InputError
from jaxshrink.inputs.call import Call, posed
from jaxshrink.inputs.schema import Schema
from jaxshrink.objectives import Likelihood, Prior

Result = TypeVar("Result")


@contextmanager
def posed_visibly(
    verb: str, X: Any, y: Any, likelihood: Likelihood, prior: Prior | None = None, **options: Any
) -> Iterator[Call]:
    """`posed`, for a verb that needs to see the values of one response."""
    with posed(X, y, likelihood, prior, **options) as call:
        if call.backend.traced:
            raise InputError(
                f"{verb} needs to see the data's values, so it cannot run under jit, vmap or grad. Call it outside "
                "the transformation, or use js.path with js.LaplacePrior(), which can run inside."
            )
        if call.problem.y.ndim > 1:
            raise InputError(f"y has {call.problem.y.shape[1]} columns, but {verb} takes one. Call it for each.")
        yield call


def delivered(result: Result, call: Call) -> Result:
    """``result`` with the precision and the kind of arrays that came in."""

    def cast(leaf: Any) -> Any:
        return np.asarray(leaf, call.backend.dtype) if np.asarray(leaf).dtype.kind == "f" else leaf

    return call.backend.deliver(jax.tree.map(cast, result))


def forced_columns(force: Any, schema: Schema) -> list[int]:
    """The places of columns that are given by index, by their own or their term's name, or as a mask."""
    given = force.tolist() if hasattr(force, "tolist") else () if force is None else force
    given = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    if not given:  # naming a million columns takes seconds
        return []
    if len(given) == schema.n_columns and all(isinstance(entry, bool | np.bool_) for entry in given):
        return np.flatnonzero(given).tolist()
    named = {name: (j,) for j, name in enumerate(schema.column_names)} | {t.name: t.columns for t in schema.terms}
    columns: set[int] = set()
    for entry in given:
        if isinstance(entry, str) and entry in named:
            columns.update(named[entry])
        elif isinstance(entry, Integral) and not isinstance(entry, bool) and 0 <= int(entry) < schema.n_columns:
            columns.add(int(entry))
        else:
            raise InputError(
                f"force holds {entry!r}, which is not a column of X. Give names, indices from 0 to "
                f"{schema.n_columns - 1}, or a boolean for each column."
            )
    return sorted(columns)


def listed(names: Sequence[str], width: int = 60) -> str:
    """Names on one line of about ``width`` characters."""
    shown = max(1, int(np.sum(np.cumsum([len(name) + 2 for name in names]) <= width + 2)))
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "") or "(none)"


class Report:
    """A result that prints as lines of text around a table."""

    def _parts(self) -> list[str | printing.Columns]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return printing.text(*self._parts())

    def _repr_html_(self) -> str:
        return printing.html(*self._parts())
