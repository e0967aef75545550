"""Summarising a large input while it is ingested, so that a fit or a check need not read it again.

The result is only a cache. Whatever is left out here, the moments step computes from the rows.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lifestream.core.errors import DataError
from lifestream.core.gross import GrossValues
from lifestream.core.sample import capacity
from lifestream.core.summarising.kernel import Coded, Product, Summariser
from lifestream.core.summarising.precision import Precision, begins_stream, product_for_stream
from lifestream.pipeline.moments.summarising import product_for, summary_folders, target_of
from lifestream.pipeline.moments.workplan import kernel_memory, state_memory
from lifestream.pipeline.records.tables import MomentsRecord
from lifestream_storage.batch import Batch
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard

ROOM = 100 * 10**6
"""The most bytes that it holds."""
_LEAST_SHRINKING = 8
"""A state's summary is kept only if its rows take this many times as much room on the disk."""


@dataclass
class EarlyMoments:
    """Watches one input's batches go by. It gives up if their states do not all fit in `ROOM`."""

    precision: Precision | None
    """With None, it does nothing."""
    _summariser: Summariser | None = None
    _product: Product = "float64"

    def watch(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        states: set[str] = set()
        rows = 0
        for batch in batches:
            X = batch.features
            if self.precision and batch.state is not None and (self._summariser or not rows):
                states.update(batch.state.names)
                each = state_memory(sys.maxsize, X.shape[1], X.itemsize)
                if kernel_memory(X.shape[1]) + len(states) * each > ROOM:
                    self._summariser = None
                elif self._summariser or begins_stream(X):
                    self._add(
                        self.precision, batch, Coded(batch.state.codes, batch.state.names), rows
                    )
            rows += len(batch)
            yield batch

    def save(self, repository: Repository, shard: Shard, width: int) -> list[MomentsRecord]:
        """Write the summaries that are worth keeping. Their records do not name the shard yet."""
        least = _LEAST_SHRINKING * (2 * width + capacity(width))
        if not (self.precision and self._summariser) or max(shard.states.values()) < least:
            return []
        # The first rows alone chose float32, and may not be like the others.
        judged = partial(product_for, repository, self.precision, width, [shard])
        if self._product == "float32" and judged() != "float32":
            return []
        with summary_folders(repository) as folders, suppress(DataError):
            for state, summary in self._summariser.finish():
                # A gross value is named by its shard's number, which is not known yet.
                if summary.rows >= least and not summary.gross:
                    folders[state] = repository.save("moments", summary)
        common: dict[str, Any] = {"shards": [], "product": self._product, "gross": GrossValues()}
        return [
            MomentsRecord(state=state, folders={"summary": path}, **common)
            for state, path in folders.items()
        ]

    def _add(self, precision: Precision, batch: Batch, states: Coded, rows: int) -> None:
        X = batch.features
        if self._summariser is None:
            self._product = product_for_stream(precision, X)
            self._summariser = Summariser(self._product)
        try:
            self._summariser.add(X, states, target_of(batch), places=rows, levels=batch.levels)
        except DataError:  # a fit will say where the values at fault are
            self._summariser = None
