"""The clean step, and the erasures by which removed rows are sure to leave the disk."""

from __future__ import annotations

import uuid
from dataclasses import asdict, dataclass
from typing import Any

from lifestream.pipeline.context import Context
from lifestream_storage.catalogue import Change
from lifestream_storage.errors import InputError
from lifestream_storage.repository import Repository
from lifestream_storage.sweep import sweep

ERASURES = "erasures"
"""Removals that are committed, but whose bytes may still be on the disk."""


@dataclass(frozen=True)
class Cleaned:
    folders: int
    bytes: int
    spared: int
    """Uncommitted folders that were left, as their writer may still be at work."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def clean(context: Context, grace_hours: float = 24) -> Cleaned:
    """Delete superseded data, and whatever killed commands left behind.

    It is safe at any time. At worst, a running command repeats some of its work.

    Parameters
    ----------
    grace_hours
        Uncommitted data is spared until it has lain untouched for this long.
    """
    if not grace_hours >= 0:
        raise InputError(f"--grace-hours must be at least 0, not {grace_hours}.")
    repository = context.repository
    return erase(repository) or Cleaned(**asdict(sweep(repository, 3600 * grace_hours)))


def erasure(what: str) -> Change:
    """Goes with a commit that removes rows, so that a kill cannot leave them on the disk."""
    return {ERASURES: {what: {"id": uuid.uuid4().hex}}}


def erase(repository: Repository) -> Cleaned | None:
    """Finish the pending erasures, if any. Any folder without a record may hold their rows."""
    pending = repository.read(may_be_new=True)[ERASURES]
    if not pending:
        return None
    swept = sweep(repository, grace=0)
    repository.commit(
        lambda now: {ERASURES: {k: None for k in pending if now[ERASURES].get(k) == pending[k]}}
    )
    return Cleaned(**asdict(swept))
