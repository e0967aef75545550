"""`lifestream check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option
from lifestream.core.wording import counted, listed

if TYPE_CHECKING:
    from lifestream.pipeline.checks.results import StoreCheck

_STYLES = {
    "drift": "bold red",
    "too_few_rows": "yellow",
    "undecided": "yellow",
    "absorbed": "cyan",
    "ok": "green",
}


def check(
    store: StoreArgument,
    computing: Computing,
    floor: Annotated[
        float | None,
        option("NATS", "Tolerate this much beyond noise, not what calibration found.", None),
    ] = None,
    new_only: Annotated[
        bool, typer.Option("--new-only", help="Leave out the verdicts of earlier checks.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Say whether new rows moved the model's features. Exits with 3 if any state drifted."""
    from lifestream.pipeline.checks.step import check as step

    with opened(store, computing) as context:
        found = step(context, floor=floor, new_only=new_only)
    if json:
        show.as_json(found.to_dict())
        show.notes(found.notes)
    else:
        show_check(found)
    if found.drifted:
        raise typer.Exit(3)


def styled(verdict: str) -> Text:
    return show.plain(verdict, _STYLES[verdict])


def show_check(found: StoreCheck) -> None:
    if not found.states:
        show.line(f"There are no new rows to check against model {found.model}.", "bold")
    else:
        share = f"{len(found.drifted):,} of {counted(len(found.states), 'state')}"
        novel = f" Novel: {listed(found.novel, 3)}." if found.novel else ""
        show.line(f"Against model {found.model}, {share} drifted.{novel}", "bold")
        new = set(found.new)
        states = sorted(found.states.items(), key=lambda s: s[1].gravity, reverse=True)
        rows = [
            (
                name,
                styled(state.verdict),
                state.rows,
                state.score and round(state.score, 2),
                show.plain(listed(state.columns or state.novel, 2)),
                ""
                if name in new or not found.checks[name]
                else f"as in check {found.checks[name]}",
            )
            for name, state in states
        ]
        show.table(["State", "Verdict", "Rows", "Score", "Columns", ""], rows)
        show.line("The score is how far the kept features moved. Above 1 is a drift.", "dim")
        for name, state in states[: show.MOST_ROWS]:
            if not state.harmless or state.changes:
                show.line(f"{name}: {state.explanation}")
            if state.performance and not state.performance.too_low:
                show.line(f"{name}: {state.performance}", "dim")
            show.notes(f"{name}: {note}" for note in state.notes)
        show.line(found.advice)
    show.line(found.sensitivity, "dim")
    show.notes(found.notes)
