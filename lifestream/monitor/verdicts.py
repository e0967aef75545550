"""Checking new states against a frozen model and its calibration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lifestream.core.states import States, Summary
from lifestream.life.model import Model
from lifestream.life.ratio import state_term
from lifestream.monitor.calibration import Calibration
from lifestream.monitor.explanations import caveats
from lifestream.monitor.judge import Judge
from lifestream.monitor.perturbation import TermSum, prior_masses
from lifestream.monitor.results import Check, StateCheck

Further = Callable[[Summary, StateCheck], StateCheck]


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
    found, sums, notes, uncalibrated = model.feature_map.over(states).total(term, samples=True)
    if len(found) == 1:
        effects = dict.fromkeys(sums, next(iter(found.values())).perturbation)
    else:
        effects = {group: total.effect(model) for group, total in sums.items()}
    return Check(
        states=dict(sorted(found.items())),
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
    found = further(summary, judge(completed)) if further else judge(completed)
    if found.score is None:
        return {name: found}, {}, {}, 0
    baseline, sums = judge.baseline(moments), {}
    if (term := state_term(model, moments)) is None:
        unlabelled = model.pool.embedder.conditional and not moments.labelled
        cause = "they have no target" if unlabelled else "their covariance is singular"
        note = f"These rows cannot show whether a refit would help, since {cause}."
        found = replace(found, notes=(*found.notes, note))
    else:
        own = TermSum(mass, mass * term)
        sums = dict.fromkeys(["together", "harmless"] if found.harmless else ["together"], own)
        found = replace(found, perturbation=own.effect(model))
    notes = dict.fromkeys(caveats(model, baseline, judge.floor is not None), 1)
    return {name: found}, sums, notes, int(not baseline.calibrated)
