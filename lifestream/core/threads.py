"""Sharing the cores among Python threads, so that the work between products is shared too."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from math import ceil
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_PARTITIONS = 8
_MOST_BYTES = 2 * 10**9
MATRICES_PER_PARTITION = 11
"""Of features² numbers, held while one state is reduced."""

_limiting = threading.Lock()
_partition = threading.local()


def blas() -> Any:
    """NumPy's, which forms the products, and SciPy's once the solver has loaded it."""
    return _libraries("scipy.linalg" in sys.modules)


@cache
def _libraries(with_scipy: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_limited(threads: int) -> Iterator[None]:
    """The limit is the whole process's, so one that another caller has set is left to stand."""
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with blas().limit(limits=threads):
            yield
    finally:
        _limiting.release()


def in_partitions(task: Callable[[int, int], T], most: int, features: int) -> list[T]:
    """`task(index, count)` for up to `most` partitions, within the BLAS's limit on threads.

    Each holds a few features² matrices, so wide rows get fewer partitions with more cores each.
    """
    most = min(most, _MOST_PARTITIONS, _MOST_BYTES // (MATRICES_PER_PARTITION * 8 * features**2))
    if most < 2:
        return [task(0, 1)]
    cores = min((library["num_threads"] for library in blas().info()), default=1)
    each = ceil(cores / most)
    partitions, stopped = cores // each, threading.Event()
    pool = ThreadPoolExecutor(
        partitions, initializer=setattr, initargs=(_partition, "stopped", stopped)
    )
    with blas_limited(each), pool:
        try:
            return list(pool.map(task, range(partitions), [partitions] * partitions))
        finally:
            stopped.set()


def stop_if_abandoned() -> None:
    """Called between steps of a partition, so that Ctrl-C need not wait for its end."""
    if hasattr(_partition, "stopped") and _partition.stopped.is_set():
        raise CancelledError
