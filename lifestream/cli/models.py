"""`lifestream models`: list, compare, promote, roll back, export and delete."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import JsonOption, ModelOption, StoreArgument, opened, option
from lifestream.cli.parser import App
from lifestream.core.wording import counted
from lifestream.display.text import moment
from lifestream.pipeline.outputs.options import ExportOptions

if TYPE_CHECKING:
    from lifestream.pipeline.models.results import ModelVersion

app = App(
    name="models",
    no_args_is_help=True,
    help="List, compare, promote, roll back, export or delete models.",
)


@app.command("list")
def list_(store: StoreArgument, json: JsonOption = False) -> None:
    """List every model version."""
    from lifestream.pipeline.models import versions as models

    with opened(store) as context:
        versions = models.models(context)
    if json:
        show.as_json({"models": [version.to_dict() for version in versions]})
        return
    rows = [
        (v.number, moment(v.fitted), v.k, v.dependence, v.n_states, v.rows, _remarks(v))
        for v in versions
    ]
    show.table(["Model", "Fitted", "k", "Dependence", "States", "Rows", ""], rows, most=None)


@app.command()
def compare(
    store: StoreArgument,
    first: Annotated[int, typer.Argument(help="A model version.")],
    second: Annotated[
        int | None, typer.Argument(help="Another. By default, the current one.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Give the angle between two models' kept features: 0° if the same, 90° if one is unrelated."""
    from lifestream.pipeline.models.versions import compare as step

    with opened(store) as context:
        result = step(context, first, second)
    if json:
        show.as_json(result.to_dict())
        return
    (a, b), (k_a, k_b), angles = result.models, result.k, result.angles
    show.line(
        f"Models {a} (k = {k_a}) and {b} (k = {k_b}): the largest angle is {angles[0]:.2f}°, "
        f"and the median {angles[len(angles) // 2]:.2f}°."
    )


@app.command()
def promote(
    store: StoreArgument,
    number: Annotated[int, typer.Argument(help="A model version.")],
    json: JsonOption = False,
) -> None:
    """Make this version the current model."""
    from lifestream.pipeline.models import versions as models

    with opened(store) as context:
        _show_current(models.promote(context, number), json)


@app.command()
def rollback(store: StoreArgument, json: JsonOption = False) -> None:
    """Return to the model that was current before this one."""
    from lifestream.pipeline.models import versions as models

    with opened(store) as context:
        _show_current(models.rollback(context), json)


@app.command()
def export(
    store: StoreArgument,
    output: Annotated[str, option("OUT", "A .npz or .onnx to write.", "-o", "--output")],
    options: Annotated[Given, ExportOptions],
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Write the features, the predictor or one state's alignment as a file for NumPy or ONNX."""
    from lifestream.pipeline.outputs.export import export as step

    with opened(store) as context:
        done = step(context, output, model=model, **options)
    if json:
        show.as_json(done.to_dict())
    else:
        show.line(f"Wrote model {done.model} to {output}.")
    show.notes(done.notes)


@app.command()
def delete(
    store: StoreArgument,
    numbers: Annotated[list[int], typer.Argument(help="Model versions.")],
    json: JsonOption = False,
) -> None:
    """Delete these versions from the disk, for good. The current one must be stale to go."""
    from lifestream.pipeline.models import versions as models

    with opened(store) as context:
        models.delete(context, *numbers)
    if json:
        show.as_json({"deleted": numbers})
    else:
        show.line(f"Deleted {counted(len(set(numbers)), 'model')}.")


def _remarks(version: ModelVersion) -> str:
    stale = [f"learned from {what}" for what in version.stale]
    return "; ".join(["current"] * version.current + stale)


def _show_current(version: ModelVersion, json: bool) -> None:
    if json:
        show.as_json(version.to_dict())
    else:
        show.line(f"Model {version.number} is current.")
    show.notes(f"It learned from {what}." for what in version.stale)
