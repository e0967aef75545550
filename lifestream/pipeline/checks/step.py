"""The check step: verdicts on the rows that the current model has not learned from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lifestream.core.wording import listed
from lifestream.monitor import Check, Sensitivity, check_states
from lifestream.monitor import sensitivity as state_sensitivity
from lifestream.monitor.calibration import require_floor
from lifestream.monitor.results import SEVERITY
from lifestream.pipeline.checks.deployed import Deployed, deploy
from lifestream.pipeline.checks.history import Finding, Findings, load_findings, save_findings
from lifestream.pipeline.checks.running_sums import TABLE, RunningSums, tally
from lifestream.pipeline.checks.windows import WindowPlan, plan_windows
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments import step as moments
from lifestream.pipeline.records import codec, row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream_storage.errors import ConflictError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now

MOST_REPEATED = 20
"""Beside new findings, how many earlier ones without drift are reported again."""


@dataclass(frozen=True, kw_only=True)
class StoreCheck(Check):
    """A `Check` of a store.

    `together`, `harmless` and the advice cover all rows checked against this model so far.

    Attributes
    ----------
    model : int
        The version that the rows were checked against.
    number : int or None
        This check's number in the history. None if nothing was new, so nothing was recorded.
    new : tuple of str
        The states whose verdicts this check gave. The others' are repeated from earlier checks.
    checks : dict of int
        For each state, the number of the check that gave its verdict.
    shards : dict of tuple of int
        For each state, the window that its verdict is about.
    sensitivity : Sensitivity
        The smallest change that the model detects in a state the size of its learning states.
    """

    model: int
    number: int | None
    new: tuple[str, ...]
    checks: dict[str, int | None]
    shards: dict[str, tuple[int, ...]]
    sensitivity: Sensitivity = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        found, new = super().to_dict(), set(self.new)
        for name, state in found["states"].items():
            state.update(new=name in new, check=self.checks[name], shards=list(self.shards[name]))
        own = {"model": self.model, "check": self.number, "sensitivity": self.sensitivity.to_dict()}
        return found | own


def check(context: Context, *, floor: float | None = None, new_only: bool = False) -> StoreCheck:
    """Did a shift in the rows that the current model has not learned from reach its features?

    Rows are judged once, in windows of consecutive shards, and the findings join the history. A
    state's verdict is the gravest on its newest windows. Later fits leave drifted rows out. A
    model's first check also calibrates it, at the cost of up to ten refits from its moments.

    Parameters
    ----------
    floor
        The divergence beyond sampling noise to tolerate, in nats, in place of the calibrated one.
        Rows that were judged under another floor are judged again.
    new_only
        Leave out the states that have had no new rows since their verdict.
    """
    require_floor(floor)
    own = None if floor is None else float(floor)
    found, scattered = context.repository.retrying(lambda: _check(context, own, new_only))
    if scattered:
        moments.update(context)  # merges the pieces of windows that are done with
    return found


def sensitivity(
    context: Context, rows: int | None = None, *, floor: float | None = None
) -> Sensitivity:
    """The smallest shift and change of scale in each kept feature that `check` detects.

    `rows` is the size of the state to be checked; by default, that of a learning state.
    """
    deployed = context.repository.retrying(lambda: deploy(context, context.repository.read()))
    return state_sensitivity(deployed.model, deployed.calibration, rows, floor)


def _check(context: Context, floor: float | None, new_only: bool) -> tuple[StoreCheck, bool]:
    """The check, and whether a state that it judged has its moments in many pieces."""
    catalogue = context.repository.read()
    deployed = deploy(context, catalogue)
    model, unlearned = deployed.number, row_status.unlearned(catalogue, deployed.number)
    judged = _judge(context, deployed, plan_windows(catalogue, deployed, unlearned, floor), floor)
    earlier = {} if new_only else _earlier(context, catalogue, model, unlearned, judged.findings)

    number = catalogue.next_number("checks")
    given = [(f.state, f.shards, f.result.verdict) for f in judged.findings]
    verdicts = row_status.record_verdicts(catalogue, model, number, floor, given)
    tallies, summed = tally(context, deployed, verdicts)
    unrecorded = _unrecorded(catalogue, model, judged.findings)
    news = Findings(unrecorded, judged.calibrated, judged.notes, *tallies.effects(deployed.model))
    if news.findings or summed:
        _commit(context, deployed, news, verdicts, tallies, summed, floor)

    reported: dict[str, tuple[int | None, Finding]] = {}
    recorded = {(finding.state, finding.shards) for finding in news.findings}
    candidates: list[tuple[int | None, Finding]] = [
        (n, finding) for n, check in earlier.items() for finding in check.findings
    ]
    candidates += [
        (number if (f.state, f.shards) in recorded else None, f) for f in judged.findings
    ]
    for origin, finding in sorted(candidates, key=lambda c: SEVERITY.index(c[1].result.verdict)):
        if origin is not None or not new_only:
            reported[finding.state] = origin, finding
    reported = dict(sorted(reported.items()))

    sources = [judged, *earlier.values()]
    stale = catalogue["models"][str(model)]["stale"]
    notes = [note for source in sources for note in source.notes]
    notes += [f"Model {model} learned from {what}. Fit again to be rid of it." for what in stale]
    windows = {**catalogue["windows"], **verdicts["windows"]}
    calm = [state for state, (_, f) in reported.items() if f.result.verdict != "drift"]
    if held := [state for state in calm if (windows.get(state) or {}).get("drifted")]:
        notes.append(
            f"Some rows of {listed(held)} drifted earlier. Fits leave them out until you accept, "
            "replace or forget them."
        )
    found = StoreCheck(
        states={state: finding.result for state, (_, finding) in reported.items()},
        together=news.together,
        harmless=news.harmless,
        calibrated=all(source.calibrated for source in sources),
        notes=tuple(dict.fromkeys(notes)),
        model=model,
        number=number if news.findings else None,
        new=tuple(state for state, (origin, _) in reported.items() if origin == number),
        checks={state: origin for state, (origin, _) in reported.items()},
        shards={state: finding.shards for state, (_, finding) in reported.items()},
        sensitivity=state_sensitivity(deployed.model, deployed.calibration, floor=floor),
    )
    return found, any(len(unlearned[state]) > 2 for state in found.new)


def _judge(
    context: Context, deployed: Deployed, plans: Mapping[str, WindowPlan], floor: float | None
) -> Findings:
    """The newest shards alone, then every state's first window at once, and so on."""
    checks: list[Check] = []

    def judge(due: Mapping[str, tuple[int, ...]]) -> list[Finding]:
        if not due:
            return []
        model, calibration = deployed.model, deployed.calibration
        states = deployed.gather(context, due)
        checks.append(check_states(model, calibration, states, deployed.columns, floor))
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


