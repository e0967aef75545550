"""Whether an input repeats stored rows in order to label them, and which of its rows are new.

Rows are paired by their key, state, sequence and time, provided that their features then agree,
if only as a spreadsheet would round them. Failing that, the features must be equal too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lifestream.pipeline.ingest.duplicates import BEYOND_CHANCE, Match
from lifestream.pipeline.ingest.labelling import Labeller
from lifestream.pipeline.ingest.staging import Staged, keys_record
from lifestream.pipeline.labels.joining import Pairs, pair, parts_of, scanned
from lifestream.pipeline.labels.stored import (
    Numbers,
    Values,
    as_values,
    differ,
    is_given,
    read_values,
)
from lifestream_storage.batch import Batch
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.row_keys import RowHasher, identities, row_hashes
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, Shard, write_shard

_COMPARED = 256
"""How many pairs of rows have their features compared."""
_ROUNDING, _AGREEING = 0.01, 0.9
"""In a copy, nine rows in ten differ by at most 1% of each column's spread."""


@dataclass(frozen=True)
class LabelledCopy:
    pairs: Pairs
    """The input's rows that each repeat one stored row."""
    values: Values
    """The labels of all its rows."""
    ambiguous: Numbers
    """Its rows that repeat several stored ones, or each other."""
    new: NDArray[np.bool_]
    shards: list[int]
    """Those that hold the rest."""


def find_copy(
    labeller: Labeller,
    catalogue: Catalogue,
    staged: Staged,
    matches: Sequence[Match],
    ignored: Collection[int],
) -> LabelledCopy | None:
    """None unless the input repeats stored rows, and it or they lack labels that the other has.

    Only with a key or a time may a copy also correct the labels that rows came with: otherwise it
    may be a second run of one experiment.
    """
    repository, shard, hashed = labeller.repository, staged.shard, staged.hashed
    assert hashed is not None
    exact = [n for match in matches if match.certain and match.same_states for n in match.shards]
    shards = [s for s in _candidates(labeller, catalogue, staged, exact) if s.number not in ignored]
    if not shards:
        return None
    reader, *readers = (ShardReader(repository, one) for one in (shard, *shards))
    targets = [t for one in (reader, *readers) if (t := one.column("target", 0, 0)) is not None]
    if not targets:
        return None
    kind = as_values(targets[0])
    by = parts_of(next(reader.without_features(keys=True)))
    if all(one.keys(0, 1) is None for one in readers):
        by = tuple(part for part in by if part != "key")
    named = not {"key", "time"}.isdisjoint(by)

    def paired(parts: Sequence[str]) -> tuple[Pairs, NDArray[np.bool_]]:
        ids = np.concatenate([identities(batch, parts) for batch in scanned(reader, parts)])
        pairs = pair(repository, shards, parts, ids, in_order=bool(exact) and "features" in parts)
        _, same, counts = np.unique(ids, return_inverse=True, return_counts=True)
        several = (pairs.per_input(len(ids)) > 1) | (counts[same] > 1)
        return pairs, several[pairs.inputs] & (not exact or "features" not in parts)

    pairs, several = paired(by if named else (*by, "features"))
    if (
        named
        and len(several)
        and (several.any() or not _agree(repository, catalogue, shard, pairs))
    ):
        pairs, several = paired((*by, "features"))
    new = pairs.per_input(shard.rows) == 0
    whole = not (new.any() or several.any()) and hashed.feature_bits >= BEYOND_CHANCE
    if new.all() or not (named or exact or hashed.fine or whole):
        return None

    values, holders = read_values(reader, 0, shard.rows, kind), np.unique(pairs.shards).tolist()
    has_news = shard.labels is not None
    for number, own in pairs.by_shard():
        old, given = catalogue[SHARDS][number], values[own.inputs]
        first = read_values(ShardReader(repository, old.as_ingested), 0, old.rows, kind)[own.rows]
        changed = differ(first, given)
        if not named and np.any(changed & is_given(first) & is_given(given)):
            return None
        has_news = has_news or bool(changed.any()) or old.labels is not None
    if forgotten := [state for n in holders for state in catalogue[SHARDS][n].forgotten]:
        states = reader.column("state", 0, shard.rows)
        new &= ~np.isin(states.names, forgotten)[states.codes] if states else True
    copy = LabelledCopy(
        pairs.where(~several), values, np.unique(pairs.inputs[several]), new, holders
    )
    return copy if has_news else None


