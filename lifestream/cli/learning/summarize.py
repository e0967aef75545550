"""`lifestream summarize`."""

from __future__ import annotations

from typing import Annotated

from rich import filesize

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import Computing, FilesArgument, JsonOption, option, started
from lifestream.core.wording import counted
from lifestream.pipeline.options import ReadOptions


def summarize(
    files: FilesArgument,
    output: Annotated[str, option("OUT.moments.npz", "The file to write.", "-o", "--output")],
    options: Annotated[Given, ReadOptions],
    computing: Computing,
    json: JsonOption = False,
) -> None:
    """Turn files into one small file of moments, which `ingest` takes in place of their rows.

    It holds each state's counts, means and covariance, and no rows. That is no privacy guarantee.
    `fit`, `check` and `evaluate` work from it. Hidden states need rows.
    """
    from lifestream.pipeline.ingest.summarize import summarize as step

    with started(computing) as (compute, precision):
        result = step(compute, precision, files, output, **options)
    if json:
        show.as_json(result.to_dict())
    else:
        dropped = f" Dropped {result.dropped:,} rows as not finite." if result.dropped else ""
        size = filesize.decimal(result.bytes)
        show.line(
            f"Wrote {output} ({size}): the moments of {result.rows:,} rows of "
            f"{result.features:,} features, in {counted(len(result.states), 'state')}.{dropped}",
            "bold",
        )
    show.notes(result.notes)
