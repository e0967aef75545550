"""Summaries without rows: the moments of an input are kept, and its rows are not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lifestream.compute.budget import BASELINE, Budget
from lifestream.core.errors import DataError
from lifestream.core.gross import GrossValues
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Coded, Product, Summariser
from lifestream.core.summarising.running import WAITING_ROWS
from lifestream.pipeline.ingest.staging import NewRows, Reading, Staged
from lifestream.pipeline.moments.basis import WIDE
from lifestream.pipeline.moments.memory import kernel_memory, state_memory
from lifestream.pipeline.moments.summarising import target_of
from lifestream.pipeline.new_folders import discarded_on_error
from lifestream.pipeline.streaming import BLOCKS_HELD
from lifestream_storage.errors import InputError
from lifestream_storage.format.deliveries import Delivery
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import RowCounts
from lifestream_storage.messages import Message, Option

_BLOCK_BYTES = 4 << 20
_USUAL_MEMORY = 10**9
"""What a task aims for without a budget. It is large, as each pass parses the file again."""


def summary_memory(budget: Budget, width: int) -> int:
    """The bytes that one task may hold."""
    share = budget.share(_working_memory(width) + _state_memory(width, 8, 0))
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
    folders: dict[str, str] = {}
    with discarded_on_error(repository, folders):
        first, gross, rows = None, GrossValues(), NewRows(table, earlier)
        while first is None or len(folders) < len(first.states):
            classes = len(first.classes) if first else 0
            counts = RowCounts(table.roles.features or ())
            try:
                gross += save_summaries(
                    repository, folders, _one_pass(rows, counts, product, room, classes, folders)
                )
            except DataError as error:
                raise InputError(f"{name}: {error}") from None
            if first is None:
                first = counts
            elif counts.shard({}) != first.shard({}):
                raise InputError(f"{name} changed while it was read. Run this again.")
    staged = rows.staged(repository, first.shard(folders), list(first.classes))
    start = staged.shard.offset + 1
    notes = gross.notes(table.roles.features or (), lambda _, row: f"row {start + row:,} of {name}")
    return replace(staged, notes=[*staged.notes, *notes])


def _one_pass(
    rows: NewRows,
    counts: RowCounts,
    product: Product,
    room: int,
    classes: int,
    done: dict[str, str],
) -> Iterator[tuple[str, Summary]]:
    """Read every row, and summarise as many of the states that are not `done` as fit in `room`."""
    chosen: set[str] = set()
    summariser, seen, row = Summariser(product, chosen, sampled=False), 0, 0
    for batch in rows.hashed(rows.batches()):
        assert batch.state is not None
        counts.add(batch)
        width, itemsize = batch.features.shape[1] + batch.indicators, batch.features.itemsize
        most = max(room // _state_memory(width, itemsize, max(classes, len(counts.classes))), 1)
        # A state can be taken up only in the block that holds its first row.
        if len(chosen) < most and seen < len(counts.states):
            new = [state for state in list(counts.states)[seen:] if f"summary:{state}" not in done]
            chosen.update(new[: most - len(chosen)])
        seen = len(counts.states)
        summariser.add(
            batch.features,
            Coded(batch.state.codes, batch.state.names),
            target_of(batch),
            places=row,
            levels=batch.levels,
        )
        row += len(batch)
    return summariser.finish()


def save_summaries(
    repository: Repository, folders: dict[str, str], summaries: Iterable[tuple[str, Summary]]
) -> GrossValues:
    """Write each summary and enter it in `folders`. Returns the gross values left out of them."""
    gross = GrossValues()
    for state, summary in summaries:
        folders[f"summary:{state}"] = repository.save("summaries", summary)
        gross += summary.gross_values
    return gross


def _state_memory(width: int, itemsize: int, classes: int) -> int:
    """No sample is kept. The sums by class and the waiting rows' tags are counted too."""
    return state_memory(width, itemsize, WAITING_ROWS) + 8 * width * classes + 64 * WAITING_ROWS


def _working_memory(width: int, block_bytes: int = _BLOCK_BYTES) -> int:
    return BLOCKS_HELD * block_bytes + kernel_memory(width)
