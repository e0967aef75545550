"""`lifestream status`."""

from __future__ import annotations

from typing import Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import JsonOption, StoreArgument, opened
from lifestream.core.wording import counted, listed
from lifestream.display.text import moment


def status(
    store: StoreArgument,
    shards: Annotated[
        bool, typer.Option("--shards", help="List every shard instead of the states.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Show what a store holds, and which rows await a check."""
    from lifestream.pipeline.status import status as step

    with opened(store) as context:
        found = step(context)
    if json:
        show.as_json(found.to_dict())
        return
    show.line(
        f"{found.location}: {counted(found.rows, 'row')} of "
        f"{counted(found.features, 'feature')}, in {counted(len(found.states), 'state')} and "
        f"{counted(len(found.shards), 'shard')}.",
        "bold",
    )
    if roles := {name.replace("_", " "): value for name, value in found.roles.items() if value}:
        parts = (f"{k}: {v if isinstance(v, str) else ', '.join(v)}" for k, v in roles.items())
        show.line("; ".join(parts), "dim")
    if model := found.model:
        kept = counted(model.k, "feature")
        show.line(f"Model {model.number}, fitted {moment(model.fitted)}, keeps {kept}.")
        show.notes(f"It learned from {what}. Fit again to be rid of it." for what in model.stale)
    else:
        show.line("No model is current. `lifestream fit` learns one.")
    if found.hidden_models:
        show.line(f"Columns with a hidden-state model: {listed(found.hidden_models)}.")
    if shards:
        rows = [
            (
                s.number,
                s.source,
                s.rows,
                s.n_states,
                moment(s.ingested),
                "" if s.has_rows else "moments only",
            )
            for s in found.shards
        ]
        show.table(["Shard", "Source", "Rows", "States", "Ingested", ""], rows, most=None)
    elif found.states:
        # Those that need a look come first, as a long table is cut short.
        ordered = sorted(found.states.items(), key=lambda s: (not s[1].drifted, not s[1].unchecked))
        cells = [(n, s.rows, s.shards, s.learned, s.unchecked, s.drifted) for n, s in ordered]
        show.table(["State", "Rows", "Shards", "Learned", "Unchecked", "Drifted"], cells)
