"""`lifestream transform`."""

from __future__ import annotations

from typing import Annotated

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import (
    FilesArgument,
    JsonOption,
    ModelOption,
    Resources,
    StoreArgument,
    opened,
    option,
)
from lifestream.core.wording import counted
from lifestream.pipeline.options import ParseOptions


def transform(
    store: StoreArgument,
    files: FilesArgument,
    output: Annotated[
        str,
        option(
            "OUT",
            "A .parquet, .csv, .npy, .zarr or .h5ad. With {name} in it, one for each file.",
            None,
            "-o",
            "--output",
        ),
    ],
    parsing: Annotated[Given, ParseOptions],
    computing: Resources,
    keep: Annotated[
        list[str] | None, option("COLUMN", "Pass this column through. Can be repeated.", None)
    ] = None,
    columns: Annotated[
        bool,
        typer.Option("--columns", help="Write the input's columns, with the dependence removed."),
    ] = False,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Write the kept features of the rows in these files.

    The files need no state, and are not added to the store.
    """
    from lifestream.pipeline.outputs.transform import transform as step

    with opened(store, computing) as context:
        result = step(
            context,
            *files,
            to=output,
            output="columns" if columns else "features",
            keep=keep or (),
            model=model,
            **parsing,
        )
    if json:
        show.as_json(result.to_dict())
    else:
        where = result.outputs[0] if len(result.outputs) == 1 else f"{len(result.outputs):,} files"
        dropped = f" Dropped {result.dropped:,} rows as not finite." if result.dropped else ""
        show.line(
            f"Wrote {result.rows:,} rows of {counted(result.columns, 'feature')} to {where}, by "
            f"model {result.model}.{dropped}"
        )
    show.notes(result.notes)
