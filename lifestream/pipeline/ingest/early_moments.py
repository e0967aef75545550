"""Summarising a large input while it is ingested, so that a fit or a check need not read it again.

The result is only a cache. Whatever is left out here, the moments step computes from the rows.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from functools import partial
from itertools import chain
from typing import Any

from lifestream.core.sample import capacity
from lifestream.core.summarising.precision import Precision, begins_stream
from lifestream.pipeline.moments.streams import StreamSummariser, kernel_memory, state_memory
from lifestream.pipeline.moments.summarising import product_for
from lifestream.pipeline.new_folders import discarded_on_error
from lifestream.pipeline.records.tables import MomentsRecord
from lifestream_storage.batch import Batch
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
        self._summariser: StreamSummariser | None = None

    def watch(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """The same batches, each of them added to the summaries first."""
        rest = iter(batches)
        if (first := next(rest, None)) is None:
            return
        width, itemsize = first.features.shape[1] + first.indicators, first.features.itemsize
        room = ROOM - kernel_memory(width)
        large = first.state and begins_stream(first.features)
        rest = chain(iter([first]), rest)  # which lets go of the batch once it has passed
        del first
        if large and room > state_memory(width, itemsize):
            self._summariser = StreamSummariser(self._precision, room=room)
            for batch in self._summariser.watch(rest):
                yield batch
                if self._summariser.left:
                    self._summariser = None
                    break
        yield from rest

    def save(self, repository: Repository, shard: Shard, width: int) -> list[MomentsRecord]:
        """Write the summaries that are worth keeping. Their records do not name the shard yet."""
        least = _LEAST_SHRINKING * (2 * width + capacity(width))
        if not self._summariser or max(shard.states.values()) < least:
            return []
        # The first rows alone chose float32, and may not be like the others.
        product = self._summariser.product
        judged = partial(product_for, repository, self._precision, width, [shard])
        if product == "float32" and judged() != "float32":
            return []
        folders: dict[str, str] = {}
        with discarded_on_error(repository, folders):
            for state, summary in self._summariser.finish().summaries.items():
                if summary.rows >= least:
                    folders[state] = repository.save("moments", summary)
        common: dict[str, Any] = {"shards": [], "product": product, "fences": ()}
        return [
            MomentsRecord(state=state, folders={"summary": path}, **common)
            for state, path in folders.items()
        ]
