"""Giving verdicts on the windows of new rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lifestream.monitor import Check, check_states
from lifestream.pipeline.checks.calibrated import CalibratedModel
from lifestream.pipeline.checks.history import Finding, Findings
from lifestream.pipeline.checks.windows import WindowPlan
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.gross import gross_notes


def judge_windows(
    context: Context, current: CalibratedModel, plans: Mapping[str, WindowPlan], floor: float | None
) -> Findings:
    """Judge each state's newest shard alone, and then its windows. All states go together."""
    checks: list[Check] = []

    def judge(due: Mapping[str, tuple[int, ...]]) -> list[Finding]:
        if not due:
            return []
        model, calibration = current.model, current.calibration
        states = current.gather(context, due)
        found = check_states(model, calibration, states, current.columns, floor)
        gross = gross_notes(current.catalogue, states.gross)
        checks.append(replace(found, notes=(*found.notes, *gross)))
        return [Finding(state, due[state], result) for state, result in checks[-1].states.items()]

    alone = judge({s: (plan.newest,) for s, plan in plans.items() if plan.newest is not None})
    late = {finding.state: finding for finding in alone if finding.result.verdict == "drift"}
    windows = {state: plan.windows(state in late) for state, plan in plans.items()}
    findings = []
    for turn in range(max(map(len, windows.values()), default=0)):
        findings += judge({s: own[turn] for s, own in windows.items() if turn < len(own)})
    return Findings(
        (*findings, *late.values()),
        all(found.calibrated for found in checks),
        tuple(dict.fromkeys(note for found in checks for note in found.notes)),
    )
