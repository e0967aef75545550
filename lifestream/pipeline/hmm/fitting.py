"""Fitting a model from its statistic."""

from __future__ import annotations

import itertools
from collections.abc import Reversible
from dataclasses import replace
from functools import partial
from typing import Any

from lifestream.core.wording import counted
from lifestream.hmm import fitting
from lifestream.hmm.channels.fitting import check_settings, fit_channels
from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.channels.quantiser import Quantiser
from lifestream.hmm.checks.profile import profile
from lifestream.hmm.checks.watch import MOST_OUTSIDE, Reference, range_cautions, restart_cautions
from lifestream.hmm.chunks import Chunk
from lifestream.hmm.explicit import ExplicitModel, StateModel
from lifestream.hmm.polish import Expectations, stream_expectations
from lifestream.hmm.regimes.naming import follow
from lifestream.hmm.regimes.pairs import CellSeries
from lifestream.hmm.regimes.sample import SeriesSample
from lifestream.hmm.spectral import SpectralModel
from lifestream.hmm.triples import Triples
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.channel import partitions, total
from lifestream.pipeline.hmm.choosing import Columns, Named, choose_columns, meant_key
from lifestream.pipeline.hmm.models import Current, Lasting, Learned, identity
from lifestream.pipeline.hmm.results import Fitted
from lifestream.pipeline.hmm.statistic import Ordering
from lifestream.pipeline.hmm.timeline import Timeline, sampled
from lifestream.pipeline.hmm.updating import UpdatedStatistic, order_notes, update_statistic
from lifestream.pipeline.options import HMMOptions
from lifestream.pipeline.records.tables import HMM_MODELS, HMMRecord
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import COUNTERS, Catalogue, Change, Counter, now
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.messages import Message, Option


def fit(context: Context, column: Named, options: HMMOptions) -> Fitted:
    return context.repository.retrying(partial(_fit, context, column, options))


def _fit(context: Context, column: Named, settings: HMMOptions) -> Fitted:
    given = {"sequence_from": settings.sequence_from, "max_gap": settings.max_gap}
    order: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    repository = context.repository
    catalogue = repository.read()
    key = meant_key(catalogue, column)
    earlier = Current.of(repository, catalogue, key) if key in catalogue[HMM_MODELS] else None
    columns = earlier.columns if earlier else choose_columns(catalogue, column)
    if len(columns) > 1:
        check_settings(settings)
    ordering = replace(earlier.learned.ordering if earlier else Ordering(), **order)
    found = update_statistic(context, catalogue, columns, ordering, settings.recount)
    stretches = _sample(context, found, earlier) if len(columns) > 1 else None
    if _outgrown(found, stretches):
        found = update_statistic(context, catalogue, columns, ordering, recount=True)
    statistic, timeline = found.statistic, found.timeline
    if "max_gap" in order and not timeline.channel.timed:
        raise InputError(
            Message(
                Option("max_gap"),
                " needs times. Ingest every file with ",
                Option("time_column"),
                ".",
            )
        )
    counts, expect = statistic.whole(timeline), partial(_expect, context, timeline)
    kept: dict[str, object] = {}
    sample: Reversible[Chunk]
    with context.compute.progress("Fitting", None):
        if isinstance(counts, Triples):
            sample = timeline.stream(sampled(timeline.spans))
            solved = fitting.fit(counts, settings, timeline.stream(), sample, expect)
        else:
            assert stretches is not None
            kept["sample"] = stretches
            rows, sample = stretches.chunk, stretches.chunk.split()
            solved = fit_channels(counts, settings, rows, CellSeries.of(counts.cells, rows), expect)
        usual = profile(solved.model, sample)
        learned = _named(_learned(solved, found, columns), earlier, sample)
    kept |= {"model": learned, "usual": Reference.of(usual)}
    folders = {name: repository.save("hmm", value) for name, value in kept.items()}
    regimes = learned.regimes
    n_states = (regimes or solved.model).n_states

    def decide(catalogue: Catalogue) -> Change:
        version = catalogue.next_number(HMM_MODELS)
        record = HMMRecord(
            version=version,
            created=now(),
            method=settings.method,
            n_states=n_states,
            rows=statistic.counts.rows,
            last_shard=found.last_shard,
            folders=folders,
        )
        return HMM_MODELS.put(key, record) | COUNTERS.put(HMM_MODELS.name, Counter(version))

    return Fitted(
        column=key,
        columns=columns,
        version=found.commit(context, list(folders.values()), decide)[HMM_MODELS][key].version,
        method=settings.method,
        n_states=n_states,
        regimes=learned.described(columns),
        transitions=tuple(map(tuple, regimes.transition.T.tolist())) if regimes else (),
        rows=statistic.counts.rows,
        rows_counted=found.counted,
        triples=counts.total if isinstance(counts, Triples) else 0,
        sequences=len({o.ends.sequence for outlines in timeline.route.spans for o in outlines}),
        gaps=statistic.counts.gaps + timeline.route.gaps,
        bandwidth=solved.bandwidth,
        scores=usual.scores,
        notes=(*_notes(found), *restart_cautions(usual.scores.restart_share)),
    )


