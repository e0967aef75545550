"""How a running task reports progress, and learns that it should stop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

Advance: TypeAlias = Callable[[float], None]
Progress: TypeAlias = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Given a label and a total, if one is known, opens a bar that is advanced by amounts done."""

_task = threading.local()


@contextmanager
def no_progress(label: str, total: float | None) -> Iterator[Advance]:
    yield lambda amount: None


def tick(amount: float) -> None:
    """Report work from inside a task. On a cluster, only finished tasks are counted."""
    if advance := getattr(_task, "advance", None):
        advance(amount)


@contextmanager
def ticking(advance: Advance) -> Iterator[None]:
    """Send this thread's ticks to `advance`, which may raise to stop the task."""
    _task.advance = advance
    try:
        yield
    finally:
        _task.advance = None
