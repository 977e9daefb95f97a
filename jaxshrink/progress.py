"""Progress bars for long calls."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")

DELAY = 2  # seconds before a bar appears


def shown(items: Iterable[Item], what: str, total: int | None = None) -> Iterable[Item]:
    """``items``, counted off on a terminal or in a notebook once the loop has proved long, and never in a pipe."""
    from tqdm.auto import tqdm  # which looks for a notebook as it is imported

    return tqdm(items, what, total, leave=False, disable=None, delay=DELAY)
