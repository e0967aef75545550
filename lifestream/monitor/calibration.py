"""What harmless states look like to a model, learned once by holding its own states out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.core.solver import solve
from lifestream.core.states import States, Summary, add
from lifestream.core.wording import listed
from lifestream.monitor.floor import LEAST_FLOOR, find_odd, predict_floor, weigh_directions
from lifestream.monitor.noise import (
    Noise,
    gaussian_mean,
    gaussian_upper,
    measure_noise,
    noise_of_tails,
)
from lifestream.monitor.view import PARTS, View, can_condition, rows_needed

FOLDS = 10
MOST_HELD_OUT = 50
_PLENTY = 100
FEWEST_HELD_OUT = 3
_CLEAR_GAP = 3.0
_MOST_ASSUMED_TAILS = 4.0


@dataclass(frozen=True, eq=False)
class Baseline:
    """Harmless states in one mode: with their targets, or without."""

    calibrated: bool
    """False if too few states could be held out, so that the model judged its own."""
    held_out: int
    """How many learning states the floor rests on."""
    odd: tuple[str, ...]
    """Those that stood so far from the rest that they were left out of the floor."""
    kept_noise: Noise
    all_noise: Noise
    floor: Array = axes("part")
    """The divergence that a harmless state may have beyond its expected noise, in nats."""
    overlap: Array = axes("part")
    """How much of that is the held-out states' own sampling noise."""
    calmest: Array = axes("part")
    """The least that a held-out state had."""
    weights: Array = axes("kept")
    """The weight of each feature in the divergence."""
    wander: Array = axes("kept")
    """How far each feature's mean moves between states, in standard deviations."""

    def limits(self, rows: float, cells: int) -> tuple[Array, Array]:
        """For each part, what sampling noise and what harmless variation may add to it."""
        noise = self.kept_noise.upper(rows, self.weights, cells)
        margin = noise - gaussian_mean(rows, self.weights, cells)
        return noise, self.floor - np.minimum(margin, self.overlap)


@dataclass(frozen=True, eq=False)
class Calibration:
    """All that checks need besides the model. It holds no rows."""

    pool_rows: float
    """How many equally weighted rows the pool is worth."""
    typical_rows: int
    """The size of the median learning state."""
    marginal: Baseline
    conditional: Baseline | None = None

    def baseline(self, conditional: bool, floor: float | None = None) -> Baseline:
        """The baseline of a mode. A user's floor applies to the plain, unweighted divergence."""
        own = self.conditional if conditional and self.conditional else self.marginal
        if floor is None:
            return own
        require_floor(floor)
        even, none = np.ones_like(own.weights), np.zeros_like(own.floor)
        return replace(own, floor=none + floor, overlap=none, weights=even)


def require_floor(floor: float | None) -> None:
    if floor is not None and not (
        isinstance(floor, int | float | np.number) and 0 <= floor < np.inf
    ):
        raise DataError(f"The floor must be a number of nats, 0 or more, not {floor!r}.")


@dataclass(frozen=True, eq=False)
class _Trial:
    """One learning state before one model: each kept feature's part of the divergence."""

    rows: float
    cells: int
    parts: Array
    of_tails: float


_Trials = dict[bool, dict[str, _Trial]]
"""By whether the target was used, then by state."""


