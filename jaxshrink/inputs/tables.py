"""Reading an array, a frame, or a formula with its frame, as a matrix with names."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxshrink.arrays import fetched, is_traced
from jaxshrink.errors import InputError
from jaxshrink.inputs import checks, frames, indicators, storage
from jaxshrink.inputs.frames import Columns, Frame
from jaxshrink.inputs.rows import Rows, index_of
from jaxshrink.inputs.schema import Schema


class Table(NamedTuple):
    """A checked design matrix."""

    X: Any  # (n, p)
    schema: Schema
    rows: checks.Labels  # None for an array


class Data(NamedTuple):
    """A checked design, and beside it the other values of the same rows, which are yet to be checked."""

    X: Any  # (n, p)
    y: Any
    weights: Any
    offset: Any
    schema: Schema
    rows: Rows


def read(X: Any, dtype: Any) -> Table:
    """Training rows. A vector is one column."""
    data = read_data(X, None, None, None, dtype)
    return Table(storage.gathered(data.X), data.schema, data.rows.labels)


def read_data(
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    dtype: Any,
    intercept: bool = True,
    drop: bool = False,
    mapped: bool = False,
) -> Data:
    """The arguments that have rows, in step with each other; if ``drop``, without the rows that have missing values.

    If ``mapped``, ``X`` is a memory-mapped matrix, and is left unread.
    """
    beside = {"weights": weights, "offset": offset}
    if isinstance(X, str):
        X, y, schema, rows = _from_formula(X, y, beside, intercept, drop)
    else:
        frame, responses = Frame.of(X), Frame.of(y)
        beside |= {"y": y}
        X, schema, rows = (
            _from_array(X if mapped else _matrix(X, dtype, index_of(X)), index_of(X), beside, drop)
            if frame is None
            else _from_frame(frame, beside, intercept, drop)
        )
        y = rows.read("y", y)
        schema = replace(schema, has_intercept=intercept, responses=tuple(responses.labels) if responses else None)
    frames.require_distinct(schema.names or ())
    X = X if mapped else _checked(X, schema, dtype, rows.labels)
    schema = replace(schema, dropped_rows=rows.count - X.shape[0])
    return Data(X, y, rows.read("weights", weights), rows.read("offset", offset), schema, rows)


def read_like(X: Any, schema: Schema, dtype: Any) -> Table:
    """New rows, in the layout of the training rows. A frame's columns are matched by name."""
    frame, encoding, rows = Frame.of(X), schema.encoding, index_of(X)
    if frame is None and encoding is not None and encoding.inputs != schema.names:
        raise InputError(
            f"The fit encodes the columns {list(encoding.inputs[:20])}, so X must be a data frame that has them."
        )
    if frame is None or schema.names is None:
        X = _matrix(X, dtype, rows)
        if X.shape[1] != schema.n_columns:
            raise InputError(
                f"X has {X.shape[1]} columns, but the fit has {schema.n_columns}. Pass a row for each case."
            )
        return Table(_checked(X, schema, dtype, rows), schema, rows)
    columns = _complete(frames.read(frame, schema.names if encoding is None else encoding.inputs), rows)
    columns = frames.conformed(columns, (None,) * schema.n_columns if encoding is None else encoding.levels, rows)
    if encoding is None or encoding.spec is None:
        X = indicators.encode(columns, schema)
    else:
        from jaxshrink.inputs import formulas

        X = formulas.encode(columns, encoding, rows)
    return Table(_checked(X, schema, dtype, rows), schema, rows)


def _from_array(X: Any, index: Any, beside: dict[str, Any], drop: bool) -> tuple[Any, Schema, Rows]:
    missing_alike = fetched(abs(X).sum(1)) if drop and storage.is_scattered(X) else X
    rows = _rows(Rows(X.shape[0], index), missing_alike, beside, drop)
    return X if rows.kept is None else X[rows.kept], Schema(X.shape[1]), rows


def _from_frame(frame: Frame, beside: dict[str, Any], intercept: bool, drop: bool) -> tuple[Any, Schema, Rows]:
    columns = frames.read(frame, tuple(frame.labels))
    rows = _rows(Rows(len(frame.data), frame.index), columns.values, beside, drop)
    columns = _kept(columns, rows)
    frames.require_categories(frame, columns, (), rows.labels)
    categories = [columns.values[:, j] for j, _ in columns.categorical()]
    columns = _without_weightless_levels(columns, categories, rows.read("weights", beside["weights"]))
    schema = indicators.learn(columns, intercept)
    return indicators.encode(columns, schema), schema, rows


