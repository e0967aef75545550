"""Checking new states against a frozen model and its calibration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.core.wording import counted, listed
from lifestream.monitor.blame import blame
from lifestream.monitor.calibration import Baseline, Calibration, require_floor
from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.perturbation import TermSum, prior_masses, state_term
from lifestream.monitor.results import Check, Part, StateCheck, Verdict
from lifestream.monitor.sensitivity import detectable
from lifestream.monitor.view import (
    PARTS,
    View,
    can_condition,
    count_cells,
    rows_needed,
    unseen_classes,
)

_FEW_STATES = 5
_LARGEST = 1e200


def check_states(
    model: Model,
    calibration: Calibration,
    states: States,
    columns: Sequence[str] | None = None,
    floor: float | None = None,
) -> Check:
    """Judge each state, and measure what they would do to the model.

    Only moments are read, and none of the learning states.

    Parameters
    ----------
    model, calibration
        The deployed model, and the result of `calibrate` for it.
    states
        Rows that the model has not learned from, after its prefilter if it has one.
    columns
        The names of the input columns. By default `x0`, `x1`…
    floor
        The divergence beyond sampling noise to tolerate, in nats, in place of the calibrated one.
    """
    judge = Judge(model, calibration, columns, floor)
    rows = states.rows
    if not rows:
        return Check({})
    found, tallies = states.total(partial(_term, judge, prior_masses(model, rows)))
    if len(found) == 1:
        effects = dict.fromkeys(tallies, next(iter(found.values())).perturbation)
    else:
        effects = {group: tally.effect(model) for group, tally in tallies.items()}
    modes = {state.conditional for state in found.values() if state.divergence is not None}
    used = [calibration.baseline(mode) for mode in sorted(modes)]
    notes = [note for baseline in used for note in _caveats(baseline, floor is not None)]
    return Check(
        states=dict(sorted(found.items())),
        together=effects.get("together"),
        harmless=effects.get("harmless"),
        calibrated=floor is not None or all(baseline.calibrated for baseline in used),
        notes=tuple(dict.fromkeys(notes)),
    )


@dataclass(frozen=True, eq=False)
class Judge:
    """Gives the verdict on one set of rows."""

    model: Model
    calibration: Calibration
    columns: Sequence[str] | None = None
    floor: float | None = None

    def __post_init__(self) -> None:
        require_floor(self.floor)

    def __call__(self, moments: Moments) -> StateCheck:
        model, k, rows = self.model, self.model.k, round(moments.count)
        self._validate(moments)
        conditional = can_condition(model, moments)
        if rows < rows_needed(k):
            why = f"Judging {counted(k, 'feature')} takes at least {rows_needed(k)} rows."
            return StateCheck("too_few_rows", rows, why)

        baseline = self.calibration.baseline(conditional, self.floor)
        view = View.of(model, conditional)
        seen = view[:k](moments)
        divergences = np.fmin(seen.divergence() @ baseline.weights, _LARGEST)  # NaN too
        figures = np.column_stack([divergences, *baseline.limits(rows, seen.cells)])
        parts = dict(zip(PARTS, (Part(*row) for row in figures.tolist()), strict=True))
        overall, differs = self._compare_all(view, baseline, moments, seen.cells)

        verdict: Verdict
        columns: dict[str, float] = {}
        if moved := {name: part for name, part in parts.items() if part.score > 1}:
            blamed = blame(model, view, view(moments).state)
            columns = {self._name(column): share for column, share in blamed.items()}
            verdict, why = "drift", _explain_drift(moved, columns)
        elif differs or self._woken(moments):
            share = max(part.score for part in parts.values())
            verdict = "absorbed"
            why = f"The state differs, but the kept features held, at {share:.0%} of their limit."
        else:
            verdict, why = "ok", "No direction differs from the learning rows beyond noise."
        return StateCheck(
            verdict=verdict,
            rows=rows,
            explanation=why,
            conditional=conditional,
            mean=parts["mean"],
            covariance=parts["covariance"],
            overall_divergence=overall,
            columns=columns,
            detectable_shift=float(detectable(baseline, rows, seen.cells).shift.max()),
            notes=tuple(self._notes(moments, conditional)),
        )

    def _validate(self, moments: Moments) -> None:
        if moments.n_features != (learned := len(self.model.pool.mean)):
            raise DataError(f"The model has {learned} features, but the rows {moments.n_features}.")
        if not (np.isfinite(moments.scatter).all() and np.isfinite(moments.means).all()):
            raise DataError("The moments hold NaN or infinity, so they cannot be checked.")

    def _compare_all(
        self, view: View, baseline: Baseline, moments: Moments, cells: int
    ) -> tuple[float, bool]:
        """Few rows support few directions. The most dependent are the likeliest to differ."""
        count = min(len(view.weights), int(moments.count - rows_needed(0, cells)) // 2)
        divergence = float(np.fmin(view[-count:](moments).divergence().sum(), _LARGEST))
        noise, even = baseline.all_noise, np.ones(count)
        pool_rows = max(self.calibration.pool_rows, rows_needed(count, cells))
        limit = noise.upper(moments.count, even, cells) + noise.upper(pool_rows, even, cells)
        return divergence, bool(divergence > limit.sum() + LEAST_FLOOR)

    def _woken(self, moments: Moments) -> list[int]:
        """Features that were constant while learning, and so have no direction, but changed."""
        constant = np.array(self.model.null.constant, int)
        if not len(constant) or self.model.prefilter is not None:
            return []
        pool, own = self.model.pool, moments.marginal()
        moved = (own.mean - pool.mean)[constant] ** 2 + own.covariance.diagonal()[constant]
        return constant[moved > (1e-6 * pool.mean[constant]) ** 2].tolist()

    def _name(self, column: int) -> str:
        return f"x{column}" if self.columns is None else str(self.columns[column])

    def _notes(self, moments: Moments, conditional: bool) -> list[str]:
        notes = []
        if woken := self._woken(moments):
            names = listed(map(self._name, woken))
            notes.append(f"Constant while learning, so ignored, but different now: {names}.")
        if not self.model.pool.embedder.conditional:
            return notes
        if unseen := unseen_classes(self.model, moments):
            left_out = " Their means were not compared." if conditional else ""
            share = sum(unseen.values())
            notes.append(f"{share:.1%} of the rows are of new classes, {listed(unseen)}.{left_out}")
        if not conditional:
            if not moments.labelled:
                cause = "The rows have no target"
            elif moments.count < rows_needed(self.model.k, count_cells(moments)):
                cause = "The rows are too few to condition on the target"
            else:
                cause = "That is too many to leave out"
            notes.append(
                f"{cause}, so the features were compared regardless of it: a change in the "
                "target's own distribution can read as drift."
            )
        return notes


def _term(
    judge: Judge, masses: Mapping[str, float], name: str, summary: Summary
) -> tuple[dict[str, StateCheck], dict[str, TermSum]]:
    model, mass, moments = judge.model, masses[name], summary.moments
    found = judge(moments)
    if found.verdict == "too_few_rows":
        return {name: found}, {}
    if (term := state_term(model, moments)) is None:
        unlabelled = model.pool.embedder.conditional and not moments.labelled
        cause = "the model is conditional" if unlabelled else "their covariance is singular"
        note = f"These rows have no perturbation norms, since {cause}."
        return {name: replace(found, notes=(*found.notes, note))}, {}
    tally = TermSum(mass, mass * term)
    groups = ["together"] if found.verdict == "drift" else ["together", "harmless"]
    return {name: replace(found, perturbation=tally.effect(model))}, dict.fromkeys(groups, tally)


def _explain_drift(moved: Mapping[str, Part], columns: Mapping[str, float]) -> str:
    what = " and ".join(
        f"{name} ({_figure(part.divergence)} nats, limit {_figure(part.limit)})"
        for name, part in moved.items()
    )
    named = ", ".join(f"{name!r} ({share:.0%})" for name, share in list(columns.items())[:5])
    cause = f"Columns behind it: {named}." if columns else "No single column stands out."
    return f"The kept features moved in their {what}. {cause}"


def _figure(nats: float) -> str:
    return f"{nats:,.0f}" if 100 <= nats < 1e9 else f"{nats:.3g}"


def _caveats(baseline: Baseline, own_floor: bool) -> list[str]:
    notes = []
    if baseline.kept_noise.source == "moments":
        notes.append(
            "There is no sample of learning rows to resample, so sampling noise is a Gaussian χ², "
            "scaled to the learning states. Heavy tails can raise false alarms in small states."
        )
    if own_floor:
        return notes
    if not baseline.calibrated:
        notes.append(
            "The verdicts are uncalibrated: fewer than three learning states could be held out, "
            "so harmless states may read as drift. Learn from more states, or set a floor."
        )
    elif baseline.held_out < _FEW_STATES:
        notes.append(f"The floor rests on only {baseline.held_out} held-out states.")
    if baseline.odd:
        notes.append(
            f"The alarm's floor leaves out unusual learning states: {listed(baseline.odd)}."
        )
    return notes