def _unrecorded(
    catalogue: Catalogue, model: int, findings: Sequence[Finding]
) -> tuple[Finding, ...]:
    """Rows that are too few are met again by every check, and recorded by the first alone."""
    previous = next(reversed(list(catalogue["checks"].values())), None)
    seen = previous["version"] if previous and previous["model"] == model else 0
    return tuple(
        finding
        for finding in findings
        if finding.result.verdict != "too_few_rows"
        or any(catalogue["shards"][str(shard)]["arrival"] > seen for shard in finding.shards)
    )


def _earlier(
    context: Context,
    catalogue: Catalogue,
    model: int,
    unlearned: Selection,
    judged: Sequence[Finding],
) -> dict[int, Findings]:
    """By check, the findings that still stand for states with no new verdict."""
    decided = {finding.state for finding in judged if finding.result.verdict != "too_few_rows"}
    in_force = [
        (window["check"], state)
        for state, window in catalogue["windows"].items()
        if window["model"] == model and state in unlearned and state not in decided
    ]
    recent = set(sorted(in_force)[-MOST_REPEATED if decided else 0 :])
    wanted: dict[int, dict[str, set[int]]] = {}
    for number, state in sorted(in_force):
        window = catalogue["windows"][state]
        if window["drifted"] or (number, state) in recent:
            wanted.setdefault(number, {})[state] = set(window["checked"])
    earlier = {}
    for number, rows in wanted.items():
        check = load_findings(context.repository, catalogue, number, rows)
        own = (f for f in check.findings if not rows[f.state].isdisjoint(f.shards))
        earlier[number] = replace(check, findings=tuple(own))
    return earlier


def _commit(
    context: Context,
    deployed: Deployed,
    news: Findings,
    verdicts: Change,
    tallies: RunningSums,
    summed: bool,
    floor: float | None,
) -> None:
    repository, catalogue, change, folders = context.repository, deployed.catalogue, verdicts, []
    shards = {shard for finding in news.findings for shard in finding.shards}
    if news.findings:
        folders.append(save_findings(repository, news))
        record = {
            "time": now(),
            "model": deployed.number,
            "version": catalogue.version,
            "floor": floor,
            "verdicts": dict(Counter(finding.result.verdict for finding in news.findings)),
            "drifted": sorted({f.state for f in news.findings if f.result.verdict == "drift"}),
            "folders": {"findings": folders[-1]},
        }
        change = combine(change, catalogue.appended("checks", record))
    if summed:
        folders.append(codec.save(repository, "tallies", tallies))
        change = combine(change, {TABLE: {"current": {"folders": {"tallies": folders[-1]}}}})

    def decide(latest: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, latest, shards)
        if any(latest[table] != catalogue[table] for table in ("checks", "windows")):
            raise ConflictError("Another process gave or released verdicts meanwhile.")
        return change

    repository.commit_or_discard(folders, decide)
