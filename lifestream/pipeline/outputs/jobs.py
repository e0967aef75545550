"""Jobs, each of which streams some inputs into one output: planning them, and running them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lifestream.core.wording import listed
from lifestream.pipeline.context import Context
from lifestream.pipeline.guard import require_free
from lifestream.pipeline.streaming import helpers_beside, ticked
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table, expand
from lifestream_storage.reading.locations import normalise, split_name
from lifestream_storage.writing import check_output, write_table

Job = tuple[str, list[str]]
"""An output, with its inputs."""


class Written(NamedTuple):
    rows: int
    dropped: int
    notes: list[str]
    """Those of the files' readers."""


def plan_jobs(
    context: Context,
    sources: Sequence[str | os.PathLike[str]],
    to: str | os.PathLike[str],
    carry: bool,
) -> list[Job]:
    """Pair the outputs with their inputs. Refuses those that cannot or must not be written."""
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


def run_jobs(
    context: Context,
    label: str,
    task: Callable[[Job], Written],
    jobs: Sequence[Job],
    memory: int,
    width: int = 0,
) -> Written:
    """Run the jobs in parallel, and add up what they wrote. `width` is for `helpers_beside`."""
    with context.compute.progress(label, None) as advance:
        done = context.compute.map(
            task, jobs, need=memory, helpers=helpers_beside(width), advance=advance
        )
    rows, dropped, notes = zip(*done, strict=True)
    return Written(sum(rows), sum(dropped), [note for some in notes for note in some])


def write_output(
    path: str,
    names: Sequence[str],
    tables: Iterable[Table],
    convert: Callable[[Table, Batch], Batch],
    like: Iterable[Batch],
    about: Mapping[str, str] | None = None,
) -> Written:
    """Write the tables' batches, converted, as one output. See `write_table` for the rest."""
    dropped, notes = 0, []

    def batches() -> Iterator[Batch]:
        nonlocal dropped
        for table in tables:
            table.require_identifiable()
            yield from (convert(table, batch) for batch in ticked(table.batches()))
            dropped += table.dropped
            notes.extend(table.notes)

    return Written(write_table(path, names, batches(), like, about), dropped, notes)
