"""`lifestream predict` and `lifestream align`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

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
from lifestream.core.wording import counted, listed
from lifestream.pipeline.outputs.options import AlignOptions, PredictOptions

if TYPE_CHECKING:
    from lifestream.pipeline.outputs.align import Aligned
    from lifestream.pipeline.outputs.predict import Predicted

_HELP = "A .parquet, .csv, .npy or .zarr. With {name} in it, one for each file."
_Output = Annotated[str, option("OUT", _HELP, None, "-o", "--output")]


def predict(
    store: StoreArgument,
    files: FilesArgument,
    output: _Output,
    options: Annotated[Given, PredictOptions],
    computing: Resources,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Predict the target of the rows in these files, adapting to each of their states.

    The files need no target, and are not added to the store.
    """
    from lifestream.pipeline.outputs.predict import predict as step

    with opened(store, computing) as context:
        result = step(context, *files, to=output, model=model, **options)
    adapted = f"Adapted to {listed(result.adapted, 3)}. " if result.adapted else ""
    _show(result, f"{adapted}In a new state, expect {result.expected}.", json)


def align(
    store: StoreArgument,
    files: FilesArgument,
    output: _Output,
    options: Annotated[Given, AlignOptions],
    computing: Resources,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Remove the batch effect: write these files' columns with each state moved onto the pool.

    The files are not added to the store.
    """
    from lifestream.pipeline.outputs.align import align as step

    with opened(store, computing) as context:
        result = step(context, *files, to=output, model=model, **options)
    picture = "`lifestream report` shows the learning states before and after."
    _show(result, f"{result.summary} {picture}", json)


def _show(result: Predicted | Aligned, remark: str, json: bool) -> None:
    if json:
        show.as_json(result.to_dict())
    else:
        where = result.outputs[0] if len(result.outputs) == 1 else f"{len(result.outputs):,} files"
        dropped = f" Dropped {result.dropped:,} rows as not finite." if result.dropped else ""
        show.line(
            f"Wrote {counted(result.rows, 'row')} to {where}, by model {result.model}.{dropped}"
        )
        show.line(remark)
    show.notes(result.notes)
