"""The bytes that a `Summariser` holds, for every step that runs one."""

from __future__ import annotations

import sys

from lifestream.core.sample import capacity
from lifestream.core.summarising.kernel import block_rows
from lifestream.core.summarising.running import WAITING_ROWS


def kernel_memory(width: int) -> int:
    """Whatever the states: a block of rows, its centred copy, and the matrices of one merge."""
    return 16 * block_rows(width) * width + 32 * width**2


def state_memory(width: int, itemsize: int, rows: int = sys.maxsize) -> int:
    """For a state of so many rows: its sums, the rows that wait for a full block, its sample."""
    held = min(rows, WAITING_ROWS + capacity(max(width, 1)))
    return 8 * width**2 + held * width * itemsize
