"""The index of the store's row keys, in which a look-up costs little however large the store is.

Each shard has its own keys. Whenever eight folders of keys are of about one size, they are merged
into one, as in a log-structured merge tree. So the folders to search stay few.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lifestream.compute.progress import tick
from lifestream.pipeline.context import Context
from lifestream.pipeline.ingest.staging import keys_record
from lifestream.pipeline.new_folders import write_all
from lifestream.pipeline.records.tables import ROW_INDEX, ROW_KEYS, IndexRecord, KeysRecord
from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.row_keys import (
    LABEL,
    KeyReader,
    Keys,
    RowHasher,
    among,
    merged,
    row_hashes,
    write_keys,
)
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.format.sweep import sweep_superseded

_FEWEST_MERGED, _MOST_MERGED = 8, 64
_MOST_SHARDS = (int(LABEL) + 1) // _MOST_MERGED
"""A folder of more shards is merged no further, as the labels could not tell them all apart."""
_SMALL = 2048
"""Folders of up to so many keys count as one size, since smaller ones are no quicker to search."""
_MOST_HELD = 1 << 19
_held = WeakKeyDictionary[Repository, dict[str, Keys]]()
"""The merged folders of up to `_MOST_HELD` keys, of which every look-up would read nearly all."""


class _Run(NamedTuple):
    """A folder of ascending keys. Its labels are positions in `shards`, if it has several."""

    path: str
    shards: Sequence[int]
    size: int


class RowIndex:
    """Finds the shards that hold given rows."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._readers = repository, dict[str, KeyReader]()

    def count(self, catalogue: Catalogue, probes: Keys, ignored: Collection[int]) -> Counter[int]:
        """For each shard, how many of these `row_hashes` it holds."""
        counts, runs = Counter[int](), _runs(catalogue)
        held = _held.get(self._repository, {})
        held = _held[self._repository] = {r.path: held[r.path] for r in runs if r.path in held}
        for path, shards, size in runs:
            if size and len(probes) and any(number not in ignored for number in shards):
                if path not in held and len(shards) > 1 and size <= _MOST_HELD:
                    held[path] = self._reader(path).array.read()
                find = partial(among, held[path]) if path in held else self._reader(path).matching
                keys = find(probes)
                labels = np.unique(keys if len(shards) > 1 else keys & ~LABEL) & LABEL
                hits = np.bincount(labels.astype(np.intp))
                counts.update({shards[i]: int(hits[i]) for i in np.flatnonzero(hits).tolist()})
        return Counter({number: hits for number, hits in counts.items() if number not in ignored})

    def count_in_same_state(self, record: KeysRecord, keys: Keys) -> int:
        """How many of these keys' `row_hashes` one shard holds with the same state."""
        stored = self._reader(record.folders["keys"]).matching(row_hashes(keys))
        return len(row_hashes(np.intersect1d(stored, keys)))

    def _reader(self, path: str) -> KeyReader:
        if path not in self._readers:
            self._readers[path] = KeyReader(self._repository, path)
        return self._readers[path]


def update_index(context: Context) -> None:
    """Hash the stored rows that have no keys, as in an older store, and merge what is due."""
    repository = context.repository
    catalogue = repository.read(may_be_new=True)
    shards = catalogue[SHARDS]
    unhashed = sorted(shards.keys() - catalogue[ROW_KEYS].keys())
    if due := [shards[number] for number in unhashed if shards[number].has_rows]:
        with context.compute.progress("Hashing rows", sum(s.rows for s in due)) as advance:
            records = write_all(context, partial(_hash, repository), due, 12 * CHUNK_BYTES, advance)
        new = [(shard, record) for shard, record in zip(due, records, strict=True) if record]

        def decide(now: Catalogue) -> Change:
            return ROW_KEYS.put_all({s.number: r for s, r in new if now[SHARDS].get(s.number) == s})

        catalogue = repository.commit(decide, [r.folders["keys"] for _, r in new])
    while runs := _due_for_merging(catalogue):
        sweep_superseded(repository, grace=3600)  # what earlier merges replaced
        catalogue = _merge(repository, runs)


def _hash(repository: Repository, shard: Shard) -> KeysRecord | None:
    hasher = RowHasher()
    try:
        for batch in ShardReader(repository, shard.as_ingested).batches(keys=True):
            hasher.add(batch)
            tick(len(batch))
    except DamagedStoreError:
        return None  # the ingest that mends it must still be able to run
    return keys_record(repository, hasher.finish())


def _runs(catalogue: Catalogue) -> list[_Run]:
    """Folders that between them hold each shard's keys once."""
    runs = [_Run(path, run.shards, run.size) for path, run in catalogue[ROW_INDEX].items()]
    keys = catalogue[ROW_KEYS]
    others = sorted(set(keys).difference(*(run.shards for run in runs)))
    return runs + [_Run(keys[n].folders["keys"], [n], keys[n].size) for n in others]


def _due_for_merging(catalogue: Catalogue) -> list[_Run]:
    tiers: dict[int, list[_Run]] = {}
    for run in _runs(catalogue):
        if run.size and len(run.shards) <= _MOST_SHARDS:
            tiers.setdefault((run.size // _SMALL).bit_length() // 3, []).append(run)
    return next((runs[:_MOST_MERGED] for runs in tiers.values() if len(runs) >= _FEWEST_MERGED), [])


def _merge(repository: Repository, runs: Sequence[_Run]) -> Catalogue:
    shards, labels = list[int](), []
    for run in runs:
        places = np.arange(len(shards), len(shards) + len(run.shards), dtype=np.uint64)
        labels.append(places if len(places) > 1 else np.broadcast_to(places, int(LABEL) + 1))
        shards += run.shards
    path = write_keys(repository, merged([KeyReader(repository, run.path) for run in runs], labels))
    record = IndexRecord(shards=shards, size=sum(run.size for run in runs), folders={"keys": path})

    def decide(now: Catalogue) -> Change:
        if not (paths := {run.path for run in runs}) <= {run.path for run in _runs(now)}:
            return {}  # another process has merged or removed some
        return combine(now.dropped(ROW_INDEX, paths), ROW_INDEX.put(path, record))

    return repository.commit(decide, [path])
