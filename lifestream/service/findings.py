"""What somebody should be told, put into the store's outbox exactly once.

A finding is committed together with the mark that says that it was raised.
"""

from __future__ import annotations

import html
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from lifestream.core.wording import counted, listed
from lifestream.pipeline.checks.gaps import is_outage, losses, usual_loss
from lifestream.pipeline.checks.history import Finding, load_findings
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import CHECKS, HMM_CHECKS, REFITS, WINDOWS, Window
from lifestream.service.config import Config
from lifestream.service.tables import (
    OUTBOX,
    RAISED,
    REPORTED,
    SEEN_CHECKS,
    SEEN_HMM_CHECKS,
    SEEN_REFITS,
    SEEN_SHARDS,
    SEEN_UNDECIDED,
    SILENCE,
    Raised,
    Reported,
    Seen,
    Silence,
    Undelivered,
)
from lifestream_storage.format.catalogue import Catalogue, Change, Json, Slot, Table, combine, now
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_MOST_DETAILED = 50
"""States or files in one finding. Prefect limits the size of an event."""
_LONGEST_TEXT = 3000
_HEADLINES = {"drift": "Drift", "novel": "Novel columns", "undecided": "No verdict can be given"}
_MOST_TOLD = 3


def _with_finding(
    catalogue: Catalogue,
    config: Config,
    change: Change,
    kind: str,
    summary: str,
    details: Json,
    lines: Sequence[str] = (),
) -> Change:
    """`change`, with a finding added. `lines` follow the summary in its `text`, for a chat."""
    catalogue = catalogue.after(change)
    text = "\n".join([f"{config.store}: {summary}", *lines])[:_LONGEST_TEXT]
    head = {"id": str(uuid.uuid4()), "kind": kind, "time": now(), "store": config.store}
    # Slack reads <…> as a link or a mention, so a state's name could otherwise page everyone.
    head |= {"summary": summary, "text": html.escape(text, quote=False)}
    record = Undelivered(head | details, ["event", "webhook"] if config.webhook else ["event"])
    counts = catalogue[RAISED] or Raised()
    counts = replace(counts, **{kind: getattr(counts, kind) + 1})
    return combine(change, catalogue.appended(OUTBOX, record), RAISED.put(counts))


def _unseen(
    catalogue: Catalogue, table: Table[int, Any], mark: Slot[Seen]
) -> tuple[list[int], Change]:
    """The records of a numbered table since the last look, and the change that marks them seen."""
    seen = (catalogue[mark] or Seen()).seen
    numbers = sorted(number for number in catalogue[table] if number > seen)
    return numbers, mark.put(Seen(numbers[-1])) if numbers else {}


def collect(repository: Repository, config: Config) -> None:
    """Raise the findings of all that has happened since the last call, whoever did it."""
    checks = partial(_checks, repository)
    for decide in checks, _resolved, _gaps, _refits, _hidden_verdicts, _resumed, _silence:
        repository.retrying(partial(repository.commit, partial(decide, config)))


def rejected(catalogue: Catalogue, config: Config, reasons: Mapping[str, str]) -> Change:
    """The change that raises one finding for these bad files, if there are any."""
    if not reasons:
        return {}
    first = next(iter(reasons.values()))
    summary = f"Refused {counted(len(reasons), 'file')}. {first}"
    details = {"n_files": len(reasons), "files": dict(islice(reasons.items(), _MOST_DETAILED))}
    return _with_finding(catalogue, config, {}, "rejected", summary, details)


def last_arrival(catalogue: Catalogue) -> float | None:
    """When the store last gained rows."""
    latest = max((shard.ingested for shard in catalogue[SHARDS].values()), default=None)
    return datetime.fromisoformat(latest).timestamp() if latest else None


def _hidden_verdicts(config: Config, catalogue: Catalogue) -> Change:
    numbers, change = _unseen(catalogue, HMM_CHECKS, SEEN_HMM_CHECKS)
    for number in numbers:
        result = catalogue[HMM_CHECKS][number].result
        if (verdict := result["verdict"]) in ("drift", "anomaly"):
            summary = f"The hidden-state model of {result['column']!r} gave the verdict {verdict}."
            details = {"check": number, "result": result}
            change = _with_finding(catalogue, config, change, f"hidden_{verdict}", summary, details)
    return change


