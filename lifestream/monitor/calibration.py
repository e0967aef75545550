"""What harmless states look like to a model, learned once by holding its own states out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError, listed
from lifestream.core.model import Model
from lifestream.core.solver import solve
from lifestream.core.states import States, Summary, add
from lifestream.monitor.floor import LEAST_FLOOR, find_odd, predict_floor, weigh_directions
from lifestream.monitor.noise import (
    Noise,
    gaussian_mean,
    gaussian_upper,
    measure_noise,
    noise_of_tails,
)
from lifestream.monitor.view import View, can_condition, rows_needed

FOLDS = 10
FEWEST_HELD_OUT = 3


@dataclass(frozen=True, eq=False)
class Baseline:
    """Harmless states in one mode: with their targets, or without."""

    calibrated: bool
    """False if too few states could be held out, so that the model judged its own."""
    floor: float
    """The divergence, beyond sampling noise, that a harmless state may have. In nats."""
    excess: dict[str, float]
    """That of each learning state with enough rows."""
    odd: tuple[str, ...]
    """Those that stood so far from the rest that they were left out of the floor."""
    kept_noise: Noise
    all_noise: Noise
    weights: Array = axes("kept")
    """The weight of each feature in the divergence."""
    wander: Array = axes("kept")
    """How far each feature's mean moves between states, in standard deviations."""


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
        return replace(own, floor=float(floor), weights=np.ones_like(own.weights))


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
    of_mean: Array
    of_covariance: Array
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
        The states that it learned from.
    seed
        For the folds and the resampling.
    """
    if model.settings.method == "paper":
        raise DataError("Checks need directions in the data, which the paper's method lacks.")
    if differing := set(states.rows) ^ set(model.states):
        raise DataError(
            f"These are not the model's learning states: see {listed(sorted(differing))}."
        )
    rng = np.random.default_rng(seed)
    held_out = _hold_out(model, states, rng)
    pooled = min(2**15, max(2**22 // model.pool.rank, 512))
    quota = {name: ceil(p * pooled) for name, p in zip(model.states, model.priors, strict=True)}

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


def _hold_out(model: Model, states: States, rng: np.random.Generator) -> _Trials:
    trials: _Trials = {mode: {} for mode in _modes(model)}
    if len(model.states) < FEWEST_HELD_OUT:
        return trials
    names = [model.states[i] for i in rng.permutation(len(model.states))]
    settings = replace(model.settings, n_components=model.k)
    for start in range(min(FOLDS, len(names))):
        fold = set(names[start::FOLDS])
        # The other states alone may not support k features. Such a fold tells nothing.
        with suppress(DataError):
            refit = solve(states.only(sorted(set(names) - fold)), settings)
            trials = add(trials, _try(refit, states.only(sorted(fold))))
    return trials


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
            trials[mode][name] = _Trial(seen.rows, seen.cells, *seen.divergence(), tails)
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
    even = np.ones(k)
    if not trials:
        return Baseline(False, LEAST_FLOOR, {}, (), noise, all_noise, even, np.zeros(k))
    names = sorted(trials)
    tried = [trials[name] for name in names]
    parts = np.array([trial.of_mean + trial.of_covariance for trial in tried])

    def beyond_noise(weights: Array) -> tuple[Array, float]:
        expected = weights.mean() * np.array([gaussian_mean(t.rows, k, t.cells) for t in tried])
        margin = np.array([gaussian_upper(t.rows, weights, t.cells) for t in tried]) - expected
        expected += weights.mean() * np.array([t.of_tails for t in tried])
        # A state much smaller than the rest must not set the floor by its noise alone.
        doubt = np.maximum(margin - 2 * np.median(margin), 0)
        return parts @ weights - expected - doubt, float(np.median(expected))

    excess, typical = beyond_noise(even)
    usual = ~find_odd(excess, typical)
    per_feature = parts - (parts.sum(axis=1) - excess)[:, None] / k
    weights = weigh_directions(per_feature[usual])
    excess, typical = beyond_noise(weights)
    drift_of_means = np.array([t.of_mean - t.cells / t.rows for t in tried])[usual]
    return Baseline(
        calibrated=calibrated,
        floor=predict_floor(excess[usual], typical),
        excess=dict(zip(names, excess.tolist(), strict=True)),
        odd=tuple(name for name, fine in zip(names, usual, strict=True) if not fine),
        kept_noise=noise,
        all_noise=all_noise,
        weights=weights,
        wander=np.sqrt(drift_of_means.mean(axis=0).clip(0)),
    )