def _sample(context: Context, found: UpdatedStatistic, earlier: Current | None) -> SeriesSample:
    """Add the new rows to the earlier model's sample, or sample all if it no longer holds."""
    timeline, sample = found.timeline, SeriesSample.empty((len(found.timeline.channel.places),))
    new = timeline.shards
    if earlier and "sample" in earlier.folders and found.counted < found.statistic.counts.rows:
        known = set(earlier.learned.shards)
        if known.issubset(map(identity, new)):
            sample = context.repository.load(earlier.folders["sample"], SeriesSample)
            new = [shard for shard in new if identity(shard) not in known]
    return sample.extended(timeline.stream(timeline.within(new)))


def _outgrown(found: UpdatedStatistic, sample: SeriesSample | None) -> bool:
    """Say whether cells that an earlier call placed now miss more than a stray few rows."""
    counts, cells = found.statistic.counts, found.statistic.inside.cells
    if found.counted == counts.rows:
        return False
    if sample and isinstance(cells, Quantiser):
        return cells.uncovered(sample.values) > MOST_OUTSIDE
    return counts.outside > MOST_OUTSIDE * counts.rows


def _learned(solved: fitting.Fit, found: UpdatedStatistic, columns: Columns) -> Learned:
    model, own = solved.model, solved.lasting
    return Learned(
        model if isinstance(model, ExplicitModel) else None,
        model if isinstance(model, SpectralModel) else None,
        solved.bandwidth,
        found.ordering,
        found.statistic.max_gap,
        tuple(map(identity, found.timeline.shards)),
        columns,
        model if isinstance(model, JointModel) else None,
        Lasting(own.weight, own.initial, own.transition, own.emission) if own else None,
    )


def _named(learned: Learned, earlier: Current | None, rows: Reversible[Chunk]) -> Learned:
    """Give each regime the number of the earlier one that it continues, or one never used."""
    before = earlier.learned.regimes if earlier else None
    if not (earlier and before and learned.regimes) or before.n_states == 1:
        return learned
    numbers = earlier.learned.regime_numbers
    unused = itertools.count(max(earlier.learned.unused, max(numbers) + 1))
    places = follow(before, learned.regimes, rows).tolist()
    return replace(
        learned,
        numbers=tuple(numbers[place] if place >= 0 else next(unused) for place in places),
        unused=next(unused),
        lineage=(*earlier.learned.lineage, earlier.version),
    )


def _expect(context: Context, timeline: Timeline, model: StateModel) -> Expectations:
    """Make one pass on Dask. Each task starts afresh, which loses one transition of millions."""
    order = timeline.ordered()
    parts = partitions([timeline.spans[index] for index in order], context.compute)
    streams = [timeline.stream(order[part]) for part in parts]
    return total(context.compute, "Refining", partial(stream_expectations, model), streams)


def _notes(found: UpdatedStatistic) -> list[str]:
    notes, counts = order_notes(found.statistic, found.timeline), found.statistic.counts
    if summaries := len(found.catalogue[SHARDS]) - len(found.timeline.shards):
        notes.append(f"Left out {counted(summaries, 'shard')} with summaries and no rows.")
    return notes + range_cautions(counts.outside / counts.rows)
