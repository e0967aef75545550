"""`lifestream summarize`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from lifestream.cli import show
from lifestream.cli.ingest import Columns, Parsing
from lifestream.cli.options import Computing, FilesArgument, JsonOption, grouped, option, started
from lifestream.core.wording import counted


@grouped
def summarize(
    files: FilesArgument,
    output: Annotated[str, option("OUT.moments.npz", "The file to write.", None, "-o", "--output")],
    columns: Columns,
    parsing: Parsing,
    computing: Computing,
    json: JsonOption = False,
) -> None:
    """Turn files into one small file of moments, which `ingest` takes in place of their rows.

    It holds each state's counts, means and covariance, and no rows. That is no privacy guarantee.
    `fit`, `check` and `evaluate` work from it. Hidden states need rows.
    """
    from lifestream.compute.budget import show_size
    from lifestream.pipeline.ingest.summarize import summarize as step

    arguments = columns.arguments() | asdict(parsing)
    with started(computing) as compute:
        result = step(compute, computing.precision, files, output, **arguments)
    if json:
        show.as_json(result.to_dict())
    else:
        dropped = f" Dropped {result.dropped:,} rows as not finite." if result.dropped else ""
        show.line(
            f"Wrote {output} ({show_size(result.bytes)}): the moments of {result.rows:,} rows of "
            f"{result.features:,} features, in {counted(len(result.states), 'state')}.{dropped}",
            "bold",
        )
    show.notes(result.notes)
