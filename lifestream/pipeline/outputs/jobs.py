"""Which inputs go to which output."""

from __future__ import annotations

import os
from collections.abc import Sequence

from lifestream.core.wording import listed
from lifestream.pipeline.context import Context
from lifestream.pipeline.guard import require_free
from lifestream.pipeline.records.tables import MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.reading import expand
from lifestream_storage.reading.locations import normalise, split_name
from lifestream_storage.writing import check_output

Job = tuple[str, list[str]]
"""An output, with its inputs."""


def plan_jobs(
    context: Context,
    catalogue: Catalogue,
    sources: Sequence[str | os.PathLike[str]],
    to: str | os.PathLike[str],
    carry: bool,
) -> list[Job]:
    """Refuses, before any work is done, outputs that cannot or must not be written."""
    files, pattern = expand([os.fspath(source) for source in sources]), os.fspath(to)
    if not files:
        raise InputError("Name at least one file to read.")
    jobs: dict[str, list[str]] = {}
    for file in files:
        jobs.setdefault(normalise(pattern.replace("{name}", split_name(file)[0])), []).append(file)
    require_free(context.repository, jobs, files)
    for path, own in jobs.items():
        if "{name}" in pattern and len(own) > 1:
            raise InputError(f"{listed(own)} have one name, so their outputs would collide.")
        check_output(path, carry=carry)
    context.compute.require_paths([*files, *(path.rpartition(os.sep)[0] for path in jobs)])
    return list(jobs.items())


def stale_notes(catalogue: Catalogue, number: int) -> list[str]:
    return [
        f"Model {number} learned from {what}. Fit again to be rid of it."
        for what in catalogue[MODELS][number].stale
    ]
