"""Stable and shifting columns, hidden by a linear mixing."""

from __future__ import annotations

from functools import partial
from typing import Literal

import numpy as np

from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.datasets.problem import Labels, Problem, Seed, require_count

_HALF = 5
"""A unit test has this many invariant columns, and as many spurious ones."""
_COWS_AND_CAMELS = ((0.95, 0.3), (0.97, 0.5), (0.99, 0.7))


def make_planted(
    n_stable: int = 5,
    n_shifting: int = 5,
    n_states: int = 4,
    rows: int = 2000,
    *,
    supervised: bool = False,
    seed: Seed = None,
) -> Problem:
    """Gaussian states that differ only within a hidden subspace.

    The shifting columns get a new mean and covariance in each state. They and the stable columns
    are then mixed by one invertible matrix, which is not orthogonal. The test is one more state.

    Parameters
    ----------
    n_stable, n_shifting : int
        How many directions are the same in every state, and how many are not.
    n_states : int
    rows : int
        Rows in each state, and in the test.
    supervised : bool
        Add a label that multiplies every mean by ±1. The shifting columns then predict it better
        than the stable ones while learning, and point the wrong way in the test.
    seed : int or Generator, optional
    """
    require_count("n_stable", n_stable, 0)
    require_count("n_shifting", n_shifting, 0)
    require_count("n_stable + n_shifting", n_stable + n_shifting, 1)
    require_count("n_states", n_states, 1)
    require_count("rows", rows, 1)
    rng, width = np.random.default_rng(seed), n_stable + n_shifting
    mixing = _orthogonal(rng, width) * rng.uniform(0.5, 2, width) @ _orthogonal(rng, width)
    stable_mean = _orthogonal(rng, max(n_stable, 1))[0, :n_stable]
    shortcut = 2 * _orthogonal(rng, max(n_shifting, 1))[0, :n_shifting]

    def draw(usual_mean: Array) -> tuple[Array, Labels]:
        y = rng.integers(2, size=rows)
        mean = np.concatenate([stable_mean, usual_mean + 0.5 * rng.normal(size=n_shifting)])
        spread = np.exp(rng.uniform(-0.7, 0.7, (n_shifting, 1))) * _orthogonal(rng, n_shifting)
        columns = rng.normal(size=(rows, width))
        columns[:, n_stable:] = columns[:, n_stable:] @ spread
        return (columns + np.outer(2 * y - 1 if supervised else np.ones(rows), mean)) @ mixing, y

    Xs, ys = zip(*(draw(shortcut) for _ in range(n_states)), strict=True)
    X_test, y_test = draw(-shortcut)
    return Problem(
        np.concatenate(Xs),
        np.concatenate(ys) if supervised else None,
        np.repeat(np.arange(n_states), rows),
        X_test,
        y_test if supervised else None,
        partial(_unmix, np.linalg.inv(mixing)[:, :n_stable]),
    )


def make_unit_test(
    example: Literal["2s", "3s", "3s'"],
    n_states: int = 3,
    rows: int = 10_000,
    *,
    seed: Seed = None,
) -> Problem:
    """A linear unit test of Aubin et al. (2021), or the variant of Wang et al. (2022).

    Five invariant and five spurious columns are mixed by a random orthogonal matrix. The test
    draws afresh from the same states, and shuffles the rows of the spurious columns.

    Parameters
    ----------
    example : "2s", "3s" or "3s'"
        "2s" is cows and camels: a faint animal on a strong background that usually matches it.
        In "3s" the spurious class means change with the state, and it takes six states to reveal
        them all. In "3s'" their variance changes too.
    n_states : int
    rows : int
        Rows in each state, for learning and again for the test.
    seed : int or Generator, optional
    """
    if example not in ("2s", "3s", "3s'"):
        raise DataError(f"""The example must be "2s", "3s" or "3s'", not {example!r}.""")
    require_count("n_states", n_states, 1)
    require_count("rows", rows, 1)
    rng = np.random.default_rng(seed)
    mixing = _orthogonal(rng, 2 * _HALF)
    learning, test = [], []
    for state in range(n_states):
        if example != "2s":
            draw = partial(_small_margin, rng, rows, rng.normal(size=_HALF), example == "3s'")
        elif state < len(_COWS_AND_CAMELS):
            draw = partial(_cows_and_camels, rng, rows, *_COWS_AND_CAMELS[state])
        else:
            draw = partial(_cows_and_camels, rng, rows, rng.uniform(0.9, 1), rng.uniform(0.3, 0.7))
        invariant, spurious, y = draw()
        learning.append((np.hstack([invariant, spurious]) @ mixing, y))
        invariant, spurious, y = draw()
        test.append((np.hstack([invariant, rng.permutation(spurious)]) @ mixing, y))
    X, y = map(np.concatenate, zip(*learning, strict=True))
    X_test, y_test = map(np.concatenate, zip(*test, strict=True))
    states = np.repeat(np.arange(n_states), rows)
    return Problem(X, y, states, X_test, y_test, partial(_unmix, mixing[:_HALF].T))


def _cows_and_camels(
    rng: np.random.Generator, rows: int, matching: float, cows: float
) -> tuple[Array, Array, Labels]:
    animal = np.where(rng.random((rows, 1)) < cows, 1, -1)
    background = np.where(rng.random((rows, 1)) < matching, animal, -animal)
    invariant = 0.01 * rng.normal(animal, 0.1**0.5, (rows, _HALF))
    spurious = rng.normal(background, 0.1**0.5, (rows, _HALF))
    return invariant, spurious, (invariant.sum(axis=1) > 0).astype(np.int64)


def _small_margin(
    rng: np.random.Generator, rows: int, mean: Array, varying: bool
) -> tuple[Array, Array, Labels]:
    y = rng.permutation(rows) % 2
    sign = 2 * y[:, None] - 1
    spread = rng.uniform(0.1, 0.3) if varying else 0.1
    return rng.normal(0.1 * sign, 0.1, (rows, _HALF)), rng.normal(sign * mean, spread), y


def _orthogonal(rng: np.random.Generator, width: int) -> Array:
    Q, R = np.linalg.qr(rng.normal(size=(width, width)))
    return Q * np.sign(R.diagonal())


def _unmix(matrix: Rows, X: Rows) -> Rows:
    return X @ matrix
