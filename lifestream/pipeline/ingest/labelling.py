"""What an ingest does with labels: each goes to the one row that it names, or waits for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from xxhash import xxh3_128_hexdigest

from lifestream.core.wording import counted, listed
from lifestream.pipeline.ingest.row_index import RowIndex
from lifestream.pipeline.labels.joining import (
    LabelSet,
    Pairs,
    pair,
    parts_of,
    scanned,
    within_times,
)
from lifestream.pipeline.labels.stored import (
    Values,
    as_column,
    differ,
    is_given,
    read_values,
    relabel,
)
from lifestream.pipeline.records.tables import WAITING, WaitingRecord
from lifestream_storage.format.catalogue import Catalogue, Change, combine, relabelling
from lifestream_storage.format.identity import as_numbers
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.row_keys import MOST_KEYS, Keys, key_hashes, row_hashes
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.roles import Roles


@dataclass(frozen=True)
class JoinedLabels:
    """What became of an input's labels, or of those that were waiting for its rows."""

    added: int = 0
    corrected: int = 0
    waiting: tuple[str, ...] = ()
    """The keys that match no row. Their labels are kept until the rows come."""
    ambiguous: tuple[str, ...] = ()
    """The keys that match several rows, or have several labels. Their labels are not used."""

    def __add__(self, other: JoinedLabels) -> JoinedLabels:
        return JoinedLabels(*(value + getattr(other, name) for name, value in vars(self).items()))

    def __str__(self) -> str:
        parts = [f"labelled {counted(self.added, 'row')}"]
        parts += [f"corrected {counted(self.corrected, 'label')}"] * bool(self.corrected)
        return " and ".join(parts)

    def notes(self, name: str) -> list[str]:
        problems = {
            "found no row, and will be used if one comes": self.waiting,
            "went unused, as a key matches several rows or has several labels": self.ambiguous,
        }
        return [
            f"{name}: {counted(len(keys), 'label')} {problem}: {listed(keys)}."
            for problem, keys in problems.items()
            if keys
        ]


