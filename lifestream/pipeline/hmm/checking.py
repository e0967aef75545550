"""Judging new rows against those that a model learned from."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from lifestream.compute.progress import ticking
from lifestream.hmm import checks
from lifestream.hmm.profile import profile
from lifestream.pipeline.context import Context, retried
from lifestream.pipeline.hmm.files import Files, opened
from lifestream.pipeline.hmm.models import Columns, Current, Named, identity
from lifestream.pipeline.hmm.results import Anomaly, Checked
from lifestream.pipeline.hmm.statistic import update_statistic
from lifestream.pipeline.hmm.timeline import Timeline, sampled
from lifestream.pipeline.records.tables import HMM_CHECKS, HMM_MODELS, HMMCheckRecord
from lifestream_storage.errors import ConflictError, InputError
from lifestream_storage.format.catalogue import Catalogue, Change, now
from lifestream_storage.format.codec import to_json
from lifestream_storage.format.shards import SHARDS, Shard

_LISTED = 10


@retried
def check(context: Context, column: Named, files: Files, level: float) -> Checked:
    """Judge the files, or else all the rows that the model has not learned from."""
    checks.check_level(level)
    catalogue = context.repository.read()
    current = Current.of(context.repository, catalogue, column)
    new = _other_shards(catalogue, current.learned.shards)
    if not files.sources and not new:
        raise InputError(
            "The model has learned from every row of the store. Ingest newer rows, or name "
            "files to check."
        )
    with opened(context, catalogue, current, files) as (timeline, notes):
        spans = None if files.sources else timeline.within(new)
        return _judge(context, catalogue, current, timeline, spans, level, notes)


def check_arrivals(context: Context, level: float = checks.LEVEL) -> dict[int, Checked]:
    """Judge, for each model, the rows that it has neither learned from nor been run on.

    Each verdict is stored, and is returned by its number. Rows that are too few for one wait for
    the next call. A store without a model gives nothing, and reads nothing.
    """
    found: dict[int, Checked] = {}
    for column in context.repository.read()[HMM_MODELS]:
        found |= _check_arrivals(context, column, level)
    return found


@retried
def _check_arrivals(context: Context, column: str, level: float) -> dict[int, Checked]:
    catalogue = context.repository.read()
    current = Current.of(context.repository, catalogue, column)
    checked = _checked(catalogue, current)
    new = _other_shards(catalogue, checked.union(current.learned.shards))
    if not new:
        return {}
    found = update_statistic(context, catalogue, current.columns, current.learned.ordering)
    spans = found.timeline.within(new)
    result = _judge(context, catalogue, current, found.timeline, spans, level, current.notes)
    if result.verdict == "too_few_rows":
        return {}

    def decide(latest: Catalogue) -> Change:
        if _checked(latest, current) != checked:
            raise ConflictError("Another process checked the same rows meanwhile.")
        record = HMMCheckRecord(now(), list(map(identity, new)), to_json(result))
        return latest.appended(HMM_CHECKS, record)

    return {found.commit(context, [], decide).next_number(HMM_CHECKS) - 1: result}


def _checked(catalogue: Catalogue, current: Current) -> set[str]:
    records = (r for r in catalogue[HMM_CHECKS].values() if r.result["version"] == current.version)
    return {shard for record in records for shard in record.shards}


def _other_shards(catalogue: Catalogue, identities: Collection[str]) -> list[Shard]:
    known = set(identities)
    return [s for s in catalogue[SHARDS].values() if s.has_rows and identity(s) not in known]


def _reference(context: Context, catalogue: Catalogue, current: Current) -> checks.Reference:
    if "usual" in current.folders:
        return context.repository.load(current.folders["usual"], checks.Reference)
    timeline = update_statistic(
        context, catalogue, current.columns, current.learned.ordering
    ).timeline
    new = timeline.within(_other_shards(catalogue, current.learned.shards))
    left = [index for index in range(len(timeline.spans)) if index not in new]
    spans = [timeline.spans[index] for index in left]
    sample = [left[place] for place in sampled(spans, len(current.columns))]
    return checks.Reference.of(profile(current.learned.fit.model, timeline.stream(sample)))


def _judge(
    context: Context,
    catalogue: Catalogue,
    current: Current,
    timeline: Timeline,
    spans: Collection[int] | None,
    level: float,
    notes: list[str],
) -> Checked:
    learned, stream = current.learned, timeline.stream(spans)
    reference = _reference(context, catalogue, current)
    with context.compute.progress("Checking", stream.rows) as bar, ticking(bar):
        found = checks.judge(learned.fit.model, learned.fit.bandwidth, reference, stream, level)
    windows, flagged = found.windows, np.flatnonzero(found.too_predictable | found.too_surprising)
    centre = float(np.mean(found.limits or 0))
    distance = np.nan_to_num(np.abs(windows.scores[flagged] - centre))
    worst = flagged[np.argsort(-distance, kind="stable")[:_LISTED]].tolist()
    wandering = [current.columns[place] for place in np.flatnonzero(found.wandering)]
    return Checked(
        current.key,
        current.version,
        found.verdict,
        found.scores,
        found.comparison,
        len(windows.scores),
        found.limits,
        len(flagged),
        tuple(_located(timeline, timeline.ordered(spans), found, worst, current.columns)),
        (*notes, *checks.cautions(found.scores), *checks.wandering_cautions(wandering)),
    )


def _located(
    timeline: Timeline,
    order: list[int],
    found: checks.StreamCheck,
    picked: list[int],
    columns: Columns,
) -> Iterator[Anomaly]:
    """Trace each picked window from its place in a sequence to its row in a shard."""
    windows = found.windows
    for window in picked:
        name, offset = windows.sequences[window], int(windows.ends[window])
        for index in order:
            rows = sum(o.rows for o in timeline.route.spans[index] if o.ends.sequence == name)
            if offset < rows:
                break
            offset -= rows
        span, channel, score = timeline.spans[index], timeline.channel, windows.scores[window]
        segment = next(segment for segment in channel.read(span) if segment.chunk.sequence == name)
        time = segment.time[offset].item()
        if channel.holds_dates(span.shard):
            time = np.datetime_as_string(np.datetime64(time, "ns"), unit="auto", timezone="UTC")
        cause = found.cause(window)
        yield Anomaly(
            "too_surprising" if found.too_surprising[window] else "too_predictable",
            None if np.isnan(score) else float(score),
            span.shard.source,
            span.start + int(segment.rows[offset]),
            name,
            str(time) if channel.timed else None,
            *((columns[cause[0]], cause[1]) if cause else ()),
        )
