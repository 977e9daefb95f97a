"""Tables: as plain text, as HTML and as data frames. Each is made from a mapping of headings to columns."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

Columns = Mapping[str, Sequence[Any] | np.ndarray]


def number(value: Any) -> str:
    """Four significant digits for a float, and anything else as it prints."""
    return f"{value + 0:.4g}" if isinstance(value, float | np.floating) else str(value)


def table(columns: Columns, most_rows: int = 30) -> str:
    """Columns under their headings, the first aligned left and the rest right. A long table loses its middle."""
    cells = _cells(columns, most_rows)
    widths = [max(map(len, column)) for column in cells]
    aligned = [[cell.ljust(widths[0]) for cell in cells[0]]]
    aligned += [[cell.rjust(width) for cell in column] for column, width in zip(cells[1:], widths[1:], strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))


def html_table(columns: Columns, most_rows: int = 30) -> str:
    """`table` for a notebook, with every cell escaped."""

    def row(tag: str, first: str, *rest: str) -> str:
        others = "".join(f'<{tag} style="text-align: right">{escape(cell)}</{tag}>' for cell in rest)
        return f'<tr><th style="text-align: left">{escape(first)}</th>{others}</tr>'

    head, *body = zip(*_cells(columns, most_rows), strict=True)
    rows = "".join(row("td", *cells) for cells in body)
    # The classes stop MathJax from reading what lies between two dollar signs as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{row("th", *head)}</thead><tbody>{rows}</tbody></table>'
    )


def text(*parts: str | Columns) -> str:
    """Lines and tables, one under another."""
    return "\n".join(part if isinstance(part, str) else table(part) for part in parts)


def html(*parts: str | Columns) -> str:
    """`text` for a notebook."""
    blocks = (f"<p>{escape(part)}</p>" if isinstance(part, str) else html_table(part) for part in parts)
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def frame(columns: Columns) -> Any:
    """A pandas frame whose index is the first column."""
    import pandas as pd

    (heading, index), *rest = columns.items()
    return pd.DataFrame({name: np.asarray(values) for name, values in rest}, pd.Index(index, name=heading or None))


def _cells(columns: Columns, most_rows: int) -> list[list[str]]:
    length = len(next(iter(columns.values())))
    shown = (
        range(length) if length <= most_rows else [*range(most_rows // 2), -1, *range(length - most_rows // 2, length)]
    )
    return [[name, *("..." if i < 0 else number(values[i]) for i in shown)] for name, values in columns.items()]
