"""`lifestream dismiss`."""

from __future__ import annotations

from typing import Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import JsonOption, StoreArgument, opened


def dismiss(
    store: StoreArgument,
    states: Annotated[list[str], typer.Argument(metavar="STATE", help="Whose alarm was false.")],
    json: JsonOption = False,
) -> None:
    """Call a state's drifted, novel or undecided rows harmless. Nothing is deleted or fitted."""
    from lifestream.pipeline.checks.dismissal import dismiss as step

    with opened(store) as context:
        rows = step(context, states)
    if json:
        show.as_json({"dismissed": rows})
        return
    for state, count in rows.items():
        show.line(f"{state}: dismissed the alarm on {count:,} rows. Later fits will learn them.")
