"""`lifestream history`."""

from __future__ import annotations

from typing import Annotated

from lifestream.cli import show
from lifestream.cli.options import JsonOption, StoreArgument, opened, option
from lifestream.cli.watching.check import OF_LIMIT, of_limit, styled
from lifestream.display.text import moment


def history(
    store: StoreArgument,
    state: Annotated[str | None, option("NAME", "Only this state's verdicts.")] = None,
    json: JsonOption = False,
) -> None:
    """List the verdicts of all checks so far, newest first."""
    from lifestream.pipeline.checks.history import history_rows

    with opened(store) as context:
        findings = history_rows(context, state)[::-1]
    if json:
        show.as_json({"findings": findings})
    elif not findings:
        show.line("Nothing has been checked." if state is None else f"{state!r} has no verdicts.")
    else:
        rows = [
            (
                row["check"],
                moment(row["time"]),
                row["model"],
                row["state"],
                styled(row["verdict"], bool(row["novel"])),
                row["rows"],
                of_limit(row["score"]),
                row["predictor_score"] and round(row["predictor_score"], 3),
                row["column"] or row["novel"],
            )
            for row in findings
        ]
        headers = ["Check", "Time", "Model", "State", "Verdict", "Rows"]
        show.table([*headers, OF_LIMIT, "Predictor's score", "Column"], rows)
