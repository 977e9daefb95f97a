"""What a result remembers about its data in order to name things and to read new rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Levels = tuple[Any, ...]


class Term(NamedTuple):
    """Columns that enter or leave a model together."""

    name: str
    columns: tuple[int, ...]
    variables: frozenset[str]  # a term is marginal to any term whose variables include its own


@dataclass(frozen=True)
class Encoding:
    """How the columns of a frame became those of the design, where they are not simply the same."""

    inputs: tuple[str, ...]  # the frame's columns
    levels: tuple[Levels | None, ...]  # of each input, or None for numbers
    terms: tuple[Term, ...]
    spec: bytes | None = field(default=None, repr=False)  # a formula's ModelSpec: pickled, it is hashable and frozen
    unrepeatable: str | None = None  # a term of the formula whose value in one row depends on the other rows


@dataclass(frozen=True)
class Schema:
    """The layout of the training data. It is static under JAX transformations, so every field is hashable."""

    n_columns: int
    names: tuple[str, ...] | None = None  # None for an array
    classes: tuple[Any, ...] | None = None  # in sorted order
    has_offset: bool = False
    has_intercept: bool = True
    n_responses: int = 1
    dropped_rows: int = 0  # for missing values
    responses: tuple[str, ...] | None = None  # the names of several responses
    encoding: Encoding | None = None

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names, which for an array are x0, x1, ..."""
        return self.names or tuple(f"x{j}" for j in range(self.n_columns))

    @property
    def response_names(self) -> tuple[str, ...]:
        """The responses' names, which for an array are y0, y1, ..."""
        return self.responses or tuple(f"y{k}" for k in range(self.n_responses))

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms in the order of their columns. A categorical, a spline or an interaction is one term."""
        if self.encoding is not None:
            return self.encoding.terms
        return tuple(Term(name, (j,), frozenset({name})) for j, name in enumerate(self.column_names))

    @property
    def notes(self) -> list[str]:
        """What every summary should say of the data."""
        count = self.dropped_rows
        return [f"{count} {'row was' if count == 1 else 'rows were'} dropped for missing values."] if count else []

    def describe(self, columns: Iterable[int]) -> str:
        """Columns for a message: by label for a frame, by index for an array."""
        labels = [repr(self.names[j]) if self.names else str(j) for j in columns]
        shown = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
        return f"column {shown}" if len(labels) == 1 else f"columns {shown}"
