"""Arrays that the user excludes are never opened, so they may be damaged or hold anything."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from lifestream_storage.roles import Roles, loose, matching


@dataclass
class _Opening:
    patterns: Collection[str]
    needed: set[str]
    skipped: dict[str, None] = field(default_factory=dict)


_OPENING: ContextVar[_Opening | None] = ContextVar("opening", default=None)


@contextmanager
def skipping(roles: Roles, carry: Collection[str]) -> Iterator[Collection[str]]:
    """While a source is opened, say what `is_skipped`. Gives the names that its reader skipped."""
    named = *roles.state_columns, *roles.target, roles.time_column, roles.sequence_column
    needed = {loose(name) for name in (*named, *carry, *(roles.features or ())) if name}
    token = _OPENING.set(opening := _Opening(roles.exclude, needed))
    try:
        yield opening.skipped
    finally:
        _OPENING.reset(token)


def is_skipped(name: str) -> bool:
    """Whether a reader is to leave this array or list column unopened, and out of its fields."""
    opening = _OPENING.get()
    if opening is None or opening.needed & {loose(name), loose(f"{name}_0")}:
        return False
    if any(matching(one, [name]) for one in opening.patterns):
        opening.skipped[name] = None
    return name in opening.skipped
