"""`lifestream demo`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import JsonOption
from lifestream.cli.watching.check import show_check
from lifestream.pipeline.options import FitOptions, IngestOptions
from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream_flows.batch import Run

_TITLE = "bold cyan"


def demo(
    folder: Annotated[
        str, typer.Argument(metavar="[DIR]", help="Where its files and its store go.")
    ] = "lifestream-demo",
    json: JsonOption = False,
) -> None:
    """See the three jobs on handwritten digits. It needs no network, and can be run again."""
    if is_url(folder):
        raise InputError("The demo writes to a local folder, not to a URL.")

    from lifestream import Store
    from lifestream.demo import scanners
    from lifestream.pipeline.checks.results import StoreCheck
    from lifestream.service.options import ComputeOptions
    from lifestream_flows.launch import any_server, launch

    table, root = scanners.scan(), Path(folder).expanduser()
    workspace = scanners.lay_out(root, table, scanners.scan_under_lamps())
    store, lamps, files = Store(workspace.store), Store(workspace.lamps_store), workspace.files

    def say(text: str, style: str = "") -> None:
        if not json:
            show.line(text, style)

    def run(into: Path, names: Sequence[str], roles: IngestOptions) -> Run:
        sources = [str(files[name]) for name in names]
        fit, compute = FitOptions(), ComputeOptions()
        return launch(str(into.absolute()), sources, roles, fit, compute, show.progress)

    with any_server(show.progress):
        say("1. Predict in a new site", _TITLE)
        say("Four scanners stamp the margin with a code for the digit, each at its own strength.")
        say("A fifth, which no model has seen, prints the stamp inverted.\n")
        roles = IngestOptions(
            state_column=scanners.STATE, target=scanners.TARGET, target_type="class"
        )
        fitted = run(workspace.store, scanners.LEARNING, roles)
        store.predict(files[scanners.UNSEEN], to=(out := workspace.outputs / "predicted.parquet"))
        plain, own = scanners.plain_accuracy(table), scanners.predicted_accuracy(out)
        say(store.model().summary[0])
        say(
            f"Accuracy on the fifth scanner: {own:.1%}. Logistic regression has {plain:.1%}.",
            "bold",
        )

        say("\n2. Remove a batch effect", _TITLE)
        say("The digits are scanned again under four uneven lamps. Their labels are not used.\n")
        unlabelled = IngestOptions(state_column=scanners.LAMP, exclude=[scanners.TARGET])
        run(workspace.lamps_store, [scanners.LAMPS], unlabelled)
        raw, out = files[scanners.LAMPS], workspace.outputs / "aligned.parquet"
        say(lamps.align(raw, to=out).summary)
        before, after = scanners.guessed(raw), scanners.guessed(out)
        for name, remark in (scanners.LAMP, " Chance is 25%."), (scanners.TARGET, ""):
            change = f"{before[name]:.1%} of the time before, and {after[name]:.1%} after"
            say(f"Neighbours give away the {name} {change}.{remark}", "bold")

        say("\n3. Watch a stream", _TITLE)
        say("The fifth scanner's rows arrive, and those of a sixth with two stuck pixels.\n")
        checked = run(workspace.store, [scanners.UNSEEN, scanners.FAULTY], roles)
        if not json and isinstance(checked.result, StoreCheck):
            show_check(checked.result)
    page = store.report(root / scanners.REPORT).path
    lamps_page = lamps.report(root / scanners.LAMPS_REPORT).path

    if json:
        runs = {"fit": fitted.to_dict(), "check": checked.to_dict()}
        paths = {"store": str(workspace.store.absolute()), "report": str(Path(page).absolute())}
        accuracy = {"without_life": plain, "with_life": own}
        guessed = {"before": before, "after": after}
        show.as_json({**paths, "accuracy": accuracy, "guessed": guessed, **runs})
    else:
        status = f"lifestream status {shlex.quote(str(workspace.store))}"
        show.steps(
            {"Open the report": page, "See the lamps aligned": lamps_page, "Look around": status}
        )