def calibrate(model: Model, states: States, seed: int = 0) -> Calibration:
    """Measure sampling noise and the variation between harmless states.

    This costs up to ten refits, each without a fold of the states. Taking a state's term out of
    `D` would be cheaper, but leaves it in the pool, and gives nearly the in-sample figure.

    Parameters
    ----------
    model
        The model to be deployed.
    states
        The states that it learned from, or those of them that remain.
    seed
        For the folds and the resampling.
    """
    if model.settings.method == "paper":
        raise DataError("Checks need directions in the data, which the paper's method lacks.")
    if foreign := sorted(set(states.rows) - set(model.states)):
        raise DataError(f"These are not the model's learning states: see {listed(foreign)}.")
    rng = np.random.default_rng(seed)
    names = rng.permutation(np.array(list(states.rows), object)).tolist()
    held_out = _hold_out(model, states, names)
    priors, some = dict(zip(model.states, model.priors, strict=True)), names[:MOST_HELD_OUT]
    states, mass = states.only(some), sum(priors[name] for name in some)
    pooled = min(2**15, max(2**22 // model.pool.rank, 512))
    quota = {name: ceil(priors[name] / mass * pooled) for name in some}

    baselines = {}
    for mode in _modes(model):
        trials = held_out[mode]
        if not (calibrated := len(trials) >= FEWEST_HELD_OUT):
            trials = _try(model, states)[mode]
        rows = _pooled_rows(states, View.of(model, mode), quota)
        kept_noise = measure_noise(rows[:, : model.k], 1000, rng)
        all_noise = kept_noise if model.k == model.pool.rank else measure_noise(rows, 200, rng)
        baselines[mode] = _baseline(trials, calibrated, model.k, kept_noise, all_noise)
    return Calibration(
        pool_rows=float(1 / np.sum(model.priors**2 / model.rows)),
        typical_rows=int(np.median(model.rows)),
        marginal=baselines[False],
        conditional=baselines.get(True),
    )


def _modes(model: Model) -> tuple[bool, ...]:
    return (False, True) if model.pool.embedder.conditional else (False,)


def _hold_out(model: Model, states: States, names: Sequence[str]) -> _Trials:
    trials: _Trials = {mode: {} for mode in _modes(model)}
    settings = replace(model.settings, n_components=model.k)
    for learning, fold in _folds(model, states.rows, names):
        # The other states alone may not support k features. Such a fold tells nothing.
        with suppress(DataError):
            refit = solve(states.only(learning), settings)
            trials = add(trials, _try(_break_ties(refit, model), states.only(fold)))
    return trials


def _folds(
    model: Model, rows: Mapping[str, int], names: Sequence[str]
) -> list[tuple[Sequence[str], Sequence[str]]]:
    """The states of each refit, and those to try it on. `names` are in random order."""
    if len(names) < FEWEST_HELD_OUT:
        return []
    tried, others = names[:MOST_HELD_OUT], names[MOST_HELD_OUT:]
    # A fit from n rows errs by about k (rank − k) / n nats. Once that is well under the least
    # floor, more states would only cost time.
    enough = 4 * model.k * (model.pool.rank - model.k) / LEAST_FLOOR
    count = max(int(np.searchsorted(np.cumsum([rows[s] for s in others]), enough)) + 1, _PLENTY)
    if count <= len(others):
        return [(others[:count], tried)]
    count = min(ceil(FOLDS * len(tried) / len(names)), len(names))
    folds = [tried[start::count] for start in range(count)]
    return [([name for name in names if name not in fold], fold) for fold in folds]


def _break_ties(refit: Model, model: Model) -> Model:
    """The refit, choosing as the model did among directions that it cannot tell apart.

    With few states, a dependent direction may show in just one of them. A refit without that state
    keeps it by chance, which the model, clear of it by a wide gap, could never do. Counting that
    would put the floor at several standard deviations.
    """
    stable, tied, excess = model.independent, refit.independent, model.eigenvalues - 1
    if not (model.k <= stable < tied and stable < len(excess)):
        return refit
    if excess[stable] < _CLEAR_GAP * excess[stable - 1]:
        return refit
    V = refit.eigenvectors.copy()
    wanted = (refit.pool.colouring @ V[:, :tied]).T @ model.directions[:, :stable]
    turn = np.linalg.qr(wanted, mode="complete").Q
    near = turn[:, :stable]
    turn[:, :stable] = near @ np.linalg.eigh(near.T * refit.eigenvalues[:tied] @ near)[1]
    V[:, :tied] = V[:, :tied] @ turn
    return replace(refit, eigenvectors=V)


def _try(model: Model, states: States) -> _Trials:
    views = {mode: View.of(model, mode, model.k) for mode in _modes(model)}
    return states.total(partial(_trial, model, views), samples=True)


def _trial(model: Model, views: Mapping[bool, View], name: str, summary: Summary) -> _Trials:
    moments = summary.moments
    trials: _Trials = {mode: {} for mode in views}
    for mode, view in views.items():
        if can_condition(model, moments) if mode else moments.count >= rows_needed(model.k):
            seen = view(moments)
            tails = noise_of_tails(view.residuals(summary.sample), seen.rows)
            trials[mode][name] = _Trial(seen.rows, seen.cells, seen.divergence(), tails)
    return trials


def _pooled_rows(states: States, view: View, quota: Mapping[str, int]) -> Array:
    parts = states.total(partial(_residuals, view, quota), samples=True)
    return np.concatenate([parts[name] for name in sorted(parts)])


def _residuals(
    view: View, quota: Mapping[str, int], name: str, summary: Summary
) -> dict[str, Array]:
    return {name: view.residuals(summary.sample, quota[name])}


def _baseline(
    trials: Mapping[str, _Trial], calibrated: bool, k: int, noise: Noise, all_noise: Noise
) -> Baseline:
    even, none = np.ones(k), np.zeros(len(PARTS))
    if not trials:
        return Baseline(
            False, 0, (), noise, all_noise, none + LEAST_FLOOR, none, none, even, 0 * even
        )
    names = sorted(trials)
    tried = [trials[name] for name in names]
    parts = np.array([trial.parts for trial in tried])

    def beyond_noise(weights: Array) -> tuple[Array, Array]:
        expected = np.array([gaussian_mean(t.rows, weights, t.cells) for t in tried])
        margin = np.array([gaussian_upper(t.rows, weights, t.cells) for t in tried]) - expected
        expected[:, 1] += weights.mean() * np.array([t.of_tails for t in tried])
        # A state much smaller than the rest must not set the floor by its noise alone.
        doubt = np.maximum(margin - 2 * np.median(margin, axis=0), 0)
        return parts @ weights - expected - doubt, np.median(expected, axis=0)

    excess, typical = beyond_noise(even)
    if noise.source == "moments":
        # With no rows to show their tails, allow that the excess may be theirs.
        factor = 1 + np.median(excess[:, 1]) / typical[1]
        noise = Noise.constant("moments", np.clip(factor, 1, _MOST_ASSUMED_TAILS))
    usual = np.array([~find_odd(*part) for part in zip(excess.T, typical, strict=True)])
    harmless = usual[0] & usual[1]
    per_feature = parts.sum(axis=1) - (parts.sum(axis=2) - excess).sum(axis=1)[:, None] / k
    weights = weigh_directions(per_feature[harmless])
    excess, typical = beyond_noise(weights)
    floor = np.array(
        [predict_floor(excess[usual[i], i], typical[i], part) for i, part in enumerate(PARTS)]
    )
    drift_of_means = np.array([t.parts[0] - t.cells / t.rows for t in tried])[harmless]
    largest = max(tried, key=lambda trial: trial.rows)
    margin = noise.upper(largest.rows, weights, largest.cells) - typical
    return Baseline(
        calibrated=calibrated,
        held_out=len(names),
        odd=tuple(name for name, fine in zip(names, harmless, strict=True) if not fine),
        kept_noise=noise,
        all_noise=all_noise,
        floor=floor,
        overlap=np.clip(margin, 0, floor - LEAST_FLOOR),
        calmest=excess.min(axis=0).clip(0),
        weights=weights,
        wander=np.sqrt(drift_of_means.mean(axis=0).clip(0)),
    )
