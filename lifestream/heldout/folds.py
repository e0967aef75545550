"""Dealing states into folds, and visiting each state with what was learned without it.

The deal follows the states' moments. So it does not depend on their names, on the order of rows
or columns, or on how the rows were split into files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import TypeVar

import numpy as np

from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary
from lifestream.core.subspace import deviations, reciprocal

T = TypeVar("T")

FOLDS = 5
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Split:
    """One fold: the states to learn from, and those that are held out."""

    learning: tuple[str, ...]
    held: tuple[str, ...]


def ranked(states: States) -> list[str]:
    """The states in an order that their moments decide, by one pass over them.

    They are sorted by the sum of their features' squared correlations, which neither the columns'
    order nor their units change. Ties go by size, means and spreads, and only copies by name.
    """
    keys = states.total(_sort_key)
    return sorted(keys, key=lambda name: (keys[name], name))


def _sort_key(name: str, summary: Summary) -> dict[str, tuple[float, ...]]:
    moments = summary.moments.marginal()
    scale = deviations(moments)
    squares, factors = np.triu(moments.covariance, 1) ** 2, reciprocal(scale) ** 2
    sums = factors @ squares @ factors, moments.count, *np.arcsinh([moments.mean, scale]).sum(1)
    return {name: tuple(float(f"{value:.6g}") for value in sums)}  # so that rounding breaks no tie


def shuffled(states: States) -> list[str]:
    """The states in an order of which every prefix is an even sample of `ranked`."""
    names = ranked(states)
    return [names[i] for i in np.argsort((np.arange(len(names)) * _GOLDEN + 0.5) % 1)]


def deal(
    names: Sequence[str], count: int = FOLDS, kept: Mapping[str, int] | None = None
) -> dict[str, int]:
    """The fold of each of these `ranked` states, from 0 to `count − 1`.

    A state in `kept`, an earlier deal, stays in its fold however its rows have changed, so what
    was cached by fold still holds. Each other state joins the fold that has the fewest.
    """
    folds = {name: kept[name] for name in names if kept and name in kept}
    sizes = np.bincount(np.array(list(folds.values()), int), minlength=count)
    for name in names:
        if name not in folds:
            folds[name] = int(sizes.argmin())
            sizes[folds[name]] += 1
    return folds


def splits_of(folds: Mapping[str, int]) -> list[Split]:
    """A split for each fold of a `deal` that has a state, in the order of their numbers."""
    return [
        Split(
            learning=tuple(name for name in folds if folds[name] != fold),
            held=tuple(name for name in folds if folds[name] == fold),
        )
        for fold in sorted(set(folds.values()))
    ]


def count_folds(states: int, wanted: int | None = None, forward: bool = False) -> int:
    """How many folds so many states get. Each leaves two to learn from, unless there are two."""
    if wanted is not None and not (isinstance(wanted, int | np.integer) and wanted >= 2):
        raise DataError(f"The number of folds must be a whole number from 2, not {wanted!r}.")
    count = min(states, wanted or FOLDS)
    if not forward:
        return count if states - ceil(states / count) >= 2 else states
    if states < 3:
        raise DataError("Folds that run forward need three states: two to learn, one to test.")
    return min(count, states - 2)


def split_states(
    states: States, folds: int | None = None, order: Sequence[str] | None = None
) -> list[Split]:
    """Splits that hold out each state once.

    Given the states' `order` in time, each split learns only from the states before those that it
    holds out, and the first few are never held out.
    """
    if order is None:
        return splits_of(deal(ranked(states), count_folds(len(states.rows), folds)))
    count = count_folds(len(order), folds, forward=True)
    blocks = np.array_split(np.arange(max(len(order) // (count + 1), 2), len(order)), count)
    return [Split(tuple(order[: b[0]]), tuple(order[b[0] : b[-1] + 1])) for b in blocks]


def out_of_fold(
    states: States,
    splits: Iterable[Split],
    learn: Callable[[Split], Callable[[Summary], T] | None],
    *,
    samples: bool = True,
) -> dict[str, T]:
    """For each held-out state, `learn(its split)(its summary)`: its outputs, say, or its score.

    `learn` runs here, one split at a time, and returns None where nothing can be learned. What it
    returns runs where the states lie, so it must pickle. `samples` is as in `States.total`.
    """
    results: dict[str, T] = {}
    for split in splits:
        if (learned := learn(split)) is not None:
            results |= score_held(states, split, learned, samples=samples)
    return results


def score_held(
    states: States, split: Split, learned: Callable[[Summary], T], *, samples: bool = True
) -> dict[str, T]:
    """One split's part of `out_of_fold`."""
    return states.only(split.held).total(partial(_named, learned), samples=samples)


def _named(learned: Callable[[Summary], T], name: str, summary: Summary) -> dict[str, T]:
    return {name: learned(summary)}
