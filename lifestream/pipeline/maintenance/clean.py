"""The clean step: delete the folders that no record owns."""

from __future__ import annotations

from dataclasses import asdict

from lifestream.pipeline.context import Context
from lifestream.pipeline.records.erasures import Cleaned, erase
from lifestream_storage.errors import InputError
from lifestream_storage.format.sweep import sweep
from lifestream_storage.messages import Message, Option
from lifestream_storage.scratch import remove_abandoned


def clean(context: Context, grace_hours: float = 24) -> Cleaned:
    """Delete superseded data, and whatever killed commands left behind.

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
    return erase(repository) or Cleaned(**asdict(sweep(repository, 3600 * grace_hours)))
