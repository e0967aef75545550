"""The summarize step: a site's files become one summary file, by way of a temporary store."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lifestream.compute.runner import Compute
from lifestream.core.moments import Moments
from lifestream.core.summarising.precision import Precision
from lifestream.core.summarising.withholding import unmarked
from lifestream.core.wording import listed
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.guard import require_free
from lifestream.pipeline.ingest.duplicates import BEYOND_CHANCE
from lifestream.pipeline.ingest.step import ingest
from lifestream.pipeline.ingest.summary_file import SUFFIX, write_summary_file
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.records import row_status, schema
from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.reading import expand
from lifestream_storage.reading.locations import normalise
from lifestream_storage.scratch import scratch_folder

_FEW_ROWS = 10


@dataclass(frozen=True)
class Summarized(Result):
    output: str
    bytes: int
    files: int
    rows: int
    dropped: int
    features: int
    states: dict[str, int]
    notes: tuple[str, ...]


def summarize(
    compute: Compute, precision: Precision, files: list[str], output: str, **options: Any
) -> Summarized:
    """Write the moments of `files`, which are read as by `ingest` with these options."""
    if not output.endswith(SUFFIX):
        raise InputError(f"The summary {output} must end in {SUFFIX}.")
    output = normalise(output)
    # A cluster's workers write the temporary store, so it lies where they are likeliest to reach.
    beside = None if is_url(output) else Path(output).parent
    if beside is None and compute.cluster:
        raise InputError("On a cluster, write the summary to a folder that the workers share.")
    if beside and not (beside.is_dir() and os.access(beside, os.W_OK)):
        raise InputError(f"Cannot write {output}: name a file in a folder that can be written.")
    # A folder or a pattern may well hold the summary of an earlier run, which is left out.
    sources = [file for file in expand(files) if file != output]
    require_free(None, [output], [*sources, *{output}.intersection(map(normalise, files))])
    with scratch_folder(beside) as scratch:
        repository = Repository(str(scratch / "store"))
        context = Context(repository, compute, precision)
        result = ingest(context, *sources, **options, keep_rows=False, errors="report")
        replace(result, files=tuple(result.refused)).raise_refusals()
        catalogue = repository.read()
        shards, roles = catalogue[SHARDS], schema.roles_of(catalogue)
        whole, small = _joined(list(shards.values())), []

        def states() -> Iterator[tuple[str, Moments]]:
            for state, numbers in sorted(row_status.everything(catalogue).items()):
                parts = [shards[number].folders[f"summary:{state}"] for number in numbers]
                moments = unmarked(read_summary(repository, parts).moments)
                whole.states[state] = round(moments.count)
                levels = [n for one, n in moments.indicator_counts().items() if one.level]
                if moments.count < 3 or 1 in [*moments.counts, *levels]:
                    raise InputError(
                        f"The state {state!r} has under three rows, or a class or a category of "
                        "one row, so its moments would give those rows back exactly. Leave the "
                        "rows out of the files, or exclude the column."
                    )
                if min([*moments.counts, *levels]) < _FEW_ROWS:
                    small.append(state)
                yield state, moments

        untimed = (shard for shard in shards.values() if not shard.time_range)
        plain = [content for s in untimed if s.bits < BEYOND_CHANCE for content in s.contents]
        size = write_summary_file(output, roles, whole, plain, states())
    notes = [note for file in result.files for note in file.notes]
    notes += [
        f"{f.source} repeats another file, and is counted once."
        for f in result.files
        if f.outcome == "duplicate"
    ]
    if small:
        notes.append(
            f"In {listed(small)}, a mean is of fewer than {_FEW_ROWS} rows, and may give them away."
        )
    width = len(roles.features or ())
    return Summarized(
        output,
        size,
        len(shards),
        sum(whole.states.values()),
        whole.dropped,
        width,
        whole.states,
        tuple(notes),
    )


def _joined(shards: list[Shard]) -> Shard:
    """One record that stands for all these shards. Its states are filled in later."""
    bare = [shard.source or "" for shard in shards if not shard.labelled]
    if 0 < len(bare) < len(shards):
        raise InputError(
            f"Unlike the other files, {listed(bare)} lack the target. Summarise them separately."
        )
    return Shard(
        rows=sum(shard.rows for shard in shards),
        states={},
        labelled=not bare,
        dtype=np.result_type(*{shard.dtype for shard in shards}).name,
        contents={content: tags for shard in shards for content, tags in shard.contents.items()},
        folders={},
        dropped=sum(shard.dropped for shard in shards),
    )
