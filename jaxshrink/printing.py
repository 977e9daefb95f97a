"""Plain-text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def number(value: Any) -> str:
    """Four significant digits for a float, and anything else as it prints."""
    return f"{value + 0:.4g}" if isinstance(value, float | np.floating) else str(value)


def table(columns: Mapping[str, Sequence[Any] | np.ndarray], most_rows: int = 30) -> str:
    """Columns under their headings, the first aligned left and the rest right. A long table loses its middle."""
    length = len(next(iter(columns.values())))
    shown = (
        range(length) if length <= most_rows else [*range(most_rows // 2), -1, *range(length - most_rows // 2, length)]
    )
    cells = [[name, *("..." if i < 0 else number(values[i]) for i in shown)] for name, values in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    aligned = [[cell.ljust(widths[0]) for cell in cells[0]]]
    aligned += [[cell.rjust(width) for cell in column] for column, width in zip(cells[1:], widths[1:], strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))
