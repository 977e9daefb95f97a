"""Encoding a frame that has no formula: numbers stay, and each categorical becomes indicators of its levels."""

import numpy as np

from jaxshrink.inputs import frames
from jaxshrink.inputs.frames import Columns
from jaxshrink.inputs.schema import Encoding, Schema, Term


def learn(columns: Columns, intercept: bool) -> Schema:
    """The layout that the formula of all the columns would give, with the same names.

    Each categorical's first level is its baseline, except that with no intercept the first categorical has none.
    """
    names: list[str] = []
    terms = []
    for name, levels in zip(columns.names, columns.levels, strict=True):
        if levels is None:
            own = [name]
        else:
            frames.require_room(f"Column {name!r}", len(levels), len(columns.values))
            own = [f"{name}[T.{level}]" for level in levels[1:]] if intercept else [f"{name}[{x}]" for x in levels]
            intercept = True
        if own:
            terms.append(Term(name, tuple(range(len(names), len(names) + len(own))), frozenset({name})))
        names += own
    encoding = Encoding(columns.names, columns.levels, tuple(terms)) if columns.categorical() else None
    return Schema(len(names), tuple(names), encoding=encoding)


def encode(columns: Columns, schema: Schema) -> np.ndarray:
    """The design (n, p), from columns that have the training levels."""
    if schema.encoding is None:
        return columns.values
    X = np.empty((len(columns.values), schema.n_columns))
    places = {name: j for j, name in enumerate(columns.names)}
    for term in schema.terms:
        values, levels = columns.values[:, [places[term.name]]], columns.levels[places[term.name]]
        X[:, term.columns] = values if levels is None else values == np.arange(len(levels))[-len(term.columns) :]
    return X
