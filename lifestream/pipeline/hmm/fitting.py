"""Fitting a column's model from its statistic."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from lifestream.core.wording import counted
from lifestream.hmm import fitting
from lifestream.hmm.explicit import ExplicitModel, stationary
from lifestream.hmm.polish import Expectations, stream_expectations
from lifestream.hmm.profile import profile
from lifestream.hmm.spectral import SpectralModel
from lifestream.hmm.watch import MOST_OUTSIDE, Reference, restart_cautions
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.channel import partitions, total
from lifestream.pipeline.hmm.models import Learned, choose_column, identity, regime_names
from lifestream.pipeline.hmm.results import Fitted, Regime
from lifestream.pipeline.hmm.statistic import Ordering
from lifestream.pipeline.hmm.timeline import Timeline, sampled
from lifestream.pipeline.hmm.updating import UpdatedStatistic, order_notes, update_statistic
from lifestream.pipeline.options import (
    HMMOptions,
)
from lifestream.pipeline.records.tables import HMM_MODELS, HMMRecord
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import COUNTERS, Catalogue, Change, Counter, now
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.messages import Message, Option


def fit(context: Context, column: str | None, options: HMMOptions) -> Fitted:
    return context.repository.retrying(partial(_fit, context, column, options))


def _fit(context: Context, column: str | None, settings: HMMOptions) -> Fitted:
    given = {"sequence_from": settings.sequence_from, "max_gap": settings.max_gap}
    order: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    repository = context.repository
    catalogue = repository.read()
    column, ordering = choose_column(catalogue, column), Ordering()
    if earlier := catalogue[HMM_MODELS].get(column):
        ordering = repository.load(earlier.folders["model"], Learned).ordering
    found = update_statistic(
        context, catalogue, column, replace(ordering, **order), settings.recount
    )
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
    triples = statistic.triples(timeline)
    sample = timeline.stream(sampled(timeline.spans))
    expect = partial(_expect, context, timeline)
    with context.compute.progress("Fitting", None):
        solved = fitting.fit(triples, settings, timeline.stream(), sample, expect)
        usual = profile(solved.model, sample)
    model = solved.model
    explicit = model if isinstance(model, ExplicitModel) else None
    learned = Learned(
        explicit,
        model if isinstance(model, SpectralModel) else None,
        solved.bandwidth,
        found.ordering,
        statistic.max_gap,
        tuple(map(identity, timeline.shards)),
    )
    folders = {
        "model": repository.save("hmm", learned),
        "reference": repository.save("hmm", Reference.of(usual)),
    }

    def decide(catalogue: Catalogue) -> Change:
        version = catalogue.next_number(HMM_MODELS)
        record = HMMRecord(
            version=version,
            created=now(),
            method=settings.method,
            n_states=model.n_states,
            rows=statistic.counts.rows,
            last_shard=found.last_shard,
            folders=folders,
        )
        return HMM_MODELS.put(column, record) | COUNTERS.put(HMM_MODELS.name, Counter(version))

    return Fitted(
        column=column,
        version=found.commit(context, list(folders.values()), decide)[HMM_MODELS][column].version,
        method=settings.method,
        n_states=model.n_states,
        regimes=describe_regimes(explicit) if explicit else (),
        transitions=tuple(map(tuple, explicit.transition.T.tolist())) if explicit else (),
        rows=statistic.counts.rows,
        rows_counted=found.counted,
        triples=triples.total,
        sequences=len({o.ends.sequence for outlines in timeline.route.spans for o in outlines}),
        gaps=statistic.counts.gaps + timeline.route.gaps,
        bandwidth=solved.bandwidth,
        scores=usual.scores,
        notes=(*_notes(found), *restart_cautions(usual.scores.restart_share)),
    )


def _expect(context: Context, timeline: Timeline, model: ExplicitModel) -> Expectations:
    """Make one pass on Dask. Each task starts afresh, which loses one transition of millions."""
    order = timeline.ordered()
    parts = partitions([timeline.spans[index] for index in order], context.compute)
    streams = [timeline.stream(order[part]) for part in parts]
    return total(context.compute, "Refining", partial(stream_expectations, model), streams)


def describe_regimes(model: ExplicitModel) -> tuple[Regime, ...]:
    emissions, shares = model.emissions, stationary(model.transition).tolist()
    intervals, leaving = emissions.quantiles([0.05, 0.95]), 1 - model.transition.diagonal()
    return tuple(
        Regime(
            name,
            shares[i],
            float(emissions.mean[i]),
            (float(intervals[i, 0]), float(intervals[i, 1])),
            float(1 / leaving[i]) if model.n_states > 1 else float("inf"),
        )
        for i, name in enumerate(regime_names(model))
    )


def _notes(found: UpdatedStatistic) -> list[str]:
    notes, counts = order_notes(found.statistic, found.timeline), found.statistic.counts
    if summaries := len(found.catalogue[SHARDS]) - len(found.timeline.shards):
        notes.append(f"Left out {counted(summaries, 'shard')} with summaries and no rows.")
    if counts.outside > MOST_OUTSIDE * counts.rows:
        notes.append(
            Message(
                f"{counts.outside / counts.rows:.1%} of the values lie outside the range of "
                "the first fit, and count as its nearest end. Fit with ",
                Option("recount", True),
                " to cover them.",
            )
        )
    return notes
