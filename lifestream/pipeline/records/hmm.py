"""The catalogue's tables for hidden states, and what removing rows does to them."""

from __future__ import annotations

from collections.abc import Collection

from lifestream_storage.format.catalogue import Catalogue, Change

STATISTICS = "hmm_statistics"
"""By column."""
MODELS = "hmm_models"
"""By column."""
TAGS = "hmm_tags"
"""By shard number: the model whose regimes are the shard's states."""
CHECKS = "hmm_checks"
"""Numbered."""


def without_rows(catalogue: Catalogue, numbers: Collection[int]) -> Change:
    """The change that must go with removing any rows of these shards.

    A statistic that covers one is retired, since even its cells come from the rows. A model that
    learned from one is marked, and loses its sample of rows.
    """
    with_rows = [n for n in numbers if "rows" in catalogue["shards"][str(n)]["folders"]]
    first = min(with_rows, default=float("inf"))
    return {
        STATISTICS: {
            column: None
            for column, record in catalogue[STATISTICS].items()
            if first <= record["last_shard"]
        },
        MODELS: {
            column: record | {"stale": True, "folders": {"model": record["folders"]["model"]}}
            for column, record in catalogue[MODELS].items()
            if first <= record["last_shard"]
        },
    }


def without_shards(catalogue: Catalogue, numbers: Collection[int]) -> Change:
    """The change that must go with removing these shards whole."""
    tagged = catalogue[TAGS].keys() & map(str, numbers)
    return without_rows(catalogue, numbers) | {TAGS: dict.fromkeys(tagged)}
