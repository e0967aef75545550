"""Summaries without rows: the moments of an input are kept, and its rows are not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lifestream.compute.budget import BASELINE, Budget
from lifestream.core.errors import DataError
from lifestream.core.extremes.tally import anonymous
from lifestream.core.screening import Oddities
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Product
from lifestream.pipeline.ingest.staging import NewRows, Reading, Staged
from lifestream.pipeline.moments.basis import WIDE
from lifestream.pipeline.moments.streams import (
    Pass,
    StreamSummariser,
    Wanted,
    kernel_memory,
    screened_groups,
    state_memory,
)
from lifestream.pipeline.new_folders import discarded_on_error
from lifestream.pipeline.streaming import BLOCKS_HELD
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Delivery, RowCounts
from lifestream_storage.messages import Message, Option

_BLOCK_BYTES = 4 << 20
_USUAL_MEMORY = 10**9
"""What a task aims for without a budget. It is large, as each pass parses the file again."""


def summary_memory(budget: Budget, width: int) -> int:
    """The bytes that one task may hold."""
    share = budget.share(_working_memory(width) + state_memory(width, 8, sampled=False))
    if budget.given:
        return share.each
    return max(share.each, min(_USUAL_MEMORY, (budget.memory - BASELINE) // (2 * share.tasks)))


def stage_moments(
    repository: Repository,
    reading: Reading,
    product: Product,
    budget: Budget,
    source: object,
    earlier: Delivery | None,
) -> Staged:
    """Read the input once for as many states as fit in memory, and again until all are done."""
    # A budget that is set goes to the states. Otherwise larger blocks read wide tables faster.
    spare = summary_memory(budget, 0) // (4 * BLOCKS_HELD)
    block_bytes = (
        _BLOCK_BYTES if budget.given else max(min(reading.block_bytes, spare), _BLOCK_BYTES)
    )
    table = replace(reading, block_bytes=block_bytes).open(source)
    name = source if isinstance(source, str) else "The input"
    width = len(table.roles.features or ())
    if width > WIDE:
        raise InputError(
            Message(
                f"{name} has {width:,} features, and moments can stand for rows only up "
                f"to {WIDE:,}. Ingest the rows themselves, and fit with ",
                Option("rank"),
                ".",
            )
        )
    room = summary_memory(budget, width) - _working_memory(width, block_bytes)
    columns, rows, passes = table.roles.features or (), NewRows(table, earlier), list[RowCounts]()

    def read(wanted: Wanted) -> Pass:
        summariser = StreamSummariser(product, None, wanted, room=room, sampled=False)
        passes[1:] = [counts := RowCounts(columns)]
        for batch in summariser.watch(rows.hashed(rows.batches())):
            counts.add(batch)
        if counts.shard({}) != passes[0].shard({}):
            raise InputError(f"{name} changed while it was read. Run this again.")
        return summariser.finish()

    folders: dict[str, str] = {}
    oddities = Oddities()
    with discarded_on_error(repository, folders):
        try:
            for group in screened_groups(read):
                save_summaries(repository, folders, group.states.summaries.items())
                oddities += group.oddities
        except DataError as error:
            raise InputError(f"{name}: {error}") from None
    staged = rows.staged(repository, passes[0].shard(folders), list(passes[0].classes))
    start = staged.shard.offset + 1
    notes = oddities.notes(columns, lambda _, row: f"row {start + row:,} of {name}", ingested=True)
    return replace(staged, notes=[*staged.notes, *notes])


def save_summaries(
    repository: Repository, folders: dict[str, str], summaries: Iterable[tuple[str, Summary]]
) -> None:
    """Write each summary without any of its rows, and enter it in `folders`."""
    for state, summary in summaries:
        bare = Summary(summary.moments, extremes=anonymous(summary.extremes))
        folders[f"summary:{state}"] = repository.save("summaries", bare)


def _working_memory(width: int, block_bytes: int = _BLOCK_BYTES) -> int:
    return BLOCKS_HELD * block_bytes + kernel_memory(width)
