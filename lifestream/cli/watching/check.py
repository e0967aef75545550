"""`lifestream check`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option
from lifestream.core.wording import counted, listed, natural
from lifestream.display.text import visible
from lifestream_storage.messages import Message

if TYPE_CHECKING:
    from lifestream.pipeline.checks.results import StoreCheck

OF_LIMIT = "Change ÷ limit"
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
        option("NATS", "Tolerate this much beyond noise, not what calibration found."),
    ] = None,
    new_only: Annotated[
        bool, typer.Option("--new-only", help="Leave out the verdicts of earlier checks.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Say whether new rows have drifted, and in which columns. Exits with 3 if any state has."""
    from lifestream.pipeline.checks.step import check as step

    with opened(store, computing) as context:
        found = step(context, floor=floor, new_only=new_only)
    if json:
        show.as_json(found.to_dict())
        show.notes(found.notes)
    else:
        show_check(found)
        if steps := _next_steps(shlex.quote(store), found):
            show.steps(steps)
    if found.drifted:
        raise typer.Exit(3)


def styled(verdict: str, novel: bool) -> Text:
    if novel:
        return show.plain(f"{verdict}, novel", "yellow")
    return show.plain(verdict, _STYLES[verdict])


def of_limit(score: float | None) -> float | None:
    return score and round(score, 2 if score < 10 else None)


def show_check(found: StoreCheck) -> None:
    show.line(_headline(found), "bold")
    if found.states:
        new = set(found.new)
        names = sorted(found.states, key=natural)
        names.sort(key=lambda name: found.states[name].gravity, reverse=True)
        states = [(name, found.states[name]) for name in names]
        rows = [
            (
                name,
                styled(state.verdict, bool(state.novel)),
                state.rows,
                of_limit(state.score),
                listed(state.columns or state.novel, 2),
                ""
                if name in new or not found.checks[name]
                else f"as in check {found.checks[name]}",
            )
            for name, state in states
        ]
        show.table(["State", "Verdict", "Rows", OF_LIMIT, "Columns", ""], rows)
        show.line("")
        for name, state in states[: show.MOST_ROWS]:
            label = visible(name)
            if not state.harmless or state.changes:
                show.line(f"{label}: {state.explanation}", "dim" if state.harmless else "")
            if state.performance and not state.performance.too_low:
                show.line(f"{label}: {state.performance}", "dim")
            show.notes(Message(f"{label}: ", note) for note in state.notes)
        if found.harmless or found.drifted or found.novel:
            show.line(found.advice)
    show.line(found.sensitivity, "dim")
    show.notes(found.notes)


def _headline(found: StoreCheck) -> str:
    if not found.states:
        return f"There are no new rows to check against model {found.model}."
    count = counted(len(found.states), "state")
    text = f"No drift was found in {count}, against model {found.model}."
    if found.drifted:
        text = f"{len(found.drifted):,} of {count} drifted, against model {found.model}."
    if found.novel:
        text += f" Columns are unlike any seen before in {listed(found.novel, 3)}."
    open_ = [n for n, s in found.states.items() if s.verdict in ("undecided", "too_few_rows")]
    return text + (f" The check cannot tell for {listed(open_, 3)}." if open_ else "")


def _next_steps(store: str, found: StoreCheck) -> dict[str, str]:
    steps = {}
    if flagged := found.drifted + found.novel:
        state = shlex.quote(flagged[0]) if len(flagged) == 1 else "STATE"
        steps["If the alarm is false"] = f"lifestream dismiss {store} {state}"
        steps["To see each column"] = f"lifestream report {store}"
    if found.refit_advised:
        steps["To refit"] = f"lifestream fit {store}"
    return steps
