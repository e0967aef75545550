"""The clean step: delete the folders that no record owns, and pack the small files."""

from __future__ import annotations

from dataclasses import dataclass

from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.records.erasures import erase
from lifestream_storage.errors import InputError
from lifestream_storage.format.compaction import compact
from lifestream_storage.format.documents import FORMAT
from lifestream_storage.format.sweep import sweep, sweep_superseded
from lifestream_storage.messages import Message, Option
from lifestream_storage.scratch import remove_abandoned


@dataclass(frozen=True)
class Cleaned(Result):
    folders: int
    bytes: int
    spared: int
    """Uncommitted folders that were left, as their writer may still be at work."""
    packed: int
    """Small folders that were moved into packs."""


def clean(context: Context, grace_hours: float = 24) -> Cleaned:
    """Delete superseded data and whatever killed commands left behind, and pack small files.

    It is safe at any time. At worst, a running command repeats some of its work.

    Parameters
    ----------
    grace_hours
        Uncommitted data is spared until it has lain untouched for this long.
    """
    if not grace_hours >= 0:
        raise InputError(Message(Option("grace_hours"), f" must be at least 0, not {grace_hours}."))
    remove_abandoned()
    repository = context.repository
    # Deleting comes first, as it makes room on a full disk.
    swept = erase(repository) or sweep(repository, 3600 * grace_hours)
    packed = compact(repository)
    swept += sweep_superseded(repository, grace=0)  # the packs that were merged
    if repository.read().format == FORMAT:  # or an older release could still write to the log
        repository.log.archive()
    return Cleaned(swept.folders, swept.bytes, swept.spared, packed)
