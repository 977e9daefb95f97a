"""Settings given by name, in a dict or a pandas Series, as values in the order of the columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from jaxshrink.arrays import namespace
from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.inputs.schema import Schema


def is_named(value: Any) -> bool:
    return isinstance(value, Mapping) or is_pandas_like_series(value)


def by_column(name: str, value: Any, schema: Schema, default: float | None, dtype: Any) -> Any:
    """``value``, as (p,) if it is given by name. Columns that it leaves out take ``default``."""
    if not is_named(value):
        return value
    given = _spread(name, value.items(), schema)
    if default is None and (absent := [j for j in range(schema.n_columns) if j not in given]):
        raise InputError(f"{name} must name every column or be None, but leaves out {schema.describe(absent)}.")
    return _vector(name, [given.get(j, default) for j in range(schema.n_columns)], schema.column_names, dtype)


def by_group(name: str, value: Any, groups: Sequence[Any], default: float | None, dtype: Any) -> Any:
    """``value``, in the sorted order of the labels in ``groups`` if it is given by label."""
    if not is_named(value):
        return value
    labels = [str(label) for label in np.unique(groups).tolist()]
    given = {str(label): entry for label, entry in value.items()}
    if unknown := [label for label in given if label not in labels]:
        raise InputError(f"{name} names {unknown[0]!r}, which is not a group.{checks.suggestion(unknown[0], labels)}")
    return _vector(name, [given.get(label, default) for label in labels], labels, dtype)


def by_pair(name: str, value: Any, schema: Schema) -> Any:
    """``value``, with its rows and columns in the design's order if it is a frame with labels."""
    if not is_pandas_like_dataframe(value) or value.shape != (schema.n_columns,) * 2:
        return value
    places = [_spread(name, zip(labels, range(len(labels)), strict=True), schema) for labels in value.axes]
    return value.to_numpy()[np.ix_(*([place[j] for j in range(schema.n_columns)] for place in places))]


def group_labels(groups: Any, schema: Schema) -> tuple[Any, ...]:
    """A label for each column, from a `GroupLaplacePrior`'s ``groups``. A term left unnamed is a group of its own."""
    if isinstance(groups, tuple):
        return groups
    given = _spread("groups", () if groups == "terms" else groups, schema)
    return tuple(given.get(j, term.name) for term in schema.terms for j in term.columns)


def _spread(name: str, entries: Iterable[tuple[Any, Any]], schema: Schema) -> dict[int, Any]:
    """The entry of each column that is named, by itself or else through its term."""
    columns = {column: j for j, column in enumerate(schema.column_names)}
    if schema.names is None:
        columns |= {str(j): j for j in range(schema.n_columns)}
    terms = {term.name: term.columns for term in schema.terms}
    given: dict[str, Any] = {}
    for key, entry in entries:
        if str(key) not in columns and str(key) not in terms:
            hint = checks.suggestion(str(key), dict.fromkeys([*terms, *schema.column_names]))
            raise InputError(
                f"{name} names {key!r}, which is not a column or a term. To go by position, pass a list.{hint}"
            )
        if str(key) in given:
            raise InputError(f"{name} names {key!r} twice.")
        given[str(key)] = entry
    through_terms = {j: entry for key, entry in given.items() for j in terms.get(key, ())}
    return through_terms | {columns[key]: entry for key, entry in given.items() if key in columns}


def _vector(name: str, entries: list[Any], labels: Sequence[str], dtype: Any) -> Any:
    arrays = [checks.numbers(f"{name}[{label!r}]", entry, dtype) for label, entry in zip(labels, entries, strict=True)]
    if several := [label for label, array in zip(labels, arrays, strict=True) if array.ndim]:
        raise InputError(f"{name} must have one number for each name, but has several for {several[0]!r}.")
    return namespace(arrays).asarray(arrays, dtype)