def _resumed(config: Config, catalogue: Catalogue) -> Change:
    record = catalogue[SILENCE]
    if record is None or not 0 < record.reported < (last_arrival(catalogue) or 0):
        return {}
    summary = f"New rows have come from {config.inbox.path} again."
    ended = SILENCE.put(replace(record, reported=0))
    return _with_finding(
        catalogue, config, ended, "resolved", summary, {"inbox": config.inbox.path}
    )


def _silence(config: Config, catalogue: Catalogue) -> Change:
    """Raise one finding for a spell without new rows. Bad files and copies do not end it."""
    if (limit := config.inbox.silent_after) is None:
        return {}
    record = catalogue[SILENCE]
    if record is None:
        return SILENCE.put(Silence(time.time()))
    since = max(record.watched_from, last_arrival(catalogue) or 0)
    if since <= record.reported or time.time() - since < limit:
        return {}
    stamp = datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds")
    summary = f"No new rows have come from {config.inbox.path} since {stamp}."
    details = {"inbox": config.inbox.path, "since": stamp}
    reported = SILENCE.put(replace(record, reported=since))
    return _with_finding(catalogue, config, reported, "silence", summary, details)


def _checks(repository: Repository, config: Config, catalogue: Catalogue) -> Change:
    """Raise the drifts, novel columns and undecided verdicts of the checks since the last call.

    A new model judges old rows again, so an alarm is raised only for rows not yet reported.
    """
    numbers, change = _unseen(catalogue, CHECKS, SEEN_CHECKS)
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
        for kind, by_state in news.items():
            if by_state:
                summary = f"{_HEADLINES[kind]} in {listed(by_state)}, against model {record.model}."
                first = dict(islice(by_state.items(), _MOST_DETAILED))
                details: Json = {"model": record.model, "check": number, "n_states": len(by_state)}
                details["states"] = {state: _details(one) for state, one in first.items()}
                told = [f"{s}: {one.result.explanation}" for s, one in first.items()][:_MOST_TOLD]
                change = _with_finding(catalogue, config, change, kind, summary, details, told)
        change = combine(change, REPORTED.put_all(reported))
    return change


def _resolved(config: Config, catalogue: Catalogue) -> Change:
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
    details = {"n_states": len(ended), "states": dict(islice(ended.items(), _MOST_DETAILED))}
    summary = f"The alarm on {listed(ended)} is over: {', '.join(sorted({*ended.values()}))}."
    return _with_finding(catalogue, config, change, "resolved", summary, details)


def _gaps(config: Config, catalogue: Catalogue) -> Change:
    """Files that lost many rows, where no one state's verdict can say so."""
    numbers, change = _unseen(catalogue, SHARDS, SEEN_SHARDS)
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
        for shard in shards[:_MOST_DETAILED]
    }
    told = [f"{shard.label}: {listed(shard.gaps)}" for shard in shards[:_MOST_TOLD]]
    details = {"n_files": len(shards), "files": files}
    return _with_finding(catalogue, config, change, "gaps", summary, details, told)


def _refits(config: Config, catalogue: Catalogue) -> Change:
    """Raise one finding for each refit that was promoted or refused."""
    numbers, change = _unseen(catalogue, REFITS, SEEN_REFITS)
    for number in numbers:
        record = catalogue[REFITS][number]
        kind, summary = "refit_refused", f"A refit was refused, and model {record.previous} stays."
        if record.promoted:
            kind = "refit_promoted"
            summary = f"Model {record.promoted} replaces model {record.previous}."
        details = {"model": record.promoted, "previous": record.previous, "reasons": record.reasons}
        change = _with_finding(catalogue, config, change, kind, summary, details, record.reasons)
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
        "columns": dict(islice(result.columns.items(), _MOST_DETAILED)),
        "novel": list(result.novel[:_MOST_DETAILED]),
        "performance": result.performance and asdict(result.performance),
        "explanation": result.explanation,
        "shards": list(finding.shards),
    }
