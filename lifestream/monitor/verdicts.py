"""The verdicts on new states, from a frozen model and its calibration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lifestream.core.errors import DataError
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.core.wording import totals
from lifestream.life.model import Model
from lifestream.life.ratio import state_term
from lifestream.monitor import explanations
from lifestream.monitor.baseline import GROSS_SHIFT, Baseline, count_calm
from lifestream.monitor.blame import blame, blame_extrapolation
from lifestream.monitor.calibration import Calibration, require_floor
from lifestream.monitor.changes import Changes, find_changes
from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.perturbation import TermSum, prior_masses
from lifestream.monitor.results import Check, Part, StateCheck, Verdict
from lifestream.monitor.sensitivity import Features, detectable, with_columns
from lifestream.monitor.view import FEWEST_ROWS, PARTS, View, can_condition, rows_needed

Further = Callable[[Summary, StateCheck], StateCheck]
_LARGEST = 1e200
_MOST_DESCRIBED = 3
"""Of the columns that moved harmlessly."""


def check_states(
    model: Model,
    calibration: Calibration,
    states: States,
    columns: Sequence[str] | None = None,
    floor: float | None = None,
    further: Further | None = None,
) -> Check:
    """Judge each state, and measure what they would do to the model.

    Only the new states' summaries are read, and none of the learning states.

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
    further
        A further test, which may revise each state's finding. It must pickle.
    """
    judge = Judge.of(model, calibration, columns, floor)
    rows = states.rows
    if not rows:
        return Check({})
    term = partial(_term, judge, further, prior_masses(model, rows))
    results, sums, notes, uncalibrated = model.feature_map.over(states).total(term, samples=True)
    if len(results) == 1:
        effects = dict.fromkeys(sums, next(iter(results.values())).perturbation)
    else:
        effects = {group: total.effect(model) for group, total in sums.items()}
    return Check(
        states=dict(sorted(results.items())),
        together=effects.get("together"),
        harmless=effects.get("harmless"),
        calibrated=not uncalibrated,
        notes=tuple(notes),
    )


def _term(
    judge: Judge, further: Further | None, masses: Mapping[str, float], name: str, summary: Summary
) -> tuple[dict[str, StateCheck], dict[str, TermSum], dict[str, int], int]:
    """One state's finding, its part in the perturbations, its caveats, and 1 if uncalibrated."""
    completed = summary.completed()
    model, mass, moments = judge.model, masses[name], completed.moments
    result = further(summary, judge(completed)) if further else judge(completed)
    if result.score is None:
        return {name: result}, {}, {}, 0
    baseline, sums = judge.baseline(moments), {}
    if (term := state_term(model, moments)) is None:
        unlabelled = model.pool.embedder.conditional and not moments.labelled
        cause = "they have no target" if unlabelled else "their covariance is singular"
        note = f"These rows cannot show whether a refit would help, since {cause}."
        result = replace(result, notes=(*result.notes, note))
    else:
        added = TermSum(mass, mass * term)
        sums = dict.fromkeys(["together", "harmless"] if result.harmless else ["together"], added)
        result = replace(result, perturbation=added.effect(model))
    notes = dict.fromkeys(explanations.caveats(model, baseline, judge.floor is not None), 1)
    return {name: result}, sums, notes, int(not baseline.calibrated)


