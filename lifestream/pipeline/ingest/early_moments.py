"""Summarising a large input while it is ingested, so that a fit or a check need not read it again.

The result is only a cache. Whatever is left out here, the moments step computes from the rows.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from lifestream.core.errors import DataError
from lifestream.core.gross import GrossValues
from lifestream.core.sample import capacity
from lifestream.core.summarising.kernel import Coded, Product, Summariser
from lifestream.core.summarising.precision import Precision, begins_stream, product_for_stream
from lifestream.pipeline.moments.memory import kernel_memory, state_memory
from lifestream.pipeline.moments.summarising import product_for, target_of
from lifestream.pipeline.new_folders import discarded_on_error
from lifestream.pipeline.records.tables import MomentsRecord
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard

ROOM = 100 * 10**6
"""The most bytes that the running summaries of one input may take."""
_LEAST_SHRINKING = 8
"""A state's summary is kept only if its rows take this many times as much room on the disk."""


class EarlyMoments:
    """Summarises one input's batches as they pass.

    It does so only if the first batch is large, and gives up once the states outgrow `ROOM`.
    """

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._product: Product = "float64"
        self._summariser: Summariser | None = None
        self._states: set[str] = set()

    def watch(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """The same batches, each of them added to the summaries first."""
        rows = 0
        for batch in batches:
            if batch.state and (self._summariser or (not rows and begins_stream(batch.features))):
                self._add(batch, batch.state, rows)
            rows += len(batch)
            yield batch

    def save(self, repository: Repository, shard: Shard, width: int) -> list[MomentsRecord]:
        """Write the summaries that are worth keeping. Their records do not name the shard yet."""
        least = _LEAST_SHRINKING * (2 * width + capacity(width))
        if not self._summariser or max(shard.states.values()) < least:
            return []
        # The first rows alone chose float32, and may not be like the others.
        judged = partial(product_for, repository, self._precision, width, [shard])
        if self._product == "float32" and judged() != "float32":
            return []
        folders: dict[str, str] = {}
        with discarded_on_error(repository, folders), suppress(DataError):
            for state, summary in self._summariser.finish():
                # A gross value is named by its shard's number, which is not known yet.
                if summary.rows >= least and not summary.gross:
                    folders[state] = repository.save("moments", summary)
        common: dict[str, Any] = {"shards": [], "product": self._product, "gross": GrossValues()}
        return [
            MomentsRecord(state=state, folders={"summary": path}, **common)
            for state, path in folders.items()
        ]

    def _add(self, batch: Batch, labels: Labels, rows: int) -> None:
        X, width = batch.features, batch.features.shape[1] + batch.indicators
        self._states.update(labels.names)
        if kernel_memory(width) + len(self._states) * state_memory(width, X.itemsize) > ROOM:
            self._summariser = None
            return
        if self._summariser is None:
            self._product = product_for_stream(self._precision, X)
            self._summariser = Summariser(self._product)
        try:
            states = Coded(labels.codes, labels.names)
            self._summariser.add(X, states, target_of(batch), places=rows, levels=batch.levels)
        except DataError:  # a fit will say where the values at fault are
            self._summariser = None
