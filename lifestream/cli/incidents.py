"""The commands that answer an alarm: `incidents`, `dismiss`, `accept` and `column`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option
from lifestream.display.text import moment, visible


def incidents(store: StoreArgument, json: JsonOption = False) -> None:
    """List the incidents, the open ones first. Each is a run of alarms in one series."""
    from lifestream.pipeline.checks.responses import incidents as step

    with opened(store) as context:
        listed = sorted(step(context), key=lambda one: (bool(one.ending), -one.number))
    if json:
        show.as_json({"incidents": list(map(asdict, listed))})
        return
    if not listed:
        show.line("There has been no incident.")
        return
    rows = [
        (
            one.number,
            show.plain(one.ending or "open", "dim" if one.ending else "bold red"),
            one.kind,
            one.series,
            one.onset.time or one.onset.state,
            moment(one.opened),
            one.alarms,
            one.subject,
        )
        for one in listed
    ]
    show.table(["Incident", "Status", "Kind", "Series", "Onset", "Opened", "Alarms", "In"], rows)
    if not listed[0].ending:
        place, number = shlex.quote(store), listed[0].number
        show.steps(
            {
                "If the alarm is false": f"lifestream dismiss {place} --incident {number}",
                "If it is the new normal": f"lifestream accept {place} {number}",
            }
        )


def dismiss(
    store: StoreArgument,
    states: Annotated[
        list[str] | None, typer.Argument(metavar="[STATE]...", help="Whose alarm was false.")
    ] = None,
    incident: Annotated[int | None, option("N", "All rows of this incident, instead.")] = None,
    json: JsonOption = False,
) -> None:
    """Call a state's drifted, novel or undecided rows harmless. Nothing is deleted or fitted."""
    from lifestream.pipeline.checks.responses import dismiss as step

    with opened(store) as context:
        rows = step(context, states or (), incident=incident)
    if json:
        show.as_json({"dismissed": rows})
        return
    for state, count in rows.items():
        show.line(f"{state}: dismissed the alarm on {count:,} rows. Later fits will learn them.")
    if incident is not None:
        show.line(f"Incident {incident} is over.")


def accept(
    store: StoreArgument,
    computing: Computing,
    incident: Annotated[
        int | None,
        typer.Argument(metavar="[INCIDENT]", help="Its number. By default, the only open one."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Take a lasting change as the new normal: end its incident, and learn its rows."""
    from lifestream.pipeline.checks.responses import accept as step

    with opened(store, computing) as context:
        accepted = step(context, incident)
    if json:
        show.as_json(accepted.to_dict())
    else:
        ended = accepted.incident
        show.line(f"Incident {ended.number}, in {ended.subject}, is the new normal.", "bold")
        show.line(f"Model {accepted.model} has learned it.")


def column(
    store: StoreArgument,
    name: Annotated[
        str | None, typer.Argument(metavar="[COLUMN]", help="Without it, list all settings.")
    ] = None,
    mute: Annotated[
        bool | None, typer.Option("--mute/--unmute", help="Leave it out of the statistical tests.")
    ] = None,
    tolerance: Annotated[
        float | None, option("X", "A change of level that raises no alarm, in its own units.")
    ] = None,
    low: Annotated[
        float | None, option("X", "A hard limit: one value below it is a drift.")
    ] = None,
    high: Annotated[float | None, option("X", "Likewise, one value above it.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="First clear its settings.")] = False,
    json: JsonOption = False,
) -> None:
    """Mute one column, or give it a tolerance or hard limits, from the next check on."""
    from lifestream.pipeline.checks.columns import column as step

    with opened(store) as context:
        columns = step(
            context, name, mute=mute, tolerance=tolerance, low=low, high=high, reset=reset
        )
    if json:
        show.as_json({"columns": {key: asdict(one) for key, one in columns.items()}})
        return
    lines = [f"{visible(key)}: {settings}." for key, settings in columns.items()]
    show.line("\n".join(lines) or "No column has settings.")
