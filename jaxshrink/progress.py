"""Progress bars for long calls."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm  # not tqdm.auto, which in a notebook without widgets warns and then shows nothing

Item = TypeVar("Item")

DELAY = 2  # seconds before a bar appears


def shown(items: Iterable[Item], what: str, total: int | None = None) -> Iterable[Item]:
    """``items``, counted off on a terminal or in a notebook once the loop has proved long, and never in a pipe."""
    stream = sys.stderr
    is_watched = stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))
    # Nested loops share one line, as a notebook cannot move the cursor up.
    return tqdm(items, what, total, leave=False, position=0, delay=DELAY) if is_watched else items
