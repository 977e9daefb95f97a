"""Reading the columns of a data frame, from any library that narwhals knows, as numbers and levels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError

from jaxshrink.errors import InputError
from jaxshrink.inputs import checks
from jaxshrink.inputs.schema import Levels

NUMERAL = re.compile(r"[\s$€£¥(<>+\-]*[.,]?\d[\d\s.,']*([eE][+\-]?\d+)?[\s$€£¥%)]*")
MANY_LEVELS = 50  # beyond this, text that seldom repeats is taken for an identifier


class Frame:
    """A caller's data frame, whose columns go by their labels as text."""

    def __init__(self, data: nw.DataFrame[Any]) -> None:
        self.data = data
        self.labels = {str(label): label for label in data.columns}
        self.index = nw.maybe_get_index(data)  # None where rows have no labels
        require_distinct(map(str, data.columns))

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """``value`` if it is a data frame, or a named series as a frame of one column; otherwise None."""
        try:
            data = nw.from_native(value, allow_series=True, pass_through=True)
        except DuplicateError as error:
            raise InputError(f"The frame's column names must differ, so rename or drop some. {error}") from None
        if isinstance(data, nw.LazyFrame):
            raise InputError("The frame is lazy. Collect it first.")
        if isinstance(data, nw.Series) and data.name not in (None, ""):
            data = data.to_frame()
        return cls(data) if isinstance(data, nw.DataFrame) else None

    def series(self, name: str) -> nw.Series[Any]:
        return self.data.get_column(self.labels[name])

    def column(self, name: str) -> np.ndarray:
        """One column's values (n,), of any dtype."""
        series = self.series(name)
        # Arrow's own conversion would put a level in the place of a missing one.
        return np.fromiter(series.to_list(), object) if _is_categorical(series) else series.to_numpy()


class Columns(NamedTuple):
    """Some of a frame's columns. A categorical one holds each row's place among its levels."""

    values: np.ndarray  # (n, m), NaN where missing
    names: tuple[str, ...]
    levels: tuple[Levels | None, ...]  # None for numbers

    def take(self, rows: Any) -> "Columns":
        """These ``rows``, and only the levels that they have."""
        values, levels = self.values[rows], list(self.levels)
        for j, own in self.categorical():
            seen, values[:, j] = np.unique(values[:, j], return_inverse=True)
            levels[j] = tuple(own[int(place)] for place in seen)
        return Columns(values, self.names, tuple(levels))

    def categorical(self) -> list[tuple[int, Levels]]:
        """The place and the levels of each categorical column."""
        return [(j, levels) for j, levels in enumerate(self.levels) if levels is not None]


def read(frame: Frame, names: Sequence[str]) -> Columns:
    """The columns called ``names``, and no others."""
    if absent := [name for name in names if name not in frame.labels]:
        shown = ", ".join(map(repr, absent[:20]))
        hint = " Pass one row as a frame, such as frame[:1], not as a series." * (len(frame.labels) == 1)
        raise InputError(f"X lacks column{'s' * (len(absent) > 1)} {shown}, which the fit used.{hint}")
    if tuple(names) == tuple(frame.labels):  # a wide frame of one kind of number is read whole
        dtypes = set(frame.data.schema.values())
        if len(dtypes) == 1 and dtypes.pop().is_numeric():
            return Columns(frame.data.to_numpy().astype(float, copy=False), tuple(names), (None,) * len(names))
    values, levels = np.empty((len(frame.data), len(names)), order="F"), []
    for j, name in enumerate(names):
        values[:, j], own = _column(frame, name)
        levels.append(own)
    return Columns(values, tuple(names), tuple(levels))


