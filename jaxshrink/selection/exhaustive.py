"""The best subsets of every size, by branch and bound.

A node is a model together with the columns that it may still drop. It branches on the most useful of those, which is
either kept for good or dropped. No subset fits better than a model that contains it, so a node is abandoned once none
of its subsets can beat the leader of its size. Both branches have one free column fewer, so a whole level of the tree
is one stack of arrays.

That works on inverse Gram matrices, which nearly dependent columns would spoil. Such columns are settled first, in or
out, by Gram-Schmidt.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular

from jaxshrink.errors import InputError
from jaxshrink.selection import greedy
from jaxshrink.selection.leaders import Leaders
from jaxshrink.selection.least_squares import Residuals

# Work is counted in matrix entries visited, so that a search is refused or not whatever the machine and its load.
TRIAL = 1.5e8  # a second or two, after which the work so far is extrapolated to the whole tree
MOST_WORK = 2e9  # some tens of seconds
OVERHEAD = 2e4  # the cost of any step, in entries
STACK = 2**18  # the most entries in one stack of matrices
DISTINCT = 1e-3  # a column is safe in a Gram matrix if this share of its length is its own
DOUBT = 1e-11  # the share of an RSS that may be lost to rounding when a gain is subtracted from it
MOST_PAIRED = 2000  # columns whose pairs are all scored at once


class Nodes(NamedTuple):
    """N models, each of which may drop any of q free columns."""

    members: np.ndarray  # (N, p), a mask
    rss: np.ndarray  # (N,)
    free: np.ndarray  # (N, q), places in X
    coef: np.ndarray  # (N, q)
    inverse: np.ndarray  # (N, q, q), the free columns' block of the inverse Gram matrix

    def at(self, index: np.ndarray) -> "Nodes":
        return Nodes(*(field[index] for field in self))


class Search:
    """One search, which leaves its answer in ``leaders``."""

    def __init__(self, start: Residuals, leaders: Leaders, effort: float) -> None:
        self.start, self.leaders, self.effort = start, leaders, effort
        self.work, self.done = 0.0, 0.0  # the second is the share of the tree that is settled

    def run(self) -> None:
        """Search all subsets that hold the chosen columns, once greedy searches have set something to beat."""
        start = self.start
        (q, m), room = start.columns.shape, self.leaders.max_size - len(start.chosen)
        self.spend(q * m * min(room, q))
        greedy.forward(start, self.leaders)
        if q < min(m, 4 * room):
            self.spend(2 * q * q * m)
            greedy.backward(start, self.leaders)
        self.explore(start, 1.0)

    def spend(self, entries: float) -> None:
        self.work += entries + OVERHEAD
        if self.work > self.effort * max(TRIAL, self.done * MOST_WORK):
            raise InputError(
                f"An exhaustive search for up to {self.leaders.max_size} of {len(self.leaders.limits) - 1} columns was "
                "stopped, as it would take too long. Lower max_size, or use method='forward'. "
                "To allow 10 times the usual work, pass effort=10."
            )

    def explore(self, node: Residuals, share: float) -> None:
        """Search the ``share`` of the tree that adds to the chosen columns, however dependent the free ones are."""
        size, room = len(node.chosen), self.leaders.max_size - len(node.chosen)
        if not room or not len(node.free):
            return
        self.spend(node.columns.size)
        self.check(node.rss * (1 - DOUBT) - node.gains(), size + 1, lambda i: (*node.chosen, node.free[i]))
        if room == 1:
            return
        if room == 2:
            awkward = self.awkward_in_pairs(node)
        else:
            awkward, least_rss = self.awkward_together(node)
            if least_rss >= self.leaders.limits[size + 2 : size + len(node.free) + 1].max(initial=-np.inf):
                return
        for column in awkward:
            self.spend(2 * node.columns.size)
            taken, done, part = node.taking(column), self.done, share * min(room / len(node.free), 0.5)
            # If that made another column redundant, the other serves just as well in any subset.
            if len(taken.free) == len(node.free) - 1 or self.leaders.keep > 1:
                self.explore(taken, part)
            node, self.done, share = node.among(node.free != column), done + part, share - part
        if len(node.free) < 2:
            return
        members = np.isin(np.arange(len(self.leaders.limits) - 1), node.chosen)[None]
        if room == 2:
            gram, pull = node.columns @ node.columns.T, node.columns @ node.target
            self.add_up_to_two(members, np.array([node.rss]), node.free[None], gram[None], pull[None])
        else:
            self.descend(_root(node, members), share)

    def awkward_in_pairs(self, node: Residuals) -> np.ndarray:
        """Free columns without which no two are nearly parallel, and few enough are left to pair."""
        units = (node.columns / node.lengths[:, None])[:MOST_PAIRED]
        self.spend(len(units) * (len(units) + units.size / 50))
        parallel = np.tril((units @ units.T) ** 2 > 1 - _least_share(node) ** 2, -1).any(1)
        return np.append(node.free[:MOST_PAIRED][parallel], node.free[MOST_PAIRED:])

    def awkward_together(self, node: Residuals) -> tuple[np.ndarray, float]:
        """Free columns without which the rest are far from dependent, and a floor to the RSS of any subset."""
        self.spend(2 * OVERHEAD + node.columns.size * (2 + min(node.columns.shape) / 10))
        basis, triangle, order = qr((node.columns / node.lengths[:, None]).T, mode="economic", pivoting=True)
        distinct = np.sum(abs(np.diagonal(triangle)) > _least_share(node))
        return node.free[np.sort(order[distinct:])], np.sum((node.target - basis @ (node.target @ basis)) ** 2)

    def descend(self, root: Nodes, share: float) -> None:
        """Search below ``root``, whose free columns are far from dependent."""
        self.offer(root.members, root.rss)
        pending = [(root, share)]
        while pending:
            nodes, share = pending.pop()
            count, q = nodes.free.shape
            if count > 1 and nodes.inverse.size > STACK:
                # Halves drawn at random hold about equal work, so that the share done foretells the total.
                halves = np.array_split(np.random.default_rng(0).permutation(count), 2)
                pending += [(nodes.at(half), share / 2) for half in halves]
                continue
            # Adding two columns to the settled ones is a far shorter way than dropping all the others.
            nearly_full = nodes.members.sum(1) - q + 2 >= self.leaders.max_size
            if q > 2 and nearly_full.any():
                self.finish(nodes.at(nearly_full))
                nodes = nodes.at(~nearly_full)
            if q and len(nodes.rss):
                pending.append((self.branch(nodes), share))
            else:
                self.done += share

    def branch(self, nodes: Nodes) -> Nodes:
        """The children of ``nodes``, whose arrays are used up, that may yet hold a leader."""
        members, rss, free, coef, inverse = nodes
        self.spend(2 * OVERHEAD + inverse.size + 8 * coef.size + members.size)
        each, variance = np.arange(len(rss)), np.diagonal(inverse, axis1=1, axis2=2).copy()
        j = np.argmax(coef**2 / variance, axis=1)
        column, own_coef, own_variance, cross = free[each, j], coef[each, j], variance[each, j], inverse[each, j]
        # The last free column takes the place of the one that is settled.
        for field in (free, coef, variance, cross, inverse, inverse.swapaxes(1, 2)):
            field[each, j] = field[:, -1]
        free, coef, variance, cross = (field[:, :-1] for field in (free, coef, variance, cross))
        keeping = Nodes(members, rss, free, coef, inverse[:, :-1, :-1])

        slopes = cross / own_variance[:, None]
        dropping = keeping._replace(
            members=members & (np.arange(members.shape[1]) != column[:, None]),
            rss=rss + own_coef**2 / own_variance,
            coef=coef - slopes * own_coef[:, None],
        )
        self.offer(dropping.members, dropping.rss)

        # A drop only shrinks the inverse, so the parent's bounds both children, and few inverses need updating.
        signs = np.copysign(1, [keeping.coef, dropping.coef])
        signed_sums = signs * (keeping.inverse @ signs.transpose(1, 2, 0)).transpose(2, 0, 1)
        ceilings = (np.einsum("nij->ni", abs(keeping.inverse)) + signed_sums) / 2
        keeping = keeping.at(self.promising(keeping, variance, ceilings[0]))
        alive = self.promising(dropping, variance - slopes * cross, ceilings[1])
        dropping = dropping.at(alive)
        dropping.inverse[:] -= slopes[alive, :, None] * cross[alive, None, :]
        return Nodes(*map(np.concatenate, zip(keeping, dropping, strict=True)))

    def promising(self, nodes: Nodes, variance: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
        """Whether, for some d, dropping d columns from a node might give a leader: (N,).

        Dropping the set D costs ``coef[D]' inv(inverse[D, D]) coef[D]``. That is at least the cost of dropping any one
        of them, ``coef**2 / variance``. It is also at least the sum over D of ``coef**2 / ceiling``, where ``ceiling``
        is the row sums of those entries of ``inverse`` that have the sign of ``coef[i] * coef[j]``: for any t the cost
        is at least ``2 t'coef - t' inverse t``, and with ``t = coef / ceiling`` on D the last term is at most that sum.
        """
        squares = nodes.coef**2
        least_cost = np.maximum(np.sort(squares / variance), np.sort(squares / ceiling).cumsum(1))
        sizes = nodes.members.sum(1)[:, None] - np.arange(1, squares.shape[1] + 1)
        return (nodes.rss[:, None] + least_cost < self.leaders.limits[sizes]).any(1)

    def finish(self, nodes: Nodes) -> None:
        """Score the subsets of ``nodes`` that keep at most two free columns."""
        self.spend(nodes.inverse.size * (4 + nodes.free.shape[1] / 40))
        gram = np.linalg.inv(nodes.inverse)
        pull = np.einsum("nij,nj->ni", gram, nodes.coef)
        np.put_along_axis(nodes.members, nodes.free, False, axis=1)
        rss = nodes.rss + np.sum(pull * nodes.coef, axis=1)
        self.offer(nodes.members, rss)
        self.add_up_to_two(nodes.members, rss, nodes.free, gram, pull)

    def add_up_to_two(
        self, members: np.ndarray, rss: np.ndarray, free: np.ndarray, gram: np.ndarray, pull: np.ndarray
    ) -> None:
        """Offer N models of one size with each one, and each two, of their ``free`` (N, q) columns added.

        ``gram`` (N, q, q) and ``pull`` (N, q) are the inner products of those columns' residuals with each other and
        with the response's.
        """
        self.spend(OVERHEAD + 2 * gram.size)
        q, size, squares = free.shape[1], int(members[0].sum()), np.diagonal(gram, axis1=1, axis2=2)
        slopes = gram / squares[:, :, None]
        with_one = rss[:, None] * (1 - DOUBT) - pull**2 / squares
        gains = (pull[:, None] - slopes * pull[:, :, None]) ** 2 / (squares[:, None] - slopes * gram)
        with_two = np.where(np.tri(q, k=-1, dtype=bool), with_one[:, :, None] - gains, np.inf)
        for added, values in enumerate((with_one, with_two), 1):

            def subset(i: int, shape: tuple[int, ...] = values.shape) -> np.ndarray:
                node, *places = np.unravel_index(i, shape)
                return np.append(np.flatnonzero(members[node]), free[node, places])

            self.check(values.ravel(), size + added, subset)

    def check(self, floors: np.ndarray, size: int, members: Callable[[int], Iterable[int]]) -> None:
        """Fit those of N subsets whose RSS might be a leader's, given ``floors`` (N,) to it."""
        hopeful = np.flatnonzero(floors < self.leaders.limits[size])
        for i in hopeful[np.argsort(floors[hopeful], kind="stable")]:
            if max(floors[i], 0) >= self.leaders.limits[size]:
                break
            columns = list(members(i))
            self.spend(size * (OVERHEAD + size * len(self.start.target)))
            fitted = self.start.among(np.isin(self.start.free, columns)).taking_each(columns)
            self.leaders.enter(fitted.rss, fitted.chosen)

    def offer(self, members: np.ndarray, rss: np.ndarray) -> None:
        self.leaders.offer(rss, members.sum(1), lambda i: np.flatnonzero(members[i]))


def _least_share(node: Residuals) -> float:
    """The share of a free column's length that must be its own, for it to be distinct from the others."""
    return max(DISTINCT, np.max(node.noise / node.lengths))


def _root(node: Residuals, chosen: np.ndarray) -> Nodes:
    """The model that adds all the free columns to those that the mask ``chosen`` (1, p) marks."""
    basis, triangle = np.linalg.qr(node.columns.T)
    duals, fitted = solve_triangular(triangle, np.eye(len(triangle))), node.target @ basis
    duals /= np.linalg.norm(duals, axis=1, keepdims=True)  # units in which the absolute row sums are a close bound
    members = chosen | np.isin(np.arange(chosen.size), node.free)
    rss = np.sum((node.target - basis @ fitted) ** 2)
    return Nodes(members, rss[None], node.free[None].copy(), (duals @ fitted)[None], (duals @ duals.T)[None])