def _candidates(
    labeller: Labeller, catalogue: Catalogue, staged: Staged, exact: Sequence[int]
) -> list[Shard]:
    """The shards of the input's states that share rows, keys or times with it."""
    new, hashed, shards = staged.shard, staged.hashed, catalogue[SHARDS]
    assert hashed is not None
    if exact:
        return [shards[number] for number in dict.fromkeys(exact) if shards[number].has_rows]
    sharing = set(labeller.index.count(catalogue, row_hashes(hashed.keys), ()))
    if len(hashed.names):
        sharing.update(
            s.number for s in labeller.holding_keys(catalogue, shards.values(), hashed.names)
        )

    def is_candidate(old: Shard) -> bool:
        if new.time_range and old.time_range:
            return bool(
                new.time_range[0] <= old.time_range[1] and old.time_range[0] <= new.time_range[1]
            )
        return old.number in sharing

    return [
        old
        for old in shards.values()
        if is_candidate(old) and old.has_rows
        if old.is_tagged or not new.states or not new.states.keys().isdisjoint(old.states)
    ]


def _agree(repository: Repository, catalogue: Catalogue, new: Shard, pairs: Pairs) -> bool:
    """Whether rows that have the same names are the same rows, judged on some of them."""
    some = pairs.where(slice(None, None, -(-len(pairs.rows) // _COMPARED)))
    some = some.where(np.argsort(some.shards, stable=True))
    given = _features(repository, new, some.inputs)
    stored = np.vstack(
        [_features(repository, catalogue[SHARDS][n], own.rows) for n, own in some.by_shard()]
    )
    spread = np.ma.masked_invalid(stored).std(axis=0).filled(0)
    # A relative bound alone would pass any two rows of columns that lie far from zero.
    bound = _ROUNDING * np.where(spread > 0, spread, np.abs(stored) / 100) + 1e-6 * np.abs(stored)
    close = (np.abs(given - stored) <= bound) | (np.isnan(given) & np.isnan(stored))
    return bool(close.all(axis=1).mean() >= _AGREEING)


def _features(repository: Repository, shard: Shard, rows: Numbers) -> NDArray[np.float64]:
    reader = ShardReader(repository, shard)
    features, step = (
        np.empty((len(rows), reader.features.layout.shape[1])),
        reader.features.layout.chunk_rows,
    )
    for chunk in np.unique(rows // step).tolist():
        within = rows // step == chunk
        features[within] = reader.features.read(chunk * step, (chunk + 1) * step)[
            rows[within] % step
        ]
    return features


def new_rows(repository: Repository, staged: Staged, new: NDArray[np.bool_]) -> Staged:
    """The input as if it had held only these rows."""
    hasher = RowHasher()

    def batches() -> Iterator[Batch]:
        for batch in ShardReader(repository, staged.shard).batches(keys=True):
            if len(rows := np.flatnonzero(new[batch.places + np.arange(len(batch))])):
                hasher.add(left := batch.take(rows))
                yield left

    shard, _ = write_shard(repository, staged.roles.features or (), batches())
    old, hashed = staged.shard, hasher.finish()
    shard = replace(shard, source=old.source, indicators=old.indicators)
    keys = keys_record(repository, hashed)
    return replace(staged, shard=shard, keys=keys, hashed=hashed.probes(), moments=())
