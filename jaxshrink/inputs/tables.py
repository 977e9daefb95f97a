"""Reading ``X`` as a matrix with names."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.inputs.schema import Schema

MOST_DENSIFIED = 2**28  # entries of a sparse X: 2 GB


class Table(NamedTuple):
    """A checked design matrix."""

    X: Any  # (n, p)
    schema: Schema
    rows: checks.Labels  # None for an array


def read(X: Any, dtype: Any) -> Table:
    """Training rows. A vector is one column."""
    names = tuple(map(str, X.columns)) if hasattr(X, "columns") else None
    rows = getattr(X, "index", None) if names else None
    if scipy.sparse.issparse(X):
        if np.prod(X.shape) > MOST_DENSIFIED:
            raise InputError(
                f"X is sparse with shape {X.shape}, but is made dense, which allows {MOST_DENSIFIED} entries."
            )
        X = X.toarray()
    X = checks.numbers("X", X, dtype, rows, names)
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2:
        raise InputError(f"X must be a table of rows and columns, but has shape {X.shape}.")
    return Table(checks.require("X", X, rows=rows, columns=names), Schema(X.shape[1], names), rows)


def read_like(X: Any, schema: Schema, dtype: Any) -> Table:
    """New rows, in the layout of the training rows. A frame's columns are matched by name."""
    if schema.names and hasattr(X, "columns"):
        given = {str(name): name for name in X.columns}
        if missing := [j for j, name in enumerate(schema.names) if name not in given]:
            raise InputError(f"X lacks {schema.describe(missing)}, which the fit used.")
        X = X[[given[name] for name in schema.names]]
    table = read(X, dtype)
    if table.X.shape[1] != schema.n_columns:
        raise InputError(
            f"X has {table.X.shape[1]} columns, but the fit has {schema.n_columns}. Pass a table with a row for each case."
        )
    return table