class Labeller:
    """Joins labels to rows. It lists the folders that it writes in `written`, for the commit."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self.index, self.written = repository, RowIndex(repository), list[str]()

    def deliver(
        self, catalogue: Catalogue, labels: LabelSet, roles: Roles
    ) -> tuple[Change, JoinedLabels]:
        """Give a file's labels to their rows. Those that find none join the waiting ones."""
        labels, conflicting = _one_each(labels)
        shards = list(catalogue[SHARDS].values())
        if labels.time is not None:
            shards = within_times(shards, labels.time)
        if labels.key is not None:
            shards = self.holding_keys(catalogue, shards, key_hashes(labels.key))
        pairs, unmatched, ambiguous = self._match(shards, labels)
        change, joined = self.write(catalogue, pairs, labels.values)
        joined += JoinedLabels(0, 0, tuple(unmatched.names()), (*conflicting, *ambiguous))
        if len(unmatched):
            last = max((record.arrivals for record in catalogue[WAITING].values()), default=0)
            unmatched = replace(unmatched, arrival=np.full(len(unmatched), last + 1))
            if record := catalogue[WAITING].get(name := "+".join(labels.by)):
                earlier = self._load(record)
                earlier = earlier[~np.isin(earlier.ids, unmatched.ids)]
                unmatched = LabelSet.joined([earlier, unmatched])
            record = WaitingRecord(roles.target, roles.target_type, last + 1)
            change = combine(change, self._waiting(name, record, unmatched))
        return change, joined

    def claim(self, catalogue: Catalogue, number: int) -> tuple[Change, JoinedLabels]:
        """Give a new shard the labels that were waiting for its rows."""
        shards, changes, found, doubled = [catalogue[SHARDS][number]], [], [], []
        for name, record in catalogue[WAITING].items():
            pairs, left, ambiguous = self._match(shards, labels := self._load(record))
            if len(left) < len(labels):
                changes.append(self._waiting(name, record, left))
                matched = labels[pairs.inputs]
                found.append((matched.arrival, matched.values, pairs.shards, pairs.rows))
                doubled += ambiguous
        if not found:
            return {}, JoinedLabels()
        arrival, values, *places = map(np.concatenate, zip(*found, strict=True))
        pairs = Pairs(np.arange(len(values)), *places).where(np.argsort(arrival, stable=True))
        change, joined = self.write(catalogue, pairs, values)
        return combine(change, *changes), replace(joined, ambiguous=tuple(doubled))

    def inherit(self, catalogue: Catalogue, old: Shard, number: int) -> tuple[Change, JoinedLabels]:
        """Pass a replaced shard's late labels to those rows of its successor that have none."""
        reader, new = ShardReader(self.repository, old), catalogue[SHARDS][number]
        by = parts_of(next(reader.without_features(keys=True)))
        by = by if {"key", "time"}.intersection(by) else (*by, "features")
        original = ShardReader(self.repository, old.as_ingested)
        states = ShardReader(self.repository, old.without("tags"))
        labels = LabelSet.joined([LabelSet.of(batch, by) for batch in scanned(states, by)])
        late = differ(labels.values, read_values(original, 0, old.rows, labels.values))
        pairs = self._match([new], labels := _one_each(labels[late])[0])[0]
        return self.write(catalogue, pairs, labels.values, correct=False)

    def forget(self, catalogue: Catalogue, state: str | None) -> tuple[Change, int]:
        """Drop the waiting labels of a state, or with None all of them, and count them."""
        changes, count = [], 0
        for name, record in catalogue[WAITING].items():
            labels = self._load(record)
            left = labels[:0] if state is None else labels
            left = left if left.state is None else left[left.state != state]
            if len(left) < len(labels):
                changes.append(self._waiting(name, record, left))
                count += len(labels) - len(left)
        return combine(*changes), count

    def waiting(self, catalogue: Catalogue) -> set[str]:
        """The names of the labels that have no row."""
        return {name for one in catalogue[WAITING].values() for name in self._load(one).names()}

    def write(
        self, catalogue: Catalogue, pairs: Pairs, values: Values, *, correct: bool = True
    ) -> tuple[Change, JoinedLabels]:
        """The change that gives these rows their labels, and outdates what came from the old."""
        shards, rows, joined = {}, dict[str, set[int]](), JoinedLabels()
        for number, own in pairs.where(is_given(values)[pairs.inputs]).by_shard():
            shard, given = catalogue[SHARDS][number], values[own.inputs]
            if new := relabel(self.repository, shard, own.rows, given, correct=correct):
                self.written.append(new.shard.folders["labels"])
                changed = shard.relabelled | dict.fromkeys(new.states, catalogue.version + 1)
                shards[number] = replace(new.shard, relabelled=changed)
                joined += JoinedLabels(new.added, new.corrected)
                for state in new.states:
                    rows.setdefault(state, set()).add(number)
        return combine(relabelling(catalogue, rows), SHARDS.put_all(shards)), joined

    def holding_keys(
        self, catalogue: Catalogue, shards: Iterable[Shard], keys: Keys
    ) -> list[Shard]:
        """Those that may hold any of these `key_hashes`. The index lacks the largest shards'."""
        indexed = self.index.count(catalogue, row_hashes(np.sort(keys)), ())
        return [shard for shard in shards if shard.number in indexed or shard.rows > MOST_KEYS]

    def _match(
        self, shards: Iterable[Shard], labels: LabelSet
    ) -> tuple[Pairs, LabelSet, list[str]]:
        """The labels that have one row, those that have none, and the names of the others."""
        pairs = pair(self.repository, (s for s in shards if s.has_rows), labels.by, labels.ids)
        counts = pairs.per_input(len(labels))
        return (
            pairs.where(counts[pairs.inputs] == 1),
            labels[counts == 0],
            labels[counts > 1].names(),
        )

    def _load(self, record: WaitingRecord) -> LabelSet:
        return self.repository.load(record.folders["labels"], LabelSet)

    def _waiting(self, name: str, record: WaitingRecord, labels: LabelSet) -> Change:
        if not len(labels):
            return WAITING.put(name, None)
        self.written.append(path := self.repository.save("labels", labels))
        return WAITING.put(name, replace(record, size=len(labels), folders={"labels": path}))


def _one_each(labels: LabelSet) -> tuple[LabelSet, list[str]]:
    """Without blanks and repeats, and without the keys with differing labels, which it names."""
    labels = labels[is_given(labels.values) & (labels.key is None or labels.key != "")]
    _, first, same = np.unique(labels.ids, return_index=True, return_inverse=True)
    conflicting = np.unique(first[same][differ(labels.values, labels.values[first[same]])])
    return labels[np.setdiff1d(first, conflicting)], labels[conflicting].names()


def digest(labels: LabelSet) -> str:
    """A hash of these labels and what names their rows, in this order."""
    return xxh3_128_hexdigest(labels.ids.tobytes() + as_numbers(as_column(labels.values)).tobytes())
