"""Sharing the cores among Python threads, so that the work between products is shared too."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

MOST_LANES = 8
"""Each holds buffers of its own. Further cores go to the BLAS within each."""

_limiting = threading.Lock()


@cache
def blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def in_lanes(task: Callable[[int, int], T], most: int) -> list[T]:
    """`task(lane, lanes)` for each of up to `most` lanes, within the BLAS's limit on threads."""
    # The limit belongs to the whole process, so only one caller at a time may change it.
    if most < 2 or not _limiting.acquire(blocking=False):
        return [task(0, 1)]
    try:
        cores = min((library["num_threads"] for library in blas().info()), default=1)
        lanes = min(most, cores, MOST_LANES)
        with blas().limit(limits=cores // lanes), ThreadPoolExecutor(lanes) as pool:
            return list(pool.map(task, range(lanes), [lanes] * lanes))
    finally:
        _limiting.release()
