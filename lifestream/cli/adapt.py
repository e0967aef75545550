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
from lifestream.core.wording import counted, listed, natural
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
    adapted = (
        f"Adapted to {listed(sorted(result.adapted, key=natural), 3)}. " if result.adapted else ""
    )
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
    _show(result, result.summary, json)
    if result.moved and not json:
        rows = [(name, column, f"{by:+.2f}σ") for name, (column, by) in result.moved.items()]
        show.table(["State", "Column moved most", "By"], rows)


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
