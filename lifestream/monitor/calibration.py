"""What harmless states look like to a model, learned once by holding its own states out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary, add
from lifestream.core.wording import listed
from lifestream.heldout.folds import Split, deal, shuffled, splits_of
from lifestream.life.model import Model
from lifestream.life.solver import solve
from lifestream.monitor.baseline import Baseline, Trial, learn_baseline
from lifestream.monitor.columns import ColumnLimits, learn_column_limits
from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.noise import measure_noise, noise_of_tails
from lifestream.monitor.stretches import MOST_STATES, Stretches, measure_stretches
from lifestream.monitor.values import Ranges, learn_ranges
from lifestream.monitor.view import FEWEST_ROWS, View, can_condition, rows_needed

FEWEST_HELD_OUT = 3
_MOST_HELD_OUT = 50
_FOLDS = 10
_PLENTY = 100
"""The fewest states that one refit may learn from, if it is to serve all that are held out."""
_CLEAR_GAP = 3.0
_MOST_COMPARED = 200
"""How many learning states the columns' limits rest on."""
_MOST_INFLATION = 2.0


@dataclass(frozen=True, eq=False)
class Watch:
    """The tests beside the joint one, in one mode: with the rows' targets, or without."""

    separate: Baseline
    """The kept features one by one, for windows too small to test jointly."""
    columns: ColumnLimits | None = None
    stretches: Stretches | None = None

    def added(self, rows: float) -> tuple[Array, Array]:
        """What the order of rows adds to a window of this size: see `Stretches`."""
        return self.stretches.at(rows) if self.stretches else (np.zeros(2), np.zeros((2, 1)))


@dataclass(frozen=True, eq=False)
class Calibration:
    """All that checks need besides the model. It holds no rows."""

    pool_rows: float
    """How many equally weighted rows the pool is worth."""
    typical_rows: int
    """The size of the median learning state."""
    marginal: Baseline
    conditional: Baseline | None = None
    watches: tuple[Watch, ...] = ()
    """Without targets, then with. One stored by version 0.1 has none, and is made anew."""
    ranges: Ranges | None = None
    held_out: dict[str, float] = field(default_factory=dict)
    """Each held-out state's plain divergence in the kept features, one by one."""

    def watch(self, conditional: bool) -> Watch:
        return self.watches[bool(conditional and self.conditional)]

    def baseline(
        self, conditional: bool, rows: float, cells: int, floor: float | None = None
    ) -> Baseline:
        """The test of the kept features that suits a window of this size, with its limits."""
        joint = self.conditional if conditional and self.conditional else self.marginal
        watch = self.watch(conditional)
        small = replace(watch.separate, joint=False)
        added, _ = watch.added(rows)
        inflation = 1 + added / np.sum(small.limits(rows, cells), axis=0)
        # A few correlated rows span few directions, so their covariance cannot be inverted safely.
        fits = rows >= rows_needed(len(joint.weights), cells) and inflation.max() < _MOST_INFLATION
        if fits and (joint.calibrated or not small.calibrated or floor is not None):
            test, added = joint, (inflation - 1) * np.sum(joint.limits(rows, cells), axis=0)
        else:
            test = small
        test = test if floor is None else test.with_floor(floor)
        return replace(test, floor=test.floor + added)


def require_floor(floor: float | None) -> None:
    if floor is not None and not (
        isinstance(floor, int | float | np.number) and 0 <= floor < np.inf
    ):
        raise DataError(f"The floor must be a number of nats, 0 or more, not {floor!r}.")


_Trials = dict[tuple[bool, bool], dict[str, Trial]]
"""By whether the target was used and whether the test was joint, then by state."""


