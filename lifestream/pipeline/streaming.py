"""The memory, threads and progress of tasks that stream users' files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lifestream.compute.progress import tick
from lifestream.compute.runner import Compute
from lifestream_storage.batch import Batch

BLOCKS_HELD = 12
"""How many blocks of rows a task holds at most, between its reader and its writer."""
HELPERS = 3
"""The threads that such a task may keep busy beside its own. They decode, convert and write."""
_PRODUCT_BOUND = 1024
"""From this width, a product outlasts the reading and writing, and needs every core."""
_LEAST_BLOCK, _USUAL_BLOCK = 4 << 20, 32 << 20


def block_size(compute: Compute) -> tuple[int, int]:
    """The bytes in which to read users' files, and the memory that such a task then takes."""
    share = compute.budget.share(BLOCKS_HELD * _LEAST_BLOCK)
    block_bytes = min(share.each // BLOCKS_HELD, _USUAL_BLOCK)
    return block_bytes, BLOCKS_HELD * block_bytes


def has_spare_cores(compute: Compute, tasks: int) -> bool:
    """Whether so few tasks leave cores idle, on which they could read ahead."""
    return tasks < compute.budget.threads


def helpers_beside(width: int) -> int:
    """The cores to keep from the BLAS, if each row meets a matrix of this many columns."""
    return HELPERS if width < _PRODUCT_BOUND else 0


def ticked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same batches, each counted as progress. Iterate in the task's own thread."""
    for batch in batches:
        tick(len(batch))
        yield batch
