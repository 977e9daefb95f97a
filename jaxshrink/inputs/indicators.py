"""Encoding a frame that has no formula: numbers stay, and each categorical becomes indicators of its levels."""

import scipy.sparse

from jaxshrink.inputs import blocks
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
            own = [f"{name}[T.{level}]" for level in levels[1:]] if intercept else [f"{name}[{x}]" for x in levels]
            intercept = True
        if own:
            terms.append(Term(name, tuple(range(len(names), len(names) + len(own))), frozenset({name})))
        names += own
    encoding = Encoding(columns.names, columns.levels, tuple(terms)) if columns.categorical() else None
    return Schema(len(names), tuple(names), encoding=encoding)


def encode(columns: Columns, schema: Schema) -> blocks.Block:
    """The design (n, p), from columns that have the training levels. It is sparse if large and mostly zeros."""
    if schema.encoding is None:
        return columns.values
    places, parts = {name: j for j, name in enumerate(columns.names)}, []
    for term in schema.terms:
        values, levels = columns.values[:, places[term.name]], columns.levels[places[term.name]]
        if levels is None:
            parts.append(values[:, None])
        else:
            coding = scipy.sparse.eye_array(len(levels), format="csr")[:, -len(term.columns) :]
            parts.append(coding[values.astype(int)])
    return blocks.joined(parts, len(columns.values))