def calibrate(model: Model, states: States) -> Calibration:
    """Measure sampling noise and the variation between harmless states.

    This costs up to ten refits, each without a fold of the states. Taking a state's term out of
    `D` would be cheaper, but leaves it in the pool, and gives nearly the in-sample figure.

    Parameters
    ----------
    model
        The model to be deployed.
    states
        The states that it learned from, or those of them that remain.
    """
    model.require_basis("check")
    if foreign := sorted(set(states.rows) - set(model.states)):
        raise DataError(f"These are not the model's learning states: see {listed(foreign)}.")
    states, rng = model.compared(states), np.random.default_rng(0)
    names = shuffled(states)
    held_out, some = _hold_out(model, states, names), states.only(names[:_MOST_HELD_OUT])
    compared = states.only(names[:_MOST_COMPARED])
    learned = _try(model, some)
    by_column = model.feature_map.by_column

    joint, watches = {}, []
    for mode in _modes(model):
        view = View.of(model, mode)
        rows = _pooled_rows(model, some, view, names)
        kept_noise = measure_noise(rows[:, : model.k], 1000, rng)
        all_noise = kept_noise if model.k == model.pool.rank else measure_noise(rows, 200, rng)
        baselines = []
        for jointly in False, True:
            trials = held_out.get((mode, jointly), {})
            in_sample = learned.get((mode, jointly), {})
            calibrated = len(trials) >= FEWEST_HELD_OUT
            trials = (
                {s: _larger(t, in_sample[s]) for s, t in trials.items()}
                if calibrated
                else in_sample
            )
            noises = kept_noise, all_noise
            baselines.append(learn_baseline(trials, calibrated, jointly, model, noises))
        separate, joint[mode] = baselines
        columns = learn_column_limits(compared, view) if by_column else None
        cut = states.only(names[:MOST_STATES])
        stretches = measure_stretches(cut, view[: model.k], separate.weights)
        watches.append(Watch(separate, columns, stretches))

    spread = np.sqrt(model.pool.covariance.diagonal().clip(0))
    spread[list(model.null.constant)] = 0
    return Calibration(
        pool_rows=float(1 / np.sum(model.priors**2 / model.rows)),
        typical_rows=int(np.median(model.rows)),
        marginal=joint[False],
        conditional=joint.get(True),
        watches=tuple(watches),
        ranges=learn_ranges(compared, model.pool.mean, spread) if by_column else None,
        held_out={
            name: float(trial.parts.sum())
            for name, trial in held_out.get((model.pool.embedder.conditional, False), {}).items()
        },
    )


def _larger(held_out: Trial, learned: Trial) -> Trial:
    """For each part, the larger of a state's divergences: when held out, and when learned.

    A refit from few states can find calmer directions than the model has, and the limits must
    still pass the model's own states.
    """
    larger = learned.parts.sum(axis=1) > held_out.parts.sum(axis=1)
    return replace(held_out, parts=np.where(larger[:, None], learned.parts, held_out.parts))


def _modes(model: Model) -> tuple[bool, ...]:
    return (False, True) if model.pool.embedder.conditional else (False,)


def _hold_out(model: Model, states: States, names: Sequence[str]) -> _Trials:
    trials: _Trials = {}
    settings = replace(model.settings, n_components=model.k)
    for split in _splits(model, states.rows, names):
        # The other states alone may not support k features. Such a fold tells nothing.
        with suppress(DataError):
            refit = solve(states.only(split.learning), settings)
            trials = add(trials, _try(_break_ties(refit, model), states.only(split.held)))
    return trials


def _splits(model: Model, rows: Mapping[str, int], names: Sequence[str]) -> list[Split]:
    """The states of each refit, and those to try it on, which are the first of `names`."""
    if len(names) < FEWEST_HELD_OUT:
        return []
    tried, others = tuple(names[:_MOST_HELD_OUT]), tuple(names[_MOST_HELD_OUT:])
    # A fit from n rows errs by about k (rank − k) / n nats. Once that is well under the least
    # floor, more states would only cost time.
    enough = 4 * model.k * (model.pool.rank - model.k) / LEAST_FLOOR
    count = max(int(np.searchsorted(np.cumsum([rows[s] for s in others]), enough)) + 1, _PLENTY)
    if count <= len(others):
        return [Split(others[:count], tried)]
    splits = splits_of(deal(tried, ceil(_FOLDS * len(tried) / len(names))))
    return [Split(split.learning + others, split.held) for split in splits]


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
    trials: _Trials = {}
    for mode, view in views.items():
        if can_condition(model, moments) if mode else moments.count >= FEWEST_ROWS:
            seen = view(moments)
            trials[mode, False] = {name: Trial(seen.rows, seen.cells, seen.divergence(False), 0)}
            if seen.rows >= rows_needed(model.k, seen.cells):
                tails = noise_of_tails(view.residuals(summary.sample), seen.rows)
                trials[mode, True] = {name: Trial(seen.rows, seen.cells, seen.divergence(), tails)}
    return trials


def _pooled_rows(model: Model, states: States, view: View, order: Sequence[str]) -> Array:
    """A sample of the pool in the view's coordinates, each state in proportion to its prior."""
    priors = dict(zip(model.states, model.priors, strict=True))
    per_mass = min(2**15, max(2**22 // model.pool.rank, 512)) / sum(priors[s] for s in states.rows)
    quota = {name: ceil(priors[name] * per_mass) for name in states.rows}
    parts = states.total(partial(_residuals, view, quota), samples=True)
    return np.concatenate([parts[name] for name in order if name in parts])


def _residuals(
    view: View, quota: Mapping[str, int], name: str, summary: Summary
) -> dict[str, Array]:
    return {name: view.residuals(summary.sample, quota[name])}