def _from_formula(
    text: str, data: Any, beside: dict[str, Any], intercept: bool, drop: bool
) -> tuple[Any, Any, Schema, Rows]:
    from jaxshrink.inputs import formulas

    if (frame := Frame.of(data)) is None:
        raise InputError(f"A formula needs a data frame after it, in the place of y, not a {type(data).__name__}.")
    formula = formulas.parse(text, frame.labels, [name for name in beside.values() if isinstance(name, str)], intercept)
    inputs, outputs = frames.read(frame, formula.inputs), frames.read(frame, formula.outputs)
    rows = Rows(len(frame.data), frame.index, frame, formula.implicit)
    rows = _rows(rows, np.hstack([inputs.values, outputs.values]), beside, drop)
    inputs, outputs = _kept(inputs, rows), _kept(outputs, rows, "y")
    frames.require_categories(frame, inputs, formula.declared, rows.labels)
    X, schema, categories = formulas.learn(formula, inputs, rows.labels)
    weighty = _without_weightless_levels(inputs, categories, rows.read("weights", beside["weights"]))
    if weighty is not inputs:
        X, schema, _ = formulas.learn(formula, weighty, rows.labels)
    schema = replace(schema, has_intercept=formula.intercept, responses=tuple(f.expr for f in formula.responses))
    return X, formulas.response(formula, frame, outputs, rows.kept), schema, rows


def _matrix(X: Any, dtype: Any, rows: checks.Labels) -> Any:
    if scipy.sparse.issparse(X):
        if X.ndim == 2 and np.prod(X.shape, dtype=float) > storage.BLOCK:
            X = scipy.sparse.csr_array(X, copy=True)
            X.data = checks.numbers("X", X.data, dtype)
            X.sum_duplicates()
            return X
        X = X.toarray()
    if storage.is_sharded(X):
        X = storage.auto_sharded(X)
    X = checks.numbers("X", X, dtype, rows)
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2:
        raise InputError(f"X must be a table of rows and columns, but has shape {X.shape}.")
    return X


def _checked(X: Any, schema: Schema, dtype: Any, rows: checks.Labels) -> Any:
    if not storage.is_scattered(X):
        return checks.require("X", checks.numbers("X", X, dtype), rows=rows, columns=schema.names)
    X = X.astype(dtype, copy=False)
    if len(bad := np.flatnonzero(np.isnan(fetched(X @ np.zeros(X.shape[1], dtype))))):  # 0 * inf is NaN
        label = bad[0].item() if rows is None else rows[bad[0]]
        row = X[bad[:1]]
        _checked(row.toarray() if scipy.sparse.issparse(row) else fetched(row), schema, dtype, [label])
    return X


def _rows(rows: Rows, X: Any, beside: dict[str, Any], drop: bool) -> Rows:
    if not rows.count:
        raise InputError("X has no rows.")
    rows = rows.indexed_like(beside.values())
    return rows.complete(X=X, **beside) if drop else rows


def _complete(columns: Columns, rows: checks.Labels, name: str = "X") -> Columns:
    checks.require(name, columns.values, rows=rows, columns=columns.names)
    return columns


def _kept(columns: Columns, rows: Rows, name: str = "X") -> Columns:
    """The rows that are kept, with none of their values missing and no level that they lack."""
    kept = _complete(
        columns if rows.kept is None else columns._replace(values=columns.values[rows.kept]), rows.labels, name
    )
    return kept.take(np.arange(len(kept.values))) if kept.categorical() else kept


def _without_weightless_levels(columns: Columns, categories: list[np.ndarray], weights: Any) -> Columns:
    """Rows of weight 0 are absent, so a level that only they have is no level. They take another row's values."""
    if weights is None or not categories or is_traced(weights):
        return columns
    n = len(columns.values)
    present = checks.per_row("weights", checks.numbers("weights", checks.as_array("weights", weights), float), n) != 0
    stranded = np.any([~np.isin(codes, codes[present]) for codes in categories], axis=0)
    return columns.take(np.where(stranded, present.argmax(), np.arange(n))) if stranded.any() else columns
