"""A series' statistic brought up to date with the store, and what it shows about the order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lifestream.core.wording import listed
from lifestream.hmm.channels.quantiser import pilot_rows
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.channel import Channel, key, spans_of
from lifestream.pipeline.hmm.choosing import Columns, model_key, places_of
from lifestream.pipeline.hmm.statistic import Ordering, Statistic, count, pilot
from lifestream.pipeline.hmm.timeline import Timeline
from lifestream.pipeline.moments.spans import length
from lifestream.pipeline.records.row_status import require_unchanged
from lifestream.pipeline.records.tables import HMM_STATISTICS, HMMStatisticRecord
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.codec import to_json
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.format.sweep import sweep_superseded
from lifestream_storage.messages import Message, Option

_MANY_GAPS = 0.05


@dataclass(frozen=True)
class UpdatedStatistic:
    """A statistic that covers every row of one catalogue."""

    catalogue: Catalogue
    key: str
    ordering: Ordering
    statistic: Statistic
    timeline: Timeline
    counted: int
    """The rows that the stored statistic did not cover."""

    @property
    def last_shard(self) -> int:
        return self.timeline.spans[-1].shard.number

    def commit(
        self, context: Context, folders: Sequence[str], decide: Callable[[Catalogue], Change]
    ) -> Catalogue:
        """Keep the statistic together with `decide`'s change, unless the rows have changed."""
        repository, kept = context.repository, Change()
        if self.counted:
            with repository.new_folder("triples") as folder:
                self.statistic.write(folder)
            record = HMMStatisticRecord(
                ordering=to_json(self.ordering),
                timed=self.timeline.channel.timed,
                last_shard=self.last_shard,
                folders={"statistic": folder.path},
            )
            kept, folders = HMM_STATISTICS.put(self.key, record), [*folders, folder.path]

        def checked(now: Catalogue) -> Change:
            require_unchanged(self.catalogue, now, (s.number for s in self.timeline.shards))
            return combine(kept, decide(now))

        sweep_superseded(repository, grace=0)  # such as the statistic that the last call replaced
        return repository.commit_or_discard(folders, checked)


def update_statistic(
    context: Context,
    catalogue: Catalogue,
    columns: Columns,
    ordering: Ordering,
    recount: bool = False,
) -> UpdatedStatistic:
    """Read only the rows that the stored statistic lacks. Nothing is written."""
    shards = [shard for shard in catalogue[SHARDS].values() if shard.has_rows]
    if not shards:
        raise InputError(
            "The store holds no rows, and summaries do not keep their order. Ingest the files."
        )
    spans, timed = spans_of(shards, len(columns)), all_timed(shards)
    name, places = model_key(columns), places_of(catalogue, columns)
    channel = Channel(context.repository, places, ordering.sequence_from, timed)
    record, statistic, new = catalogue[HMM_STATISTICS].get(name), None, spans
    if record and not recount and (record.ordering, record.timed) == (to_json(ordering), timed):
        stored = Statistic.read(context.repository.folder(record.folders["statistic"]))
        unseen = [span for span in spans if key(span) not in stored.outlines]
        # A shard that was stored afresh has other keys. Cells freeze only after a full pilot.
        intact = len(stored.outlines) + len(unseen) == len(spans)
        if intact and (not unseen or stored.counts.rows >= pilot_rows(len(columns))):
            statistic, new = stored, unseen
    if statistic is None:
        cells, max_gap = pilot(channel, spans, context.compute)
        if timed and ordering.max_gap is not None:
            max_gap = ordering.max_gap * (1e9 if channel.holds_dates(shards[0]) else 1)
        statistic = count(replace(channel, max_gap=max_gap), cells, spans, context.compute)
    elif new:
        channel = replace(channel, max_gap=statistic.max_gap)
        statistic += count(channel, statistic.inside.cells, new, context.compute)
    timeline = statistic.timeline(channel, spans)
    return UpdatedStatistic(catalogue, name, ordering, statistic, timeline, length(new))


def all_timed(shards: Sequence[Shard]) -> bool:
    return all(shard.time_range is not None for shard in shards)


def order_notes(statistic: Statistic, timeline: Timeline) -> list[str]:
    """Say how rows that were not one plain series have been treated."""
    counts, route, shards = statistic.counts, timeline.route, timeline.shards
    several = Message(
        " If several series are mixed, give ",
        Option("sequence_from"),
        ", or ",
        Option("sequence_column"),
        " to `ingest`.",
    )
    notes = []
    if not timeline.channel.timed:
        untimed = [shard.label for shard in shards if shard.time_range is None]
        if len(untimed) < len(shards):
            notes.append(f"{listed(untimed, 3)} had no time, so all rows are taken in file order.")
        if any(shard.dropped or shard.forgotten for shard in shards):
            notes.append(
                "Rows were dropped or forgotten. With no time column their places are unknown, so "
                "the rows on either side are taken as consecutive."
            )
    if counts.unordered:
        notes.append(
            f"Rows were sorted by time, which ran backwards at {counts.unordered:,} places."
        )
    if counts.repeated:
        notes.append(
            Message(f"{counts.repeated:,} rows repeat a time, and keep their file order.", several)
        )
    pairs = [[timeline.spans[index].shard for index in found[:2]] for found in route.overlaps]
    if apart := [(one, other) for one, other in pairs if one is not other]:
        one, other = apart[0]
        notes.append(
            Message(
                f"Shards overlap in time at {len(apart):,} places, such as {one.label} and "
                f"{other.label}. Their rows are not merged: each is its own run.",
                several,
            )
        )
    if (gaps := counts.gaps + route.gaps) > _MANY_GAPS * counts.rows:
        notes.append(
            Message(
                f"The series starts afresh at {gaps:,} gaps in time, in {counts.rows:,} "
                "rows. If such steps are normal, fit with a longer ",
                Option("max_gap"),
                ".",
            )
        )
    return notes
