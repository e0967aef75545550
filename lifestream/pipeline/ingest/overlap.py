"""Whether an input repeats rows that the store holds, beyond what chance would explain.

A sample of the rows that occur once in the input is looked up in the store. Where rows take few
values, some match by chance. How many follows from the rows that occur twice *within* one input:
a chance pair is as likely to fall within an input as across two, and an overlap only falls across.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import comb, sqrt

from lifestream.pipeline.ingest.row_index import RowIndex
from lifestream.pipeline.ingest.staging import Staged
from lifestream.pipeline.records.tables import ROW_KEYS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.shards import SHARDS

LARGE = 0.05
"""An overlap of this share of the input, or of a stored shard, is refused."""
_FEWEST_FINE, _FEWEST_COARSE = 3, 10
"""Matches beyond chance that make an overlap, where values are finely spaced and where not."""


@dataclass(frozen=True)
class Overlap:
    rows: Mapping[int, int]
    """About how many of the input's rows each shard holds, the most first."""
    large: bool


def find_overlap(
    index: RowIndex, catalogue: Catalogue, staged: Staged, ignored: Collection[int]
) -> Overlap | None:
    """The input's overlap with the shards that are not `ignored`, if it has any."""
    new, own, hashed = staged.shard, staged.keys, staged.hashed
    if own is None or hashed is None or not (found := index.count(catalogue, hashed.keys, ignored)):
        return None
    shards, keys = catalogue[SHARDS], catalogue[ROW_KEYS]

    def chance(numbers: Collection[int]) -> float:
        """The chance that two rows are equal, from the pairs in the input and these shards."""
        possible = comb(new.rows, 2) + sum(comb(shards[n].rows, 2) for n in numbers)
        return (own.pairs + sum(keys[n].pairs for n in numbers)) / max(possible, 1)

    pooled, rows, most, large = chance(found), {}, 0.0, False
    fewest = _FEWEST_FINE if hashed.fine and not (pooled or hashed.repeated) else _FEWEST_COARSE
    for number, hits in found.most_common():
        old = shards[number]
        probed = int((hashed.keys <= keys[number].share * 2.0**64).sum())
        sampled = probed * own.share / own.size  # of the rows that occur once
        expected = sampled * new.rows * old.rows * max(pooled, chance([number]))
        if new.time_range:  # times make rows unique, yet two series may agree at the same time
            one_series = not (new.states and old.states) or new.states.keys() & old.states.keys()
            expected += probed * (2 * hashed.coincidence if one_series else hashed.repeated)
        if hits < 1.5 * expected + 5 * sqrt(expected) + fewest:
            continue
        rows[number] = min(round(hits / probed * new.rows), old.rows)
        # A sample may understate the overlap, so allow for four standard errors.
        at_most = (hits + 4 * sqrt(hits * max(1 - sampled, 0))) / probed * new.rows
        most, large = most + at_most, large or at_most >= LARGE * old.rows
    return Overlap(rows, large or most >= LARGE * new.rows - 1e-9) if rows else None
