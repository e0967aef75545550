"""`lifestream report`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich import filesize

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option


def report(
    store: StoreArgument,
    computing: Computing,
    output: Annotated[
        str, option("OUT.html", "The file to write, or its URL.", "-o", "--output")
    ] = "report.html",
    evaluate: Annotated[
        bool,
        typer.Option(help="Include the alignment and the features' held-out scores."),
    ] = True,
    json: JsonOption = False,
) -> None:
    """Write one HTML file, which works offline, with all that the store has found."""
    from lifestream.report.page import report as step

    with opened(store, computing) as context:
        written = step(context, output, evaluate=evaluate)
    if json:
        show.as_json(written.to_dict())
        return
    for sentence in written.conclusion:
        show.line(sentence)
    show.line(f"Wrote {written.path} ({filesize.decimal(written.size)}).", "bold")
