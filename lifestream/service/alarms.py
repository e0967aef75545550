"""The findings that come from checks and refits: alarms, their ends, and the gate's decisions."""

from __future__ import annotations

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from lifestream.core.wording import counted, listed
from lifestream.pipeline.checks.gaps import is_outage, losses, usual_loss
from lifestream.pipeline.checks.history import Finding, load_findings
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import CHECKS, REFITS, WINDOWS, Window
from lifestream.service.config import Config
from lifestream.service.raising import MOST_DETAILED, raised, unseen
from lifestream.service.tables import (
    REPORTED,
    SEEN_CHECKS,
    SEEN_REFITS,
    SEEN_SHARDS,
    SEEN_UNDECIDED,
    Reported,
    Seen,
)
from lifestream_storage.format.catalogue import Catalogue, Change, Json, combine
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_HEADLINES = {"drift": "Drift", "novel": "Novel columns", "undecided": "No verdict can be given"}
_MOST_TOLD = 3


def checks(repository: Repository, config: Config, catalogue: Catalogue) -> Change:
    """Raise the drifts, novel columns and undecided verdicts of the checks since the last call.

    A new model judges old rows again, so an alarm is raised only for rows not yet reported.
    """
    numbers, change = unseen(catalogue, CHECKS, SEEN_CHECKS)
    for number in numbers:
        record = catalogue[CHECKS][number]
        if not (record.drifted or record.novel or record.verdicts.get("undecided")):
            continue
        so_far = catalogue.after(change)
        news: dict[str, dict[str, Finding]] = {kind: {} for kind in _HEADLINES}
        reported: dict[str, Reported] = {}
        for one in load_findings(repository, catalogue, number).findings:
            # Rows that were dismissed, accepted or forgotten meanwhile are no longer flagged.
            flagged = catalogue[WINDOWS].get(one.state, Window()).flagged.intersection(one.shards)
            before = reported.get(one.state) or so_far[REPORTED].get(one.state, Reported())
            if one.result.flagged and not flagged.issubset(before.shards):
                reported[one.state] = Reported(sorted(flagged.union(before.shards)))
                news["novel" if one.result.novel else "drift"][one.state] = one
            # A blunt model is blunt for every state, so this is said once for each model.
            elif one.result.verdict == "undecided" and so_far[SEEN_UNDECIDED] != Seen(record.model):
                news["undecided"][one.state] = one
                change = combine(change, SEEN_UNDECIDED.put(Seen(record.model)))
        for kind, found in news.items():
            if found:
                summary = f"{_HEADLINES[kind]} in {listed(found)}, against model {record.model}."
                first = dict(islice(found.items(), MOST_DETAILED))
                details: Json = {"model": record.model, "check": number, "n_states": len(found)}
                details["states"] = {state: _details(one) for state, one in first.items()}
                told = [f"{s}: {one.result.explanation}" for s, one in first.items()][:_MOST_TOLD]
                finding = raised(catalogue.after(change), config, kind, summary, details, told)
                change = combine(change, finding)
        change = combine(change, REPORTED.put_all(reported))
    return change


def resolved(config: Config, catalogue: Catalogue) -> Change:
    """Say once that a reported state needs no more attention, and why."""
    ended: dict[str, str] = {}
    records: dict[str, Reported | None] = {}
    for state, record in catalogue[REPORTED].items():
        window = catalogue[WINDOWS].get(state, Window())
        if record.open and (how := _ending(window, record)):
            ended[state], records[state] = how, replace(record, open=False)
        if window.flagged.isdisjoint(record.shards):
            records[state] = None
    change = REPORTED.put_all(records) if records else {}
    if not ended:
        return change
    details = {"n_states": len(ended), "states": dict(islice(ended.items(), MOST_DETAILED))}
    summary = f"The alarm on {listed(ended)} is over: {', '.join(sorted({*ended.values()}))}."
    return combine(change, raised(catalogue, config, "resolved", summary, details))


def gaps(config: Config, catalogue: Catalogue) -> Change:
    """Files that lost many rows, where no one state's verdict can say so."""
    numbers, change = unseen(catalogue, SHARDS, SEEN_SHARDS)
    model = row_status.current_model(catalogue)
    shards = losses(catalogue, numbers)
    shards = [s for s in shards if s.dropped and not (model and len(s.states) == 1)]
    usual = usual_loss(catalogue, model) if shards and model else 0
    if not (shards := [shard for shard in shards if is_outage([shard], usual)]):
        return change
    lost = sum(shard.dropped for shard in shards)
    summary = f"{counted(len(shards), 'file')} lost {lost:,} rows to missing values."
    files = {
        shard.label: {"rows": shard.rows, "dropped": shard.dropped, "columns": shard.gaps}
        for shard in shards[:MOST_DETAILED]
    }
    told = [f"{shard.label}: {listed(shard.gaps)}" for shard in shards[:_MOST_TOLD]]
    details = {"n_files": len(shards), "files": files}
    return combine(change, raised(catalogue, config, "gaps", summary, details, told))


def refits(config: Config, catalogue: Catalogue) -> Change:
    """Raise one finding for each refit that the gate has passed or refused."""
    numbers, change = unseen(catalogue, REFITS, SEEN_REFITS)
    for number in numbers:
        record = catalogue[REFITS][number]
        kind, summary = "refit_refused", f"A refit was refused, and model {record.previous} stays."
        if record.promoted:
            kind = "refit_promoted"
            summary = f"Model {record.promoted} replaces model {record.previous}."
        details = {"model": record.promoted, "previous": record.previous, "reasons": record.reasons}
        finding = raised(catalogue.after(change), config, kind, summary, details, record.reasons)
        change = combine(change, finding)
    return change


def _ending(window: Window, reported: Reported) -> str | None:
    if window.flagged.isdisjoint(reported.shards):
        return "released" if set(window.dismissed).isdisjoint(reported.shards) else "dismissed"
    newer = max(window.latest, default=0) > max(reported.shards)
    return "recovered" if newer and window.doubted.isdisjoint(window.latest) else None


def _details(finding: Finding) -> dict[str, Any]:
    result = finding.result
    return {
        "rows": result.rows,
        "dropped": result.dropped,
        "score": result.score,
        "moved": list(result.moved),
        "columns": dict(islice(result.columns.items(), MOST_DETAILED)),
        "novel": list(result.novel[:MOST_DETAILED]),
        "performance": result.performance and asdict(result.performance),
        "explanation": result.explanation,
        "shards": list(finding.shards),
    }
