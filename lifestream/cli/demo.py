"""`lifestream demo`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import JsonOption
from lifestream.cli.run import show_run
from lifestream.pipeline.options import FitOptions, IngestOptions
from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream_flows.batch import Run


def demo(
    folder: Annotated[
        str, typer.Argument(metavar="[DIR]", help="Where its files and its store go.")
    ] = "lifestream-demo",
    json: JsonOption = False,
) -> None:
    """See the whole job on handwritten digits. It needs no network, and can be run again."""
    if is_url(folder):
        raise InputError("The demo writes to a local folder, not to a URL.")

    from lifestream import Store
    from lifestream.demo import scanners
    from lifestream.service.options import ComputeOptions
    from lifestream_flows.launch import launch

    table = scanners.scan()
    workspace = scanners.lay_out(Path(folder).expanduser(), table)

    def say(title: str, text: str) -> None:
        if not json:
            show.line(f"\n{title}", "bold cyan")
            show.line(f"{text}\n")

    def run(*names: str) -> Run:
        done = launch(
            str(workspace.store.absolute()),
            [str(workspace.files[name]) for name in names],
            IngestOptions(state_column=scanners.STATE, target=scanners.TARGET, target_type="class"),
            FitOptions(),
            ComputeOptions(),
            show.progress,
        )
        if not json:
            show_run(done)
        return done

    say(
        "1. Learn from four scanners",
        "Each stamps the margin with a code for the digit, at a strength of its own: a shortcut.",
    )
    fitted = run(*scanners.LEARNING)

    say("2. Classify digits from an unseen scanner", "This one prints the stamp inverted.")
    accuracy = {
        "without_life": scanners.accuracy(table, lambda rows: rows),
        "with_life": scanners.accuracy(table, Store(workspace.store).model().transform),
    }
    if not json:
        show.line(f"Accuracy without LIFE: {accuracy['without_life']:.1%}")
        show.line(f"Accuracy with LIFE:    {accuracy['with_life']:.1%}", "bold")

    say(
        "3. Check two arriving scanners",
        "One is that scanner. The other has the usual stamp, but two stuck pixels.",
    )
    checked = run(scanners.UNSEEN, scanners.FAULTY)

    say("4. Write the report", "One file, which opens in any browser.")
    page = Store(workspace.store).report(Path(folder).expanduser() / scanners.REPORT).path

    if json:
        runs: dict[str, object] = {"fit": fitted.to_dict(), "check": checked.to_dict()}
        runs |= {"report": str(Path(page).absolute())}
        show.as_json({"store": str(workspace.store.absolute()), "accuracy": accuracy, **runs})
    else:
        show.line(f"Open {page}", "bold")
        show.line(f"\nLook around: lifestream status {shlex.quote(str(workspace.store))}", "dim")
