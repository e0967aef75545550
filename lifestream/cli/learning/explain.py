"""`lifestream explain`."""

from __future__ import annotations

from typing import Annotated

from lifestream.cli import show
from lifestream.cli.options import (
    Computing,
    JsonOption,
    ModelOption,
    StoreArgument,
    opened,
    option,
)


def explain(
    store: StoreArgument,
    computing: Computing,
    directions: Annotated[
        int, option("N", "How many directions to explain, from the most dependent down.")
    ] = 10,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Show which states and which input columns are behind each state-dependent direction."""
    from lifestream.core.wording import leaders
    from lifestream.pipeline.models import versions
    from lifestream.pipeline.models.explain import explain as step

    with opened(store, computing) as context:
        found = step(context, directions, model=model)
        show.notes(versions.model(context, model).notes)
    if json:
        show.as_json(found.to_dict())
    elif not found.directions:
        show.line(found)
    else:
        show.line(f"States that contribute most: {leaders(found.states)}.", "bold")
        show.line(f"Columns that move most: {leaders(found.columns)}.", "bold")
        total = sum(d.dependence for d in found.directions)
        rows = [
            (
                d.number,
                f"{d.dependence / total:>4.0%}",
                f"{d.of_means:>4.0%}",
                leaders(d.states),
                leaders(d.columns),
                "kept" * d.kept,
            )
            for d in found.directions
        ]
        show.table(["Direction", "Share", "In means", "States", "Columns", ""], rows, most=None)
        show.line("The share is of these directions' dependence. --json gives it in nats.", "dim")