@dataclass(frozen=True, eq=False)
class Judge:
    """A model and its calibration, with what every verdict needs of them worked out once."""

    model: Model
    calibration: Calibration
    columns: Sequence[str]
    """For each feature. A category has several."""
    floor: float | None
    views: Mapping[bool, View]
    """Of all directions, by whether the target is used."""
    features: Mapping[bool, Features]

    @classmethod
    def of(
        cls,
        model: Model,
        calibration: Calibration,
        columns: Sequence[str] | None = None,
        floor: float | None = None,
    ) -> Judge:
        require_floor(floor)
        views = {mode: View.of(model, mode) for mode in {False, model.pool.embedder.conditional}}
        features = {mode: Features.of(model, view[: model.k]) for mode, view in views.items()}
        if columns is None:
            columns = [f"x{j}" for j in range(len(model.encoder.most_missing))]
        return cls(model, calibration, model.columns(columns), floor, views, features)

    def baseline(self, moments: Moments) -> Baseline:
        """The test that these rows get."""
        conditional = can_condition(self.model, moments)
        cells = self.views[conditional].cells(moments)
        return self.calibration.baseline(conditional, moments.count, cells, self.floor)

    def __call__(self, summary: Summary) -> StateCheck:
        moments = summary.moments
        self._validate(moments)
        view = self.views[can_condition(self.model, moments)]
        changes = find_changes(self.calibration, view, summary, self.floor)
        if moments.count >= FEWEST_ROWS:
            result, blamed = self._test_features(view, moments, changes)
        else:
            why = f"A verdict takes at least {FEWEST_ROWS} rows."
            result, blamed = StateCheck("too_few_rows", round(moments.count), why), {}
        if changes is not None:
            return self._with_columns(result, blamed, changes)
        return replace(result, columns=self._by_name(blamed))

    def _test_features(
        self, view: View, moments: Moments, changes: Changes | None
    ) -> tuple[StateCheck, dict[int, float]]:
        """The verdict on the kept features alone, and the columns behind a drift."""
        model, rows, conditional = self.model, round(moments.count), view.embedder.conditional
        baseline, seen = self.baseline(moments), view[: model.k](moments)
        divergences = seen.divergence(baseline.joint) @ baseline.weights
        limits = baseline.limits(rows, seen.cells)
        figures = np.column_stack([np.fmin(divergences, _LARGEST), *limits])  # NaN too
        parts = dict(zip(PARTS, (Part(*row) for row in figures.tolist()), strict=True))
        overall, differs = self._compare_all(view, baseline, moments, seen.cells)
        least = detectable(baseline, self.features[conditional], rows, seen.cells)
        if self.floor is None:
            least = with_columns(least, model, self.calibration, conditional)
        shifts = np.sort(least.shift)
        # Where state-dependent directions are kept, the sharper features speak for the check.
        calm = count_calm(model)
        blunt = shifts[-1] if calm == model.k else shifts[min(calm - 1, (len(shifts) - 1) // 2)]

        verdict: Verdict
        blamed: dict[int, float] = {}
        if any(part.score > 1 for part in parts.values()):
            verdict, why = "drift", explanations.kept_moved(parts)
            if changes and parts["covariance"].score <= 1:
                pushes = view.weights[: model.k] * changes.level
                blamed = blame_extrapolation(pushes, changes.outside, baseline, parts["mean"])
            blamed = blamed or blame(model, view, view(moments).state)
        elif (blunt > GROSS_SHIFT and self.floor is None) or not baseline.calibrated:
            verdict, why = "undecided", explanations.undecided(baseline, rows, float(shifts[-1]))
        elif differs:
            verdict, why = "absorbed", explanations.kept_held(parts)
        else:
            verdict, why = "ok", "No direction differs from the learning rows beyond noise."
        result = StateCheck(
            verdict=verdict,
            rows=rows,
            explanation=why,
            conditional=conditional,
            mean=parts["mean"],
            covariance=parts["covariance"],
            overall_divergence=overall,
            detectable_shift=float(shifts[-1]),
            notes=tuple(explanations.target_notes(model, moments, conditional)),
            joint=baseline.joint,
        )
        return result, blamed

    def _with_columns(
        self, result: StateCheck, blamed: dict[int, float], changes: Changes
    ) -> StateCheck:
        """Add the column tests to the verdict, and lead its explanation with the columns."""
        verdict, novel = result.verdict, list(changes.novel)
        if changes.faults:
            # A broken column is to blame whether or not it reached the features.
            verdict, blamed = "drift", dict.fromkeys(changes.faults, 1 / len(changes.faults))
        elif novel and verdict == "ok":
            verdict = "absorbed"
        told = list(dict.fromkeys([*blamed, *novel])) or changes.outside[:_MOST_DESCRIBED]
        described = changes.describe(told, self._name)
        sentences = [explanations.tell(described)] if described else []
        if verdict == "drift" and not blamed:
            sentences.append("No single column stands out.")
        if verdict == result.verdict:
            sentences.append(result.explanation)
        elif result.verdict == "ok":
            sentences.append("The kept features held.")
        return replace(
            result,
            verdict=verdict,
            explanation=" ".join(sentences),
            columns=self._by_name(blamed),
            novel=() if verdict == "drift" else tuple(dict.fromkeys(map(self._name, novel))),
            changes=described,
        )

    def _validate(self, moments: Moments) -> None:
        if moments.n_features != (learned := len(self.model.pool.mean)):
            raise DataError(f"The model has {learned} features, but the rows {moments.n_features}.")
        if not (np.isfinite(moments.scatter).all() and np.isfinite(moments.means).all()):
            raise DataError("The moments hold NaN or infinity, so they cannot be checked.")

    def _compare_all(
        self, view: View, baseline: Baseline, moments: Moments, cells: int
    ) -> tuple[float, bool]:
        """The divergence over all directions, and whether it is beyond sampling noise."""
        count = len(view.weights)
        joint = moments.count >= rows_needed(count, cells)
        divergence = float(np.fmin(view(moments).divergence(joint).sum(), _LARGEST))
        pool_rows = max(self.calibration.pool_rows, rows_needed(count, cells))
        sizes, even = (moments.count, pool_rows), np.ones(count)
        limit = sum(baseline.all_noise.upper(n, even, cells, joint).sum() for n in sizes)
        return divergence, bool(divergence > limit + LEAST_FLOOR)

    def _name(self, column: int) -> str:
        return self.columns[column]

    def _by_name(self, shares: Mapping[int, float]) -> dict[str, float]:
        return totals(map(self._name, shares), shares.values())