def _column(frame: Frame, name: str) -> tuple[np.ndarray, Levels | None]:
    series = frame.series(name)
    if series.dtype.is_temporal():
        raise InputError(
            f"Column {name!r} holds dates or times. Convert them to numbers in a unit of your choice, such as days "
            "since a starting date."
        )
    values = frame.column(name)
    if values.dtype.kind in "biuf":
        return values, None
    absent = checks.is_missing(values)
    given, result = values[~absent].tolist(), np.full(len(values), np.nan)
    is_text = [isinstance(value, str) for value in given]
    if _is_categorical(series) and (series.implementation.is_pandas_like() or series.dtype == nw.Enum):
        levels = tuple(series.dtype.categories if series.dtype == nw.Enum else series.cat.get_categories().to_list())  # type: ignore[attr-defined]
    elif given and (all(is_text) or _is_categorical(series)):
        levels = tuple(sorted(set(given)))
    else:
        for row, value, text in zip(np.flatnonzero(~absent), given, is_text, strict=True):
            if text or not checks.is_number(value):
                raise InputError(
                    f"Column {name!r} must hold only real numbers or only text, but is {value!r} at row "
                    f"{checks.label(frame.index, row)}. Convert it, or leave it out."
                )
        result[~absent] = given
        return result, None
    places = {level: place for place, level in enumerate(levels)}
    result[~absent] = [places[value] for value in given]
    return result, levels


def _is_categorical(series: nw.Series[Any]) -> bool:
    return series.dtype in (nw.Categorical, nw.Enum)


def require_categories(frame: Frame, columns: Columns, declared: Iterable[str], rows: checks.Labels) -> None:
    """Refuse text that was hardly meant as categories, unless its dtype says so or it is among ``declared``."""
    for j, levels in columns.categorical():
        name = columns.names[j]
        if name in declared or _is_categorical(frame.series(name)):
            continue
        way_out = "If they are categories, give the column a categorical dtype, or wrap it in C() in a formula."
        numerals = np.array([NUMERAL.fullmatch(level) is not None for level in levels])
        places = columns.values[:, j].astype(int)
        if max(numerals.mean(), numerals[places].mean()) > 0.5:
            row = int(np.argmin(np.array(list(map(checks.is_number, levels)))[places]))
            raise InputError(
                f"Column {name!r} holds numbers as text, such as {levels[places[row]]!r} at row "
                f"{checks.label(rows, row)}. Convert it to numbers. {way_out}"
            )
        if len(levels) > max(MANY_LEVELS, len(places) / 2):
            raise InputError(
                f"Column {name!r} has {len(levels)} different texts in {len(places)} rows, such as {levels[0]!r}, as "
                f"identifiers or dates would. Leave it out, or convert it. {way_out}"
            )


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Several columns are called {repeated[0]!r}. Rename or drop some.")


def unseen_level(what: str, level: Any, row: str, known: Levels) -> InputError:
    shown = ", ".join(map(repr, known[:10])) + ", ..." * (len(known) > 10)
    return InputError(
        f"{what} is {level!r} at row {row}, which is not among the fit's levels ({shown}). Recode it, or drop the row."
    )


def conformed(columns: Columns, levels: tuple[Levels | None, ...], rows: checks.Labels) -> Columns:
    """New rows, none missing, as the same kinds of column with the same ``levels`` as the training rows."""
    if columns.levels == levels:
        return columns
    values = columns.values.copy()
    for j, (name, own, known) in enumerate(zip(columns.names, columns.levels, levels, strict=True)):
        if own is None and known is None:
            continue
        given = values[:, j].tolist() if own is None else [own[int(place)] for place in values[:, j]]
        places = {level: place for place, level in enumerate(known or ())}
        for row, value in enumerate(given):
            if known is None and (isinstance(value, str) or not checks.is_number(value)):
                raise InputError(
                    f"Column {name!r} held numbers when fitted, but is {value!r} at row {checks.label(rows, row)}. "
                    "Convert it to numbers."
                )
            if known is not None and value not in places:
                raise unseen_level(f"Column {name!r}", value, checks.label(rows, row), known)
        values[:, j] = given if known is None else [places[value] for value in given]
    return Columns(values, columns.names, levels)
