"""Giving verdicts on the windows of new rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lifestream.monitor import Check, StateCheck
from lifestream.pipeline.checks.calibrated import CalibratedModel, load_reference
from lifestream.pipeline.checks.gaps import losses, usual_loss, with_gaps
from lifestream.pipeline.checks.history import Finding, Findings
from lifestream.pipeline.checks.windows import WindowPlan
from lifestream.pipeline.context import Context


def judge_windows(
    context: Context, current: CalibratedModel, plans: Mapping[str, WindowPlan], floor: float | None
) -> Findings:
    """Judge each state's newest shard alone, and then its windows. All states go together."""
    if not plans:
        return Findings((), True, ())
    checks: list[Check] = []
    catalogue, reference = current.catalogue, load_reference(context, current)
    usual = usual_loss(catalogue, current.number)

    def judge(due: Mapping[str, tuple[int, ...]]) -> list[Finding]:
        if not due:
            return []
        states = current.gather(context, due)
        found = current.check(states, floor)
        checks.append(replace(found, notes=(*found.notes, *states.notes(catalogue))))
        results = dict(found.states)
        passed = {s: due[s] for s, own in results.items() if own.verdict != "drift"}
        if reference and passed:
            again = reference.check(reference.gather(context, passed), floor).states
            results |= {s: _graver(results[s], again[s], reference.number) for s in again}
        shards = {s: losses(catalogue, due[s]) for s in results}
        return [Finding(s, due[s], with_gaps(own, shards[s], usual)) for s, own in results.items()]

    alone = judge({s: (plan.newest,) for s, plan in plans.items() if plan.newest is not None})
    late = {finding.state: finding for finding in alone if finding.result.flagged}
    windows = {state: plan.windows(state in late) for state, plan in plans.items()}
    findings = []
    for turn in range(max(map(len, windows.values()), default=0)):
        findings += judge({s: own[turn] for s, own in windows.items() if turn < len(own)})
    return Findings(
        (*findings, *late.values()),
        all(found.calibrated for found in checks),
        tuple(dict.fromkeys(note for found in checks for note in found.notes)),
    )


def _graver(found: StateCheck, fixed: StateCheck, reference: int) -> StateCheck:
    """The reference's finding, if it flags what the current model has grown used to."""
    if not fixed.flagged or (found.novel and fixed.verdict != "drift"):
        return found
    why = f"{fixed.explanation} That is against model {reference}, the fixed reference."
    return replace(fixed, explanation=why, perturbation=found.perturbation, reference=reference)
