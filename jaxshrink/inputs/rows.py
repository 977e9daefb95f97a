"""Keeping the arguments that have a value for each row in step with the rows of ``X``."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from jaxshrink.arrays import is_traced
from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.inputs.frames import Frame


def index_of(values: Any) -> Any:
    """The labels of the rows, if ``values`` has any."""
    return values.index if is_pandas_like_series(values) or is_pandas_like_dataframe(values) else None


@dataclass(frozen=True)
class Rows:
    """The rows that the caller gave, and those of them that are kept."""

    count: int
    index: Any = None  # the labels of X's rows, in pandas
    frame: Frame | None = None  # whose columns an argument may name
    implicit: frozenset[str] = frozenset()  # its columns that are predictors only through a formula's dot
    shared_index: Any = None  # which every pandas argument must have: X's, or else the first such argument's
    kept: np.ndarray | None = None  # places among the rows given; None for all

    @classmethod
    def of_new(cls, X: Any) -> Self:
        """Rows to predict for, where all that matters is how an offset is matched to them."""
        index = index_of(X)
        return cls(0 if index is None else len(index), index, Frame.of(X), shared_index=index)

    @property
    def labels(self) -> checks.Labels:
        """What messages call the rows that are kept."""
        if self.kept is None or self.index is None:
            return self.index if self.kept is None else self.kept.tolist()
        return self.index[self.kept]

    def indexed_like(self, arguments: Iterable[Any]) -> Self:
        indexes = (self.index, *map(index_of, arguments))
        return replace(self, shared_index=next((x for x in indexes if x is not None and len(x) == self.count), None))

    def read(self, name: str, values: Any) -> Any:
        """An argument, or the column that it names, for the rows kept. The caller checks its shape and its values."""
        if values is None:
            return None
        if isinstance(values, str):
            values = self._named(name, values)
        self._require_aligned(name, index_of(values))
        if self.kept is None:
            return values
        return checks.per_row(name, checks.as_array(name, values), self.count, matrix_allowed=True)[self.kept]

    def complete(self, **arguments: Any) -> Self:
        """Without the rows at which any of ``arguments`` is missing."""
        absent = np.zeros(self.count, bool)
        for name, values in arguments.items():
            if is_traced(values):
                raise InputError(f"missing='drop' needs to see {name}, which is traced. Drop the rows beforehand.")
            if values is not None and (array := checks.as_array(name, self.read(name, values))).size:
                array = checks.per_row(name, array, self.count, matrix_allowed=True)
                absent |= checks.is_missing(array).reshape(self.count, -1).any(1)
        if absent.all():
            raise InputError("Every row has a missing value, so missing='drop' leaves none. Leave out empty columns.")
        return replace(self, kept=np.flatnonzero(~absent)) if absent.any() else self

    def _named(self, name: str, column: str) -> np.ndarray:
        if self.frame is None:
            raise InputError(f"{name} can name a column only beside a formula. Pass the values of {column!r} instead.")
        if column not in self.frame.labels:
            hint = checks.suggestion(column, self.frame.labels)
            raise InputError(f"{name} names the column {column!r}, which the frame lacks.{hint}")
        if column in self.implicit:
            raise InputError(f"{name} names {column!r}, which the formula's dot makes a predictor. Write . - {column}")
        return self.frame.column(column)

    def _require_aligned(self, name: str, index: Any) -> None:
        """Going by label and going by position are each a silent mistake for some callers, so they must agree."""
        if self.shared_index is None or index is None or len(index) != self.count or index.equals(self.shared_index):
            return
        for row, (own, other) in enumerate(zip(index, self.shared_index, strict=True)):
            if str(own) != str(other):  # as text, since a missing label cannot be compared
                raise InputError(
                    f"The index of {name} differs from that of the other data: at position {row} it is {own!r}, not "
                    f"{other!r}. Pass {name}.loc[X.index] to match rows by label, or {name}.to_numpy() by position."
                )
