"""Naming a store's gross values by their file, row and column."""

from __future__ import annotations

from lifestream.core.errors import DataError
from lifestream.core.gross import GrossValues
from lifestream.core.summarising.running import UnsquarableError
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.shards import SHARDS


def gross_notes(catalogue: Catalogue, gross: GrossValues, *, learned: bool = False) -> list[str]:
    def place(number: int, row: int) -> str:
        shard = catalogue[SHARDS].get(number)
        row += shard.offset if shard else 0
        return f"row {row + 1:,} of {shard.label if shard else 'a file that is kept as moments'}"

    return gross.notes(columns_of(catalogue), place, learned=learned)


def unsquarable(catalogue: Catalogue, error: UnsquarableError, projected: bool) -> DataError:
    """The kernel's error, in the user's terms."""
    column = "" if projected else f" of {columns_of(catalogue)[error.column]!r}"
    shard = catalogue[SHARDS][error.shard]
    return DataError(
        f"In {shard.label}, many values{column} are too large to square "
        f"in {error.dtype}, as in row {shard.offset + error.row + 1:,}. Correct the file and "
        f"replace it, or run `lifestream forget STORE --shard {error.shard}`."
    )
