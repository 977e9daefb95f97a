"""The best subsets of each size that a search has met."""

from bisect import bisect_right
from collections.abc import Callable, Iterable

import numpy as np

TIE = 1e-10  # sums of squares this close are equal, and the subset met first stays ahead


class Leaders:
    """Up to ``keep`` subsets of each size from 0 to ``max_size``, in order of RSS.

    Attributes:
        limits: (p + 1,), the RSS that a subset of each size has to beat to be kept.
    """

    def __init__(self, n_columns: int, max_size: int, keep: int, least_rss: float) -> None:
        self.max_size, self.keep, self.least_rss = max_size, keep, least_rss
        self.ranked: list[list[tuple[float, frozenset[int]]]] = [[] for _ in range(max_size + 1)]
        self.limits = np.where(np.arange(n_columns + 1) <= max_size, np.inf, -np.inf)

    def offer(self, rss: np.ndarray, sizes: np.ndarray | int, members: Callable[[int], Iterable[int]]) -> None:
        """Consider N subsets with these ``rss`` (N,) and ``sizes``. ``members(i)`` lists the columns of the ith."""
        sizes = np.broadcast_to(sizes, rss.shape)
        hopeful = np.flatnonzero(rss < self.limits[sizes])
        for i in hopeful[np.argsort(rss[hopeful], kind="stable")]:
            if rss[i] < self.limits[sizes[i]]:
                self.enter(rss[i], members(i))

    def enter(self, rss: float, columns: Iterable[int]) -> None:
        """Consider one subset."""
        subset = frozenset(map(int, columns))
        if rss >= self.limits[len(subset)] or any(subset == other for _, other in self.ranked[len(subset)]):
            return
        ranked, limit = self.ranked[len(subset)], rss - TIE * abs(rss) - self.least_rss
        ranked.insert(bisect_right(ranked, rss, key=lambda entry: entry[0]), (limit, subset))
        del ranked[self.keep :]
        if len(ranked) == self.keep:
            self.limits[len(subset)] = ranked[-1][0]

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """The L subsets as masks (L, p), by size and then by RSS, and the rank (L,) of each in its size, from 0."""
        entries = [(rank, subset) for ranked in self.ranked for rank, (_, subset) in enumerate(ranked)]
        selected = np.zeros((len(entries), len(self.limits) - 1), bool)
        for row, (_, subset) in zip(selected, entries, strict=True):
            row[list(subset)] = True
        return selected, np.array([rank for rank, _ in entries])
