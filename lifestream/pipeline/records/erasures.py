"""Making sure that removed rows leave the disk, even if the process is killed."""

from __future__ import annotations

import uuid

from lifestream.pipeline.records.tables import ERASURES, Erasure
from lifestream_storage.format.catalogue import Change
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.sweep import Swept, sweep


def erasure(what: str) -> Change:
    """Add this to a commit that removes rows. It stays in the store until `erase` has run."""
    return ERASURES.put(what, Erasure(uuid.uuid4().hex))


def erase(repository: Repository) -> Swept | None:
    """Finish the pending erasures, if any. Any folder without a record may hold their rows."""
    pending = repository.read(may_be_new=True)[ERASURES]
    if not pending:
        return None
    swept = sweep(repository, grace=0)
    repository.commit(
        lambda now: now.dropped(
            ERASURES, [k for k in pending if now[ERASURES].get(k) == pending[k]]
        )
    )
    return swept
